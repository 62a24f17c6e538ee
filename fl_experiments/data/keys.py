"""Groups of `data` keys that several sources share. Their YAML files say what each key means.

The defaults here equal those in the files, so that `refuse_set` can tell which keys were set.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from fl_experiments.data.dataset import Dataset
from fl_experiments.errors import no_effect

DECIMAL_MARKS = {None: None, "point": ".", "comma": ",", ".": ".", ",": ","}


@dataclass(frozen=True, kw_only=True)
class LabelKeys:
    """How labels are read: the task, the names of classes, and the scale of regression targets."""

    task: str | None = None
    label_map: Any = None
    new_classes: str = "refuse"
    missing_labels: Any = None
    lookalikes: str = "refuse"
    scale_targets: bool = True


@dataclass(frozen=True)
class ColumnRoles(LabelKeys):
    """The columns or arrays that are not inputs. `label` is a name, or a list of names."""

    label: Any = None
    client: str | None = None
    group: str | None = None
    check_rows: bool = True
    """Whether a row of totals is skipped, and empty rows count where files are joined side by side.

    Only the migration of a stored run turns this off.
    """

    @property
    def names(self) -> list[str]:
        """All the columns that these keys name."""
        labels = self.label if isinstance(self.label, list | tuple) else [self.label]
        return [str(name) for name in (*labels, self.client, self.group) if name is not None]

    @property
    def possible_lists(self) -> list[str]:
        """The label's column, if it may hold lists of labels such as `2,0`."""
        labels = self.label if isinstance(self.label, list | tuple) else [self.label]
        if len(labels) != 1 or self.task not in (None, "multilabel"):
            return []
        return [str(name) for name in labels if name is not None]


@dataclass(frozen=True)
class FileFormat:
    """How a table's file is written. A field that is None is detected from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    comment: str | None = None
    quotes: bool | None = None

    def refuse_table_keys(self, reason: str) -> None:
        """Refuse all keys but the encoding, for a text file that is no table."""
        refuse_set(self, reason, "delimiter", "decimal", "header_row", "sheet", "comment", "quotes")


@dataclass(frozen=True)
class ColumnChoices:
    """Which columns are inputs, and how to read them. Each of the first four is None, a name, or a list of names."""

    columns: Any = None
    drop: Any = None
    numeric: Any = None
    categorical: Any = None
    scale: str = "pooled"
    fit_path: str | None = None


@dataclass(frozen=True)
class TokenKeys:
    """How texts become tokens."""

    tokenizer: str = "characters"
    max_length: int = 256
    max_vocabulary: int = 10_000

    def refuse(self, reason: str) -> None:
        """Refuse these keys for data without text. Any other tokenizer may be a default, the model's name."""
        refuse_set(self, reason, "max_length", "max_vocabulary")
        if self.tokenizer in ("words", "bytes"):
            refuse_set(self, reason, "tokenizer")


@dataclass(frozen=True)
class ImageKeys:
    """The size and channels to which images are brought, and whether they may be mirrored."""

    size: Any = None
    channels: int | None = None
    mirror: bool = False


def refuse_set(group: Any, reason: str, *keys: str) -> None:
    """Refuse the named keys of a group, or all its keys, if they are set. `reason` says why they have no effect."""
    for key in fields(group):
        is_meant = key.name in keys or not keys
        if is_meant and getattr(group, key.name) != key.default:
            raise no_effect(f"data.{key.name}", reason)


def key_groups(source: Callable[..., Dataset]) -> Callable[..., Dataset]:
    """Decorates a source that takes groups of keys, such as `roles: ColumnRoles`, so that Hydra can pass single keys.

    The decorated `table(path, label="y")` calls `table(path, roles=ColumnRoles(label="y"), ...)`.
    """
    signature = inspect.signature(source)
    groups: dict[str, Any] = {}
    parameters = []
    group_parameters = []
    for name, parameter in signature.parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            for key in inspect.signature(groups[name]).parameters.values():
                group_parameters.append(key.replace(kind=key.KEYWORD_ONLY))
        else:
            parameters.append(parameter)

    @functools.wraps(source)
    def call(*paths: Any, **keys: Any) -> Dataset:
        grouped = {}
        for name, group in groups.items():
            values = {key.name: keys.pop(key.name) for key in fields(group) if key.name in keys}
            grouped[name] = group(**values)
        return source(*paths, **keys, **grouped)

    vars(call)["__signature__"] = signature.replace(parameters=parameters + group_parameters)
    return call
