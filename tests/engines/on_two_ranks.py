"""What test_distributed.py runs on each of two ranks."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from fl_experiments import run
from fl_experiments.algorithms import FedAvg, Upload
from fl_experiments.algorithms.personal.ditto import Ditto
from fl_experiments.engines import machine


@dataclass(frozen=True)
class FailsOnRank1(FedAvg):
    def train(self, clients, server):
        if os.environ.get("RANK") == "1" and server.round == 2:
            raise ValueError("a fault of this rank alone")
        return clients.fit(server.weights)


@dataclass(frozen=True)
class SendingItsLoss(FedAvg):
    """A rank without clients never sees this upload, but needs it in `combine`."""

    def declared_uploads(self, context):
        return [Upload("loss", (1,), exact=True)]

    def train(self, clients, server):
        trained = clients.fit(server.weights)
        return replace(trained, uploads={"loss": trained.mean()[:, None]})

    def combine(self, server, means, participation):
        return means["update"] / means["loss"], {}


@dataclass(frozen=True)
class ShortOfMemoryOnRank1(Ditto):
    """Rank 1 lowers its block, and the ranks must stay in step, also while they score the personal models."""

    lam: float = 0.1

    def train(self, clients, server):
        if os.environ.get("RANK") == "1" and len(clients) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return super().train(clients, server)


def never_pickled(tensor, protocol):
    raise AssertionError("A tensor was pickled.")


def written():
    """The bytes that this process has written. Those of rank 1 all go to rank 0. Only Linux counts them."""
    return psutil.Process().io_counters().write_chars if sys.platform == "linux" else 0


def main(environment, commands):
    """Run each command, which is one line of overrides, and write what this rank saw of them to seen.json."""
    os.environ.update(environment)
    torch.Tensor.__reduce_ex__ = never_pickled
    machine.auto = lambda **_: machine.Machine(torch.device("cuda"))  # a GPU that no run here has asked for
    seen = []
    for line in commands:
        before = written()
        try:
            outcome = run(*line.split(), quiet=True).status
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        seen.append({"outcome": outcome, "bytes": written() - before})
    Path("seen.json").write_text(json.dumps(seen))
