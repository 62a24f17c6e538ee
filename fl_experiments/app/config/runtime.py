"""Hands composed jobs to Hydra's own code: its callbacks, launchers and sweepers, and flags such as --cfg."""

import copy
import logging
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.explanations import explain_errors
from fl_experiments.app.config.hydra_keys import literal
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.nodes import as_plain
from fl_experiments.app.config.targets import locate
from fl_experiments.errors import InputError, as_one_line

log = logging.getLogger(__name__)

JobFunction = Callable[[DictConfig], Any]
"""Runs a job, given its `hydra` section. Callbacks and the sweeper get what it returns."""
JobConfig = Callable[[list[str]], DictConfig]
"""From a job's overrides to its config."""


def job_config(job: Job, root: DictConfig) -> DictConfig:
    """A job's config as Hydra's code takes it. The typed `hydra` section is taken from `root`."""
    config = OmegaConf.create(job.config)
    config.hydra = root.hydra
    with open_dict(config.hydra):
        config.hydra.merge_with({name: job.hydra[name] for name in ("job", "overrides", "sweep")})
        for name in ("job_logging", "hydra_logging", "verbose", "env"):
            config.hydra[name] = job.hydra.get(name)
        config.hydra.runtime.choices = job.hydra["runtime"]["choices"]
    OmegaConf.copy_cache(root, config)
    return config


def require_callbacks(root: DictConfig) -> None:
    """Refuse a callback whose class cannot be imported, without building it."""
    for name, node in as_plain(root.hydra.callbacks, resolve=False).items():
        target = {"_target_": node["_target_"]} if isinstance(node, dict) and "_target_" in node else {}
        locate(target, f"hydra.callbacks.{name}")


def overrides_of(hydra: DictConfig) -> list[str]:
    """The overrides of the job with this `hydra` section, as they were written."""
    return as_plain(hydra.overrides.task, resolve=False)


def run_one(config: DictConfig, folder: Path, composer: Composer, task: JobFunction) -> None:
    """Run a single job in `folder` as `hydra.main` would, with its callbacks, logging and working folder."""
    config.hydra.run.dir = _literal(folder)
    config.hydra.output_subdir = None  # the run writes those files itself
    name = config.hydra.job.config_name
    with _hydra_logging(config):
        callbacks = _callbacks(config)
        callbacks.on_run_start(config=config, config_name=name)
        context = HydraContext(composer.loader, callbacks)
        ended = run_job(partial(_call, task), config, "hydra.run.dir", None, context)
        callbacks.on_run_end(config=config, config_name=name, job_return=ended)
    if isinstance(ended._return_value, Exception):  # `return_value` would add a line of its own to the message
        raise ended._return_value


def run_many(
    root: DictConfig, folder: Path, composer: Composer, configs: JobConfig, task: JobFunction, jobs: Sequence[list[str]]
) -> None:
    """Give each of `jobs`, a list of overrides, to the launcher that `root` names."""
    size = root.hydra.sweeper.max_batch_size or len(jobs)
    with _tolerate_killed_jobs(root), _sweep_context(root, folder, composer, configs, task) as arguments:
        with explain_errors(composer.options):
            launcher = Plugins.instance().instantiate_launcher(**arguments)
        OmegaConf.save(arguments["config"], folder / "multirun.yaml")
        for first in range(0, len(jobs), size):
            for ended in launcher.launch(jobs[first : first + size], initial_job_idx=first):
                _ = ended.return_value  # raises a job's error


@contextmanager
def _tolerate_killed_jobs(root: DictConfig) -> Iterator[None]:
    """Wait for all of submitit's jobs. Its launcher has no hook for that, and gives up at the first that was killed."""
    if "submitit_launcher" not in root.hydra.launcher._target_:
        yield
        return
    from submitit import Job as Submitted
    from submitit.core.utils import UncompletedJobError

    def results(submitted: Submitted[Any]) -> list[Any]:
        try:
            return original(submitted)
        except UncompletedJobError:
            lost.append(submitted)
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=math.nan)]

    original = Submitted.results
    lost: list[Any] = []
    Submitted.results = results  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Submitted.results = original  # type: ignore[method-assign]
    for job in lost:
        log.error("The launcher's job %s died (%s). See %s", job.job_id, job.state, job.paths.stderr)


def run_search(
    root: DictConfig, folder: Path, composer: Composer, configs: JobConfig, task: JobFunction, space: list[str]
) -> None:
    """Let the sweeper that `root` names propose and launch jobs. `space` holds the overrides, swept and fixed."""
    with _sweep_context(root, folder, composer, configs, task) as arguments:
        if "params" in (settings := arguments["config"].hydra.sweeper):
            settings.params = None  # they are in `space`
        with explain_errors(composer.options):
            sweeper = Plugins.instance().instantiate_sweeper(**arguments)
        sweeper.sweep(space)


def show(composer: Composer, lines: list[str], flags: Namespace, parser: ArgumentParser) -> None:
    """Answer --cfg, --info, --hydra-help or --help as Hydra does. `flags` are those that the `parser` found."""
    program = Hydra("fl_experiments", composer.loader)
    arguments = Namespace(overrides=lines, resolve=flags.resolve)
    with _preserve_logging(), explain_errors(composer.options):
        if flags.help:
            program.app_help(composer.name, parser, arguments)
        elif flags.hydra_help:  # Hydra composes this text without the root config
            arguments.overrides = [line for line in lines if line.lstrip("+").startswith(("hydra.", "hydra/"))]
            program.hydra_help(composer.name, parser, arguments)
        elif flags.cfg:
            program.show_cfg(composer.name, lines, flags.cfg, flags.package, flags.resolve)
        else:
            program.show_info(flags.info, composer.name, lines)


class _JobLoader:
    """Stands in for Hydra's loader, of which launchers and sweepers only ask for each job's config."""

    def __init__(self, composer: Composer, configs: JobConfig, folder: Path) -> None:
        self.composer = composer
        self.configs = configs
        self.folder = _literal(folder)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = self.configs(list(sweep_overrides))
        config.hydra.sweep.dir = self.folder
        config.hydra.output_subdir = None
        return config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "composer":  # pickle asks for such names before the object is complete
            raise AttributeError(name)
        return getattr(self.composer.loader, name)


@contextmanager
def _sweep_context(
    root: DictConfig, folder: Path, composer: Composer, configs: JobConfig, task: JobFunction
) -> Iterator[Any]:
    """Call a sweep's callbacks at its start and end. In between, give the arguments for its launcher or sweeper."""
    config = copy.deepcopy(root)
    name = root.hydra.job.config_name
    config.hydra.sweep.dir = _literal(folder)
    with _hydra_logging(config):
        callbacks = _callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=name)
        context = HydraContext(cast(Any, _JobLoader(composer, configs, folder)), callbacks)
        yield {"config": config, "hydra_context": context, "task_function": partial(_call, task)}
        callbacks.on_multirun_end(config=config, config_name=name)


def _call(task: JobFunction, _: DictConfig) -> Any:
    return task(cast(DictConfig, HydraConfig.get()))


def _callbacks(config: DictConfig) -> Callbacks:
    try:
        return Callbacks(config)
    except HydraException as error:
        raise InputError(f"hydra.callbacks cannot be built: {as_one_line(error)}") from error


@contextmanager
def _hydra_logging(config: DictConfig) -> Iterator[None]:
    """Use Hydra's logging while this is open. An invalid logging config, also a job's, becomes an InputError."""
    with _preserve_logging():
        try:
            configure_log(config.hydra.hydra_logging, config.hydra.verbose)
            yield
        except ValueError as error:
            if not str(error).startswith("Unable to configure"):  # the words of logging.config
                raise
            raise InputError(f"hydra.job_logging or hydra_logging is not valid: {error}: {error.__cause__}.") from error


@contextmanager
def _preserve_logging() -> Iterator[None]:
    """Afterwards, undo what Hydra did to the loggers. It would repeat or silence this program's later lines."""
    root = logging.root
    handlers = list(root.handlers)
    level = root.level
    loggers = (logger for logger in root.manager.loggerDict.values() if isinstance(logger, logging.Logger))
    enabled = [logger for logger in loggers if not logger.disabled]
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
        for logger in enabled:
            logger.disabled = False


def _literal(folder: Path) -> str:
    """The folder as a config value. It is absolute, since a job may change its working folder."""
    return literal(str(folder.absolute()))
