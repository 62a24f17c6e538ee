"""On the accelerator at hand: the device tests, then our time against the plain loop's. Only `lora` downloads."""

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
import torch
from torch.utils._pytree import tree_map_only
from workloads import COLOURED, IMAGES, WORKLOADS, Workload, command, exported, made_up_images

TESTS = ["tests/devices", "tests/engines/test_agreement.py"]
NAMES = "niid cnn dropout_cnn 2nn_momentum linear mlp lenet lstm_lm vit lstm gru cnn_bn resnet20_bn resnet18_gn"
ROWS = {
    name: replace(WORKLOADS[name], rounds=40 if name == "linear" else 8, others_rounds=None) for name in NAMES.split()
} | {
    "lora": WORKLOADS["lora"],
    "resnet18": Workload(f"{IMAGES} partition.clients=200 model=resnet18 local.batch_size=32 optimizer.lr=0.01", 5, 1),
    "sweep": Workload(f"-m {WORKLOADS['niid'].overrides} optimizer.lr=0.01,0.02,0.03 seed=0,1", 10, 1),
    # The settings of pfl's benchmark on CIFAR-10, and of FL-Simulator's without its weight decay and clipping.
    "pfl_cifar": Workload(
        f"{COLOURED} model=pfl_cnn partition.clients=1000 clients_per_round=50 optimizer.lr=0.1",
        rounds=10,
        target=1,
        coloured_rows=50_000,
    ),
    "fl_simulator": Workload(
        f"{COLOURED} model=resnet model.depth=18 model.norm=group model.stem=imagenet partition.clients=100 "
        "clients_per_round=10 local.epochs=5 local.batch_size=50 optimizer.lr=0.01",
        rounds=2,
        target=1,
        coloured_rows=50_000,
    ),
}
ROWS |= {
    f"{name}_compiled": replace(ROWS[name], overrides=f"{ROWS[name].overrides} engine.compile=true")
    for name in ("niid", "vit", "pfl_cifar")
}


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
        made_up_images(file := Path(scratch, "images.npz"), (1, 28, 28), 60_000, 10_000)
        images = f"data=arrays data.path={file}"
        for row in (row for row in ROWS if row in only):
            print(
                f"| `{row}` | {timed(ROWS[row], ROWS[row].words(Path(scratch), device, images), device)} |", flush=True
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
