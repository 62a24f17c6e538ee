"""Writes the small data sets of docs/studies.md to the working folder.

python benchmarks/pretrained_data.py BANKING77_FOLDER [FASHION_MNIST_FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from fl_experiments.data.sources.mnist import fashion_mnist


def write_intents(folder: Path) -> None:
    """A customer's message as the prompt, and its intent in words as the response."""
    for split, count in (("train", 400), ("test", 100)):
        rows = pd.read_csv(folder / f"{split}.csv").sample(count, random_state=0)
        pairs = {"prompt": "Name the intent: " + rows["text"], "response": rows["category"].str.replace("_", " ")}
        pd.DataFrame(pairs).to_csv(f"intents_{split}.csv", index=False)


def write_five_intents(folder: Path) -> None:
    """The same for five intents: 40 training and 20 test messages of each, and every fifth test prompt."""
    intents = ["card_arrival", "exchange_rate", "change_pin", "terminate_account", "request_refund"]
    seen: set[str] = set()
    for split, count in (("train", 40), ("test", 20)):
        rows = pd.read_csv(folder / f"{split}.csv")
        letters = rows["text"].str.lower().str.replace(r"\W", "", regex=True)  # a few messages stand in both files
        rows = rows[rows["category"].isin(intents) & ~letters.isin(seen)]
        rows = rows.groupby("category").sample(count, random_state=0)
        seen |= set(letters)
        pairs = {"prompt": "Name the intent: " + rows["text"], "response": rows["category"].str.replace("_", " ")}
        pd.DataFrame(pairs).to_csv(f"five_{split}.csv", index=False)
    pd.read_csv("five_test.csv")[["prompt"]][::5].to_csv("five_prompts.csv", index=False)


def write_garments(folder: Path) -> None:
    """The first 3,000 training images and the first 1,000 test images."""
    rows, _ = fashion_mnist(folder).encode(np.zeros(0), np.zeros(0))
    arrays = {}
    for split, index in (("train", np.arange(3_000)), ("test", 60_000 + np.arange(1_000))):
        batch = rows.take(index)
        arrays |= {f"x_{split}": (batch["x"] * 255).round().byte().numpy(), f"y_{split}": batch["y"].numpy()}
    np.savez_compressed("garments.npz", **arrays)


if __name__ == "__main__":
    write_intents(Path(sys.argv[1]))
    write_five_intents(Path(sys.argv[1]))
    if len(sys.argv) > 2:
        write_garments(Path(sys.argv[2]))
