"""Whether a job's folder is new, to be resumed, done or refused. Every entry point asks here."""

import logging
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch

from fl_experiments.app.config.comparison import asks_for_more, differences, obstacles, settings_of
from fl_experiments.app.config.job import Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.run.build_data import build_federation, content_hash
from fl_experiments.app.terminal import collect_log
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints, claims, outcome
from fl_experiments.records.report.grouping import READING


class FolderState(Enum):
    """How far a job has come in a folder."""

    NEW = auto()
    RESUME = auto()
    DONE = auto()


def folder_state(job: Job, folder: Path, given: PythonParts, stored: Mapping[str, Any] | None = None) -> FolderState:
    """How far the job has come in the folder.

    Raises InputError if the folder holds another job, or files of the user's that a run would replace.
    `stored` is the folder's `record_of`, if the caller has it. Whether code and data are still the same is for
    `changes` to say, once they are loaded.
    """
    if stored is None:
        stored = record_of(folder)
    if not stored.get("settings") or not (stored.get("rounds") or claims.holds_run(folder)):
        claims.require_unused(folder)
        return FolderState.NEW
    if reasons := reasons_to_refuse(job, stored, given):
        raise InputError(
            f"{folder} already holds a run with another config: {'; '.join(reasons[:5])}. "
            f"Continue it with resume={folder}, or choose another folder."
        )
    has_stopped = stored["status"] in (*outcome.ENDED, "paused")
    if has_stopped and job.until is not None and stored["rounds"] >= job.until:
        return FolderState.DONE
    if stored["status"] in outcome.ENDED and not asks_for_more(job, stored):
        return FolderState.DONE
    return FolderState.RESUME


def record_of(folder: Path) -> dict[str, Any]:
    """A folder's upgraded result. If that is lost, what its checkpoint says; if there is none either, nothing."""
    if (result := outcome.read_result(folder)).get("settings"):
        return upgrade(result)
    with collect_log(logging.ERROR):  # the job's own log will tell of a damaged checkpoint
        checkpoint = checkpoints.read_newest(folder) if (folder / "config.json").exists() else None
    if checkpoint is None:
        return {}
    origin = {"fingerprint": checkpoint["fingerprint"], "sweep": checkpoint["sweep"], **checkpoint["fixed"]}
    return {"status": "interrupted", "settings": settings_of(checkpoint), **origin}


def reasons_to_refuse(job: Job, stored: Mapping[str, Any], given: PythonParts) -> list[str]:
    """In words, what makes the stored job another than this one."""
    if blocking := obstacles(job, stored):
        return list(blocking.values())
    if given.model is not None and stored.get("format") == 1:
        return ["its model came from Python, and its release kept no record of it"]
    stated = [words for key, words in differences(job, stored["settings"]).items() if key in READING]
    if stated and "fingerprint" in stored:  # these keys may say what an earlier release guessed, or something else
        with collect_log(logging.ERROR):
            today = build_federation(job.config, torch.device("cpu"), given.data).fingerprint
        if content_hash(today) != content_hash(stored["fingerprint"]):
            return stated
    return []


def checkpoint_to_continue(folder: Path) -> dict[str, Any] | None:
    """A job's newest checkpoint, upgraded, or None if the job starts at round 0.

    A job that never got past its checkpoint of round 0 starts anew, so that the code which failed it may be mended.
    """
    checkpoint = checkpoints.read_latest(folder)
    if checkpoint is None:
        outcome.require_no_progress(folder)
        return None
    has_ended = outcome.read_result(folder).get("status") in outcome.ENDED or (folder / outcome.MODEL).exists()
    if checkpoint["round"] or has_ended or (folder / outcome.SET_ASIDE).exists():
        return upgrade(checkpoint)
    return None
