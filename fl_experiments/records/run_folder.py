"""Writes the files of one run."""

import csv
import io
import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fl_experiments.records import checkpoints
from fl_experiments.records.events import Events, Record
from fl_experiments.records.storage import FORMAT, Journal, inert, to_json, write_atomically
from fl_experiments.records.weights import MODEL

FLUSH_SECONDS = 0.1
"""Rounds that are shorter than this are written several at a time."""


def write_result(folder: Path, result: Mapping[str, Any]) -> None:
    write_atomically(folder / "result.json", to_json({"format": FORMAT, **result}, indent=2))


class RunFolder:
    """The ranks other than 0 get one that does not write."""

    def __init__(self, path: Path, header: Mapping[str, Any], from_round: int = 0, writes: bool = True) -> None:
        """`header` goes into every checkpoint. Records of the rounds after `from_round` are removed."""
        self.path, self.header, self.writes = path, header, writes
        if writes:
            self.metrics = Journal(path / "metrics.jsonl", _lines_up_to(path / "metrics.jsonl", from_round))
            self.events = Events(path / "tensorboard", from_round)
            self.waiting, self.flushed_at = list[Record](), -math.inf

    def record(self, round: int, metrics: Mapping[str, float], spreads: Mapping[str, np.ndarray]) -> None:
        if self.writes:
            self.waiting.append(Record(round, time.time(), metrics, spreads))
            if time.monotonic() - self.flushed_at > FLUSH_SECONDS:
                self._flush()

    def _flush(self) -> None:
        records, self.waiting, self.flushed_at = self.waiting, [], time.monotonic()
        self.metrics.append(b"".join(to_json({"round": each.round, **each.metrics}) for each in records))
        self.events.record(records)

    def save_best(self, state: Mapping[str, Any] | None) -> None:
        if self.writes and state is not None:
            write_atomically(self.path / checkpoints.BEST, checkpoints.encode({**self.header, **state}), durable=True)

    def checkpoint(self, state: Mapping[str, Any], keep: bool) -> None:
        if not self.writes:
            return
        self._flush()  # a resumed run does not record these rounds again
        content = checkpoints.encode({**self.header, **state})
        if keep:
            write_atomically(self.path / f"checkpoints/round_{state['round']:06}.safetensors", content)
        write_atomically(self.path / checkpoints.LATEST, content, self.path / checkpoints.PREVIOUS, durable=True)

    def save_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        """Frozen tensors never change, so all checkpoints share one file of them."""
        if self.writes and tensors:
            write_atomically(self.path / checkpoints.FROZEN, checkpoints.tensor_bytes(tensors), durable=True)

    def save_model(self, tensors: Mapping[str, Tensor]) -> None:
        write_atomically(self.path / MODEL, checkpoints.tensor_bytes(tensors, {"fl_experiments": str(FORMAT)}))

    def save_clients(self, names: Sequence[str], columns: Mapping[str, np.ndarray]) -> None:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["client", *columns])
        for name, *values in zip(names, *(column.tolist() for column in columns.values()), strict=True):
            writer.writerow([inert(name), *("" if value != value else value for value in values)])
        write_atomically(self.path / "clients.csv", text.getvalue().encode())

    def close(self) -> None:
        if self.writes:
            with self.metrics.file, self.events.journal.file:
                self._flush()


def _lines_up_to(path: Path, round: int) -> bytes:
    kept = []
    for line in path.read_bytes().splitlines(keepends=True) if round and path.exists() else ():
        if not line.endswith(b"}\n") or json.loads(line)["round"] > round:
            break
        kept.append(line)
    return b"".join(kept)
