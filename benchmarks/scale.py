"""How time and memory grow with the population, the cohort, the rounds and the jobs, and how long a start takes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

import fl_experiments
from fl_experiments import load_results
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build

SYNTHETIC = "data=synthetic data.on_demand=true data.rows=10 model=linear eval.every=10000 eval.max_clients=1000"


@dataclass(frozen=True)
class Measured:
    seconds: float
    per_round: float
    """Milliseconds, without start-up and evaluation."""
    outside: float
    """Seconds a job outside training and evaluation."""
    peak: float
    megabytes: dict[int, float]
    """By round."""
    first_round: float
    shards: float
    """Megabytes of client state on disk at the end."""


def measure(overrides: str) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        place = f"hydra.{'sweep' if '-m' in overrides.split() else 'run'}.dir={folder}"
        lines, megabytes, first_round, began = Path(folder, "metrics.jsonl"), {}, 0.0, time.perf_counter()
        process = psutil.Popen(
            [sys.executable, "-m", "fl_experiments", *overrides.split(), place], stdout=subprocess.DEVNULL
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if lines.exists() and (done := lines.read_bytes().count(b"\n")):
                first_round = first_round or time.perf_counter() - began
                megabytes[done] = process.memory_info().rss / 2**20
            time.sleep(0.2 if first_round else 0.02)
        seconds = time.perf_counter() - began
        if ended[1]:
            raise SystemExit(f"This failed: {overrides}")
        jobs = load_results(folder)
        shards = sum(file.stat().st_size for file in Path(folder).glob("checkpoints/clients/*")) / 2**20
    results = jobs.sum(numeric_only=True)
    per_round = 1000 * (results["seconds/total"] - results["seconds/evaluate"]) / results["rounds_done"]
    outside = (seconds - results["seconds/train"] - results["seconds/evaluate"]) / len(jobs)
    return Measured(
        seconds,
        per_round,
        outside,
        ended[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 1024),
        megabytes,
        first_round,
        shards,
    )


def population() -> None:
    small, large = (
        measure(f"{SYNTHETIC} data.clients={n} clients_per_round=1000 rounds=40") for n in (10_000, 1_000_000)
    )
    slower = large.per_round / small.per_round
    print(f"10,000 clients: {small.per_round:.1f} ms a round, {small.peak:.0f} MB")
    print(f"1,000,000 clients: {large.per_round:.1f} ms a round ({slower:.2f}×), {large.peak:.0f} MB")


def cohort() -> None:
    small, large = (measure(f"{SYNTHETIC} data.clients=100000 clients_per_round={n} rounds=20") for n in (1000, 10_000))
    slower, larger = large.per_round / small.per_round, large.peak / small.peak
    print(f"A cohort of 10,000 against 1,000: {slower:.1f}× the time, {larger:.2f}× the peak memory")


def asynchronous() -> None:
    """Fails if a buffer costs more than three synchronous rounds of as many updates."""
    common = f"{SYNTHETIC} data.clients=1000000 system=lognormal"
    for updates, rounds in ((10, 1500), (100, 300), (1000, 60)):
        synchronous, buffered = (
            measure(f"{common} rounds={rounds} {each}").per_round
            for each in (f"clients_per_round={updates}", f"algo=fedbuff clients_per_round=1000 algo.buffer={updates}")
        )
        print(
            f"{updates:,} updates a round among 1,000,000 clients: {synchronous:.1f} ms if synchronous, "
            f"{buffered:.1f} ms with 1,000 at work ({buffered / synchronous:.2f}×)"
        )
        if buffered > 3 * synchronous:
            raise SystemExit("That is more than the target of 3×.")


def rounds() -> None:
    seen = measure("rounds=2000").megabytes
    early, late = (seen[min(seen, key=lambda done: abs(done - wanted))] for wanted in (200, 1900))
    print(f"Memory near round 200: {early:.1f} MB; near round 1,900: {late:.1f} MB")


def start() -> None:
    for argument in ("--help", "algo.muu=1"):
        times = []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "fl_experiments", argument], capture_output=True)
            times.append(time.perf_counter() - began)
        print(f"{argument} answers in {statistics.median(times):.2f} s")
    run = measure("algo=fedprox optimizer=sgd")
    print(f"A default run has done round 1 after {run.first_round:.1f} s, and ends after {run.seconds:.1f} s")


def sweep() -> None:
    run = measure("-m algo=fedprox algo.mu=0,0.01,0.03,0.1,1 seed=range(20)")
    print(
        f"100 jobs of 100 rounds: {run.seconds:.1f} s in all, {run.outside:.3f} s a job outside training and evaluation"
    )


def client_state() -> None:
    """SCAFFOLD with a control of 0.8 MB for each client. Needs 17 GB of disk."""
    path = os.environ.get("FL_EXPERIMENTS_FASHION_MNIST")
    common = "algo=scaffold data=fashion_mnist partition=iid model.hidden=[256] eval.every=1000"
    common += f" data.path={path}" if path else ""
    for clients in (1000, 10_000):  # all take part, so round 1 writes the whole state and round 2 reads and replaces it
        run = measure(f"{common} partition.clients={clients} clients_per_round={clients} rounds=2")
        print(
            f"SCAFFOLD, {clients:,} clients: peak {run.peak:,.0f} MB, {run.shards:,.0f} MB on disk, {run.seconds:.0f} s"
        )
    for clients in (100, 500):
        with tempfile.TemporaryDirectory() as folder:
            rounds = clients // 4  # until nine clients in ten have a control
            config = [*common.split(), f"partition.clients={clients}", "data.val_fraction=0", "checkpoint.every=1"]
            fl_experiments.run(*config, f"rounds={rounds}", folder=folder, quiet=True)
            before = psutil.Process().io_counters().write_chars
            fl_experiments.run(f"resume={folder}", f"rounds={rounds + 20}", quiet=True)
            written = (psutil.Process().io_counters().write_chars - before) / 20 / 2**20
        print(f"A round of 10 of {clients:,} clients, with its checkpoint, writes {written:.1f} MB")


def scaffold() -> None:
    """SCAFFOLD's round against FedAvg's on ResNet-18, in alternation, with all controls in memory."""
    path = os.environ.get("FL_EXPERIMENTS_FASHION_MNIST")
    common = "data=fashion_mnist data.val_fraction=0 partition=iid partition.clients=400 clients_per_round=2"
    common += " model=resnet18 local.batch_size=50 optimizer.lr=0.001" + f" data.path={path}" * bool(path)
    methods = {"fedavg": "algo=fedavg", "scaffold": "algo=scaffold client_state.memory_mb=2000"}
    jobs = [plan_run(Composer(), parse(f"{common} {words}".split())).job for words in methods.values()]
    trainers = [build(job.config, PythonParts())[0].trainer for job in jobs]
    rounds = [[each.advance(round)["time/train_seconds"] for each in trainers] for round in range(1, 10)][1:]
    seconds = ", ".join(f"{statistics.median(each):.2f} s" for each in zip(*rounds, strict=True))
    print(f"A round of FedAvg and of SCAFFOLD: {seconds}; {statistics.median(b / a for a, b in rounds):.2f} times")


def lora() -> None:
    """Needs distilgpt2, and FL_EXPERIMENTS_DATA with shakespeare.csv."""
    path = Path(os.environ["FL_EXPERIMENTS_DATA"], "shakespeare.csv")
    common = f"experiment=lora data.path={path} rounds=1 local.steps=1 eval.max_clients=20"
    small, large = (measure(f"{common} clients_per_round={n}") for n in (4, 40))
    print(f"LoRA on distilgpt2: {small.peak:.0f} MB with 4 clients a round, {large.peak:.0f} MB with 40")


if __name__ == "__main__":
    functions = start, sweep, population, cohort, asynchronous, rounds, client_state, scaffold, lora
    parts: dict[str, Callable[[], None]] = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts)[:-1])
    for name in parser.parse_args().only:
        parts[name]()
