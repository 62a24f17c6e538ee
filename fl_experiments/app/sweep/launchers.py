"""Hands jobs to Hydra's own launchers, sweepers and callbacks."""

import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.files import BUILT_IN
from fl_experiments.app.config.job import Job

_NOT_PASSED_ON = ("mode", "searchpath", "run", "sweep", "sweeper", "overrides", "runtime", "help", "hydra_help")


def call_hydra(task: Callable[[DictConfig], Any], composer: Composer, name: str, arguments: Sequence[str]) -> None:
    """`hydra.main` reads the command line by itself."""
    before, handlers = sys.argv, list(logging.root.handlers)
    sys.argv = [before[0], *(f"--config-dir={each}" for each in composer.folders if each != BUILT_IN), *arguments]
    try:
        hydra.main(str(BUILT_IN), name, version_base="1.3")(task)()
    finally:
        sys.argv, logging.root.handlers = before, handlers  # its handler would repeat our later lines


def launch(jobs: Sequence[Job], root: DictConfig, folder: Path, composer: Composer, run: Callable[[int], Any]) -> None:
    """Call `run` with each job's position, wherever and however the launcher in `root` does that.

    The jobs are no longer a grid, so each becomes an option of one swept group. Their folders are ours to write.
    """
    store, own = ConfigStore.instance(), root.hydra
    settings = {key: each for key, each in OmegaConf.to_container(own).items() if key not in _NOT_PASSED_ON}  # type: ignore[union-attr]
    settings["job"] = {key: settings["job"][key] for key in ("name", "chdir", "env_set", "env_copy")}
    settings |= {"sweep": {"dir": str(folder.absolute()), "subdir": "."}, "output_subdir": None}
    launcher = own.runtime.choices["hydra/launcher"]
    if launcher == "packed":
        launcher, _ = "basic", settings.pop("launcher")
    defaults = ["_self_", {"job": "n0"}, {"override hydra/launcher": launcher}, {"override hydra/job_logging": "none"}]
    store.store("launched", {"defaults": defaults, "hydra": settings})
    for number, job in enumerate(jobs):
        store.store(f"n{number}", job.config, group="job", package="_global_")
    numbers = ",".join(f"n{number}" for number in range(len(jobs)))
    call_hydra(
        lambda _: run(int(HydraConfig.get().runtime.choices["job"][1:])), composer, "launched", ["-m", f"job={numbers}"]
    )
