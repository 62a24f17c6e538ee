"""The YAML files, ours and the user's, as far as they are read without Hydra."""

import atexit
import re
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from fl_experiments.app.config import schemas
from fl_experiments.app.config.schemas import BUILT_IN
from fl_experiments.core.encoding import detect_encoding
from fl_experiments.core.nested import leaves
from fl_experiments.errors import InputError

_FILES = ("*.yaml", "*/*.yaml", "hydra/*/*.yaml", "experiment/*/*.yaml")


def searched_folders(folder: Path) -> list[Path]:
    """The folders to search for a user's files. If Hydra could not read some, a folder of mended copies comes first."""
    changed = {}
    for file in (file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()):
        name = file.relative_to(folder).as_posix()
        if (BUILT_IN / name).exists():
            raise InputError(f"{file} has the name of a built-in config. Rename it.")
        content = file.read_bytes()
        if (recoded := _header_first(_decode(content, file)).encode()) != content:
            changed[name] = recoded
    if not changed:
        return [folder]
    copies = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, copies, ignore_errors=True)
    for name, content in changed.items():
        (copies / name).parent.mkdir(parents=True, exist_ok=True)
        (copies / name).write_bytes(content)
    return [copies, folder]


def _header_first(text: str) -> str:
    """Blank any `---` and comments above `# @package`, which would hide it from Hydra. Line numbers stay the same."""
    above = re.match(r"(\s*(---[ \t]*|#(?! *@).*)\r?\n)+(?=\s*# *@package)", text)
    return text if above is None else "\n" * above[0].count("\n") + text[above.end() :]


def _decode(content: bytes, file: Path) -> str:
    try:
        return content.decode(detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not text in a known encoding. Save it as UTF-8.") from None


class Defaults(NamedTuple):
    """What a YAML file says, together with the files that it extends."""

    values: dict[str, Any]
    """The values by their dotted keys. A built-in option's `_target_` is among them."""
    picks: dict[str, tuple[str, str | None]]
    """The group and the option of each entry in its defaults list, by the key that the option fills."""


def option_file(folders: Sequence[Path], group: str, option: str) -> Path | None:
    """GROUP/OPTION.yaml in the first folder that has it."""
    paths = (folder / group / f"{option}.yaml" for folder in folders)
    return next(filter(Path.is_file, paths), None)


def defaults_in(folders: Sequence[Path], group: str, option: str) -> Defaults:
    """Read GROUP/OPTION.yaml from the first folder that has it. The root config is the group "", option "config"."""
    if option.endswith("_schema") and (built_in := schemas.OPTIONS.get((group, option.removesuffix("_schema")))):
        return Defaults({"_target_": built_in.target}, {})
    defaults = Defaults({}, {})
    if (file := option_file(folders, group, option)) is None:
        return defaults
    content = dict(_load(file, file.stat().st_mtime_ns))
    for entry in content.pop("defaults", ()):
        if isinstance(entry, str) and entry.endswith("@_global_"):  # its keys are not the option's
            continue
        if isinstance(entry, str):
            folder, _, name = entry.partition("@")[0].rpartition("/")
            defaults.values.update(defaults_in(folders, folder.strip("/") or group, name).values)
        else:
            for key, name in entry.items():
                if not key.startswith("override "):
                    defaults.picks[key.rpartition("@")[2]] = key.partition("@")[0], name
    defaults.values.update(leaves(content))
    return defaults


def file_values(folders: Sequence[Path], group: str, option: str) -> dict[str, Any]:
    """A file's defaults in the form of a job's `settings`."""
    values, picks = defaults_in(folders, group, option)
    chosen = {slot: name for slot, (_, name) in picks.items()}
    return chosen | {key.removesuffix("._target_"): value for key, value in values.items()}


@cache
def _load(file: Path, modified: int) -> Any:
    """The file's content. `modified` is its time of change, so that an edited file is not taken from the cache."""
    return OmegaConf.to_container(OmegaConf.load(file))
