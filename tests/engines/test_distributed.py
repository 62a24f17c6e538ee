"""Two processes on loopback. One start of them runs all the configs, since starting is what takes time."""

import os
import signal
import socket
import subprocess
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import run
from fl_experiments.engines.division import by_work
from tests.helpers import EXACT, command, metrics_of, result_of

CONFIGS = {
    "fedavg": "model.norm=batch clients_per_round=5 replay.fraction=0.1",
    "one_client": "algo=ditto clients_per_round=1 engine=loop",
    "scaffold": "algo=scaffold aggregator=mean compression=top_k",
    "private": "privacy=central privacy.noise=0.1",
    "centralized": "algo=centralized optimizer.momentum=0.9 local.batch_size=19 loss.weight=[1,2,3,4,5,6,7,8,9,10]",
    "streaming": "algo=centralized {sensors} bptt.mode=streaming bptt.length=4 local.batch_size=3 "
    "local.micro_batch_size=1",
}
SCRIPT = """
import sys
from fl_experiments import run
for line in sys.argv[1:]:
    run(*line.split(), quiet=True)
"""


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    return {
        "args": command(*flags, *arguments, module="torch.distributed.run"),
        "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback},
    }


def test_two_ranks_equal_one_and_resume_on_one(tmp_path, sensors):
    configs = {name: f"{EXACT} {each.format(sensors=sensors)}" for name, each in CONFIGS.items()}
    (tmp_path / "all.py").write_text(SCRIPT)
    lines = [f"{config} rounds=2 hydra.run.dir={tmp_path / name}" for name, config in configs.items()]
    subprocess.run(**torchrun(tmp_path / "all.py", *lines), check=True, timeout=240)
    assert (tmp_path / "centralized" / "summaries_1.npz").exists()
    for name, config in configs.items():
        run(f"resume={tmp_path / name}", "rounds=3", quiet=True)
        alone = run(*config.split(), "rounds=3", folder=tmp_path / f"{name}-alone", quiet=True).folder
        saved = [load_file(folder / "model.safetensors") for folder in (tmp_path / name, alone)]
        torch.testing.assert_close(*saved, rtol=0, atol=1e-10)
        for ours, expected in zip(metrics_of(tmp_path / name), metrics_of(alone), strict=True):
            assert ours == pytest.approx(expected), name


def test_a_dead_rank_ends_the_run(tmp_path):
    arguments = torchrun("-m", "fl_experiments", "rounds=100000", "checkpoint.every=1")
    with subprocess.Popen(**arguments, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        try:
            while not list(tmp_path.glob("outputs/*/checkpoints/best.safetensors")) and launcher.poll() is None:
                time.sleep(0.05)
            ranks = {each.environ().get("RANK"): each for each in psutil.Process(launcher.pid).children()}
            ranks["1"].send_signal(signal.SIGKILL)
            assert launcher.wait(60) != 0
        finally:
            launcher.terminate()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert result_of(folder)["status"] in ("failed", "interrupted")


def test_clients_are_shared_by_work():
    assert [part.tolist() for part in by_work(np.array([1, 9, 3, 2, 3]), 2)] == [[1], [2, 4, 3, 0]]
