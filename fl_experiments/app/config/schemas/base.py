"""The means to declare a schema: a registry, and fields that know their range and their role in a sweep."""

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omegaconf import MISSING

from fl_experiments.records.report.roles import KeyRole

Schema = TypeVar("Schema", bound=type)

OPTIONS: dict[tuple[str, str], type] = {}
"""The schema of each (group, option). `conf/GROUP/OPTION.yaml` extends it as `OPTION_schema`."""
IMPORT_PATHS = {"fl_experiments/trainer/federated": "fl_experiments.rounds.federated.Federated"}
"""The code behind each built-in `_target_`. Configs hold only its group and name, so that the code is free to move."""


def option(group: str, name: str, target: str) -> Callable[[Schema], Schema]:
    """Make the class a dataclass, and the schema of `name` in the group. A leading dot stands for this package."""

    def register(schema: Schema) -> Schema:
        schema.__annotations__ = {"_target_": str, **schema.__annotations__}
        stored = f"fl_experiments/{group}/{name}" if target.startswith(".") else target
        IMPORT_PATHS[stored] = f"fl_experiments{target}" if target.startswith(".") else target
        setattr(schema, "_target_", stored)  # noqa: B010
        dataclass(schema)
        OPTIONS[group, name] = schema
        return schema

    return register


def keyless(group: str, name: str, target: str) -> None:
    """An option that has nothing to set."""
    option(group, name, target)(types.new_class(name.title(), exec_body=lambda body: body.update(__module__=__name__)))


def value() -> Any:
    """A field that takes any value of its type."""
    return field(default=MISSING)


def where(holds: Callable[[Any], bool], wanted: str) -> Any:
    """A field whose value, or each item of its list, must pass a test unless it is null."""
    return field(default=MISSING, metadata={"holds": holds, "wanted": wanted})


def at_least(low: float) -> Any:
    return where(lambda number: number >= low, f"at least {low}")


def above(low: float) -> Any:
    return where(lambda number: number > low, f"above {low}")


def between(low: float, high: float) -> Any:
    return where(lambda number: low <= number <= high, f"from {low} to {high}")


def below_one() -> Any:
    return where(lambda number: 0 <= number < 1, "at least 0 and below 1")


def up_to_one() -> Any:
    """A share or a chance that cannot be 0."""
    return where(lambda share: 0 < share <= 1, "above 0 and at most 1")


def one_of(*choices: str) -> Any:
    return field(default=MISSING, metadata={"choices": choices})


def path() -> Any:
    """A file or folder. If it exists it is made absolute, so that a run resumes from any working folder."""
    return field(default=MISSING, metadata={"path": True})


def mapping() -> Any:
    """A dict whose keys are the user's own. It is kept as JSON text, so that it is one setting and not a section."""
    return field(default=MISSING, metadata={"mapping": True})


def role(own: KeyRole, declared: Any = None, inside: KeyRole | None = None, **exceptions: KeyRole) -> Any:
    """A field with a role in a sweep's table. A field without one has its section's role, or else is tuned.

    Args:
        own: The role of the key. For a group, that of the choice among its options.
        declared: The field's range, such as `at_least(1)`; by default any value of its type.
        inside: The role of the keys in the section or group, whichever option they belong to; by default `own`.
        exceptions: The roles of single keys in a group, by their last name.
    """
    roles = {"role": own, "role_inside": inside or own, "role_exceptions": exceptions}
    return field(default=MISSING, metadata={**(declared or value()).metadata, **roles})


def method(**exceptions: KeyRole) -> Any:
    """A group whose options are methods to compare, and whose keys are tuned for each of them."""
    return role(KeyRole.METHOD, None, KeyRole.TUNED, **exceptions)


def condition(declared: Any = None, **exceptions: KeyRole) -> Any:
    """A key, section or group that changes the problem, so that its scores are never compared across its values."""
    return role(KeyRole.CONDITION, declared, None, **exceptions)
