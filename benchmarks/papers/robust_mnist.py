"""What is particular to the experiment of Karimireddy, He and Jaggi (ICLR 2022) on robust aggregators."""

from dataclasses import replace

import numpy as np
import torch
from mnist_rows import read_mnist
from torch import Tensor, nn

from fl_experiments import Dataset, from_tensors

HONEST = 20
FAULTY = 5


def sorted_and_attackers(path: str | None) -> Dataset:
    """The first 20 clients divide the training rows, sorted by digit. The last 5 have a random twentieth each."""
    images, digits, is_test = read_mnist(path)
    train = np.flatnonzero(~is_test)
    share = len(train) // HONEST
    honest = train[np.argsort(digits[train], kind="stable")]
    rows = np.concatenate([honest, np.random.default_rng(0).permutation(train)[: FAULTY * share]])
    test = images[is_test], digits[is_test]
    dataset = from_tensors(images[rows], digits[rows], client=np.arange(len(rows)) // share, test=test)
    return replace(dataset, is_published=True)


def network() -> nn.Module:
    """The authors' CNN, which has no ReLU after its second convolution."""
    body = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.Dropout2d(0.25)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))


def authors_krum(updates: Tensor) -> Tensor:
    """The upload whose distances to its nearest others have the least sum of fourth powers. Krum has squares."""
    distances = torch.cdist(updates.double(), updates.double())
    neighbours = len(updates) - FAULTY - 2
    nearest = distances.sort(1).values[:, 1 : neighbours + 1]
    return updates[nearest.pow(4).sum(1).argmin()]
