"""The keys that several sources share, in groups."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import InputError, no_effect

DECIMAL_MARKS = {None: None, "point": ".", "comma": ",", ".": ".", ",": ","}


@dataclass(frozen=True)
class Roles:
    label: Any = None
    """A column's name, or a list of names."""
    client: str | None = None
    task: str | None = None


@dataclass(frozen=True)
class Layout:
    """What the user said about a file. What is None is detected."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in DECIMAL_MARKS:
            raise InputError(f"data.decimal must be point or comma, not '{self.decimal}'.")


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns. Each of the first four is None, a name, or a list of names."""

    columns: Any = None
    drop: Any = None
    numeric: Any = None
    categorical: Any = None
    scale: str = "pooled"


@dataclass(frozen=True)
class Tokens:
    tokenizer: str = "characters"
    max_length: int = 256
    max_vocabulary: int = 10_000

    def refuse(self, reason: str) -> None:
        """Another tokenizer than these is the model's name, which the user did not set here."""
        refuse_set(self, reason, "max_length", "max_vocabulary", *["tokenizer"] * (self.tokenizer == "words"))


@dataclass(frozen=True)
class Pictures:
    size: Any = None
    channels: int | None = None
    mirror: bool = False


def refuse_set(group: Any, reason: str, *keys: str) -> None:
    """Refuse these keys of a group, or all of them, unless they have their defaults."""
    for each in fields(group):
        if (each.name in keys or not keys) and getattr(group, each.name) != each.default:
            raise no_effect(f"data.{each.name}", reason)


def flat_keys(source: Callable[..., Dataset]) -> Callable[..., Dataset]:
    """Lets a source take whole groups, as keyword-only arguments, while its callers give their keys one by one."""
    signature = inspect.signature(source)
    groups: dict[str, Any] = {
        name: each.annotation for name, each in signature.parameters.items() if is_dataclass(each.annotation)
    }

    @functools.wraps(source)
    def call(*paths: Any, **keys: Any) -> Dataset:
        made = {
            name: group(**{each.name: keys.pop(each.name) for each in fields(group) if each.name in keys})
            for name, group in groups.items()
        }
        return source(*paths, **keys, **made)

    own = [each for name, each in signature.parameters.items() if name not in groups]
    keys = (each for group in groups.values() for each in inspect.signature(group).parameters.values())
    shared = [each.replace(kind=each.KEYWORD_ONLY) for each in keys]
    vars(call)["__signature__"] = signature.replace(parameters=own + shared)
    return call
