"""The account of each client under DP-SGD: how many steps have touched its rows, and at which sampling rates."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fl_experiments.core.ranks import from_all, is_connected, rank
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.accountant import History
from fl_experiments.parts.privacy.gaussian import ExamplePrivacy

Result = TypeVar("Result")


class Charge(NamedTuple):
    """The steps of one client in one fit."""

    client: int
    rate: float
    steps: int
    on_all_ranks: bool = True


class Ledger:
    """Call `charge` for each fit, and `settle` at the end of each round."""

    def __init__(self, privacy: ExamplePrivacy) -> None:
        self.privacy = privacy
        self.histories: dict[int, History] = {}
        """By client, up to the last round."""
        self.pending: list[Charge] = []
        self.taken: Counter[int] = Counter()
        """Each client's steps so far, also the pending ones."""
        self.worst = 0.0

    def charge(self, ids: np.ndarray, rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Note a fit. Gives the steps that each client had taken before it, by which its draws are keyed."""
        before, on_all_ranks = [], is_connected()
        for client, rate, count in zip(ids.tolist(), rates.tolist(), steps.tolist(), strict=True):
            before.append(self.taken[client])
            if count:
                self.pending.append(Charge(client, rate, count, on_all_ranks))
                self.taken[client] += count
        return np.array(before)

    def undone_on_error(self, work: Callable[[np.ndarray], Result]) -> Callable[[np.ndarray], Result]:
        """The same work on a block of clients, but free of charge if it fails: nothing of it is then released."""

        def attempt(block: np.ndarray) -> Result:
            count = len(self.pending)
            try:
                return work(block)
            except BaseException:
                for charge in self.pending[count:]:
                    self.taken[charge.client] -= charge.steps
                del self.pending[count:]
                raise

        return attempt

    def settle(self) -> float:
        """Enter the round's charges, also those of the other ranks. Gives the largest ε of any client."""
        own = [charge for charge in self.pending if not charge.on_all_ranks]
        others = [charge for number, theirs in enumerate(from_all(own)) if number != rank() for charge in theirs]
        for charge in others:
            self.taken[charge.client] += charge.steps
        charges, self.pending = [*self.pending, *others], []
        for client, rate, steps, _ in charges:
            self.histories[client] = with_steps(self.histories.get(client, ()), [(rate, steps)])
        self.worst = max(self.worst, self.privacy.worst_epsilon({self.histories[each.client] for each in charges}))
        if (target := self.privacy.epsilon) is not None and self.worst > target:
            raise InputError(
                f"This round would take a client to ε = {self.worst:.4g} per example, beyond privacy.epsilon={target:g}"
                ", since it trains more than was foreseen at the start. Set privacy.noise in place of privacy.epsilon."
            )
        return self.worst

    def epsilons(self, ids: np.ndarray) -> np.ndarray:
        """The ε of each of these clients."""
        return np.array([self.privacy.worst_epsilon([self.histories.get(client, ())]) for client in ids.tolist()])

    def state(self) -> dict[str, Any]:
        """For a checkpoint, between rounds."""
        entries = [[client, *entry] for client, history in self.histories.items() for entry in history]
        return {"noise": self.privacy.multiplier, "worst": self.worst, "entries": entries}

    def restore(self, state: Mapping[str, Any]) -> None:
        """The noise is kept too, since another version of the accountant may calibrate it differently."""
        self.privacy.use(state["noise"])
        self.histories, self.taken, self.worst = {}, Counter(), state["worst"]
        for client, rate, steps in state["entries"]:
            self.histories[client] = with_steps(self.histories.get(client, ()), [(rate, steps)])
            self.taken[client] += steps


def with_steps(history: History, more: Iterable[tuple[float, int]]) -> History:
    """The history with more steps, each given with its sampling rate."""
    steps = Counter(dict(history))
    for rate, count in more:
        steps[rate] += count
    return tuple(sorted(steps.items()))
