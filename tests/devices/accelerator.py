"""The accelerator under test, and measurements that work alike on the stand-in and on CUDA."""

import gc
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fl_experiments.core import noise
from fl_experiments.core.device_memory import forget_budgets
from fl_experiments.engines import machine, timing

is_standin = False


def use_the_standin():
    """From now on `device=cuda` and `device=auto` give the stand-in, and what is asked of CUDA is asked of it."""
    global is_standin, standin
    from tests.devices import standin  # late, since an older torch cannot import it

    is_standin = True
    device = standin.install()
    memory = standin.memory

    def chosen(index=None, threads=None, dtype="float32", deterministic=None):
        return machine.Machine(device, threads, dtype, deterministic)

    machine.cuda = machine.auto = chosen
    torch.cuda.mem_get_info = lambda device=None: (memory.capacity - memory.used, memory.capacity)
    torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda device=None: memory.used
    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    noise.Generator = standin.Generator
    timing.time = SimpleNamespace(perf_counter=lambda: standin.backend.seconds)
    torch.Tensor.pin_memory = torch.Tensor.clone


@dataclass
class Counts:
    """What the host asked of the device."""

    operations: int = 0
    """Without views and allocations, which start no kernel."""
    waits: Counter = field(default_factory=Counter)
    """How often the host waited for the device, by the line of the package that caused it."""

    def note(self, operation, result=None, waits=False):
        self.operations += not operation.is_view and "empty" not in operation.name()
        if waits:
            self.waits[_caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("fl_experiments.") and module != "fl_experiments.core.transfer":
            return f"{module.removeprefix('fl_experiments.')}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


@contextmanager
def counting():
    """Count the operations and the waits of a block. On CUDA, torch itself says which calls wait."""
    counts = Counts()
    if is_standin:
        standin.listeners.append(counts.note)
        try:
            yield counts
        finally:
            standin.listeners.remove(counts.note)
        return

    def count_a_wait(message, *_):
        if "called a synchronizing CUDA operation" in str(message):
            counts.waits[_caller()] += 1

    with warnings.catch_warnings(action="always"), _CudaOperations(counts):
        warnings.showwarning = count_a_wait
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _CudaOperations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if any(getattr(each, "is_cuda", False) for each in torch.utils._pytree.tree_leaves((args, result))):
            self.counts.note(operation)
        return result


@contextmanager
def memory_limit(size):
    """Leave the device so many bytes beyond what it holds already. Gives a function for the peak of their use."""
    gc.collect()
    gc.freeze()  # so that the next collection is quick
    forget_budgets()
    if is_standin:
        memory = standin.memory
        capacity = memory.capacity
        held = memory.used
        memory.capacity = held + size
        memory.peak = held
        try:
            yield lambda: memory.peak - held
        finally:
            memory.capacity = capacity
            forget_budgets()
        return
    # Torch's allocator enforces the limit, and the package reads it. Other processes keep the rest of the GPU.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    limit = torch.cuda.memory_reserved() + size
    ask = torch.cuda.mem_get_info
    _, total = ask()
    torch.cuda.set_per_process_memory_fraction(limit / total)
    torch.cuda.mem_get_info = lambda device=None: (limit - torch.cuda.memory_reserved(), limit)
    try:
        yield lambda: torch.cuda.max_memory_allocated() - held
    finally:
        torch.cuda.mem_get_info = ask
        torch.cuda.set_per_process_memory_fraction(1.0)
        forget_budgets()


@contextmanager
def without_tf32():
    """As a user would switch it off: by `fp32_precision`, where torch has that."""
    cudnn = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        holder, name, value = cudnn.conv, "fp32_precision", "ieee"
    else:
        holder, name, value = cudnn, "allow_tf32", False
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


def memory_only():
    """A block of which only the memory matters. The stand-in then skips the arithmetic, which takes a CPU minutes."""
    return standin.without_arithmetic() if is_standin else nullcontext()
