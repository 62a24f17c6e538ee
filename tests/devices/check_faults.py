"""What CUDA does otherwise than a CPU: it asserts, rounds to TF32, and adds in any order."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fl_experiments import InputError, run
from fl_experiments.algorithms import Loss, Objective
from fl_experiments.engines import choice, machine, numerics, timing
from fl_experiments.engines.packing import Packed, run_together
from fl_experiments.engines.stacked import engine as stacked
from fl_experiments.errors import describe
from tests.devices import accelerator
from tests.devices.check_training import assert_agrees_and_resumes
from tests.helpers import ALL_TRAIN, DEVICE, clients_of, metrics_of, result_of, trained, trainer

only_on_the_standin = pytest.mark.skipif(not accelerator.is_standin, reason="it would fail, or vary, on a real GPU")
IMAGES = clients_of([6, 5, 6], (2, 4, 4))
FLOAT32 = f"device.dtype=float32 {ALL_TRAIN} local.steps=1"


class Bins(nn.Module):
    """It reads its inputs as indices, 4,000 of them in a batch of 10."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2)
        self.output = nn.Linear(2, 3)

    def forward(self, x):
        return self.output(self.table((4 * x.sigmoid()).long().repeat(1, 100)).mean(1))


def small_cnn(*layers):
    torch.manual_seed(0)
    front = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), *layers
    return nn.Sequential(*front, nn.AvgPool2d(3), nn.Flatten(), nn.Linear(4, 3))


@only_on_the_standin
def test_an_index_out_of_range_is_fatal():
    x = torch.ones(3, device=machine.cuda().device)
    for operation in (lambda: x[3 * x.long()], x.sum):
        with pytest.raises(RuntimeError, match="device-side assert"):
            operation()


def test_the_proof_of_stacking_sends_no_bad_index_to_the_device():
    assert trained("local.steps=1", 1, Bins(), clients_of([9, 9])).setup.engine.name == "stacked"


def test_the_trial_of_a_loss_sends_no_bad_index_to_the_device():
    """It gives one client weights of NaN."""

    def by_confidence(view):
        output = view.forward()
        loss = view.task.loss(output, view.batch)
        bins = (3 * output.detach().softmax(1).amax(1)).long()
        return Loss(loss.total * torch.arange(4.0, device=bins.device)[bins], loss.denominator)

    made = trainer("model=linear", data=clients_of([9, 9]))
    clients = made.clients(made.setup.federation.trainable, "test", 1)
    assert clients.fit(made.model.weights, objective=Objective(by_confidence)).weights.isfinite().all()


def test_a_model_that_does_not_fit_its_data_leaves_the_device_usable():
    model = Bins()
    model.table = nn.Embedding(1, 2)
    with pytest.raises(InputError, match="does not fit the data: index out of range"):
        trainer("", model, clients_of([9, 9]))
    assert torch.ones(2, device=machine.cuda().device).sum() == 2


def test_rounding_does_not_keep_a_rule_from_being_stacked_and_the_verdict_is_stored(tmp_path, monkeypatch):
    torch.manual_seed(0)
    settings = f"device={DEVICE} {FLOAT32} algo=fedsam loss.weight=[1,2,3] rounds=1".split()
    deeper = [each for _ in range(3) for each in (nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(4, 4), nn.ReLU())]
    given = {"model": small_cnn(*deeper), "data": IMAGES, "quiet": True}
    run(*settings, folder=tmp_path, **given)
    assert result_of(tmp_path)["paths"][0].startswith("the general step")
    monkeypatch.setattr(stacked, "keeps_clients_apart", None)
    assert run(f"resume={tmp_path}", "rounds=2", **given).status == "finished"
    assert "one client at a time" not in (tmp_path / "run.log").read_text()


def test_a_rule_that_mixes_clients_is_still_found_in_float32(real_proof):
    made = trainer(FLOAT32, small_cnn(), IMAGES)
    clients = made.clients(made.setup.federation.trainable, "test", 1)

    def mixing(step):
        gradient = step.gradient(step.weights)
        return gradient + 1e-6 * gradient.roll(1, 0)

    assert "would mix the clients" in clients.fit(made.model.weights, gradient=mixing).path


@pytest.mark.parametrize(("make", "data"), [(Bins, clients_of([20])), (small_cnn, IMAGES)], ids=["table", "cnn"])
def test_training_repeats_whatever_the_caller_has_set(make, data, monkeypatch):
    model = make()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = numerics.Switches.now()

    def repeats(overrides):
        with machine.preserve_global_state():
            first, second = (trained(f"{FLOAT32} engine=loop {overrides}", 1, model, data) for _ in range(2))
        return torch.equal(first.model.weights, second.model.weights)

    assert repeats("optimizer.lr=100")
    if accelerator.is_standin:  # a real GPU may repeat by chance
        assert not repeats("optimizer.lr=100 device.deterministic=false")
    assert numerics.Switches.now() == before


def test_each_job_of_a_sweep_has_its_own_switches():
    levels = []

    def job(overrides, **nodes):
        made = trainer(f"model=linear local.steps=1 {overrides}", data=clients_of([9, 9]), **nodes)
        assert isinstance(made.setup.engine, Packed)
        made.advance(1)
        levels.append(torch.get_deterministic_debug_mode())

    on_cpu = {"_target_": "fl_experiments.engines.machine.cpu"}
    run_together([lambda: job("device.deterministic=true"), lambda: job("", device=on_cpu), lambda: job("")], 3)
    assert levels == [2, 0, 1]


def test_a_model_without_deterministic_kernels_runs_unless_they_are_required(tmp_path):
    model = small_cnn(nn.AdaptiveAvgPool2d(3))
    with pytest.raises(InputError, match=r"device.deterministic=true cannot hold: .*adaptive_avg_pool2d"):
        trainer("device.deterministic=true", model, IMAGES)
    run(f"device={DEVICE}", "engine=loop", "rounds=1", model=model, data=IMAGES, folder=tmp_path, quiet=True)
    assert result_of(tmp_path)["deterministic"] is False and "to rounding only" in (tmp_path / "run.log").read_text()


def test_a_rule_without_a_deterministic_kernel_is_told_the_key():
    def train(overrides):
        made = trainer(f"model=linear engine=loop {overrides}", data=clients_of([9]))
        clients = made.clients(made.setup.federation.trainable, "test", 1)
        clients.fit(made.model.weights, gradient=lambda step: step.weights[None].median(0).values)

    with pytest.raises(RuntimeError) as caught:
        train("")
    assert "With device.deterministic=false it runs" in describe(caught.value)
    train("device.deterministic=false")


@only_on_the_standin
def test_a_run_records_what_float32_means(tmp_path):
    given = {"data": IMAGES, "quiet": True}
    run(f"device={DEVICE}", "model=linear", "engine=loop", "rounds=1", folder=tmp_path, **given)
    result = result_of(tmp_path)
    assert result["float32"] == {"matmul": "ieee", "convolution": "tf32", "recurrence": "tf32"}
    assert result["deterministic"] is True
    with accelerator.without_tf32():
        run(f"resume={tmp_path}", "rounds=2", "device.deterministic=false", **given)
    assert result_of(tmp_path)["float32"]["convolution"] == "ieee" and not result_of(tmp_path)["deterministic"]
    assert "It meant ieee in matmul, tf32 in convolution" in (tmp_path / "run.log").read_text()


class Packing(nn.Module):
    """It needs the lengths on the host to pack, and on the device for a mask."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.RNN(2, 3)
        self.output = nn.Linear(3, 3)

    def forward(self, x, lengths):
        steps, _ = pad_packed_sequence(self.recurrent(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])
        return self.output(steps * (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None])


def test_a_model_may_pack_its_sequences(tmp_path, sensors):
    assert_agrees_and_resumes(f"{sensors} local.steps=1 clients_per_round=1 eval.batch_size=64", tmp_path, Packing())


@only_on_the_standin
def test_a_timing_chooses_the_engine_and_a_resumed_run_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_TIMED_PRODUCTS", 0)
    monkeypatch.setattr(timing, "TRIALS", 1)
    monkeypatch.setattr(timing, "STEPS", 1)
    settings = f"device={DEVICE} {FLOAT32}".split()
    given = {"model": small_cnn(), "data": IMAGES, "quiet": True}

    def with_groups_at(seconds):
        monkeypatch.setattr(accelerator.standin.backend, "seconds_for_a_group", seconds)
        timing._verdicts.clear()

    with_groups_at(1.0)
    run(*settings, "rounds=1", folder=tmp_path / "timed", **given)
    # Dropout's masks differ between the engines, so no timing may choose.
    assert trainer(FLOAT32, small_cnn(nn.Dropout(0.5)), IMAGES).setup.engine.name == "stacked"

    with_groups_at(0.0)
    assert trainer(FLOAT32, small_cnn(), IMAGES).setup.engine.name == "stacked"
    run(f"resume={tmp_path / 'timed'}", "rounds=2", **given)
    run(*settings, "rounds=2", "engine=loop", folder=tmp_path / "loop", **given)
    assert result_of(tmp_path / "timed")["engine"] == "loop"
    assert metrics_of(tmp_path / "timed") == metrics_of(tmp_path / "loop")
