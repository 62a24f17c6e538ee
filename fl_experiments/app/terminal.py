"""Logs and progress. A job's log follows the job, also while several take turns on one thread."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

from tqdm import tqdm

_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
_HEADLINE = ("train/loss", "val/accuracy", "val/personal/accuracy", "val/perplexity", "val/rmse", "privacy/epsilon")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class Log:
    """Holds its lines until the run has a folder, so that a refused config leaves nothing behind."""

    def __init__(self, shown_from: int) -> None:
        self.shown_from, self.waiting = shown_from, list[str]()
        self.file: Path | None = None

    def attach(self, file: Path) -> None:
        self.file = file
        self._write()

    def add(self, record: logging.LogRecord) -> None:
        self.waiting.append(_FILE_FORMAT.format(record) + "\n")
        self._write()
        if record.levelno >= self.shown_from and not getattr(record, "file_only", False) and is_first_rank():
            tqdm.write("Warning: " * (record.levelno == logging.WARNING) + record.getMessage(), sys.stdout)
            sys.stdout.flush()

    def _write(self) -> None:
        if self.file is not None and is_first_rank():
            with (
                suppress(OSError),
                self.file.open("a", encoding="utf-8") as file,
            ):  # the next checkpoint reports a full disk
                file.writelines(self.waiting)
                self.waiting = []


_current: ContextVar[Log | None] = ContextVar("log", default=None)


class _ToCurrentLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (current := _current.get()) is not None:
            current.add(record)


_HANDLER = _ToCurrentLog()


@contextmanager
def logged(shown_from: int = logging.INFO) -> Iterator[Log]:
    logger = logging.getLogger("fl_experiments")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    token = _current.set(log := Log(shown_from))
    try:
        yield log
    finally:
        _current.reset(token)


class Progress:
    """A bar on a terminal; a plain line for each tenth of the work anywhere else."""

    def __init__(self, total: int, done: int = 0, shown: bool = True) -> None:
        self.total, self.done, self.shown = total, done, shown and is_first_rank()
        live = self.shown and sys.stderr.isatty()
        self.bar = tqdm(total=total, initial=done, unit="round", leave=False, dynamic_ncols=True) if live else None

    def advance(self, rounds: int, note: str) -> None:
        before, self.done = self.done, self.done + rounds
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(rounds)
        elif self.shown and 10 * before // max(self.total, 1) < 10 * self.done // max(self.total, 1):
            print(f"Round {self.done}/{self.total}  {note}", flush=True)

    def running(self, metrics: Mapping[str, float]) -> None:
        note = "so far: " + "  ".join(f"{name} {metrics[name]:.4g}" for name in ("accuracy", "map") if name in metrics)
        if self.bar is not None:
            self.bar.set_postfix_str(note)
        elif self.shown and metrics:
            print(f"Round {self.done + 1}/{self.total}  {note}", flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def headline(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in _HEADLINE if name in metrics)


class Stop:
    """The first SIGINT or SIGTERM asks for a stop at the end of the round. Another SIGINT stops at once."""

    signal = 0

    def __call__(self) -> bool:
        return bool(self.signal)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:  # torchrun repeats it
            raise KeyboardInterrupt
        if not self.signal and is_first_rank():
            os.write(2, b"\nStopping after this round. Press Ctrl-C again to stop now, at the last checkpoint.\n")
        self.signal = number

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
