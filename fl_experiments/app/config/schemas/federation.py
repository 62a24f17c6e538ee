"""Schemas of the algorithms, the partitions and the upload pipeline."""

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    below_one,
    between,
    keyless,
    one_of,
    option,
    path,
    value,
    where,
)

keyless("algo", "fedavg", ".algorithms.fedavg.FedAvg")
keyless("algo", "scaffold", ".algorithms.scaffold.Scaffold")
keyless("algo", "fednova", ".algorithms.fednova.FedNova")
keyless("algo", "fedbn", ".algorithms.fedbn.FedBn")
keyless("algo", "local", ".algorithms.local.Local")
keyless("algo", "centralized", ".trainers.centralized.Centralized")
keyless("sampler", "uniform", ".trainers.cohort.uniform")
keyless("sampler", "poisson", ".trainers.cohort.poisson")
keyless("sampler", "by_size", ".algorithms.by_size.by_size")
keyless("aggregator", "mean", ".aggregation.reducers.Mean")
keyless("aggregator", "median", ".aggregation.reducers.Median")
keyless("compression", "none", ".aggregation.compression.Uncompressed")
keyless("privacy", "none", ".aggregation.privacy.none")


@option("algo", "fedprox", ".algorithms.fedprox.FedProx")
class FedProx:
    mu: float = at_least(0)


@option("algo", "strong_view", ".algorithms.strong_view.StrongView")
class StrongView:
    pad: int | None = at_least(0)
    mirror: bool = value()
    noise: float = at_least(0)
    magnitude: float = between(0, 1)


@option("algo", "fedlabels", ".algorithms.fedlabels.FedLabels")
class FedLabels(StrongView):
    temperature: float = above(0)
    threshold: float = between(0, 1)
    burn_in: int = at_least(0)
    student_steps: int = at_least(1)
    student_batch_size: int = at_least(1)
    student_lr: float | None = above(0)
    label_weight: float = at_least(0)
    kl_weight: float = at_least(0)
    anchor_weight: float = at_least(0)
    confidence: str = one_of("variance", "entropy")
    kl_target: str = one_of("local", "loser")
    server_rule: str = one_of("sum", "half")
    weigh_by_kept: bool = value()
    strong_view: bool = value()


@option("algo", "fixmatch", ".algorithms.fixmatch.FixMatch")
class FixMatch(StrongView):
    threshold: float = between(0, 1)
    weight: float = at_least(0)
    unlabelled_ratio: int = between(1, 1000)


@option("algo", "dga", ".algorithms.dga.Dga")
class Dga:
    beta: float = value()
    statistic: str = one_of("loss", "mean", "magnitude", "norm", "variance")
    late_probability: float = between(0, 1)


@option("algo", "feddyn", ".algorithms.feddyn.FedDyn")
class FedDyn:
    alpha: float = above(0)


@option("algo", "moon", ".algorithms.moon.Moon")
class Moon(FedProx):
    temperature: float = above(0)


keyless("algo", "ffa_lora", ".algorithms.ffa_lora.FfaLora")
keyless("algo", "fedsa_lora", ".algorithms.fedsa_lora.FedSaLora")


@option("algo", "fedper", ".algorithms.fedper.FedPer")
class FedPer:
    personal_layers: int = at_least(0)


@option("algo", "ditto", ".algorithms.ditto.Ditto")
class Ditto:
    lam: float = at_least(0)


@option("algo", "apfl", ".algorithms.apfl.Apfl")
class Apfl:
    alpha: float = between(0, 1)
    adaptive: bool = value()


@option("algo", "fedsam", ".algorithms.fedsam.FedSam")
class FedSam:
    rho: float = at_least(0)


@option("algo", "fedlc", ".algorithms.fedlc.FedLc")
class FedLc:
    tau: float = at_least(0)


@option("algo", "ifca", ".algorithms.ifca.Ifca")
class Ifca:
    clusters: int = between(1, 1000)


@option("algo", "fedproto", ".algorithms.fedproto.FedProto")
class FedProto(Ditto):
    pass


@option("algo", "fedntd", ".algorithms.fedntd.FedNtd")
class FedNtd:
    beta: float = at_least(0)
    temperature: float = above(0)


@option("algo", "fedexp", ".algorithms.fedexp.FedExp")
class FedExp:
    epsilon: float = above(0)


@option("algo", "fedacg", ".algorithms.fedacg.FedAcg")
class FedAcg(FedProx):
    lam: float = below_one()


@option("algo", "qffl", ".algorithms.qffl.QFfl")
class QFfl:
    q: float = at_least(0)


@option("algo", "fedrep", ".algorithms.fedrep.FedRep")
class FedRep:
    head_epochs: int = at_least(1)


@option("algo", "fedbabu", ".algorithms.fedbabu.FedBabu")
class FedBabu:
    finetune_epochs: int = at_least(1)
    finetune_lr: float | None = above(0)


@option("algo", "lg_fedavg", ".algorithms.lg_fedavg.LgFedAvg")
class LgFedAvg:
    shared_layers: int = at_least(1)


@option("algo", "per_fedavg", ".algorithms.per_fedavg.PerFedAvg")
class PerFedAvg:
    alpha: float = at_least(0)
    hessian_free: bool = value()
    delta: float = above(0)


@option("algo", "pfedme", ".algorithms.pfedme.PFedMe")
class PFedMe:
    lam: float = above(0)
    personal_steps: int = between(1, 1000)
    personal_lr: float = above(0)
    personal_decay: float = at_least(0)


keyless("algo", "fedrod", ".algorithms.fedrod.FedRod")


@option("sampler", "power_of_choice", ".algorithms.power_of_choice.power_of_choice")
class PowerOfChoice:
    candidates: int | None = at_least(1)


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


@option("aggregator", "trimmed_mean", ".aggregation.reducers.TrimmedMean")
class TrimmedMean:
    fraction: float = where(lambda share: 0 <= share < 0.5, "at least 0 and below 0.5")


@option("aggregator", "krum", ".aggregation.reducers.Krum")
class Krum(TrimmedMean):
    keep: int | None = at_least(1)


@option("aggregator", "bulyan", ".aggregation.reducers.Bulyan")
class Bulyan:
    fraction: float = where(lambda share: 0 <= share < 0.25, "at least 0 and below 0.25")


@option("aggregator", "geometric_median", ".aggregation.reducers.GeometricMedian")
class GeometricMedian:
    iterations: int = between(1, 10_000)
    smoothing: float = at_least(1e-30)


@option("aggregator", "centered_clip", ".aggregation.reducers.CenteredClip")
class CenteredClip:
    radius: float | None = above(0)
    iterations: int = between(1, 10_000)


keyless("mixing", "none", ".aggregation.mixing.none")


@option("mixing", "nnm", ".aggregation.mixing.NearestNeighbourMixing")
class NearestNeighbourMixing(TrimmedMean):
    pass


@option("mixing", "bucketing", ".aggregation.mixing.Bucketing")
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


@option("compression", "quantize", ".aggregation.compression.Quantize")
class Quantize:
    bits: int = between(1, 16)
    stochastic: bool = value()


@option("compression", "top_k", ".aggregation.compression.TopK")
class TopK:
    fraction: float = where(lambda share: 0 < share <= 1, "above 0 and at most 1")
    error_feedback: bool = value()


@option("privacy", "local", ".aggregation.privacy.LocalPrivacy")
class LocalPrivacy:
    clip: float = above(0)
    noise: float | None = at_least(0)
    epsilon: float | None = above(0)
    delta: float = where(lambda chance: 0 < chance < 1, "above 0 and below 1")
    accountant: str = one_of("rdp", "pld")
    seeded: bool = value()


@option("privacy", "central", ".aggregation.privacy.CentralPrivacy")
class CentralPrivacy(LocalPrivacy):
    clip_quantile: float | None = where(lambda share: 0 < share < 1, "above 0 and below 1")
    clip_rate: float = where(lambda rate: 0 < rate <= 1, "above 0 and at most 1")
    count_noise: float | None = at_least(0)


@option("privacy", "example", ".aggregation.privacy.ExamplePrivacy")
class ExamplePrivacy(LocalPrivacy):
    pass
