"""On a convex problem, each method must end at the point that its theory names, as SciPy finds it.

The references know the objectives and nothing of the methods' steps, so they share no mistake with the code.
"""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize

from fl_experiments import from_tensors
from tests.helpers import ALL_TRAIN, kept, trained, trainer

DECAY = 0.3
FULL_BATCHES = "model=linear local.batch_size=null clients_per_round=null"
DIGITS = f"{FULL_BATCHES} partition.clients=5 partition.alpha=0.3 data.val_fraction=0 data.test_fraction=0.8"
DECAYED = f"{DIGITS} optimizer.weight_decay={DECAY} optimizer.lr=0.15 local.steps=4"
EXACT = 1e-6
"""In each weight. The solver is good to about 1e-8."""


def client_losses(made, decay=DECAY):
    """Each client's softmax regression, as a function of the matrix and the bias end to end."""
    federation = made.setup.federation
    classes = federation.spec.outputs

    def loss_on(rows):
        x = rows["x"].flatten(1).cpu().double()
        y = rows["y"].cpu()
        return lambda w: F.cross_entropy(x @ w[:-classes].view(classes, -1).T + w[-classes:], y) + decay / 2 * w @ w

    return [loss_on(federation.rows.take(federation.train[client])) for client in federation.trainable]


def client_shares(made, weighting="examples"):
    sizes = made.setup.federation.train.sizes
    assert sizes.max() > 1.5 * sizes.min()  # or a wrong weighting would pass
    return sizes / sizes.sum() if weighting == "examples" else np.full(len(sizes), 1 / len(sizes))


def minimiser(objective, shape):
    def value_and_gradient(flat):
        w = torch.tensor(flat, requires_grad=True)
        value = objective(w.view(shape))
        return value.item(), torch.autograd.grad(value, w)[0].numpy()

    start = np.zeros(np.prod(shape))
    found = minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 1e-10})
    assert abs(found.jac).max() < 1e-7
    return torch.from_numpy(found.x).view(shape)


@cache
def pooled_minimiser(weighting):
    made = trainer(DECAYED)
    terms = list(zip(client_shares(made, weighting), client_losses(made), strict=True))
    return minimiser(lambda w: sum(share * loss(w) for share, loss in terms), made.model.weights.shape)


def distance(first, second):
    return (first.cpu() - second.cpu()).abs().max().item()


@pytest.mark.parametrize(
    ("method", "weighting", "rounds"),
    [
        ("algo=scaffold weighting=uniform", "uniform", 80),
        ("algo=scaffold clients_per_round=3", "examples", 80),
        ("algo=scaffold optimizer.momentum=0.5 optimizer.lr=0.1", "examples", 80),
        ("algo=feddyn algo.alpha=1", "examples", 80),
        ("algo=gradient_tracking local.steps=1 optimizer.lr=0.3", "uniform", 160),
        ("algo=gradient_tracking topology=exponential", "uniform", 80),
        ("algo=fedvarp clients_per_round=3 local.steps=1 optimizer.lr=0.3", "examples", 160),
        ("algo=feddyn algo.alpha=1 clients_per_round=3", "examples", 100),
    ],
)
def test_a_method_that_corrects_the_drift_reaches_the_pooled_minimiser(method, weighting, rounds):
    made = trained(f"{DECAYED} {method}", rounds)
    assert distance(made.model.weights, pooled_minimiser(weighting)) < EXACT


@pytest.mark.parametrize(
    ("method", "weighting", "rounds"),
    [
        ("algo=fedavg", "examples", 80),
        ("algo=gossip local.steps=1 optimizer.lr=0.4", "uniform", 120),
    ],
)
def test_one_that_does_not_comes_to_rest_short_of_it(method, weighting, rounds):
    made = trained(f"{DECAYED} {method}", rounds)
    before = made.model.weights.clone()
    made.advance(rounds + 1)
    assert distance(made.model.weights, before) < EXACT
    assert 1000 * EXACT < distance(made.model.weights, pooled_minimiser(weighting)) < 0.05


def test_dittos_personal_models_minimise_their_loss_plus_the_pull_to_the_global_model():
    made = trained(f"{DECAYED} algo=ditto algo.lam=0.7", 80)
    w = made.model.weights.cpu()
    personal = kept(made, "weights")
    for client, loss in enumerate(client_losses(made)):
        expected = minimiser(lambda v, loss=loss: loss(v) + 0.7 / 2 * (v - w).square().sum(), w.shape)
        assert distance(personal[client], expected) < EXACT


def test_pfedme_minimises_the_moreau_envelopes_and_its_global_model_is_the_mean_of_the_personal_ones():
    inner = f"algo.lam=2 algo.personal_steps=14 algo.personal_lr=0.27 algo.personal_decay={DECAY}"
    made = trained(f"{DIGITS} algo=pfedme {inner} local.steps=1 optimizer.lr=1.2", 40)
    shares = client_shares(made)
    losses = client_losses(made)

    def jointly(models):
        w, *own = models
        terms = zip(shares, losses, own, strict=True)
        return sum(share * (loss(v) + 2 / 2 * (v - w).square().sum()) for share, loss, v in terms)

    expected = minimiser(jointly, (6, len(made.model.weights)))
    personal = torch.stack([weights for _, weights in sorted(kept(made, "weights").items())]).cpu()
    assert distance(made.model.weights, torch.from_numpy(shares) @ personal) < EXACT
    assert distance(made.model.weights, expected[0]) < EXACT
    assert distance(personal, expected[1:]) < EXACT


def test_qffl_minimises_the_sum_of_the_losses_to_the_power_q_plus_one():
    # The digits are separable, so without weight decay they have no minimiser. These clients' classes overlap.
    rng = np.random.default_rng(0)
    client = np.repeat([0, 1, 2], [30, 50, 90])
    x = rng.normal(size=(len(client), 2))
    logits = np.einsum("ri,ric->rc", x, rng.normal(size=(3, 2, 3))[client]) * (1 + client[:, None])
    data = from_tensors(x, (logits + rng.gumbel(size=logits.shape)).argmax(1), client=client)
    made = trained(f"{ALL_TRAIN} {FULL_BATCHES} algo=qffl algo.q=2 local.steps=1 optimizer.lr=1.5", 150, data=data)
    losses = client_losses(made, decay=0)

    def centred(w):
        """A shift of all logits alike changes no loss."""
        table = torch.column_stack([w[:-3].view(3, 2), w[-3:]])
        return table - table.mean(0)

    def distance_at(power):
        expected = minimiser(lambda w: sum(loss(w) ** power for loss in losses), (9,))
        return distance(centred(made.model.weights), centred(expected))

    assert distance_at(3) < EXACT
    assert distance_at(2) > 1000 * EXACT
