"""Declarations as dataclasses, the form in which Hydra checks names and types."""

from collections.abc import Mapping
from dataclasses import make_dataclass
from types import GenericAlias
from typing import Any

from fl_experiments.app.config.schemas.declarations import REQUIRED, TYPES, Declaration


def as_dataclass(name: str, keys: Mapping[str, Declaration], values: Mapping[str, Any]) -> type:
    """A dataclass with these keys. Only those in `values` have one, since Hydra merges the others from the files."""
    fields = [(key, _annotation(key, declared), values.get(key, REQUIRED)) for key, declared in keys.items()]
    # Nothing makes an instance. Generating the methods and a docstring would be most of the cost at start-up.
    return make_dataclass(name.title(), fields, namespace={"__doc__": name}, init=False, repr=False, eq=False)


def _annotation(key: str, declared: Declaration) -> Any:
    if declared.type in TYPES:
        annotation = TYPES[declared.type]
    else:
        # No file is merged into the items of a list, so they need their defaults here.
        defaults = {name: item.default for name, item in declared.keys.items()} if declared.is_list else {}
        annotation = as_dataclass(key, declared.keys, defaults)
    if declared.is_list:
        annotation = GenericAlias(list, annotation)
    return annotation | None if declared.takes_null and annotation is not Any else annotation
