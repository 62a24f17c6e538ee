"""Hydra's config loader, made several times as fast by reading and merging the built-in files once in a process.

It gives what Hydra's own gives, and a test compares the two. It relies on the pins of Hydra and OmegaConf.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, Node, OmegaConf, flag_override

from fl_experiments.app.config import schemas

SomeNode = TypeVar("SomeNode", bound=Node)

_OUR_SCHEMAS = {"config_schema", *(f"{group}/{name}_schema" for group, name in schemas.OPTIONS)}
_read: dict[tuple[str, str], ConfigResult] = {}
"""The built-in files, by their source and their path in it."""
_merged: dict[tuple[tuple[str | None, ...], ...], DictConfig] = {}
"""The merged content of the files up to and including the root config. The groups' options are merged onto it."""


def clone(node: SomeNode, parent: Node | None = None) -> SomeNode:
    """A deep copy of a config, in a tenth of the time that `copy.deepcopy` takes."""
    made = object.__new__(type(node))
    metadata = object.__new__(type(node._metadata))
    own = vars(node._metadata)
    cache = own["resolver_cache"]
    vars(metadata).update(own, flags=dict(own["flags"]), resolver_cache=copy.deepcopy(cache) if cache else cache.copy())
    vars(made).update(vars(node), _metadata=metadata, _parent=parent, _flags_cache=None)
    match vars(node).get("_content"):
        case dict(items):
            vars(made)["_content"] = {key: clone(item, made) for key, item in items.items()}
        case list(items):
            vars(made)["_content"] = [clone(item, made) for item in items]
        case Node() as item:  # the value of a union
            vars(made)["_content"] = clone(item, made)
    return made


def _is_built_in(path: str | None, file: ConfigResult) -> bool:
    return file.provider in ("hydra", "main") or (file.is_schema_source and path in _OUR_SCHEMAS)


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: dict[int, Any]) -> "_Repository":
        """Hydra copies its repository for each composition, but changes only the list of sources, not the schemas."""
        copied = copy.copy(self)
        copied.sources = list(self.sources)
        return copied

    def load_config(self, config_path: str) -> ConfigResult | None:
        if (source := self._find_object_source(config_path, ObjectType.CONFIG)) is None:
            return None
        if (file := _read.get(key := (repr(source), config_path))) is None:
            file = super().load_config(config_path)
            if file is None or not _is_built_in(config_path, file):
                return file
            if "defaults" not in file.config:  # Hydra marks every dataclass for the removal of that key
                file.config._set_flag("HYDRA_REMOVE_TOP_LEVEL_DEFAULTS", None)
            _read[key] = file
        return replace(file, config=clone(file.config), header=dict(file.header))


class QuickLoader(ConfigLoaderImpl):
    """Composes as Hydra's loader does."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)

    def _load_configuration_impl(self, *arguments: Any, **named: Any) -> DictConfig:
        with _only_needed_interpolation_maps():
            return super()._load_configuration_impl(*arguments, **named)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        files = [file for entry in defaults if (file := repo.load_config(str(entry.config_path)))]
        count = next((number + 1 for number, entry in enumerate(defaults) if entry.config_path == "config"), 0)
        is_shared = count and all(map(_is_built_in, (entry.config_path for entry in defaults[:count]), files))
        # A dataclass with a list of defaults needs the cleaning with which Hydra's own merging ends.
        if not is_shared or any("defaults" in file.config for file in files[count:]):
            return super()._compose_config_from_defaults_list(defaults, repo)
        key = tuple(
            (entry.config_path, entry.package, file.path) for entry, file in zip(defaults[:count], files, strict=False)
        )
        if key not in _merged:
            _merged[key] = super()._compose_config_from_defaults_list(defaults[:count], repo)
        config = clone(_merged[key])
        try:
            with flag_override(config, "no_deepcopy_set_nodes", True):
                for entry in defaults[count:]:  # `merge_with` would walk through the whole config after each file
                    DictConfig._map_merge(config, cast(DictConfig, self._load_single_config(entry, repo).config))
        except Exception:  # Hydra's own merging says what is wrong, and where
            return super()._compose_config_from_defaults_list(defaults, repo)
        config._re_parent()
        return config

    @staticmethod
    def _embed_result_config(ret: ConfigResult, package_override: str | None) -> ConfigResult:
        """A copy of the file, with its content at the key that it fills."""
        content = clone(ret.config)
        key = ret.header["package"] if package_override is None else package_override
        if not key:
            return replace(ret, config=content)
        with flag_override(outer := OmegaConf.create(), "no_deepcopy_set_nodes", True):
            OmegaConf.update(outer, key, content, merge=False)
        return replace(ret, config=outer)


@contextmanager
def _only_needed_interpolation_maps() -> Iterator[None]:
    """Skip the config of all choices that Hydra builds for each file, unless the file's defaults list has `${...}`."""
    usual = defaults_list._create_interpolation_map

    def if_needed(overrides: Any, entries: Any, self_added: bool) -> Any:
        return usual(overrides, entries, self_added) if any(each.is_interpolation() for each in entries) else None

    vars(defaults_list)["_create_interpolation_map"] = if_needed
    try:
        yield
    finally:
        vars(defaults_list)["_create_interpolation_map"] = usual
