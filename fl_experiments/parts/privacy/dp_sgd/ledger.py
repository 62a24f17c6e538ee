"""The account of each client under DP-SGD: how many steps have touched its rows, and at which sampling rates."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fl_experiments.core.ranks import from_all, is_connected, rank
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy


class Charge(NamedTuple):
    """The steps of one client in one fit."""

    client: int
    rate: float
    steps: int


class Ledger:
    """Each client's private steps so far. Call `enter` for each block, and `settle` at the end of each round."""

    def __init__(self, privacy: ExamplePrivacy) -> None:
        self.privacy = privacy
        self.histories: dict[int, History] = {}
        """By client, up to the last round."""
        self.pending: list[Charge] = []
        """The charges of the present round."""
        self.unshared: list[Charge] = []
        """The pending ones that the other ranks do not know."""
        self.taken: Counter[int] = Counter()
        """Each client's steps so far, also the pending ones."""
        self.worst = 0.0
        """The largest ε of any client, up to the last round."""

    def enter(self, charges: Sequence[Charge]) -> None:
        """Note the fits of a block."""
        self.pending += charges
        if not is_connected():  # a rank that serves its own share of the cohort acts as if it were alone
            self.unshared += charges
        for charge in charges:
            self.taken[charge.client] += charge.steps

    def merge(self) -> None:
        """Note what the other ranks have served."""
        for number, theirs in enumerate(from_all(self.unshared)):
            if number != rank():
                self.enter(theirs)
        self.unshared = []

    def settle(self) -> float:
        """Add the round's charges to the histories. Gives the largest ε of any client."""
        for client, rate, steps in self.pending:
            self.histories[client] = with_steps(self.histories.get(client, ()), [(rate, steps)])
        changed = {self.histories[charge.client] for charge in self.pending}
        self.pending = []
        self.unshared = []
        self.worst = max(self.worst, self.privacy.worst_epsilon(changed))
        self.privacy.require_within_target(self.worst)
        return self.worst

    def epsilons(self, ids: np.ndarray) -> np.ndarray:
        """The ε of each of these clients."""
        return np.array([self.privacy.worst_epsilon([self.histories.get(client, ())]) for client in ids.tolist()])

    def state(self) -> dict[str, Any]:
        """For a checkpoint, between rounds."""
        entries = [[client, *entry] for client, history in self.histories.items() for entry in history]
        return {"noise": self.privacy.multiplier, "worst": self.worst, "entries": entries}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, with its noise, since another version of the accountant may calibrate differently."""
        self.privacy.use(state["noise"])
        self.histories = histories_in(state)
        self.taken = Counter()
        for client, history in self.histories.items():
            self.taken[client] = sum(steps for _, steps in history)
        self.worst = state["worst"]


def histories_in(state: Mapping[str, Any]) -> dict[int, History]:
    """Each client's history in what `Ledger.state` gave."""
    histories: dict[int, History] = {}
    for client, rate, steps in state["entries"]:
        histories[client] = with_steps(histories.get(client, ()), [(rate, steps)])
    return histories


def with_steps(history: History, more: Iterable[tuple[float, int]]) -> History:
    """The history with more steps, each given with its sampling rate."""
    steps = Counter(dict(history))
    for rate, count in more:
        steps[rate] += count
    return tuple(sorted(steps.items()))
