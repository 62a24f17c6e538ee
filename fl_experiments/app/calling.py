"""What `run` and `sweep` share: checking their arguments, and leaving the caller's process as they found it."""

import inspect
import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import nn

from fl_experiments.app.config.composer import Override, target_key
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.build_data import SPLIT_KEYS
from fl_experiments.data.dataset import Dataset
from fl_experiments.engines.machine import preserve_global_state
from fl_experiments.errors import InputError, closed_output_ignored


def check_arguments(function: str, overrides: Sequence[object], model: object, data: object, callbacks: object) -> None:
    """Refuse arguments of the wrong kind, before anything is trained."""
    if not all(isinstance(line, str) for line in overrides):
        raise InputError(
            f'{function}() takes each override as a text of its own, as in {function}("algo=fedprox", "rounds=5").'
        )
    if not isinstance(model, nn.Module | None):
        raise InputError('model= takes a torch.nn.Module. Choose a built-in model with an override, as in "model=cnn".')
    if not isinstance(data, Dataset | None):
        raise InputError(
            "data= takes a Dataset. Make one with fl_experiments.from_tensors(x, y) or from_dataset(train)."
        )
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks= takes a list of functions, as in callbacks=[print].")
    for callback in callbacks:
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                inspect.signature(callback).bind("the round")
        except TypeError as error:
            raise InputError(
                f"A callback must take one argument, a fl_experiments.Round with number, metrics, settings and folder. "
                f"{getattr(callback, '__name__', callback)} does not: {error}."
            ) from error


def with_given(job: Job, given: PythonParts, overrides: Sequence[Override]) -> Job:
    """The job with its `model` and `data` groups replaced by the given objects' types. The keys of the split stay."""
    for part, stand_in in (("model", given.model), ("data", given.data)):
        if stand_in is None:
            continue
        kept = {key: job.config[part][key] for key in SPLIT_KEYS if key in job.config[part]}
        for key in map(target_key, overrides):
            section, _, name = key.partition(".")
            if section == part and name not in kept:
                raise InputError(f"{key} has no effect, because {part}= is given. Remove one of them.")
        choices = {group: option for group, option in job.choices.items() if group != part}
        job = replace(job, config=job.config | {part: {"given": type(stand_in).__name__, **kept}}, choices=choices)
    return job


@contextmanager
def preserve_caller_state() -> Iterator[None]:
    """Afterwards, restore the thread count, random generators, streams and log level of the caller's process."""
    logger = logging.getLogger("fl_experiments")
    level = logger.level
    try:
        with preserve_global_state(), closed_output_ignored():
            yield
    finally:
        logger.setLevel(level)


def raise_for_signal(number: int) -> None:
    """Pass on a signal that was held back until the checkpoints were written. 0 stands for none."""
    if number == signal.SIGTERM:
        raise SystemExit(128 + number)
    if number:
        raise KeyboardInterrupt
