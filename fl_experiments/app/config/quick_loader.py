"""Hydra's config loader, made several times as fast by reading and merging the built-in files once in a process.

It gives what Hydra's own gives, and a test compares the two. It relies on the pins of Hydra and OmegaConf.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar, cast

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, Node, OmegaConf, flag_override

from fl_experiments.app.config import schemas

SomeNode = TypeVar("SomeNode", bound=Node)

File = tuple[ResultDefault, ConfigResult]
"""An entry of the defaults list, and its content."""

BUILT_IN_PROVIDERS = ("hydra", "main")
"""The names of the sources that hold Hydra's files and ours."""
_OUR_SCHEMAS = {"config_schema", *(f"{group}/{name}_schema" for group, name in schemas.OPTIONS)}

_exists_cache: dict[tuple[str, str, bool], bool] = {}
"""Whether a built-in source has a path, by the source, the path and whether a group is meant."""
_file_cache: dict[tuple[str, str], ConfigResult] = {}
"""The built-in files, by their source and their path in it."""
_merge_cache: dict[tuple[object, ...], Node] = {}
"""Merged built-in files: those up to the root config, and those that fill one top-level key of that."""


def clone(node: SomeNode, parent: Node | None = None) -> SomeNode:
    """A deep copy of a config, in a tenth of the time that `copy.deepcopy` takes."""
    fields = vars(node._metadata).copy()
    fields["flags"] = fields["flags"].copy()
    copied = object.__new__(type(node))
    state = vars(copied)
    state.update(vars(node))
    state["_parent"] = parent
    state["_flags_cache"] = None
    state["_metadata"] = object.__new__(type(node._metadata))
    state["_metadata"].__dict__ = fields
    if "_content" not in state:  # a single value, which is never the root in which resolvers cache their results
        return copied

    cache = fields["resolver_cache"]
    fields["resolver_cache"] = copy.deepcopy(cache) if cache else cache.copy()
    match state["_content"]:
        case dict(items):
            state["_content"] = {key: clone(item, copied) for key, item in items.items()}
        case list(items):
            state["_content"] = [clone(item, copied) for item in items]
        case Node() as item:  # the value of a union
            state["_content"] = clone(item, copied)
    return copied


def _is_built_in(path: str | None, file: ConfigResult) -> bool:
    return file.provider in BUILT_IN_PROVIDERS or (file.is_schema_source and path in _OUR_SCHEMAS)


def _cache_key(files: Sequence[File]) -> tuple[object, ...] | None:
    """What identifies the merge of these files. None if one is the user's, since those may change."""
    if not all(_is_built_in(entry.config_path, file) for entry, file in files):
        return None
    return tuple((entry.config_path, entry.package, file.path) for entry, file in files)


def _top_level_key(file: File) -> str:
    """The top-level key that a file fills. It is empty for a file that may set any key, as an experiment does."""
    return (file[0].package or "").partition(".")[0]


def _has_path(source: ConfigSource, path: str, is_group: bool) -> bool:
    exists = source.is_group if is_group else source.is_config
    if source.provider not in BUILT_IN_PROVIDERS:
        return exists(path)
    key = (source.path, path, is_group)
    if key not in _exists_cache:
        _exists_cache[key] = exists(path)
    return _exists_cache[key]


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Repository":
        """Hydra copies its repository for each composition, but changes only the list of sources, not the schemas."""
        copied = copy.copy(self)
        copied.sources = list(self.sources)
        return copied

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        is_group = object_type == ObjectType.GROUP
        return next((source for source in self.sources if _has_path(source, config_path, is_group)), None)

    def load_config(self, config_path: str) -> ConfigResult | None:
        """A file. The `config` of a built-in one is shared, so whoever edits it must first replace it by a clone."""
        if (source := self._find_object_source(config_path, ObjectType.CONFIG)) is None:
            return None
        key = (repr(source), config_path)
        if (file := _file_cache.get(key)) is None:
            file = super().load_config(config_path)
            if file is None or not _is_built_in(config_path, file):
                return file
            if "defaults" not in file.config:  # Hydra marks every dataclass for the removal of that key
                file.config._set_flag("HYDRA_REMOVE_TOP_LEVEL_DEFAULTS", None)
            _file_cache[key] = file
        return replace(file, header=dict(file.header))


class QuickLoader(ConfigLoaderImpl):
    """Composes as Hydra's loader does."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)

    def _load_configuration_impl(self, *arguments: Any, **named: Any) -> DictConfig:
        with _only_needed_interpolation_maps():
            return super()._load_configuration_impl(*arguments, **named)

    def compute_defaults_list(self, *arguments: Any, **named: Any) -> defaults_list.DefaultsList:
        with _only_needed_interpolation_maps():
            return super().compute_defaults_list(*arguments, **named)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        files = [(entry, file) for entry in defaults if (file := repo.load_config(str(entry.config_path)))]
        root_end = next((number + 1 for number, entry in enumerate(defaults) if entry.config_path == "config"), 0)
        root_key = _cache_key(files[:root_end])
        option_files = files[root_end:]
        # A dataclass with a list of defaults needs the cleaning with which Hydra's own merging ends.
        # Iterating is quicker than asking, for which OmegaConf raises an error and catches it.
        if not root_key or any("defaults" in iter(file.config) for _, file in option_files):
            return super()._compose_config_from_defaults_list(defaults, repo)

        if root_key not in _merge_cache:
            _merge_cache[root_key] = super()._compose_config_from_defaults_list(defaults[:root_end], repo)
        config = cast(DictConfig, clone(_merge_cache[root_key]))
        try:
            with flag_override(config, "no_deepcopy_set_nodes", True):
                self._merge_options(config, root_key, option_files, repo)
        except Exception:  # Hydra's own merging says what is wrong, and where
            return super()._compose_config_from_defaults_list(defaults, repo)
        config._re_parent()
        return config

    def _merge_options(
        self, config: DictConfig, root_key: tuple[object, ...], files: Sequence[File], repo: IConfigRepository
    ) -> None:
        """Merge the options' files into the root config. A key that built-in files alone have filled is cached."""
        sections = vars(config)["_content"]
        touched: set[str] = set()
        for name, group in groupby(files, _top_level_key):
            section_files = list(group)
            section_key = _cache_key(section_files) if name and name not in touched else None
            touched.add(name)
            if (root_key, section_key) in _merge_cache:
                sections[name] = clone(_merge_cache[root_key, section_key], config)
                continue
            for entry, _ in section_files:
                content = cast(DictConfig, self._load_single_config(entry, repo).config)
                touched.update(map(str, content))
                DictConfig._map_merge(config, content)  # `merge_with` would walk the whole config after each file
            if section_key:
                _merge_cache[root_key, section_key] = clone(sections[name])

    @staticmethod
    def _embed_result_config(ret: ConfigResult, package_override: str | None) -> ConfigResult:
        """A copy of the file, with its content at the key that it fills."""
        content = clone(ret.config)
        key = ret.header["package"] if package_override is None else package_override
        if not key:
            return replace(ret, config=content)
        outer = OmegaConf.create()
        with flag_override(outer, "no_deepcopy_set_nodes", True):
            OmegaConf.update(outer, key, content, merge=False)
        return replace(ret, config=outer)


@contextmanager
def _only_needed_interpolation_maps() -> Iterator[None]:
    """Skip the config of all choices that Hydra builds for each file, unless the file's defaults list has `${...}`."""
    original = defaults_list._create_interpolation_map

    def if_needed(overrides: Any, entries: Any, self_added: bool) -> Any:
        is_needed = any(entry.is_interpolation() for entry in entries)
        return original(overrides, entries, self_added) if is_needed else None

    vars(defaults_list)["_create_interpolation_map"] = if_needed
    try:
        yield
    finally:
        vars(defaults_list)["_create_interpolation_map"] = original
