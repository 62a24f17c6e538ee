"""Errors that a user can act on, and the pieces that their messages share."""

import difflib
import importlib
import io
import sys
from collections.abc import Callable, Iterable
from types import ModuleType


class InputError(Exception):
    """Bad config or data. The message names the cause and the fix; the command line exits with 2."""


class StorageError(Exception):
    """A run's files could not be written. The command line exits with 1."""


class Diverged(Exception):
    """Training produced a value that is not finite."""


def exit_code(command: Callable[[], int], shown: bool = True) -> int:
    """Run a command. An error that the user can act on becomes one message, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except (InputError, StorageError) as error:
        if shown:
            print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    if nearest := difflib.get_close_matches(name.lower().replace("learning_rate", "lr"), by_lower, n=1, cutoff=0.5):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    if not names:
        return "Remove it."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def no_effect(key: str, reason: str) -> InputError:
    return InputError(f"{key} has no effect, because {reason}. Remove it{', or set it to null' * key.endswith('.lr')}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package '{error.name}'. In your clone of fl_experiments, run: "
            f'pip install ".[{extra}]"'
        ) from error
