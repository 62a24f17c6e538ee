"""Decides whether a run takes the compiled kernels. As a program, it compiles them into their cache on disk."""

import getpass
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from fl_experiments.engines.stacked.kernels.fused import Sections
from fl_experiments.engines.stacked.kernels.geometry import normalisations, pooled_convolutions, suits_winograd
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.workload import LayerCost, Workload
from fl_experiments.errors import import_extra
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

# The seconds that the kernels must save a run, to repay loading them or compiling them.
SECONDS_TO_LOAD = 1
SECONDS_TO_COMPILE = 10

# Roughly the seconds that they save
SAVED_ON_A_VALUE = 20e-9  # on each output value of a pooled convolution
SAVED_ON_A_STEP = 150e-6  # on each step of softmax regression
SAVED_ON_A_PRODUCT = 20e-12  # on each multiply-add of a forward pass
SAVED_ON_A_PASS = 0.5e-9  # on each value of a model whose passes over them are fused
SAVED_ON_DROPOUT = 5e-9  # on each value of a transformer with dropout


@dataclass(frozen=True)
class KernelChoice:
    """Whether a run takes the kernels, and what the log says of that once the run is stacked."""

    is_taken: bool = False
    message: str = ""
    level: int = logging.INFO
    files: tuple[str, ...] = ()
    """Those in `compiled/` whose kernels the run takes."""

    def announce(self) -> None:
        """Log the choice, if there is anything to say of it."""
        if self.message:
            log.log(self.level, "Kernels: %s", self.message)


def choose_kernels(context: TrainingContext, workload: Workload, program: Program, wanted: bool | None) -> KernelChoice:
    """Whether a run takes the kernels. Where they are not worth waiting for, this may compile them in the background.

    `wanted` is the config's `engine.kernels`, or the choice that a resumed run made at its start.
    """
    if wanted is False:
        return KernelChoice()
    savings = _savings(context, workload, program) if context.device.type == "cpu" else {}
    saved = sum(savings.values())
    if not savings and not wanted:
        return KernelChoice()
    if not savings:
        reason = "Numba's serve a CPU's convolutions, normalisation, recurrence, attention's dropout and small clients"
    elif context.dtype != torch.float32 or context.bfloat16:
        reason = "Numba's are for float32"
    elif not find_spec("numba"):
        reason = 'Numba is not installed. For faster ones, run: pip install ".[kernels]"'
    elif wanted or saved >= SECONDS_TO_COMPILE or (saved >= SECONDS_TO_LOAD and operations().are_cached(savings)):
        message = "Numba's" if operations().are_cached(savings) else "Numba's, which compile now, once"
        return KernelChoice(True, message, files=tuple(savings))
    elif saved >= SECONDS_TO_LOAD:
        reason = "the run is too short to wait for Numba's. They compile in the background, for later runs"
        _compile_in_background(*savings)
    else:
        reason = "the run is too short to repay loading Numba's"
    return KernelChoice(False, f"torch's, because {reason}", logging.WARNING if wanted else logging.INFO)


def can_have_kernels(context: TrainingContext) -> bool:
    """Whether the kernels are installed, and serve the run's device and float type."""
    is_plain = context.device.type == "cpu" and context.dtype == torch.float32 and not context.bfloat16
    return is_plain and find_spec("numba") is not None


def _savings(context: TrainingContext, workload: Workload, program: Program) -> dict[str, float]:
    """The seconds that the run would save, by the file in `compiled/` whose kernel has work in this program."""

    def costs(numbers: Iterable[int]) -> list[LayerCost]:
        return [workload.cost_of(program.ops[number].tensors["weight"]) for number in numbers]

    steps = workload.run_rows / len(workload.sample)
    values = workload.run_rows * workload.row_bytes / context.dtype.itemsize
    pooled = pooled_convolutions(program)
    in_winograds_form = [number for number, op in enumerate(program.ops) if number not in pooled and suits_winograd(op)]
    saved: dict[str, float] = {}
    if pooled:
        outputs = sum(cost.outputs for cost in costs(pooled))
        saved["forward"] = saved["backward"] = SAVED_ON_A_VALUE * outputs * workload.run_rows / 2
    if in_winograds_form:
        products = sum(cost.products for cost in costs(in_winograds_form))
        saved["winograd"] = SAVED_ON_A_PRODUCT * products * steps
    if normalisations(program):
        saved["normalisation"] = SAVED_ON_A_PASS * values
    if program.is_mapped and program.may_draw:
        saved["dropout"] = SAVED_ON_DROPOUT * values
    if program.is_mapped and workload.recurrent_products:
        saved["recurrence"] = SAVED_ON_A_PRODUCT * workload.recurrent_products * steps + SAVED_ON_A_VALUE * values / 4
    sections = Sections(context, program)
    if sections.deferrable is not None:
        matrix = context.layout.weights.tensors[sections.deferrable]
        if workload.client_rows <= min(matrix.shape):
            saved["thin"] = 3 * SAVED_ON_A_PRODUCT * matrix.numel() * workload.run_rows
    if sections.is_regression or (sections.is_shallow and "thin" in saved):
        saved["regression"] = SAVED_ON_A_STEP * workload.run_steps
    return saved


def operations() -> ModuleType:
    """The module with the kernels' operations, imported late since Numba is heavy."""
    return import_extra("fl_experiments.engines.stacked.kernels.operations", "kernels", "engine.kernels=true")


@cache
def _compile_in_background(*files: str) -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen([sys.executable, "-m", __name__, *files], stdin=quiet, stdout=quiet, stderr=quiet)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    # The processes of a sweep may all ask at once. The others then find the kernels in the cache.
    with FileLock(Path(tempfile.gettempdir(), f"fl_experiments-kernels-{getpass.getuser()}.lock")):
        operations().compile_kernels(sys.argv[1:] or operations().FILES)
