"""On the accelerator at hand: the agreement and resume tests, then our time against the plain loop's. No download."""

import argparse
import contextlib
import io
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import contenders
import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from workloads import IMAGES, WORKLOADS, Workload, command, exported

TESTS = ["tests/devices", "tests/engines/test_agreement.py"]
ROWS = {name: WORKLOADS[name] for name in ("niid", "cnn", "dropout_cnn", "2nn_momentum", "linear", "mlp", "lenet")}
ROWS = {name: replace(each, rounds=40 if name == "linear" else 8) for name, each in ROWS.items()} | {
    "resnet18": Workload(f"{IMAGES} partition.clients=200 model=resnet18 local.batch_size=32 optimizer.lr=0.01", 5, 1),
    "lstm_lm": WORKLOADS["lstm_lm"],
    "sweep": Workload(f"-m {WORKLOADS['niid'].overrides} optimizer.lr=0.01,0.02,0.03 seed=0,1", 10, 1),
}


def made_up_images(file: Path) -> str:
    """Write a set of Fashion-MNIST's size and shape, each class a blocky pattern under noise. Gives its overrides."""
    rng = np.random.default_rng(0)
    patterns, labels = np.kron(rng.integers(0, 2, (10, 1, 4, 4)), np.ones((7, 7))), rng.integers(0, 10, 70_000)
    x = (100 * patterns).astype(np.uint8)[labels] + rng.integers(0, 156, (len(labels), 1, 28, 28), np.uint8)
    np.savez(file, x_train=x[:60_000], y_train=labels[:60_000], x_test=x[60_000:], y_test=labels[60_000:])
    return f"data=arrays data.path={file}"


def timed(workload: Workload, words: list[str], device: str) -> str:
    """A row of the table. Each side runs once to warm up; ours then twice, and the slower plain loop once."""
    ours, theirs = command(workload, words), exported(workload, words)
    theirs = tree_map_only(torch.Tensor, lambda each: each.to(device), theirs)
    with contextlib.redirect_stdout(io.StringIO()):
        trials = [contenders.product(ours, 0, rounds) for rounds in (1, workload.rounds, workload.rounds)][1:]
    plain = [contenders.plain(theirs, 1, rounds) for rounds in (1, workload.rounds)][1]
    seconds = statistics.mean(trial[0] for trial in trials)
    times = " | ".join(f"{1000 * each / workload.rounds:,.1f}" for each in (seconds, plain[0]))
    return f"{times} | {plain[0] / seconds:.1f}× | {trials[0][1]:.2f}, {plain[1]:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tests", *ROWS], default=["tests", *ROWS])
    only = parser.parse_args().only
    if not (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        print("torch finds no accelerator here, so nothing was checked.")
        return 1
    device, failed = accelerator.type, 0
    if "tests" in only and device != "cuda":
        print(f"The tests need float64 and CUDA's counters, so they are not run on {device}.")
    elif "tests" in only:
        environment = os.environ | {"FL_EXPERIMENTS_TEST_DEVICE": device}
        failed = subprocess.call([sys.executable, "-m", "pytest", "-q", *TESTS], env=environment)

    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} {device}"
    print(
        f"\n| Workload, on one {name}, torch {torch.__version__} | Ours, ms a round | Plain loop | Ratio | Accuracies |"
    )
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        images = made_up_images(Path(scratch, "images.npz"))
        for row in (row for row in ROWS if row in only):
            print(
                f"| `{row}` | {timed(ROWS[row], ROWS[row].words(Path(scratch), device, images), device)} |", flush=True
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
