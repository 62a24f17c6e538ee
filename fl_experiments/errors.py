"""Errors that a user can act on, and the pieces that their messages share."""

import difflib
import importlib
import io
import os
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TextIO

_INTERRUPTED = 128 + signal.SIGINT
"""The exit code after Ctrl-C, as shells give it."""
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), Path(__file__).parent)


class InputError(Exception):
    """The config, the data or a stored run cannot be used as it is.

    The message names the cause and the fix. The command line prints it without a traceback, and exits with 2.
    """


class StorageError(Exception):
    """A run's files could not be written in three tries, for example because the disk is full.

    What was written before is intact, so the run can be resumed. The command line prints the message, and exits with 1.
    """


class Diverged(Exception):
    """Training produced a value that is not finite."""


class RankError(Exception):
    """Another process of a run under torchrun has failed, or cannot be reached."""


def print_error(message: str) -> None:
    """Print a message to stderr, after "Error:"."""
    print(f"Error: {message}", file=sys.stderr)


def exit_code(command: Callable[[], int], show: Callable[[str], None] = print_error) -> int:
    """Run a command. An error that the user can act on becomes one message for `show`, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    with closed_output_ignored():
        try:
            with _imports_interruptible():
                return command()
        except (InputError, StorageError, RankError) as error:
            show("\n".join([str(error), *getattr(error, "__notes__", ())]))
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            return _INTERRUPTED
        except Exception as error:
            if not (frames := _own_frames(error)):
                raise
            show(f"{describe(error)}\n{''.join(traceback.format_list(frames)).rstrip()}")
            return 1


@contextmanager
def _imports_interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process at once while a module is being imported.

    Libraries turn a KeyboardInterrupt in their import into another error, swallow it, or abort.
    """

    def interrupt(number: int, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code is not exit_code.__code__:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                os._exit(_INTERRUPTED)
            frame = frame.f_back
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a caller's own handler stays
        with suppress(ValueError):  # only the main thread can have one
            signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def describe(error: BaseException) -> str:
    """An error's message. An unexpected one also gets its type and its place in the user's own code."""
    if isinstance(error, InputError | StorageError | Diverged | RankError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "The device is out of memory. Resume with a lower engine.block, or start anew with local.micro_batch_size "
            f"or a lower eval.batch_size. torch says: {'. '.join(str(error).split('. ')[:3])}"
        )
    if is_not_deterministic(error):
        cause = with_place(first_line(error).partition(", but")[0], place_in_own_code(error))
        return f"{cause}. With device.deterministic=false it runs, and repeats to rounding only."
    return with_place(f"{type(error).__name__}: {error}", place_in_own_code(error))


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or the name of its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def as_one_line(error: BaseException) -> str:
    """An error's whole message on one line, or the name of its type if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


def with_place(message: str, place: str | None) -> str:
    """The message, followed in brackets by the place in the user's code if there is one."""
    return f"{message} ({place})" if place else message


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an accelerator has run out of memory. MPS and CUDA's libraries say so only in their messages."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))


def is_not_deterministic(error: BaseException) -> bool:
    """Whether torch has refused an operation because it would not repeat its result."""
    return isinstance(error, RuntimeError) and "use_deterministic_algorithms" in str(error)


def place_in_own_code(error: BaseException) -> str | None:
    """The innermost line of the user's own code that an error passed through, as "FILE, line N"; or None."""
    frames = _own_frames(error)
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None


def is_own_code(file: str | Path) -> bool:
    """Whether a source file is the user's: no part of Python, of an installed package or of fl_experiments."""
    path = Path(file).resolve()
    if path.suffix != ".py" or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(path.is_relative_to(Path(folder).resolve()) for folder in _LIBRARY_FOLDERS)


def _own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The user's part of the traceback of an error and of its causes, outermost first."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:  # that file never ran, so it has no frame
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    frames = [frame for frame in frames if is_own_code(frame.filename)]
    if error.__cause__ is not None and error.__cause__ is not error:
        frames += _own_frames(error.__cause__)
    return frames


@contextmanager
def closed_output_ignored() -> Iterator[None]:
    """Discard what is printed to a stdout or stderr that nobody reads any more, as after `| head`."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            # Python has None for a stream that was closed before it started.
            output: Any = _PipeSafeStream(stream or stack.enter_context(Path(os.devnull).open("w")))
            stack.enter_context(redirect(output))
            stack.callback(output.flush)
        yield


class _PipeSafeStream:
    """A text stream that discards what is written to it once its pipe has broken."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._pipe_may_break():
            self._stream.write(text)
        return len(text)

    def close(self) -> None:
        """Do nothing. A log handler may close its stream, but the process's own stdout and stderr must stay open."""

    def flush(self) -> None:
        with self._pipe_may_break():
            self._stream.flush()

    @contextmanager
    def _pipe_may_break(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            # Python flushes the stream again when it exits, so the file descriptor itself must be replaced.
            with Path(os.devnull).open("w") as null, suppress(io.UnsupportedOperation):
                os.dup2(null.fileno(), self._stream.fileno())
                self._stream.flush()


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    if nearest := difflib.get_close_matches(name.lower().replace("learning_rate", "lr"), by_lower, n=1, cutoff=0.5):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    if not names:
        return "Remove it."
    more = ", ..." if len(names) > 30 else ""
    return f"Choose from: {', '.join(names[:30])}{more}."


def no_effect(key: str, reason: str) -> InputError:
    """The error for a key that was set although it changes nothing. `reason` is a clause that follows "because"."""
    fix = "Remove it, or set it to null" if key.endswith(".lr") else "Remove it"
    return InputError(f"{key} has no effect, because {reason}. {fix}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package '{error.name}'. In your clone of fl_experiments, run: "
            f'pip install ".[{extra}]"'
        ) from error
