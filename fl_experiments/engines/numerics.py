"""torch's switches that decide whether an accelerator repeats its results, and what float32 means on it."""

from typing import NamedTuple

import torch
import torch.utils.deterministic
from torch.backends import cudnn

from fl_experiments.models.accelerated import REFUSE, WARN


class Switches(NamedTuple):
    """torch's switches. They are global, so each of a sweep's jobs sets its own when its turn comes."""

    level: int
    """That of `torch.set_deterministic_debug_mode`. `use_deterministic_algorithms` takes seconds to import Inductor."""
    fills_new_tensors: bool
    cudnn_repeats: bool
    cudnn_times_kernels: bool

    @classmethod
    def now(cls) -> "Switches":
        """The switches as they are set now."""
        fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        return cls(torch.get_deterministic_debug_mode(), fills, cudnn.deterministic, cudnn.benchmark)

    def apply(self) -> None:
        """Set the switches to these values."""
        torch.set_deterministic_debug_mode(self.level)
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_new_tensors  # type: ignore[attr-defined]
        cudnn.deterministic = self.cudnn_repeats
        cudnn.benchmark = self.cudnn_times_kernels


original_switches: Switches | None = None
"""The switches before the first run on an accelerator. Until there is such a run, they are not touched."""


def use_switches(device: torch.device, deterministic: bool | None) -> None:
    """Set the switches for a run, by its `device.deterministic`. A run on the CPU gets the original ones."""
    global original_switches
    if device.type != "cpu":
        original_switches = original_switches or Switches.now()
        if deterministic is False:
            times_kernels = original_switches.cudnn_times_kernels
            Switches(0, fills_new_tensors=False, cudnn_repeats=False, cudnn_times_kernels=times_kernels).apply()
        else:
            level = REFUSE if deterministic else WARN
            Switches(level, fills_new_tensors=False, cudnn_repeats=True, cudnn_times_kernels=False).apply()
    elif original_switches:
        original_switches.apply()


def float32_formats(device: torch.device) -> dict[str, str]:
    """How CUDA multiplies float32 values, by the kind of layer: as `tf32`, or as `ieee` with all their bits."""
    matmul = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # torch 2.9 and later, whose older flags raise once these have been set
        rounds = [each.fp32_precision == "tf32" for each in (matmul, cudnn.conv, cudnn.rnn)]
    else:
        rounds = [matmul.allow_tf32, cudnn.allow_tf32, cudnn.allow_tf32]
    has_tf32 = torch.cuda.get_device_capability(device) >= (8, 0)
    kinds = zip(("matmul", "convolution", "recurrence"), rounds, strict=True)
    return {kind: "tf32" if is_asked and has_tf32 else "ieee" for kind, is_asked in kinds}
