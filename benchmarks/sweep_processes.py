"""Times whole sweeps on one process and with the default number, in alternation, in a process that has warmed up.

A round's time is the difference between a sweep and the same sweep with one round, which has the same start and end.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time

from fl_experiments.app.cli import main as command

SWEEPS = {
    "2 short jobs": ("seed=0,1", 3),
    "12 jobs on digits": ("algo=fedprox algo.mu=0,0.01,0.1,1 seed=0,1,2", 50),
    "8 algorithms": ("algo=fedavg,scaffold,feddyn,ditto,moon,apfl,fedper,fednova", 30),
    "12 jobs on synthetic": (
        "experiment=fedprox_synthetic algo=fedprox algo.mu=0,0.01,0.1,1 seed=0,1,2 eval.every=1000",
        20,
    ),
}


def seconds(overrides: str, rounds: int, processes: str) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        own = [f"rounds={rounds}", f"hydra.launcher.processes={processes}", f"hydra.sweep.dir={folder}"]
        began = time.perf_counter()
        if command(["-m", "device=cpu", *overrides.split(), *own]):
            raise SystemExit("The sweep failed.")
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(f"{'sweep':<22}{'processes':>10}{'whole, s':>10}{'1 round, s':>12}{'ms a round':>12}")
    for name, (overrides, rounds) in SWEEPS.items():
        seconds(overrides, 1, "1")
        trials: dict[str, list[tuple[float, float]]] = {"1": [], "null": []}
        for processes in [*trials] * repeats:
            trials[processes].append((seconds(overrides, rounds, processes), seconds(overrides, 1, processes)))
        for processes, found in trials.items():
            whole, short = map(statistics.median, zip(*found, strict=True))
            label, a_round = processes.replace("null", "default"), 1000 * (whole - short) / (rounds - 1)
            print(f"{name:<22}{label:>10}{whole:>10.2f}{short:>12.2f}{a_round:>12.1f}", flush=True)


if __name__ == "__main__":
    main()
