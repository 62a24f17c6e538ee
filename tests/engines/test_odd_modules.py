"""Modules that squeeze their output, TorchScript, and work that is too large: each trains, or gets one message."""

import pytest
import torch
from torch import nn

from fl_experiments import InputError, from_tensors
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, needs_torchscript, trained, trainer

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.usefixtures("real_proof")]
DATA = clients_of([9, 1, 6])  # batches of 4 leave single rows
WORLD = f"{ALL_TRAIN} local.batch_size=4"


class Net(nn.Module):
    def __init__(self, end=lambda x: x, middle=lambda x: x, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(4, 3)
        self.head = nn.Linear(3, outputs)
        self.middle = middle
        self.end = end

    def forward(self, x):
        return self.end(self.head(self.middle(self.body(x).tanh())))


@pytest.mark.parametrize(
    "overrides", ["engine=stacked", "engine=loop", "algo=fedproto", "algo=centralized", "local.micro_batch_size=1"]
)
@pytest.mark.parametrize("place", ["end", "middle"])
def test_a_module_that_squeezes_trains_as_one_that_does_not(place, overrides):
    config = f"{WORLD} {overrides}"
    assert_same_model(trained(config, 2, Net(**{place: torch.squeeze}), DATA), trained(config, 2, Net(), DATA))


class Normalised(Net):
    def __init__(self, end):
        super().__init__(end, nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.3)))


def test_a_single_row_keeps_its_statistics_and_dropout_mask():
    config = f"{WORLD} engine=stacked"
    assert_same_model(*(trained(config, 2, Normalised(end), DATA) for end in (torch.squeeze, torch.clone)))


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_a_squeezing_module_is_private_and_scores_single_rows(engine):
    config = f"engine={engine} privacy=example privacy.noise=1e-9 eval.batch_size=1 local.batch_size=100"
    data = clients_of([12, 9])
    squeezed, plain = (trained(config, 1, Net(end), data) for end in (torch.squeeze, torch.clone))
    assert squeezed.evaluate(1).metrics == pytest.approx(plain.evaluate(1).metrics)


@pytest.mark.parametrize("rows", [9, 10])  # without a single row, the fused step serves
def test_a_squeezed_regression_is_not_broadcast(rows):
    x = torch.randn(rows + 4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    data = from_tensors(x, x[:, 0], client=[0] * rows + [1] * 4)
    assert_same_model(*(trained(WORLD, 2, Net(end, outputs=1), data) for end in (torch.squeeze, torch.clone)))
    with pytest.raises(InputError, match="return rows × 1 values"):
        trainer(WORLD, Net(), data)


class Steps(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class SqueezedSteps(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze(1)


@needs_torchscript
def test_a_sequence_model_may_squeeze_or_be_scripted(sensors):
    config = f"{sensors.replace('model.hidden=[5]', '')} local.batch_size=1"
    plain = Steps(2, 3)
    squeezed = SqueezedSteps(2, 3)
    squeezed.load_state_dict(plain.state_dict())
    scripted = torch.jit.trace(plain, torch.zeros(5, 2, 2))
    expected = trained(config, 1, plain)
    assert_same_model(trained(config, 1, squeezed), expected)
    assert_same_model(trained(config, 1, scripted), expected)


def test_a_module_that_cannot_take_one_row_gets_a_message():
    with pytest.raises(InputError, match=r"batch of one row: .*test_odd_modules\.py, line .*squeeze"):
        trained(f"{WORLD} engine=loop", 1, Net(lambda x: x.squeeze().log_softmax(1)), DATA)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.linear(x * self.scale)


@pytest.mark.parametrize("algo", ["fedavg", "fedntd"])
@needs_torchscript
def test_torchscript_with_a_buffer_trains(algo):
    plain = Scaled()
    config = f"{WORLD} algo={algo}"
    expected = trained(config, 2, plain, DATA)
    for script in (torch.jit.trace(plain, torch.zeros(2, 4)), nn.Sequential(torch.jit.trace(plain, torch.zeros(2, 4)))):
        assert_same_model(trained(config, 2, script, DATA), expected)


def traced(*layers):
    return torch.jit.trace(nn.Sequential(nn.Linear(4, 3), *layers), torch.zeros(2, 4), check_trace=False)


@pytest.mark.parametrize(
    ("make", "overrides", "cause"),
    [
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))), "", "BatchNorm"),
        (lambda: traced(nn.Dropout()), "", "keeps dropout on"),
        (lambda: traced(nn.Linear(3, 3)), "algo=moon", "needs the model's layers"),
    ],
)
@needs_torchscript
def test_torchscript_that_would_go_wrong_is_refused(make, overrides, cause):
    with pytest.raises(InputError, match=f"{cause}.*before torch.jit.script"):
        trainer(f"{WORLD} {overrides}", make(), DATA)


class WithFeatures(Net):
    def forward(self, x):
        features = self.body(x)
        return features, self.head(features)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(4, 3)

    def forward(self, x):
        return self.auxiliary(x), super().forward(x)


@pytest.mark.parametrize("make", [WithFeatures, TwoHeads, lambda: Net(lambda z: (z.softmax(1), z))])
def test_a_first_output_that_may_not_be_the_logits_is_refused(make):
    with pytest.raises(InputError, match="could each be the logits"):
        trainer(WORLD, make(), DATA)


def test_what_is_computed_from_the_logits_may_follow_them():
    assert_same_model(trained(WORLD, 1, Net(lambda z: (z, -z)), DATA), trained(WORLD, 1, Net(), DATA))


@pytest.mark.parametrize(
    ("algo", "key"),
    [
        ("fedavg", "eval.finetune_steps=600000"),
        ("centralized", "eval.finetune_steps=600000"),
        ("fedbabu", "algo.finetune_epochs=600000"),
        ("fedrep", "algo.head_epochs=600000"),
        ("fedlabels", "algo.student_steps=600000"),
        ("fixmatch local.steps=100000", "algo.unlabelled_ratio=1000"),
    ],
)
def test_work_that_comes_late_is_refused_at_once_by_its_key(algo, key):
    with pytest.raises(InputError, match=f"With {key}, .* limit"):
        trainer(f"algo={algo} {key} rounds=50 eval.every=50")
