"""Composes configs with Hydra.

Hydra takes a tenth of a second to compose. So it does that once for each choice of options, and plain values are set
on a copy.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from fl_experiments.app.config import checks, schemas
from fl_experiments.app.config.explanations import explained
from fl_experiments.app.config.files import BUILT_IN, file_values, readable
from fl_experiments.app.config.job import Destination, Job, leaves
from fl_experiments.app.config.targets import own_folders
from fl_experiments.app.config.upgrade import with_current_targets
from fl_experiments.errors import InputError, suggest

_BUILT_IN_COMPOSED: dict[tuple[str, ...], DictConfig] = {}
"""Kept for the whole process. A user's files are read anew, since a notebook's may change."""
_PATH_KEYS = re.compile(r"(resume|init_from|data\.(test_)?path|model\.name|hydra\.(run|sweep)\.dir)=(?!['\"])(.+)")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse(lines: Sequence[str], sweeping: bool = False) -> list[Override]:
    """A path needs no quotes, except that in a sweep its commas still separate values."""
    parser, overrides = OverridesParser.create(), []
    for line in lines:
        line = line.removeprefix("+") if line.startswith("+experiment=") else line
        if (path := _PATH_KEYS.fullmatch(line)) and path[4] != "null" and "${" not in line:
            several = sweeping and not line.startswith("hydra.")
            line = f"{path[1]}={','.join(map(quoted, path[4].split(',') if several else [path[4]]))}"
        try:
            overrides += parser.parse_overrides([line])
        except (OverrideParseException, HydraException) as error:
            raise InputError(
                f"Cannot read '{line}' ({str(error).splitlines()[0]}). Write KEY=VALUE, and put a value with special "
                "characters in quotes within quotes, as in \"data.label='price (€)'\"."
            ) from error
    return overrides


def as_line(override: Override) -> str:
    return str(override.input_line)


class Composer:
    def __init__(self, config_dir: str | Path | None = None, config_name: str | None = None) -> None:
        schemas.register()
        self.name, self.folders = (config_name or "config").removesuffix(".yaml"), [BUILT_IN]
        self.user_dir = None if config_dir is None else Path(config_dir).resolve()
        self.own_folders = own_folders(None)
        if self.user_dir is not None and self.user_dir != BUILT_IN.resolve():
            self.own_folders = own_folders(self.user_dir)
            self.folders.insert(0 if (self.user_dir / f"{self.name}.yaml").exists() else 1, readable(self.user_dir))
        self.composed = _BUILT_IN_COMPOSED if self.user_dir is None and config_name is None else {}
        self.values: dict[tuple[str, str], dict[str, Any]] = {}

    def options(self, group: str) -> list[str]:
        files = (file for folder in self.folders for file in (folder / group).glob("*.yaml"))
        return sorted(file.stem for file in files if not file.name.startswith("_"))

    def shapes(self, override: Override) -> bool:
        """Whether it needs Hydra to compose anew: it picks an option, adds or removes a key, or sets Hydra itself."""
        sets_hydra = override.is_hydra_override() and override.key_or_group not in ("hydra.run.dir", "hydra.sweep.dir")
        return override.type != OverrideType.CHANGE or sets_hydra or self.is_group(override)

    def is_group(self, override: Override) -> bool:
        key = override.key_or_group
        return any((folder / key).is_dir() for folder in self.folders) and not isinstance(override.value(), dict)

    def base(self, overrides: Sequence[Override]) -> DictConfig:
        """The config before plain values are set, with Hydra's own node."""
        lines = tuple(as_line(override) for override in overrides if self.shapes(override))
        if lines not in self.composed:
            search = [f"hydra.searchpath=[{quoted(f'file://{folder}')}]" for folder in self.folders[1:]]
            if any(line.startswith("hydra.searchpath") for line in lines):
                self.composed = {}  # those are a user's files too
            with explained(self.options), _own_hydra(self.folders[0]):
                self.composed[lines] = hydra.compose(self.name, [*search, *lines], return_hydra_config=True)
        if "trainer" not in self.composed[lines]:
            raise InputError(
                f"{self.name}.yaml must extend the built-in config. Begin it with: defaults: [config, _self_]"
            )
        return self.composed[lines]

    def has_key(self, overrides: Sequence[Override], key: str) -> bool:
        node: Any = self.base(overrides)
        for name in key.split("."):
            if not isinstance(node, DictConfig):
                return OmegaConf.is_list(node) and name.isdigit()
            if name not in node.keys():  # noqa: SIM118  (`in` alone denies a key whose value is missing)
                return False
            node = OmegaConf.select(node, name, throw_on_resolution_failure=False)
        return True

    def no_such_key(self, overrides: Sequence[Override], key: str) -> InputError:
        base, group = self.base(overrides), key.partition(".")[0]
        if owners := schemas.options_with(key):
            chosen = base.hydra.runtime.choices.get(group)
            return InputError(f"{group}={chosen} has no key '{key}'. It belongs to {owners}.")
        config = {name: node for name, node in _plain(base, resolve=False).items() if name != "hydra"}
        known = [*config, "experiment", *(each for each, _ in leaves(config) if "_target_" not in each)]
        near = [each for each in known if each.startswith(f"{group}.") or each.endswith(f".{key}")]
        return InputError(f"There is no key '{key}'. {suggest(key, near or known)}")

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        config = copy.deepcopy(self.base(overrides))
        for override in overrides:
            if not self.shapes(override):
                if not self.has_key(overrides, override.key_or_group):
                    raise self.no_such_key(overrides, override.key_or_group)
                with explained(self.options, as_line(override)):
                    OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
        config.hydra.overrides.hydra = [as_line(each) for each in overrides if each.is_hydra_override()]
        config.hydra.overrides.task = [as_line(each) for each in overrides if not each.is_hydra_override()]
        return config

    def job(self, config: DictConfig) -> Job:
        """Resolve and check a composed config."""
        HydraConfig.instance().cfg = cast(Any, config)  # for interpolations such as ${hydra:runtime.choices.algo}
        with explained(self.options):
            plain = {str(name): _typed(config, str(name)) for name in config if name != "hydra"}
        checks.check(plain)
        return Job.described_by(plain, _plain(config.hydra, resolve=False))

    def destination(self, config: DictConfig, kind: str) -> Destination:
        """Where Hydra's `run` or `sweep` goes."""
        default = str(_plain(config.hydra[kind], resolve=False)["dir"]).startswith("outputs/${now:")
        with explained(self.options):
            return Destination(Path(config.hydra[kind].dir).expanduser(), chosen=not default)

    def idle_settings(self, job: Job, overrides: Sequence[Override]) -> dict[str, str]:
        """The settings that someone changed although they have no effect, with the reasons."""
        unused, given = checks.unused_keys(job.config), {target_key(each) for each in overrides}
        idle = {}
        for key, setting in job.settings.items():
            if setting is not None and (reason := checks.reason_unused(key, unused)):
                rate_given = key in unused and key.endswith(".lr") and key in given
                if rate_given or setting != self._default(key, job.choices):
                    idle[key] = reason
        return idle

    def _default(self, key: str, choices: Mapping[str, str]) -> Any:
        """What the config's files say, without experiment or overrides."""
        filled = max((each for each in choices if key.startswith(f"{each}.")), key=len, default="")
        file = (filled.removeprefix("replay."), choices[filled]) if filled else ("", "config")
        if file not in self.values:
            self.values[file] = file_values(self.folders, *file)
        return self.values[file].get(key.removeprefix(f"{filled}."))


def target_key(override: Override) -> str:
    """The key that an override fills: for `optimizer@replay.optimizer=adam`, the part after the @."""
    return override.package or override.key_or_group


def _plain(node: Any, resolve: bool = True) -> Any:
    return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)


def _typed(config: DictConfig, name: str) -> Any:
    """A user's file that names a built-in `_target_` is held to its schema, whether or not it extends it."""
    node = config[name]
    if not OmegaConf.is_config(node):
        return node
    plain = with_current_targets(_plain(node))
    schema = schemas.BY_TARGET.get(plain.get("_target_", "")) if isinstance(plain, dict) else None
    if schema is not None and OmegaConf.get_type(node) is dict:
        typed = OmegaConf.merge(OmegaConf.structured(schema), plain)
        return {key: each for key, each in _plain(typed, resolve=False).items() if each != "???"}
    return plain


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """A notebook may have initialised Hydra for itself."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.clear()
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs
