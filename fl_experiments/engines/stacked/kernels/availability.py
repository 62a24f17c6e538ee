"""Decides whether a run takes the compiled kernels. As a program, it compiles them into their cache on disk."""

import getpass
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from fl_experiments.engines.stacked.kernels.fused import Sections
from fl_experiments.engines.stacked.kernels.geometry import pooled_convolutions
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.workload import Workload
from fl_experiments.errors import import_extra
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

SECONDS_TO_LOAD, SECONDS_TO_COMPILE = 1, 10
"""The time that the kernels must save a run, to repay loading them or compiling them."""
SAVED_ON_A_VALUE, SAVED_ON_A_STEP = 20e-9, 150e-6
"""Roughly, in seconds: on each output value of a convolution, and on each step of softmax regression."""


@dataclass(frozen=True)
class KernelChoice:
    """Whether a run takes the kernels, and what the log says of that once the run is stacked."""

    taken: bool = False
    words: str = ""
    level: int = logging.INFO

    def announce(self) -> None:
        if self.words:
            log.log(self.level, "Kernels: %s", self.words)


def choose_kernels(
    context: TrainingContext, workload: Workload, program: Program | None, wanted: bool | None
) -> KernelChoice:
    """`wanted` is the config's `engine.kernels`, or the choice that a resumed run made at its start."""
    saved = _seconds_saved(context, workload, program) if program and wanted is not False else None
    if program is None or saved is None:
        reason = "Numba's serve pooled convolutions and softmax regression, in a traced model on a CPU"
        return KernelChoice(words=f"torch's, because {reason}", level=logging.WARNING) if wanted else KernelChoice()
    if context.dtype != torch.float32 or context.bfloat16:
        reason = "Numba's are for float32"
    elif not find_spec("numba"):
        reason = 'Numba is not installed. For faster ones, run: pip install ".[kernels]"'
    elif wanted or saved >= SECONDS_TO_COMPILE or (saved >= SECONDS_TO_LOAD and operations().are_cached(program)):
        return KernelChoice(True, "Numba's" + ", which compile now, once" * (not operations().are_cached(program)))
    elif saved >= SECONDS_TO_LOAD:
        reason = "the run is too short to wait for Numba's. They compile in the background, for later runs"
        _compile_in_background()
    else:
        reason = "the run is too short to repay loading Numba's"
    return KernelChoice(False, f"torch's, because {reason}", logging.WARNING if wanted else logging.INFO)


def _seconds_saved(context: TrainingContext, workload: Workload, program: Program) -> float | None:
    """None if the kernels have nothing to do in this program."""
    if numbers := pooled_convolutions(program):
        values = sum(workload.layers.get(program.ops[number].tensors["weight"], (0, 0))[1] for number in numbers)
        return SAVED_ON_A_VALUE * values * workload.run_rows
    is_regression = Sections(context, program).is_regression
    return SAVED_ON_A_STEP * workload.run_steps if is_regression else None


def operations() -> ModuleType:
    """The module with the kernels' operations, imported late since Numba is heavy."""
    return import_extra("fl_experiments.engines.stacked.kernels.operations", "kernels", "engine.kernels=true")


@cache
def _compile_in_background() -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen([sys.executable, "-m", __name__], stdin=quiet, stdout=quiet, stderr=quiet)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    # The processes of a sweep may all ask at once. The others then find the kernels in the cache.
    with FileLock(Path(tempfile.gettempdir(), f"fl_experiments-kernels-{getpass.getuser()}.lock")):
        operations().compile_all()
