import logging
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import InputError
from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups, plan_training
from fl_experiments.engines.feed import prefetch
from tests.helpers import ALL_TRAIN, assert_same_model, trained, trainer


def sequences(made, round=1):
    """The training sequences in the order of a centralized epoch, each as time × 1 × features and its labels."""
    federation = made.setup.federation
    keys = randomness.mix(randomness.key(0, "batches", round), 0)
    order = plan_training(
        Groups.single(np.sort(federation.train.rows)), keys, made.context.work, None
    ).batches.flatten()
    taken = [federation.rows.take(np.array([row])) for row in order if row >= 0]
    return [(each["x"].transpose(0, 1).double(), each["y"][0]) for each in taken]


def chunk_loss(model, x, y, state):
    output, state = model(x, torch.tensor([len(x)]), state)
    return F.cross_entropy(output[:, 0], y, reduction="sum"), tuple(part.detach() for part in state)


def descend(model, loss):
    loss.backward()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor -= 0.1 * tensor.grad
    model.zero_grad()


@pytest.mark.parametrize("algo", ["centralized", "fedavg"])
def test_one_chunk_equals_full_bptt(sensors, algo):
    common = f"{sensors} algo={algo} local.batch_size=3"
    assert_same_model(trained(common), trained(f"{common} bptt.mode=chunked bptt.length=12"))


@pytest.mark.parametrize("bptt", ["", "bptt.mode=chunked bptt.length=4", "bptt.mode=streaming bptt.length=4"])
def test_micro_batches_equal_the_whole_batch(sensors, bptt):
    common = f"{sensors} local.batch_size=5 {bptt}"
    assert_same_model(trained(common), trained(f"{common} local.micro_batch_size=2"))


def test_chunked_bptt_against_one_sequence_at_a_time(sensors):
    overrides = f"{sensors} {ALL_TRAIN} algo=centralized local.batch_size=16 bptt.mode=chunked bptt.length=4"
    reference = trainer(overrides)
    model = reference.context.module
    total = 0
    steps = 0
    for x, y in sequences(reference):
        state = None
        steps = steps + len(y)
        for chunk in zip(x.split(4), y.split(4), strict=True):
            loss, state = chunk_loss(model, *chunk, state)
            total = total + loss
    descend(model, total / steps)
    torch.testing.assert_close(trained(overrides, 1).model.weights, reference.context.layout.read().weights)


def test_streaming_bptt_against_lanes_by_hand(sensors):
    overrides = f"{sensors} {ALL_TRAIN} algo=centralized local.batch_size=3 bptt.mode=streaming bptt.length=4"
    reference = trainer(overrides)
    model = reference.context.module
    waiting = sequences(reference)
    lanes = [[], [], []]
    states = [None] * 3
    while waiting or any(lanes):
        total = 0
        steps = 0
        for lane in range(3):
            if not lanes[lane] and waiting:
                x, y = waiting.pop(0)
                lanes[lane] = list(zip(x.split(4), y.split(4), strict=True))
                states[lane] = None
            if lanes[lane]:
                x, y = lanes[lane].pop(0)
                loss, states[lane] = chunk_loss(model, x, y, states[lane])
                total = total + loss
                steps = steps + len(y)
        descend(model, total / steps)
    made = trained(overrides, 1)
    torch.testing.assert_close(made.model.weights, reference.context.layout.read().weights)
    assert made.history[0]["train/samples"] == 102


@pytest.mark.parametrize("scoring", ["eval.batch_size=1", "eval.batch_size=3 bptt.mode=streaming bptt.length=4"])
def test_evaluation_counts_each_step_once_and_keeps_the_state(sensors, scoring):
    common = f"{sensors} data.test_fraction=0.5"
    assert trainer(f"{common} {scoring}").evaluate(0).metrics == pytest.approx(trainer(common).evaluate(0).metrics)


class LastStep(nn.Module):
    """Takes batch × features × time, and gives one output for a sequence."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 3)

    def forward(self, x, lengths):
        return self.out(x[torch.arange(len(x)), :, lengths - 1])


def test_a_model_with_one_output_is_scored_on_the_last_label(sensors):
    model = LastStep().double()
    made = trainer(f"{sensors} task.permute=[0,2,1]", model)
    ends = [made.setup.federation.rows.take(np.array([row])) for row in made.setup.federation.test.rows]
    losses = [F.cross_entropy(model.out(each["x"][:, -1].double()), each["y"][:, -1]).item() for each in ends]
    assert made.evaluate(0).metrics["test/loss"] == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("bptt", ["", "bptt.mode=chunked bptt.length=2", "bptt.mode=streaming bptt.length=2"])
def test_clips_from_disk_train_with_one_label_each(tmp_path, bptt):
    label = np.arange(40) % 2
    clips = np.random.default_rng(0).random((40, 5, 1, 10, 10), np.float32) + label.reshape(-1, 1, 1, 1, 1)
    for name, array in {"x": clips, "y": label, "length": np.arange(40) % 5 + 1}.items():
        np.save(tmp_path / f"{name}.npy", array)
    made = trained(
        f"data=sequences data.path={tmp_path} model.channels=[2] model.hidden=[4] model.norm=batch partition=iid "
        f"partition.clients=2 augment.crop=8 augment.mirror=true augment.subtract_mean=true optimizer=adam "
        f"optimizer.lr=0.02 {bptt}",
        rounds=10,
    )
    assert made.setup.federation.rows.lazy and made.context.task.crop.mean == pytest.approx([1], abs=0.2)
    assert made.evaluate(10).metrics["test/map"] == 1


def test_the_next_batch_is_made_while_this_one_is_used():
    second_made = threading.Event()

    def items():
        yield 1
        second_made.set()
        yield 2

    stream = prefetch(SimpleNamespace(lazy=True), items())
    assert next(stream) == 1 and second_made.wait(30) and list(stream) == [2]


@pytest.mark.parametrize(("scale", "word"), [(0.0, "vanishes"), (1e7, "explodes")])
def test_a_bad_gradient_gives_one_warning(sensors, caplog, scale, word):
    class Scaled(LastStep):
        def forward(self, x, lengths):
            return super().forward(x, lengths) * scale

    with caplog.at_level(logging.WARNING):
        trained(f"{sensors} task.permute=[0,2,1] local.steps=20 local.clip_norm=1", model=Scaled())
    assert [word in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bptt.mode=chunked bptt.length=4", "needs sequences"),
        ("bptt.length=4", "needs both"),
        ("model=lstm", "sequences"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


def test_a_streaming_straggler_takes_fewer_steps(sensors):
    made = trainer(f"{sensors} bptt.mode=streaming bptt.length=1 local.steps=5 local.max_samples=999")
    clients = replace(made.clients(np.arange(2), "test", 1, 0.1, 0.0), effort=np.array([0.5, 1]))
    assert clients.fit(made.model).steps.tolist() == [3, 5]


@pytest.mark.parametrize("work", ["local.epochs=1", "local.steps=3"])
def test_a_constant_schedule_changes_nothing_about_a_streaming_fit(sensors, work):
    """A schedule needs the number of steps beforehand, which takes a pass through the stream."""
    made = trainer(f"{sensors} bptt.mode=streaming bptt.length=4 local.batch_size=2 {work}")
    clients = made.clients(np.arange(2), "test", 1, 0.1, 0.0)
    plain = clients.fit(made.model)
    scheduled = clients.fit(made.model, schedule=lambda done: 1.0)
    assert torch.equal(scheduled.weights, plain.weights)
    assert scheduled.steps.tolist() == plain.steps.tolist()
    assert scheduled.samples.tolist() == plain.samples.tolist()
