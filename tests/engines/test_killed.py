"""A run that is killed on one of the stacked engine's paths resumes exactly, in the engine that it began with."""

import signal

import pytest
from torch import nn

from fl_experiments import run
from fl_experiments.engines import choice
from fl_experiments.engines.stacked import pure
from fl_experiments.records import checkpoints
from tests.engines.modules import Encoder, Packing
from tests.helpers import clients_of, forked, metrics_of, result_of, wait_until
from tests.models.test_export import saved

TABLE = clients_of([9, 14, 6, 11])
IMAGES = clients_of([9, 14, 6, 11], (1, 8, 8))


def normalised_cnn():
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.GroupNorm(2, 16), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3))


CASES = {
    "attention": ("optimizer=adamw engine.kernels=true", lambda: Encoder(dropout=0.2), TABLE),
    "recurrence": ("{sensors} engine.kernels=true", lambda: Packing(0.3), None),
    "lora": ("{verses} data.label=kind model=hf_classifier model.name={base} model.lora.rank=2", None, None),
    "convolutions": ("engine.kernels=true optimizer.momentum=0.9", normalised_cnn, IMAGES),
    "factors": ("engine.kernels=true model.hidden=[64]", None, clients_of([9, 14, 6, 11], (400,))),
    "compiled": ("engine.compile=true optimizer=adam model.dropout=0.2", None, TABLE),
}


def run_without_ending(words, given):
    run(*words, **given, folder="killed", callbacks=[lambda round: round.number == 4 and signal.pause()])


@pytest.mark.parametrize("name", CASES)
def test_a_killed_run_resumes_exactly(name, tmp_path, sensors, verses, monkeypatch):
    monkeypatch.setattr(pure, "compile_graph", lambda graph, device: graph)
    overrides, model, data = CASES[name]
    base = saved("bert", tmp_path / "base") if name == "lora" else None
    words = overrides.format(sensors=sensors.replace("model.hidden=[5]", ""), verses=verses, base=base).split()
    words += ["rounds=5", "checkpoint.every=2", "local.batch_size=4", "device=cpu", "device.threads=1"]
    given = {"model": model and model(), "data": data, "quiet": True}
    whole = run(*words, **given, folder=tmp_path / "whole").folder
    lines = tmp_path / "killed" / "metrics.jsonl"
    with forked(run_without_ending, words, given, cwd=tmp_path) as process:
        wait_until(lambda: lines.exists() and lines.read_bytes().count(b"\n") >= 2, process)
    assert process.exitcode == -signal.SIGKILL
    resumed = run(f"resume={lines.parent}", **given).folder
    assert result_of(resumed)["engine"] == "stacked" and "one client" not in str(result_of(resumed)["paths"])
    assert metrics_of(resumed) == metrics_of(whole)
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_a_run_from_before_its_model_was_stacked_keeps_its_masks(tmp_path, monkeypatch):
    """Its checkpoint names no engine."""
    given = {"model": Encoder(dropout=0.3), "data": TABLE, "quiet": True}
    whole = run("rounds=2", "engine=loop", **given, folder=tmp_path / "whole").folder
    with monkeypatch.context() as patch:
        patch.setattr(choice.optimizers, "supports", lambda recipe: False)
        folder = run("rounds=1", **given, folder=tmp_path / "parts").folder
    state = checkpoints.read(folder / checkpoints.LATEST)
    del state["fixed"]["engine"]
    (folder / checkpoints.LATEST).write_bytes(checkpoints.encode(state, folder))
    run(f"resume={folder}", "rounds=2", **given)
    assert result_of(folder)["engine"] == "loop"
    assert metrics_of(folder) == metrics_of(whole)
