"""How much longer a run's rounds take once another program starts and keeps one core busy."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from workloads import HERE, WORKLOADS, Workload

from fl_experiments.app.cli import thread_settings
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build

MOST = 1.7
ROWS = {name: each for name, each in WORKLOADS.items() if name != "sweep"}
ROWS["centralized"] = Workload("{images} algo=centralized model=cnn local.steps=20 local.batch_size=32", 1, 0)


def slowdown(overrides: list[str]) -> float:
    """The median over three pairs of about two seconds each, alone and beside the neighbour."""
    trainer = build(plan_run(Composer(HERE), parse(overrides)).job.config, PythonParts())[0].trainer
    rounds, ratios = count(1), []

    def seconds_a_round() -> float:
        began, done = time.perf_counter(), 0
        while time.perf_counter() - began < 2:
            trainer.advance(next(rounds))
            done += 1
        return (time.perf_counter() - began) / done

    trainer.advance(next(rounds))
    for _ in range(3):
        alone = seconds_a_round()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                ratios.append(seconds_a_round() / alone)
            finally:
                neighbour.kill()
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [
        "niid",
        "cnn",
        "dropout_cnn",
        "2nn_momentum",
        "linear",
        "mlp",
        "lstm_lm",
        "resnet18",
        "one_client",
        "centralized",
    ]
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=usual)
    if settings := thread_settings():  # the command sets them before it imports torch
        return subprocess.call([sys.executable, *sys.argv], env=os.environ | settings)
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().only:
            worst = max(worst, ratio := slowdown(ROWS[name].words(Path(scratch))))
            print(f"{name:<14}{ratio:.2f}× as long", "MISSED" * (ratio > MOST), flush=True)
    return int(worst > MOST)


if __name__ == "__main__":
    sys.exit(main())
