"""TensorBoard's event file. A round is one event, which costs a tenth of what `add_scalar` does for its values."""

import io
import json
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fl_experiments.records.storage import Journal

_BINS = np.linspace(0, 1, 11)


class Record(NamedTuple):
    round: int
    time: float
    metrics: Mapping[str, float]
    spreads: Mapping[str, np.ndarray]
    """Shares from 0 to 1, for histograms."""


class Events:
    def __init__(self, folder: Path, from_round: int) -> None:
        """Start a new file with the older one's events up to `from_round`, so that every round stands once."""
        older = sorted(folder.glob("events.out.tfevents.*"))
        content = b"".join(_records_up_to(older[-1].read_bytes(), from_round)) if older and from_round else b""
        self.fresh = not content
        # The start mark makes a TensorBoard that is already running forget what it read from the older file.
        start = _framed(file_version="brain.Event:2") + _framed(step=0, session_log=SessionLog(status=SessionLog.START))
        self.journal = Journal(folder / f"events.out.tfevents.{time.time_ns()}", content or start)
        for file in older:
            file.unlink()

    def introduce(self, config: str, settings: Mapping[str, Any], picture: bytes, name: str) -> None:
        plain = {
            key: each if isinstance(each, int | float | str) else json.dumps(each) for key, each in settings.items()
        }
        width, height = struct.unpack(">II", picture[16:24])
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=picture)
        for summary in (
            text_pb("config", "".join(f"    {line}\n" for line in config.splitlines())),
            hparams.hparams_pb(plain, trial_id=name),
            Summary(value=[Summary.Value(tag="partition", image=image)]),
        ):
            self.journal.append(_framed(summary=summary))

    def record(self, records: Sequence[Record]) -> None:
        self.journal.append(b"".join(_framed(each.time, step=each.round, summary=_summary(each)) for each in records))


def _summary(record: Record) -> Summary:
    summary = Summary()
    for name, value in record.metrics.items():
        summary.value.add(tag=name, simple_value=value)
    for name, shares in record.spreads.items():
        if len(shares):
            counts = np.bincount(np.searchsorted(_BINS[1:-1], shares), minlength=len(_BINS) - 1)
            moments = {"num": len(shares), "sum": shares.sum(), "sum_squares": shares @ shares}
            histogram = HistogramProto(min=0, max=1, bucket_limit=_BINS[1:].tolist(), bucket=counts.tolist(), **moments)
            summary.value.add(tag=name, histo=histogram)
    return summary


def _framed(wall_time: float | None = None, **fields: Any) -> bytes:
    RecordWriter(framed := io.BytesIO()).write(Event(wall_time=wall_time or time.time(), **fields).SerializeToString())
    return framed.getvalue()


def _records_up_to(content: bytes, round: int) -> Iterator[bytes]:
    """A record is its length in 8 bytes, a checksum in 4, the event, and another checksum."""
    start = 0
    while start + 12 <= len(content):
        stop = start + 16 + struct.unpack_from("<Q", content, start)[0]
        if stop > len(content) or Event.FromString(content[start + 12 : stop - 4]).step > round:
            return
        yield content[start:stop]
        start = stop
