"""The names that an option's file declares for a table, in two comments: `# name: FedProx`, `# symbols: {mu: μ}`."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import yaml

from fl_experiments.app.config.files import option_file
from fl_experiments.errors import InputError

DECLARATION = re.compile(r"^# (name|symbols): *(.*?)\s*$", re.MULTILINE)


def declared_names(folders: Sequence[Path], choices: Mapping[str, str]) -> dict[str, str]:
    """The names of these options and of their keys, by entries such as `algo=fedprox` and `algo.mu`.

    `choices` has each option by the key that it fills. Only the files in `folders` are read.
    """
    names: dict[str, str] = {}
    for slot, option in choices.items():
        group = "algo" if slot == "algo.client" else slot.removeprefix("replay.")
        if (file := option_file(folders, group, option)) is None:
            continue
        name, symbols = _declared_in(file, file.stat().st_mtime_ns)
        if name:
            names[f"{slot}={option}"] = name
        prefix = f"{slot}." if slot else ""
        names |= {prefix + key: symbol for key, symbol in symbols.items()}
    return names


@cache
def _declared_in(file: Path, modified: int) -> tuple[str, dict[str, str]]:
    """`modified` is the file's time of change, so that an edited file is not taken from the cache."""
    name = ""
    symbols: dict[str, str] = {}
    for kind, text in DECLARATION.findall(file.read_text("utf-8")):
        if kind == "name":
            name = text
            continue
        try:
            symbols |= {str(key): str(symbol) for key, symbol in yaml.safe_load(text).items()}
        except (yaml.YAMLError, AttributeError):
            raise InputError(f"{file}: write the comment on symbols as '# symbols: {{mu: μ, lam: λ}}'.") from None
    return name, symbols
