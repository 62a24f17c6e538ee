"""One weight, and numbers that can be followed on paper."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fl_experiments import InputError, from_tensors
from fl_experiments.algorithms import Views
from fl_experiments.algorithms.few_labels.pseudo_labels import StudentLoss
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained, trainer

# The loss is (w - y)², so a step at rate 1/4 moves w half way to y. Client a has a row with y = 4, b three with y = 8.
POINTS = from_tensors(torch.ones(4, 1), torch.tensor([4.0, 8, 8, 8]), client=list("abbb"), task="regression")


def one_weight(overrides, rounds=1, layers=1):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(layers)))
    for number, layer in enumerate(model):
        nn.init.constant_(layer.weight, min(number, 1))
    return trained(f"{ALL_TRAIN} optimizer.lr=0.25 local.epochs=2 {overrides}", rounds, model, POINTS)


@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (3 + 3 * 6) / 4),  # a: 0, 2, 3; b: 0, 4, 6
        ("weighting=uniform", (3 + 6) / 2),
        ("weighting=processed local.batch_size=1 local.max_samples=3", (2 * 3 + 3 * 7) / 5),
        ("algo=fedprox algo.mu=1", (2.5 + 3 * 5) / 4),  # the second step also goes back by w / 4
        ("algo=fedprox algo.mu=1 local.clip_value=7", (2.4375 + 3 * 3.5) / 4),  # a: -7, then -4.5 + 1.75; b: -7, -7
        ("server_optimizer.lr=2 server_clip_norm=1.5", 3),
        ("optimizer.momentum=0.5", (4 + 3 * 8) / 4),
    ],
)
def test_one_round(engine, overrides, expected):
    assert one_weight(f"engine={engine} {overrides}").model.weights.item() == pytest.approx(expected)


def test_the_recorded_values():
    found = one_weight("algo=fedprox algo.mu=1 gradients.statistics=true").history[0]
    expected = {
        "train/loss": (2 * 10 + 6 * 40) / 8,  # a: 16 and 4, over 2 samples; b: 64 and 16, over 6
        "train/proximal_term": (2.5**2 + 5**2) / 4,
        "train/drift": 3.75,
        "train/update_norm": 4.375,
        "gradient/mean": (-5 - 10) / 2,  # a's gradients are -8 and -2, and b's twice that
        "gradient/variance": (9 + 36) / 2,
        "gradient/magnitude": 1.5 * 34**0.5,
        "gradient/norm": 1.5 * 68**0.5,
        "bytes/up": 16,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_anchor_is_the_rounds_global_model_and_optimizers_start_afresh():
    # From 4.375, a has half of (4 - w), then a quarter of that back; so each client ends 5/8 of the way to its y.
    assert one_weight("algo=fedprox algo.mu=1", rounds=2).model.weights.item() == pytest.approx(4.375 + 0.625 * 2.625)
    assert one_weight("optimizer.momentum=0.5", rounds=2).model.weights.item() == pytest.approx(7)


def test_dga_weighs_by_a_softmax_of_the_loss():
    share = 1 / (1 + math.exp(-0.1 * (40 - 10)))
    assert one_weight("algo=dga algo.beta=0.1").model.weights.item() == pytest.approx(share * 3 + (1 - share) * 6)
    assert one_weight("algo=dga algo.beta=1000 engine.block=1").model.weights.item() == 3


def test_a_late_update_counts_in_the_next_round():
    made = one_weight("algo=dga algo.beta=0 algo.late_probability=1", rounds=2)
    assert "train/update_norm" not in made.history[0]
    assert made.model.weights.item() == 4.5


def test_a_larger_mu_shows_less_drift():
    drifts = [trained(f"algo=fedprox algo.mu={mu}", 1).history[0]["train/drift"] for mu in (0, 0.1, 1)]
    assert drifts[0] > drifts[1] > drifts[2]


@pytest.mark.parametrize("confidence", ["variance", "entropy"])
@pytest.mark.parametrize("kl_target", ["local", "loser"])
def test_fedlabels_selection_and_loss(confidence, kl_target):
    # Row 0: both say 0, the local one surer. 1: they disagree, the global one surer. 2: too unsure. 3: a tie, at odds.
    first = {"global": [0.8, 0.1, 0.6, 0.75], "local": [0.9, 0.7, 0.55, 0.25], None: [0.6, 0.3, 0.5, 0.2]}
    logits = {who: torch.tensor([[p, 1 - p] for p in each], dtype=torch.float64).log() for who, each in first.items()}
    numbers = {"temperature": 1.0, "threshold": 0.7, "label_weight": 2.0, "kl_weight": 5.0, "noise": 0.0}
    step = SimpleNamespace(
        batch={"x": torch.zeros(4, 1), "key": torch.arange(4), "hidden_label": torch.tensor([0, 0, 0, 0])},
        number=lambda name: torch.full((4,), numbers[name], dtype=torch.float64),
        teacher=lambda name, x: logits[name],
        forward=lambda x: logits[None],
        client_total=lambda values: values.sum().expand(4),
    )
    loss = StudentLoss(Views(), confidence, kl_target, strong_view=False)(step)

    def entropy(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p) + 1e-5

    ratio = 0.3**2 / 0.4**2 if confidence == "variance" else entropy(0.9) / entropy(0.8)
    p = 0.9 if kl_target == "local" else 0.8
    divergence = p * math.log(p / 0.6) + (1 - p) * math.log((1 - p) / 0.4)
    expected = 2 * -math.log(0.6 * 0.7 * 0.2) / 3 + 5 * ratio * divergence
    assert loss.denominator.tolist() == [1, 1, 0, 1]
    assert loss.total.sum() / 3 == pytest.approx(expected)
    shares = {
        name.removeprefix("fedlabels/"): float(top.sum() / bottom.sum()) for name, (top, bottom) in loss.shares.items()
    }
    assert shares == pytest.approx(
        {"kept": 3 / 4, "won_by_local": 1 / 3, "won_by_global": 2 / 3, "pseudo_label_accuracy": 2 / 3}
    )


SEMI = "algo=fedlabels algo.burn_in=1 algo.threshold=0.3"


@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize(
    ("overrides", "accuracy"),
    [
        (SEMI, "fedlabels/pseudo_label_accuracy"),
        ("algo=fixmatch algo.threshold=0.3", "fixmatch/pseudo_label_accuracy"),
        (
            "algo=fixmatch algo.threshold=0.3 faults.kind=label_flip faults.fraction=0.5",
            "fixmatch/pseudo_label_accuracy",
        ),
        ("algo=strong_view", None),
    ],
)
def test_hidden_labels_never_reach_training(overrides, accuracy, engine):
    data = clients_of([30, 20])
    honest = trained(f"{overrides} engine={engine}", data=data)
    split = honest.setup.federation
    split.rows.columns["y"][split.unlabelled.rows] = 0
    blind = trained(f"{overrides} engine={engine}", data=data)
    assert_same_model(honest, blind, 0)
    first = honest.history[1]
    second = blind.history[1]
    assert {name for name in first if first[name] != second[name]} == {accuracy} - {None}


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_clients_with_no_labels_or_less_than_a_batch_train_in_train_mode(engine):
    made = trained(f"{SEMI} {ALL_TRAIN} engine={engine} model.norm=batch", 3, data=clients_of([1, 2, 1, 3, 50]))
    assert 0 in made.setup.federation.train.sizes
    assert made.history[2]["fedlabels/kept"] > 0
    assert made.context.layout.named(made.model)["hidden1_norm.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=scaffold optimizer=adam", "counts the steps of SGD"),
        ("algo=scaffold weighting=processed", "weights that stay fixed"),
        ("algo=fednova optimizer=adam", "steps of SGD"),
        ("algo=moon model=linear", "before a last linear"),
        ("algo=fedbn", "model.norm=batch"),
        ("algo=fedper model=linear", "leaves none"),
        ("algo=fedlabels data.labelled_fraction=1", "needs unlabelled rows"),
        ("algo=fixmatch data.labelled_fraction=1", "FixMatch needs unlabelled rows"),
        ("algo=dga weighting=uniform", "weighs the clients itself"),
        ("algo=local server_optimizer=adam", "nothing is sent"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)
