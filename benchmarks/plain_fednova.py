"""NIID-Bench's FedNova on Flower's pairs of classes, in plain PyTorch. It prints each round's test accuracy.

It shares no code with the package, so it tells a mistake of ours from a property of the protocol.
"""

import argparse
import gzip
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from networks import LeNet
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

SECOND_CLASSES = (7, 6, 4, 4, 8, 0, 2, 0, 5, 7)
"""Client k has the class k and this one."""
MOMENTUM = 0.9


def read(split: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> Tensor:
        path = Path(os.environ["FL_EXPERIMENTS_FASHION_MNIST"], f"{split}-{name}-ubyte.gz")
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))

    return values("images-idx3", 16).view(-1, 1, 28, 28) / 255, values("labels-idx1", 8).long()


def rows_by_client(labels: Tensor) -> list[Tensor]:
    shares: list[list[Tensor]] = [[] for _ in SECOND_CLASSES]
    for label in range(10):
        owners = [client for client, second in enumerate(SECOND_CLASSES) if label in (client, second)]
        rows = (labels == label).nonzero()[:, 0]
        for owner, share in zip(owners, rows[torch.randperm(len(rows))].tensor_split(len(owners)), strict=True):
            shares[owner].append(share)
    return [torch.cat(own) for own in shares]


def train(model: LeNet, images: Tensor, labels: Tensor) -> float:
    """Ten epochs. Returns FedNova's effective number of steps."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01, MOMENTUM, weight_decay=1e-5, fused=True)
    batches = [batch for _ in range(10) for batch in torch.randperm(len(labels)).split(64)]
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return sum((1 - MOMENTUM**step) / (1 - MOMENTUM) for step in range(1, len(batches) + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args().seed)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # arithmetic on tiny values is slow
    images, labels = read("train")
    test_images, test_labels = read("t10k")
    clients = rows_by_client(labels)
    model = LeNet()
    weights = parameters_to_vector(model.parameters()).detach()
    for round in range(1, 51):
        mean_gradient = torch.zeros_like(weights)
        mean_steps = 0.0
        for rows in clients:
            vector_to_parameters(weights.clone(), model.parameters())
            steps = train(model, images[rows], labels[rows])
            share = len(rows) / len(labels)
            mean_gradient += share * (weights - parameters_to_vector(model.parameters()).detach()) / steps
            mean_steps += share * steps
        weights = weights - mean_steps * mean_gradient
        vector_to_parameters(weights.clone(), model.parameters())
        with torch.no_grad():
            print(round, f"{100 * (model(test_images).argmax(1) == test_labels).float().mean():.2f}", flush=True)


if __name__ == "__main__":
    main()
