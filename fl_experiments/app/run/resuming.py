"""The job of a run that is continued."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fl_experiments.app.config import checks
from fl_experiments.app.config.comparison import FINETUNING, differences, settings_of
from fl_experiments.app.config.composer import Composer, Override, as_line, parse, target_key
from fl_experiments.app.config.job import Config, Job, lookup
from fl_experiments.app.config.schemas.reader import YAML_LOADER
from fl_experiments.app.config.targets import require_trusted
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.core.nested import is_within, leaves
from fl_experiments.errors import InputError, no_effect
from fl_experiments.records import checkpoints, outcome
from fl_experiments.records.report.grouping import HARMLESS, MOVABLE, READING

_HARMLESS_ON_RESUME = [key for key in HARMLESS if key != "checkpoint.share_frozen"]  # it acts only when a job starts
MAY_CHANGE = ("rounds", "device", *_HARMLESS_ON_RESUME, *MOVABLE, "client_state.memory_mb")
_OUR_KEYS = {"algo", "clients_per_round", "device", "local", "partition", "rounds", "server_optimizer", "trainer"}
"""Every release's config has these, which tells it from that of another program that uses Hydra."""


def require_run(folder: Path) -> None:
    """Refuse a folder that holds no run of this program, before anything is written to it."""
    has_checkpoint = any((folder / name).exists() for name in (checkpoints.LATEST, checkpoints.PREVIOUS))
    written = _read_yaml(folder / ".hydra" / "config.yaml")
    if has_checkpoint or "status" in outcome.read_result(folder) or written.keys() >= _OUR_KEYS:
        return
    if written:
        raise InputError(f"resume={folder} is a Hydra folder, but not a run of fl_experiments. Name a run's folder.")
    if any(folder.glob("*/**/result.json")):
        raise InputError(f"{folder} holds several runs. To continue a sweep, repeat it with hydra.sweep.dir={folder}.")
    raise InputError(f"resume={folder} holds no run. Name a folder with checkpoints/ in it.")


def resumed_job(
    composer: Composer, overrides: Sequence[Override], folder: Path, checkpoint: dict[str, Any] | None
) -> Job:
    """The run's own config, with the few changes that leave it the same run."""
    result = outcome.read_result(folder)
    stored = _job_at_start(folder) if checkpoint is None else _job_at_checkpoint(folder, checkpoint)
    config = copy.deepcopy(stored.config)
    choices = dict(stored.choices)
    # An extension may have stopped before its first checkpoint, and then only result.json knows its length.
    config["rounds"] = result.get("settings", {}).get("rounds", config["rounds"])
    config["allow_changed"] = []  # it holds for one command
    trusted: list[Any] = []
    tracker_overrides = [override for override in overrides if is_within(target_key(override), "tracker")]
    others = [override for override in overrides if override not in tracker_overrides]
    others.sort(key=lambda override: target_key(override) != "device")  # an option comes before its keys
    for override in others:
        key = target_key(override)
        value = override.value()
        if key == "trust":
            trusted = value if isinstance(value, list) else [value]
        elif key == "allow_changed":
            config[key] = value if isinstance(value, list) else [value]
        elif key == "device":
            device = composer.job(composer.compose([override])).config["device"]
            config["device"] = device | {"dtype": config["device"]["dtype"]}
            choices["device"] = str(value)
        elif key in MAY_CHANGE:
            section, _, name = key.rpartition(".")
            node = lookup(config, section) if section else config
            node[name] = value
        elif key != "resume":
            _require_no_change(override, stored, folder)
    if tracker_overrides:
        config["tracker"], choices["tracker"] = _changed_tracker(composer, tracker_overrides, stored)

    done = max(checkpoint["round"] if checkpoint else 0, result.get("rounds", 0))
    if not isinstance(config["rounds"], int) or config["rounds"] < done:
        raise InputError(
            f"rounds={config['rounds']} must be a whole number, and no fewer than the {done} that the run has done."
        )
    checks.check(config)
    require_trusted(config, list(map(str, trusted)), composer.own_folders, folder)
    return replace(stored, config=config, choices=choices)


def _require_no_change(override: Override, stored: Job, folder: Path) -> None:
    """Refuse an override unless it repeats what the run has already."""
    key = target_key(override)
    value = override.value()
    if is_within(key, "report"):
        raise no_effect(key, "one run has no table")
    before = {**stored.settings, **stored.choices}.get(key, "not set")
    is_own_folder = key == "hydra.run.dir" and Path(str(value)).resolve() == folder.resolve()
    if not (_repeats(value, before) or is_own_folder):
        raise InputError(
            f"A resumed run keeps its config and folder, but {as_line(override)} differs: it was {before}. "
            f"Only {', '.join(MAY_CHANGE)} and the tracker may change. "
            f"To go on with other settings, use init_from={folder}."
        )


def _changed_tracker(composer: Composer, overrides: Sequence[Override], stored: Job) -> tuple[Config, str]:
    """The tracker's keys and option after these overrides. The option that the run had keeps its other keys."""
    before = stored.choices["tracker"]
    keys = [target_key(override) for override in overrides]
    if "tracker" not in keys:
        overrides = [*parse([f"tracker={before}"]), *overrides]
    asked = composer.job(composer.compose(overrides))
    node = asked.config["tracker"]
    option = asked.choices["tracker"]
    if option == before:
        named = {key.split(".")[1] for key in keys if key != "tracker"}
        node = stored.config["tracker"] | {name: value for name, value in node.items() if name in named}
    return node, option


def _job_at_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> Job:
    """The checkpoint's job. An edit of .hydra/config.yaml would have no effect, so it is refused."""
    stored = Job(checkpoint["config"], checkpoint["choices"], sweep=checkpoint["sweep"])
    written = _read_yaml(folder / ".hydra" / "config.yaml") or stored.config
    # A repeated command may have added a fine-tuned score, or stated what an earlier release had guessed.
    migrated = [FINETUNING]
    if "began_in_format" not in checkpoint["fixed"]:
        migrated += READING
    changed = differences(replace(stored, config=written), settings_of(checkpoint))
    if edits := [edit for key, edit in changed.items() if key not in (*MAY_CHANGE, *migrated)]:
        raise InputError(f".hydra/config.yaml no longer matches the checkpoint: {'; '.join(edits[:5])}. Undo the edit.")
    return stored


def _job_at_start(folder: Path) -> Job:
    """The job of a run that died before its first checkpoint."""
    outcome.require_no_progress(folder)
    written = _read_yaml(folder / ".hydra" / "config.yaml")
    hydra = _read_yaml(folder / ".hydra" / "hydra.yaml").get("hydra", {})
    if not (written.keys() >= _OUR_KEYS and hydra.keys() >= {"runtime", "overrides"}):
        raise InputError(f"{folder} has neither a checkpoint nor its config. Start the run again in another folder.")
    stored = Job.described_by(written, hydra)
    return replace(stored, **upgrade({"config": stored.config, "choices": stored.choices}))


def _repeats(given: Any, stored: Any) -> bool:
    """Whether an override repeats a stored value, whose schema may have made it text or filled in its defaults."""
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_repeats, given, stored))
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_repeats(given.get(key), value) for key, value in leaves(stored))
    return given == stored or (isinstance(stored, str) and stored in (str(given), str(Path(str(given)).absolute())))


def _read_yaml(file: Path) -> dict[str, Any]:
    """The mapping in a YAML file, or an empty one if the file is missing or damaged."""
    try:
        content = yaml.load(file.read_bytes(), YAML_LOADER)
    except (OSError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}
