"""What can be refused from the config alone, before torch is imported."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fl_experiments.app.config import schemas
from fl_experiments.app.config.job import Config, lookup
from fl_experiments.app.config.schemas import Declaration
from fl_experiments.app.config.unused import SCHEDULER_OF, reason_unused, unused_keys
from fl_experiments.core.nested import leaves
from fl_experiments.errors import InputError, suggest

GROUPS = (*dict.fromkeys(group for group, _ in schemas.OPTIONS), "trainer", "replay.optimizer", "replay.scheduler")
"""The keys whose content is chosen by naming an option, as in `algo=fedprox`."""
PASSWORD_IN_ADDRESS = re.compile(
    r"(?<=://)[^/\s:@]*:[^\s]+(?=@)|(?<=[?&;])(?:password|passwd|pwd|token)=[^&;\s]+", re.I
)


def check(config: Config) -> None:
    """Raise InputError for a bad name, value or combination in a resolved config. Paths are made absolute in place."""
    _check_section(config, schemas.ROOT, "")
    _check_groups(config)
    _check_optimizers(config)
    if config["data"].get("tokenizer", "") is None:
        raise InputError("There is no tokenizer. Set model.name to a hub model or a folder, or set data.tokenizer.")
    _check_client_algorithm(config["algo"].get("client"))
    _check_generation(config["eval"])
    _check_holdout(config["data"].get("holdout_clients", 0))


def _check_groups(config: Config) -> None:
    for key in GROUPS:
        if not isinstance(node := lookup(config, key), dict):
            raise InputError(
                f"{key} must hold keys, but a file sets it to {'nothing' if node is None else node}. Remove that line. "
                f"To choose an option in a file, write under defaults: - override /{key}: OPTION"
            )


def _check_optimizers(config: Config) -> None:
    unused = unused_keys(config)
    for key in SCHEDULER_OF:
        optimizer = lookup(config, key)
        if optimizer.get("lr") is None and not reason_unused(f"{key}.lr", unused):
            raise InputError(f"{key}.lr is not set. Give it a rate.")
        if optimizer.get("nesterov") and (not optimizer.get("momentum") or optimizer.get("dampening")):
            raise InputError(f"{key}.nesterov needs momentum and no dampening. Set {key}.momentum=0.9.")
        if "betas" in optimizer and len(optimizer["betas"]) != 2:
            raise InputError(f"{key}.betas takes two values, as in [0.9,0.999].")


def _check_client_algorithm(node: Any) -> None:
    if (client := schemas.option_in(node)) is None:
        return
    if client is schemas.OPTIONS["algo", "centralized"]:
        raise InputError(
            "algo.client trains a client, and centralized training has none. Choose another, such as fedprox."
        )
    if client.chooses:
        raise InputError(
            f"algo.client changes only how clients train, and {client.name} also chooses the "
            f"{' and the '.join(sorted(client.chooses))}. Choose another, and for DiLoCo set local.keep_optimizer=true."
        )


def _check_generation(scoring: Config) -> None:
    if scoring["generate"] and (scoring["generate_every"] or 0) % scoring["every"]:
        raise InputError(
            f"eval.generate_every={scoring['generate_every']} is no multiple of eval.every={scoring['every']}, and "
            "answers are generated only in an evaluation. Change one of them."
        )


def _check_holdout(holdout: Any) -> None:
    if holdout == "each":
        raise InputError("data.holdout_clients=each leaves out one client after another, so it is a sweep. Add -m.")
    is_number = type(holdout) in (int, float) and 0 <= holdout < math.inf
    is_share_or_count = is_number and (holdout < 1 or holdout % 1 == 0)
    if not is_share_or_count and not isinstance(holdout, list):
        raise InputError(f"data.holdout_clients={holdout} must be a share below 1, a count, a list of names, or each.")


def refuse_passwords(config: Config) -> None:
    """Refuse a password among the settings, since they are stored with the run and shown in reports."""
    for key, value in leaves(config):
        is_secret_key = key.rpartition(".")[2] in ("password", "api_key") and isinstance(value, str) and value
        if is_secret_key or PASSWORD_IN_ADDRESS.search(str(value)):
            fixes = {
                "tracker.uri": "Put the address in the environment variable MLFLOW_TRACKING_URI instead",
                "hydra.sweeper.storage": "Take it from the environment, as in '${oc.env:OPTUNA_STORAGE}'",
            }
            fix = fixes.get(key, "Let the code that needs it read an environment variable")
            raise InputError(f"{key} holds a password, which would be stored with the run. {fix}.")


def _check_section(node: Config, known: Mapping[str, Declaration], prefix: str) -> None:
    if removed := [name for name in known if name not in node]:
        raise InputError(f"{prefix}{removed[0]} was removed from the config, but a run needs it. Give it a value.")
    for name in node:
        _check_key(node, name, known, prefix)


def _check_key(node: Config, name: str, known: Mapping[str, Declaration], prefix: str) -> None:
    key = prefix + name
    if name not in known:
        raise InputError(f"There is no key '{key}'. {suggest(key, (prefix + other for other in known))}")
    declared = known[name]
    value = node[name]
    for item in _items(value):
        if isinstance(item, dict) and declared.keys:
            _check_section(item, declared.keys, f"{key}.")
        elif option := schemas.option_in(item):
            for inner in item:
                if inner != "_target_":
                    _check_key(item, inner, option.keys, f"{key}.")
        else:
            _check_value(key, item, declared)
    if declared.type == "mapping" and isinstance(value, dict):
        node[name] = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if declared.type == "path" and value and isinstance(value, str):
        path = Path(value).expanduser()
        is_pattern = bool({"*", "?", "["} & set(value))
        node[name] = str(path.absolute()) if is_pattern or path.exists() else value


def _items(value: Any) -> Iterator[Any]:
    """A list's items or a single value, without nulls."""
    items = value if isinstance(value, list) else [value]
    return (item for item in items if item is not None)


def _check_value(key: str, value: Any, declared: Declaration) -> None:
    if declared.choices and value not in declared.choices:
        raise InputError(f"{key}={value} is not possible. {suggest(str(value), declared.choices)}")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key} must be a finite number, not {value}.")
    if declared.range and not (isinstance(value, int | float) and declared.range.holds(value)):
        raise InputError(f"{key} must be {declared.range.words}, not {value}.")
