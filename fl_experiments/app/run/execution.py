"""Runs one job in its folder, and leaves a result there however it ends."""

import logging
import platform
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from fl_experiments import __version__
from fl_experiments.app.config.job import Job, to_yaml
from fl_experiments.app.config.targets import make
from fl_experiments.app.run import changes
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.run.build_data import load_dataset, save_split, traits_of
from fl_experiments.app.run.callbacks import Callback, Callbacks, Round
from fl_experiments.app.run.earlier_data import original_data_config
from fl_experiments.app.run.given import data_hashes, model_hashes
from fl_experiments.app.run.inheritance import SourceRun, save_sample
from fl_experiments.app.run.protection import save_secret, stored_secret
from fl_experiments.app.run.trackers import Tracker
from fl_experiments.core import ranks
from fl_experiments.data.federation import Federation
from fl_experiments.errors import Diverged, InputError, StorageError, describe
from fl_experiments.models.backbone import exports_of, to_save
from fl_experiments.parts.part import Metrics
from fl_experiments.records import checkpoints, outcome
from fl_experiments.records.migrations import fixed_choices
from fl_experiments.records.picture import MOST_CLIENTS, partition_png
from fl_experiments.records.references import SUFFIX, by_reference, digest
from fl_experiments.records.run_folder import RunFolder, write_failure_to_start, write_result
from fl_experiments.records.shared_tensors import is_worth_sharing, store_shared, with_shared
from fl_experiments.records.storage import FORMAT, retry_write, to_json, write_atomically

log = logging.getLogger(__name__)

Result = dict[str, Any]
_HYPERPARAMETERS = ("algo", "model", "data", "optimizer", "optimizer.lr", "scheduler", "seed", "rounds")


class Execution:
    """One job, built and ready to train."""

    def __init__(
        self,
        job: Job,
        given: PythonParts | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Build the job, at its start or at a checkpoint. Nothing is written to its folder yet."""
        self.job = job
        self.given = given or PythonParts()
        self.checkpoint = checkpoint
        self.error: BaseException | None = None
        self.frozen_hashes: dict[str, Tensor] = {}
        """What the run's folder has in place of frozen tensors."""
        if checkpoint is None:
            self.loop, self.fixed = build(job.config, self.given)
        else:
            folder = checkpoint["folder"]
            self.frozen_hashes = _hashes_among(checkpoint["frozen"])
            frozen = with_shared(checkpoint["frozen"], folder)
            config = original_data_config(job.config, {**checkpoint, **checkpoint["fixed"]}, folder, self.given.data)
            secret = stored_secret(config, folder)
            self.loop, self.fixed = build(config, self.given, fixed_choices(checkpoint), frozen, secret)
        self.trainer = self.loop.trainer
        self.setup = self.trainer.setup
        self.origin = self._origin(self.given, checkpoint or {})
        if checkpoint is not None:
            self._restore(checkpoint)

        self.tracker: Tracker | None = None
        self.callbacks = Callbacks(())
        if ranks.rank() == 0:
            self.tracker, self.callbacks = _tracker_and_callbacks(job, callbacks)

    def _origin(self, given: PythonParts, saved: Mapping[str, Any]) -> Result:
        """The hashes of the run's data, code and initial weights. A resumed run keeps those of its initial weights."""
        config = self.job.config
        federation = self.setup.federation
        origin: Result = {"fingerprint": federation.fingerprint, "code": changes.code_of(config, given.model)}
        origin |= changes.table_hashes(config)
        if not saved:
            origin["initial_weights"] = changes.initial_weights_of(config)
        elif "initial_weights" in saved:
            origin["initial_weights"] = saved["initial_weights"]
        hashes = model_hashes(given.model)
        if given.data:
            hashes = hashes | data_hashes(federation)
        if hashes:
            stored = saved.get("given", {})
            at_start = {name: stored[name] for name in ("weights", "trainable") if name in stored}
            origin["given"] = hashes | at_start
        return origin

    def _restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Continue from the checkpoint, if the code, the data and the model are still the run's."""
        config = self.job.config
        changed: list[changes.Change] = []
        if checkpoint["round"]:  # code that has trained no round yet, as after a typo, may be mended freely
            changed += changes.changed_code(checkpoint)
        changed += changes.changed_data(checkpoint, config, self.origin["fingerprint"])
        changed += changes.changed_given(checkpoint, self.origin.get("given", {}))
        changes.require_allowed(changed, config, "the checkpoint", "start a new run with init_from")

        saved = checkpoint["trainer"]["model"]
        built = self.setup.context.layout.named(self.trainer.model)
        for name in {**saved, **built}:
            if name not in saved or name not in built or saved[name].shape != built[name].shape:
                raise InputError(
                    f"The model's tensor '{name}' has changed since the checkpoint. "
                    "Restore the model's code and the data, or start a new run."
                )
        goes_on = checkpoint["round"] < config["rounds"] and not checkpoint.get("stopped")
        if goes_on and any(change.kind == "data" for change in changed):
            # Scores on other data cannot compete for the best round.
            checkpoint = {**checkpoint, "best": None, "since_best": 0}
        self.loop.restore(checkpoint)

    def run(self, path: Path, stop: Callable[[], bool], progress: Callable[[int, Metrics], object]) -> Result:
        """Train in the folder, whose lock the caller holds, and give the content of result.json.

        An error becomes the result's status, and stays in `self.error`.
        """
        writes = ranks.rank() == 0
        opened = False

        def as_round(number: int, metrics: Metrics) -> Round:
            return Round(number, dict(metrics), dict(self.job.settings), path)

        def reason_to_end(number: int, metrics: Metrics) -> str | None:
            return ranks.from_first(self.callbacks.reason_to_stop(partial(as_round, number, metrics)))

        def on_recorded(number: int, metrics: Metrics) -> None:
            if self.tracker:  # it comes after the callbacks, since a round in which they stop is evaluated first
                self.tracker(as_round(number, metrics))
            progress(number, metrics)

        try:
            if self.tracker:
                self.tracker.open(self.job, path, self.loop.round)
            with closing(self._open(path, writes)) as folder:
                opened = True
                if writes:
                    outcome.set_final_files_aside(path, self._exports())
                status = self.loop.run(folder, stop, on_recorded, reason_to_end, self.job.until)
                if status == "finished" and writes:
                    self._save_model(folder)
        except KeyboardInterrupt:
            status = "interrupted"
        except Exception as error:
            status = "diverged" if isinstance(error, Diverged) else "failed"
            self.error = error
            log_failure(error)

        result = self._result(status)
        if self.error:
            result["error"] = self.callbacks.failure or describe(self.error)
        if writes and not opened:
            write_failure_to_start(path, result)
        elif writes:
            self._write_final_result(path, result)
        if self.tracker:
            self.tracker.close(result)
        return result

    def _write_final_result(self, path: Path, result: Result) -> None:
        try:
            write_result(path, result)
        except StorageError:
            if not isinstance(self.error, StorageError):  # or that first error is the one to report
                raise
        if result["status"] == "finished":
            outcome.discard_set_aside(path)

    def _open(self, path: Path, writes: bool) -> RunFolder:
        """Prepare the folder. An earlier result is replaced last, so that a failure here leaves it as it was."""
        job = self.job
        header: Result = {"config": job.config, "choices": dict(job.choices), "sweep": job.sweep, "fixed": self.fixed}
        header |= {**self.origin, "trainer_name": type(self.trainer).__name__}
        if not writes:
            return RunFolder(path, header, writes=False)
        if self.checkpoint is None:
            job.write_hydra_files(path)
        elif self.checkpoint.get("latest_is_damaged"):  # or the next checkpoint would keep it as the previous
            retry_write(path, (path / checkpoints.LATEST).unlink)
        with ExitStack() as on_failure:
            kept_rounds = self.loop.round
            if self.loop.lacks_finetuned_scores():  # the last round is recorded again
                kept_rounds -= 1
            folder = on_failure.enter_context(closing(RunFolder(path, header, kept_rounds)))
            outcome.copy_finished_result(path)
            self._write_static_files(folder)
            write_result(path, self._result("interrupted"))  # stays true if the process is killed
            on_failure.pop_all()
        return folder

    def _write_static_files(self, folder: RunFolder) -> None:
        """Write what does not change from round to round."""
        job = self.job
        context = self.setup.context
        federation = self.setup.federation
        path = folder.path
        if self.checkpoint is None:
            self._save_frozen(folder)
            source = SourceRun.find(job.config, self.given.model)
            save_sample(load_dataset(job.config, self.given.data), federation, source, path)
        save_secret(self.setup.privacy, path)
        description = {
            "format": FORMAT,
            "config": job.config,
            "spec": vars(federation.spec),
            "crop": asdict(context.task.crop) if context.task.crop else None,
            "global_model": self.trainer.has_global_model,
        }
        write_atomically(path / "config.json", to_json(description))
        save_split(federation, path)
        if self.trainer.personal:
            write_atomically(path / checkpoints.CLIENT_NAMES, to_json(list(federation.names)))
        if folder.events.fresh:
            name = "/".join(path.absolute().parts[-2:])
            of_tokens = federation.spec.scores_tokens
            folder.events.introduce(to_yaml(job.config), _hyperparameters(job), picture(federation), name, of_tokens)

    def _save_frozen(self, folder: RunFolder) -> None:
        """Write the tensors that do not train. The jobs of a sweep leave a large base to the sweep's folder."""
        job = self.job
        context = self.setup.context
        frozen = to_save(context.module, context.layout.frozen)
        trained_bytes = context.layout.weights.size * context.dtype.itemsize
        if job.sweep and job.config["checkpoint"]["share_frozen"] and is_worth_sharing(frozen, trained_bytes):
            depth = len(Path(re.sub(r"\$\{.*?\}", "x", job.hydra["sweep"]["subdir"])).parts)  # a search's is unresolved
            frozen = store_shared(frozen, folder.path.absolute().parents[depth - 1], folder.path)
            log.info(
                "The frozen tensors lie in the sweep's %s/, and no pretrained/ is written (checkpoint.share_frozen).",
                outcome.SHARED,
            )
        self.frozen_hashes = _hashes_among(frozen)
        folder.save_frozen(frozen)

    def _exports(self) -> dict[str, Callable[[Path], None]]:
        """The writers of the model's exports, by folder. A run that shares its frozen base exports no copy of it."""
        exports = exports_of(self.setup.context.module)
        return {name: write for name, write in exports.items() if name != "pretrained" or not self.frozen_hashes}

    def _final_tensors(self) -> Mapping[str, Tensor]:
        """The model's tensors, with the same hashes in place of frozen ones as the checkpoints have."""
        module = self.setup.context.module
        tensors = module.state_dict(keep_vars=True)
        # A tied tensor has several names, and a module's own state_dict may leave out its base.
        hashed = {id(tensors.get(key.removesuffix(SUFFIX))) for key in self.frozen_hashes}
        stored = {bytes(value.tolist()) for value in self.frozen_hashes.values()}
        digests = {name: digest(tensor) for name, tensor in tensors.items() if id(tensor) in hashed}
        unchanged = {name: value for name, value in digests.items() if value in stored}
        return to_save(module, by_reference(module.state_dict(), unchanged))

    def _save_model(self, folder: RunFolder) -> None:
        context = self.setup.context
        evaluation = self.loop.evaluation
        context.layout.write(self.trainer.model)
        folder.save_model(self._final_tensors())
        if self.trainer.has_global_model:
            for name, export in self._exports().items():
                retry_write(folder.path / name, partial(export, folder.path / name))
        if evaluation is not None:
            federation = self.setup.federation
            clients = self.trainer.evaluator.clients
            columns: dict[str, Any] = {"train_rows": federation.train.sizes[clients]}
            if federation.shift is not None:
                columns["shift"] = federation.shift[clients]
            columns.update(self.trainer.evaluator.all_by_client(evaluation))
            columns.update(self.trainer.by_client(clients))
            folder.save_clients([federation.names[client] for client in clients.tolist()], columns)

    def _result(self, status: str) -> Result:
        about = {"engine": self.setup.engine.name, **self.origin, **self.fixed}
        about.pop("spent", None)
        if (share := self.setup.federation.server_fraction) and traits_of(self.job.config).server_fraction:
            about["server_fraction"] = share
        if self.checkpoint and self.checkpoint["round"] == self.loop.round:
            # The present code and data have trained no round yet.
            about |= {key: self.checkpoint[key] for key in changes.ORIGIN if key in self.checkpoint}
        return {"status": status, **self.loop.outcome(), **about, **provenance(), **identity(self.job)}


def _hyperparameters(job: Job) -> dict[str, Any]:
    """The settings for TensorBoard's table: the overridden ones, the usual ones, and an algorithm's if it has few."""
    keys = [line.partition("=")[0].lstrip("+").rpartition("@")[2] for line in job.overrides]
    keys += _HYPERPARAMETERS
    if len(job.config["algo"]) < 5:
        keys += [key for key in job.settings if key.startswith("algo.")]
    return {key: job.settings[key] for key in keys if job.settings.get(key) is not None}


def _hashes_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if key.endswith(SUFFIX)}


def _tracker_and_callbacks(job: Job, callbacks: Sequence[Callback]) -> tuple[Tracker | None, Callbacks]:
    """The job's tracker and callbacks. A user's own option of the `tracker` group gives one more callback."""
    tracker = make(job.config["tracker"], "tracker")
    if tracker is None or isinstance(tracker, Tracker):
        return tracker, Callbacks(callbacks)
    if not callable(tracker):
        raise InputError(f"tracker._target_ must give a function that takes a Round, not a {type(tracker).__name__}.")
    return None, Callbacks([*callbacks, tracker])


def identity(job: Job) -> Result:
    """The part of result.json that says which job it belongs to."""
    entries: Result = {"settings": job.settings}
    if job.sweep:
        entries["sweep"] = job.sweep
    if job.names:
        entries["names"] = job.names
    return entries


def log_failure(error: Exception) -> None:
    """Write an error to the run's log, with its traceback if it was not expected."""
    expected = isinstance(error, InputError | StorageError | Diverged)
    log.error("%s", describe(error), exc_info=not expected, extra={"file_only": True})


_pictures: WeakKeyDictionary[Federation, bytes] = WeakKeyDictionary()


def picture(federation: Federation) -> bytes:
    """The partition as a PNG image. It is cached for each split, without keeping the split's data alive."""
    if federation not in _pictures:
        clients = federation.trainable[:MOST_CLIENTS]
        counts = federation.class_counts(clients)
        names = [federation.names[client] for client in clients.tolist()]
        _pictures[federation] = partition_png(counts, names, federation.class_names, len(federation.trainable))
    return _pictures[federation]


@cache
def provenance() -> Result:
    """The libraries' versions, and the commit of the working folder if it is a git repository."""
    entries: Result = {"versions": {"python": platform.python_version(), "fl_experiments": __version__}}
    for library in ("torch", "numpy", "hydra-core", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            entries["versions"][library] = metadata.version(library)
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        git = subprocess.run(command, capture_output=True, text=True, check=True, timeout=5)
        entries["commit"] = git.stdout.strip()
    return entries
