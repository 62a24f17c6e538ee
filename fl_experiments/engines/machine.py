"""The device, the float type and the number of threads."""

import ctypes
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from fl_experiments.core.randomness import GlobalGenerators
from fl_experiments.engines import numerics
from fl_experiments.errors import InputError

ALL_THREADS = torch.get_num_threads()
"""torch's own choice: the cores, or what torchrun or joblib leaves to this process."""
WORK_FOR_A_THREAD = 3_000_000
"""Multiply-adds in one forward pass that a thread must get to repay being woken for each operation."""
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Machine:
    """What the config's `device` group gives. Without `threads`, they are chosen by the model's size."""

    device: torch.device
    threads: int | None = None
    precision: str = "float32"
    deterministic: bool | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The float type of the weights. Mixed precision keeps them in float32."""
        return torch.float64 if self.precision == "float64" else torch.float32

    def threads_for(self, work: int, workers: Callable[[int], int] = lambda threads: 1) -> int:
        """The number of threads for a step of `work` multiply-adds.

        `workers` says how many of a number of threads would train their own clients. Such threads do not wait for each
        other, so they may take all cores. Threads that share an operation take only idle ones.
        """
        if self.threads is not None:
            return self.threads
        useful = min(ALL_THREADS, work // WORK_FOR_A_THREAD)
        if self.device.type != "cpu" or useful <= 1:
            return 1
        if workers(useful) > 1:
            return useful
        return max(1, min(useful, _idle_cores()))


class _IdleCores:
    """The count of idle cores. It is cached for 30 seconds, so that a sweep's jobs get equal threads and can merge."""

    count = 0
    expires = -math.inf

    def __call__(self) -> int:
        if time.monotonic() > self.expires:
            cores = psutil.cpu_count() or 1
            self.count = 0
            for _ in range(3):  # a process that is just ending should not cost a whole run its threads
                if self.count < ALL_THREADS:
                    self.count = max(self.count, round(cores * (1 - psutil.cpu_percent(interval=0.1) / 100)))
            self.expires = time.monotonic() + 30
        return self.count


_idle_cores = _IdleCores()


_must_restore_state = False
"""Whether the code runs within `preserve_global_state`, and so may change nothing that cannot be undone."""


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """For a run inside another program's process. Its threads, generators and settings are restored afterwards."""
    global _must_restore_state
    threads = torch.get_num_threads()
    switches = numerics.Switches.now()
    original_switches = numerics.original_switches
    generators = GlobalGenerators()
    is_nested = _must_restore_state
    _must_restore_state = True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if numerics.original_switches:
            switches.apply()
        numerics.original_switches = original_switches
        generators.restore()
        _must_restore_state = is_nested


def limit_cores(count: int) -> None:
    """Give this process `count` cores, as its share among a sweep's processes.

    It changes `ALL_THREADS`, so read that as `machine.ALL_THREADS` when it is needed, and do not import the name.
    """
    global ALL_THREADS
    ALL_THREADS = count
    torch.set_num_threads(count)


def use_threads(count: int) -> None:
    """Set the threads that torch's operations get when the calling thread starts them."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def with_threads(count: int) -> Iterator[None]:
    """`use_threads` within a `with` block."""
    before = torch.get_num_threads()
    use_threads(count)
    try:
        yield
    finally:
        use_threads(before)


def keep_freed_memory(model_bytes: int, clients: int) -> None:
    """Tell glibc to keep freed memory, which it would otherwise return to the system and fetch again in every round.

    `clients` are those of a block. For a model of over 128 MB the memory matters more than that time, so little is
    kept. The setting cannot be undone, so it is not made inside `preserve_global_state`.
    """
    if platform.libc_ver()[0] != "glibc" or _must_restore_state:
        return
    sizes = [32 << 20]  # before 2.35, glibc refuses more than that
    block_bytes = min((clients + 1) * model_bytes, 256 << 20)
    if model_bytes <= 128 << 20 and block_bytes > sizes[0]:
        sizes.append(block_bytes)
    mallopt = ctypes.CDLL(None).mallopt
    for size in sizes:
        if mallopt(_M_MMAP_THRESHOLD, size):
            mallopt(_M_TRIM_THRESHOLD, 4 * size)


def cpu(threads: int | None = None, dtype: str = "float32", deterministic: bool | None = None) -> Machine:
    """The option `device=cpu`."""
    return Machine(torch.device("cpu"), threads, dtype, deterministic)


def cuda(
    index: int | None = None, threads: int | None = None, dtype: str = "float32", deterministic: bool | None = None
) -> Machine:
    """The option `device=cuda`. Without an `index`, each rank takes the GPU of its local rank."""
    if not torch.cuda.is_available():
        cause = "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU"
        raise InputError(f"device=cuda needs a GPU, but {cause}. Use device=cpu.")
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {index}. Set device.index below {torch.cuda.device_count()}.")
    if deterministic is not False:  # an older torch refuses deterministic products without it
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return Machine(torch.device("cuda", index), threads, dtype, deterministic)


def mps(threads: int | None = None, dtype: str = "float32", deterministic: bool | None = None) -> Machine:
    """The option `device=mps`, an Apple GPU."""
    if not torch.backends.mps.is_available():
        raise InputError("device=mps needs an Apple GPU, but torch finds none. Use device=cpu.")
    if dtype == "float64":
        raise InputError("device=mps has no float64. Use device=cpu.")
    return Machine(torch.device("mps"), threads, dtype, deterministic)


def auto(
    index: int | None = None, threads: int | None = None, dtype: str = "float32", deterministic: bool | None = None
) -> Machine:
    """The option `device=auto`: CUDA if there is a GPU, else the CPU. An Apple GPU must be asked for."""
    if torch.cuda.is_available() or index is not None:
        return cuda(index, threads, dtype, deterministic)
    return cpu(threads, dtype, deterministic)
