"""Nested mappings, such as configs, and the dotted keys that lead into them."""

from collections.abc import Iterator, Mapping
from typing import Any

_PLAIN = (str, int, float, list, type(None))
"""Ruling these out is several times as fast as asking whether a value is a Mapping."""


def leaves(node: Mapping[Any, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Each value that is not itself a mapping, with the keys that lead to it joined by the separator."""
    for name, item in node.items():
        if not isinstance(item, _PLAIN) and isinstance(item, Mapping):
            yield from leaves(item, f"{prefix}{name}{separator}", separator)
        else:
            yield f"{prefix}{name}", item


def is_within(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of the sections, or lies in one."""
    return key in sections or key.startswith(tuple([f"{section}." for section in sections]))


def as_tuples(value: Any) -> Any:
    """A value from JSON with tuples for its lists, at any depth."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value
