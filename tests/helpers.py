"""Ways to run the product that all tests share."""

import json
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from fl_experiments import from_tensors
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.parts.part import Use
from fl_experiments.rounds.server import RoundServer

ROOT = Path(__file__).parents[1]
COMPOSER = Composer()
DEVICE = os.environ.get("FL_EXPERIMENTS_TEST_DEVICE", "cpu")
if DEVICE == "standin":
    from tests.devices.accelerator import use_the_standin

    use_the_standin()
    DEVICE = "cuda"
EXACT = f"device={DEVICE} device.dtype=float64 device.threads=1"


def job(overrides):
    """A new copy of the job. It is composed only once, unless it may depend on files or on the environment."""
    is_fixed = not re.search(r"path|name|init_from|hydra|[$/]", overrides)
    return pickle.loads((_pickled_job if is_fixed else _pickled_job.__wrapped__)(*overrides.split()))


@cache
def _pickled_job(*overrides):
    return pickle.dumps(plan_run(COMPOSER, parse(overrides)).job)


def trainer(overrides="", model=None, data=None, **nodes):
    """Built as a run builds it, in float64 and without a folder. `nodes` replace parts of the config."""
    return build(job(f"{EXACT} {overrides}").config | nodes, PythonParts(model, data))[0].trainer


def trained(overrides="", rounds=2, model=None, data=None, **nodes):
    made = trainer(overrides, model, data, **nodes)
    made.history = [timeless(made.advance(round)) for round in range(1, rounds + 1)]
    return made


def timeless(metrics):
    """Without the seconds, which no two runs share."""
    return {name: value for name, value in metrics.items() if name != "time/train_seconds"}


def kept(made, name):
    """What each client that has stored something keeps under this name."""
    clients = [client for each, client in made.client_state._committed if each == name]
    return dict(zip(clients, made.client_state.recall(name, np.array(clients), torch.zeros(0)), strict=True))


def assert_same_model(first, second, tolerance=1e-10):
    torch.testing.assert_close(first.model.weights, second.model.weights, rtol=0, atol=tolerance)
    torch.testing.assert_close(first.model.buffers, second.model.buffers, rtol=0, atol=tolerance)


def clients_of(sizes, shape=(4,), classes=3, mirror=False):
    """Random rows for clients of these sizes. Use it with ALL_TRAIN."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(sizes), *shape, generator=generator, dtype=torch.float64)
    client = [f"{number:02}" for number, size in enumerate(sizes) for _ in range(size)]
    return from_tensors(x, torch.arange(sum(sizes)) % classes, client=client, mirror=mirror)


ALL_TRAIN = "data.val_fraction=0 data.test_fraction=0 data.public=true"


def command(*arguments, module="fl_experiments"):
    return [sys.executable, "-m", module, *map(str, arguments)]


def spawned(*arguments, cwd, module="fl_experiments", **options):
    return subprocess.run(command(*arguments, module=module), cwd=cwd, capture_output=True, text=True, **options)


@contextmanager
def forked(function, *arguments, cwd):
    """Call a function in a copy of this process, which spares the seconds that a new Python needs for its imports.

    Gives the process, whose exit code is what the function returns. Its output goes to the file `output` in `cwd`.
    """
    start_method = "fork" if sys.platform == "linux" else "spawn"
    process = multiprocessing.get_context(start_method).Process(target=_call_in, args=(cwd, function, *arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _call_in(folder, function, *arguments):
    os.chdir(folder)
    with Path("output").open("w") as output:
        os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    sys.exit(function(*arguments))


def wait_until(condition, process):
    """Wait until the condition holds, or the process from `forked` has ended."""
    while not condition() and process.is_alive():
        process.join(0.002)


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def metrics_of(folder):
    """Without the timings, which no two runs share."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith("time/")} for line in lines]


def board_of(folder):
    """The steps of each tag, as TensorBoard's own reader finds them."""
    steps = {}
    for file in sorted((folder / "tensorboard").glob("*tfevents*")):
        for event in map(Event.FromString, RawEventFileLoader(str(file)).Load()):
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return steps


def real_data(name):
    if not (path := Path(os.environ.get("FL_EXPERIMENTS_DATA", "unset")) / name).exists():
        pytest.skip(f"FL_EXPERIMENTS_DATA does not hold {name}")
    return path


NEED_LORA = ("ffa_lora", "fedsa_lora", "flora", "flexlora", "fedex_lora")


class LoraNet(torch.nn.Module):
    """A 4-5-3 model whose first layer is W + B·A, with W frozen and a rank of 2."""

    scaling = 1.0

    def __init__(self, norm=torch.nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.base_layer = torch.nn.Linear(4, 5, bias=False).requires_grad_(False)
        self.lora_A, self.lora_B = torch.nn.Linear(4, 2, bias=False), torch.nn.Linear(2, 5, bias=False)
        torch.nn.init.zeros_(self.lora_B.weight)
        self.norm, self.head = norm(5), torch.nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.norm(self.base_layer(x) + self.scaling * self.lora_B(self.lora_A(x))).relu())


def cohort_of(made, round):
    """The clients that a trainer draws in this round."""
    server = RoundServer(made, made.assembly, made.server_state(round))
    return made.assembly.timing.selector.draw(round, server.survey).ids


def part_of(made, name):
    """The trainer's part whose class has this name."""
    return next(part for part in made.parts if type(part).__name__ == name)


def training_rows(made):
    """The rows as the clients train on them, with any poison."""
    return made.clients(np.arange(1), "test", 1, use=Use.TRAINING).rows


def fleet_of(made):
    """The clients' profiles and availability under simulated time."""
    return part_of(made, "Clock").fleet


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot make TorchScript")
