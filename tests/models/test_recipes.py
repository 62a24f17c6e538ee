"""The commands of docs/vision.md, on small files and models."""

import shlex

import numpy as np
import pandas as pd
import pytest

from tests.examples import ROOT, commands, write_files
from tests.helpers import metrics_of
from tests.models.test_vision import hub, pictures  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_drawing")

PAGE = ROOT / "docs/vision.md"


def command_with(word):
    return next(shlex.split(line)[3:] for line in commands(PAGE) if word in line.split())


def cifar_files(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        np.c_[np.arange(40) % 10, rng.integers(0, 256, (40, 3072))].astype(np.uint8).tofile(folder / f"{name}.bin")


@pytest.mark.parametrize(
    "words",
    [
        command_with("model=resnet"),
        command_with("model=vit"),
        command_with("augment.mixup=0.2"),
    ],
    ids=lambda words: words[0],
)
def test_the_examples_run(cli, words, tmp_path):
    assert cli(words, "rounds=1 clients_per_round=2 local.steps=2 hydra.run.dir=run")[0] == 0
    scores = metrics_of(tmp_path / "run")[-1]
    assert scores["val/top5_accuracy"] > scores["val/accuracy"]


def test_the_cifar_recipe_runs_and_resumes(cli, tmp_path):
    cifar_files(tmp_path / "cifar")
    small = [*command_with("experiment=cifar10"), "model.depth=8", "clients_per_round=2", "device.threads=1"]
    assert cli(small, "hydra.run.dir=whole")[0] == 0
    assert cli(small, "rounds=2 hydra.run.dir=run")[0] == 0
    assert cli("resume=run rounds=3")[0] == 0
    last = metrics_of(tmp_path / "run")[-1]
    assert last == metrics_of(tmp_path / "whole")[-1]
    assert last["train/rate"] == pytest.approx(0.1 * 0.998**2)


def test_each_domain_is_left_out(cli, hub, tmp_path):  # noqa: F811
    rng = np.random.default_rng(0)
    for domain in ("art", "photo", "sketch"):
        pictures(tmp_path / "pacs" / domain, rng.integers(0, 256, (12, 32, 32, 3), np.uint8))
    words = command_with("experiment=leave_one_domain_out")
    code, output, _ = cli(words, f"model.name={hub}/resnet model.head=new engine=loop hydra.sweep.dir=sweep")
    assert code == 0
    assert "Average" in output
    assert len(pd.read_csv("sweep/table.csv")) >= 3


def test_a_torchvision_model_is_a_target(cli, tmp_path):
    pytest.importorskip("torchvision")
    write_files(PAGE, tmp_path)
    cifar_files(tmp_path / "cifar")
    keys = "data=cifar10 data.path=cifar partition=iid partition.clients=2 rounds=1 local.steps=1 hydra.run.dir=run"
    assert cli("--config-dir mine model=mobilenet", keys)[0] == 0
    assert "1,528,106 parameters" in (tmp_path / "run/run.log").read_text()
