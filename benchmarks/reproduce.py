"""Runs the published protocols whose data is at hand, and prints our figures beside the published ones.

Runs that have finished in the output folder are reused, and unfinished ones resumed.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fl_experiments import load_metrics, load_results

Row = tuple[str, pd.Series, str]


def accuracies(folder: Path, *overrides: str) -> pd.DataFrame:
    """Test accuracy in percent, as rounds × jobs."""
    command = [sys.executable, "-m", "fl_experiments", "-m", *overrides, f"hydra.sweep.dir={folder}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    if set(load_results(folder)["status"]) != {"finished"}:
        raise SystemExit(f"Not all jobs in {folder} finished.")
    return 100 * load_metrics(folder).pivot(index="round", columns="folder", values="test/accuracy")


def fedprox(folder: Path) -> Iterator[Row]:
    protocol = "experiment=fedprox_synthetic", "stragglers.fraction=0.9", "seed=0,1,2"
    for place, (name, *overrides) in enumerate(
        [
            ("FedProx, mu 1", "algo=fedprox", "algo.mu=1"),
            ("FedProx, mu 0", "algo=fedprox", "algo.mu=0"),
            ("FedAvg, stragglers dropped", "stragglers.keep=false"),
        ],
        start=1,
    ):
        yield name, accuracies(folder / str(place), *protocol, *overrides).tail(20).mean(), f"place {place}"


def heart(folder: Path, path: Path) -> Iterator[Row]:
    protocol = "experiment=flamby_heart", f"data.path={path}", "seed=0,1,2,3,4"
    fedadam = "server_optimizer=fedadam", "server_optimizer.tau=1e-8", "server_optimizer.betas=[0.9,0.999]"
    centralized = "algo=centralized", "optimizer=adam", "rounds=50", "local.steps=null", "data.scale=pooled"
    for name, published, *overrides in [
        ("FedAvg", "74.8 ± 2.7"),
        ("FedProx", "74.8 ± 2.7", "algo=fedprox", "algo.mu=0.01"),
        ("SCAFFOLD", "74.8 ± 2.7", "algo=scaffold"),
        ("FedAdam", "77.9 ± 1.5", *fedadam, "server_optimizer.lr=0.01", "optimizer.lr=0.01"),
        ("Centralized", "79.5 ± 0.3", *centralized),
    ]:
        yield name, accuracies(folder / name.lower(), *protocol, *overrides).iloc[-1], published


def niid_bench(folder: Path, path: Path) -> Iterator[Row]:
    best = accuracies(folder, "experiment=niid_bench", f"data.path={path}", "seed=0").max()
    yield "FedAvg, Dirichlet(0.5)", best, "88.09 ± 0.29"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["fedprox", "heart", "niid_bench"])
    parser.add_argument("--output", type=Path, default=Path("outputs/reproduce"))
    options = parser.parse_args()
    studies = {
        "fedprox": (fedprox, None, ""),
        "heart": (heart, "FL_EXPERIMENTS_DATA", "heart.csv"),
        "niid_bench": (niid_bench, "FL_EXPERIMENTS_FASHION_MNIST", ""),
    }
    lines = [f"{'Study':<12}{'Method':<28}{'Ours':<16}{'Published':<16}Seeds"]
    for name in options.only or studies:
        study, variable, file = studies[name]
        data = [Path(os.environ.get(variable, "unset")) / file] if variable else []
        if not all(path.exists() for path in data):
            lines.append(f"{name:<12}skipped: set {variable} to the folder that holds {file or 'the data'}")
            continue
        for method, scores, published in study(options.output / name, *data):
            ours = f"{scores.mean():.2f}" + (f" ± {scores.std():.2f}" if len(scores) > 1 else "")
            lines.append(f"{name:<12}{method:<28}{ours:<16}{published:<16}{' '.join(f'{each:.1f}' for each in scores)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
