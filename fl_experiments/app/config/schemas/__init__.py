"""Types and ranges of the config's keys. The values stand in `conf/`. Nothing here imports torch."""

from hydra.core.config_store import ConfigStore

from fl_experiments.app.config.schemas import algorithms, data, federation, learning, optimization, root, timing
from fl_experiments.app.config.schemas.base import IMPORT_PATHS, OPTIONS

__all__ = [
    "BY_TARGET",
    "IMPORT_PATHS",
    "OPTIONS",
    "algorithms",
    "data",
    "federation",
    "learning",
    "optimization",
    "options_with",
    "register",
    "root",
    "timing",
]

BY_TARGET: dict[str, type] = {vars(schema)["_target_"]: schema for schema in OPTIONS.values()}


def register() -> None:
    """Give Hydra the schemas, once in a process."""
    store = ConfigStore.instance()
    if "config_schema.yaml" not in store.repo:
        store.store(name="config_schema", node=root.Config)
        for (group, name), schema in OPTIONS.items():
            store.store(group=group, name=f"{name}_schema", node=schema)


def options_with(key: str) -> list[str]:
    """The built-in options that have a key: for `algo.mu`, fedprox and moon."""
    group, _, name = key.partition(".")
    return [
        option
        for (each, option), schema in OPTIONS.items()
        if each == group and name in vars(schema)["__dataclass_fields__"]
    ]
