"""Runs from Python, without the command line."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from fl_experiments.app.config.composer import Composer, parse, quoted, target_key
from fl_experiments.app.config.job import Job
from fl_experiments.app.planning import is_multirun, plan_run, resumed_folder
from fl_experiments.app.run import single
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.build_data import SPLIT_KEYS
from fl_experiments.data.dataset import Dataset
from fl_experiments.engines.machine import as_guest
from fl_experiments.errors import Diverged, InputError, closed_output_ignored

_NO_SWEEPS = "run() trains one job, and takes no flags. For a sweep, call it in a loop or use the command line."


@dataclass(frozen=True)
class Run:
    """A run that has ended, as `run` returns it.

    Attributes:
        folder: The folder with the run's files.
        status: `finished` or `diverged`.
        metrics: The metrics of the last round, by name, such as `test/accuracy`.
        result: The whole content of result.json.
        model: The global model after the last good round, in eval mode.
    """

    folder: Path
    status: str
    metrics: dict[str, float]
    result: dict[str, Any] = field(repr=False)
    model: nn.Module = field(repr=False)


def run(
    *overrides: str,
    model: nn.Module | None = None,
    data: Dataset | None = None,
    folder: str | Path | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> Run:
    """Train one run, as the command line would with the same overrides.

    Args:
        *overrides: Hydra overrides, one in each string, such as `"algo=fedprox"`. `"resume=FOLDER"` continues a run.
        model: A model to train in place of the config's. It is copied, and its weights are the initial ones.
        data: A dataset to train on in place of the config's, as `from_tensors` makes it.
        folder: Where to write the run. The default is a new folder under `outputs/`.
        config_dir: A folder with your own options and code, as for `--config-dir`.
        quiet: Print warnings only.

    Returns:
        The run. One that diverges is returned too, with that status.

    Raises:
        InputError: The config or the data is bad, or the folder holds another run.
        StorageError: The run's files could not be written.
        KeyboardInterrupt: Ctrl-C was pressed. A checkpoint is written first.
        Exception: Any other failure, such as an error in your own model. result.json records it too.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("algo=fedprox", "algo.mu=0.1", "rounds=2", quiet=True)
        >>> trained.status, trained.result["rounds"]
        ('finished', 2)
        >>> 0 < trained.metrics["test/accuracy"] < 1
        True
    """
    _check_arguments(overrides, model, data)
    composer, given = Composer(config_dir), PythonParts(model, data)
    parsed = parse([*overrides, *([] if folder is None else [f"hydra.run.dir={quoted(str(folder))}"])])
    with as_guest(), closed_output_ignored():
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
    trainer.context.module.eval()
    return Run(ended.folder, ended.result["status"], ended.result["metrics"], ended.result, trainer.context.module)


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
    """The job with its `model` or `data` group replaced by the given object's type. The keys of the split stay."""
    kept = {key: job.config[part][key] for key in SPLIT_KEYS if key in job.config[part]}
    for key in given_keys:
        if key.partition(".")[0] == part and key.partition(".")[2] not in kept:
            raise InputError(f"{key} has no effect, because {part}= is given. Remove one of them.")
    choices = {group: name for group, name in job.choices.items() if group != part}
    return replace(job, config=job.config | {part: {"given": type(stand_in).__name__, **kept}}, choices=choices)
