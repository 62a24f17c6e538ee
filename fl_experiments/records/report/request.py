"""The options of a table: the `report` keys, from a config, the command line or Python."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fl_experiments.core.nested import leaves
from fl_experiments.errors import InputError
from fl_experiments.records.results import Moment, as_typed

Label = tuple[tuple[str, str], ...]
"""Config keys, each with its value as text."""


@dataclass(frozen=True)
class TableRequest:
    """The `report` keys, as `conf/config.yaml` describes them. None leaves a choice open."""

    rows: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    baseline: Label | None = None
    """The key is empty where only a value was given."""
    personal_apart: bool | None = None
    round: Moment | None = None
    metrics: tuple[str, ...] | None = None
    names: Mapping[str, str] | None = None
    percent: bool | None = None
    average: bool | None = None
    is_provisional: bool = False
    """Whether the sweep has jobs left to start, so that nothing may be compared yet. It is not a config key."""

    @classmethod
    def parse(cls, **keys: Any) -> "TableRequest":
        """From plain values. A list may also be text with commas, and a map may be text such as `algo=fedavg`."""
        readers: dict[str, Callable[[Any], Any]] = dict.fromkeys(("rows", "columns", "metrics"), _keys)
        readers |= {"baseline": _label, "round": as_moment, "names": _names}
        given = {name: value for name, value in keys.items() if value is not None}
        return cls(**{name: readers.get(name, bool)(value) for name, value in given.items()})

    def over(self, other: "TableRequest") -> "TableRequest":
        """This request, with `other` filling in what it leaves open. The names of both apply."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        given["names"] = {**(other.names or {}), **(self.names or {})}
        return replace(other, **given)


def as_moment(given: Any) -> Moment:
    """The value of `report.round` as a `Moment`."""
    if given in ("last", "best"):
        return given
    if not re.fullmatch(r"[1-9][0-9]*", str(given)):
        raise InputError(f"report.round={given} must be last, best, or the number of last evaluations to average.")
    return int(given) if int(given) > 1 else "last"


def _keys(given: Any) -> tuple[str, ...]:
    items = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return tuple(key for item in items for key in re.findall(r"[^\s,\[\]]+", str(item)))


def _label(given: Any) -> Label | None:
    return tuple(_pairs(given)) or None


def _names(given: Any) -> dict[str, str]:
    """From a map, its JSON text, or texts such as `fedprox=Ours`, in which the name may hold any character."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = json.loads(given)
    if isinstance(given, Mapping):
        return {key: str(name) for key, name in leaves(given)}
    items = given if isinstance(given, list | tuple) else [given]
    pairs = [str(item).partition("=") for item in items]
    if bare := [key for key, equals, _ in pairs if not equals]:
        raise InputError(f"'{bare[0]}' gives no name. Write report.names={{fedprox:Ours}}, or --names fedprox=Ours.")
    return {key: name for key, _, name in pairs}


def _pairs(given: Any) -> Iterable[tuple[str, str]]:
    if isinstance(given, Mapping):
        yield from ((key, as_typed(value)) for key, value in leaves(given))
    elif isinstance(given, Sequence) and not isinstance(given, str):
        for item in given:
            yield from _pairs(item)
    else:
        for part in re.split(r"[,\s]\s*(?=[\w.]+=)", as_typed(given).strip()):
            key, equals, value = part.partition("=")
            yield (key, value) if equals else ("", part)
