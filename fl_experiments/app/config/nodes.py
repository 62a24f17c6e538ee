"""Reading values out of a composed config."""

from enum import Enum
from typing import Any

from omegaconf import DictConfig, OmegaConf, ValueNode

from fl_experiments.app.config import schemas
from fl_experiments.app.config.upgrade import with_current_targets, with_defaults


def has_key(node: Any, key: str) -> bool:
    """Whether a config has a dotted key, with a value or without."""
    for name in key.split("."):
        if not isinstance(node, DictConfig):
            return OmegaConf.is_list(node) and name.isdigit()
        if name not in node.keys():  # noqa: SIM118  (`in` alone denies a key whose value is missing)
            return False
        node = OmegaConf.select(node, name, throw_on_resolution_failure=False)
    return True


def as_plain(node: Any, resolve: bool = True) -> Any:
    """A config as dictionaries and lists."""
    try:
        return _literal_content(node, resolve)
    except _NotLiteral:
        return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)


class _NotLiteral(Exception):
    """A config has an interpolation or a missing value, which OmegaConf must handle."""


def _literal_content(node: Any, resolve: bool) -> Any:
    """What `OmegaConf.to_container` gives where there is nothing to resolve, in a tenth of its time."""
    content = node._value()
    if isinstance(content, str) and resolve and (content == "???" or "${" in content):
        raise _NotLiteral
    if isinstance(node, ValueNode):
        return content.name if isinstance(content, Enum) else content
    if isinstance(content, dict):
        return {key: _literal_content(item, resolve) for key, item in content.items()}
    if isinstance(content, list):
        return [_literal_content(item, resolve) for item in content]
    if content is None or isinstance(content, str):
        return content
    return _literal_content(content, resolve)  # the value of a union


def typed_value(config: DictConfig, name: str) -> Any:
    """A top-level key's plain value. A section that names a built-in `_target_` gets its schema and defaults."""
    node = config[name]
    if not OmegaConf.is_config(node):
        return node
    plain = with_defaults(with_current_targets(as_plain(node)))
    target = plain.get("_target_", "") if isinstance(plain, dict) else ""
    if target in schemas.BY_TARGET and OmegaConf.get_type(node) is dict:
        typed = OmegaConf.merge(OmegaConf.structured(schemas.schema_of(target)), plain)
        return {key: value for key, value in as_plain(typed, resolve=False).items() if value != "???"}
    return plain
