"""From the settings of a federated run to its list of parts. This is the one place that names them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fl_experiments.algorithms import Asynchronous, Cut, FedAvg, Federation, LowRank, ServerState, Topology
from fl_experiments.data.federation import Role
from fl_experiments.engines.pooled import Training
from fl_experiments.errors import InputError
from fl_experiments.optim.optimizers import OptimizerRecipe, ServerOptimizer
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.aggregation import Aggregation, Reducer
from fl_experiments.parts.compression import Compression, Uncompressed
from fl_experiments.parts.conflicts import Does, Fact, Rules
from fl_experiments.parts.messages import Declarations, Encoding, uncompressed
from fl_experiments.parts.part import Part, Use
from fl_experiments.parts.privacy.dp_sgd.part import DpSgd
from fl_experiments.parts.privacy.gaussian import CentralPrivacy, ExamplePrivacy
from fl_experiments.parts.privacy.of_clients import NoiseAtClients, NoiseAtServer
from fl_experiments.parts.privacy.tokens import TokenPrivacy
from fl_experiments.parts.replay import Replay
from fl_experiments.parts.robustness.faults import Faults, FaultyClients
from fl_experiments.parts.robustness.own import OwnFunction
from fl_experiments.parts.staleness import Discount
from fl_experiments.parts.timing.clock import Clock
from fl_experiments.parts.timing.system import Fleet, System
from fl_experiments.parts.traffic import Traffic
from fl_experiments.rounds.cohort import Barrier, Sampler, Selector, Stragglers
from fl_experiments.rounds.method import Method, ServerStep
from fl_experiments.rounds.queue import PlannedClients, Queue
from fl_experiments.rounds.trainer import Setup


@dataclass(frozen=True, eq=False)
class RoundSettings:
    """What the config chose for a federated round. `config` has its plain keys, and the rest are its built options."""

    config: Mapping[str, Any]
    is_resumed: bool
    algorithm: FedAvg
    clients_per_round: int
    sampler: Sampler
    server_optimizer: OptimizerRecipe
    server_schedule: Schedule
    reducer: Reducer
    compression: Uncompressed
    attack: OwnFunction | None
    replay: Training | None
    system: System | None
    topology: Callable[[], Any] | None
    """Gives a NetworkX graph."""


@dataclass(eq=False)
class Assembly:
    """What a round runs on: all `parts` in the order of their hooks, and by name those that every round has."""

    parts: list[Part]
    method: Method
    timing: Barrier
    aggregation: Aggregation
    server_step: ServerStep
    rules: Rules
    done: list[Does]
    """All that the settings and the parts do."""
    encoding: Encoding
    drops_non_finite: bool
    federation: Federation
    topology: Topology | None
    use: Use = Use.TRAINING
    usual_uploads: dict[str, Declarations] = field(default_factory=dict)
    """By architecture, those of an exchange that names none."""
    cuts: dict[int, Cut] = field(default_factory=dict)
    """Those that the algorithm has asked for, by the layers of their front."""

    @cached_property
    def server_federation(self) -> Federation:
        """The server's rows as those of one client."""
        return self.federation.as_one_client(Role.SERVER)


def parts_of_any_trainer(setup: Setup) -> list[Part]:
    """Those that centralized training has too."""
    if isinstance(setup.privacy, ExamplePrivacy):
        return [DpSgd(setup.privacy, [each.context for each in setup.architectures])]
    return []


def audits(setup: Setup, shows_uploads: bool, faults: Sequence[Part] = ()) -> list[Part]:
    """The config's attacks. They spare the faulty clients, whose uploads do not come from their true rows."""
    if setup.audit is None:
        return []
    clients = setup.scoring.clients_among(len(setup.federation.names), setup.seed)
    faulty = next((part.faulty for part in faults if isinstance(part, FaultyClients)), ())
    return setup.audit.parts(setup.federation, setup.context, np.setdiff1d(clients, faulty), shows_uploads)


def assemble(
    setup: Setup, settings: RoundSettings, method: Method, state: ServerState, planned: PlannedClients
) -> Assembly:
    """Make the parts, and refuse those that cannot be combined."""
    context = setup.context
    federation = setup.federation
    seed = setup.seed
    config = settings.config
    algorithm = settings.algorithm
    queued = algorithm if isinstance(algorithm, Asynchronous) else None
    privacy = setup.privacy if isinstance(setup.privacy, CentralPrivacy) else None
    central = privacy if privacy and privacy.central else None
    shared = method.shared(context)
    if "batch" in (setup.schedule.interval, settings.server_schedule.interval):
        raise InputError("A federated schedule steps by round. Remove interval=batch, or use algo=centralized.")

    selector = Selector(
        federation,
        seed,
        settings.clients_per_round,
        settings.sampler,
        Stragglers(**config["stragglers"]),
        secret_draws=central.generator if central else None,
        over_selection=settings.system.over_selection if settings.system else 0.0,
    )
    clock = None
    if settings.system:
        counts_lengths = context.task.units(federation.rows) is not None
        clock = Clock(Fleet(settings.system, federation, seed), None if queued else selector.size, counts_lengths)
    timing = Queue(selector, clock, setup, method, planned) if queued else Barrier(selector, clock)
    aggregation = Aggregation(settings.reducer, config["weighting"], federation, seed, context.device)
    settings.server_schedule.bind(settings.server_optimizer.rate, setup.horizon)
    like = shared.weights.of((state.models or state).weights)
    optimizer = ServerOptimizer(settings.server_optimizer, settings.server_schedule, like)
    server_step = ServerStep(optimizer, config["server_clip_norm"])
    faults = Faults(**config["faults"], resumed=settings.is_resumed)
    of_faults = faults.parts(federation, context, timing.uploads_per_round, settings.attack)
    # Central privacy shows others only the model. LoRA's products travel apart, so an update would hold just the head.
    shows_updates = not central and not isinstance(algorithm, LowRank)
    token_privacy = TokenPrivacy(**config["token_privacy"])
    token_privacy.bind(context, federation)

    listed = [  # a part that the config leaves off is None or False here
        method,
        timing,
        *of_faults,
        *parts_of_any_trainer(setup),
        clock,
        token_privacy,
        privacy and not central and NoiseAtClients(privacy, shared, seed, selector.size),
        settings.compression.lossy and Compression(settings.compression),
        central and NoiseAtServer(central, shared, seed, selector.size, len(federation.trainable)),
        *audits(setup, shows_updates, of_faults),
        queued and Discount(queued),
        aggregation,
        server_step,
        Traffic(shared),
        settings.replay and Replay(context, federation, settings.replay, setup.horizon),
    ]
    parts = [part for part in listed if isinstance(part, Part) and part]
    rules = Rules(rule for part in parts for rule in part.rules_out())
    done = [*setup.does(), *_done_by(settings), *(each for part in parts for each in part.does())]
    rules.check(*done)
    timing.check()
    settings.reducer.check(timing.uploads_per_round)
    counts_alike = queued or method.traits.ignores_weighting or not rules.allow(Fact.UNEQUAL_WEIGHTS)
    aggregation.default_weighting = "uniform" if counts_alike else method.traits.weighting
    return Assembly(
        parts=parts,
        method=method,
        timing=timing,
        aggregation=aggregation,
        server_step=server_step,
        rules=rules,
        done=done,
        encoding=next((part.encoding for part in parts if part.encoding), uncompressed),
        drops_non_finite=config["drop_non_finite"],
        federation=federation,
        topology=Topology.of(settings.topology, federation.trainable) if settings.topology else None,
    )


def _done_by(settings: RoundSettings) -> Iterator[Does]:
    """What the settings do that have no part of their own."""
    if settings.config["drop_non_finite"]:
        yield Does(Fact.DROPS_NON_FINITE, "drop_non_finite is set", "remove it")
    for key in ("patience", "fall_back"):
        if settings.config["select"][key]:
            yield Does(Fact.USES_EVERY_MODEL, f"select.{key} decides by the score of every round", "remove it")
    if settings.topology:
        yield Does(Fact.TOPOLOGY, "a topology is set", "remove it")
