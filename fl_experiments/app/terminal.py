"""Logs and progress. A job's log follows the job, also while several take turns on one thread."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from logging.handlers import BufferingHandler
from pathlib import Path
from types import FrameType
from typing import Any

from tqdm import tqdm

from fl_experiments.errors import print_error

SECONDS_FOR_RANK_0 = 5.0
_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
_HEADLINE = (
    "train/loss",
    *(f"{rows}/{name}" for name in ("accuracy", "perplexity", "rmse") for rows in ("val", "val/personal")),
    "val/naive_rmse",
    *(f"{rows}/{name}" for name in ("exact_match", "rouge_l") for rows in ("val", "val/personal")),
)


def is_first_rank() -> bool:
    """Whether this process prints and logs for the run. Under torchrun only rank 0 does."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def show_error(message: str) -> None:
    """Print the error that ends this process, on whichever rank.

    A rank other than 0 waits first. If rank 0 has the same error, torchrun ends the others meanwhile, so it is shown
    once. If they ended first, torchrun would end rank 0 before it had recorded the error.
    """
    if not is_first_rank():
        time.sleep(SECONDS_FOR_RANK_0)
        if not message.startswith("On rank "):
            message = f"On rank {os.environ['RANK']}: {message}"
    print_error(message)


class Log:
    """A run's log, shown in the terminal from the level `shown_from` up.

    It holds its lines until the run has a folder, so that a refused config leaves nothing behind.
    """

    def __init__(self, shown_from: int) -> None:
        self.shown_from = shown_from
        self.waiting: list[str] = []
        self.file: Path | None = None
        self.replayed: set[logging.LogRecord] = set()
        """The lines that it got from `cached_with_log`. A second use of the same cached value does not repeat them."""

    def attach(self, file: Path) -> None:
        """Write the lines so far, and all later ones, to `file`."""
        self.file = file
        self._write()

    def add(self, record: logging.LogRecord) -> None:
        """Store a line, and show it unless the record is marked `file_only`."""
        self.waiting.append(_FILE_FORMAT.format(record) + "\n")
        self._write()
        shown = record.levelno >= self.shown_from and not getattr(record, "file_only", False)
        if shown and is_first_rank() and not _hydra_shows.get():
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), sys.stdout)
            sys.stdout.flush()

    def _write(self) -> None:
        if self.file is not None and is_first_rank():
            # A full disk is reported by the next checkpoint.
            with suppress(OSError), self.file.open("a", encoding="utf-8") as file:
                file.writelines(self.waiting)
                self.waiting = []


_current: ContextVar[Log | None] = ContextVar("log", default=None)
_hydra_shows = ContextVar("hydra_shows", default=False)


class _ToCurrentLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (current := _current.get()) is not None:
            current.add(record)
        elif record.levelno >= logging.WARNING and not logging.root.handlers:  # as Python would without this handler
            print(record.getMessage(), file=sys.stderr)


_HANDLER = _ToCurrentLog()


@contextmanager
def collect_log(shown_from: int = logging.INFO) -> Iterator[Log]:
    """While this is open, collect the package's log lines in a new Log."""
    logger = logging.getLogger("fl_experiments")
    if not 0 < logger.level <= logging.INFO:  # hydra.verbose may have asked for more
        logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    log = Log(shown_from)
    token = _current.set(log)
    try:
        yield log
    finally:
        _current.reset(token)


def cached_with_log(maxsize: int) -> Callable[[Callable[..., Any]], Any]:
    """As `lru_cache`, but each run that uses a cached value also gets the lines that computing it logged."""

    def decorate(function: Callable[..., Any]) -> Any:
        @lru_cache(maxsize)
        def with_records(*arguments: Any) -> tuple[Any, list[logging.LogRecord]]:
            logger = logging.getLogger("fl_experiments")
            recorder = BufferingHandler(sys.maxsize)
            logger.addHandler(recorder)
            try:
                value = function(*arguments)
            finally:
                logger.removeHandler(recorder)
            if current := _current.get():
                current.replayed.update(recorder.buffer)
            return value, list(recorder.buffer)

        def call(*arguments: Any) -> Any:
            value, records = with_records(*arguments)
            if current := _current.get():
                for record in records:
                    if record not in current.replayed:
                        current.add(record)
                current.replayed.update(records)
            return value

        vars(call)["cache_clear"] = with_records.cache_clear
        return call

    return decorate


@contextmanager
def beside_hydra(hydra_shows: bool) -> Iterator[None]:
    """Show each line of a job once: by Hydra's job logging if the user chose one, else here. run.log gets them all."""
    package = logging.getLogger("fl_experiments")
    for name, logger in logging.root.manager.loggerDict.items():
        if name.partition(".")[0] == package.name and isinstance(logger, logging.Logger):
            logger.disabled = False  # hydra/job_logging=disabled would leave run.log empty
    token = _hydra_shows.set(hydra_shows)
    before = package.propagate
    package.propagate = hydra_shows
    try:
        yield
    finally:
        package.propagate = before
        _hydra_shows.reset(token)


class Progress:
    """A bar on a terminal. Anywhere else, a plain line for each tenth of the work, and after `seconds` without one."""

    def __init__(
        self, total: int, done: int = 0, shown: bool = True, label: str = "Round", seconds: float = math.inf
    ) -> None:
        self.label = label
        self.seconds = seconds
        self.last_line_at = time.monotonic()
        self.total = total
        self.done = done
        self.shown = shown and is_first_rank()
        has_bar = self.shown and sys.stderr.isatty()
        self.bar = tqdm(total=total, initial=done, unit="round", leave=False, dynamic_ncols=True) if has_bar else None

    def advance(self, rounds: int, note: str) -> bool:
        """Count so many more rounds as done, and show `note` beside the count. Says whether a line was due."""
        before = self.done
        self.done += rounds
        is_new_tenth = 10 * before // max(self.total, 1) < 10 * self.done // max(self.total, 1)
        is_due = is_new_tenth or time.monotonic() - self.last_line_at > self.seconds
        if is_due:
            self.last_line_at = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(rounds)
        elif self.shown and is_due:
            print(f"{self.label} {self.done}/{self.total}  {note}", flush=True)
        return is_due

    def running(self, metrics: Mapping[str, float]) -> None:
        """Show the scores of a round that is still running."""
        note = "so far: " + "  ".join(_format_metrics(("accuracy", "map"), metrics))
        if self.bar is not None:
            self.bar.set_postfix_str(note)
        elif self.shown and metrics:
            print(f"Round {self.done + 1}/{self.total}  {note}", flush=True)

    def close(self) -> None:
        """Remove the bar."""
        if self.bar is not None:
            self.bar.close()


def _format_metrics(names: Iterable[str], metrics: Mapping[str, float]) -> list[str]:
    """Those of the named metrics that were measured, with their values. `token_accuracy` replaces `accuracy`."""
    texts = {}
    for name in names:
        token_name = name.replace("accuracy", "token_accuracy")
        measured = token_name if token_name in metrics else name
        if measured in metrics:
            texts[measured] = f"{measured} {metrics[measured]:.4g}"
    return list(texts.values())


def headline(metrics: Mapping[str, float], epsilon_unit: str | None = None, selected: str | None = None) -> str:
    """The few metrics of a round that the progress line shows. `selected` is the one that decides the best round."""
    names = [*_HEADLINE, selected or ""]
    if selected and selected.endswith("/map"):  # beside it, the accuracy over rare labels would mislead
        names = [name.replace("accuracy", "map") for name in names]
    shown = _format_metrics(names, metrics)
    if "privacy/epsilon" in metrics:
        shown.append(f"privacy/epsilon {metrics['privacy/epsilon']:.4g} per {epsilon_unit}")
    return "  ".join(shown)


class Stop:
    """The first SIGINT or SIGTERM asks for a stop at the end of the round. Another SIGINT stops at once."""

    signals: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
    """The signals that it listens for."""
    signal = 0
    """The last signal that it received, or 0."""

    def __call__(self) -> bool:
        return bool(self.signal)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:  # torchrun repeats it
            raise KeyboardInterrupt
        if not self.signal and is_first_rank():
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe, such as `tee`
                os.write(2, b"\nStopping after this round. Press Ctrl-C again to stop now, at the last checkpoint.\n")
        self.signal = number

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        """Receive the signals while this is open. Only the main thread can receive signals."""
        numbers = self.signals if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
