"""One client's steps as pieces: whole batches, micro-batches, and both forms of truncated BPTT."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core import randomness
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import Fit
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import batches, prefetch, prepared
from fl_experiments.engines.learner import Piece
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.sequences import Sequences


@dataclass(frozen=True)
class RankPart:
    """Which part of every batch this process takes, in centralized training on several."""

    rank: int = 0
    ranks: int = 1


class Steps:
    """Iterates over the steps of a request for one client, and counts them."""

    def __init__(
        self, context: TrainingContext, request: Fit, keyed: bool = False, rank_part: RankPart | None = None
    ) -> None:
        self.context = context
        self.request = request
        self.keyed = keyed
        self.rank_part = rank_part or RankPart()
        streaming = context.bptt.mode == "streaming"
        self.count = 0 if streaming else int(request.plan.steps[0])
        self.samples = 0 if streaming else request.plan.samples_of(0, context.task.units(request.tables[0]))

    def __iter__(self) -> Iterator[list[Piece]]:
        if self.request.privacy:
            return self._private(self.request.privacy.rows_at_once)
        if self.context.bptt.mode == "streaming":
            return map(self._micro_batches, self._stream())
        return (
            [chunk for piece in self._micro_batches(batch) for chunk in time_chunks(self.context, piece)]
            for batch, _ in batches(self.context, self.request, self.keyed)
        )

    def total(self) -> int:
        """The number of steps. When streaming, that takes a pass through the data."""
        if self.context.bptt.mode != "streaming":
            return self.count
        dry_run = Steps(self.context, self.request)  # a stream counts its steps, and ends by that count
        return sum(1 for _ in dry_run._stream())

    def _private(self, rows_at_once: int) -> Iterator[list[Piece]]:
        """Poisson batches, which may be empty. No row may act on another, so each is prepared by itself.

        A sequence is also read alone, so that no other row decides its padding.
        """
        context = self.context
        request = self.request
        table = self.request.tables[0]
        size = min(rows_at_once, request.work.micro_batch_size or rows_at_once)

        def read(step: int, rows: np.ndarray) -> list[tuple[np.ndarray, Batch]]:
            mine = np.flatnonzero(rows != PADDING)[self.rank_part.rank :: self.rank_part.ranks]
            parts = (mine[start : start + size] for start in range(0, len(mine), size))
            key = randomness.mix(request.keys[0], step)
            return [(positions, table.draw(rows[positions], randomness.mix(key, positions))) for positions in parts]

        for step, parts in enumerate(prefetch(table, starmap(read, enumerate(request.plan.of(0))))):
            key = randomness.mix(request.keys[0], step)
            pieces = []
            for part, (positions, batch) in enumerate(parts):
                batch = prepared(context, batch, randomness.mix(key, positions), training=True, parts=len(positions))
                pieces += time_chunks(context, Piece(batch, part=part))
            yield pieces

    def _micro_batches(self, batch: Batch) -> list[Piece]:
        """This rank's rows of a batch, in pieces of at most `micro_batch_size`."""
        if self.rank_part.ranks == 1 and not self.request.work.micro_batch_size:
            return [Piece(batch)]
        if len(batch["x"]) <= self.rank_part.rank:  # no row for this rank, but it must join the others' reduction
            no_real_row = torch.zeros(1, 1, dtype=torch.bool, device=self.context.device)
            return [Piece(_rows(batch, slice(1)) | _fresh_column(batch), no_real_row)]
        batch = _rows(batch, slice(self.rank_part.rank, None, self.rank_part.ranks))
        size = self.request.work.micro_batch_size or len(batch["x"])
        starts = range(0, len(batch["x"]), size)
        return [Piece(_rows(batch, slice(start, start + size)), part=part) for part, start in enumerate(starts)]

    def _stream(self) -> Iterator[Batch]:
        """One chunk of time for each step. When a sequence ends, the next takes over its lane with a fresh state."""
        context = self.context
        work = self.request.work
        planned = self.request.plan.of(0)
        if not len(planned):
            return
        sequences = self._sequences(planned[planned != PADDING])
        lanes: list[Iterator[Piece]] = [iter(()) for _ in range(np.count_nonzero(planned[0] != PADDING))]
        most_steps = len(planned) if work.steps else np.inf
        most_samples = work.max_samples or np.inf
        while self.count < most_steps and self.samples < most_samples:
            parts = []
            for number in range(len(lanes)):
                piece = next(lanes[number], None)
                if piece is None and (sequence := next(sequences, None)) is not None:
                    lanes[number] = iter(time_chunks(context, Piece(sequence)))
                    piece = next(lanes[number])
                parts.append(piece.batch if piece else None)
            if not any(parts):
                return
            batch = _join_lanes(context, parts)
            self.count += 1
            self.samples += int(batch["length"].sum())
            yield batch

    def _sequences(self, order: np.ndarray) -> Iterator[Batch]:
        """Each of these rows as a batch of its own."""
        table = self.request.tables[0]
        for visit, read in enumerate(prefetch(table, map(table.take, order[:, None]))):
            yield prepared(self.context, read, randomness.mix(self.request.keys[0], visit), training=True)


def time_chunks(context: TrainingContext, piece: Piece) -> list[Piece]:
    """Cut sequences into chunks of `bptt.length` steps. `fresh` and `ends` mark a sequence's first and last one."""
    size = context.bptt.length
    task = context.task
    batch = piece.batch
    if size is None or not isinstance(task, Sequences):
        return [piece]
    pieces = []
    for start in range(0, int(batch["length"].max()), size):
        left = batch["length"] - start
        chunk = {name: batch[name][:, start : start + size] for name in task.time_columns}
        chunk |= {"length": left.clamp(0, size), "ends": (left > 0) & (left <= size)}
        chunk["fresh"] = torch.full_like(chunk["ends"], start == 0)
        pieces.append(Piece(batch | chunk, piece.real, piece.part))
    return pieces


def _rows(batch: Batch, rows: slice) -> Batch:
    return {name: column[rows] for name, column in batch.items()}


def _fresh_column(batch: Batch) -> Batch:
    """The column that makes a stand-in row start a new sequence, since this rank has no recurrent state for it."""
    return {"fresh": torch.ones_like(batch["fresh"][:1])} if "fresh" in batch else {}


def _join_lanes(context: TrainingContext, parts: list[Batch | None]) -> Batch:
    """One batch from the lanes' chunks. A lane with nothing left has the length 0."""
    example = next(part for part in parts if part)
    idle = {name: torch.zeros_like(column) for name, column in example.items()}
    timed = getattr(context.task, "time_columns", ())

    def joined(name: str) -> Tensor:
        rows = [(part or idle)[name][0] for part in parts]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if name in timed else torch.stack(rows)

    return {name: joined(name) for name in example}
