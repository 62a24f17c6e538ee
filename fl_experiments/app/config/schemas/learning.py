"""Schemas of the models, tasks, losses, engines, devices, ways of tuning and trackers."""

from dataclasses import dataclass

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    below_one,
    between,
    keyless,
    one_of,
    option,
    path,
    up_to_one,
    value,
)

keyless("model", "linear", ".models.feedforward.linear")


@option("model", "resnet18", ".models.resnet.resnet18")
class Normalised:
    norm: str = one_of("none", "batch", "group")


@dataclass
class Layered:
    hidden: list[int] = at_least(1)
    dropout: float = below_one()


@option("model", "mlp", ".models.feedforward.mlp")
class Mlp(Normalised, Layered):
    dropout_last_only: bool = value()


@option("model", "lenet", ".models.feedforward.lenet")
class LeNet(Normalised, Layered):
    pass


@option("model", "cnn", ".models.feedforward.cnn")
class Cnn(Normalised, Layered):
    padded: bool = value()


@option("model", "tanh_cnn", ".models.feedforward.tanh_cnn")
class TanhCnn:
    hidden: list[int] = at_least(1)


@option("model", "lstm", ".models.recurrent.Lstm")
class Lstm(Normalised, Layered):
    channels: list[int] | None = at_least(1)
    embedding: int | None = at_least(1)


@option("model", "lstm_lm", ".models.recurrent.LstmLanguageModel")
class LstmLanguageModel(Layered):
    embedding: int = at_least(1)


@dataclass
class Lora:
    rank: int = at_least(0)
    alpha: float = above(0)
    dropout: float = below_one()
    targets: list[str] | None = value()


@dataclass
class Pretrained:
    name: str | None = path()
    lora: Lora = value()
    save_base: bool = value()


@option("model", "hf_classifier", ".models.pretrained.Classifier")
class Classifier(Pretrained):
    head: str = one_of("by_name", "by_position", "new")


@option("model", "hf_causal_lm", ".models.pretrained.CausalLm")
class CausalLm(Pretrained):
    pass


@option("model", "hf_masked_lm", ".models.pretrained.MaskedLm")
class MaskedLm(Pretrained):
    mask_probability: float = up_to_one()


@option("model", "hf_image_classifier", ".models.vision.ImageClassifier")
class ImageClassifier(Classifier):
    size: int | None = between(8, 4096)
    pretrained: bool = value()
    align_crop: bool = value()


@option("task", "auto", ".tasks.choice.choose_task")
class AutoTask:
    permute: list[int] | None = at_least(0)


@option("loss", "mse", ".tasks.losses.Mse")
class Mse:
    reduction: str = one_of("mean", "sum", "batchmean")


@option("loss", "l1", ".tasks.losses.L1")
class L1(Mse):
    pass


@option("loss", "kl", ".tasks.losses.Kl")
class Kl(Mse):
    pass


@option("loss", "bce", ".tasks.losses.Bce")
class Bce(Mse):
    weight: list[float] | None = at_least(0)


@option("loss", "bce_with_logits", ".tasks.losses.BceWithLogits")
class BceWithLogits(Bce):
    pos_weight: list[float] | None = at_least(0)


@option("loss", "nll", ".tasks.losses.Nll")
class Nll(Bce):
    ignore_index: int = value()


@option("loss", "cross_entropy", ".tasks.losses.CrossEntropy")
class CrossEntropy(Nll):
    label_smoothing: float = between(0, 1)


@option("loss", "auto", ".tasks.losses.Auto")
class AutoLoss(BceWithLogits):
    ignore_index: int | None = value()
    label_smoothing: float | None = between(0, 1)


@option("engine", "auto", ".engines.choice.auto")
class AutoEngine:
    block: int | None = at_least(1)
    kernels: bool | None = value()


@option("engine", "loop", ".engines.choice.loop")
class LoopEngine:
    block: int | None = at_least(1)


@option("engine", "stacked", ".engines.choice.stacked")
class StackedEngine(AutoEngine):
    pass


@option("device", "cpu", ".engines.machine.cpu")
class Cpu:
    threads: int | None = at_least(1)
    dtype: str = one_of("float32", "float64", "bfloat16")


@option("device", "mps", ".engines.machine.mps")
class Mps(Cpu):
    pass


@option("device", "cuda", ".engines.machine.cuda")
class Cuda(Cpu):
    index: int | None = at_least(0)


@option("device", "auto", ".engines.machine.auto")
class AutoDevice(Cuda):
    pass


keyless("tuning", "grid", ".app.sweep.halving.grid")


@option("tuning", "halving", ".app.sweep.halving.Halving")
class Halving:
    seeds: int = at_least(1)


keyless("tracker", "none", ".app.run.trackers.none")


@option("tracker", "mlflow", ".app.run.trackers.Mlflow")
class Mlflow:
    uri: str | None = value()
    experiment: str = value()


@option("tracker", "wandb", ".app.run.trackers.Wandb")
class Wandb:
    project: str | None = value()
    entity: str | None = value()
    mode: str | None = one_of("online", "offline")
