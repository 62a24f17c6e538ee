"""The one place that calls Hydra's `instantiate`, and that decides which stored targets may be called."""

import copy
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from fl_experiments.app.config import schemas
from fl_experiments.app.config.job import Config
from fl_experiments.core.nested import is_within
from fl_experiments.errors import InputError, describe, first_line, place_in_own_code, suggest, with_place


def locate(node: Config, key: str) -> partial[Any]:
    """Import the node's `_target_`, and bind the node's other keys as its arguments. `key` names the node in errors."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"{key} needs a _target_: the import path of a class or function.")
    try:
        target = _as_partial(node)
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        problem = f"{key}._target_={node['_target_']} cannot be loaded"
        if place_in_own_code(cause):
            raise InputError(f"{problem}: {describe(cause)}.") from error
        raise InputError(
            f"{problem}: {with_place(first_line(cause), place_in_own_code(error))}. "
            "Its module must be installed, or lie in the working folder or in --config-dir."
        ) from error
    parameters = _signature_of(target).parameters
    unknown = target.keywords.keys() - parameters.keys()
    if unknown and not takes_any_keyword(parameters):
        name = min(unknown)
        raise InputError(f"{node['_target_']} takes no '{name}' ({key}.{name}). {suggest(name, parameters)}")
    return target


_cached_signature: Callable[[Any], inspect.Signature] = lru_cache(maxsize=256)(inspect.signature)


def _signature_of(target: partial[Any]) -> inspect.Signature:
    """That of the target's class or function. Each job asks for dozens, and a class's is slow to find."""
    return _cached_signature(target.func) if inspect.isclass(target.func) else inspect.signature(target.func)


def takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether a signature's parameters include `**kwargs`."""
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _as_partial(node: Config) -> partial[Any]:
    """The target with its arguments bound. A built-in one with plain arguments skips Hydra's slow `instantiate`.

    The config is resolved already, so a `${` in it is a user's text, which Hydra must not see again.
    """
    for_hydra = {}
    plain = {}
    for name, value in node.items():
        if str(name).startswith("_") or any(targets_in(value)) or "???" in str(value):
            for_hydra[name] = value
        else:
            plain[name] = copy.deepcopy(value)
    if "${" in str(for_hydra):
        raise InputError(f"A _target_, or an object with one, holds '${{' in {node['_target_']}. Remove it.")
    if str(node["_target_"]) in schemas.IMPORT_PATHS and len(for_hydra) == 1:
        with suppress(ImportError, AttributeError):  # Hydra's error says more
            module, _, name = schemas.IMPORT_PATHS[node["_target_"]].rpartition(".")
            return partial(getattr(importlib.import_module(module), name), **plain)
    target = instantiate(_with_import_paths(for_hydra), _partial_=True, _convert_="all")
    return partial(target.func, **target.keywords, **plain)


def _with_import_paths(node: Any) -> Any:
    """A copy of a config in which built-in options are named as Hydra can import them."""
    if isinstance(node, dict):
        return {name: _with_import_paths(item) for name, item in node.items()}
    if isinstance(node, list):
        return [_with_import_paths(item) for item in node]
    return schemas.IMPORT_PATHS.get(node, node) if isinstance(node, str) else node


def is_option(node: Config, name: str) -> bool:
    """Whether a section of the config holds the built-in option of this name, such as "privacy/local"."""
    return node.get("_target_") == f"fl_experiments/{name}"


def make(node: Config, key: str, **offered: Any) -> Any:
    """Call the target, also with those of the offered arguments that it names and the config does not set."""
    target = locate(node, key)
    signature = _signature_of(target)
    wanted = {name: offered[name] for name in offered if name in signature.parameters and node.get(name) is None}
    try:
        signature.bind(**target.keywords | wanted)
    except TypeError as error:
        raise InputError(f"{node['_target_']} is {error}. Set it under {key}.") from error
    return target(**wanted)


def own_folders(config_dir: str | Path | None) -> list[Path]:
    """The folders that may hold the user's code. `config_dir` is added to the import path."""
    if config_dir is None:
        return [Path.cwd()]
    if not (folder := Path(config_dir).resolve()).is_dir():
        raise InputError(f"--config-dir {config_dir} is no folder.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return [Path.cwd(), folder]


def require_trusted(config: Any, trusted: Sequence[str], folders: Sequence[Path], run: Path) -> None:
    """Refuse a stored config that names code which the user does not trust, since loading it would run that code.

    Allowed are the built-in options, what the user's own folders define, and the packages that the user names.
    """
    for target in targets_in(config):
        if target in schemas.IMPORT_PATHS or target == "fl_experiments.from_dataset":
            continue
        if is_within(str(target), *trusted):
            continue
        package = str(target).partition(".")[0]
        if not _is_users_code(target, package, folders, run):
            raise InputError(
                f"The run in {run} names the code {target}, which is neither built in nor in the working folder or "
                f"--config-dir. Give its folder as --config-dir or, if you trust the installed package, say so: "
                f"trust=[{package}], or to predict --trust {package}."
            )


def targets_in(node: Any) -> Iterator[str]:
    """Every `_target_` in a config."""
    if isinstance(node, dict):
        if "_target_" in node:
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from targets_in(item)


def _is_users_code(target: str, package: str, folders: Sequence[Path], run: Path) -> bool:
    """Whether the user's folders define a target. It is imported only if its top-level `package` lies there."""
    if not package.isidentifier() or package == "__main__" or (spec := importlib.util.find_spec(package)) is None:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())]
    if not any(_is_users_path(place, folders, run) for place in places):
        return False
    # The target itself must be the user's too, or `own_module.os.system` would pass.
    module = inspect.getmodule(locate({"_target_": target}, "The run's config").func)
    return _is_users_path(getattr(module, "__file__", None), folders, run)


def _is_users_path(place: str | None, folders: Sequence[Path], run: Path) -> bool:
    """Whether a path lies in the user's folders, and not in the run's folder or in an installed library."""
    if place is None or not (path := Path(place).resolve()).exists():
        return False
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    foreign = [run, Path(__file__).parents[2], *libraries]
    if any(path.is_relative_to(folder.resolve()) for folder in foreign):
        return False
    return any(path.is_relative_to(folder.resolve()) for folder in folders)
