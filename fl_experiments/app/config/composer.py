"""From overrides to a config, and from a config to a job.

Composing is slow. So it is done once for each choice of options, and the overrides of values
are applied to a copy, in their order and by Hydra's own rules.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_repository import IConfigRepository
from hydra.core.override_parser.types import Override, OverrideType
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from fl_experiments.app.config import checks, hydra_keys, schemas
from fl_experiments.app.config.explanations import explain_errors
from fl_experiments.app.config.files import BUILT_IN, file_values, searched_folders
from fl_experiments.app.config.job import Destination, Job, lookup
from fl_experiments.app.config.loader import Findings, Loader
from fl_experiments.app.config.names import declared_names
from fl_experiments.app.config.nodes import as_plain, has_key, typed_value
from fl_experiments.app.config.overrides import as_line, keys_set, parse, quoted, target_key, without_swept
from fl_experiments.app.config.quick_loader import clone
from fl_experiments.app.config.targets import own_folders
from fl_experiments.app.config.unused import NO_SERVER, reason_unused, unused_keys
from fl_experiments.app.config.upgrade import with_defaults
from fl_experiments.core.nested import is_within, leaves
from fl_experiments.errors import InputError, suggest

__all__ = ["Composer", "DictConfig", "Override", "as_line", "parse", "quoted", "target_key"]


class _Composed(NamedTuple):
    """The merged files of one choice of options."""

    config: DictConfig
    findings: Findings
    picked: set[str]
    """The groups whose option a file or the command line names. Known only if a setting was left out."""


_BUILT_IN_COMPOSED: dict[tuple[str, ...], _Composed] = {}
"""The built-in files are composed once in a process. A user's are not cached, since they may change between runs."""


class Composer:
    """Composes the root config `config_name` from the built-in files and those in the user's `config_dir`."""

    def __init__(self, config_dir: str | Path | None = None, config_name: str | None = None) -> None:
        self.name = (config_name or "config").removesuffix(".yaml")
        self.user_dir = None if config_dir is None else Path(config_dir).resolve()
        if self.user_dir is None or self.user_dir == BUILT_IN.resolve():
            self.own_folders = own_folders(None)
            self.user_folders = []
        else:
            self.own_folders = own_folders(self.user_dir)
            self.user_folders = searched_folders(self.user_dir)
        self.folders = [*self.user_folders, BUILT_IN]
        self._composed = _BUILT_IN_COMPOSED if self.user_dir is None and config_name is None else {}
        self._file_defaults: dict[tuple[str, str], dict[str, Any]] = {}
        self._repositories: dict[tuple[str, ...], IConfigRepository] = {}
        self._is_group: dict[tuple[str, ...], bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A launcher's process reads the user's folder itself, which also makes the code in it importable there."""
        return Composer, (self.user_dir, self.name)

    @cached_property
    def loader(self) -> Loader:
        """Hydra's loader for these folders."""
        return Loader(self.user_folders)

    def groups(self) -> list[str]:
        """The top-level groups that have options."""
        return sorted({path.name for folder in self.folders for path in folder.iterdir() if self.options(path.name)})

    def options(self, group: str, overrides: Sequence[Override] | None = None) -> list[str]:
        """A group's options. Given the overrides, those of Hydra's own groups and of `hydra.searchpath` too."""
        if overrides is None:
            names = {file.stem for folder in self.folders for file in (folder / group).glob("*.yaml")}
        else:
            names = set(self._repository(overrides).get_group_options(group))
        return sorted(name for name in names if not name.startswith("_") and not name.endswith("_schema"))

    def base(self, overrides: Sequence[Override]) -> DictConfig:
        """The config with only the options and Hydra's own keys set, to be read only. Swept keys are ignored."""
        options, values = self._split(without_swept(overrides))
        hydra_values = [override for override in values if is_within(override.key_or_group, "hydra")]
        return self.compose([*options, *hydra_values]) if hydra_values else self._files(options).config

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """The unresolved config that Hydra gives for these overrides, with its `hydra` section."""
        config = clone(self._files(overrides).config)
        values = self._split(overrides)[1]
        for override in values:
            for key in keys_set(override):
                hydra_keys.require_settable(key)
            try:
                with explain_errors(self.options, as_line(override)):
                    Loader._apply_overrides_to_config([override], config)
            except InputError as error:
                key = override.key_or_group
                if override.type == OverrideType.CHANGE and not override.package and not has_key(config, key):
                    raise self.no_such_key(overrides, key) from error
                raise
        with explain_errors(self.options):
            if any(is_within(override.key_or_group, "hydra") for override in values):
                hydra_keys.check_sections(config)
            hydra_keys.describe_job(config, overrides)
        return config

    def lacking(self, overrides: Sequence[Override]) -> list[Override]:
        """The overrides that change a key which the chosen options do not have, and which no other override adds."""
        config = self._files(overrides).config
        values = self._split(overrides)[1]
        added = [override.key_or_group for override in values if override.is_add() or override.is_force_add()]
        return [
            override
            for override in values
            if override.type == OverrideType.CHANGE
            and not (override.package or is_within(override.key_or_group, "hydra", *added))
            and not has_key(config, override.key_or_group)
        ]

    def no_such_key(self, overrides: Sequence[Override], key: str) -> InputError:
        """The error for an override of a key that the chosen options do not have."""
        base = self._files(overrides).config
        group = key.partition(".")[0]
        chosen = base.hydra.runtime.choices.get(group)
        if owners := [option for option in schemas.options_with(key) if option != chosen]:
            return InputError(f"{group}={chosen} has no key '{key}'. It belongs to {group}={' or '.join(owners)}.")
        config = as_plain(base, resolve=False)
        if group != "hydra":
            del config["hydra"]
        known = [*config, "experiment", *(name for name, _ in leaves(config) if "_target_" not in name)]
        near = [name for name in known if name.startswith(f"{group}.") or name.endswith(f".{key}")]
        hint = f" To add a key, write +{key}=VALUE." if group == "hydra" else ""
        return InputError(f"There is no key '{key}'. {suggest(key, near or known)}{hint}")

    def job(self, config: DictConfig, overrides: Sequence[Override] | None = None) -> Job:
        """Resolve and check a composed config. Given the overrides that composed it, the job has its notes."""
        notes = [] if overrides is None else list(self.notes(overrides))
        with explain_errors(self.options), hydra_keys.current(config):
            plain = {str(name): typed_value(config, str(name)) for name in config if name != "hydra"}
            hydra = as_plain(config.hydra, resolve=False)
            if (subfolder := config.hydra.output_subdir) is not None:
                hydra["output_subdir"] = hydra_keys.inner_folder("hydra.output_subdir", subfolder, "the run's folder")
        checks.refuse_passwords({**plain, "hydra": hydra})
        checks.check(plain)
        job = Job.described_by(plain, hydra)
        if overrides is not None:
            for key, reason in self._changed_without_effect(job, overrides).items():
                if _meant_for_other_algorithms(key, reason, overrides):
                    notes.append(f"Left out {key}: {reason}")
        return replace(job, notes=tuple(notes), names=declared_names(self.user_folders, job.choices))

    def notes(self, overrides: Sequence[Override]) -> tuple[str, ...]:
        """What the log must say about the settings of the files that are left out."""
        config, findings, picked = self._files(overrides)
        choices = {key.rpartition("@")[2]: option for key, option in config.hydra.runtime.choices.items()}
        notes = []
        for key, file, owners in findings.left_out:
            slot = key.rpartition(".")[0]
            # An option that nobody picked hints at a forgotten line, as with privacy.epsilon under privacy=none.
            if slot != "algo" and slot not in picked:
                raise InputError(
                    f"'{key}' in {file} belongs to {slot}={' or '.join(owners)}, but no {slot} is chosen. Choose one "
                    f"on the command line or, under defaults in that file: - override /{slot}: {owners[0]}"
                )
            notes.append(f"Left out {key} of {file}: {slot}={choices.get(slot)} has no such key")
        return tuple(notes)

    def hydra_keys_set(self, overrides: Sequence[Override]) -> set[str]:
        """The keys under `hydra` that the overrides or the user's files set."""
        given = {key for override in overrides for key in keys_set(override) if key.startswith("hydra.")}
        return given | self._files(overrides).findings.hydra_keys

    def resolved(self, config: DictConfig, key: str) -> Any:
        """The value at a dotted key, with its interpolations resolved."""
        with explain_errors(self.options), hydra_keys.current(config):
            return OmegaConf.select(config, key, throw_on_missing=True)

    def destination(self, config: DictConfig, kind: str) -> Destination:
        """The folder in `hydra.run.dir` or `hydra.sweep.dir`, for the `kind` "run" or "sweep"."""
        is_default = str(as_plain(config.hydra[kind], resolve=False)["dir"]).startswith("outputs/${now:")
        path = Path(self.resolved(config, f"hydra.{kind}.dir")).expanduser()
        return Destination(path, chosen=not is_default)

    def idle_settings(self, job: Job, overrides: Sequence[Override]) -> dict[str, str]:
        """The settings that someone changed although they have no effect, with the reasons."""
        idle = self._changed_without_effect(job, overrides).items()
        return {key: reason for key, reason in idle if not _meant_for_other_algorithms(key, reason, overrides)}

    def _changed_without_effect(self, job: Job, overrides: Sequence[Override]) -> dict[str, str]:
        """The settings that differ from their defaults but have no effect in this job, with the reasons."""
        unused = unused_keys(job.config)
        given = {target_key(override) for override in overrides}
        idle = {}
        for key, setting in job.settings.items():
            if setting is not None and (reason := reason_unused(key, unused)):
                # Another part decides these, so even their default misleads whoever typed it.
                is_overruled = key in unused and key.endswith((".lr", ".keep_optimizer")) and key in given
                if is_overruled or setting != self._default(key, job):
                    idle[key] = reason
        return idle

    def _default(self, key: str, job: Job) -> Any:
        """What the config's files say, without experiment or overrides."""
        slot = max((slot for slot in job.choices if key.startswith(f"{slot}.")), key=len, default="")
        file = (slot.removeprefix("replay."), job.choices[slot]) if slot else ("", "config")
        if file not in self._file_defaults:
            self._file_defaults[file] = file_values(self.folders, *file)
        # A user's file that names a built-in `_target_` has that option's defaults for the keys that it leaves out.
        target = lookup(job.config, slot).get("_target_") if slot else None
        defaults = dict(leaves(with_defaults({"_target_": target}))) | self._file_defaults[file]
        return defaults.get(key.removeprefix(f"{slot}."))

    def _repository(self, overrides: Sequence[Override]) -> IConfigRepository:
        """All the places that Hydra searches, `hydra.searchpath` among them."""
        lines = _search_lines(overrides)
        if not lines and self.name == "config":  # among the files, only a user's root config can set a search path
            return self.loader.repository
        if lines not in self._repositories:
            with explain_errors(self.options):
                self._repositories[lines] = self.loader._parse_overrides_and_create_caching_repo(self.name, [*lines])[1]
        return self._repositories[lines]

    def _split(self, overrides: Sequence[Override]) -> tuple[list[Override], list[Override]]:
        """The overrides that decide which files are read, and those that set values."""
        options: list[Override] = []
        values: list[Override] = []
        search = _search_lines(overrides)
        for override in overrides:
            key = override.key_or_group
            cache_key = (key, *search)
            if cache_key not in self._is_group:
                self._is_group[cache_key] = self._repository(overrides).group_exists(key)
            picks_option = self._is_group[cache_key] and not isinstance(override.value(), dict)
            if picks_option or key == "hydra.searchpath":
                options.append(override)
            else:
                values.append(override)
        return options, values

    def _files(self, overrides: Sequence[Override]) -> _Composed:
        """Hydra's composition for the overrides' choice of options. It is shared, so it must not be changed."""
        lines = [as_line(override) for override in self._split(overrides)[0]]
        if self._composed is _BUILT_IN_COMPOSED and _search_lines(overrides):
            self._composed = {}  # hydra.searchpath adds a user's files, which must not enter the shared cache
        if (cached := self._composed.get(tuple(lines))) is not None:
            return cached
        with explain_errors(self.options):
            config = self.loader.load_configuration(self.name, lines, RunMode.RUN)
            picked = set()
            if self.loader.findings.left_out:
                named = self.loader.compute_defaults_list(self.name, lines, RunMode.RUN).overrides.override_choices
                picked = {key.rpartition("@")[2] for key in named}
        if "trainer" not in config:
            raise InputError(
                f"{self.name}.yaml must extend the built-in config. Begin it with: defaults: [config, _self_]"
            )
        return self._composed.setdefault(tuple(lines), _Composed(config, self.loader.findings, picked))


def _meant_for_other_algorithms(key: str, reason: str, overrides: Sequence[Override]) -> bool:
    """Whether a file set up the server, and the command line then chose an algorithm that has none."""
    given = [target_key(override) for override in overrides]
    return reason == NO_SERVER and "algo" in given and not is_within(key, *given)


def _search_lines(overrides: Sequence[Override]) -> tuple[str, ...]:
    return tuple(as_line(override) for override in overrides if override.key_or_group == "hydra.searchpath")
