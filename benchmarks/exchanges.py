"""What single uploads cost in memory, and what a narrow model saves in time."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.rounds.trainer import Trainer

PATH = os.environ.get("FL_EXPERIMENTS_FASHION_MNIST")
IMAGES = "data=fashion_mnist partition=iid device=cpu" + f" data.path={PATH}" * bool(PATH)


def trainer_of(overrides: str) -> Trainer:
    return build(plan_run(Composer(), parse(overrides.split())).job.config, PythonParts())[0].trainer


def growth_of_fedamp(clients: int) -> tuple[float, float]:
    """The megabytes of one model, and those by which a new process's peak exceeds its size after a tiny run."""
    common = f"algo=fedamp data=synthetic data.rows=10 model.hidden=[1000] device=cpu data.clients={clients}"
    trainer_of(f"{common} clients_per_round=2").advance(1)
    before = psutil.Process().memory_info().rss
    trainer = trainer_of(f"{common} clients_per_round=null")
    for round in (1, 2):
        trainer.advance(round)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return trainer.model.weights.nbytes / 2**20, (peak - before) / 2**20


def fedamp() -> bool:
    """Ten times the cohort may take at most ten times the memory."""
    growth = {}
    for clients in (100, 1000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            model, growth[clients] = process.submit(growth_of_fedamp, clients).result()
        copies = growth[clients] / clients / model
        print(f"FedAMP, {clients:,} clients: {growth[clients]:,.0f} MB, or {copies:.1f} models for each client")
    return growth[1000] <= 10 * growth[100]


def heterofl() -> bool:
    """A round at a quarter of the width may take at most half the time. The two are timed in alternation."""
    common = f"{IMAGES} algo=heterofl model=cnn partition.clients=200 optimizer.lr=0.003"
    trainers = {width: trainer_of(f"{common} algo.widths=[{width}]") for width in (1, 0.25)}
    seconds: dict[float, list[float]] = {width: [] for width in trainers}
    for round in range(1, 7):
        for width, trainer in trainers.items():
            began = time.perf_counter()
            trainer.advance(round)
            seconds[width].append(time.perf_counter() - began)
    full, quarter = (statistics.median(each[1:]) for each in seconds.values())
    print(f"HeteroFL on cnn: {full:.2f} s a round at full width, {quarter:.2f} s at a quarter ({quarter / full:.0%})")
    return quarter <= full / 2


if __name__ == "__main__":
    checks = {each.__name__: each for each in (fedamp, heterofl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(checks), default=list(checks))
    met = [checks[name]() for name in parser.parse_args().only]
    sys.exit(not all(met))
