"""Finds the user's own source files behind a config or a function, and hashes them. Nothing is imported."""

import ast
import hashlib
import importlib.util
import linecache
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from fl_experiments.errors import is_own_code


class ModuleSource(NamedTuple):
    """One of the user's modules: its file, a hash of it, and the import paths that it names."""

    file: Path
    hash: str
    """A hash of the code alone. Comments, docstrings, layout and line endings do not count."""
    imports: tuple[str, ...]


def code_hashes(names: Iterable[str]) -> dict[str, str]:
    """A hash for each of the user's own modules on these import paths, and for those that they import in turn."""
    hashes: dict[str, str] = {}
    pending = list(names)
    while pending:
        parts = pending.pop().split(".")
        for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
            if name not in hashes and (source := own_source(name)):
                hashes[name] = source.hash
                pending += source.imports
    return dict(sorted(hashes.items()))


@cache
def own_source(module: str) -> ModuleSource | None:
    """A module's source, or None if the name is not that of one of the user's own modules.

    It is cached for one command, so that a file which is edited during a sweep keeps the hash of the code that runs.
    """
    file = _file_of(module)
    if file is None or not file.is_file() or not is_own_code(file):
        return None
    return _parse_module(module, file, file.read_bytes())


@lru_cache(maxsize=256)
def _parse_module(module: str, file: Path, content: bytes) -> ModuleSource:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return ModuleSource(file, _hash(content), ())
    _remove_docstrings(tree)
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return ModuleSource(file, _hash(ast.unparse(tree).encode()), tuple(_imports(tree, package)))


def function_source(code: CodeType) -> str | None:
    """A function's source in its file or notebook cell, without comments, docstrings or layout.

    None if Python has kept no source, as under `python -c`, or if the file no longer holds the code that runs.
    """
    return _functions_in("".join(linecache.getlines(code.co_filename))).get(code)


@lru_cache(maxsize=32)
def _functions_in(text: str) -> dict[CodeType, str]:
    """The source of each function by its code. Code objects are equal if they do the same in the same place."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has warned already
            tree = ast.parse(text)
            units = [tree, *(ast.Module([part], []) for part in tree.body)]  # a notebook compiles each statement alone
            codes = [compile(unit, "", "exec", dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError):
        return {}
    _remove_docstrings(tree)
    by_line: dict[int, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            by_line.setdefault(first, []).append(ast.unparse(node))
    for code in codes:  # the list grows by the nested functions
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    # Of several functions that begin on one line, the line does not say which is which.
    return {code: sources[0] for code in codes if len(sources := by_line.get(code.co_firstlineno, [])) == 1}


def _remove_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """The import paths that a module names anywhere. In `from a import b`, `a.b` may be a module too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _file_of(module: str) -> Path | None:
    """Where a module's source would be. Only its top package is looked up, since Python imports a module's parents."""
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    except ValueError:  # a module that was made in memory
        return None
    if spec is None:
        return None
    if not inner:
        return Path(spec.origin) if spec.origin else None
    places = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
    files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
    return next((file for file in files if file.is_file()), None)
