"""One run, new or resumed, from the command line or from Python."""

import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from hydra.core.override_parser.types import Override

from fl_experiments.app.build import Given
from fl_experiments.app.build_data import forget_data
from fl_experiments.app.composer import Composer
from fl_experiments.app.execution import Execution, Result
from fl_experiments.app.job import Destination, Job
from fl_experiments.app.resuming import resumed_job
from fl_experiments.app.terminal import Log, Progress, Stop, headline, logged
from fl_experiments.engines import distributed, machine
from fl_experiments.errors import InputError, StorageError
from fl_experiments.records import checkpoints, claims

log = logging.getLogger(__name__)

Value = TypeVar("Value")
LISTED_CLIENTS = 12


@dataclass(frozen=True)
class Ended:
    folder: Path
    result: Result
    execution: Execution
    signal: int


def start(job: Job, destination: Destination, given: Given, shown: bool = True) -> Ended:
    forget_data()
    with logged(logging.INFO if shown else logging.WARNING) as run_log, ExitStack() as held:
        if destination.chosen:
            claims.require_unused(destination.path)  # at once, not after the data has loaded
        execution = Execution(job, given)

        def claim() -> Path:
            folder = destination.path if destination.chosen else claims.new_folder(destination.path)
            held.enter_context(claims.lock(folder))
            claims.require_unused(folder)
            return folder

        return _run(execution, _on_first_rank(claim), run_log, shown)


def resume(composer: Composer, overrides: Sequence[Override], folder: Path, given: Given, shown: bool = True) -> Ended:
    forget_data()
    on_cpu = any(each.key_or_group == "device" and each.value() == "cpu" for each in overrides)
    distributed.connect((machine.cpu() if on_cpu else machine.auto()).device)
    with logged(logging.INFO if shown else logging.WARNING) as run_log, ExitStack() as held:

        def read() -> tuple[Job, dict[str, Any] | None]:
            if (folder / "checkpoints").is_dir() or (folder / ".hydra").is_dir():
                held.enter_context(claims.lock(folder))
            checkpoint = checkpoints.read_latest(folder)
            return resumed_job(composer, overrides, folder, checkpoint), checkpoint

        job, checkpoint = _on_first_rank(read)
        for part in ("model", "data"):
            if "given" in job.config[part] and getattr(given, part) is None:
                raise InputError(f"This run got its {part} from Python. Resume it there, and pass {part}= again.")
        log.info("Resuming %s after round %d", folder, checkpoint["round"] if checkpoint else 0)
        return _run(Execution(job, given, checkpoint), folder, run_log, shown)


def _on_first_rank(function: Callable[[], Value]) -> Value:
    """Rank 0 owns the folder. The others get its answer, or its refusal."""
    try:
        answer: Any = function() if distributed.rank() == 0 else None
    except (InputError, StorageError) as error:
        answer = error
    answer = distributed.from_all(answer)[0]
    if isinstance(answer, Exception):
        raise answer
    return answer


def _run(execution: Execution, folder: Path, run_log: Log, shown: bool) -> Ended:
    run_log.attach(folder / "run.log")
    with Stop().listening() as stop, closing(Progress(execution.setup.rounds, execution.loop.round, shown)) as progress:
        execution.trainer.show = progress.running
        result = execution.run(folder, stop, lambda _, metrics: progress.advance(1, headline(metrics)))
    if result["status"] == "finished":
        _report(execution, result)
    elif result["status"] == "interrupted":
        command = shlex.join(["python", "-m", "fl_experiments", f"resume={folder}"])
        log.warning("Interrupted after round %d. Continue with:\n  %s", result["rounds"], command)
    if result["status"] != "failed":
        log.info(
            "Results are in %s. For the curves:\n  %s", folder, shlex.join(["tensorboard", "--logdir", str(folder)])
        )
    return Ended(folder, result, execution, stop.signal)


def _report(execution: Execution, result: Result) -> None:
    log.info("Finished %d rounds in %.1f s", result["rounds"], result["seconds"]["total"])
    main = ("accuracy", "loss", "map", "perplexity", "loss_per_query", "rmse", "r2", "epsilon")
    lines: dict[str, list[str]] = {}
    for name, value in result["metrics"].items():
        section, _, metric = name.rpartition("/")
        if metric in main and not section.startswith(("train", "replay")):
            lines.setdefault(section, []).append(f"{metric} {value:.4f}")
    for section, values in lines.items():
        log.info("  %-14s %s", section, "  ".join(values))
    if "best" in result:
        metric, best = result["select"]["metric"], result["best"]
        scores = [(name, best["metrics"].get(name)) for name in (metric, metric.replace("val/", "test/", 1))]
        log.info("  best round %d: %s", best["round"], "  ".join(f"{n} {v:.4f}" for n, v in scores if v is not None))
    federation, evaluation = execution.setup.federation, execution.loop.evaluation
    if federation.natural and len(federation.names) <= LISTED_CLIENTS and evaluation is not None:
        measured = evaluation.by_client.items()
        kind = "accuracy" if any(name.endswith("accuracy") for name, _ in measured) else "loss"
        for position, client in enumerate(execution.trainer.evaluator.clients.tolist()):
            found = [f"{n} {v[position]:.4f}" for n, v in measured if n.endswith(kind) and not np.isnan(v[position])]
            log.info(
                "  %-14s %s  (%d training rows)",
                federation.names[client],
                "  ".join(found),
                federation.train.sizes[client],
            )
