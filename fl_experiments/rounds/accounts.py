"""A federated run's account of the privacy that it has spent, and the check that no buffer escapes the noise."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fl_experiments.core.requests import Trained
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.accountant import Account, History
from fl_experiments.parts.privacy.gaussian import CentralPrivacy, LocalPrivacy
from fl_experiments.parts.stages import Traffic
from fl_experiments.rounds.cohort import Selector
from fl_experiments.rounds.dp_sgd.ledger import with_steps
from fl_experiments.rounds.server import Server
from fl_experiments.rounds.trainer import Metrics, Trainer


class ClientAccounts:
    """Counts the releases of central or local privacy. Without either, every method does nothing."""

    def __init__(self, privacy: CentralPrivacy | None, server: Server) -> None:
        self.privacy, self.server = privacy, server
        self.visits: Counter[int] = Counter()
        """The times that each client has trained, under local privacy."""

    def open(self, trainer: Trainer, selector: Selector, participations: Callable[[], Counter[int]]) -> None:
        """Before the first round: settle the noise, and try whether training changes a shared buffer.

        `participations` gives the most times that each client will train.
        """
        if self.privacy is None:
            return
        if self.server.buffers.sizes:
            largest = np.array([trainer.setup.federation.train.sizes.argmax()])
            work = replace(trainer.context.work, epochs=None, steps=1)
            clients = replace(trainer.clients(largest, "trial", 0, 0.0, 0.0), paths=None)
            self.require_constant_buffers(clients.fit(self.server.state, work=work))
        self.seed, self.rate = trainer.setup.seed, selector.chance
        releases = trainer.setup.horizon
        if not self.privacy.central and self.privacy.epsilon is not None:
            releases = max(participations().values(), default=0)
        self.privacy.calibrate([((self.rate, max(releases, 1)),)])
        self.privacy.expect(selector.size)

    def require_constant_buffers(self, trained: Trained) -> None:
        """Under privacy no buffer is sent, which is right only for those that training leaves as they are."""
        part = self.server.buffers
        if self.privacy is None or not part.sizes:
            return
        changed = (part.of(trained.buffers) != part.of(self.server.state.buffers)).any(0).split(part.sizes)
        if name := next((name for name, values in zip(part.names, changed, strict=True) if values.any()), None):
            raise InputError(
                f"Training changes the buffer '{name}', and sharing it would void the privacy guarantee. Use "
                "model.norm=group in place of BatchNorm, or keep its statistics local with algo=fedbn."
            )

    def charge(self, round: int, ids: np.ndarray, traffic: Traffic) -> Metrics:
        """Count a round in which these clients trained, give its metrics of privacy, and move an adaptive clip."""
        if self.privacy is None:
            return {}
        if not self.privacy.central:
            self.visits.update(ids.tolist())
        releases = round if self.privacy.central else max(self.visits.values(), default=0)
        metrics = {"privacy/epsilon": self.privacy.worst_epsilon([((self.rate, releases),)])}
        if traffic.clients:
            metrics["privacy/clipped"] = int(traffic.clipped) / traffic.clients
        if self.privacy.clip_quantile is not None:
            metrics["privacy/clip"] = self.privacy.bound
            self.privacy.adapt(traffic.clients, int(traffic.clipped), self.privacy.generator(self.seed, "count", round))
        return metrics

    def remarks(self) -> dict[str, Any]:
        """Its entries for result.json."""
        return self.privacy.remarks() if self.privacy else {}

    def state(self) -> dict[str, Any]:
        """Its entries in the trainer's state."""
        settled = {"noise": self.privacy.multiplier, "clip": self.privacy.bound} if self.privacy else {}
        return {"visits": list(self.visits.items())} | settled

    def restore(self, state: Mapping[str, Any]) -> None:
        self.visits = Counter(dict(state["visits"]))
        if self.privacy and state.get("noise") is not None:  # another version of the accountant may differ
            self.privacy.use(state["noise"])
            self.privacy.bound = state.get("clip", self.privacy.clip)


def stored_account(checkpoint: Mapping[str, Any], clients: int) -> Account:
    """What the private run of a checkpoint has spent by itself. `clients` is the number of its clients that train."""
    state = checkpoint["trainer"]
    if "ledger" in state:
        histories: dict[int, History] = {}
        for client, rate, steps in state["ledger"]["entries"]:
            histories[client] = with_steps(histories.get(client, ()), [(rate, steps)])
        return state["ledger"]["noise"], tuple(set(histories.values()))
    config = checkpoint["config"]
    noise = state.get("noise", config["privacy"]["noise"])
    if noise is None:
        raise InputError("The checkpoint of init_from does not record its noise. Resume that run once, to add it.")
    if config["privacy"]["_target_"] == "fl_experiments/privacy/local":
        visits = max((count for _, count in state["visits"]), default=0)
        return noise / LocalPrivacy.sensitivity, (((1.0, visits),),)
    return noise, (((min(config["clients_per_round"] / clients, 1.0), checkpoint["round"]),),)
