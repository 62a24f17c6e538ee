"""The published protocols that `reproduce.py` runs: each one's settings, how it is scored, and the published figures.

A study's common settings are its experiment file. A cell is one sweep over seeds, with a few overrides of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

Score = Callable[[pd.DataFrame], float]
"""From one run's metrics, indexed by round, to the figure that its source publishes."""


@dataclass(frozen=True)
class Figure:
    name: str
    published: str
    score: Score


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


def pfllib() -> Study:
    """Where PFLlib's code differs from a method's defaults here, the cell has PFLlib's settings."""
    cells = []
    for name, algo, published, own in [
        ("FedAvg", "fedavg", "85.85", ""),
        ("FedPer", "fedper", "97.44", ""),
        ("FedRoD", "fedrod", "97.52", ""),
        ("FedProto", "fedproto", "97.40", "algo.predict=all_prototypes"),
        ("FedRep", "fedrep", "97.56", "algo.head_epochs=1"),
        ("Ditto", "ditto", "97.47", ""),
        ("APFL", "apfl", "97.25", "algo.alpha=1 algo.adaptive=true algo.alpha_steps=null"),
        ("Per-FedAvg", "per_fedavg", "95.10", "algo.alpha=0.005"),
        ("FedBABU", "fedbabu", "97.46", "eval.every=2000"),  # Each evaluation fine-tunes for ten epochs.
        ("pFedMe", "pfedme", "97.25", ""),
    ]:
        figure = Figure(name, published, best("test/accuracy" if algo == "fedavg" else "test/personal/accuracy"))
        overrides = f"experiment=pfllib algo={algo} {own}"
        cells.append(Cell(algo, overrides, (figure,), seeds=1, rounds=2000, shortened_to=2))
    return Study(cells)


def niid_bench() -> Study:
    methods = {"FedAvg": "", "FedProx": "algo=fedprox algo.mu=0.01", "FedNova": "algo=fednova"}
    cells = []
    for folder, split, partition, *published in [
        ("dirichlet", "Dirichlet(0.5)", "", "88.09 ± 0.29", "88.15 ± 0.42", "88.22 ± 0.12"),
        ("iid", "IID", "partition=iid", "89.23 ± 0.45", "89.42 ± 0.09", "89.36 ± 0.09"),
        ("classes", "2 classes a client", "partition=classes", "78.10 ± 2.51", "78.05 ± 0.99", "71.67 ± 2.34"),
    ]:
        for (name, own), theirs in zip(methods.items(), published, strict=True):
            figure, seeds = Figure(f"{split}, {name}", theirs, best()), 1 if partition or own else 3
            overrides = f"experiment=niid_bench {partition} {own}"
            cells.append(Cell(f"{folder}_{name.lower()}", overrides, (figure,), seeds, rounds=50))
    return Study(cells)


STUDIES = {each.__name__: each() for each in (fedprox, heart, power_of_choice, dp_sgd, pfl_moe, pfllib, niid_bench)}
"""The quick ones come first."""

ACCOUNTS = [
    # The noise, the sampling rate, the steps and δ; then the published ε of each accountant.
    (1.5, 0.04, 2_250, 1e-5, {"rdp": "7.3291", "pld": "6.769"}),
    (1.3, 0.0025, 6_000, 1e-5, {"rdp": "0.7242", "pld": "0.640"}),
    (1.0, 0.001, 30_000, 1e-7, {"rdp": "1.4155", "pld": "1.098"}),
]
