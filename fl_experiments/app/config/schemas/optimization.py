"""Schemas of the optimizers and the schedulers."""

from dataclasses import dataclass, field

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    below_one,
    between,
    keyless,
    one_of,
    option,
    value,
    where,
)


@dataclass
class Rated:
    lr: float | None = at_least(0)
    """Null only where the scheduler owns the rate."""


@dataclass
class Torch(Rated):
    weight_decay: float = at_least(0)
    maximize: bool = value()


@dataclass
class Adaptive(Torch):
    eps: float = above(0)


@option("optimizer", "sgd", "torch.optim.SGD")
class Sgd(Torch):
    momentum: float = below_one()
    dampening: float = between(0, 1)
    nesterov: bool = value()


@option("optimizer", "adamax", "torch.optim.Adamax")
class Adamax(Adaptive):
    betas: list[float] = below_one()


@option("optimizer", "adam", "torch.optim.Adam")
class Adam(Adamax):
    amsgrad: bool = value()
    decoupled_weight_decay: bool = value()


@option("optimizer", "adamw", ".optim.optimizers.adamw")
class AdamW(Adamax):
    amsgrad: bool = value()
    correct_bias: bool = value()


@option("optimizer", "adagrad", "torch.optim.Adagrad")
class Adagrad(Adaptive):
    lr_decay: float = at_least(0)
    initial_accumulator_value: float = at_least(0)


@option("optimizer", "adadelta", "torch.optim.Adadelta")
class Adadelta(Adaptive):
    rho: float = between(0, 1)


@option("optimizer", "rmsprop", "torch.optim.RMSprop")
class RmsProp(Adaptive):
    alpha: float = between(0, 1)
    momentum: float = below_one()
    centered: bool = value()


@option("server_optimizer", "fedadam", ".optim.optimizers.FedAdam")
class FedAdam(Rated):
    betas: list[float] = below_one()
    tau: float = above(0)


@option("server_optimizer", "fedyogi", ".optim.optimizers.FedYogi")
class FedYogi(FedAdam):
    pass


@option("server_optimizer", "fedadagrad", ".optim.optimizers.FedAdagrad")
class FedAdagrad(Rated):
    beta: float = below_one()
    tau: float = above(0)


keyless("scheduler", "none", ".optim.schedules.Schedule")


@dataclass
class Clocked:
    interval: str = one_of("round", "batch")


@option("scheduler", "exponential", ".optim.schedules.Exponential")
class Exponential(Clocked):
    gamma: float = above(0)


@option("scheduler", "step", ".optim.schedules.Step")
class Step(Exponential):
    step_size: int = at_least(1)


@option("scheduler", "multistep", ".optim.schedules.MultiStep")
class MultiStep(Exponential):
    milestones: list[int] = at_least(1)


@option("scheduler", "plateau", ".optim.schedules.Plateau")
class Plateau:
    factor: float = where(lambda factor: 0 < factor < 1, "above 0 and below 1")
    patience: int = at_least(0)
    threshold: float = at_least(0)
    threshold_mode: str = one_of("rel", "abs")
    cooldown: int = at_least(0)
    min_lr: float = at_least(0)


@dataclass
class OneRegime:
    start: int = at_least(1)
    lr: float = above(0)
    weight_decay: float | None = field(
        default=None, metadata={"holds": lambda decay: decay >= 0, "wanted": "at least 0"}
    )


@option("scheduler", "regime", ".optim.schedules.Regime")
class Regime(Clocked):
    regimes: list[OneRegime] = value()


@option("scheduler", "ramp_decay", ".optim.schedules.RampDecay")
class RampDecay(Clocked):
    peak_lr: float = above(0)
    floor_lr: float = above(0)
    ramp_end: int = at_least(0)
    decay_start: int = at_least(0)
    decay_end: int = at_least(1)


OWN_THE_RATE = (Regime, RampDecay)


@option("scheduler", "warmup_constant", ".optim.schedules.WarmupConstant")
class Warmup(Clocked):
    warmup: int = at_least(0)


@option("scheduler", "warmup_linear", ".optim.schedules.WarmupLinear")
class WarmupLinear(Warmup):
    pass


@option("scheduler", "warmup_cosine", ".optim.schedules.WarmupCosine")
class WarmupCosine(Warmup):
    cycles: float = above(0)


@option("scheduler", "warmup_cosine_restarts", ".optim.schedules.WarmupCosineRestarts")
class WarmupCosineRestarts(WarmupCosine):
    pass


@option("scheduler", "warmup_polynomial", ".optim.schedules.WarmupPolynomial")
class WarmupPolynomial(Warmup):
    power: float = above(0)
    lr_end: float = at_least(0)
