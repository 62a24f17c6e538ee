"""Reads the declarations out of the files in `conf/`.

A file is an option with keys of its own if a comment names its code, as `# code: fl_experiments.algorithms.local.Local`
does. Its defaults list then begins with `OPTION_schema`, and may go on with files of shared keys, such as `_labels`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from fl_experiments.app.config.schemas.declarations import SECTION, Declaration, DeclarationError, declare

_PACKAGE = Path(__file__).parents[3]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_CODE = re.compile(r"^# code: *(.*?)\s*$", re.MULTILINE)
_USES = re.compile(r"^# uses: *(\w+)", re.MULTILINE)
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
"""The safe loader. In C it is ten times as fast, and every command reads all of `conf/`."""


@dataclass(frozen=True)
class Option:
    """A built-in option, such as fedprox in the group algo."""

    group: str
    name: str
    code: str
    """The import path of its class or function."""
    keys: Mapping[str, Declaration]
    chooses: frozenset[str] = frozenset()
    """The other groups whose option it overrides."""
    uses: frozenset[str] = frozenset()
    """The top-level keys that only some options have a use for, from a comment such as `# uses: topology`."""

    @property
    def target(self) -> str:
        """Its `_target_`. For our own code that is only the group and the name, so that the code is free to move."""
        return f"fl_experiments/{self.group}/{self.name}" if self.code.startswith("fl_experiments.") else self.code


def read_options(folder: Path) -> Iterator[Option]:
    """The options whose files name their code."""
    for path in sorted(folder.glob("*/*.yaml")):
        text = path.read_text("utf-8")
        if not (code := _CODE.findall(text)):
            continue
        if len(code) > 1 or not re.fullmatch(r"\w+(\.\w+)+", code[0]):
            raise DeclarationError(f"{path}: '# code:' must stand once, with the import path of a class or function.")
        file = _File(path, text)
        extended = [entry.value for entry in file.defaults if isinstance(entry, yaml.ScalarNode)]
        if extended[:1] != [f"{path.stem}_schema"]:
            raise DeclarationError(f"{path} names its code, so its defaults must begin with {path.stem}_schema.")
        shared_keys: dict[str, Declaration] = {}
        for name in extended[1:]:
            if name != "_self_" and not name.endswith("@_global_"):
                shared_keys |= _shared_keys(path, name)
        keys = file.keys()
        if twice := shared_keys.keys() & keys.keys():
            raise DeclarationError(f"{path} declares {min(twice)}, and so does a file that it extends.")
        overrides = (entry.value[0][0].value for entry in file.defaults if isinstance(entry, yaml.MappingNode))
        chooses = frozenset(override.rpartition(".")[2] for override in overrides)
        uses = frozenset(_USES.findall(text))
        yield Option(path.parent.name, path.stem, code[0], shared_keys | keys, chooses, uses)


def read_root(folder: Path) -> dict[str, Declaration]:
    """The keys of config.yaml. Each group in its defaults list is a key that takes any option's content."""
    path = folder / "config.yaml"
    file = _File(path, path.read_text("utf-8"))
    keys = file.keys(skipped="hydra")
    groups = {}
    for name, option in (entry.value[0] for entry in file.defaults if isinstance(entry, yaml.MappingNode)):
        if name.value.startswith("override ") or name.value == "experiment":  # these fill no key of their own
            continue
        declared = file.declaration(name, option, "any")
        section, _, key = name.value.rpartition("@")[2].rpartition(".")
        if section:
            keys[section] = replace(keys[section], keys={**keys[section].keys, key: declared})
        else:
            groups[key] = declared
    return groups | keys


def _shared_keys(file: Path, name: str) -> Mapping[str, Declaration]:
    """The keys of the file `name`, which lies beside the `file` that refers to it."""
    path = file.with_name(f"{Path(name).name}.yaml")
    if not name.startswith("_") or not path.is_file():
        raise DeclarationError(f"{file} refers to {name}, which is no file of shared keys (_NAME.yaml) in its folder.")
    return _keys_in(path)


@cache
def _keys_in(path: Path) -> Mapping[str, Declaration]:
    return _File(path, path.read_text("utf-8")).keys()


class _File:
    """A YAML file as nodes. They know their lines, and so lead to the comments, which YAML itself drops."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.lines = text.splitlines()
        self.loader: Any = YAML_LOADER(text)
        try:
            top = self.loader.get_single_node()
        except yaml.YAMLError as error:
            raise DeclarationError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(top, yaml.MappingNode):
            raise DeclarationError(f"{path} holds no keys.")
        self.entries = top.value
        self.defaults: list[Any] = next((node.value for name, node in self.entries if name.value == "defaults"), [])

    def keys(self, skipped: str = "") -> dict[str, Declaration]:
        entries = ((name, node) for name, node in self.entries if name.value not in ("defaults", skipped))
        return {name.value: self.declaration(name, node) for name, node in entries}

    def declaration(self, name: Any, node: Any, usual_type: str | None = None) -> Declaration:
        is_section = isinstance(node, yaml.MappingNode)
        is_on_one_line = node.end_mark.line == name.end_mark.line
        end = node.end_mark if is_on_one_line else name.end_mark
        comment = self.lines[end.line][end.column :].partition("#")[2].strip()
        try:
            default = self.loader.construct_object(node, deep=True)
            declared = declare(default, comment, SECTION if is_section else usual_type)
        except DeclarationError as error:
            raise DeclarationError(f"{self.path}, line {end.line + 1}, {name.value}: {error}") from None
        if declared.type == SECTION:
            return replace(declared, keys={key.value: self.declaration(key, inner) for key, inner in node.value})
        if declared.type.startswith("_"):
            return replace(declared, keys=_shared_keys(self.path, declared.type))
        return declared
