"""The operations and the waits of a round on an accelerator, and the peak memory of ResNet-18 with FedBN.

It runs on the tests' stand-in device, or with --device cuda on a GPU.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

WORKLOADS = {
    "The default": "",
    "FedProx": "algo=fedprox",
    "SCAFFOLD": "algo=scaffold",
    "FedBN": "algo=fedbn model.norm=batch",
    "Adam, CNN, augmented": "optimizer=adam model=cnn model.hidden=[32] augment.pad=1 augment.subtract_mean=true",
    "Central privacy": "privacy=central",
    "The loop engine": "engine=loop",
    "LSTM, labelled steps": "data=sequences data.path={folder}/steps.csv data.sequence=trial data.label=state "
    "partition.clients=4",
    "LSTM, language": "data=text data.path={folder}/lines.csv data.client=role data.text=text model=lstm_lm",
}


def write_sequences(folder: Path) -> None:
    steps = [f"t{trial},{(trial * step) % 7},{'xy'[step % 2]}" for trial in range(100) for step in range(3 + trial % 5)]
    (folder / "steps.csv").write_text("\n".join(["trial,a,state", *steps]))
    lines = [f"r{number % 4},{'to be or not'[: 4 + number % 8]}." for number in range(100)]
    (folder / "lines.csv").write_text("\n".join(["role,text", *lines]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["standin", "cuda"], default="standin")
    parser.add_argument("--lines", action="store_true", help="also print the lines of the package that wait")
    parser.add_argument("--limit", type=float, default=8, help="the GiB that ResNet-18 may take")
    options = parser.parse_args()
    os.environ["FL_EXPERIMENTS_TEST_DEVICE"] = options.device
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.devices.workloads import counts_of_a_round, peaks_of_resnet_with_fedbn

    print("| One round | Operations in training | Waits | Operations in evaluation | Waits |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_sequences(Path(folder))
        for name, overrides in WORKLOADS.items():
            phases = counts_of_a_round(overrides.format(folder=folder))
            print(f"| {name} |", *(f"{each.operations:,} | {each.waits.total()} |" for each in phases), flush=True)
            for each in phases if options.lines else ():
                print("   ", dict(each.waits))
    training, both = peaks_of_resnet_with_fedbn(int(options.limit * 2**30))
    print(f"\nResNet-18 with FedBN, within {options.limit:g} GiB: a peak of {training / 2**30:.2f} GiB in training,")
    print(f"and of {both / 2**30:.2f} GiB with its evaluation.")


if __name__ == "__main__":
    main()
