"""Decides whether a run takes the compiled kernels. As a program, it compiles them into their cache on disk."""

import logging
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch

from fl_experiments.engines.stacked.kernels.geometry import convolution_blocks
from fl_experiments.engines.stacked.program import Program
from fl_experiments.engines.workload import Workload
from fl_experiments.errors import import_extra
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

VALUES_TO_LOAD, VALUES_TO_COMPILE = 5e7, 1e9
"""The convolutions' output values in a run from which the time saved, about 20 ns on each, repays loading the kernels
(a second) or compiling them (ten)."""


def takes_kernels(context: TrainingContext, workload: Workload, program: Program, wanted: bool | None) -> bool:
    """`wanted` is the config's `engine.kernels`, or the choice that a resumed run made at its start."""
    blocks = convolution_blocks(program)
    if wanted is False or not blocks or context.device.type != "cpu":
        return False
    values = workload.run_rows * sum(workload.layers.get(program.ops[n].tensors["weight"], (0, 0))[1] for n in blocks)
    if context.dtype != torch.float32 or context.bfloat16:
        reason = "the kernels are for float32"
    elif not find_spec("numba"):
        reason = 'Numba is not installed. For faster convolutions, run: pip install ".[kernels]"'
    elif wanted or values >= VALUES_TO_COMPILE or (values >= VALUES_TO_LOAD and operations().are_cached()):
        log.info("Convolutions: compiled kernels%s", "" if operations().are_cached() else ", which compile now, once")
        return True
    elif values >= VALUES_TO_LOAD:
        reason = "the run is too short to wait for the kernels. They compile in the background, for later runs"
        _compile_in_background()
    else:
        reason = "the run is too short to repay loading the kernels"
    log.log(logging.WARNING if wanted else logging.INFO, "Convolutions: torch's, because %s", reason)
    return False


def operations() -> ModuleType:
    """The module with the kernels' operations, imported late since Numba is heavy."""
    return import_extra("fl_experiments.engines.stacked.kernels.operations", "kernels", "engine.kernels=true")


@cache
def _compile_in_background() -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen([sys.executable, "-m", __name__], stdin=quiet, stdout=quiet, stderr=quiet)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(19)
    operations().compile_all()
