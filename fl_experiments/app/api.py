"""Runs and sweeps from Python, without the command line."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fl_experiments.app.calling import check_arguments, preserve_caller_state, raise_for_signal, with_given
from fl_experiments.app.config import hydra_keys
from fl_experiments.app.config.composer import Composer, Override, parse, quoted, target_key
from fl_experiments.app.config.hydra_keys import is_multirun, is_packed, is_search
from fl_experiments.app.planning import plan_run, plan_sweep, resumed_folder
from fl_experiments.app.results import load_results, load_table
from fl_experiments.app.run import single
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.callbacks import Callback
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.preparation import refuse_calls, with_preparation
from fl_experiments.app.run.stored import no_global_model
from fl_experiments.app.sweep import sweeping
from fl_experiments.app.terminal import collect_log
from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import Diverged, InputError, no_effect
from fl_experiments.models.copying import faithful_copy
from fl_experiments.records.weights import ORIGINS

if TYPE_CHECKING:
    from pandas import DataFrame

_NO_SWEEPS = "run() trains one job. For several values of a key, call fl_experiments.sweep() with the same arguments."


@dataclass(frozen=True)
class Run:
    """A run that has ended, as `run` returns it.

    Attributes:
        folder: The folder with the run's files.
        status: `finished` or `diverged`. A run that a callback stopped is finished, and `result["stopped"]` says why.
        metrics: The saved model's metrics by name, such as `test/accuracy`: those of the last round, or of the best
            if `select.patience` stopped the run.
        result: The whole content of result.json.
        model: The global model of that round, as `load_model` gives it but on the run's device. If the run
            has only personal models, it holds the server's tensors, and calling it raises an `InputError`.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("rounds=1", quiet=True)
        >>> trained.status, (trained.folder / "result.json").exists(), trained.model.training
        ('finished', True, False)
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
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train one run, as the command line would with the same overrides.

    Args:
        *overrides: Hydra overrides, one in each string, such as `"algo=fedprox"`. `"resume=FOLDER"` continues a run.
        model: A model to train in place of the config's. It is copied, and its weights are the initial ones.
        data: A dataset to train on in place of the config's, as `from_tensors` or `from_dataset` makes it.
        folder: Where to write the run. The default is a new folder under `outputs/`. If it holds this same run, with
            the same settings, code, data and initial weights, that run is returned, or continued if it has not ended.
        config_dir: A folder with your own options and code, as for `--config-dir`.
        quiet: Print warnings only.
        callbacks: Functions that get a `Round` after each round. One stops the run by returning True, or the reason.

    Returns:
        The run. One that diverges is returned too, with that status.

    Raises:
        InputError: The config or the data is bad, or the folder holds another run.
        StorageError: The run's files could not be written.
        KeyboardInterrupt: Ctrl-C was pressed. A checkpoint is written first.
        Exception: Any other failure, such as an error in your own model or callback. result.json records it too.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("algo=fedprox", "algo.mu=0.1", "rounds=2", quiet=True)
        >>> trained.status, trained.result["rounds"]
        ('finished', 2)
        >>> 0 < trained.metrics["test/accuracy"] < 1
        True
    """
    check_arguments("run", overrides, model, data, callbacks)
    if any(line.startswith("-") for line in overrides):
        raise InputError("run() trains one job, and takes no flags. Use config_dir=, or fl_experiments.sweep().")
    composer = Composer(config_dir)
    caller = Caller(PythonParts(model, data), callbacks, shown=not quiet, from_python=True)
    parsed = _with_folder(parse(overrides), "hydra.run.dir", folder)
    with preserve_caller_state():
        if (resumed := resumed_folder(parsed)) is not None:
            ended = single.resume(composer, parsed, resumed, caller)
        else:
            if any(override.is_sweep_override() for override in parsed) or is_multirun(composer.base(parsed)):
                raise InputError(_NO_SWEEPS)
            planned = plan_run(composer, parsed)
            ended = single.start(composer, with_given(planned.job, caller.given, parsed), planned.destination, caller)
    error = ended.execution.error
    if error is not None and not isinstance(error, Diverged):
        raise error
    raise_for_signal(ended.signal)
    if ended.result["status"] == "interrupted":
        raise KeyboardInterrupt
    return Run(ended.folder, ended.result["status"], ended.result["metrics"], ended.result, _trained_model(ended))


def _with_folder(overrides: list[Override], key: str, folder: str | Path | None) -> list[Override]:
    """The overrides, with the argument `folder` as the value of `key`."""
    if folder is None:
        return overrides
    if any(target_key(override) == key for override in overrides):
        raise no_effect(key, "folder= is given")
    return overrides + parse([f"{key}={quoted(str(folder))}"])


def _trained_model(ended: single.Ended) -> nn.Module:
    """The run's own module, with its final weights and ready for inference."""
    trainer = ended.execution.trainer
    context = trainer.context
    context.layout.write(trainer.model)
    for name in context.server_only:  # or a run that is given this model would train its base
        context.module.get_parameter(name).requires_grad_(False)
    ORIGINS[context.module] = ended.folder.absolute()
    if trainer.has_global_model:
        return with_preparation(context.module, context.task)
    fix = f"Load a client's own with fl_experiments.load_model({str(ended.folder)!r}, client=NAME)."
    return refuse_calls(context.module, str(no_global_model(ended.folder, fix)))


@dataclass(frozen=True, eq=False)
class Sweep:
    """A sweep that has ended, as `sweep` returns it. Like the report, it covers every job in its folder.

    Attributes:
        folder: The folder with the report, and a subfolder for each job.
        table: The comparison, as `load_table` gives it: a row for each method and condition.
        runs: The jobs, as `load_results` gives them: a row for each, with its status, settings and metrics.

    Example:
        >>> import fl_experiments as fl
        >>> study = fl.sweep("seed=0,1", "rounds=1", quiet=True)
        >>> study.runs["seed"].tolist(), len(study.table), (study.folder / "report.html").exists()
        ([0, 1], 1, True)
    """

    folder: Path
    table: "DataFrame" = field(repr=False)
    runs: "DataFrame" = field(repr=False)


def sweep(
    *overrides: str,
    model: nn.Module | None = None,
    data: Dataset | None = None,
    folder: str | Path | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Sweep:
    """Train a grid of jobs side by side and compare them, as the command line would with `-m`.

    Args:
        *overrides: Hydra overrides, one in each string. Commas separate a key's values, as in `"seed=0,1,2"`.
        model: A model to train in place of the config's. Every job, of every seed, starts from a copy of it.
        data: A dataset to train on in place of the config's, as `from_tensors` or `from_dataset` makes it.
        folder: Where to write the sweep. The default is a new folder under `outputs/`. Jobs that it holds
            already are skipped if they have ended, and else continued.
        config_dir: A folder with your own options and code, as for `--config-dir`.
        quiet: Print warnings and failures only.
        callbacks: Functions that get a `Round` after each round of each job. One stops that job by returning True, or
            the reason. The jobs take turns, so keep any state by `Round.folder`.

    Returns:
        The sweep. Jobs that diverged or failed are in `runs` with that status, and failures are printed.

    Raises:
        InputError: The config or the data is bad, or the folder holds jobs of another model, code or data.
        StorageError: The sweep's files could not be written.
        KeyboardInterrupt: Ctrl-C was pressed. The running jobs write their checkpoints first.
        Exception: Every job failed. This is the error of the first.

    Example:
        >>> import fl_experiments as fl
        >>> study = fl.sweep("algo=fedavg,fedprox", "seed=0,1", "rounds=2", quiet=True)
        >>> study.table["algo"].tolist(), len(study.runs)
        (['fedavg', 'fedprox'], 4)
    """
    check_arguments("sweep", overrides, model, data, callbacks)
    if any(line.startswith("-") for line in overrides):
        raise InputError("sweep() takes no flags. Leave out -m, and give a --config-dir as config_dir=.")
    composer = Composer(config_dir)
    parsed = parse(overrides, sweeping=True)
    if resumed_folder(parsed) is not None:
        raise InputError("resume= continues one run. To continue a sweep, repeat the call with the same folder=.")
    parsed = _with_folder(parsed, "hydra.sweep.dir", folder)
    with preserve_caller_state(), collect_log(logging.WARNING if quiet else logging.INFO):
        planned = plan_sweep(composer, parsed, data)
        has_python_objects = model is not None or data is not None or callbacks
        if has_python_objects and (is_search(planned.root) or not is_packed(planned.root)):
            raise InputError(
                "model=, data= and callbacks= do not reach the jobs of Hydra's launchers and sweepers. Remove "
                "hydra/launcher and hydra/sweeper, or name your parts by a _target_ in config_dir=."
            )
        # Later jobs copy the model later, and a callback may have changed the caller's by then.
        given = PythonParts(None if model is None else _copy_with_origins(model), data)
        jobs = {name: with_given(job, given, planned.overrides) for name, job in planned.jobs.items()}
        caller = Caller(given, callbacks, shown=not quiet, from_python=True)
        with hydra_keys.current(planned.root):
            ended = sweeping.run_for(caller, replace(planned, jobs=jobs), composer)
        raise_for_signal(ended.signal)

        errors = [result["error"] for result in ended.results.values() if result.get("status") == "failed"]
        runs = load_results(ended.folder)
        if errors and (len(errors) == len(jobs or ended.results) or set(runs["status"]) == {"failed"}):
            raise caller.first_error or RuntimeError(f"Every job in {ended.folder} failed. The first: {errors[0]}")
        layout = {key: value for key, value in ended.report.items() if key not in ("names", "percent")}
        return Sweep(ended.folder, load_table(ended.folder, **layout), runs)


def _copy_with_origins(model: nn.Module) -> nn.Module:
    """A copy of a model that is still known to come from the runs that trained it or its parts."""
    copied = faithful_copy(model)
    for part, copied_part in zip(model.modules(), copied.modules(), strict=True):
        if part in ORIGINS:
            ORIGINS[copied_part] = ORIGINS[part]
    return copied
