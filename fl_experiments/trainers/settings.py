"""The settings of a federated round, and which of them cannot be combined."""

from dataclasses import dataclass, field

from fl_experiments.aggregation.compression import Uncompressed
from fl_experiments.aggregation.declarations import Declarations
from fl_experiments.aggregation.faults import Faults
from fl_experiments.aggregation.privacy import CentralPrivacy, LocalPrivacy
from fl_experiments.aggregation.reducers import Mean, Reducer
from fl_experiments.aggregation.uploads import UPDATE
from fl_experiments.algorithms import Asynchronous, FedAvg
from fl_experiments.errors import InputError
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.optim.schedules import Schedule
from fl_experiments.trainers import cohort
from fl_experiments.trainers.pooled import Training
from fl_experiments.trainers.timing.system import Fleet, System
from fl_experiments.trainers.token_privacy import TokenPrivacy
from fl_experiments.trainers.trainer import Setup


@dataclass(frozen=True, eq=False)
class RoundSettings:
    """The parts of a federated round, as the config chose them."""

    algorithm: FedAvg = field(default_factory=FedAvg)
    clients_per_round: int = 10
    sampler: cohort.Sampler = cohort.uniform
    weighting: str | None = None
    stragglers: cohort.Stragglers = field(default_factory=cohort.Stragglers)
    drop_non_finite: bool = False
    server_optimizer: OptimizerRecipe = field(default_factory=lambda: OptimizerRecipe(settings={"lr": 1.0}))
    server_schedule: Schedule = field(default_factory=Schedule)
    server_clip_norm: float | None = None
    reducer: Reducer = field(default_factory=Mean)
    compression: Uncompressed = field(default_factory=Uncompressed)
    privacy: CentralPrivacy | None = None
    faults: Faults = field(default_factory=Faults)
    replay: Training | None = None
    token_privacy: TokenPrivacy = field(default_factory=TokenPrivacy)
    system: System | None = None

    @property
    def buffer(self) -> int | None:
        """The uploads in one round of an asynchronous algorithm."""
        return self.algorithm.buffer if isinstance(self.algorithm, Asynchronous) else None

    @property
    def central_privacy(self) -> bool:
        return self.privacy is not None and self.privacy.central

    @property
    def actual_weighting(self) -> str:
        uniform = self.privacy or not self.reducer.weighted or self.algorithm.traits.ignores_weighting or self.buffer
        return self.weighting or ("uniform" if uniform else "examples")

    def selector(self, setup: Setup) -> cohort.Selector:
        """What draws the cohorts."""
        drawn = self.clients_per_round, self.sampler, self.stragglers, self.privacy
        return cohort.Selector(setup.federation, setup.seed, *drawn, self.system.over_selection if self.system else 0)

    def check(self, setup: Setup, declared: Declarations, selector: cohort.Selector, fleet: Fleet | None) -> None:
        """Refuse what cannot work. Each rule follows from what the parts declare about themselves."""
        traits, name = self.algorithm.traits, type(self.algorithm).__name__
        private, robust, reducer = self.privacy is not None, not self.reducer.weighted, type(self.reducer).__name__
        uneven = self.actual_weighting != "uniform"
        fix = f", or {traits.without_own_weights}" if traits.without_own_weights else ""
        size, metrics, shares_weights = selector.size, self.token_privacy, bool(declared.weights.sizes)
        slotted = [upload.name for upload in declared.uploads.values() if upload.slots]
        drops = self.drop_non_finite or metrics.max_extraction is not None or metrics.max_leakage is not None
        changes_uploads = private or robust or self.compression.lossy or self.faults.fraction or self.weighting
        conflicts = [
            (
                self.stragglers.fraction
                and not round(self.stragglers.fraction * size)
                and not (self.central_privacy or self.buffer),
                f"stragglers.fraction={self.stragglers.fraction} is none of a cohort of {size}. Raise it.",
            ),
            (
                private and not self.central_privacy and drops,
                "Under local privacy, being dropped would give a client's data away. "
                "Remove drop_non_finite and the thresholds of token_privacy.",
            ),
            (
                traits.plain_sgd and not setup.context.optimizer.plain_sgd,
                f"{name}'s formulas hold for plain SGD only. Use optimizer=sgd with optimizer.momentum=0.",
            ),
            (
                traits.tracks_population and self.weighting == "processed",
                f"{name} needs client weights that stay fixed. Use weighting=examples or weighting=uniform.",
            ),
            (
                traits.ignores_weighting and self.weighting is not None,
                f"{name} weighs the clients itself, so weighting does not apply. Remove it.",
            ),
            (
                robust and (traits.tracks_population or traits.own_weights),
                f"{name} relies on a weighted mean, which {reducer} is not. Use aggregator=mean with mixing=none{fix}.",
            ),
            (
                traits.exact_updates and (private or robust or self.compression.lossy),
                f"{name}'s step needs the exact mean of the clients' updates. "
                "Use privacy=none, aggregator=mean, mixing=none and compression=none.",
            ),
            (
                traits.own_server_step and self._changes_the_servers_step(),
                f"{name} takes the server's step by its own rule. "
                "Remove the server_optimizer, server_scheduler, server_clip_norm and replay settings.",
            ),
            (robust and uneven, f"{reducer} gives every client the same say. Remove weighting."),
            (
                private and traits.own_weights,
                f"{name} weighs updates by what clients report, which voids privacy. Use privacy=none{fix}.",
            ),
            (private and uneven, f"weighting={self.weighting} voids the privacy guarantee. Remove it."),
            (
                self.central_privacy and robust,
                f"Central privacy bounds a sum, so {reducer} voids it. "
                "Use aggregator=mean with mixing=none, or privacy=local.",
            ),
            (
                self.central_privacy and self.sampler not in (cohort.uniform, cohort.poisson),
                "Central privacy is accounted for Poisson sampling, so another sampler voids it. Remove the sampler.",
            ),
            (
                private and selector.surveys,
                "The sampler chooses by sizes or losses, which voids the privacy guarantee. Remove the sampler.",
            ),
            (
                private and slotted,
                f"With {name}, the choice of what a client sends gives its data away. Use privacy=none.",
            ),
            (
                UPDATE in slotted and self.replay,
                f"{name} keeps several models, and replay trains one. Remove replay.fraction.",
            ),
            (
                not shares_weights
                and len(declared.uploads) == 1
                and (changes_uploads or self._changes_the_servers_step()),
                f"With {name} nothing is sent, so settings of the server and the uploads do not apply. Remove them.",
            ),
            (
                not shares_weights and self._changes_the_servers_step(),
                f"With {name} no weights are sent, so settings of the server's step do not apply. Remove them.",
            ),
            (
                "batch" in (setup.schedule.interval, self.server_schedule.interval),
                "A federated schedule steps by round. Remove interval=batch, or use algo=centralized.",
            ),
        ]
        for holds, message in (*self._conflicts_of_time(selector, fleet), *conflicts):
            if holds:
                raise InputError(message)
        self.reducer.check(self.buffer or size)
        self.faults.check(self.buffer or size, self.central_privacy)

    def _conflicts_of_time(self, selector: cohort.Selector, fleet: Fleet | None) -> list[tuple[object, str]]:
        """Of simulated time and asynchronous training with the other settings."""
        name, system = type(self.algorithm).__name__, self.system
        over_selects = system is not None and system.over_selection
        races = system is not None and (over_selects or system.deadline or self.buffer)
        return [
            (
                self.buffer and over_selects,
                f"{name} waits for no cohort, so system.over_selection does not apply. Remove it.",
            ),
            (
                over_selects and not selector.spare,
                f"system.over_selection needs spare clients, but all {selector.size} take part in every round. "
                "Lower clients_per_round, or remove it.",
            ),
            (
                self.buffer and self.stragglers.fraction and not self.stragglers.keep,
                f"{name} waits for nobody, so it has no reason to drop stragglers. Remove stragglers.keep=false, and "
                "use system.dropout or system.deadline to lose jobs.",
            ),
            (
                self.buffer == 1 and (not self.reducer.weighted or self.weighting not in (None, "uniform")),
                f"Here {name} applies each upload alone, so there is nothing to weigh or compare. Use aggregator=mean "
                "without weighting or mixing, or algo=fedbuff with a larger algo.buffer.",
            ),
            (
                self.buffer and (self.algorithm.traits.own_weights or self.algorithm.traits.tracks_population),
                f"{name} weighs uploads by their age, so its clients' part cannot weigh them too. Change algo.client.",
            ),
            (
                self.central_privacy and self.buffer,
                f"Central privacy is accounted for Poisson sampling, but with {name} the fast clients come first. "
                "Use privacy=example, or a synchronous algorithm.",
            ),
            (
                self.central_privacy and (over_selects or (fleet and not fleet.is_always_online)),
                "Central privacy needs each client to take part independently of the others. "
                "Remove system.over_selection, and set every availability to 1.",
            ),
            (
                isinstance(self.privacy, LocalPrivacy) and races,
                "Under local privacy, the time of an upload would give away how many rows its client has. "
                "Use privacy=example, or a synchronous algorithm without system.deadline and system.over_selection.",
            ),
        ]

    def _changes_the_servers_step(self) -> bool:
        server = self.server_optimizer
        tuned = (
            not server.plain_sgd
            or server.rate != 1
            or server.weight_decay
            or type(self.server_schedule) is not Schedule
        )
        return bool(tuned or self.server_clip_norm or self.replay)
