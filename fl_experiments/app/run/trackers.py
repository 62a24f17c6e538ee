"""Callbacks that send a run's settings and metrics to an experiment tracker."""

import json
import logging
import math
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_experiments.app.config.checks import PASSWORD_IN_ADDRESS
from fl_experiments.app.config.job import Job
from fl_experiments.app.run.callbacks import Round
from fl_experiments.errors import InputError, first_line, import_extra
from fl_experiments.records.history import read_rounds
from fl_experiments.records.results import as_typed
from fl_experiments.records.storage import to_json, write_atomically

log = logging.getLogger(__name__)

TRACKED = "tracker.json"
"""In a run's folder: for each place that the run was sent to, its id there and the last round sent."""
SEND_SECONDS = 1.0
"""Rounds that are shorter than this are sent several at a time."""
_DEFAULT_PROJECT = "fl_experiments"

Rounds = Mapping[int, Mapping[str, float]]


class Tracker(ABC):
    """A callback that is opened before a run and closed after it. Many can be open at once, as in a sweep.

    A tracker that fails once it has started does not end the training. A later resume sends what is missing.
    """

    place: str
    """Where the run is sent. A run that is resumed with the same place goes on as the same tracked run."""
    is_open = False

    def open(self, job: Job, folder: Path, done: int) -> None:
        """Start or continue the tracked run of the job in `folder`, which has `done` rounds so far."""
        self.folder = folder.absolute()
        try:
            self.places = json.loads((folder / TRACKED).read_bytes())
        except (OSError, ValueError):
            self.places = {}
        earlier = self.places.get(self.place, {})
        if not done and earlier.get("round"):  # the run starts anew, perhaps with mended code
            earlier = {}
        with self._errors_refuse_the_run():
            self.id = self._start(earlier.get("id"), job)
        self.sent = earlier["round"] if self.id == earlier.get("id") else 0
        self._save_progress()
        self.waiting: dict[int, Mapping[str, float]] = {}
        if self.sent < done:
            for metrics in read_rounds(folder / "metrics.jsonl"):
                number = metrics.pop("round")
                if self.sent < number <= done:
                    self.waiting[number] = metrics
        self.is_open = True
        self.sent_at = -math.inf

    def __call__(self, round: Round) -> None:
        if self.is_open and round.number > self.sent:  # a run that was killed does some rounds again
            self.waiting[round.number] = round.metrics
            if time.monotonic() - self.sent_at > SEND_SECONDS:
                with self._errors_close_the_tracker():
                    self._flush()

    def close(self, result: Mapping[str, Any]) -> None:
        """Send the remaining rounds and the outcome. `result` is the content of result.json."""
        if self.is_open:
            best = result.get("best", {})
            scores = {f"best/{name}": value for name, value in best.get("metrics", {}).items()}
            notes = {key: result[key] for key in ("status", "stopped", "error") if key in result}
            with self._errors_close_the_tracker():
                self._flush()
                self._finish(_finite(scores | {"best/round": best.get("round")}), notes)
            self.is_open = False

    def _flush(self) -> None:
        if self.waiting:
            self._send({number: _finite(metrics) for number, metrics in self.waiting.items()})
            self.sent = max(self.waiting)
            self.waiting = {}
            self.sent_at = time.monotonic()
            self._save_progress()

    def _save_progress(self) -> None:
        self.places[self.place] = {"id": self.id, "round": self.sent}
        write_atomically(self.folder / TRACKED, to_json(self.places, indent=2))

    @contextmanager
    def _errors_refuse_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library raises its own types of error
            raise InputError(
                f"tracker={type(self).__name__.lower()} cannot start: {_as_sentence(error)} "
                "Check the tracker's keys and your login, or use tracker=none."
            ) from error

    @contextmanager
    def _errors_close_the_tracker(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.is_open = False
            advice = f"The run goes on without it. To send the rest afterwards, use resume={self.folder}."
            log.error("The tracker failed after round %d: %s %s", self.sent, _as_sentence(error), advice)

    @abstractmethod
    def _start(self, earlier_id: str | None, job: Job) -> str:
        """Open the earlier tracked run, or else a new one, and give its id."""

    @abstractmethod
    def _send(self, rounds: Rounds) -> None:
        """Send these rounds' metrics."""

    @abstractmethod
    def _finish(self, scores: Mapping[str, float], notes: Mapping[str, str]) -> None:
        """End the tracked run with the best round's scores, and its status with any reason."""


def none() -> None:
    """No tracker."""


class Mlflow(Tracker):
    """Sends a run to MLflow. The arguments are the keys of `tracker=mlflow`."""

    def __init__(self, uri: str | None, experiment: str) -> None:
        self.mlflow = import_extra("mlflow", "mlflow", "tracker=mlflow")
        with self._errors_refuse_the_run():  # here, so that a bad address is refused before the run has a folder
            self.client = self.mlflow.MlflowClient(uri)
            existing = self.client.get_experiment_by_name(experiment)
            self.experiment = existing.experiment_id if existing else self.client.create_experiment(experiment)
        self.place = f"mlflow/{experiment}"  # not the address, which may hold a password

    def _start(self, earlier_id: str | None, job: Job) -> str:
        if earlier_id and self.client.search_runs([self.experiment], f"attributes.run_id = '{earlier_id}'"):
            self.client.update_run(earlier_id, "RUNNING")
            for key in self.client.get_run(earlier_id).data.tags.keys() & {"status", "stopped", "error"}:
                self.client.delete_tag(earlier_id, key)
            run_id = earlier_id
        else:
            run_id = self.client.create_run(self.experiment, run_name=self.folder.name).info.run_id
            settings = [self.mlflow.entities.Param(key, as_typed(value)) for key, value in job.settings.items()]
            self.client.log_batch(run_id, params=settings)
        # MLflow's parameters cannot change, so the rounds of an extended run show in a tag.
        tags = {"folder": self.folder, "rounds": job.config["rounds"]}
        if job.sweep:
            tags["sweep"] = self.folder.parent.name
        for key, value in tags.items():
            self.client.set_tag(run_id, key, value)
        return run_id

    def _send(self, rounds: Rounds) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self.mlflow.entities.Metric(_mlflow_name(name), value, now, number)
            for number, values in rounds.items()
            for name, value in values.items()
        ]
        self.client.log_batch(self.id, metrics)

    def _finish(self, scores: Mapping[str, float], notes: Mapping[str, str]) -> None:
        self._send({self.sent: scores})
        for key, text in notes.items():
            self.client.set_tag(self.id, key, text)
        status = {"finished": "FINISHED", "interrupted": "KILLED", "paused": "KILLED"}.get(notes["status"], "FAILED")
        self.client.set_terminated(self.id, status)


class Wandb(Tracker):
    """Sends a run to Weights & Biases. The arguments are the keys of `tracker=wandb`."""

    def __init__(self, project: str | None, entity: str | None, mode: str | None) -> None:
        self.wandb = import_extra("wandb", "wandb", "tracker=wandb")
        project = project or os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT
        self.keys = {"project": project, "entity": entity, "mode": mode}
        self.place = "/".join(filter(None, ["wandb", entity, project]))

    def _start(self, earlier_id: str | None, job: Job) -> str:
        self.run = self.wandb.init(
            **self.keys,
            id=earlier_id or uuid.uuid4().hex[:12],
            resume="allow" if earlier_id else None,
            reinit="create_new",
            name=self.folder.name,
            group=self.folder.parent.name if job.sweep else None,
            dir=self.folder,
            # The terminal is shared by all of a sweep's jobs, so its text belongs to none of them.
            settings=self.wandb.Settings(console="off", silent=True),
        )
        self.run.config.update(job.settings, allow_val_change=True)
        return self.run.id

    def _send(self, rounds: Rounds) -> None:
        for number, metrics in rounds.items():
            self.run.log(dict(metrics), step=number, commit=True)

    def _finish(self, scores: Mapping[str, float], notes: Mapping[str, str]) -> None:
        self.run.summary.update({"stopped": None, "error": None, **scores, **notes})
        self.run.finish(exit_code=0 if notes["status"] in ("finished", "paused") else 1)


def _finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}


def _mlflow_name(name: str) -> str:
    """MLflow refuses most punctuation, which the name of a user's own metric may have."""
    return "".join(char if char.isalnum() or char in "_-./ " else "_" for char in name)


def _as_sentence(error: Exception) -> str:
    return PASSWORD_IN_ADDRESS.sub("***", first_line(error)).rstrip(".") + "."
