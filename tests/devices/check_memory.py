"""The engines keep within the device's memory, and go on when it runs out."""

import logging
import threading

import pytest
import torch
from torch import nn

from fl_experiments import run, sweep
from fl_experiments.core.transfer import to_device
from fl_experiments.data.rows import TensorRows
from fl_experiments.engines import feed
from fl_experiments.errors import describe
from tests.devices.accelerator import memory_limit, memory_only
from tests.devices.workloads import peaks_of_resnet_with_fedbn
from tests.helpers import ALL_TRAIN, DEVICE, assert_same_model, clients_of, result_of, trained, trainer

WIDE = f"device={DEVICE} device.dtype=float64 model.hidden=[2000] local.batch_size=400 {ALL_TRAIN}"
"""A client's step holds about 20 MB."""
MANY = clients_of([400] * 16)


def test_resnet_with_fedbn_trains_and_scores_within_8_gib():
    assert max(peaks_of_resnet_with_fedbn(8 << 30)) < 8 << 30


def test_scoring_frees_each_value_after_its_last_use():
    layers = [nn.Linear(4, 4000), *[nn.Tanh() for _ in range(20)], nn.Linear(4000, 3)]
    made = trainer("engine=stacked data.val_fraction=0.5", nn.Sequential(*layers), clients_of([600]))
    made.evaluate(0)
    with memory_limit(1 << 30) as peak, memory_only():
        made.evaluate(0)
        assert peak() < 4 * 256 * 4000 * 8  # of 21 such values


def test_a_block_that_does_not_fit_is_halved_and_gives_the_same_model(caplog):
    whole = trained(f"{WIDE} clients_per_round=16", 1, data=MANY)
    made = trainer(f"{WIDE} clients_per_round=16", data=MANY)
    with memory_limit(120 << 20), caplog.at_level(logging.WARNING):
        made.advance(1)
    assert made.setup.engine.block < 16 and "Going on with engine.block=8" in caplog.text
    assert_same_model(whole, made)


def test_packed_jobs_that_do_not_fit_together_go_on_alone(tmp_path):
    settings = *WIDE.split(), "clients_per_round=4", "rounds=1", "engine.block=16", "seed=0,1,2,3"
    with memory_limit(200 << 20):
        sweep(*settings, data=MANY, folder=tmp_path / "sweep", quiet=True)
    assert len([*tmp_path.glob("sweep/*/model.safetensors")]) == 4


def test_one_client_that_does_not_fit_gets_advice():
    made = trainer(f"{WIDE} model.hidden=[20000]", data=MANY)
    with memory_limit(40 << 20), pytest.raises(torch.OutOfMemoryError) as caught:
        made.advance(1)
    assert "local.micro_batch_size" in describe(caught.value)


def test_a_resume_may_lower_the_block(tmp_path):
    given = {"data": clients_of([10] * 5), "quiet": True}
    run(f"device={DEVICE}", "rounds=1", "model=linear", folder=tmp_path / "run", **given)
    resumed = run(f"resume={tmp_path / 'run'}", "rounds=2", "engine.block=3", **given)
    assert "only to rounding" in (resumed.folder / "run.log").read_text()
    assert result_of(resumed.folder)["block"] == 3


def test_only_the_main_thread_touches_the_device(monkeypatch):
    threads = set()

    def noting_the_thread(*arguments):
        threads.add(threading.current_thread())
        return to_device(*arguments)

    monkeypatch.setattr(feed, "to_device", noting_the_thread)
    made = trainer("model=linear", data=clients_of([9, 14]))
    monkeypatch.setattr(TensorRows, "lazy", True)
    made.advance(1)
    assert threads == {threading.main_thread()}
