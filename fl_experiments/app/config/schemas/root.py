"""The schema of conf/config.yaml."""

from dataclasses import dataclass
from typing import Any

from fl_experiments.app.config.schemas.base import above, at_least, between, one_of, path, value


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
    kind: str = one_of("sign_flip", "label_flip", "noise")
    scale: float = at_least(0)


@dataclass
class Replay(Budget):
    fraction: float = between(0, 0.9)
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
    finetune_steps: int = at_least(0)


@dataclass
class Select:
    metric: str | None = value()
    mode: str | None = one_of("max", "min")
    patience: int | None = at_least(1)
    fall_back: bool = value()
    target: float | None = value()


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


@dataclass
class Config:
    algo: Any = value()
    model: Any = value()
    data: Any = value()
    partition: Any = value()
    task: Any = value()
    loss: Any = value()
    optimizer: Any = value()
    scheduler: Any = value()
    server_optimizer: Any = value()
    server_scheduler: Any = value()
    sampler: Any = value()
    aggregator: Any = value()
    compression: Any = value()
    privacy: Any = value()
    engine: Any = value()
    device: Any = value()
    trainer: Any = value()
    seed: int = at_least(0)
    rounds: int = at_least(0)
    clients_per_round: int = at_least(1)
    weighting: str | None = one_of("examples", "uniform", "processed")
    server_clip_norm: float | None = above(0)
    drop_non_finite: bool = value()
    init_from: str | None = path()
    init_optimizer: bool = value()
    resume: str | None = path()
    trust: list[str] = value()
    allow_changed: list[str] = one_of("code", "data")
    local: Local = value()
    params: Params = value()
    augment: Augment = value()
    bptt: Bptt = value()
    stragglers: Stragglers = value()
    faults: Faults = value()
    replay: Replay = value()
    scheduled_sampling: ScheduledSampling = value()
    token_privacy: TokenPrivacy = value()
    gradients: Gradients = value()
    eval: Eval = value()
    select: Select = value()
    checkpoint: Checkpoint = value()
    client_state: ClientState = value()
    report: Report = value()
