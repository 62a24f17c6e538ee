"""Times the product, the plain loop and pfl in alternation, from the same weights, clients and cohorts."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.sweep.grid import sweep_jobs

FASHION = "data=fashion_mnist data.val_fraction=0 partition=iid partition.clients=1000"
ACCURACY_GAP = 0.05


@dataclass(frozen=True)
class Workload:
    overrides: str
    rounds: int
    target: float
    with_pfl: bool = False
    plain_repeats: int | None = None


WORKLOADS = {
    "linear": Workload(f"{FASHION} model=linear clients_per_round=10 optimizer.lr=0.03", 300, 4, True),
    "mlp": Workload(f"{FASHION} clients_per_round=100 optimizer.lr=0.05", 30, 8, True),
    "fedprox": Workload(f"{FASHION} clients_per_round=100 optimizer.lr=0.05 algo=fedprox", 30, 6, True),
    "lenet": Workload(f"{FASHION} model=lenet clients_per_round=20 optimizer.lr=0.05", 60, 3, True),
    # The twelve plain runs take minutes, so they are timed once.
    "sweep": Workload("-m experiment=fedprox_synthetic algo=fedprox algo.mu=0,0.01,0.1,1 seed=0,1,2", 20, 15, False, 1),
    "resnet18": Workload(
        f"{FASHION} model=resnet18 clients_per_round=2 optimizer.lr=0.001 eval.max_clients=20", 2, 0.9
    ),
    "lstm_lm": Workload("data=text data.path={text} partition.clients=100 optimizer.lr=0.1", 10, 0.9),
    "one_client": Workload(f"{FASHION} partition.clients=1 optimizer.lr=0.01", 1, 0.9),
}


def export(overrides: list[str], rounds: int, file: Path) -> None:
    """Save what the product would train on, for the others."""
    jobs, tensors = [], {}
    for job in sweep_jobs(Composer(), parse([each for each in overrides if each != "-m"], sweeping=True)).values():
        trainer: Any = build(job.config, PythonParts())[0].trainer
        federation, config = trainer.setup.federation, job.config

        def pair(rows: np.ndarray, federation: Any = federation) -> tuple[torch.Tensor, torch.Tensor]:
            batch = federation.rows.take(rows)
            return batch["x"], batch["y" if "y" in batch else "length"]

        if federation not in tensors:
            clients = [pair(federation.train[client]) for client in range(len(federation.names))]
            tensors[federation] = {"clients": clients, "test": pair(federation.test.of(trainer.evaluator.clients).rows)}
        jobs.append(
            tensors[federation]
            | {"model": trainer.context.module, "language": federation.spec.target == "tokens"}
            | {
                "cohorts": [trainer.select(round).ids for round in range(1, rounds + 1)],
                "mu": config["algo"].get("mu", 0),
            }
            | {
                "rate": config["optimizer"]["lr"],
                "epochs": config["local"]["epochs"] or 1,
                "batch": config["local"]["batch_size"],
            }
        )
    torch.save({"jobs": jobs}, file)


class Trial(NamedTuple):
    seconds: float
    accuracy: float
    threads: int
    megabytes: float


def trial(worker: subprocess.Popen[str], threads: int, rounds: int) -> Trial:
    print(threads, rounds, file=worker.stdin, flush=True)
    return Trial(*json.loads(worker.stdout.readline()))


def best_threads(worker: subprocess.Popen[str], workload: Workload) -> int:
    """Each count gets two short tries, of which the first also warms the process up."""
    counts, rounds = sorted({1, 2, os.cpu_count() or 1}), max(workload.rounds // 5, 3) if workload.with_pfl else 1
    tries = [trial(worker, count, rounds) for count in counts * (1 if workload.plain_repeats else 2)]
    return min(tries, key=lambda each: each.seconds).threads


def measure(workload: Workload, options: argparse.Namespace, scratch: Path) -> dict[str, list[Trial]]:
    overrides = [*workload.overrides.format(text=scratch / "lines.txt").split(), "device=cpu", "eval.every=1000"]
    if "data=fashion_mnist" in overrides and (path := os.environ.get("FL_EXPERIMENTS_FASHION_MNIST")):
        overrides.append(f"data.path={path}")
    export(overrides, workload.rounds, scratch / "workload.pt")
    pythons = {"product": sys.executable, "plain": sys.executable}
    pythons |= {"pfl": options.pfl_python} if workload.with_pfl and options.pfl_python else {}
    trials: dict[str, list[Trial]] = {who: [] for who in pythons}
    with ExitStack() as stack:
        workers, threads = {}, {}
        for who, python in pythons.items():
            source = json.dumps(overrides) if who == "product" else scratch / "workload.pt"
            command = [python, Path(__file__).with_name("contenders.py"), who, source]
            workers[who] = worker = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            # The product chooses its own threads, and needs only the warm-up.
            threads[who] = trial(worker, 0, 1).threads if who == "product" else best_threads(worker, workload)
        for repeat in range(options.repeats):
            for who, worker in workers.items():
                if who == "product" or repeat < (workload.plain_repeats or options.repeats):
                    trials[who].append(trial(worker, threads[who], workload.rounds))
    return trials


def report(name: str, workload: Workload, trials: dict[str, list[Trial]]) -> bool:
    """A ratio is the median over neighbouring trials, since a shared machine's speed drifts."""
    medians = {who: Trial(*map(statistics.median, zip(*found, strict=True))) for who, found in trials.items()}
    ratios = {
        who: statistics.median(plain.seconds / own.seconds for plain, own in zip(cycle(trials["plain"]), found))
        for who, found in trials.items()
    }
    accuracies = [each.accuracy for each in medians.values()]
    comparable, fast = max(accuracies) - min(accuracies) <= ACCURACY_GAP, ratios["product"] >= workload.target
    verdict = f"target {workload.target}×: {'met' if fast else 'MISSED'}{'' if comparable else ', ACCURACY DIFFERS'}"
    for who, median in medians.items():
        print(
            f"{name:<11}{who:<9}{median.threads:>7g}{1000 * median.seconds / workload.rounds:>12.1f}"
            f"{ratios[who]:>9.2f}×{median.accuracy:>10.3f}{trials[who][-1].megabytes:>9.0f}",
            verdict * (who == "product"),
            flush=True,
        )
    return comparable and fast


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pfl-python", help="a Python that has pfl installed")
    options = parser.parse_args()
    print(f"{'workload':<11}{'who':<9}{'threads':>7}{'ms a round':>12}{'vs plain':>10}{'accuracy':>10}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.strip()) > 40]
        Path(scratch, "lines.txt").write_text("\n".join(lines), encoding="utf-8")  # Python's own help, as a corpus
        met = [report(name, WORKLOADS[name], measure(WORKLOADS[name], options, Path(scratch))) for name in options.only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
