"""The folder `recipe` of a sweep: all but the data that another person needs to make its table again."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.records.storage import FORMAT, require_known_format, to_json, write_atomically

FOLDER = "recipe"
FILE = "recipe.json"


@dataclass(frozen=True)
class Recipe:
    """The content of recipe.json. Beside it lie the experiment files, and copies of the user's code and options."""

    commands: list[str] = field(default_factory=list)
    """Each distinct command that has run in the sweep's folder, in order."""
    steps: list[list[str]] = field(default_factory=list)
    """The arguments of the sweeps that make all of its jobs, given this folder as `--config-dir`."""
    versions: dict[str, str] = field(default_factory=dict)
    table: dict[str, Any] = field(default_factory=dict)
    """The flags with which `report` has shaped the table since the last sweep."""
    obstacle: str = ""
    """Why the steps do not make the whole table, if they do not."""
    report: dict[str, Any] = field(default_factory=dict)
    """The `report` keys of the last command."""
    has_ended: bool = False
    """Whether the last command has tried all of its jobs. A job that never started has no folder to show that."""

    @classmethod
    def read(cls, folder: Path) -> "Recipe | None":
        """The recipe in this folder, which is `FOLDER` or a copy of it. None if there is none."""
        if not (folder / FILE).is_file():
            return None
        try:
            content = json.loads((folder / FILE).read_bytes())
            require_known_format(content.pop("format"), folder / FILE)
            return cls(**content)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / FILE} is damaged, or is not a sweep's recipe. Move {folder} away.") from error

    def write(self, folder: Path) -> None:
        """Write recipe.json into the recipe's folder."""
        write_atomically(folder / FILE, to_json({"format": FORMAT, **asdict(self)}, indent=2))
