"""What one key takes, as the square brackets at the start of its comment in `conf/` declare it.

    mu: 0.01  # [at least 0] the description
    steps: null  # [int; at least 1] the description

Semicolons separate the clauses. Each kind is optional:

    type     int, float, bool, str, path, mapping or any; `list of int`; `list of _FILE`, for items with the keys of
             that file; `int or null`. Without it, a key has the type of its default. One whose default is null needs
             a type or choices, and takes null too.
    range    `at least 0`, `above 0`, `at most 1`, `below 1`, several of them joined by `and`; `from 0 to 1`; `1 or 3`.
             A bound may be `the limit on rows`, or on another unit of `LIMITS`. A range holds for each item of a list.
    choices  `mean | sum`
    role     method, condition, resource or tuned: see `KeyRole`. The keys in a section or group have its role, unless
             it adds another for them, as in `method; keys tuned`, or they declare their own.
"""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fl_experiments.data.files.limits import LIMITS
from fl_experiments.records.report.roles import KeyRole

TYPES: dict[str, Any] = {"int": int, "float": float, "bool": bool, "str": str, "path": str, "mapping": Any, "any": Any}
"""A path that exists is made absolute, so that a run resumes from any working folder. A mapping has keys of the user's
own. It is kept as JSON text, so that it is one setting and not a section."""
SECTION = "section"
"""The type of a key that holds further keys."""
REQUIRED = "???"
"""OmegaConf's mark for a key without a default."""

_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
_BOUND = rf"({'|'.join(_COMPARISONS)}) ({_NUMBER})"
_ROLE = "|".join(role.value for role in KeyRole)
_CLAUSES = {
    "type": re.compile(rf"(list of )?({'|'.join(TYPES)}|(?<=list of )_\w+)( or null)?"),
    "range": re.compile(rf"{_BOUND}( and {_BOUND})*|from {_NUMBER} to {_NUMBER}|{_NUMBER}( or {_NUMBER})+"),
    "choices": re.compile(r"\S+( \| \S+)+"),
    "role": re.compile(_ROLE),
    "role of the keys": re.compile(rf"keys ({_ROLE})"),
}


class DeclarationError(Exception):
    """A file in `conf/` declares a key or an option in a form that cannot be read."""


class Range(NamedTuple):
    """The numbers that a key takes."""

    words: str
    """As declared. They complete the sentence "The key must be ..."."""
    holds: Callable[[float], bool]


@dataclass(frozen=True)
class Declaration:
    """A key's type, default, range and role."""

    type: str
    """A name in `TYPES`, `SECTION`, or the name of a file of keys. For a list, this is the type of its items."""
    default: Any = None
    is_list: bool = False
    takes_null: bool = False
    range: Range | None = None
    choices: tuple[str, ...] = ()
    role: KeyRole | None = None
    role_of_keys: KeyRole | None = None
    keys: Mapping[str, "Declaration"] = field(default_factory=dict)
    """Those of a section, or of each item of a list."""


def split_comment(comment: str) -> tuple[dict[str, str], str]:
    """The clauses in a comment's square brackets by their kind, and the description after them."""
    if not comment.startswith("["):
        return {}, comment
    declared, closed, description = comment[1:].partition("]")
    if not closed:
        raise DeclarationError("The square bracket is not closed.")
    for unit in re.findall(r"the limit on (\w+)", declared):
        if unit in LIMITS:
            declared = declared.replace(f"the limit on {unit}", f"{LIMITS[unit]:,}")
    clauses: dict[str, str] = {}
    for clause in map(str.strip, declared.split(";")):
        kind = next((kind for kind, form in _CLAUSES.items() if form.fullmatch(clause)), None)
        if kind is None:
            raise DeclarationError(f"'{clause}' is no type, range, list of choices or role. {__file__} has the forms.")
        if kind in clauses:
            raise DeclarationError(f"'{clauses[kind]}' and '{clause}' both declare the {kind}.")
        clauses[kind] = clause
    return clauses, description.strip()


def declare(default: Any, comment: str, usual_type: str | None = None) -> Declaration:
    """Read the comment on a key's line. `usual_type` applies if it names none, in place of the default's type."""
    clauses, _ = split_comment(comment)
    choices = tuple(clauses["choices"].split(" | ")) if "choices" in clauses else ()
    type_words = clauses.get("type") or usual_type
    if type_words is None:
        type_words = "str" if choices and default is None else _type_of(default)
    item_type = type_words.removeprefix("list of ").removesuffix(" or null")
    if "range" in clauses and item_type not in ("int", "float", "any"):
        raise DeclarationError(f"A range is for numbers, but the type is {type_words}.")
    if choices and item_type != "str":
        raise DeclarationError(f"Choices are for words, but the type is {type_words}.")
    role = KeyRole(clauses["role"]) if "role" in clauses else None
    role_of_keys = clauses.get("role of the keys", "").removeprefix("keys ")
    return Declaration(
        type=item_type,
        default=default,
        is_list=type_words.startswith("list of "),
        takes_null=default is None or type_words.endswith(" or null"),
        range=_range(clauses["range"]) if "range" in clauses else None,
        choices=choices,
        role=role,
        role_of_keys=KeyRole(role_of_keys) if role_of_keys else role,
    )


def _type_of(default: Any) -> str:
    if isinstance(default, list) and len(types := set(map(_type_of, default))) == 1 and types <= TYPES.keys():
        return f"list of {types.pop()}"
    if isinstance(default, str) and re.fullmatch(_NUMBER, default):
        raise DeclarationError(f"YAML reads {default} as text. Write a number as 1.0e-5, or declare the type [str].")
    if isinstance(default, bool | int | float | str) and default != REQUIRED:
        return type(default).__name__
    raise DeclarationError("The default does not show the type. Begin the comment with it, as in [int].")


def _range(words: str) -> Range:
    if " or " in words:
        allowed = set(map(_number, words.split(" or ")))
        return Range(words, lambda number: number in allowed)
    as_bounds = re.sub(r"from (\S+) to ", r"at least \1 and at most ", words)
    bounds = [(_COMPARISONS[name], _number(bound)) for name, bound in re.findall(_BOUND, as_bounds)]
    return Range(words, lambda number: all(compare(number, bound) for compare, bound in bounds))


def _number(text: str) -> float:
    return float(text.replace(",", ""))
