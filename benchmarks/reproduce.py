"""Runs published protocols, and prints our figures beside the published ones.

Each cell is a sweep in OUTPUT/STUDY/CELL. Ctrl-C writes checkpoints, and the same command then goes on from them.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from papers.heterofl_mnist import conv
from protocols import ACCOUNTS, SLICES, STUDIES, Cell, Study

import fl_experiments as fl
from fl_experiments.app.config.overrides import quoted
from fl_experiments.models.narrowing import narrowed
from fl_experiments.parts.privacy.accountant import epsilon_after


class Line(NamedTuple):
    cell: str
    figure: str
    ours: str
    published: str
    remark: str


def stored_runs(folder: Path) -> pd.DataFrame:
    """A row for each run in a cell's folder."""
    if not any(folder.glob("*/result.json")):
        return pd.DataFrame(columns=["folder", "status", "seed", "rounds", "rounds_done"])
    return fl.load_results(folder)


def train(study: Study, cell: Cell, folder: Path, options: argparse.Namespace) -> bool:
    """Run the cell's missing seeds and rounds, and tell whether a job failed. A folder of other settings is refused."""
    rounds = cell.rounds if options.full else cell.shortened_to or cell.rounds
    rounds = int(max([rounds, *stored_runs(folder)["rounds"]]))  # What --full began is never cut short.
    seeds = options.seeds or cell.seeds
    overrides = [*cell.overrides.split(), f"rounds={rounds}", f"seed=range({seeds})", "device.threads=1"]
    if study.data_variable:
        if not (data := os.environ.get(study.data_variable)):
            wanted = study.data_file or "Fashion-MNIST"
            print(f"{folder} is skipped. Set {study.data_variable} to the folder of {wanted}.", file=sys.stderr)
            return False
        overrides.append(f"data.path={quoted(str(Path(data, study.data_file)))}")
    with redirect_stdout(sys.stderr):  # The standard output is for the figures.
        return "failed" in set(fl.sweep(*overrides, folder=folder, config_dir=study.config_dir).runs["status"])


def cell_lines(name: str, cell: Cell, folder: Path) -> Iterator[Line]:
    """The figures of the seeds that have finished. Of several lengths, only the longest counts."""
    runs = stored_runs(folder)
    finished = runs[runs["status"] == "finished"]
    rounds = finished["rounds_done"].max()
    finished = finished[finished["rounds_done"] == rounds].sort_values("seed")
    metrics = [fl.load_metrics(each).set_index("round") for each in finished["folder"]]
    remarks = [f"SHORTENED to {rounds:.0f} of {cell.rounds} rounds"] if rounds < cell.rounds else []
    remarks += [
        f"seed {run.seed} left out ({run.status}, of {run.rounds} rounds)"
        for run in runs.drop(finished.index).itertuples()
    ]
    for figure in cell.figures:
        if not metrics:
            yield Line(name, figure.name, "-", figure.published, "; ".join(remarks) or "not run")
            continue
        scores = pd.Series([figure.score(each) for each in metrics], finished["seed"], dtype=float)
        form = f".{figure.decimals}f"
        ours = f"{scores.mean(skipna=False):{form}}" + f" ± {scores.std(skipna=False):{form}}" * (len(scores) > 1)
        by_seed = ", ".join(f"{seed}: {score:{form}}" for seed, score in scores.items())
        yield Line(name, figure.name, ours, figure.published, "; ".join([f"seed {by_seed}", *remarks]))


def accounting_lines() -> Iterator[Line]:
    for noise, rate, steps, delta, published in ACCOUNTS:
        for method, theirs in published.items():
            figure = f"Noise {noise}, rate {rate}, {steps} steps: {method} epsilon"
            try:
                ours, remark = f"{epsilon_after(((rate, steps),), noise, delta, method):.4f}", ""
            except fl.InputError as missing_extra:
                ours, remark = "-", str(missing_extra)
            yield Line("accounting", figure, ours, theirs, remark)


def slice_lines() -> Iterator[Line]:
    full = conv(1).eval()

    def parameters(rate: str) -> int:
        narrow = narrowed(full, full[-1], float(Fraction(rate)), True, lambda module: module(torch.ones(2, 1, 28, 28)))
        return sum(each.numel() for each in narrow.parameters())

    for rates, published in SLICES:
        mean = pd.Series(map(parameters, rates.split())).mean().round(1)
        yield Line("heterofl_sizes", f"Parameters at {rates}", f"{mean:,.10g}", published, "")


WITHOUT_TRAINING = {"accounting": accounting_lines, "heterofl_sizes": slice_lines}


def print_table(lines: list[Line]) -> None:
    rows = [Line("Cell", "Figure", "Ours", "Published", "By seed"), *lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    studies = ", ".join([*WITHOUT_TRAINING, *STUDIES])
    about = f"studies ({studies}), or cells such as niid_bench/iid_fedavg; * is a wildcard"
    parser.add_argument("--only", nargs="+", metavar="NAME", default=["*"], help=about)
    parser.add_argument("--output", type=Path, default=Path("outputs/reproduce"), help="where the runs lie")
    parser.add_argument("--show", action="store_true", help="print what has finished, and train nothing")
    parser.add_argument("--full", action="store_true", help="carry the shortened protocols on to their full length")
    parser.add_argument("--seeds", type=int, metavar="N", help="run the seeds 0 to N - 1 in every cell")
    options = parser.parse_args()
    if options.seeds is not None and options.seeds < 1:
        parser.error("--seeds must be at least 1")

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or name.partition("/")[0] == pattern

    cells = {f"{name}/{cell.folder}": (study, cell) for name, study in STUDIES.items() for cell in study.cells}
    for pattern in options.only:
        if not any(matches(name, pattern) for name in (*WITHOUT_TRAINING, *cells)):
            parser.error(f"{pattern} is no study or cell. --show lists them.")
    chosen = [name for name in (*WITHOUT_TRAINING, *cells) if any(matches(name, pattern) for pattern in options.only)]

    code, trained = 0, [name for name in chosen if name in cells]
    for name in [] if options.show else trained:
        try:
            if train(*cells[name], options.output / name, options):
                code = 1
        except fl.InputError as error:
            print(f"{name} is skipped: {error}", file=sys.stderr)
            code = 2
        except KeyboardInterrupt:
            print("Stopped. Repeat the command to go on.", file=sys.stderr)
            code = 130
            break
    lines = [line for name in chosen if name in WITHOUT_TRAINING for line in WITHOUT_TRAINING[name]()]
    print_table(lines + [line for name in trained for line in cell_lines(name, cells[name][1], options.output / name)])
    return code


if __name__ == "__main__":
    sys.exit(main())
