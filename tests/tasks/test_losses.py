import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import InputError, Loss, Spec, Task, from_tensors
from tests.built_in import L1, Bce, BceWithLogits, CrossEntropy, Kl, Mse, Nll
from tests.helpers import ALL_TRAIN, COMPOSER, trained, trainer

LOGITS = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 2, 1, 0, 2])
HOT = F.one_hot(LABELS).double()
WEIGHT = [0.5, 2.0, 3.0]
POSITIVE = [4.0, 1.0, 0.25]
W = torch.tensor(WEIGHT).double()
P = torch.tensor(POSITIVE).double()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (
            CrossEntropy,
            {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1},
            lambda r: F.cross_entropy(LOGITS, LABELS, W, ignore_index=1, label_smoothing=0.1, reduction=r),
        ),
        (Nll, {"weight": WEIGHT}, lambda r: F.nll_loss(LOGITS.log_softmax(1), LABELS, W, reduction=r)),
        (Kl, {}, lambda r: F.kl_div(LOGITS.log_softmax(1), HOT, reduction=r.replace("mean", "batchmean"))),
        (Bce, {"weight": WEIGHT}, lambda r: F.binary_cross_entropy(LOGITS.sigmoid(), HOT, W, reduction=r)),
        (
            BceWithLogits,
            {"weight": WEIGHT, "pos_weight": POSITIVE},
            lambda r: F.binary_cross_entropy_with_logits(LOGITS, HOT, W, pos_weight=P, reduction=r),
        ),
        (Mse, {}, lambda r: F.mse_loss(LOGITS.softmax(1), HOT, reduction=r)),
        (L1, {}, lambda r: F.l1_loss(LOGITS.softmax(1), HOT, reduction=r)),
    ],
)
def test_rows_add_up_to_torchs_loss(kind, settings, expected, reduction):
    loss = kind(reduction=reduction, **settings).bind(Spec("class", (1,), 3), torch.device("cpu"), torch.float64)
    total, denominator = loss(LOGITS, LABELS)
    torch.testing.assert_close(total.sum() / (denominator.sum() if reduction == "mean" else 1), expected(reduction))


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_a_summed_loss_takes_a_step_as_many_times_larger_as_there_are_rows(engine):
    data = from_tensors(LOGITS, LABELS, client=[0] * 7)
    summed = trained(f"{ALL_TRAIN} engine={engine} loss=nll loss.reduction=sum optimizer.lr=0.1", data=data)
    averaged = trained(f"{ALL_TRAIN} engine={engine} loss=nll optimizer.lr=0.7", data=data)
    torch.testing.assert_close(summed.model.weights, averaged.model.weights)


def test_weights_follow_the_model_to_its_device():
    loss = BceWithLogits(weight=WEIGHT, pos_weight=POSITIVE)
    loss.bind(Spec("class", (1,), 3), torch.device("meta"), torch.float32)
    assert {tensor.device.type for tensor in loss.tensors.values()} == {"meta"}


@pytest.mark.parametrize("name", [name for name in COMPOSER.options("loss") if name != "dice"])  # which needs masks
def test_every_loss_trains(name):
    work = "partition=iid partition.clients=3 local.steps=10 optimizer=adam optimizer.lr=0.02"
    made = trained(f"loss={name} {work}", rounds=3)
    assert made.evaluate(3).metrics["test/accuracy"] > 0.6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.reduction=none", "loss.reduction=none is not possible"),
        ("loss.weight=[1,2]", "one for each of 10"),
        ("loss.pos_weight=[1]", "has no loss.pos_weight"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


def test_a_loss_that_does_not_fit_the_targets_is_refused():
    with pytest.raises(InputError, match=r"does not fit regression targets\. Choose from: mse, l1"):
        trainer("loss=cross_entropy", data=from_tensors(torch.randn(90, 2), torch.randn(90)))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(3, 4)

    def forward(self, batch):
        return {"logits": self.heads(batch["x"])[:, :3], "extra": self.heads(batch["x"])[:, 3]}


class OwnTask(Task):
    def forward(self, model, batch):
        return model(batch)

    def loss(self, output, batch):
        return Loss(*self.criterion(output["logits"], batch["y"]))

    def auxiliary(self, name, output, batch):
        return output[name].square()

    def measure(self, output, batch):
        return {"extra": output["extra"]}

    def metrics(self, columns):
        return {"largest_extra": float(columns["extra"].max())}


@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_task_of_ones_own_with_an_auxiliary_loss(engine, weight):
    model = TwoHeads().double()
    data = from_tensors(LOGITS, LABELS, client=[0] * 7, test=(LOGITS, LABELS))
    task = {"_target_": f"{__name__}.OwnTask", "auxiliary_weights": {"extra": weight}}
    made = trained(f"data.val_fraction=0 engine={engine}", rounds=1, model=model, data=data, task=task)
    output = model({"x": LOGITS})
    (F.cross_entropy(output["logits"], LABELS) + weight * output["extra"].square().mean()).backward()
    expected = torch.cat([(tensor - 0.1 * tensor.grad).flatten() for tensor in model.parameters()])
    torch.testing.assert_close(made.model.weights, expected)
    assert ("train/extra_loss" in made.history[0]) == bool(weight)
    assert "test/largest_extra" in made.evaluate(1).metrics


def test_a_term_cannot_be_recorded_under_the_name_of_the_whole_loss():
    ones = torch.ones(2)
    with pytest.raises(InputError, match="another name"):
        Loss(ones, ones).plus(ones, name="train/loss")
