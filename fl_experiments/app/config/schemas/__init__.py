"""The config's keys and the built-in options, as the files in `conf/` declare them. Nothing here imports torch."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from hydra.core.config_store import ConfigStore

from fl_experiments.app.config.schemas.declarations import Declaration, DeclarationError
from fl_experiments.app.config.schemas.reader import BUILT_IN, Option, read_options, read_root
from fl_experiments.app.config.schemas.structured import as_dataclass
from fl_experiments.records.report.roles import KeyRole

ROOT = read_root(BUILT_IN)
"""The top-level keys."""
OPTIONS = {(option.group, option.name): option for option in read_options(BUILT_IN)}
BY_TARGET = {option.target: option for option in OPTIONS.values()}
IMPORT_PATHS = {target: option.code for target, option in BY_TARGET.items()}
"""The code behind each built-in `_target_`."""
IMPORT_PATHS["fl_experiments/trainer/federated"] = "fl_experiments.rounds.federated.Federated"


@cache
def schema_of(target: str) -> type:
    """The dataclass of the built-in option with this `_target_`."""
    option = BY_TARGET[target]
    return as_dataclass(option.name, {"_target_": Declaration("str"), **option.keys}, {"_target_": target})


def register() -> None:
    """Give Hydra the schemas, once in a process. Each file extends its own, as `config_schema` or `OPTION_schema`."""
    store = ConfigStore.instance()
    if "config_schema.yaml" not in store.repo:
        store.store(name="config_schema", node=as_dataclass("config", ROOT, {}))
        for option in OPTIONS.values():
            store.store(group=option.group, name=f"{option.name}_schema", node=schema_of(option.target))


def option_in(node: object) -> Option | None:
    """The built-in option that a section of a config names as its `_target_`, or else None."""
    return BY_TARGET.get(node.get("_target_", "")) if isinstance(node, dict) else None


def options_with(key: str) -> list[str]:
    """The built-in options that have a key: for `algo.rho`, fedsam."""
    group, _, name = key.partition(".")
    return [option.name for option in OPTIONS.values() if option.group == group and name in option.keys]


def role_of(key: str) -> KeyRole:
    """The default role of a dotted key, such as `algo.mu`: the innermost one that is declared for it, or else tuned.

    A table sets options side by side. So a role that one option declares holds for every key of that name in its group,
    also in a user's own option.
    """
    names = key.split(".")
    if len(names) > 1 and (role := _OPTION_ROLES.get((names[0], names[-1]))):
        return role
    innermost = KeyRole.TUNED
    keys: Mapping[str, Declaration] = ROOT
    for depth, name in enumerate(names, 1):
        if (declared := keys.get(name)) is None:
            break
        role = declared.role if depth == len(names) else declared.role_of_keys
        innermost = role or innermost
        keys = declared.keys
    return innermost


def option_roles(options: Iterable[Option]) -> dict[tuple[str, str], KeyRole]:
    """The roles that these options declare, by the group and the key's last name."""
    roles: dict[tuple[str, str], KeyRole] = {}
    for option in options:
        for name, role in _roles_in(option.keys):
            if (other := roles.setdefault((option.group, name), role)) is not role:
                raise DeclarationError(
                    f"{option.group}/{option.name}.yaml declares {name} as {role.value}, but another option of the "
                    f"group declares it as {other.value}."
                )
    return roles


def _roles_in(keys: Mapping[str, Declaration]) -> Iterator[tuple[str, KeyRole]]:
    for name, declared in keys.items():
        if declared.role:
            yield name, declared.role
        yield from _roles_in(declared.keys)


_OPTION_ROLES = option_roles(OPTIONS.values())
