"""Schemas of the partitions, the shifts and the upload pipeline."""

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    between,
    keyless,
    one_of,
    option,
    path,
    up_to_one,
    value,
    where,
)

keyless("aggregator", "mean", ".parts.aggregation.Mean")
keyless("aggregator", "median", ".parts.robustness.reducers.Median")
keyless("compression", "none", ".parts.compression.Uncompressed")
keyless("privacy", "none", ".parts.privacy.gaussian.none")


@option("partition", "natural", ".data.partitions.Natural")
class Natural:
    seed: int | None = at_least(0)


@option("partition", "file", ".data.split_files.FromFile")
class FromFile(Natural):
    path: str | None = path()


@option("partition", "auto", ".data.partitions.Auto")
class Auto(Natural):
    clients: int | None = at_least(1)
    alpha: float | None = above(0)


@option("partition", "iid", ".data.partitions.Iid")
class Iid(Natural):
    clients: int = at_least(1)


@option("partition", "shards", ".data.partitions.Shards")
class Shards(Iid):
    shards_per_client: int = at_least(1)


@option("partition", "classes", ".data.partitions.Classes")
class Classes(Iid):
    classes_per_client: int = at_least(1)


@option("partition", "quantity", ".data.partitions.Quantity")
class Quantity(Iid):
    alpha: float = above(0)
    min_rows: int = at_least(0)


@option("partition", "dirichlet", ".data.partitions.Dirichlet")
class Dirichlet(Quantity):
    balance: bool = value()


@option("aggregator", "trimmed_mean", ".parts.robustness.reducers.TrimmedMean")
class TrimmedMean:
    fraction: float = where(lambda share: 0 <= share < 0.5, "at least 0 and below 0.5")


@option("aggregator", "krum", ".parts.robustness.reducers.Krum")
class Krum(TrimmedMean):
    keep: int | None = at_least(1)
    tie_tolerance: float = between(0, 0.01)


@option("aggregator", "bulyan", ".parts.robustness.reducers.Bulyan")
class Bulyan:
    fraction: float = where(lambda share: 0 <= share < 0.25, "at least 0 and below 0.25")
    tie_tolerance: float = between(0, 0.01)


@option("aggregator", "geometric_median", ".parts.robustness.reducers.GeometricMedian")
class GeometricMedian:
    iterations: int = between(1, 10_000)
    smoothing: float = at_least(1e-30)


@option("aggregator", "centered_clip", ".parts.robustness.reducers.CenteredClip")
class CenteredClip:
    radius: float | None = above(0)
    iterations: int = between(1, 10_000)


keyless("mixing", "none", ".parts.robustness.mixing.none")


@option("mixing", "nnm", ".parts.robustness.mixing.NearestNeighbourMixing")
class NearestNeighbourMixing(TrimmedMean):
    tie_tolerance: float = between(0, 0.01)


@option("mixing", "bucketing", ".parts.robustness.mixing.Bucketing")
class Bucketing:
    size: int = at_least(1)


keyless("shift", "none", ".data.shifts.none")


@option("shift", "rotation", ".data.shifts.Rotation")
class Rotation:
    groups: int = at_least(1)
    degrees: float | None = between(-360, 360)


@option("shift", "noise", ".data.shifts.Noise")
class Noise:
    std: float = at_least(0)


@option("shift", "label_noise", ".data.shifts.LabelNoise")
class LabelNoise:
    fraction: float = between(0, 1)
    rate: float = between(0, 1)


@option("compression", "quantize", ".parts.compression.Quantize")
class Quantize:
    bits: int = between(1, 16)
    stochastic: bool = value()


@option("compression", "top_k", ".parts.compression.TopK")
class TopK:
    fraction: float = up_to_one()
    error_feedback: bool = value()


@option("privacy", "local", ".parts.privacy.gaussian.LocalPrivacy")
class LocalPrivacy:
    clip: float = above(0)
    noise: float | None = at_least(0)
    epsilon: float | None = above(0)
    delta: float = where(lambda chance: 0 < chance < 1, "above 0 and below 1")
    accountant: str = one_of("rdp", "pld")
    seeded: bool = value()


@option("privacy", "central", ".parts.privacy.gaussian.CentralPrivacy")
class CentralPrivacy(LocalPrivacy):
    clip_quantile: float | None = where(lambda share: 0 < share < 1, "above 0 and below 1")
    clip_rate: float = where(lambda rate: 0 < rate <= 1, "above 0 and at most 1")
    count_noise: float | None = at_least(0)


@option("privacy", "example", ".parts.privacy.gaussian.ExamplePrivacy")
class ExamplePrivacy(LocalPrivacy):
    pass
