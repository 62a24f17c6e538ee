"""Runs from Python, without the command line."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fl_experiments.app.config.composer import Composer, parse, quoted, target_key
from fl_experiments.app.config.job import Job
from fl_experiments.app.planning import is_multirun, plan_run, resumed_folder
from fl_experiments.app.run import single
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.build_data import SPLIT_KEYS
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import Diverged, InputError

_NO_SWEEPS = "run() trains one job, and takes no flags. For a sweep, call it in a loop or use the command line."


@dataclass(frozen=True)
class Run:
    folder: Path
    status: str
    """`finished` or `diverged`."""
    metrics: dict[str, float]
    """Of the last round."""
    result: dict[str, Any] = field(repr=False)
    """All of result.json."""
    model: nn.Module = field(repr=False)
    """The global model after the last good round, in eval mode."""


@contextmanager
def _torch_left_as_found() -> Iterator[None]:
    """A run sets torch's threads and seeds its generator, and the caller's own work should notice neither."""
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)


def run(
    *overrides: str,
    model: nn.Module | None = None,
    data: Dataset | None = None,
    folder: str | Path | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> Run:
    """Run the config that these overrides give, as in `run("algo=fedprox", "algo.mu=0.1")`.

    `model` and `data` stand in for the config's. The model is copied, and its weights are the initial ones.
    A bad config raises InputError. A run that diverges is a result; any other failure is raised.
    Ctrl-C writes a checkpoint, and then raises KeyboardInterrupt.
    """
    _check_arguments(overrides, model, data)
    composer, given = Composer(config_dir), PythonParts(model, data)
    parsed = parse([*overrides, *([] if folder is None else [f"hydra.run.dir={quoted(str(folder))}"])])
    with _torch_left_as_found():
        if (resumed := resumed_folder(parsed)) is not None:
            ended = single.resume(composer, parsed, resumed, given, shown=not quiet)
        else:
            if any(each.is_sweep_override() for each in parsed) or is_multirun(composer.base(parsed)):
                raise InputError(_NO_SWEEPS)
            planned = plan_run(composer, parsed)
            job = planned.job
            for part, stand_in in (("model", model), ("data", data)):
                if stand_in is not None:
                    job = _standing_in(job, part, stand_in, [target_key(override) for override in parsed])
            ended = single.start(composer, job, planned.destination, given, shown=not quiet)
    error, trainer = ended.execution.error, ended.execution.trainer
    if error is not None and not isinstance(error, Diverged):
        raise error
    if ended.signal == signal.SIGTERM:
        raise SystemExit(128 + ended.signal)
    if ended.signal or ended.result["status"] == "interrupted":
        raise KeyboardInterrupt
    trainer.context.layout.write(trainer.model)
    return Run(
        ended.folder, ended.result["status"], ended.result["metrics"], ended.result, trainer.context.module.eval()
    )


def _check_arguments(overrides: Sequence[object], model: object, data: object) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise InputError('run() takes each override as a text of its own, as in run("algo=fedprox", "rounds=5").')
        if override.startswith("-"):
            raise InputError(_NO_SWEEPS)
    if not isinstance(model, nn.Module | None):
        raise InputError('model= takes a torch.nn.Module. Choose a built-in model with an override, as in "model=cnn".')
    if not isinstance(data, Dataset | None):
        raise InputError("data= takes a Dataset. Make one with fl_experiments.from_tensors(x, y).")


def _standing_in(job: Job, part: str, stand_in: object, given_keys: list[str]) -> Job:
    """The job with only a note in place of a group. The keys of the split still apply."""
    kept = {key: job.config[part][key] for key in SPLIT_KEYS if key in job.config[part]}
    for key in given_keys:
        if key.partition(".")[0] == part and key.partition(".")[2] not in kept:
            raise InputError(f"{key} has no effect, because {part}= is given. Remove one of them.")
    choices = {group: name for group, name in job.choices.items() if group != part}
    return replace(job, config=job.config | {part: {"given": type(stand_in).__name__, **kept}}, choices=choices)
