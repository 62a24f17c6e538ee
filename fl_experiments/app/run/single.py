"""One run, new or resumed, from the command line or from Python."""

import logging
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import Any

from fl_experiments.app.config.composer import Composer, Override
from fl_experiments.app.config.job import Destination, Job
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run import changes
from fl_experiments.app.run.again import FolderState, checkpoint_to_continue, folder_state, record_of
from fl_experiments.app.run.caller import Caller
from fl_experiments.app.run.execution import Execution, Result
from fl_experiments.app.run.given import keep_initial_weights, model_hashes
from fl_experiments.app.run.resuming import require_run, resumed_job
from fl_experiments.app.run.scores import log_scores
from fl_experiments.app.terminal import Log, Progress, Stop, collect_log, headline, is_first_rank, show_error
from fl_experiments.core import ranks
from fl_experiments.errors import InputError, RankError, StorageError
from fl_experiments.records import checkpoints, claims

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ended:
    """How a run ended. `signal` is the number of the signal that stopped it, or 0."""

    folder: Path
    result: Result
    execution: Execution
    signal: int

    def exit_code(self) -> int:
        """The command line's exit code. An InputError or StorageError is raised, and any other failure is printed."""
        status = self.result["status"]
        error = self.execution.error
        if status == "failed" and isinstance(error, InputError | StorageError):
            raise error
        if status == "failed":
            where = f"The traceback is in {self.folder / 'run.log'}."
            if not is_first_rank() and error:  # only rank 0 writes that file
                where = "" if isinstance(error, RankError) else "".join(traceback.format_exception(error))
            show_error(f"{self.result['error']}\n{where}".rstrip())
            return 1
        ranks.disconnect()
        if status == "diverged" and is_first_rank():
            advice = "The last checkpoint is intact. Try a lower rate, or local.clip_norm=1."
            print(f"Diverged. {error} {advice}", file=sys.stderr)
        return {"finished": 0, "diverged": 1, "interrupted": 128 + (self.signal or SIGINT)}[status]


@contextmanager
def _command_context(caller: Caller) -> Iterator[tuple[Log, ExitStack]]:
    """Begin a command. Gives the run's log, and a stack that holds the folder's lock until the command ends."""
    changes.forget_files()
    with collect_log(caller.log_level) as run_log, ExitStack() as held:
        yield run_log, held


def start(composer: Composer, job: Job, destination: Destination, caller: Caller) -> Ended:
    """Train a run. A new one gets its folder only once it has been built; a folder that holds this job is continued."""
    ranks.connect()
    with _command_context(caller) as (run_log, held):
        # The folder is checked first, so that a refusal does not wait for the data to load.
        if destination.chosen:
            state = ranks.on_first(partial(folder_state, job, destination.path, caller.given))
            if state is not FolderState.NEW:
                return _continue_stored(composer, job, destination.path, caller, run_log, held)
        execution = Execution(job, caller.given, callbacks=caller.callbacks)

        def claim() -> Path:
            folder = destination.folder()
            held.enter_context(claims.lock(folder))
            claims.require_unused(folder)  # another run may have come and gone while the data loaded
            if destination.chosen:
                keep_initial_weights(caller.given.model, folder)
            return folder

        return _run(composer, execution, ranks.on_first(claim), run_log, caller.shown)


def _continue_stored(
    composer: Composer, job: Job, folder: Path, caller: Caller, run_log: Log, held: ExitStack
) -> Ended:
    """Give the run in `folder`, which is this job, if it has finished. Otherwise continue it."""

    def read() -> tuple[dict[str, Any] | None, Result, FolderState]:
        held.enter_context(claims.lock(folder))
        record = record_of(folder)
        state = folder_state(job, folder, caller.given, record)
        if checkpoint := checkpoint_to_continue(folder):
            changed = [*changes.changed_weights(checkpoint, job.config)]
            changed += changes.changed_given(checkpoint, model_hashes(caller.given.model), folder)
            changes.require_allowed(changed, job.config, f"the run in {folder} began", "choose another folder")
        else:
            keep_initial_weights(caller.given.model, folder)
        return checkpoint, record, state

    checkpoint, result, state = ranks.on_first(read)
    execution = Execution(replace(job, sweep=result.get("sweep")), caller.given, checkpoint, caller.callbacks)
    has_finished = state is FolderState.DONE and result["status"] == "finished"
    is_complete = has_finished and result["rounds"] == execution.loop.round
    is_tracked = job.choices["tracker"] != "none"  # the tracker may still lack its rounds
    if not is_complete or is_tracked:
        log.info("Resuming %s after round %d", folder, execution.loop.round)
        return _run(composer, execution, folder, run_log, caller.shown)
    log.info("%s holds this run already, so nothing is trained", folder)
    if "saved_round" in result:
        execution.loop.return_to_best(folder)
    log_scores(execution, result)
    return Ended(folder, {key: value for key, value in result.items() if key != "format"}, execution, 0)


def resume(composer: Composer, overrides: Sequence[Override], folder: Path, caller: Caller) -> Ended:
    """Continue the run in `folder` from its newest checkpoint, also if a callback has stopped it."""
    ranks.connect()
    with _command_context(caller) as (run_log, held):

        def read() -> tuple[Job, dict[str, Any] | None]:
            require_run(folder)
            held.enter_context(claims.lock(folder))
            if checkpoint := checkpoints.read_latest(folder):
                checkpoint = upgrade(checkpoint) | {"stopped": None}
            return resumed_job(composer, overrides, folder, checkpoint), checkpoint

        job, checkpoint = ranks.on_first(read)
        for part in ("model", "data"):
            if "given" in job.config[part] and getattr(caller.given, part) is None:
                raise InputError(f"This run got its {part} from Python. Resume it there, and pass {part}= again.")
        log.info("Resuming %s after round %d", folder, checkpoint["round"] if checkpoint else 0)
        return _run(composer, Execution(job, caller.given, checkpoint, caller.callbacks), folder, run_log, caller.shown)


def _run(composer: Composer, execution: Execution, folder: Path, run_log: Log, shown: bool) -> Ended:
    run_log.attach(folder / "run.log")
    with Stop().listening() as stop, closing(Progress(execution.setup.rounds, execution.loop.round, shown)) as progress:
        execution.trainer.show = progress.running
        unit = execution.trainer.remarks().get("epsilon_unit")
        selected = execution.loop.metric
        result = execution.run(folder, stop, lambda _, metrics: progress.advance(1, headline(metrics, unit, selected)))
    if result["status"] == "finished":
        log_scores(execution, result)
    elif result["status"] == "interrupted":
        command = _resume_command(composer, execution.job, folder)
        log.warning("Interrupted after round %d. Continue with:\n  %s", result["rounds"], command)
    if result["status"] != "failed":
        command = shlex.join(["tensorboard", "--logdir", str(folder)])
        log.info("Results are in %s. For the curves:\n  %s", folder, command)
    return Ended(folder, result, execution, stop.signal)


def _resume_command(composer: Composer, job: Job, folder: Path) -> str:
    """What the user must type to continue the run in `folder`."""
    override = f"resume={folder}"
    if any("given" in job.config[part] for part in ("model", "data")):
        return f"fl_experiments.run({override!r}, ...) with the same model and data"
    flags = ["--config-dir", os.path.relpath(composer.user_dir)] if composer.user_dir else []
    return shlex.join(["python", "-m", "fl_experiments", *flags, override])
