"""Hydra's config loader, with what this program does to the files before Hydra merges them.

It extends Hydra's own class, which has no public hook at that point. The pin to Hydra 1.3 covers this.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import MISSING, DictConfig, OmegaConf

from fl_experiments.app.config import checks, hydra_keys, schemas
from fl_experiments.app.config.files import BUILT_IN
from fl_experiments.app.config.quick_loader import BUILT_IN_PROVIDERS, File, QuickLoader, clone
from fl_experiments.app.config.targets import locate, takes_any_keyword
from fl_experiments.app.config.upgrade import with_current_targets
from fl_experiments.core.nested import leaves
from fl_experiments.errors import InputError

_USER_PROVIDERS = ("--config-dir", "hydra.searchpath")
"""How the names of the user's sources begin."""


class LeftOut(NamedTuple):
    """A setting in a file, such as an experiment's, that belongs to another option than the chosen one."""

    key: str
    file: str
    owners: list[str]
    """The options that have the key."""


@dataclass
class Findings:
    """What the loader noticed in the files of one config."""

    left_out: list[LeftOut] = field(default_factory=list)
    hydra_keys: set[str] = field(default_factory=set)
    """The keys under `hydra` that the user's files set."""


class Loader(QuickLoader):
    """Finds files in the user's `folders` first. `findings` describes the config that was loaded last."""

    def __init__(self, folders: Sequence[Path]) -> None:
        version.setbase("1.3")
        setup_globals()
        schemas.register()
        search_path = create_config_search_path(str(BUILT_IN))
        for folder in reversed(folders):
            search_path.prepend(_USER_PROVIDERS[0], f"file://{folder}")
        super().__init__(search_path)
        self.findings = Findings()

    def _process_config_searchpath(self, config_name: str | None, parsed_overrides: Any, repo: Any) -> None:
        super()._process_config_searchpath(config_name, parsed_overrides, repo)
        repo.get_sources().sort(key=lambda source: not source.provider.startswith(_USER_PROVIDERS))

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        # The repository keeps what it loaded for this one composition, so Hydra merges the files as edited here.
        files = [(entry, file) for entry in defaults if (file := repo.load_config(str(entry.config_path)))]
        self.findings = Findings()
        for entry, file in files:
            name = f"{str(entry.config_path).removesuffix('.yaml')}.yaml"
            if file.provider.startswith(_USER_PROVIDERS) and (BUILT_IN / name).exists():
                raise InputError(f"{name} in {file.path} has the name of a built-in config. Rename it.")
            if file.provider == "hydra" and name == "hydra/output/default.yaml":
                file.config = clone(file.config)
                file.config["sweep"]["subdir"] = MISSING  # unless the user sets it, a job is named after its values
            elif file.provider not in BUILT_IN_PROVIDERS and not file.is_schema_source:
                self.findings.hydra_keys |= _hydra_keys_in(file.config, entry.package or "", name)
        for slot in checks.GROUPS:
            self.findings.left_out += _leave_out_foreign_keys(files, slot, slot.removeprefix("replay."), repo)
        config = super()._compose_config_from_defaults_list(defaults, repo)
        hydra_keys.check_sections(config)
        hydra_keys.check_environment(config)
        return config


def _hydra_keys_in(content: Any, package: str, name: str) -> set[str]:
    """The keys under `hydra` that a file sets. An empty section sets nothing, and is removed."""
    if not package:
        for key in hydra_keys.SECTIONS:
            parent, _, last = key.rpartition(".")
            node = _section(content, parent)
            if node is not None and (last, None) in node.items_ex(resolve=False):
                del node[last]
    plain: Any = OmegaConf.to_container(content)
    if not isinstance(plain, dict):
        return set()
    prefix = f"{package}." if package else ""
    keys = {key for key, _ in leaves(plain, prefix) if key.startswith("hydra.")}
    for key in keys:
        hydra_keys.require_settable(key, f" in {name}")
    return keys


def _leave_out_foreign_keys(files: Sequence[File], slot: str, group: str, repo: IConfigRepository) -> list[LeftOut]:
    """Remove from top-level files the keys under `slot` that the chosen option lacks and another one has.

    A key that no option has stays, and is refused later as a typo.
    """
    option_files = [file for entry, file in files if entry.package == slot]
    left_out = []
    for entry, file in files:
        if entry.package or file.is_schema_source:
            continue
        section = _section(file.config, slot)
        if section is None or not option_files or "_target_" in section:
            continue
        for name in list(map(str, section)):
            if any(name in _names(option.config) for option in option_files):
                continue
            if (owners := _options_with(group, name, repo)) and not _may_take(option_files, group, name):
                file.config = clone(file.config)
                del OmegaConf.select(file.config, slot)[name]
                left_out.append(LeftOut(f"{slot}.{name}", f"{entry.config_path}.yaml", owners))
    return left_out


def _options_with(group: str, name: str, repo: IConfigRepository) -> list[str]:
    """The built-in options that have a key or, if there are none, the user's."""
    if built_in := schemas.options_with(f"{group}.{name}"):
        return built_in
    owners = []
    for option in repo.get_group_options(group):
        with suppress(yaml.YAMLError, ValueError, OSError):  # a broken file is reported when it is chosen
            if (file := repo.load_config(f"{group}/{option}")) and name in _names(file.config):
                owners.append(option)
    return [option for option in owners if not option.endswith("_schema")]


def _may_take(option_files: Sequence[ConfigResult], group: str, name: str) -> bool:
    """Whether an option takes a key that its files do not list, as one without a schema can."""
    named = [{"_target_": file.config["_target_"]} for file in option_files if "_target_" in _names(file.config)]
    targets = [node["_target_"] for node in with_current_targets(named)]
    if not targets:
        return True
    if any(file.is_schema_source for file in option_files):
        return False
    if option := schemas.BY_TARGET.get(targets[-1]):
        return name in option.keys
    if group not in ("algo", "partition"):  # the others have keys that the run reads itself, and no signature shows
        return True
    parameters = inspect.signature(locate({"_target_": targets[-1]}, group).func).parameters
    return name in parameters or takes_any_keyword(parameters)


def _names(content: Any) -> list[str]:
    """A file's top-level keys, also those without a value."""
    return list(map(str, content.keys())) if isinstance(content, DictConfig) else []


def _section(content: Any, key: str) -> DictConfig | None:
    """The section at a dotted key, if the file has one there. Interpolations are not followed."""
    for name in filter(None, key.split(".")):
        if not isinstance(content, DictConfig):
            return None
        content = dict(content.items_ex(resolve=False)).get(name)
    return content if isinstance(content, DictConfig) else None
