"""Schemas of the synchronous algorithms and of the samplers."""

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    below_one,
    between,
    keyless,
    one_of,
    option,
    value,
)

keyless("algo", "fedavg", ".algorithms.fedavg.FedAvg")
keyless("algo", "scaffold", ".algorithms.global_model.scaffold.Scaffold")
keyless("algo", "fednova", ".algorithms.global_model.fednova.FedNova")
keyless("algo", "fedbn", ".algorithms.personal.fedbn.FedBn")
keyless("algo", "local", ".algorithms.local.Local")
keyless("algo", "centralized", ".rounds.centralized.Pooling")
keyless("sampler", "uniform", ".rounds.cohort.uniform")
keyless("sampler", "poisson", ".rounds.cohort.poisson")
keyless("sampler", "by_size", ".algorithms.samplers.by_size.by_size")


@option("algo", "fedprox", ".algorithms.global_model.fedprox.FedProx")
class FedProx:
    mu: float = at_least(0)


@option("algo", "strong_view", ".algorithms.few_labels.strong_view.StrongView")
class StrongView:
    pad: int | None = at_least(0)
    mirror: bool = value()
    noise: float = at_least(0)
    magnitude: float = between(0, 1)


@option("algo", "fedlabels", ".algorithms.few_labels.fedlabels.FedLabels")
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


@option("algo", "fixmatch", ".algorithms.few_labels.fixmatch.FixMatch")
class FixMatch(StrongView):
    threshold: float = between(0, 1)
    weight: float = at_least(0)
    unlabelled_ratio: int = between(1, 1000)


@option("algo", "dga", ".algorithms.global_model.dga.Dga")
class Dga:
    beta: float = value()
    statistic: str = one_of("loss", "mean", "magnitude", "norm", "variance")
    late_probability: float = between(0, 1)


@option("algo", "feddyn", ".algorithms.global_model.feddyn.FedDyn")
class FedDyn:
    alpha: float = above(0)


@option("algo", "moon", ".algorithms.global_model.moon.Moon")
class Moon(FedProx):
    temperature: float = above(0)


keyless("algo", "ffa_lora", ".algorithms.lora.ffa_lora.FfaLora")
keyless("algo", "fedsa_lora", ".algorithms.lora.fedsa_lora.FedSaLora")


@option("algo", "fedper", ".algorithms.personal.fedper.FedPer")
class FedPer:
    personal_layers: int = at_least(0)


@option("algo", "ditto", ".algorithms.personal.ditto.Ditto")
class Ditto:
    lam: float = at_least(0)


@option("algo", "apfl", ".algorithms.personal.apfl.Apfl")
class Apfl:
    alpha: float = between(0, 1)
    adaptive: bool = value()
    alpha_steps: int | None = at_least(1)


@option("algo", "fedsam", ".algorithms.global_model.fedsam.FedSam")
class FedSam:
    rho: float = at_least(0)


@option("algo", "fedlc", ".algorithms.global_model.fedlc.FedLc")
class FedLc:
    tau: float = at_least(0)


@option("algo", "ifca", ".algorithms.personal.ifca.Ifca")
class Ifca:
    clusters: int = between(1, 1000)
    start: str = one_of("copies", "reinitialised")


@option("algo", "fedproto", ".algorithms.personal.fedproto.FedProto")
class FedProto(Ditto):
    predict: str = one_of("own_prototypes", "all_prototypes", "trained_head")


@option("algo", "fedntd", ".algorithms.global_model.fedntd.FedNtd")
class FedNtd:
    beta: float = at_least(0)
    temperature: float = above(0)


@option("algo", "fedexp", ".algorithms.global_model.fedexp.FedExp")
class FedExp:
    epsilon: float = above(0)


@option("algo", "fedacg", ".algorithms.global_model.fedacg.FedAcg")
class FedAcg(FedProx):
    lam: float = below_one()


@option("algo", "qffl", ".algorithms.global_model.qffl.QFfl")
class QFfl:
    q: float = at_least(0)


@option("algo", "fedrep", ".algorithms.personal.fedrep.FedRep")
class FedRep:
    head_epochs: int = at_least(1)


@option("algo", "fedbabu", ".algorithms.personal.fedbabu.FedBabu")
class FedBabu:
    finetune_epochs: int = at_least(1)
    finetune_lr: float | None = above(0)


@option("algo", "lg_fedavg", ".algorithms.personal.lg_fedavg.LgFedAvg")
class LgFedAvg:
    shared_layers: int = at_least(1)


@option("algo", "per_fedavg", ".algorithms.personal.per_fedavg.PerFedAvg")
class PerFedAvg:
    alpha: float = at_least(0)
    hessian_free: bool = value()
    delta: float = above(0)


@option("algo", "pfedme", ".algorithms.personal.pfedme.PFedMe")
class PFedMe:
    lam: float = above(0)
    personal_steps: int = between(1, 1000)
    personal_lr: float = above(0)
    personal_decay: float = at_least(0)


keyless("algo", "fedrod", ".algorithms.personal.fedrod.FedRod")


@option("sampler", "power_of_choice", ".algorithms.samplers.power_of_choice.power_of_choice")
class PowerOfChoice:
    candidates: int | None = at_least(1)
