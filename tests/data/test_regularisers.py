"""Cutout, RandAugment and mixup."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from fl_experiments import Classification, InputError, Loss, from_tensors, run
from fl_experiments.algorithms import Objective, Pass
from fl_experiments.algorithms.global_model.fedntd import not_true_distillation
from fl_experiments.core import randomness
from fl_experiments.core.mixup import PARTNER_SHARE, mixed_batch
from fl_experiments.core.objective import loss_of
from fl_experiments.data.augment import Crop
from tests.engines.test_agreement import both
from tests.helpers import ALL_TRAIN, EXACT, assert_same_model, clients_of, metrics_of, trained, trainer

ALL = "augment.cutout=3 augment.randaugment=2 augment.mixup=0.8"
SIZES = [6, 4, 1]  # in batches of 4: a short last batch, an exact fit, and one row
IMAGES = clients_of(SIZES, (2, 6, 6))
KEYS = torch.from_numpy(randomness.mix(1, np.arange(600)).view(np.int64))


def test_cutout_blanks_a_square_around_any_pixel_after_normalising():
    crop = Crop(mean=(0.5,), cutout=4)
    x = torch.ones(600, 2, 5, 7)
    blank = crop(x, KEYS) == 0
    expected = set()
    for row, column in np.ndindex(5, 7):
        mask = torch.zeros(2, 5, 7, dtype=torch.bool)
        mask[:, max(row - 2, 0) : row + 2, max(column - 2, 0) : column + 2] = True
        expected.add(mask.numpy().tobytes())
    assert {each.numpy().tobytes() for each in blank} == expected
    assert crop(x, None).eq(0.5).all()


def test_randaugment_treats_rows_apart_and_a_clips_frames_alike():
    x = torch.rand(40, 3, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    crop = Crop(operations=2, magnitude=0.9)
    views = crop(x, KEYS[:40])
    assert (views != x).flatten(1).any(1).float().mean() > 0.9 and crop(x, None).equal(x)
    assert (views != replace(crop, operations=1)(x, KEYS[:40])).flatten(1).any(1).float().mean() > 0.7
    torch.testing.assert_close(crop(x[7:9], KEYS[7:9]), views[7:9])
    torch.testing.assert_close(crop(torch.stack([x, x], 1), KEYS[:40]), torch.stack([views, views], 1))


@pytest.mark.parametrize("parts", [1, 2])
def test_partners_are_a_permutation_of_the_real_rows_of_one_batch(parts):
    keys = randomness.mix(3, np.arange(4000)).reshape(50, 10, 8)
    real = np.arange(8) < 2 * np.random.default_rng(0).integers(1, 5, (50, 10, 1))
    row = torch.arange(4000)
    mixed = mixed_batch({"x": row.double()[:, None], "y": row}, keys, real, 0.4, parts)
    partner = mixed["partner/y"]
    share = mixed[PARTNER_SHARE]
    assert partner.sort().values.equal(row) and (partner // 8).equal(row // 8) and (partner % parts).equal(row % parts)
    assert (real.flatten()[partner] == real.flatten()).all() and (partner != row).sum() > 1200
    torch.testing.assert_close(mixed["x"][:, 0], (1 - share) * row + share * partner)
    assert stats.kstest(share, lambda value: 2 * stats.beta.cdf(value, 0.4, 0.4)).pvalue > 0.01


class Recording(nn.Linear):
    """Keeps what it trains on."""

    seen = []  # noqa: RUF012

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            Recording.seen.append(x.clone())
        return super().forward(x)


def test_mixup_trains_as_torch_does_with_soft_labels():
    # Each row is its own one-hot vector, so a mixed input shows the shares in it.
    labels = torch.arange(7) % 3
    data = from_tensors(torch.eye(7).double(), labels, client=["a"] * 7)
    model = Recording(7, 3).double()
    made = trainer(f"{ALL_TRAIN} engine=loop augment.mixup=2 local.batch_size=4 optimizer.lr=0.5", model, data)
    Recording.seen.clear()
    made.advance(1)
    batches = Recording.seen[-2:]
    assert [len(x) for x in batches] == [4, 3] and (batches[0] > 0).sum() > 4
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for x in batches:
        optimizer.zero_grad()
        F.cross_entropy(plain(x), x @ F.one_hot(labels).double()).backward()
        optimizer.step()
    torch.testing.assert_close(made.model.weights, nn.utils.parameters_to_vector(plain.parameters()))


def test_a_loss_that_reads_the_labels_gets_both_from_one_pass():
    task = trainer(ALL_TRAIN, data=clients_of(SIZES)).context.task
    logits = {None: torch.randn(5, 3), "global": torch.randn(5, 3)}
    calls = []

    def forward(batch, teacher, features):
        calls.append(teacher)
        return logits[teacher].clone()

    def in_place(step):
        return task.loss(step.forward().mul_(2), step.batch)

    def view(**columns):
        numbers = {"beta": torch.ones(1), "temperature": torch.ones(1)}
        return Pass(task, {"x": torch.zeros(5, 4), **columns}, forward, 1, None, numbers)

    own = torch.tensor([0, 1, 2, 0, 1])
    other = torch.tensor([1, 1, 0, 2, 2])
    share = torch.rand(5) / 2
    for loss, passes in ((not_true_distillation, [None, "global"]), (in_place, [None])):
        expected = (1 - share) * loss(view(y=own)).total + share * loss(view(y=other)).total
        calls.clear()
        found = loss_of(Objective(loss), view(y=own, **{"partner/y": other, PARTNER_SHARE: share}))
        torch.testing.assert_close(found.total, expected)
        assert calls == passes


@pytest.mark.parametrize(
    "overrides",
    [
        "model=linear",
        "model.norm=batch local.micro_batch_size=3 loss.weight=[1,5,0.2]",
        "algo=fedlc",
        "algo=fedrod",
        "algo=fedntd",
        "algo=fedproto",
        "algo=per_fedavg",
        "algo=fedlabels algo.burn_in=0 algo.threshold=0.1 algo.student_steps=2 data.labelled_fraction=0.5",
    ],
)
def test_engines_agree(overrides, caplog):
    with caplog.at_level("INFO"):
        both(f"{ALL} {overrides}", data=IMAGES)
    assert caplog.text.count("one client at a time") == 1  # the loop engine's
    assert "fused" in caplog.text or overrides != "model=linear"


def test_engines_agree_under_dp_sgd():
    keys = "privacy=example privacy.noise=0.5"
    augmented = both(f"{keys} augment.cutout=3 augment.randaugment=1", data=IMAGES)
    plain = trained(f"{ALL_TRAIN} local.batch_size=4 engine=loop {keys}", data=IMAGES)
    assert not augmented.model.weights.allclose(plain.model.weights)


class OwnLoss(Classification):
    def loss(self, output, batch):
        total = F.cross_entropy(output, batch["y"], reduction="none")
        return Loss(total, torch.ones_like(total))


class OwnForward(Classification):
    def forward(self, model, batch):
        return model(batch["x"]) - F.one_hot(batch["y"], 3)


def test_a_task_of_ones_own_is_mixed_alike():
    keys = f"{ALL_TRAIN} local.batch_size=4 augment.mixup=1"
    own = trained(f"{keys} engine=loop", data=IMAGES, task={"_target_": f"{__name__}.OwnLoss"})
    assert_same_model(own, trained(keys, data=IMAGES))
    with pytest.raises(InputError, match="may read the label"):
        trainer(keys, data=IMAGES, task={"_target_": f"{__name__}.OwnForward"})


def test_it_resumes_exactly(tmp_path):
    keys = f"{EXACT} {ALL} clients_per_round=3 local.steps=2".split()
    run(*keys, "rounds=2", f"hydra.run.dir={tmp_path}/whole", quiet=True)
    run(*keys, "rounds=1", f"hydra.run.dir={tmp_path}/parts", quiet=True)
    run(f"resume={tmp_path}/parts", "rounds=2", quiet=True)
    assert metrics_of(tmp_path / "parts")[-1] == metrics_of(tmp_path / "whole")[-1]


MASKS = from_tensors(torch.rand(8, 1, 6, 6), torch.rand(8, 6, 6), client=["a"] * 8)


@pytest.mark.parametrize(
    ("keys", "data", "message"),
    [
        ("augment.mixup=1 privacy=example privacy.noise=1", IMAGES, "acts on its partner"),
        ("augment.mixup=1 algo=fixmatch", IMAGES, "rows that have none"),
        ("augment.cutout=7", IMAGES, "side of 6"),
        ("augment.magnitude=0.3", IMAGES, "which is off"),
        ("augment.mixup=1 augment.cutout=1", clients_of(SIZES), "cutout applies to images"),
        ("augment.randaugment=1", MASKS, "masks would not follow"),
    ],
)
def test_refusals(keys, data, message):
    with pytest.raises(InputError, match=message):
        trained(f"{ALL_TRAIN} engine=loop {keys}", 1, data=data)


def test_mixup_refuses_text(verses):
    with pytest.raises(InputError, match="sequences or texts"):
        trainer(f"{verses} augment.mixup=1")
