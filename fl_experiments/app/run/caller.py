"""What `fl_experiments.run` and `fl_experiments.sweep` are given beside the overrides."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.callbacks import Callback


@dataclass
class Caller:
    """Who started a run or a sweep, and with which objects. The defaults are those of the command line."""

    given: PythonParts = field(default_factory=PythonParts)
    callbacks: Sequence[Callback] = ()
    shown: bool = True
    """Whether progress and results are printed. Warnings always are."""
    from_python: bool = False
    first_error: BaseException | None = None
    """The error of the first job that failed, which `sweep` raises if all jobs fail."""

    @property
    def log_level(self) -> int:
        """The lowest level of the log that is printed."""
        return logging.INFO if self.shown else logging.WARNING

    @property
    def folder_key(self) -> str:
        """How this caller names a sweep's folder."""
        return "folder" if self.from_python else "hydra.sweep.dir"
