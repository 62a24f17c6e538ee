"""Hydra's and OmegaConf's errors, as one message each."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from fl_experiments.app.config import schemas
from fl_experiments.errors import InputError, as_one_line, first_line, suggest

_EXTRAS = {"joblib": "launchers", "submitit_local": "launchers", "submitit_slurm": "launchers", "optuna": "optuna"}
Options = Callable[[str], list[str]]
"""From a group to the names of its options."""


@contextmanager
def explain_errors(options: Options, line: str | None = None) -> Iterator[None]:
    """Turn an error of Hydra's or OmegaConf's into an InputError. `line` is the override that is being applied."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise InputError(_explanation(error, options, line)) from error


def _explanation(error: BaseException, options: Options, line: str | None) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if extra := _EXTRAS.get(option):
            return f'{group}={option} needs an extra. In your clone of fl_experiments, run: pip install ".[{extra}]"'
        known = (error.options or []) if group.startswith("hydra") else options(group)
        own = "If it is your own, name its folder with --config-dir."
        return f"There is no {group or 'config'} option '{option}'. {suggest(option, known)} {own}"

    file = re.match(r"In '([^']+)'", str(error))
    if file and file[1].startswith("experiment/") and re.search("Key 'experiment'|@experiment", str(error)):
        return f"{file[1]}.yaml sets top-level keys, so its first line must be: # @package _global_"
    place = ""
    if line:
        place = f" in {line}"
    elif file:
        place = f" in {file[1]}.yaml"
    if single := re.search(r"Merge error: \w+ is not a subclass of \w+\. value: (.*)", str(error)):
        return (
            f"A section of keys is set to the one value '{single[1]}'{place}. Set its keys or, to choose an option, "
            f"write under defaults: - override /GROUP: {single[1]}"
        )

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException):
            return _explain_key(cause, place)
        cause = cause.__cause__ or cause.__context__
    return f"The config is not valid{place}: {as_one_line(error)}"


def _explain_key(cause: OmegaConfBaseException, place: str) -> str:
    """The message for OmegaConf's error about one key. `place` is empty, or says where it was set, as " in FILE"."""
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and hasattr(cause.object_type, "__dataclass_fields__"):
        known = [name for name in getattr(cause.object_type, "__dataclass_fields__", ()) if name != "_target_"]
        key = str(cause.full_key)
        if owners := schemas.options_with(key):
            group = key.partition(".")[0]
            return f"'{key}'{place} belongs to {group}={' or '.join(owners)}. Choose that, or remove it."
        return f"There is no key '{key}'{place}. {suggest(str(cause.key), known)}"
    if number := re.search(r"hydra[.:](job\.(num|id))\b", first_line(cause)):
        return (
            f"{cause.full_key} uses hydra.{number[1]}, which it cannot have here. Only the jobs of a sweep have a "
            "number, and only their settings and hydra.sweep.subdir can use it."
        )
    if isinstance(cause, MissingMandatoryValue):
        return f"{cause.full_key} has no value. Set it."
    if "is not a ListConfig" in str(cause):
        return f"{cause.full_key}{place} takes a list. Put the value in square brackets."
    return f"{cause.full_key or 'The config'} is not valid{place}: {first_line(cause)}."
