"""The published protocols that `reproduce.py` runs: each one's settings, how it is scored, and the published figures.

A study's common settings are its experiment file. A cell is one sweep over seeds, with a few overrides of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

PAPERS = Path(__file__).parent / "papers"
"""The experiments that need code of their own, with that code."""

Score = Callable[[pd.DataFrame], float]
"""From one run's metrics, indexed by round, to the figure that its source publishes."""


@dataclass(frozen=True)
class Figure:
    name: str
    published: str
    score: Score
    decimals: int = 2


@dataclass(frozen=True)
class Cell:
    folder: str
    overrides: str
    figures: tuple[Figure, ...]
    seeds: int
    rounds: int
    """The published length."""
    shortened_to: int | None = None


@dataclass(frozen=True)
class Study:
    cells: list[Cell]
    data_variable: str | None = "FL_EXPERIMENTS_FASHION_MNIST"
    """The environment variable that names the data's folder."""
    data_file: str = ""
    config_dir: Path | None = None


def last(metric: str = "test/accuracy", rounds: int = 1) -> Score:
    return lambda metrics: 100 * metrics[metric].tail(rounds).mean()


def best(metric: str = "test/accuracy") -> Score:
    """The best round on test data. That flatters a method, and is used only where the source does the same."""
    return lambda metrics: 100 * metrics[metric].max()


def rounds_to(accuracy: float) -> Score:
    return lambda metrics: metrics.index[metrics["test/accuracy"] >= accuracy].to_series().min()


def fedprox() -> Study:
    common = "experiment=fedprox_synthetic stragglers.fraction=0.9"
    methods = [
        ("mu_1", "FedProx, mu 1", "first", "algo=fedprox algo.mu=1"),
        ("mu_0", "FedProx, mu 0", "second", "algo=fedprox algo.mu=0"),
        ("fedavg", "FedAvg, stragglers dropped", "third", "stragglers.keep=false"),
    ]
    cells = [
        Cell(folder, f"{common} {own}", (Figure(name, place, last(rounds=20)),), seeds=3, rounds=200)
        for folder, name, place, own in methods
    ]
    return Study(cells, data_variable=None)


def heart() -> Study:
    def adaptive(option: str, rate: float, server_rate: float) -> str:
        momentum = "beta=0.9" if option == "fedadagrad" else "betas=[0.9,0.999]"
        server = " ".join(f"server_optimizer.{key}" for key in (f"lr={server_rate}", "tau=1e-8", momentum))
        return f"optimizer.lr={rate} server_optimizer={option} {server}"

    methods = [
        ("FedAvg", "74.8 ± 2.7", 15, ""),
        ("FedProx", "74.8 ± 2.7", 15, "algo=fedprox algo.mu=0.01"),
        ("SCAFFOLD", "74.8 ± 2.7", 15, "algo=scaffold"),
        ("FedAdam", "77.9 ± 1.5", 15, adaptive("fedadam", 0.01, 0.01)),
        ("FedYogi", "77.9 ± 1.5", 15, adaptive("fedyogi", 0.003162, 0.01)),
        ("FedAdagrad", "77.9 ± 1.5", 15, adaptive("fedadagrad", 0.003162, 0.316228)),
        ("Centralized", "79.5 ± 0.3", 50, "algo=centralized optimizer=adam local.steps=null data.scale=pooled"),
    ]
    cells = [
        Cell(name.lower(), f"experiment=flamby_heart {own}", (Figure(name, published, last()),), seeds=5, rounds=rounds)
        for name, published, rounds, own in methods
    ]
    return Study(cells, "FL_EXPERIMENTS_DATA", "heart.csv")


def power_of_choice() -> Study:
    cells = []
    for alpha, folder, name, own, reached, final in [
        (2, "random", "random", "sampler=by_size", "91", "68.2"),
        (2, "6", "6 candidates", "sampler.candidates=6", "51", "72.4"),
        (2, "15", "15 candidates", "sampler.candidates=15", "49", "72.8"),
        (0.3, "random", "random", "sampler=by_size", "86", "69.7"),
        (0.3, "6", "6 candidates", "sampler.candidates=6", "48", "71.4"),
        (0.3, "15", "15 candidates", "sampler.candidates=15", "67", "68.4"),
    ]:
        figures = (
            Figure(f"Dirichlet({alpha}), {name}: rounds to 60%", reached, rounds_to(0.6)),
            Figure(f"Dirichlet({alpha}), {name}: last 20 rounds", final, last(rounds=20)),
        )
        overrides = f"experiment=power_of_choice partition.alpha={alpha} {own}"
        cells.append(Cell(f"alpha_{alpha}_{folder}", overrides, figures, seeds=1, rounds=400))
    return Study(cells)


def dp_sgd() -> Study:
    figures = (
        Figure("Accuracy", "86.0", last()),
        Figure("Epsilon", "3", lambda metrics: metrics["privacy/epsilon"].iloc[-1]),
    )
    return Study([Cell("dp_sgd", "experiment=dp_sgd", figures, seeds=1, rounds=40)])


def pfl_moe() -> Study:
    alone = (Figure("Local", "84.87", last("test/personal/accuracy")),)
    together = Figure("FedAvg", "90.0", last()), Figure("Fine-tuned", "92.84", last("test/finetuned/accuracy"))
    return Study(
        [
            Cell("local", "experiment=pfl_moe_local", alone, seeds=1, rounds=10, shortened_to=3),
            Cell("fedavg", "experiment=pfl_moe", together, seeds=1, rounds=1000, shortened_to=100),
        ]
    )


def pfedme() -> Study:
    figures = (
        Figure("Personal accuracy", "94.54", last("test/personal/accuracy")),
        Figure("Personal training loss", "0.195", lambda metrics: metrics["train/personal_loss"].iloc[-1], decimals=3),
    )
    cells = [
        Cell(folder, f"experiment=pfedme_mnist data.overlapping={folder == 'overlapping'}", figures, 1, rounds=800)
        for folder in ("overlapping", "disjoint")
    ]
    return Study(cells, "FL_EXPERIMENTS_DATA", "mnist", PAPERS)


def heterofl() -> Study:
    """A cell is named after the paper's letters for its rates: c is 1/4, d is 1/8 and e is 1/16."""
    iid = []
    skewed = []
    for letters, name, rate, widths, accuracy, skewed_accuracy, local in [
        ("e", "1/16", 0.0625, "1", "98.46", "96.5", "99.53"),
        ("d", "1/8", 0.125, "1", "99.07", "97.58", "99.77"),
        ("de", "1/8 and 1/16", 0.125, "1,0.5", "99.12", "97.33", "99.65"),
        ("cde", "1/4, 1/8 and 1/16", 0.25, "1,0.5,0.25", "99.28", "97.27", "99.69"),
    ]:
        own = f"model.rate={rate} algo.widths=[{widths}]"
        figures = (Figure(f"IID, {name}", accuracy, last()),)
        iid.append(Cell(f"iid_{letters}", f"experiment=heterofl_mnist {own}", figures, seeds=1, rounds=200))
        figures = (
            Figure(f"2 classes a client, {name}: global", skewed_accuracy, last()),
            Figure(f"2 classes a client, {name}: local", local, last("test/personal/accuracy")),
        )
        overrides = f"experiment=heterofl_mnist_two_classes {own}"
        skewed.append(Cell(f"classes_{letters}", overrides, figures, seeds=1, rounds=400))
    return Study(iid + skewed, "FL_EXPERIMENTS_DATA", "mnist", PAPERS)


def robust() -> Study:
    # The source aggregates gradients, so its radius of 10 and its smoothing of 0.1 are multiplied by the rate.
    rules = [
        ("centered_clip", "centred clipping", "aggregator.radius=0.1"),
        ("geometric_median", "geometric median", "aggregator.smoothing=0.001"),
        ("median", "median", ""),
        ("krum", "Krum", "aggregator.keep=1"),
        ("authors_krum", "the authors' Krum", ""),
    ]
    attacks = [
        ("ipm", "IPM", "faults.scale=0.1"),
        ("label_flip", "Flipped labels", ""),
        ("alie", "ALIE", ""),
    ]
    published = {  # For each rule in turn. Both kinds of Krum are set beside the last.
        ("ipm", "none"): ("92.3 ± 0.2", "16.3 ± 11.1", "49.8 ± 5.5", "36.6 ± 2.3"),
        ("ipm", "bucketing"): ("93.0 ± 0.3", "90.9 ± 0.5", "65.4 ± 7.3", "55.6 ± 0.9"),
        ("label_flip", "none"): ("91.8 ± 0.8", "91.1 ± 0.9", "33.5 ± 10.4", "1.0 ± 0.1"),
        ("label_flip", "bucketing"): ("92.5 ± 0.3", "92.2 ± 0.5", "52.4 ± 9.9", "23.1 ± 2.5"),
        ("alie", "none"): ("91.5 ± 0.4", "63.1 ± 45.9", "75.3 ± 13.4", "77.3 ± 5.7"),
        ("alie", "bucketing"): ("91.9 ± 0.4", "91.7 ± 0.3", "89.0 ± 0.3", "62.7 ± 45.8"),
    }
    cells = []
    for kind, attack, of_attack in attacks:
        for column, (aggregator, rule, of_rule) in zip((0, 1, 2, 3, 3), rules, strict=True):
            for mixing, suffix, remark in (("none", "", ""), ("bucketing", "_bucketing", ", bucketing")):
                figure = Figure(f"{attack}, {rule}{remark}", published[kind, mixing][column], last())
                defence = f"aggregator={aggregator} {of_rule} mixing={mixing}"
                overrides = f"experiment=robust_mnist faults.kind={kind} {of_attack} {defence}"
                cells.append(Cell(f"{kind}_{aggregator}{suffix}", overrides, (figure,), seeds=1, rounds=600))
    return Study(cells, "FL_EXPERIMENTS_DATA", "mnist", PAPERS)


def niid_bench() -> Study:
    methods = {"FedAvg": "", "FedProx": "algo=fedprox algo.mu=0.01", "FedNova": "algo=fednova"}
    two_classes = "78.10 ± 2.51", "78.05 ± 0.99", "71.67 ± 2.34"
    cells = []
    for folder, split, partition, *published in [
        ("dirichlet", "Dirichlet(0.5)", "", "88.09 ± 0.29", "88.15 ± 0.42", "88.22 ± 0.12"),
        ("iid", "IID", "partition=iid", "89.23 ± 0.45", "89.42 ± 0.09", "89.36 ± 0.09"),
        ("classes", "2 classes a client", "partition=classes", *two_classes),
        ("pairs", "Flower's pairs of classes", "partition=flower_pairs", *two_classes),
    ]:
        for (name, own), theirs in zip(methods.items(), published, strict=True):
            figure, seeds = Figure(f"{split}, {name}", theirs, best()), 1 if partition or own else 3
            overrides = f"experiment=niid_bench {partition} {own}"
            cells.append(Cell(f"{folder}_{name.lower()}", overrides, (figure,), seeds, rounds=50))
    return Study(cells, config_dir=PAPERS)


STUDIES = {
    each.__name__: each()
    for each in (fedprox, heart, power_of_choice, dp_sgd, pfedme, pfl_moe, niid_bench, robust, heterofl)
}
"""The quick ones come first."""

ACCOUNTS = [
    # The noise, the sampling rate, the steps and δ; then the published ε of each accountant.
    (1.5, 0.04, 2_250, 1e-5, {"rdp": "7.3291", "pld": "6.769"}),
    (1.3, 0.0025, 6_000, 1e-5, {"rdp": "0.7242", "pld": "0.640"}),
    (1.0, 0.001, 30_000, 1e-7, {"rdp": "1.4155", "pld": "1.098"}),
]

SLICES = [
    # HeteroFL's rates, and the published mean number of parameters of a client's model.
    ("1", "1,556,874"),
    ("1/2", "391,370"),
    ("1/4", "98,922"),
    ("1/8", "25,274"),
    ("1/16", "6,594"),
    ("1/8 1/16", "15,934"),
    ("1/4 1/8 1/16", "43,596.5"),
]
