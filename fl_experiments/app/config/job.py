"""One run's config as plain values, once Hydra has composed it."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from fl_experiments.app.config.hydra_keys import literal
from fl_experiments.core.nested import leaves
from fl_experiments.records import claims
from fl_experiments.records.storage import write_atomically

log = logging.getLogger(__name__)

Config = dict[str, Any]
_NOT_SETTINGS = ("resume", "trust", "allow_changed", "report", "tuning", "client_state", "tracker")


def is_setting(key: str) -> bool:
    """Whether a key is part of the experiment. The others say how it is started, stored or reported."""
    return key.partition(".")[0] not in _NOT_SETTINGS


def lookup(config: Config, key: str) -> Any:
    """The value at a dotted key."""
    for name in key.split("."):
        config = config[name]
    return config


@dataclass(frozen=True, eq=False)
class Job:
    """A run's resolved config, and how it came about."""

    config: Config
    choices: Mapping[str, str]
    """The option of each group, by the key that the group fills."""
    overrides: list[str] = field(default_factory=list)
    """The command line's overrides, without those of Hydra's own keys."""
    hydra: Config = field(default_factory=dict)
    """The config's `hydra` section."""
    sweep: Config | None = None
    """For a job of a sweep: its `index` among the jobs, the `keys` that are swept, and a hash of what is `fixed`."""
    notes: tuple[str, ...] = ()
    """What the run's log must say about the config, such as the settings of a file that were left out."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The names for a table that the files of the user's own options declare."""
    until: int | None = None
    """The round after which `tuning=halving` pauses it."""

    @classmethod
    def described_by(cls, config: Config, hydra: Config) -> "Job":
        """The job with this config, whose choices and overrides are read from its `hydra` section."""
        choices = {}
        for key, option in hydra["runtime"]["choices"].items():
            if option and "/" not in key:  # Hydra's own groups have a slash
                slot = key.rpartition("@")[2].removeprefix("_global_.")
                choices[slot] = option
        return cls(config, choices, hydra["overrides"]["task"], hydra)

    @cached_property
    def settings(self) -> Config:
        """The flat config, with each group's option in place of its `_target_`."""
        flat = {}
        for key, setting in leaves(self.config):
            if not is_setting(key):
                continue
            if key.endswith("._target_"):
                slot = key.removesuffix("._target_")
                flat[slot] = self.choices.get(slot, setting)
            else:
                flat[key] = setting
        return flat

    def with_values(self, values: Mapping[str, float]) -> "Job":
        """The job as if its command had also set these keys, each of the form `section.name`."""
        config = dict(self.config)
        for key, value in values.items():
            section, name = key.split(".")
            config[section] = config[section] | {name: value}
        overrides = [*self.overrides, *(f"{key}={json.dumps(value)}" for key, value in values.items())]
        hydra = self.hydra | {"overrides": self.hydra["overrides"] | {"task": overrides}}
        return replace(self, config=config, overrides=overrides, hydra=hydra)

    def in_folder(self, sweep: Path, name: str) -> "Job":
        """The job of a sweep in another subfolder than was planned for it."""
        moved = {
            "sweep": self.hydra["sweep"] | {"subdir": literal(name)},
            "runtime": self.hydra["runtime"] | {"output_dir": literal(str((sweep / name).absolute()))},
        }
        return replace(self, hydra=self.hydra | moved)

    def write_hydra_files(self, folder: Path) -> None:
        """Record a new run's config: the notes in its log, and Hydra's three files in `hydra.output_subdir`."""
        for note in self.notes:
            log.info("%s", note)
        if (subfolder := self.hydra.get("output_subdir", ".hydra")) is None:
            return
        runtime = self.hydra.get("runtime", {}) | {"output_dir": str(folder.absolute())}
        hydra = {"hydra": self.hydra | {"runtime": runtime}}
        for name, content in {"config": self.config, "hydra": hydra, "overrides": self.overrides}.items():
            write_atomically(folder / subfolder / f"{name}.yaml", to_yaml(content).encode())


def to_yaml(content: Any) -> str:
    """Plain values as YAML text, with the keys in their order."""
    return yaml.dump(content, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Destination:
    """The folder that a run or a sweep is to write to."""

    path: Path
    chosen: bool
    """Whether the user named it. A default folder that exists already gets a number instead."""

    def folder(self) -> Path:
        """The folder to use. A default one is created here, so call this once."""
        return self.path if self.chosen else claims.new_folder(self.path)
