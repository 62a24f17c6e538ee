"""Writes the files of one run."""

import csv
import io
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fl_experiments.errors import InputError, StorageError
from fl_experiments.records import checkpoints
from fl_experiments.records.events import Events, RoundRecord
from fl_experiments.records.history import rounds_up_to
from fl_experiments.records.outcome import MODEL, read_result
from fl_experiments.records.storage import FORMAT, Journal, escape_formula, retry_write, to_json, write_atomically

FLUSH_SECONDS = 0.1
"""Rounds that are shorter than this are written several at a time."""


def write_result(folder: Path, result: Mapping[str, Any]) -> None:
    """Write result.json, with the format's version."""
    write_atomically(folder / "result.json", to_json({"format": FORMAT, **result}, indent=2))


def write_failure_to_start(folder: Path, result: Mapping[str, Any]) -> None:
    """RoundRecord that a run failed before it trained, unless that would replace a result which says more."""
    with suppress(InputError, StorageError):  # a newer format is left alone, and the first failure is the one to report
        earlier = read_result(folder)
        never_trained = earlier.get("status") == "failed" and not earlier.get("rounds")
        if never_trained or not (folder / "result.json").exists():
            write_result(folder, result)


class RunFolder:
    """Writes a run's records and checkpoints. Under torchrun, the ranks other than 0 get one that writes nothing."""

    def __init__(self, path: Path, header: Mapping[str, Any], from_round: int = 0, writes: bool = True) -> None:
        """`header` goes into every checkpoint. Records of the rounds after `from_round` are removed."""
        self.path = path
        self.header = header
        self.writes = writes
        if writes:
            self.metrics = Journal(path / "metrics.jsonl", rounds_up_to(path / "metrics.jsonl", from_round))
            self.events = Events(path / "tensorboard", from_round)
            self.buffered = list[RoundRecord]()
            self.flushed_at = -math.inf

    def record(self, round: int, metrics: Mapping[str, float], spreads: Mapping[str, np.ndarray]) -> None:
        """Add a round to metrics.jsonl and to TensorBoard. `spreads` holds the clients' values for histograms."""
        if self.writes:
            self.buffered.append(RoundRecord(round, time.time(), metrics, spreads))
            if time.monotonic() - self.flushed_at > FLUSH_SECONDS:
                self._flush()

    def _flush(self) -> None:
        records = self.buffered
        self.buffered = []
        self.flushed_at = time.monotonic()
        self.metrics.append(b"".join(to_json({"round": record.round, **record.metrics}) for record in records))
        self.events.record(records)

    def save_best(self, state: Mapping[str, Any] | None) -> None:
        """Write the checkpoint of the best round, if there is one."""
        if self.writes and state is not None:
            content = checkpoints.encode({**self.header, **state}, self.path)
            write_atomically(self.path / checkpoints.BEST, content, durable=True)

    def checkpoint(self, state: Mapping[str, Any], keep: bool) -> None:
        """Write the latest checkpoint, and keep the one before. With `keep`, also write one under its round's name."""
        if not self.writes:
            return
        self._flush()  # a resumed run does not record these rounds again
        content = checkpoints.encode({**self.header, **state}, self.path)
        if keep:
            write_atomically(self.path / f"checkpoints/round_{state['round']:06}.safetensors", content)
        write_atomically(self.path / checkpoints.LATEST, content, self.path / checkpoints.PREVIOUS, durable=True)
        retry_write(self.path, lambda: checkpoints.remove_unused_shards(self.path))

    def save_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        """Write the tensors that do not train. They never change, so all checkpoints share this one file."""
        if not self.writes:
            return
        file = self.path / checkpoints.FROZEN
        if tensors:
            write_atomically(file, checkpoints.encode_weights(tensors), durable=True)
        else:  # an earlier attempt at this job may have frozen some
            retry_write(self.path, lambda: file.unlink(missing_ok=True))

    def save_model(self, tensors: Mapping[str, Tensor]) -> None:
        """Write the final model."""
        write_atomically(self.path / MODEL, checkpoints.encode_weights(tensors), durable=True)

    def save_clients(self, names: Sequence[str], columns: Mapping[str, np.ndarray]) -> None:
        """Write clients.csv. NaN becomes an empty cell."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["client", *columns])
        for name, *values in zip(names, *(column.tolist() for column in columns.values()), strict=True):
            cells = ["" if isinstance(value, float) and math.isnan(value) else value for value in values]
            writer.writerow([escape_formula(name), *cells])
        write_atomically(self.path / "clients.csv", text.getvalue().encode())

    def close(self) -> None:
        """Write the rounds that are still buffered, and close the files."""
        if self.writes:
            with self.metrics.file, self.events.journal.file:
                self._flush()
