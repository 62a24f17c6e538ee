"""Data, client state and noise stay on the device while they fit."""

import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from fl_experiments import run, sweep
from fl_experiments.core.device_memory import Kept
from fl_experiments.core.noise import normal_rows
from fl_experiments.core.requests import moved
from fl_experiments.data.files.arrays.rows import ArrayRows
from fl_experiments.data.resident import resident
from fl_experiments.data.rows import SequenceRows
from fl_experiments.engines import machine
from fl_experiments.records import checkpoints
from fl_experiments.records.client_state import ClientState
from tests.devices.accelerator import counting, memory_limit
from tests.helpers import ALL_TRAIN, DEVICE, assert_same_model, clients_of, metrics_of, trained, trainer

STEPS = torch.arange(24.0).view(12, 2)
SOURCES = {
    "sequences": SequenceRows(np.array([3, 1, 6, 2]), {"x": STEPS}, {"y": torch.arange(24).view(4, 6)}),
    "a file": ArrayRows([STEPS.view(4, 6).numpy()], ["x"], np.arange(4), lazy=True),
}


@pytest.fixture
def device():
    return machine.cuda().device


@pytest.mark.parametrize("name", SOURCES)
def test_rows_are_read_once_and_keep_their_class(name, device, monkeypatch):
    source = SOURCES[name]
    indices = [np.array(each) for each in ([1, 0, 1], [2, 3], [3, 1], [0, 1, 2, 3])]
    expected = [source.take(index) for index in indices]
    rows = resident(source, device)
    assert type(rows) is type(source)
    for number, (index, batch) in enumerate(zip(indices, expected, strict=True)):
        if number == 2:
            monkeypatch.setattr(type(source), "take", None)
        taken = rows.take(index)
        assert not taken["x"].is_cpu
        torch.testing.assert_close(moved(taken, "cpu"), batch, rtol=0, atol=0)


def test_a_runs_sequences_are_on_the_device_unless_they_crowd_it(sensors, device):
    assert not trainer(sensors).setup.federation.rows.take(np.arange(2))["x"].is_cpu
    large = ArrayRows([np.zeros((100, 100_000), np.float32)], ["x"], lazy=True)
    with memory_limit(100 << 20):
        assert resident(large, device) is large


def test_client_state_fills_a_quarter_of_the_device_and_then_the_host_and_the_disk(device, tmp_path):
    values = torch.arange(12.0, device=device)[:, None].expand(12, 1 << 20)  # 4 MiB each
    ids = np.arange(12)
    with memory_limit(130 << 20):
        first = ClientState(10 << 20)
        second = ClientState(0)
        first.folder.move_to(tmp_path / checkpoints.SHARDS)
        with counting() as counts:
            first.store("a", ids[:6], values[:6])
            first.commit()
            first.recall("a", ids[:6], values[0])
        assert not counts.waits
        second.store("a", ids[:1], values[:1])  # another job of a sweep shares the budget
        first.store("a", ids[6:], values[6:])
        first.commit()
        assert 28 << 20 <= Kept.used <= 32 << 20
        assert torch.equal(first.recall("a", ids, values[0]), values)
        path = tmp_path / checkpoints.LATEST
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(checkpoints.encode({"state": first.state()}, tmp_path))
        del first, second
        assert Kept.used == 0
    again = ClientState()
    again.restore(checkpoints.read(path)["state"])
    assert torch.equal(again.recall("a", ids, values[0]), values)


def test_client_state_gives_way_to_training(monkeypatch):
    data = clients_of([9, 9])
    whole = trained("algo=scaffold model=linear", 2, data=data)
    made = trained("algo=scaffold model=linear", 1, data=data)
    engine = made.setup.engine
    block = engine.block
    fit = engine.fit

    def crowded(request):
        if Kept.used:
            raise torch.OutOfMemoryError("out of memory")
        return fit(request)

    monkeypatch.setattr(engine, "fit", crowded)
    monkeypatch.setattr(Kept, "is_evicted", False)
    assert Kept.used
    made.advance(2)
    assert engine.block == block
    assert_same_model(whole, made, tolerance=0)


def test_the_loop_engines_block_follows_the_memory():
    def block(limit):
        with memory_limit(limit):
            return trainer("engine=loop model.hidden=[20000]", data=clients_of([2, 2])).setup.engine.block

    assert block(1 << 27) < 7 and block(1 << 30) > 40  # a model has 1.3 MB


def test_noise_is_normal_keyed_and_leaves_the_global_generator_alone(device):
    before = torch.get_device_module(device).get_rng_state(device)
    generators = [np.random.default_rng(seed) for seed in (1, 2, 1)]
    first, second = (normal_rows(generators, 20_000, device, torch.float32).cpu() for _ in range(2))
    assert torch.equal(first[0], first[2]) and stats.kstest(first[0], "norm").pvalue > 1e-3
    assert (torch.cat([first[:2], second[:2]]).corrcoef() - torch.eye(4)).abs().max() < 0.03
    assert torch.equal(before, torch.get_device_module(device).get_rng_state(device))


@pytest.mark.parametrize("privacy", ["example", "central", "local"])
def test_large_noise_is_drawn_on_the_device_at_its_deviation(privacy, monkeypatch):
    """With one client, one step on all of its 4 rows, and a rate of 1, the update is little but the noise."""
    drawn_on = set()
    draw = torch.Tensor.normal_

    def noting_the_device(x, **named):
        drawn_on.add(x.device)
        return draw(x, **named)

    monkeypatch.setattr(torch.Tensor, "normal_", noting_the_device)
    settings = f"privacy={privacy} privacy.noise=100 privacy.clip=0.01 optimizer.lr=1 model.hidden=[600] {ALL_TRAIN}"
    made = trainer(f"{settings} engine=loop", data=clients_of([4]))
    before = made.model.weights
    made.advance(1)
    assert drawn_on == {before.device}
    assert float((made.model.weights - before).std()) == pytest.approx(0.25 if privacy == "example" else 1, rel=0.05)


def test_secret_noise_on_the_device_differs_between_runs_and_resumes(tmp_path):
    settings = f"device={DEVICE} privacy=example model.hidden=[600] local.steps=1 data.val_fraction=0.5 rounds=1"
    data = clients_of([80])
    for name in "ab":
        run(*settings.split(), data=data, folder=tmp_path / name, quiet=True)
    assert metrics_of(tmp_path / "a") != metrics_of(tmp_path / "b")
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    for name in "ac":
        run(f"resume={tmp_path / name}", "rounds=2", data=data, quiet=True)
    assert metrics_of(tmp_path / "a") == metrics_of(tmp_path / "c")


def test_a_sweep_whose_jobs_run_in_other_processes_leaves_the_device_alone(tmp_path, monkeypatch):
    def in_place_of_the_workers(jobs, division, *_):
        assert division.processes == 2 and not counts.operations
        raise LookupError

    monkeypatch.setattr("fl_experiments.app.sweep.sweeping.run_divided", in_place_of_the_workers)
    settings = f"device={DEVICE} model=linear seed=0,1 hydra.launcher.processes=2".split()
    with counting() as counts, pytest.raises(LookupError):
        sweep(*settings, folder=tmp_path, quiet=True)
