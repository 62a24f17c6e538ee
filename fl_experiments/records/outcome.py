"""A run's result and its final files: whether they exist, and how they outlast an extension of the run."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_experiments.errors import InputError
from fl_experiments.records.storage import require_known_format, retry_write

ENDED = ("finished", "diverged")
"""The statuses of a run that a repeated command does not train again."""
GENERATED = ("exact_match", "rouge_l")
"""The metrics of `eval.generate`."""
AUDIT = "audit"
"""The prefix of an audit's metrics."""
ON_UPLOADS = (f"{AUDIT}/cosine/", f"{AUDIT}/fedmia/")
"""The prefixes of the metrics of an audit's attacks on uploads."""
MODEL = "model.safetensors"
LATEST = "checkpoints/latest.safetensors"
PREVIOUS = "checkpoints/previous.safetensors"
FINAL_FILES = (MODEL, "clients.csv", "pretrained", "adapter")
"""What a run writes only when it finishes."""
SHARED = "frozen_tensors"
"""The folder of a sweep that holds the large frozen tensors of all its jobs."""
SET_ASIDE = "before_extension"
"""The subfolder that holds a finished run's final files while the run is being extended."""


def read_result(folder: Path) -> dict[str, Any]:
    """The content of result.json, or an empty dict if that is missing or damaged. A newer format is refused."""
    try:
        result = json.loads((folder / "result.json").read_bytes())
        require_known_format(result["format"], folder / "result.json")
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return result


def is_cost(metric: str) -> bool:
    """Whether a metric is a total over the rounds so far, such as the bytes sent, or an attack on the uploads."""
    return metric.startswith(("bytes/", *ON_UPLOADS)) or metric in ("privacy/epsilon", "simulated/seconds")


def is_generated(metric: str) -> bool:
    """Whether a metric scores generated answers, so that only some evaluations may have it."""
    return metric.rpartition("/")[2] in GENERATED


def saved_best(folder: Path) -> bool:
    """Whether the run's saved model is that of its best round, as after a stop by `select.patience`."""
    return "saved_round" in read_result(folder)


def has_trained(folder: Path) -> bool:
    """Whether the folder's result or metrics show that a run has finished there, or has completed a round."""
    result = read_result(folder)
    if result.get("rounds") or result.get("status") == "finished":
        return True
    metrics = folder / "metrics.jsonl"
    return metrics.is_file() and metrics.stat().st_size > 0


def require_no_progress(folder: Path) -> None:
    """Refuse to start at round 0 in a folder that has no checkpoint, but the records of earlier training."""
    has_model = (folder / MODEL).exists()
    if has_trained(folder) or has_model:
        alternative = f"go on in a new run with init_from={folder}, " if has_model else ""
        raise InputError(
            f"{folder} has no checkpoint to continue from, and starting again at round 0 would overwrite its results. "
            f"Restore its checkpoints/, {alternative}or train again in another folder."
        )


def copy_finished_result(folder: Path) -> None:
    """Keep a finished run's result.json and config.json, which its extension is about to rewrite."""
    if read_result(folder).get("status") != "finished":
        return

    def copy() -> None:
        discard_set_aside(folder)
        (folder / SET_ASIDE).mkdir(exist_ok=True)
        for name in ("result.json", "config.json"):
            if (folder / name).exists():
                shutil.copyfile(folder / name, folder / SET_ASIDE / name)

    retry_write(folder / SET_ASIDE, copy)


def set_final_files_aside(folder: Path, exports: Iterable[str]) -> None:
    """Move the final files to SET_ASIDE, so that nobody mistakes them for those of the extended run.

    `exports` names the folders that this run writes. Any others of such names are the user's.
    """

    def move() -> None:
        for name in (MODEL, "clients.csv", *exports):
            # If both exist, the run was killed as it finished, and is about to write the newer one again.
            if (folder / name).exists() and not (folder / SET_ASIDE / name).exists():
                (folder / SET_ASIDE).mkdir(exist_ok=True)
                (folder / name).rename(folder / SET_ASIDE / name)

    retry_write(folder / SET_ASIDE, move)


def discard_set_aside(folder: Path) -> None:
    """Remove what was set aside, once the run has finished again."""
    aside = folder / SET_ASIDE
    with suppress(OSError):  # it is absent, or holds files of the user's too
        for name in (*FINAL_FILES, "result.json", "config.json"):
            if (aside / name).is_dir():
                shutil.rmtree(aside / name)
            else:
                (aside / name).unlink(missing_ok=True)
        aside.rmdir()
