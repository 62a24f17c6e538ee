"""Each algorithm on its defaults, in a setting that it was made for: it learns, and its own part acts.

A default can be right by the formulas and still do nothing, as a threshold that is never passed.
"""

from functools import cache

import pytest
import torch

from tests.helpers import COMPOSER, NEED_LORA, trained

DIGITS = "partition.clients=10 clients_per_round=5 model.hidden=[16]"
TRAINING = "optimizer.lr=0.3 local.batch_size=32 local.epochs=2"
SKEWED = "partition.alpha=0.2"
IN_GROUPS = "partition=iid shift=rotation clients_per_round=10"
FEW_LABELS = "data.labelled_fraction=0.3 local.epochs=6"
SLOW_AND_FAST = "system=lognormal clients_per_round=10"
SETTINGS = {
    "fedbn": "partition=iid shift=noise model.norm=batch",
    "ifca": IN_GROUPS,
    "fedamp": f"{SKEWED} clients_per_round=10",
    "diloco": f"{SKEWED} optimizer.lr=0.01",
    "fedtgp": f"{SKEWED} clients_per_round=10 model.hidden=[64] optimizer.lr=0.05",
    "fedcm": f"{SKEWED} local.batch_size=16",
    "pfedme": f"{SKEWED} local.batch_size=16 optimizer.lr=0.1",  # lam times the rate must be below 2
    "fednova": "partition=quantity",
    "fltrust": "partition=iid faults.fraction=0.2 data.server_fraction=0.1",
    "feddf": f"{SKEWED} data.server_fraction=0.1",
    "fedlabels": FEW_LABELS,
    "fixmatch": FEW_LABELS,
    "strong_view": FEW_LABELS,
    "fedbuff": SLOW_AND_FAST,
    "fedasync": SLOW_AND_FAST,
    "gossip": f"{SKEWED} clients_per_round=10",
    "gradient_tracking": f"{SKEWED} clients_per_round=10",
    "heterofl": "partition=iid model.hidden=[64]",
    "fedrolex": "partition=iid model.hidden=[64]",
}
CONTROLS = {
    "fedspeed": "feddyn",
    "fedrolex": "heterofl",
    "gradient_tracking": "gossip",
    "fedpac": "fedrep algo.head_epochs=1",
    "fedtgp": "fedproto",
    "fedgh": "fedgh algo.server_lr=0",
    "fedproto": "fedproto algo.lam=0",
    "fedamp": "local",
    "fedrep": "fedper",
    "ditto": "ditto algo.lam=0",
    "dga": "dga algo.beta=0",
    "qffl": "qffl algo.q=0",
    "fedexp": "fedexp algo.epsilon=1e9",
    "diloco": "fedavg optimizer=adamw server_optimizer=nesterov",
    "fedbuff": "fedbuff algo.staleness=constant",
    "fedasync": "fedasync algo.staleness=constant",
}
"""What is left of a method without its own part, where that is not FedAvg."""
ELSEWHERE = ("cfl", *NEED_LORA)
"""These need other data or another model. test_global_and_personal.py and test_lora.py run them on their defaults."""
ROUNDS = {"fedlabels": 22, "fedasync": 40, "fedtgp": 3}
"""FedLabels begins in round 20, and a round of FedAsync is one upload. FedTGP's rounds are slow. The others get six."""


@cache
def outcome(name, setting, rounds):
    """The trainer, and the weights that each client would predict with."""
    made = trained(f"{DIGITS} {TRAINING} {setting} algo={name} rounds={rounds}", rounds)
    clients = made.scored_clients(made.setup.federation.trainable, rounds)
    return made, made.algorithm.personal(clients, made.server_state(rounds)).for_clients(10).weights


@pytest.mark.parametrize("name", sorted(set(COMPOSER.options("algo")) - {"fedavg", "centralized", *ELSEWHERE}))
def test_it_learns_and_differs_from_the_method_without_its_own_part(name):
    setting = SETTINGS.get(name, SKEWED)
    rounds = ROUNDS.get(name, 6)
    made, weights = outcome(name, setting, rounds)
    _, control = outcome(CONTROLS.get(name, "fedavg"), setting, rounds)
    scores = made.evaluate(rounds).metrics
    assert "inactive" not in made.remarks()
    assert scores["val/personal/accuracy" if made.selects_personal else "val/accuracy"] > 0.3
    assert torch.dist(weights, control) > 0.005 * control.norm()
