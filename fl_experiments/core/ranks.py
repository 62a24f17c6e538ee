"""The processes that `torchrun` starts for one run, each called a rank, and all that passes between them.

Small Python values travel pickled, over gloo. The tensors in them are taken out first, and travel as plain bytes:
over NCCL if the run is on CUDA, and else over gloo. Pickle would send a view with its whole storage.
"""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fl_experiments.core.envelope import Envelope
from fl_experiments.core.transfer import packed, packed_size
from fl_experiments.errors import Diverged, InputError, RankError, StorageError, describe, first_line

Value = TypeVar("Value")
_CPU = torch.device("cpu")
TIMEOUT = timedelta(minutes=30)
"""How long a rank waits for another. It is gloo's default, and three times NCCL's."""


@dataclass
class _Connection:
    """This process's link to the others. It lasts over several runs."""

    world: Any
    groups: dict[str, Any] = field(default_factory=dict)
    """The process groups by their backend."""
    device: torch.device = _CPU
    """The device of the present run."""
    is_paused: bool = False
    """True within `on_each` and `on_first`, where a rank acts as if it were the only process."""

    def group(self, backend: str) -> Any:
        """The process group of a backend. The first call for one creates it, so all ranks must make that together."""
        if backend not in self.groups:
            is_the_worlds = dist.get_backend() == backend
            self.groups[backend] = self.world if is_the_worlds else dist.new_group(backend=backend, timeout=TIMEOUT)
        return self.groups[backend]

    @property
    def transport(self) -> tuple[torch.device, Any]:
        """Where tensors must lie to travel, and the group that carries them."""
        return (self.device, self.group("nccl")) if self.device.type == "cuda" else (_CPU, self.group("gloo"))


_connection: _Connection | None = None


def connect() -> None:
    """Join the other ranks, if `torchrun` started this process. That needs no device, which may not be known yet."""
    global _connection
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        with reaching_others():
            dist.init_process_group("gloo", timeout=TIMEOUT)
    if not is_connected():
        has_others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        _connection = _Connection(dist.group.WORLD) if has_others else None
    if _connection:
        _connection.device = _CPU


def use_device(device: torch.device) -> None:
    """Let tensors travel by the backend of the run's device."""
    if len(kinds := set(from_all(device.type))) > 1:
        raise InputError(f"The ranks have different devices ({', '.join(sorted(kinds))}). Choose one with device=.")
    if is_connected():
        _link().device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        tensor_group()


def disconnect() -> None:
    """Leave the other ranks, and free the process groups."""
    global _connection
    if is_connected():
        _connection = None
        dist.destroy_process_group()


def is_connected() -> bool:
    """Whether this process now works together with others."""
    return _connection is not None and not _connection.is_paused and _connection.world is dist.group.WORLD


def _link() -> _Connection:
    assert _connection is not None
    return _connection


def ranks() -> int:
    """The number of processes of this run."""
    return dist.get_world_size() if is_connected() else 1


def rank() -> int:
    """This process's number, from 0. Rank 0 writes the run's folder."""
    return dist.get_rank() if is_connected() else 0


def tensor_group() -> Any:
    """The process group for tensors on the run's device."""
    return _link().transport[1]


@contextmanager
def reaching_others() -> Iterator[None]:
    """Wraps a collective, and turns the backend's error about a dead or silent rank into a `RankError`."""
    try:
        yield
    except RuntimeError as error:
        cause = first_line(error).partition(". ")[0].rpartition("] ")[2]
        raise RankError(
            f"Lost contact with another rank ({cause}). If that one failed, its own output says why. "
            "To go on from the last checkpoint, start all ranks again with resume= and the run's folder."
        ) from error


def from_all(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks. Its tensors arrive on the CPU or the device, as they left."""
    if not is_connected():
        return [value]
    envelope, tensors = Envelope.around(value)
    envelopes = [envelope] * ranks()
    with reaching_others():
        dist.all_gather_object(envelopes, envelope, group=_link().group("gloo"))
    device, group = _link().transport
    mine = packed(tensors, device, max(packed_size(each.forms) for each in envelopes))
    vectors = [torch.empty_like(mine) for _ in envelopes]
    if len(mine):
        with reaching_others():
            dist.all_gather(vectors, mine, group=group)
    return [each.opened(vector, _link().device) for each, vector in zip(envelopes, vectors, strict=True)]


def from_first(value: Value) -> Value:
    """Rank 0's value. The others' is ignored."""
    if not is_connected():
        return value
    envelope, tensors = Envelope.around(value if rank() == 0 else None)
    sent = [envelope]
    with reaching_others():
        dist.broadcast_object_list(sent, src=0, group=_link().group("gloo"))
    device, group = _link().transport
    if len(vector := packed(tensors, device, packed_size(sent[0].forms))):
        with reaching_others():
            dist.broadcast(vector, src=0, group=group)
    return value if rank() == 0 else sent[0].opened(vector, _link().device)


def summed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the ranks, which must all give the same shapes and types. Each type travels once."""
    sums = list(tensors)
    if not is_connected():
        return sums
    device, group = _link().transport
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [n for n, tensor in enumerate(tensors) if tensor.dtype == dtype]
        vector = torch.cat([tensors[number].flatten() for number in alike]).to(device)
        with reaching_others():
            dist.all_reduce(vector, group=group)
        for number, part in zip(alike, vector.split([tensors[number].numel() for number in alike]), strict=True):
            sums[number] = part.view_as(tensors[number]).to(tensors[number].device)
    return sums


def on_each(function: Callable[[], Value]) -> list[Value]:
    """Every rank's result of the function, within which each acts as if it were the only process.

    If it fails on any rank, all raise an error. So rank 0 records the cause, and none waits for the others in vain.
    """
    if not is_connected():
        return [function()]
    result, error = _attempt(function)
    outcomes = from_all((result, error and _for_others(error)))
    for number, (_, theirs) in enumerate(outcomes):
        if theirs:
            raise error if error and number == rank() else theirs
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_first(function: Callable[[], Value]) -> Value:
    """Call the function on rank 0 alone. Every rank gets its result, or raises an error."""
    if not is_connected():
        return function()
    result, error = _attempt(function) if rank() == 0 else (None, None)
    result, theirs = from_first((result, error and _for_others(error)))
    if theirs:
        raise error or theirs
    return result  # type: ignore[return-value]


def _attempt(function: Callable[[], Value]) -> tuple[Value | None, Exception | None]:
    """Call the function with the link paused, and give its result or its error."""
    _link().is_paused = True
    try:
        return function(), None
    except Exception as error:
        return None, error
    finally:
        _link().is_paused = False


def _for_others(error: Exception) -> Exception:
    """The error as the other ranks raise it. One of the user's own might not survive pickling."""
    if isinstance(error, Diverged):
        return Diverged(str(error))
    kind = next((kind for kind in (InputError, StorageError) if isinstance(error, kind)), RankError)
    copy = kind(f"On rank {rank()}: {describe(error)}")
    if kind is RankError:
        copy.add_note("".join(traceback.format_exception(error)))
    return copy
