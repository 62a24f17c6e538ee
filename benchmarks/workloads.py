"""The benchmarks' workloads, and their export for the contenders that do not read our configs."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.sweep.grid import sweep_jobs

HERE = Path(__file__).parent
IMAGES = "{images} data.val_fraction=0 partition=iid clients_per_round=10"
SMALL = f"{IMAGES} partition.clients=1000"
MOMENTUM = f"{IMAGES} partition.clients=100 local.epochs=2 optimizer.momentum=0.9"


@dataclass(frozen=True)
class Workload:
    overrides: str
    rounds: int
    target: float
    """The least ratio of the plain loop's time to ours."""
    with_pfl: bool = True
    plain_repeats: int | None = None
    least_accuracy: float = 0.4
    accuracy_gap: float = 0.05
    """The most by which the contenders' final accuracies may differ."""
    scored: bool = False
    """Whether all contenders score the test set after every round, and that counts as their time."""
    whole_command: bool = False
    """Whether our time runs from starting Python to its exit."""

    def words(self, scratch: Path, device: str = "cpu", images: str | None = None) -> list[str]:
        """The overrides of our command. The images are Fashion-MNIST unless others are named."""
        if images is None:
            path = os.environ.get("FL_EXPERIMENTS_FASHION_MNIST")
            images = "data=fashion_mnist" + f" data.path={path}" * bool(path)
        if not (text := scratch / "lines.txt").exists():  # Python's own help, as a corpus
            lines = [line.strip() for each in topics.values() for line in each.splitlines() if len(line.strip()) > 40]
            text.write_text("\n".join(lines), encoding="utf-8")
        every = 1 if self.scored else 1000
        return [*self.overrides.format(text=text, images=images).split(), f"device={device}", f"eval.every={every}"]

    def own(self, model: str) -> "Workload":
        """The same with a user's own module, and with the test set scored in every round."""
        return replace(self, overrides=f"{self.overrides} model={model}", scored=True)


NIID = Workload(f"{MOMENTUM} local.batch_size=64 optimizer.lr=0.03 model=lenet", 10, 4.5)
CNN = Workload(f"{IMAGES} partition.clients=200 optimizer.lr=0.03 model=cnn", 3, 1.8)
DROPOUT = Workload(f"{IMAGES} partition.clients=300 local.batch_size=20 optimizer.lr=0.05 model=dropout_cnn", 4, 1.6)
WORKLOADS = {
    "niid": NIID,
    "cnn": CNN,
    "dropout_cnn": DROPOUT,
    "2nn_momentum": Workload(f"{MOMENTUM} local.batch_size=32 optimizer.lr=0.01 model.hidden=[200,200]", 8, 2.2),
    "niid_own": NIID.own("own_lenet"),
    "cnn_own": CNN.own("own_cnn"),
    "dropout_own": DROPOUT.own("dropout_cnn"),
    "command": replace(NIID, rounds=30, target=2, with_pfl=False, plain_repeats=1, scored=True, whole_command=True),
    "linear": Workload(f"{SMALL} model=linear optimizer.lr=0.03", 200, 4),
    "mlp": Workload(f"{SMALL} clients_per_round=100 optimizer.lr=0.05", 20, 8),
    "fedprox": Workload(f"{SMALL} clients_per_round=100 optimizer.lr=0.05 algo=fedprox", 20, 6),
    "lenet": Workload(f"{SMALL} model=lenet clients_per_round=20 optimizer.lr=0.1", 50, 6),
    # The twelve plain runs take minutes, so they are timed once.
    "sweep": Workload(
        "-m experiment=fedprox_synthetic algo=fedprox algo.mu=0,0.01,0.1,1 seed=0,1,2", 20, 50, False, 1, 0.2
    ),
    # After so few steps, BatchNorm's statistics make the accuracy depend much on the order of the batches.
    "resnet18": Workload(
        f"{SMALL} model=resnet18 clients_per_round=2 local.epochs=2 optimizer.lr=0.001 eval.max_clients=40",
        rounds=7,
        target=0.9,
        with_pfl=False,
        plain_repeats=1,
        least_accuracy=0.3,
        accuracy_gap=0.15,
    ),
    "lstm_lm": Workload("data=text data.path={text} partition.clients=100 optimizer.lr=0.5", 20, 0.9, False, None, 0.2),
    "one_client": Workload(f"{IMAGES} partition.clients=1 optimizer.lr=0.01", 1, 0.9, False),
}


def exported(workload: Workload, overrides: list[str]) -> dict[str, Any]:
    """What the product would train on, for the others."""
    jobs, tensors = [], {}
    for job in sweep_jobs(Composer(HERE), parse([each for each in overrides if each != "-m"], sweeping=True)).values():
        trainer: Any = build(job.config, PythonParts())[0].trainer
        federation, config = trainer.setup.federation, job.config

        def pair(rows: np.ndarray, federation: Any = federation) -> tuple[torch.Tensor, torch.Tensor]:
            batch = federation.rows.take(rows)
            return batch["x"], batch["y" if "y" in batch else "length"]

        if federation not in tensors:
            clients = [pair(federation.train[client]) for client in range(len(federation.names))]
            tensors[federation] = {"clients": clients, "test": pair(federation.test.of(trainer.evaluator.clients).rows)}
        jobs.append(
            tensors[federation]
            | {"model": trainer.context.module, "language": federation.spec.target == "tokens"}
            | {
                "cohorts": [
                    trainer.assembly.timing.selector.draw(round).ids for round in range(1, workload.rounds + 1)
                ],
                "mu": config["algo"].get("mu", 0),
            }
            | {
                "rate": config["optimizer"]["lr"],
                "momentum": config["optimizer"]["momentum"],
                "epochs": config["local"]["epochs"] or 1,
                "batch": config["local"]["batch_size"],
            }
        )
    return {"jobs": jobs, "scored": workload.scored}


def command(workload: Workload, overrides: list[str]) -> dict[str, Any]:
    """What our own contender gets."""
    words = ["--config-dir", str(HERE), *overrides]
    return {"words": words, "scored": workload.scored, "whole_command": workload.whole_command}
