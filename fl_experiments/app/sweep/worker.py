"""A process that runs packs of a sweep's jobs: how it is started, and what it does.

The sweep's own process, the parent, sends it orders through one pipe and gets its reports through another. Both are
pickled tuples that begin with their kind. Only the parent writes to the terminal, and only it answers Ctrl-C.
"""

import _thread
import gc
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, NoReturn

import torch

from fl_experiments.app.config import hydra_keys
from fl_experiments.app.config.composer import DictConfig
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Result
from fl_experiments.app.sweep.jobs import run_pack
from fl_experiments.app.sweep.watching import JobProgress
from fl_experiments.app.terminal import Stop
from fl_experiments.engines import machine

REPORT_SECONDS = 0.1
"""Rounds that are shorter than this are reported several at a time."""
_NEW_PYTHON = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
)
"""The program that starts a spawned worker. Unlike multiprocessing's own, it never imports the caller's script, so that
needs no `__main__` guard."""


@dataclass(frozen=True)
class Assignment:
    """What holds for all packs of one worker."""

    number: int
    cores: int
    folder: Path
    root: DictConfig
    """The sweep's config, for code that calls `HydraConfig.get()`."""
    caller: Caller


class _StreamConnection:
    """A spawned worker's standard input or output, with the methods of multiprocessing's `Connection`."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream

    def send_bytes(self, content: bytes) -> None:
        self.stream.write(pickle.dumps(content))
        self.stream.flush()

    def recv_bytes(self) -> bytes:
        return pickle.load(self.stream)

    def close(self) -> None:
        self.stream.close()


Pipe = Connection | _StreamConnection


class WorkerHandle(NamedTuple):
    """A running worker, as its parent sees it."""

    orders: Pipe
    reports: Pipe
    wait: Callable[[], int]
    """Waits for its end, and gives its exit code, or the negative number of the signal that killed it."""
    kill: Callable[[], None]


def send(pipe: Pipe, message: Any) -> None:
    """Write one message. If its reader is gone, that shows as the end of the other pipe."""
    with suppress(OSError):
        pipe.send_bytes(pickle.dumps(message))  # `Connection.send` would move tensors to shared memory


def receive(pipe: Pipe) -> Any:
    """Wait for one message. Raises an error if its writer is gone."""
    return pickle.loads(pipe.recv_bytes())


def fork(assignment: Assignment) -> WorkerHandle:
    """Start a worker as a copy of this process, with its imports, its data and the caller's objects."""
    orders_in, orders_out = multiprocessing.Pipe(duplex=False)
    reports_in, reports_out = multiprocessing.Pipe(duplex=False)

    def serve() -> None:
        orders_out.close()  # so that the pipe ends when the parent does
        _PackRunner(assignment, orders_in, reports_out).serve()

    def wait() -> int:
        process.join()
        return process.exitcode or 0

    process = multiprocessing.get_context("fork").Process(target=serve)
    # OpenMP keeps a team of threads for each thread that has computed. A copy of such a thread would wait for its team
    # for ever, so a new thread does the forking.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), ThreadPoolExecutor(1) as thread:
        thread.submit(process.start).result()
    orders_in.close()
    reports_out.close()
    return WorkerHandle(orders_out, reports_in, wait, process.kill)


def spawn(assignment: Assignment) -> WorkerHandle:
    """Start a worker as a new interpreter. The workers take turns among the GPUs, unless `device.index` is set."""
    environment = dict(os.environ)
    if gpus := torch.cuda.device_count():
        environment["LOCAL_RANK"] = str(assignment.number % gpus)
    command = [sys.executable, "-P", "-c", _NEW_PYTHON, *sys.path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert process.stdin and process.stdout
    orders = _StreamConnection(process.stdin)
    send(orders, replace(assignment, root=hydra_keys.portable(assignment.root, assignment.folder)))
    return WorkerHandle(orders, _StreamConnection(process.stdout), process.wait, process.kill)


def main() -> NoReturn:
    """The program of a spawned worker."""
    orders = _StreamConnection(sys.stdin.buffer)
    reports = _StreamConnection(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints must not get among the reports
    _PackRunner(receive(orders), orders, reports).serve()


class _PackRunner:
    """The worker's side: it runs the packs that it is sent, and reports their progress and results."""

    def __init__(self, assignment: Assignment, orders: Pipe, reports: Pipe) -> None:
        self.assignment = assignment
        self.orders = orders
        self.reports = reports
        self.packs: SimpleQueue[Mapping[str, Job] | None] = SimpleQueue()
        self.stop = Stop()
        self.stop_now = False
        self.sending = threading.RLock()
        self.rounds: dict[str, JobProgress] = {}
        """The progress that is not reported yet."""
        self.reported_at = 0.0

    def serve(self) -> NoReturn:
        """Run packs until the parent has no more."""
        gc.freeze()  # collecting would write to, and so copy, all the memory that is shared with the parent
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGTERM, lambda number, _: setattr(self.stop, "signal", number))
        signal.set_wakeup_fd(-1)  # signals must not wake the event loop of the parent's notebook
        sys.stdout = _Relay("stdout", self._report)
        sys.stderr = _Relay("stderr", self._report)
        threading.Thread(target=self._listen, daemon=True).start()
        assignment = self.assignment
        code = 1
        try:
            machine.limit_cores(assignment.cores)
            with hydra_keys.current(assignment.root), suppress(KeyboardInterrupt):
                while (pack := self.packs.get()) is not None:
                    merged = run_pack(
                        pack, assignment.folder, len(pack), self.stop, assignment.caller, self._reached, self._ended
                    )
                    self._report("idle", merged, self.stop.signal)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def _listen(self) -> None:
        """Take the parent's orders, in a thread beside the training."""
        try:
            while True:
                match receive(self.orders):
                    case ("run", pack):
                        self.packs.put(pack)
                    case ("stop", number):
                        self.stop.signal = number
                    case ("end", is_busy):
                        self.packs.put(None)
                        if is_busy:
                            self.stop.signal = signal.SIGINT
                            self.stop_now = True
                            _thread.interrupt_main()
        finally:  # The parent was killed. Its jobs end with it, and free their folders for the repeated command.
            os._exit(1)

    def _on_interrupt(self, *_: object) -> None:
        """A terminal sends Ctrl-C to the parent too, which decides what it means."""
        if self.stop_now:
            self.stop_now = False
            raise KeyboardInterrupt

    def _report(self, *message: Any) -> None:
        with self.sending:
            send(self.reports, message)

    def _reached(self, name: str, now: JobProgress) -> None:
        self.rounds[name] = self.rounds.get(name, now).updated(now)
        if time.monotonic() - self.reported_at > REPORT_SECONDS:
            self._report("rounds", self.rounds)
            self.rounds = {}
            self.reported_at = time.monotonic()

    def _ended(self, name: str, result: Result) -> None:
        self.rounds.pop(name, None)
        self._report("ended", name, result, _portable(self.assignment.caller.first_error))
        self.assignment.caller.first_error = None


def _portable(error: BaseException | None) -> BaseException | None:
    """A copy of an error that can be sent, with its traceback as a note; or None if it cannot be pickled."""
    with suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        copy.add_note("In the job's process:\n" + "".join(traceback.format_exception(error)))
        return copy
    return None


class _Relay(io.TextIOBase):
    """A stream whose lines the parent prints, so that they reach a notebook too and leave the progress bar whole."""

    def __init__(self, name: str, report: Callable[..., None]) -> None:
        self.name = name
        self.report = report
        self.unsent = ""

    def write(self, text: str) -> int:
        self.unsent += text
        if self.unsent.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text = self.unsent
        self.unsent = ""
        if text:
            self.report("print", self.name, text)
