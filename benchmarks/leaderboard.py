"""Prints the tables of docs/leaderboard.md from a finished sweep of experiment=leaderboard, with each method's cost.

The sweep's own timings are shares of jobs that trained together. So each method trains a few more rounds here, alone
on one thread, for its CPU time.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import pandas as pd

import fl_experiments as fl
from fl_experiments.app.config.overrides import quoted

TIMED_ROUNDS = 6


def cpu_seconds_a_round(run: pd.Series) -> float:
    """The median over the rounds after the first, which also pays for starting, and before the evaluated last."""
    ends: list[float] = []
    overrides = [f"{key}={run[key]}" for key in ("algo", "partition.alpha", "optimizer.lr")]
    overrides += [f"data.path={quoted(run['data.path'])}"] if pd.notna(run["data.path"]) else []
    with tempfile.TemporaryDirectory() as folder:
        fl.sweep(
            "experiment=leaderboard",
            *overrides,
            "seed=0",
            f"rounds={TIMED_ROUNDS + 2}",
            "device.threads=1",
            folder=folder,
            callbacks=[lambda _: ends.append(time.process_time())],
            quiet=True,
        )
    return median(later - earlier for earlier, later in pairwise(ends[:-1]))


def score_text(cell: pd.Series) -> str:
    text = f"{100 * cell['test_mean']:.1f} ± {100 * cell['test_std']:.1f}"
    marks = " †" * pd.notna(cell["inactive"]) + " ‡" * bool(cell["lost_seeds"])
    return (f"**{text}**" if cell["best"] else text) + marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the sweep's folder")
    folder = parser.parse_args().folder
    table, runs = fl.load_table(folder), fl.load_results(folder).query("status == 'finished'")
    alphas, costs = sorted(set(table["partition.alpha"])), {}
    for cell in table[table["partition.alpha"] == alphas[0]].drop_duplicates("algo").to_dict("records"):
        keys = ["algo", "partition.alpha", "optimizer.lr"]
        run = runs[(runs[keys] == [cell[key] for key in keys]).all(axis="columns")].iloc[0]
        megabytes = [f"{run[f'bytes/{way}'] / 1e6:.3g}" for way in ("up", "down")]
        costs[cell["algo"]] = [f"{1000 * cpu_seconds_a_round(run):.0f}", *megabytes]

    headings = ["`algo`", *(f"α = {alpha:g}" for alpha in alphas), "Rates", "CPU ms a round", "MB up", "MB down"]
    for scored, cells in table.groupby("scored"):
        print(f"\nscored={scored}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        for algo in cells.groupby("algo")["val_mean"].mean().sort_values(ascending=False).index:
            own = cells[cells["algo"] == algo].sort_values("partition.alpha")
            name = f"`{algo}`" + ", fine-tuned" * own["metric"].iloc[0].startswith("finetuned")
            rates = ", ".join(f"{rate:g}" for rate in own["optimizer.lr"])
            print(f"| {' | '.join([name, *(score_text(cell) for _, cell in own.iterrows()), rates, *costs[algo]])} |")


if __name__ == "__main__":
    main()
