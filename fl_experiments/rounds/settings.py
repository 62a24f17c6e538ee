"""The settings of a federated round. `conflicts.py` says which of them cannot be combined."""

from dataclasses import dataclass, field

from fl_experiments.algorithms import Asynchronous, FedAvg
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.optim.schedules import Schedule
from fl_experiments.parts.compression import Uncompressed
from fl_experiments.parts.privacy.gaussian import CentralPrivacy
from fl_experiments.parts.robustness.faults import Faults
from fl_experiments.parts.robustness.reducers import Mean, Reducer
from fl_experiments.rounds import cohort
from fl_experiments.rounds.pooled import Training
from fl_experiments.rounds.timing.system import System
from fl_experiments.rounds.token_privacy import TokenPrivacy
from fl_experiments.rounds.trainer import Setup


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
    def algorithm_name(self) -> str:
        """For messages. An asynchronous algorithm's traits are those of its clients' part, so that is named too."""
        client = self.algorithm.client if isinstance(self.algorithm, Asynchronous) else None
        return " with ".join(type(each).__name__ for each in (self.algorithm, client) if each)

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
