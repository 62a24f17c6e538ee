"""Brings what an earlier release stored about a run up to date. Every reader of stored configs comes through here.

A stored config holds every key that its release had. A key that it lacks takes the default in its YAML file, unless
`BEFORE_THE_KEY` says that earlier runs behaved otherwise.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from fl_experiments.app.config import schemas
from fl_experiments.app.config.files import BUILT_IN, Defaults, defaults_in
from fl_experiments.app.config.job import Config, is_setting
from fl_experiments.core.nested import is_within, leaves
from fl_experiments.records.migrations import BEFORE_THE_KEY, RELEASED_TARGETS

_CURRENT_TARGETS = RELEASED_TARGETS | {path: target for target, path in schemas.IMPORT_PATHS.items()}
_OPTION_OF: dict[Any, tuple[str, str]] = {option.target: place for place, option in schemas.OPTIONS.items()}
"""The group and the name of each built-in `_target_`."""
_HIDE_LABELS = {"fedlabels", "fixmatch"}
"""For these, `data.labelled_fraction=null` has always meant a fifth."""


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a checkpoint's, config.json's or result.json's content, as this release would have written it.

    It changes those of `config` (nested), `choices` (each group's option) and `settings` (flat) that are there.
    """
    upgraded = dict(stored)
    config = with_current_targets(stored.get("config") or {})
    settings = {key: _current_target(value) for key, value in (stored.get("settings") or {}).items()}
    choices = dict(stored.get("choices") or {})
    root = _defaults("", "config")
    for slot, (_, option) in root.picks.items():
        is_stored = _node(config, slot) is not None or any(is_within(key, slot) for key in settings)
        if option and not is_stored:  # the whole group is new
            choices[slot] = option
    named = {**settings, **choices}
    present = dict(leaves(config))
    for key, default, in_config in _all_defaults(root, config, named):
        if key in settings and (key in present or not config):
            continue
        if config and in_config:
            _set_if_missing(config, key, default)
        if settings and is_setting(key):
            slot = key.removesuffix("._target_")
            settings.setdefault(slot, choices.get(slot, default))
    _complete_algorithm(config.get("algo"))
    config = with_defaults(config)
    algorithms = {settings.get("algo"), settings.get("algo.client")}
    if settings.get("data.labelled_fraction", 1) is None and algorithms & _HIDE_LABELS:
        settings["data.labelled_fraction"] = 0.2  # so that it equals a job which states this
    if settings and "uploads_per_round" not in stored and "train/clients" in (stored.get("metrics") or {}):
        upgraded["uploads_per_round"] = _uploads_per_round(settings, stored["metrics"])
    if config:
        upgraded["config"] = config
    if settings:
        upgraded["settings"] = settings
    if "choices" in stored:
        upgraded["choices"] = choices
    return upgraded


def with_current_targets(node: Any) -> Any:
    """A copy of a config, or of a part of one, in which built-in code is named by its group and option."""
    if isinstance(node, dict):
        return {
            name: _current_target(item) if name == "_target_" else with_current_targets(item)
            for name, item in node.items()
        }
    return [with_current_targets(item) for item in node] if isinstance(node, list) else node


def with_defaults(node: Any) -> Any:
    """A copy of a config, or of a part of one, in which each built-in option has all its keys.

    A user's file may name a built-in `_target_` and leave keys out, and our code has no defaults of its own. torch's
    optimizers have, and those go on applying.
    """
    if not isinstance(node, dict):
        return node
    completed = {name: with_defaults(item) for name, item in node.items()}
    option = schemas.BY_TARGET.get(str(node.get("_target_")))
    if option and option.target != option.code:
        _fill(completed, option.keys)
    return completed


def _fill(node: Config, keys: Mapping[str, schemas.Declaration]) -> None:
    for name, declared in keys.items():
        if "${" not in str(declared.default):  # the config is resolved already
            node.setdefault(name, copy.deepcopy(declared.default))
        if isinstance(node.get(name), dict):
            _fill(node[name], declared.keys)


def _complete_algorithm(node: Any) -> None:
    """Give a built-in algorithm its earlier behaviour, also where a user's file names it or it is a `client`."""
    if not isinstance(node, dict):
        return
    if place := _OPTION_OF.get(node.get("_target_")):
        for key, value in BEFORE_THE_KEY.get(place, {}).items():
            node.setdefault(key, value)
    _complete_algorithm(node.get("client"))


def _uploads_per_round(settings: Mapping[str, Any], metrics: Mapping[str, Any]) -> int | None:
    """What a run before format 3 asked for: its last round's cohort, unless that varied. None if it cannot be told."""
    if "algo.staleness" in settings:
        return settings.get("algo.buffer") or 1
    is_poisson = settings.get("sampler") == "poisson" or settings.get("privacy") == "central"
    if is_poisson or settings.get("system.over_selection") or settings.get("system.availability", 1) != 1:
        clients = settings.get("partition.clients")
        return min(clients, settings["clients_per_round"]) if clients else None
    return round(metrics["train/clients"] + metrics.get("train/clients_dropped", 0))


def _current_target(value: Any) -> Any:
    return _CURRENT_TARGETS.get(value, value) if isinstance(value, str) else value


def _all_defaults(root: Defaults, config: Config, named: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """Each key that the run would have today, its default, and whether that default belongs in the config too.

    A user's file may name one of torch's optimizers and leave keys out. torch's defaults then go on applying, so its
    keys are filled in among the settings only, where they let an old and a new job compare as equal.
    """
    yield from ((key, default, True) for key, default in root.values.items() if not key.startswith("hydra."))
    for slot, (group, _) in root.picks.items():
        node = _node(config, slot)
        option = named.get(slot)
        values = _defaults(group, option).values if isinstance(option, str) else {}
        # The name alone does not tell: a user's own option may be older than a built-in one of the same name.
        is_built_in = "_target_" in values and (node is None or node.get("_target_") == values["_target_"])
        if is_built_in:
            yield from ((f"{slot}.{key}", default, True) for key, default in values.items())
        elif place := _OPTION_OF.get((node or {}).get("_target_")):
            earlier = BEFORE_THE_KEY.get(place, {})  # config.json names no options, but needs these
            yield from ((f"{slot}.{key}", default, key in earlier) for key, default in _defaults(*place).values.items())


def _node(config: Config, key: str) -> Config | None:
    node: Any = config
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def _set_if_missing(config: Config, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    config.setdefault(name, copy.deepcopy(value))


@cache
def _defaults(group: str, option: str) -> Defaults:
    """A built-in file's values, as they apply to a stored config that lacks them."""
    values, picks = defaults_in([BUILT_IN], group, option)
    return Defaults(values | BEFORE_THE_KEY.get((group, option), {}), picks)
