"""Find and read run folders."""

import csv
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from fl_experiments.errors import InputError
from fl_experiments.records import claims
from fl_experiments.records.history import read_rounds
from fl_experiments.records.outcome import is_cost, is_generated
from fl_experiments.records.storage import require_known_format

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Brings a stored result's `settings` and `config` up to date."""
Moment = Literal["last", "best"] | int
"""The round that a score is from, or the number of last evaluations whose mean it is."""


@dataclass(frozen=True, eq=False)
class StoredRun:
    """What one run folder recorded."""

    folder: Path
    status: str
    """As in result.json, or `running` while a process is training it."""
    settings: dict[str, Any]
    result: dict[str, Any]
    """The content of result.json, and under `config` the whole config, if the run got far enough to store it."""

    def section(self, name: str) -> dict[str, Any]:
        """A map in result.json. Runs that stopped early lack most of them."""
        return self.result.get(name) or {}

    @property
    def seed(self) -> Any:
        """Its `seed` setting, or None if it recorded none."""
        return self.settings.get("seed")

    @property
    def swept(self) -> list[str]:
        """The keys that its sweep varied; none for a single run."""
        return self.section("sweep").get("keys", [])

    @cached_property
    def seedless_settings(self) -> dict[str, Any]:
        """Its settings without `seed`."""
        return {key: value for key, value in self.settings.items() if key != "seed"}

    @property
    def scores_tokens(self) -> bool:
        """Whether its accuracy counts tokens or words, and not whole texts."""
        return "scores_tokens" in self.result or any("token_accuracy" in name for name in self.section("metrics"))

    def score(self, metric: str, at: Moment = "last") -> float | None:
        """A metric's value, or None if it was not measured then. Costs are always those of the whole run."""
        final = self.section("metrics")
        if at == "last" or is_cost(metric) or "saved_round" in self.result:
            return final.get(metric)
        if at == "best":
            if "scored_rounds_have" in self.result:  # the method has its model only in some rounds
                best = self._best_of(self.evaluations_of(metric))
            else:
                best = self.section("best").get("metrics")
            return (best or final).get(metric)
        rows = self.evaluations_of(metric)[-at:] or [final]
        values: list[Any] = [row.get(metric) for row in rows]
        return None if None in values else fmean(values)

    def as_of(self, round: int) -> "StoredRun":
        """The run as if it had finished after this round. If it has no evaluation of that round, the run itself."""
        result = dict(self.result)
        result.pop("inactive", None)  # it depends on later rounds too
        rows = [row for row in self.evaluations if row["round"] <= round]
        has_ended = self.status == "finished" and self.result["rounds"] <= round
        if has_ended or not rows or rows[-1]["round"] < round:
            return replace(self, result=result)

        best = self._best_of(rows)
        result["rounds"] = round
        result["metrics"] = rows[-1]
        result["best"] = {"round": best["round"], "metrics": best} if best else None
        result.pop("saved_round", None)
        earlier = replace(self, status="finished", result=result)
        vars(earlier)["history"] = rows  # fills the cached property
        return earlier

    def _best_of(self, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        select = self.section("select")
        scored = [row for row in rows if row.get(select.get("metric", "")) is not None]
        choose = min if select.get("mode") == "min" else max
        return choose(scored, key=lambda row: row[select["metric"]], default=None)

    @cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        """The metrics of the rounds in which the model was scored."""
        return [row for row in self.history if any(name.startswith(("val/", "test/", "holdout/")) for name in row)]

    def evaluations_of(self, metric: str) -> list[dict[str, Any]]:
        """The evaluations that were to measure this metric.

        Answers are generated at a cadence of their own, and some methods have their model only in some rounds.
        """
        needed = []
        if marker := self.result.get("scored_rounds_have"):
            needed.append(marker)
        if is_generated(metric):
            needed.append(metric)
        return [row for row in self.evaluations if all(name in row for name in needed)]

    def client_scores(self, metric: str) -> list[float]:
        """A metric after the last round, for each client that has it."""
        path = self.folder / "clients.csv"
        if not path.exists():
            return []
        rows = csv.DictReader(io.StringIO(_read(path).decode(errors="replace"), newline=""))
        try:
            return [float(row[metric]) for row in rows if row.get(metric)]
        except (ValueError, csv.Error) as error:
            raise InputError(f"{path} is damaged. Delete it.") from error

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each round."""
        return read_rounds(self.folder / "metrics.jsonl")


def read_runs(folders: Iterable[str | Path], upgrade: Upgrade) -> list[StoredRun]:
    """Every run in or below `folders`, once each. A sweep's jobs come in their own order."""
    by_path: dict[Path, StoredRun] = {}
    for folder in folders:
        runs = [_read_run(path, upgrade) for path in _run_folders(Path(folder))]
        for run in sorted(runs, key=lambda run: (run.folder.parent, job_index(run.result), run.folder.name)):
            by_path.setdefault(run.folder.resolve(), run)
    runs = list(by_path.values())
    indices = {job_index(run.result) for run in runs}
    is_one_sweep = len(indices) == len(runs) and -1 not in indices
    if is_one_sweep:
        runs.sort(key=lambda run: job_index(run.result))
    return runs


def validation_score(folder: Path, at: Moment) -> float:
    """The score by which the run in a folder is tuned, or NaN if it did not finish or has none."""
    run = _read_run(folder, upgrade=lambda stored: stored)
    if run.status != "finished":
        return math.nan
    score = run.score(run.section("select").get("metric", ""), at)
    return math.nan if score is None else score


def job_index(result: Mapping[str, Any]) -> int:
    """The position of a job in its sweep, from its result; -1 for a single run."""
    return (result.get("sweep") or {}).get("index", -1)


def as_typed(value: Any) -> str:
    """A setting's value in the syntax of the command line, less the fields of a map that are unset."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(item)}" for key, item in value.items() if item is not None) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _run_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give a run's folder, or a folder that holds runs.")
    folders = []
    for folder, children, files in os.walk(root):
        if "result.json" in files or "metrics.jsonl" in files:
            folders.append(Path(folder))
            children.clear()
    if not folders:
        raise InputError(f"{root} holds no run: there is no result.json in it or below it.")
    return folders


def _read_run(folder: Path, upgrade: Upgrade) -> StoredRun:
    path = folder / "result.json"
    if not path.exists():
        return StoredRun(folder, "interrupted", {}, {"error": "No result.json: the run is still going, or was killed."})
    result = _read_json_object(path)
    version = result.get("format")
    if isinstance(version, int):
        require_known_format(version, path)
    if not isinstance(version, int) or "status" not in result:
        raise InputError(f"{path} is damaged, or is not a run's result. Move its folder elsewhere.")

    description = _read_json_object(folder / "config.json")
    # A trial that a search refused records only its searched values, and defaults would misstate the others.
    searched = (result.get("sweep") or {}).get("keys", ())
    is_refused_trial = result["status"] == "failed" and set(result.get("settings") or ()) <= set(searched)
    if not is_refused_trial:
        result = upgrade(result | {"config": description.get("config")})
    if (description.get("spec") or {}).get("target") == "tokens":  # earlier releases recorded no token_accuracy
        result["scores_tokens"] = True

    status = result["status"]
    if status == "interrupted" and claims.is_locked(folder):
        status = "running"
    return StoredRun(folder, status, result.get("settings") or {}, result)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty dict if the file is missing or holds anything else."""
    if not path.exists():
        return {}
    try:
        value = json.loads(_read(path))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
