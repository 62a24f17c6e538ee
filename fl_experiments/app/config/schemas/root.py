"""The schema of conf/config.yaml, with each key's role in a sweep's table. A key that declares none is tuned."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from fl_experiments.app.config.schemas.base import (
    above,
    at_least,
    between,
    condition,
    mapping,
    method,
    one_of,
    path,
    role,
    value,
)
from fl_experiments.records.report.roles import KeyRole


@dataclass
class Budget:
    epochs: int | None = at_least(1)
    steps: int | None = at_least(1)
    max_samples: int | None = at_least(1)
    batch_size: int | None = at_least(1)


@dataclass
class Local(Budget):
    micro_batch_size: int | None = at_least(1)
    clip_norm: float | None = above(0)
    clip_value: float | None = above(0)


@dataclass
class Scale:
    match: str = value()
    scale: float = at_least(0)


@dataclass
class Params:
    train: list[str] | None = value()
    freeze: list[str] = value()
    lr_scale: list[Scale] = value()
    decay_scale: list[Scale] = value()
    no_decay_types: list[str] = value()
    decay_biases: bool = value()


@dataclass
class Augment:
    pad: int = at_least(0)
    crop: int | None = at_least(1)
    mirror: bool = value()
    subtract_mean: bool = value()
    mean: list[float] = value()
    std: list[float] = above(0)


@dataclass
class Bptt:
    mode: str = one_of("full", "chunked", "streaming")
    length: int | None = at_least(1)


@dataclass
class Stragglers:
    fraction: float = between(0, 1)
    keep: bool = value()


@dataclass
class Faults:
    fraction: float = between(0, 1)
    kind: str = one_of("sign_flip", "label_flip", "noise", "alie", "ipm", "backdoor")
    scale: float = at_least(0)
    z: float | None = value()
    target: int = at_least(0)
    patch: int = at_least(1)
    poisoned: float = between(0, 1)


@dataclass
class Replay(Budget):
    fraction: float = role(KeyRole.METHOD, between(0, 0.9))
    train: list[str] | None = value()
    optimizer: Any = value()
    scheduler: Any = value()


@dataclass
class ScheduledSampling:
    initial: float = between(0, 1)
    final: float = between(0, 1)
    start: int = at_least(1)
    end: int = at_least(2)


@dataclass
class TokenPrivacy:
    extraction: bool = value()
    leakage: bool = value()
    rare_share: float = between(0, 1)
    max_extraction: float | None = between(0, 1)
    max_leakage: float | None = at_least(0)


@dataclass
class Gradients:
    statistics: bool = value()
    per_layer: bool = value()


@dataclass
class Eval:
    every: int = at_least(1)
    batch_size: int | None = at_least(1)
    max_clients: int = at_least(1)
    finetune_steps: int = role(KeyRole.METHOD, at_least(0))


@dataclass
class Select:
    metric: str | None = condition()
    mode: str | None = condition(one_of("max", "min"))
    patience: int | None = at_least(1)
    fall_back: bool = value()
    target: float | None = condition()


@dataclass
class Checkpoint:
    every: int | None = at_least(1)
    keep_all: bool = value()


@dataclass
class ClientState:
    memory_mb: float = at_least(0)


@dataclass
class Report:
    rows: Any = value()
    columns: Any = value()
    baseline: Any = value()
    personal_apart: bool = value()
    round: Any = value()
    metrics: Any = value()
    names: Any = mapping()
    percent: bool = value()
    average: bool | None = value()


@dataclass
class Config:
    algo: Any = method(client=KeyRole.METHOD)
    model: Any = role(KeyRole.RESOURCE, dropout=KeyRole.TUNED, alpha=KeyRole.TUNED)  # alpha is LoRA's scale
    data: Any = condition()
    partition: Any = condition()
    shift: Any = condition()
    task: Any = condition()
    loss: Any = method()
    optimizer: Any = method()
    scheduler: Any = value()
    server_optimizer: Any = method()
    server_scheduler: Any = value()
    sampler: Any = method()
    aggregator: Any = method()
    mixing: Any = method()
    compression: Any = method(bits=KeyRole.METHOD, fraction=KeyRole.METHOD)  # tuning would pick the least compression
    # Noise is in units of the clip, so how that is chosen does not change the budget.
    privacy: Any = condition(**dict.fromkeys(("clip", "clip_quantile", "clip_rate", "count_noise"), KeyRole.TUNED))
    system: Any = condition(deadline=KeyRole.METHOD, over_selection=KeyRole.METHOD)  # the server chooses these
    engine: Any = role(KeyRole.METHOD)
    device: Any = role(KeyRole.METHOD)
    tracker: Any = value()
    tuning: Any = value()
    trainer: Any = method()
    seed: int = at_least(0)
    rounds: int = role(KeyRole.RESOURCE, at_least(0))
    clients_per_round: int = role(KeyRole.RESOURCE, at_least(1))
    weighting: str | None = role(KeyRole.METHOD, one_of("examples", "uniform", "processed"))
    server_clip_norm: float | None = above(0)
    drop_non_finite: bool = value()
    init_from: str | None = role(KeyRole.RESOURCE, path())
    init_optimizer: bool = value()
    resume: str | None = path()
    trust: list[str] = value()
    allow_changed: list[str] = one_of("code", "data")
    local: Local = value()
    params: Params = value()
    augment: Augment = value()
    bptt: Bptt = value()
    stragglers: Stragglers = condition()
    faults: Faults = condition()
    replay: Replay = value()
    scheduled_sampling: ScheduledSampling = value()
    token_privacy: TokenPrivacy = condition()
    gradients: Gradients = value()
    eval: Eval = condition()
    select: Select = value()
    checkpoint: Checkpoint = value()
    client_state: ClientState = value()
    report: Report = value()


def role_of(key: str) -> KeyRole:
    """The default role of a dotted key, such as `algo.mu`: the innermost one that is declared for it.

    A key of a user's own option has the role of the keys in its group.
    """
    names, found = key.split("."), KeyRole.TUNED
    schema: Any = Config
    for depth, name in enumerate(names, 1):
        declared = {each.name: each for each in fields(schema)}.get(name) if is_dataclass(schema) else None
        if declared is None:
            break
        if "role" in (rules := declared.metadata):
            inside = rules["role_exceptions"].get(names[-1], rules["role_inside"])
            found = rules["role"] if depth == len(names) else inside
        schema = declared.type
    return found
