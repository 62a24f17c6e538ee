"""The device, the float type and the number of threads."""

import os
from dataclasses import dataclass

import psutil
import torch

from fl_experiments.errors import InputError

ALL_THREADS = torch.get_num_threads()
"""torch's own choice: the cores, or what torchrun or joblib leaves to this process."""
WORK_FOR_THREADS = 5_000_000
"""Multiply-adds in one forward pass below which more threads cost more than they give."""


@dataclass(frozen=True)
class Machine:
    device: torch.device
    threads: int | None = None
    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, which mixed precision keeps in float32."""
        return torch.float64 if self.precision == "float64" else torch.float32

    def threads_for(self, work: int) -> int:
        """Threads wait for each other, so one that shares its core with another process slows all of them."""
        if self.threads is not None:
            return self.threads
        if work < WORK_FOR_THREADS or self.device.type != "cpu":
            return 1
        cores = psutil.cpu_count() or 1
        return max(1, min(ALL_THREADS, round(cores * (1 - psutil.cpu_percent(interval=0.1) / 100))))


def cpu(threads: int | None = None, dtype: str = "float32") -> Machine:
    return Machine(torch.device("cpu"), threads, dtype)


def cuda(index: int | None = None, threads: int | None = None, dtype: str = "float32") -> Machine:
    if not torch.cuda.is_available():
        cause = "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU"
        raise InputError(f"device=cuda needs a GPU, but {cause}. Use device=cpu.")
    index = int(os.environ.get("LOCAL_RANK", "0")) if index is None else index
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {index}. Set device.index below {torch.cuda.device_count()}.")
    torch.backends.cudnn.deterministic = True
    return Machine(torch.device("cuda", index), threads, dtype)


def mps(threads: int | None = None, dtype: str = "float32") -> Machine:
    if not torch.backends.mps.is_available():
        raise InputError("device=mps needs an Apple GPU, but torch finds none. Use device=cpu.")
    if dtype == "float64":
        raise InputError("device=mps has no float64. Use device=cpu.")
    return Machine(torch.device("mps"), threads, dtype)


def auto(index: int | None = None, threads: int | None = None, dtype: str = "float32") -> Machine:
    if torch.cuda.is_available() or index is not None:
        return cuda(index, threads, dtype)
    return mps(threads, dtype) if torch.backends.mps.is_available() and dtype != "float64" else cpu(threads, dtype)
