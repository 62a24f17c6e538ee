"""The user's functions that see each round of a run, and may stop it."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_experiments.errors import place_in_own_code, with_place


@dataclass(frozen=True)
class Round:
    """What a callback gets after each round. The callback stops the run by returning True, or the reason as text.

    The dicts are copies, so a callback may keep or change them.

    Attributes:
        number: The round that has just ended, from 1.
        metrics: Its metrics, by name. `val/*` and `test/*` are there only if the round was evaluated.
        settings: The run's settings by their config names, such as `algo` and `optimizer.lr`.
        folder: The run's folder. In a sweep each job has its own, named after its swept values.

    Example:
        >>> import fl_experiments as fl
        >>> def enough(round: fl.Round):
        ...     if round.number == 2:
        ...         return f"{round.settings['algo']} has had enough"
        >>> stopped = fl.run("rounds=50", callbacks=[enough], quiet=True)
        >>> stopped.status, stopped.result["rounds"], stopped.result["stopped"]
        ('finished', 2, 'fedavg has had enough')
    """

    number: int
    metrics: dict[str, float]
    settings: dict[str, Any] = field(repr=False)
    folder: Path


Callback = Callable[[Round], object]


class Callbacks:
    """One run's callbacks."""

    def __init__(self, functions: Iterable[Callback]) -> None:
        self.functions = list(functions)
        self.failure: str | None = None
        """Which callback raised an error, when and where."""

    def reason_to_stop(self, make_round: Callable[[], Round]) -> str | None:
        """Call each of them with a `Round` of its own, and give the first reason to stop."""
        reasons = [self._call(function, make_round()) for function in self.functions]
        return next(filter(None, reasons), None)

    def _call(self, function: Callback, round: Round) -> str | None:
        name = getattr(function, "__name__", type(function).__name__)
        try:
            answer = function(round)
        except Exception as error:
            _, *frames = traceback.extract_tb(error.__traceback__)
            # Code that was typed at a prompt has no file, so it is not known as the user's own.
            place = place_in_own_code(error)
            if place is None and frames:
                place = f"{frames[0].filename}, line {frames[0].lineno}"
            cause = with_place(f"{type(error).__name__}: {error}", place)
            self.failure = f"The callback {name} failed after round {round.number}: {cause}"
            raise
        if isinstance(answer, str):
            return answer
        # Other values do not stop a run, since a lambda returns whatever its one call does, as `file.write` a count.
        if isinstance(answer, np.generic | torch.Tensor) and answer.ndim == 0:
            answer = answer.item()
        return f"The callback {name} returned True." if answer is True else None
