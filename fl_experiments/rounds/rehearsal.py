"""The one dry run: rounds on scratch state, which show what an algorithm does before the run begins."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from fl_experiments.algorithms import Clients, ServerState
from fl_experiments.core.plan import Plan
from fl_experiments.core.requests import Fit, Fitted, Wrapper
from fl_experiments.optim.optimizers import OptimizerRecipe, ServerOptimizer
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.aggregation import Aggregation, Mean
from fl_experiments.parts.conflicts import Does, Fact, Rules, RulesOut
from fl_experiments.parts.part import Block, ExchangeRecord, Part, Use
from fl_experiments.records.client_state import ClientState
from fl_experiments.rounds.assembly import Assembly
from fl_experiments.rounds.cohort import Attendance, Barrier, Cohort, ScoreClients
from fl_experiments.rounds.method import ABOUT_UPLOADS, ServerStep
from fl_experiments.rounds.server import RoundServer
from fl_experiments.rounds.trainer import Trainer

NOBODY = np.zeros(0, np.int64)


class FederatedRehearsal:
    """The `Rehearsal` of a federated run.

    Attributes:
        cohorts: How many cohorts the algorithm selects in a round.
        cohort_shares: The same, but one that is drawn among some clients counts by its size.
        groups: The clients that each is drawn among, if those are some fixed groups.
        takes_everyone: Whether one of them has all clients.
        steps: Whether it takes the server's step.
    """

    def __init__(self, trainer: Trainer, assembly: Assembly, state: ServerState) -> None:
        self.trainer = trainer
        self.assembly = assembly
        self.state = state
        self.federation = trainer.setup.federation
        self.horizon = trainer.setup.horizon
        self.cohorts = 1
        self.cohort_shares = 1.0
        self.groups: list[np.ndarray] = []
        self.takes_everyone = False
        self.steps = True

    def check_own_round(self) -> None:
        """Refuse what the algorithm's round does against the parts, and the settings that it leaves without effect."""
        servers = self._rounds(NOBODY, [], in_full=False)
        used = {name for server in servers for name in server.used}
        for declared in (each.declared for server in servers for each in server.exchanges):
            if any(not each.exact and any(declared.sizes[name]) for name, each in declared.uploads.items()):
                used.add("uploads")
        self.cohorts = max(len(server.selections) for server in servers)
        self.cohort_shares = max(sum(map(self._share_of, server.groups)) for server in servers)
        self.groups = _fixed_groups(servers[0].groups, servers[-1].groups)
        self.takes_everyone = "everyone" in used or not self.cohorts
        self.steps = "step" in used
        name = self.assembly.method.label
        unused = [
            ({"uploads"}, ABOUT_UPLOADS, f"With {name} nothing is sent"),
            ({"means"}, Fact.ROBUST, f"{name} combines the uploads by its own rule"),
            ({"means", "weights"}, Fact.UNEQUAL_WEIGHTS, f"{name} weighs the clients itself"),
            ({"step"}, Fact.SERVER_STEP, f"{name} takes no step of the server's optimizer"),
            ({"sampler"}, Fact.OTHER_SAMPLER, f"{name} draws no cohort"),
            ({"architectures"}, Fact.SEVERAL_ARCHITECTURES, f"{name} trains one architecture"),
            ({"topology"}, Fact.TOPOLOGY, f"{name}'s clients talk to the server only"),
        ]
        Rules(RulesOut(facts, why) for uses, facts, why in unused if not uses & used).check(*self.assembly.done)
        for server in servers:
            smallest = min((len(each.ids) for each in server.selections), default=0)
            if any(each.declared.uploads and len(each.cohort.ids) < smallest for each in server.exchanges):
                self.assembly.rules.check(Does(Fact.DIVIDES_COHORT, f"{name} divides it among several exchanges"))

    def _share_of(self, group: np.ndarray | None) -> float:
        """The size of a cohort that is drawn among these clients, as a multiple of `clients_per_round`."""
        selector = self.assembly.timing.selector
        return 1.0 if group is None else selector.size_among(group) / selector.size

    def train(self, ids: np.ndarray, see: Callable[[int, Block], None], in_full: bool = False) -> None:
        self._rounds(ids, [_BlockViewer(see)], in_full)

    def score(self) -> None:
        server = RoundServer(self.trainer, self.assembly, replace(self.state, round=1))
        self.assembly.timing.selector.draw(1, server.survey)
        if self.trainer.personal:
            architecture = self.trainer.setup.architectures[0]
            clients = self.trainer.clients(self.federation.trainable[:1], "scoring", 1, architecture=architecture)
            self.assembly.method.algorithm.personal(clients, server.state)

    def participations(self) -> Counter[int]:
        if self.groups and not self.takes_everyone:
            return self.assembly.timing.participations_among(self.groups, self.horizon)
        if self.takes_everyone or self.cohorts > 1:
            return Counter(dict.fromkeys(self.federation.trainable.tolist(), self.horizon))
        return self.assembly.timing.participations(self.horizon)

    def _rounds(self, ids: np.ndarray, parts: list[Part], in_full: bool) -> list[RoundServer]:
        """Play the first round, and then the last."""
        method = self.assembly.method
        real = self.assembly.aggregation
        trainer = copy.copy(self.trainer)
        trainer.client_state = ClientState(self.trainer.setup.client_state_bytes)
        trainer.paths = []
        trainer.parts = self.trainer.parts if in_full else [_SingleSteps(), *self.trainer.parts]
        aggregation = Aggregation(Mean(), real.chosen, self.federation, real.seed, real.device)
        plain = ServerOptimizer(OptimizerRecipe(settings={"lr": 1.0}), Schedule(), self.state.weights[:0])
        server_step = ServerStep(plain, None)
        server_step.rate = 1.0
        assembly = replace(
            self.assembly,
            parts=parts,
            timing=_FixedCohort(self.assembly.timing, ids, adds_a_cohort=method.has_own_round),
            aggregation=aggregation,
            server_step=server_step,
            drops_non_finite=True,
            use=Use.REHEARSAL,
        )
        servers = []
        state = self.state
        rounds = [1] if in_full or self.horizon <= 1 else [1, self.horizon]
        for round in rounds:
            server = RoundServer(trainer, assembly, replace(state, round=round))
            servers.append(server)
            if method.has_own_round:
                state = server.run()
            else:  # `combine` and the server's step have nothing to show
                server.exchange(server.select(), method.algorithm.train)
            for exchange in server.exchanges:
                exchange.forget_uploads()
        return servers


def _fixed_groups(first: list[np.ndarray | None], last: list[np.ndarray | None]) -> list[np.ndarray]:
    """The groups among which two rounds drew their cohorts, if those were the same and none had all clients."""
    groups = [group for group in (*first, *last) if group is not None]
    count = len(first)
    if len(last) != count or len(groups) != 2 * count:
        return []
    return groups[:count] if all(map(np.array_equal, groups[:count], groups[count:])) else []


class _FixedCohort(Barrier):
    """Selects the clients that a part wants to see, beside an ordinary cohort if the round may need one."""

    def __init__(self, real: Barrier, ids: np.ndarray, adds_a_cohort: bool) -> None:
        super().__init__(real.selector, None)
        self.ids = ids
        self.adds_a_cohort = adds_a_cohort

    def select(
        self, round: int, score: ScoreClients, everyone: bool = False, draw: int = 0, among: np.ndarray | None = None
    ) -> Cohort:
        population = self.selector.federation.trainable if among is None else among
        usual = population if everyone else population[: self.selector.size_among(population)]
        ids = self.ids if among is None else np.intersect1d(self.ids, among)
        ids = np.union1d(ids, usual) if self.adds_a_cohort else ids
        return Cohort(ids, None, Attendance(len(ids), len(ids)))


class _BlockViewer(Part):
    """Shows each block to a function."""

    needs_whole_cohort = True

    def __init__(self, see: Callable[[int, Block], None]) -> None:
        self.see = see

    def on_blocks(self, blocks: Iterable[Block], exchange: ExchangeRecord) -> Iterator[Block]:
        for block in blocks:
            self.see(exchange.round, block)
            yield block


class _SingleSteps(Part):
    """Cuts every fit down to its first step."""

    def equip(self, clients: Clients, use: Use) -> Clients:
        return replace(clients, engine=_OneStep(clients.engine))


class _OneStep(Wrapper):
    def fit(self, request: Fit) -> Fitted:
        plan = request.plan
        return self.engine.fit(replace(request, plan=Plan(plan.batches, plan.first, plan.steps.clip(max=1))))
