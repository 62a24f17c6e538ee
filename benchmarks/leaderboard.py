"""Runs the leaderboard, and prints a table for each family of methods.

Each method has its own grid, and so its own sweep of experiment=leaderboard, in OUTPUT/FAMILY/METHOD. Ctrl-C writes
checkpoints, and the same command then goes on from them.
"""

import argparse
import fnmatch
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import fl_experiments as fl
from fl_experiments.app.config.overrides import quoted

LAST_ROUNDS = 0.2
"""A curve is flat if it gains little in this share of its rounds."""


@dataclass(frozen=True)
class Family:
    """Methods that solve one problem. The first is the baseline."""

    setting: str
    methods: dict[str, str]
    """For each option of `algo`, its grid beside the three rates, and any fixed keys."""


FINE_TUNED = "eval.finetune_steps=20"
FAMILIES = {
    "global": Family(
        "",
        {
            "fedavg": "",
            "fedprox": "algo.mu=0.01,0.1,1",
            "scaffold": "",
            "feddyn": "algo.alpha=0.03,0.1,0.3",
            "fedcm": "algo.alpha=0.1,0.3,0.6",
            "fedspeed": "algo.alpha=0.03,0.1,0.3",
            "fedsam": "algo.rho=0.01,0.03,0.1",
            "moon": "algo.mu=0.1,1,5",
            "fedlc": "algo.tau=0.1,1,3",
            "fedntd": "algo.beta=0.3,1,3",
            "feddecorr": "algo.beta=0.01,0.1,0.5",
            "fedexp": "algo.epsilon=0.001,0.01,0.1",
            "fedacg": "algo.lam=0.5,0.7,0.85",
            "fedvarp": "",
            "ccvr": "",  # its own keys act only after the last round, where halving cannot see them
            "dga": "algo.beta=0.3,1,3",
            "qffl": "algo.q=0.01,0.1,1",
        },
    ),
    "personal": Family(
        "partition.alpha=0.5",
        {
            "fedavg": FINE_TUNED,
            "local": "",
            "fedper": "",
            "fedrep": "algo.head_epochs=1,3",
            "lg_fedavg": "",
            "fedrod": "",
            "fedpac": "algo.lam=0.1,1,5",
            "fedproto": "algo.lam=0.1,1,10",
            "ditto": "algo.lam=0.1,0.5,2",
            "apfl": "algo.alpha=0.1,0.25,0.5",
            "fedala": "algo.lr=0.1,1 algo.max_epochs=10",
            "pfedme": "algo.lam=1,3,6 algo.personal_lr=0.05 algo.personal_steps=3",
            "per_fedavg": "algo.alpha=0.01,0.03,0.1",
            "fedbabu": "algo.finetune_lr=0.003,0.01,0.03 algo.finetune_epochs=3",
            "fedamp": "algo.sigma=1,10,100 algo.alpha=10",
            "ifca": "algo.clusters=2,4",
            "cfl": "algo.largest_above=0.4,0.8,1.6",
        },
    ),
    "architectures": Family(
        "partition.alpha=0.5 data.server_fraction=0.1 +model@client_models.deep=mlp client_models.deep.hidden=[24,24]",
        {
            "local": "",
            "fedproto": "algo.lam=0.1,1,10",
            "fedgh": "algo.server_lr=0.003,0.01,0.03",
            "fedtgp": "algo.lam=0.1,1,10 algo.server_epochs=5",
            "feddf": f"algo.lr=0.0003,0.001 algo.steps=10 {FINE_TUNED}",
        },
    ),
    "widths": Family(
        "partition.alpha=0.5",
        {"fedavg": "", "heterofl": "algo.widths=[1,0.5,0.25]", "fedrolex": "algo.widths=[1,0.5,0.25]"},
    ),
    "lora": Family(
        "partition.alpha=0.5 model=lora_mlp model.hidden=32 weighting=examples "
        "optimizer=adam optimizer.lr=0.0003,0.001,0.003,0.01,0.03",
        {
            "fedavg": "",
            "ffa_lora": "",
            "fedex_lora": "",
            "flexlora": "algo.ranks=[8,4,2]",
            "flora": "algo.ranks=[8,4,2]",
        },
    ),
    "topologies": Family(
        "partition.clients=12 clients_per_round=12",
        {
            "fedavg": "",
            "gossip": "",
            "gradient_tracking": "",
            "hierfavg": "algo.edges=3 rounds=50 scheduler.milestones=[31,41] eval.every=5",
            "splitfed": "",
        },
    ),
}


def train(family: Family, algo: str, folder: Path) -> None:
    overrides = ["experiment=leaderboard", f"algo={algo}", *family.setting.split(), *family.methods[algo].split()]
    if data := os.environ.get("FL_EXPERIMENTS_FASHION_MNIST"):
        overrides.append(f"data.path={quoted(data)}")
    with redirect_stdout(sys.stderr):  # The standard output is for the tables.
        fl.sweep(*overrides, "device.threads=1", folder=folder, config_dir=Path(__file__).parent)


def late_gain(runs: pd.DataFrame, metric: str) -> float:
    """How much the mean validation score of a setting's runs rose in its last rounds."""
    curves = [fl.load_metrics(folder).set_index("round")[f"val/{metric}"].dropna() for folder in runs["folder"]]
    curve = pd.concat(curves, axis="columns").mean(axis="columns")
    return curve.iloc[-1] - curve.loc[: round((1 - LAST_ROUNDS) * curve.index[-1])].iloc[-1]


def tuned_values(runs: pd.DataFrame, chosen: pd.Series) -> str:
    """The chosen value of each key that varies among a method's runs. An arrow says that it ends its grid."""
    values = []
    for key in ("optimizer.lr", *runs.filter(like="algo.").select_dtypes("number")):
        grid = runs[key].dropna().unique()
        if len(grid) > 1:
            arrow = {max(grid): "↑", min(grid): "↓"}.get(chosen[key], "")
            name = "" if key == "optimizer.lr" else f"`{key.removeprefix('algo.')}` "
            values.append(f"{name}{chosen[key]:g}{arrow}")
    return ", ".join(values)


def table_row(cell: pd.Series, runs: pd.DataFrame) -> list[str]:
    """A method's line, from its cell of the family's table and from all its runs."""
    finished = runs[runs["status"] == "finished"]
    score = f"{100 * cell['test_mean']:.1f} ± {100 * cell['test_std']:.1f}"
    if pd.notna(cell["inactive"]):
        score += " †"
    difference = "" if pd.isna(cell["diff_mean"]) else f"{100 * cell['diff_mean']:+.1f}"
    if cell["p_holm"] < 0.05:
        difference = f"**{difference}**"
    return [
        f"`{cell['algo']}`, fine-tuned" if cell["metric"].startswith("finetuned") else f"`{cell['algo']}`",
        score,
        difference,
        f"{100 * late_gain(finished, cell['metric']):+.1f}",
        tuned_values(runs, finished.iloc[0]),
        f"{(finished['bytes/up'] + finished['bytes/down']).mean() / 1e6:.3g}",
        f"{finished['simulated/seconds'].mean():.0f}",
    ]


def print_table(family: Family, folder: Path) -> None:
    """The methods that have finished, in the order of their validation scores."""
    baseline = next(iter(family.methods))
    table = fl.load_table(folder, rows="algo", columns=[], baseline=baseline).dropna(subset="test_mean")
    headings = ["`algo`", "Accuracy", "Lead", "Late gain", "Rate, key", "MB", "Simulated s"]
    print(f"\n## {folder.name}\n\n| {' | '.join(headings)} |\n|---|--:|--:|--:|---|--:|--:|")
    for _, cell in table.sort_values("val_mean", ascending=False).iterrows():
        print(f"| {' | '.join(table_row(cell, fl.load_results(folder / cell['algo'])))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="FAMILY/METHOD", default=["*"], help="* is a wildcard")
    parser.add_argument("--output", type=Path, default=Path("outputs/leaderboard"), help="where the runs lie")
    parser.add_argument("--show", action="store_true", help="print what has finished, and train nothing")
    options = parser.parse_args()
    names = [f"{name}/{algo}" for name, family in FAMILIES.items() for algo in family.methods]
    for pattern in options.only:
        if not fnmatch.filter(names, pattern):
            parser.error(f"{pattern} matches no method. Write, for example, global/fedavg or 'personal/*'.")
    chosen = {name for pattern in options.only for name in fnmatch.filter(names, pattern)}
    for name, family in FAMILIES.items():
        methods = [algo for algo in family.methods if f"{name}/{algo}" in chosen]
        if not options.show:
            for algo in methods:
                train(family, algo, options.output / name / algo)
        if methods and (options.output / name / next(iter(family.methods))).exists():
            print_table(family, options.output / name)


if __name__ == "__main__":
    main()
