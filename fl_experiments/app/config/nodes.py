"""Reading values out of a composed config."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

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
    return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)


def typed_value(config: DictConfig, name: str) -> Any:
    """A top-level key's plain value. A section that names a built-in `_target_` gets its schema and defaults."""
    node = config[name]
    if not OmegaConf.is_config(node):
        return node
    plain = with_defaults(with_current_targets(as_plain(node)))
    target = plain.get("_target_", "") if isinstance(plain, dict) else ""
    if target in schemas.BY_TARGET and OmegaConf.get_type(node) is dict:
        typed = OmegaConf.merge(OmegaConf.structured(schemas.schema_of(target)), plain)
        return {key: each for key, each in as_plain(typed, resolve=False).items() if each != "???"}
    return plain
