"""The job of a run that is continued."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override

from fl_experiments.app.config import checks
from fl_experiments.app.config.comparison import differences, settings_of
from fl_experiments.app.config.composer import Composer, as_line, target_key
from fl_experiments.app.config.job import Job, leaves
from fl_experiments.app.config.targets import require_trusted
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.errors import InputError

MAY_CHANGE = (
    *("rounds", "device", "device.index", "device.threads"),
    *("data.path", "data.test_path", "client_state.memory_mb"),
)
"""The data may move, since its fingerprint is checked."""


def resumed_job(
    composer: Composer, overrides: Sequence[Override], folder: Path, checkpoint: dict[str, Any] | None
) -> Job:
    """The run's own config, with the few changes that leave it the same run."""
    written = _read_yaml(folder / ".hydra" / "config.yaml")
    if checkpoint is not None:
        stored = Job(checkpoint["config"], checkpoint["choices"], sweep=checkpoint["sweep"])
        changed = differences(replace(stored, config=written or stored.config), settings_of(checkpoint))
        if edits := [edit for key, edit in changed.items() if key not in MAY_CHANGE]:
            raise InputError(f".hydra/config.yaml no longer matches the checkpoint: {'; '.join(edits)}. Undo the edit.")
    elif written and (own := _read_yaml(folder / ".hydra" / "hydra.yaml")):  # it died before its first checkpoint
        stored = Job.described_by(written, own["hydra"])
        stored = replace(stored, **upgrade({"config": stored.config, "choices": stored.choices}))
    elif any(folder.glob("*/result.json")):
        raise InputError(f"{folder} holds several runs. To continue a sweep, repeat it with hydra.sweep.dir={folder}.")
    else:
        raise InputError(f"resume={folder} holds no run. Name a folder with checkpoints/ in it.")

    config, choices = copy.deepcopy(stored.config), dict(stored.choices)
    trusted: list[Any] = []
    for override in overrides:
        key, value = target_key(override), override.value()
        if key == "trust":
            trusted = value if isinstance(value, list) else [value]
        elif key == "device":
            config["device"] = composer.job(composer.compose([override])).config["device"] | {
                "dtype": config["device"]["dtype"]
            }
            choices["device"] = str(value)
        elif key in MAY_CHANGE:
            section, _, name = key.rpartition(".")
            (checks.lookup(config, section) if section else config)[name] = value
        elif key != "resume" and not _same(
            value, (before := {**stored.settings, **stored.choices}.get(key, "not set"))
        ):
            if key == "hydra.run.dir" and Path(str(value)).resolve() == folder.resolve():
                continue
            raise InputError(
                f"A resumed run keeps its config and folder, but {as_line(override)} differs: it was {before}. "
                f"Only {', '.join(MAY_CHANGE)} may change. To go on with other settings, use init_from={folder}."
            )
    if not isinstance(config["rounds"], int) or (checkpoint and config["rounds"] < checkpoint["round"]):
        raise InputError(f"rounds={config['rounds']} must be a whole number, and no fewer than the run has done.")
    checks.check(config)
    require_trusted(config, [str(each) for each in trusted], composer.own_folders, folder)
    return replace(stored, config=config, choices=choices)


def _same(given: Any, stored: Any) -> bool:
    """Stored values have been through their schema: a number may be text now, and defaults are filled in."""
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_same, given, stored))
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_same(given.get(key), each) for key, each in leaves(stored))
    return given == stored or (isinstance(stored, str) and stored in (str(given), str(Path(str(given)).absolute())))


def _read_yaml(file: Path) -> dict[str, Any] | None:
    try:
        content = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return content if isinstance(content, dict) else None
