"""Finds the user's own source files behind a config, and hashes them. Nothing is imported for that."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fl_experiments.errors import is_own_code


class Source(NamedTuple):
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
def own_source(module: str) -> Source | None:
    """A module's source, or None if the name is not that of one of the user's own modules.

    It is cached for one command, so that a file which is edited during a sweep keeps the hash of the code that runs.
    """
    file = _file_of(module)
    if file is None or not file.is_file() or not is_own_code(file):
        return None
    content = file.read_bytes()
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return Source(file, _hash(content), ())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return Source(file, _hash(ast.unparse(tree).encode()), tuple(_imports(tree, package)))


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
