"""What clients keep from one round to the next. It stays on the run's GPU, then in memory, then on disk.

Values are never changed, only superseded. So each is written once, to a shard that all later checkpoints refer to.
"""

import mmap
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.device_memory import Kept
from fl_experiments.core.ranks import from_all, from_first, rank
from fl_experiments.core.transfer import to_device, to_host
from fl_experiments.records.shards import Shard, ShardFolder, read_shard

SHARD_BYTES = 1 << 20
_EXCHANGE_BYTES = 4 << 20
_OWN_PAGES_BYTES = 1 << 16
_OVERHEAD_BYTES = 500
"""Roughly what Python and torch need for a value in memory, however small it is."""


class _Copy:
    """A tensor's values on the CPU, as plain bytes. A large one gets its own pages.

    Tensors that outlive a round would lie between the large, short-lived ones of training. The heap could then not
    reuse those gaps, and the process would take three times the budget.
    """

    __slots__ = ("buffer", "dtype", "nbytes", "shape")

    def __init__(self, value: Tensor) -> None:
        size = value.nbytes
        self.shape = tuple(value.shape)
        self.dtype = value.dtype
        self.nbytes = size
        self.buffer = bytearray(size) if size < _OWN_PAGES_BYTES else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.tensor().copy_(value)

    def tensor(self) -> Tensor:
        if not len(self.buffer):
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(self.buffer, dtype=self.dtype).view(self.shape)


def _copy_of(value: Tensor) -> _Copy | Kept:
    return Kept(value) if Kept.room_for(value) else _Copy(value)


@dataclass(eq=False, slots=True)
class _Entry:
    """One client's value under one name. It is in the host's or the device's memory, in a shard, or both."""

    name: str
    client: int
    version: int
    """The number of the commit that stored it."""
    value: _Copy | Kept | None
    shard: Shard | None = None
    position: int = 0
    superseded: bool = False


def _values(entries: Sequence[_Entry]) -> Iterator[tuple[_Entry, Tensor]]:
    """Each entry with its value, in an order in which every shard is read only once."""
    on_disk: dict[Shard, list[_Entry]] = {}
    for entry in entries:
        if entry.value:
            yield entry, entry.value.tensor()
        elif entry.shard:
            on_disk.setdefault(entry.shard, []).append(entry)
    for shard, wanted in on_disk.items():
        values = read_shard(shard.path)["values"]
        yield from ((entry, values[entry.position].clone()) for entry in wanted)


def _portions(entries: Sequence[_Entry]) -> Iterator[list[tuple[str, int, Tensor]]]:
    """Each entry's name, client and value, in lists of about `_EXCHANGE_BYTES`."""
    portion = []
    size = 0
    for entry, value in _values(entries):
        portion.append((entry.name, entry.client, value))
        size += value.nbytes + _OVERHEAD_BYTES
        if size >= _EXCHANGE_BYTES:
            yield portion
            portion = []
            size = 0
    yield portion


class ClientState:
    """Named tensors for each client. A client costs nothing until it first stores one.

    What is stored can be recalled only after `commit`, so no client's result depends on which block came first.
    """

    def __init__(self, budget_bytes: float = float("inf")) -> None:
        self.budget = budget_bytes
        self.folder = ShardFolder()
        self.version = 0
        self._committed: dict[tuple[str, int], _Entry] = {}
        self._pending: dict[tuple[str, int], _Entry] = {}
        self._in_memory = OrderedDict[_Entry, None]()
        self._bytes = 0
        self._unwritten: dict[_Entry, None] = {}
        self._in_shards: dict[Shard, set[_Entry]] = {}

    def recall(self, name: str, clients: np.ndarray, default: Tensor) -> Tensor:
        """Each client's value, or else the default, stacked on the default's device."""
        entries = [self._committed.get((name, client)) for client in clients.tolist()]
        values = dict(_values([entry for entry in entries if entry]))
        return torch.stack([to_device(values[entry], default.device) if entry else default for entry in entries])

    def clients(self) -> set[int]:
        """The clients that have stored anything."""
        return {client for _, client in self._committed}

    def store(self, name: str, clients: np.ndarray, values: Tensor) -> None:
        """Keep a value for each client. `values` has a leading client axis."""
        values = values.detach()
        on_device = 0
        if not values.is_cpu and len(values):
            on_device = Kept.room_for(values[0])
        copies: Iterable[_Copy | Kept]
        if on_device:
            copies = chain(map(Kept, values[:on_device]), map(_Copy, values[on_device:].cpu()))
        else:
            copies = map(_Copy, values.cpu())
        for client, copy in zip(clients.tolist(), copies, strict=True):
            self._add(self._pending, _Entry(name, client, self.version + 1, copy))

    @property
    def has_pending(self) -> bool:
        """Whether anything has been stored since the last commit."""
        return bool(self._pending)

    def join_ranks(self) -> None:
        """Get what the other ranks' clients have stored. It comes in portions, so that the budget of memory holds."""
        mine = _portions(list(self._pending.values()))
        while any(portions := from_all(next(mine, []))):
            del portions[rank()]
            for name, client, value in chain.from_iterable(portions):
                self._add(self._pending, _Entry(name, client, self.version + 1, _copy_of(value)))

    def commit(self) -> None:
        """End a round. The other values of a shard that is now mostly superseded are read back, so that it can go."""
        pending = self._pending
        self._pending = {}
        self.version += 1
        outdated = [self._committed[key] for key in pending if key in self._committed]
        for entry in outdated:
            self._supersede(entry)
        self._committed |= pending
        for shard in {entry.shard for entry in outdated if entry.shard}:
            current = list(self._in_shards.get(shard, ()))
            if 2 * len(current) < shard.count:
                for old, value in list(_values(current)):
                    self._add(self._committed, _Entry(old.name, old.client, old.version, _copy_of(value)))

    def _add(self, entries: dict[tuple[str, int], _Entry], entry: _Entry) -> None:
        key = (entry.name, entry.client)
        if old := entries.get(key):
            self._supersede(old)
        entries[key] = entry
        if not isinstance(entry.value, Kept):
            self._in_memory[entry] = None
            self._bytes += _size(entry)
        if entry.shard is None:
            self._unwritten[entry] = None
        else:
            self._in_shards.setdefault(entry.shard, set()).add(entry)
        if self._bytes > self.budget:
            self._spill()

    def _supersede(self, entry: _Entry) -> None:
        entry.superseded = True
        self._unwritten.pop(entry, None)
        if entry in self._in_memory:
            del self._in_memory[entry]
            self._bytes -= _size(entry)
        if entry.shard is not None:
            self._in_shards[entry.shard].remove(entry)
            if not self._in_shards[entry.shard]:
                del self._in_shards[entry.shard]

    def _spill(self) -> None:
        """Drop the oldest values from memory, and a shard's worth more, so that shards are not tiny."""
        oldest = []
        while self._in_memory and self._bytes > self.budget - SHARD_BYTES:
            entry, _ = self._in_memory.popitem(last=False)
            oldest.append(entry)
            self._bytes -= _size(entry)
        self._write(oldest)
        for entry in oldest:
            entry.value = None

    def _write(self, entries: Iterable[_Entry]) -> None:
        """Write the entries that are in no shard yet. A shard holds values of one name, shape and type."""
        groups: dict[tuple[Any, ...], list[_Entry]] = {}
        for entry in entries:
            if entry.value and entry.shard is None:
                groups.setdefault((entry.name, entry.value.shape, entry.value.dtype), []).append(entry)
        for group in groups.values():
            count = max(1, SHARD_BYTES // _size(group[0]))
            for start in range(0, len(group), count):
                self._write_shard(group[start : start + count])

    def _write_shard(self, entries: Sequence[_Entry]) -> None:
        content = {
            "name": entries[0].name,
            "clients": [entry.client for entry in entries],
            "versions": [entry.version for entry in entries],
            "values": torch.stack(to_host([value for _, value in _values(entries)])),
        }
        shard = self.folder.write(content)
        for position, entry in enumerate(entries):
            entry.shard = shard
            entry.position = position
            if not entry.superseded:
                del self._unwritten[entry]
                self._in_shards.setdefault(shard, set()).add(entry)

    def state(self) -> dict[str, Any]:
        """The state for a checkpoint. Nothing is copied or written until the checkpoint is, which may be never."""
        shards = list(self._in_shards)
        unwritten = list(self._unwritten)

        def save_shards(folder: Path) -> list[str]:
            self.folder.move_to(folder)
            self._write(unwritten)
            new_shards = [entry.shard for entry in unwritten if entry.shard]
            return [self.folder.keep(shard) for shard in dict.fromkeys([*shards, *new_shards])]

        return {"version": self.version, "shards": save_shards}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint's state. Only rank 0 reads shards, since the others may not see the run's folder."""
        self.version = state["version"]
        for content in state.get("contents", ()):
            self._load_shard(content, None)
        for path in state["shards"]:
            if rank() == 0:
                content = from_first(read_shard(path))
                self._load_shard(content, Shard(path, len(content["clients"]), kept=True))
            else:
                self._load_shard(from_first({}), None)

    def _load_shard(self, content: Mapping[str, Any], shard: Shard | None) -> None:
        name = content["name"]
        rows = zip(content["clients"], content["versions"], content["values"], strict=True)
        for position, (client, version, value) in enumerate(rows):
            old = self._committed.get((name, client))
            is_newer = old is None or old.version < version
            if is_newer and version <= self.version:  # a shard may also hold older and later values
                self._add(self._committed, _Entry(name, client, version, _Copy(value), shard, position))


def _size(entry: _Entry) -> int:
    return (entry.value.nbytes if entry.value else 0) + _OVERHEAD_BYTES
