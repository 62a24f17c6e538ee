"""The keys under `hydra`: what they ask for, and which values are refused."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf

from fl_experiments.app.config.overrides import as_line, as_written
from fl_experiments.core.nested import is_within
from fl_experiments.errors import InputError, suggest

SECTIONS = (
    *("hydra.run", "hydra.sweep", "hydra.launcher", "hydra.sweeper", "hydra.callbacks", "hydra.help"),
    *("hydra.job_logging", "hydra.hydra_logging", "hydra.job.env_set", "hydra.job", "hydra"),
)
"""The keys that hold other keys, inner ones first."""
_FILLED_IN = ("hydra.runtime", "hydra.overrides", "hydra.job.override_dirname", "hydra.job.config_name")
_LONGEST_NAME = 255  # bytes in a folder's name, on common file systems


def require_settable(key: str, place: str = "") -> None:
    """Refuse a key whose value Hydra would overwrite."""
    if is_within(key, *_FILLED_IN):
        raise InputError(f"{key}{place} has no effect, because Hydra fills it in. Remove it.")


def check_sections(config: DictConfig) -> None:
    """Refuse a `hydra` section that lacks a key of Hydra's, has an unknown one, or has a value in place of keys."""
    _check_names(config.get("hydra"), HydraConf, "hydra")
    for name in ("launcher", "sweeper", "job_logging", "hydra_logging"):
        needed = "root" if name.endswith("logging") else "_target_"
        if not isinstance(node := config.hydra.get(name), DictConfig) or needed not in list(node):
            raise InputError(f"hydra.{name} must hold keys, with {needed} among them. Choose hydra/{name}=OPTION.")


def _check_names(node: Any, schema: Any, key: str) -> None:
    if not isinstance(node, DictConfig):
        raise InputError(f"{key} must hold keys, but is set to one value or removed. Set its keys instead.")
    fields = {field.name: field.type for field in dataclasses.fields(schema) if field.name != "defaults"}
    present = {str(name) for name in node} - {"env"}  # the group hydra/env is free to hold anything
    if unknown := present - fields.keys():
        unknown_key = f"{key}.{min(unknown)}"
        known = (f"{key}.{name}" for name in fields)
        raise InputError(f"There is no key '{unknown_key}'. {suggest(unknown_key, known)}")
    for name, kind in fields.items():
        if name not in present:
            raise InputError(f"{key}.{name} was removed from the config, but Hydra needs it. Give it a value.")
        if dataclasses.is_dataclass(kind):
            _check_names(node.get(name), kind, f"{key}.{name}")


def describe_job(config: DictConfig, overrides: Sequence[Override]) -> None:
    """Fill in what Hydra derives from the overrides and the environment."""
    hydra = config.hydra
    task = [override for override in overrides if not override.is_hydra_override()]
    hydra.overrides.hydra = [as_line(override) for override in overrides if override.is_hydra_override()]
    hydra.overrides.task = [as_line(override) for override in task]
    hydra.runtime.cwd = str(Path.cwd())
    hydra.job.override_dirname = override_dirname(task, hydra.job.config.override_dirname)
    check_environment(config)
    for name in hydra.job.env_copy:
        OmegaConf.update(hydra.job.env_set, name, os.environ[name], force_add=True)


def override_dirname(overrides: Sequence[Override], style: Mapping[str, Any]) -> str:
    """`hydra.job.override_dirname`, in the `style` of `hydra.job.config.override_dirname`."""
    excluded = list(style["exclude_keys"])
    task = (override for override in overrides if not override.is_hydra_override())
    lines = sorted(as_written(override) for override in task if override.key_or_group not in excluded)
    return style["item_sep"].join(lines).replace("=", style["kv_sep"])


def number_job(config: DictConfig, root: DictConfig, number: int) -> None:
    """Make a config that of a sweep's job. It shares the time in `${now:...}` with the sweep's `root` config."""
    config.hydra.mode = "MULTIRUN"
    config.hydra.job.num = number
    config.hydra.job.id = str(number)
    OmegaConf.copy_cache(root, config)


def whole_sweep_settings(config: DictConfig) -> dict[str, Any]:
    """The unresolved sections that cannot differ between the jobs of a sweep."""
    return {
        f"hydra.{name}": OmegaConf.to_container(config.hydra[name]) for name in ("launcher", "sweeper", "callbacks")
    }


def literal(text: str) -> str:
    """The text as a config value in which `${` starts no interpolation."""
    return text.replace("${", r"\${")


def check_environment(config: DictConfig) -> None:
    """Refuse to copy an environment variable that is not set."""
    for name in config.hydra.job.env_copy:
        if name not in os.environ:
            raise InputError(f"hydra.job.env_copy names {name}, which is not set in the environment. Set or remove it.")


def is_multirun(config: DictConfig) -> bool:
    """Whether `hydra.mode` asks for a sweep."""
    return str(config.hydra.mode) == "RunMode.MULTIRUN"


def is_packed(config: DictConfig) -> bool:
    """Whether the launcher is this program's own, which runs jobs side by side."""
    return str(config.hydra.launcher._target_).startswith("fl_experiments.")


def is_slurm(config: DictConfig) -> bool:
    """Whether the jobs are submitted to Slurm, so that this machine may lack their devices, memory and data."""
    return str(config.hydra.launcher._target_).endswith("submitit_launcher.SlurmLauncher")


def submitit_notice() -> int | None:
    """The seconds between the running job's warning and its time limit, or None if submitit did not launch it."""
    launcher = HydraConfig.get().launcher if HydraConfig.initialized() else {}
    if "submitit_launcher" not in launcher.get("_target_", ""):
        return None
    return launcher.get("signal_delay_s", 30)  # submitit's local launcher always gives 30


def is_search(config: DictConfig) -> bool:
    """Whether a sweeper such as Optuna's proposes the jobs, in place of a grid."""
    return not config.hydra.sweeper._target_.endswith(".BasicSweeper")


def run_by_hydra(config: DictConfig, set_keys: Collection[str]) -> list[str]:
    """The settings that take effect only if Hydra's own code runs the job. `set_keys` are those that the user set."""
    hydra = config.hydra
    if not isinstance(hydra.verbose, bool | str | ListConfig):
        raise InputError(f"hydra.verbose takes true, a logger's name or a list of names, not {hydra.verbose}.")

    def is_set(name: str) -> bool:
        return any(is_within(key, f"hydra.{name}") for key in set_keys)

    for name in ("job_logging", "hydra_logging"):
        if is_set(name) and hydra[name].root is None and hydra.runtime.choices.get(f"hydra/{name}") == "none":
            raise InputError(f"hydra.{name} has no effect, because its root is null. Add hydra/{name}=default.")
    has_usual_logging = hydra.runtime.choices.get("hydra/hydra_logging") in ("default", "none", "disabled")
    asked = {
        "hydra.callbacks": hydra.callbacks,
        "hydra.job.chdir": hydra.job.chdir,
        "hydra.job.env_set": hydra.job.env_set,
        "hydra.verbose": hydra.verbose,
        "hydra.job_logging": hydra.job_logging.root is not None,
        "hydra.hydra_logging": is_set("hydra_logging") or not has_usual_logging,
    }
    return [key for key, value in asked.items() if value]


def inner_folder(key: str, value: str, outer: str) -> str:
    """The value of `key` as a normalised relative path. It must not leave the `outer` folder, named in words."""
    path = PurePath(os.path.normpath(value))
    if path.anchor or path.parts[:1] == ("..",):
        raise InputError(f"{key} gives '{value}', which is outside {outer}. Use a relative path without '..'.")
    if "\0" in value or any(len(os.fsencode(part)) > _LONGEST_NAME for part in path.parts):
        raise InputError(
            f"{key} gives '{value[:60]}...', which is no possible folder name: the limit is {_LONGEST_NAME} bytes. "
            "Shorten it, for example with hydra.job.config.override_dirname.exclude_keys=[KEY]."
        )
    return path.as_posix()


def portable(root: DictConfig, folder: Path) -> DictConfig:
    """A sweep's config for another process. It has no schemas, which cannot be pickled, and names `folder`."""
    copy = OmegaConf.create(cast(dict[str, Any], OmegaConf.to_container(root)))
    copy.hydra.sweep.dir = literal(str(folder))
    return copy


@contextmanager
def current(config: DictConfig) -> Iterator[None]:
    """While this is open, `${hydra:...}` and `HydraConfig.get()` read this config."""
    shared = HydraConfig.instance()
    before = shared.cfg
    shared.cfg = cast(Any, config)
    try:
        yield
    finally:
        shared.cfg = before
