"""TensorBoard's event file. A round is one event, which costs a tenth of what `add_scalar` does for its values."""

import io
import json
import logging
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fl_experiments.records.storage import Journal

log = logging.getLogger(__name__)

_BINS = np.linspace(0, 1, 11)
# TensorBoard orders tags by name. Its charts read the digits as numbers, and so open on groups 1 and 2. HParams
# reads them as letters, and so shows group 10 in its first columns.
LEADING_COPIES = {
    "val/accuracy": "1_accuracy/val",
    "test/accuracy": "1_accuracy/test",
    "train/loss": "2_loss/train",
    "val/loss": "2_loss/val",
    "test/loss": "2_loss/test",
}
LAST_SELECTION = "10_last_round/selection"
LAST_TEST = "10_last_round/test"
CUSTOM_CHARTS = {
    "Scores": {
        "Validation accuracy": r"^val/(\w+/)?accuracy$",
        "Test accuracy": r"^test/(\w+/)?accuracy$",
        "Training and validation loss": "^(train|val)/loss$",
    },
    "Training": {
        "Learning rates": "^train/(server_)?rate$",
        "Drift and update norm": "^train/(drift|update_norm)$",
        "Bytes sent": "^bytes/",
    },
}


class RoundRecord(NamedTuple):
    """What one round measured, and when it ended."""

    round: int
    time: float
    metrics: Mapping[str, float]
    spreads: Mapping[str, np.ndarray]
    """Each client's value from 0 to 1, such as its accuracy, by the name of the histogram."""


class Events:
    """Writes a run's event file."""

    def __init__(self, folder: Path, from_round: int) -> None:
        """Start a new file with the older one's events up to `from_round`, so that no round appears twice."""
        older = sorted(folder.glob("events.out.tfevents.*"))
        kept = _readable_events(older[-1], from_round) if older and from_round else []
        self.fresh = not any(value.tag == "config" for event in kept for value in event.summary.value)
        """Whether the file lacks what `introduce` writes."""
        if self.fresh:
            kept = [event for event in kept if event.step]
        # The start mark makes a TensorBoard that is already running forget what it read from the older file.
        start = _new_record(file_version="brain.Event:2")
        start += _new_record(step=0, session_log=SessionLog(status=SessionLog.START))
        content = start + b"".join(map(_as_record, kept))
        self.journal = Journal(folder / f"events.out.tfevents.{time.time_ns()}", content)
        self.result_file = folder.parent / "result.json"
        for file in older:
            with suppress(OSError):
                file.unlink()

    @cached_property
    def selected(self) -> dict[str, str]:
        """The tags of the selected metric and its test score. result.json names it before the first round."""
        result = json.loads(self.result_file.read_bytes()) if self.result_file.exists() else {}
        metric = (result.get("select") or {}).get("metric") or ""
        return {metric: LAST_SELECTION, metric.replace("val/", "test/", 1): LAST_TEST}

    def introduce(self, config: str, settings: Mapping[str, Any], picture: bytes, name: str, of_tokens: bool) -> None:
        """Write what belongs to no round: the config, the `settings` for HParams, the partition and the layout.

        `of_tokens` says that the run's accuracy counts tokens or words.
        """
        plain = {
            key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in settings.items()
        }
        width, height = struct.unpack(">II", picture[16:24])  # from the PNG's header
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=picture)
        for summary in (
            text_pb("config", "".join(f"    {line}\n" for line in config.splitlines())),
            hparams.hparams_pb(plain, trial_id=name),
            Summary(value=[Summary.Value(tag="partition", image=image)]),
            _custom_layout(of_tokens),
        ):
            self.journal.append(_new_record(summary=summary))

    def record(self, records: Sequence[RoundRecord]) -> None:
        """Write these rounds, which come in order."""
        events = []
        for record in records:
            summary = _summary(record, self.selected)
            events.append(_new_record(record.time, step=record.round, summary=summary))
        self.journal.append(b"".join(events))


def _custom_layout(of_tokens: bool) -> Summary:
    layout = layout_pb2.Layout()
    for title, charts in CUSTOM_CHARTS.items():
        category = layout.category.add(title=title)
        for name, pattern in charts.items():
            if of_tokens:
                name = name.replace("accuracy", "token accuracy")
                pattern = pattern.replace("accuracy", "token_accuracy")
            category.chart.add(title=name).multiline.tag.append(pattern)
    tensor = TensorProto(dtype="DT_STRING", string_val=[layout.SerializeToString()])
    metadata = custom_scalars.create_summary_metadata()
    return Summary(value=[Summary.Value(tag=custom_scalars.CONFIG_SUMMARY_TAG, tensor=tensor, metadata=metadata)])


def _summary(record: RoundRecord, selected: Mapping[str, str]) -> Summary:
    summary = Summary()
    # Where there is no global model, the personal scores take the place of its scores in the leading copies.
    scores = {name.replace("/personal/", "/"): value for name, value in record.metrics.items()}
    scores |= record.metrics
    copies = {tag: scores[name] for name, tag in (*LEADING_COPIES.items(), *selected.items()) if name in scores}
    if any(name.endswith("/token_accuracy") for name in scores):
        copies = {tag.replace("accuracy", "token_accuracy"): value for tag, value in copies.items()}
    for name, value in {**record.metrics, **copies}.items():
        summary.value.add(tag=name, simple_value=value)
    for name, values in record.spreads.items():
        if len(values):
            summary.value.add(tag=name, histo=_histogram(values))
    return summary


def _histogram(values: np.ndarray) -> HistogramProto:
    counts = np.bincount(np.searchsorted(_BINS[1:-1], values), minlength=len(_BINS) - 1)
    moments = {"num": len(values), "sum": values.sum(), "sum_squares": values @ values}
    return HistogramProto(min=0, max=1, bucket_limit=_BINS[1:].tolist(), bucket=counts.tolist(), **moments)


def _new_record(wall_time: float | None = None, **fields: Any) -> bytes:
    return _as_record(Event(wall_time=wall_time or time.time(), **fields))


def _as_record(event: Event) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def _readable_events(path: Path, round: int) -> list[Event]:
    """The summaries up to `round`, or up to the first damaged record. Warns if some are lost, and never fails."""
    kept = []
    with suppress(Exception):  # the types of the reader's errors depend on whether TensorFlow is installed
        for event in map(Event.FromString, RawEventFileLoader(str(path)).Load()):
            if event.step > round:
                break
            if event.HasField("summary"):
                kept.append(event)
    if not any(event.step == round for event in kept):
        log.warning("%s is damaged or cut short, so TensorBoard will lack some of the first %d rounds", path, round)
    return kept
