"""The special cases in which a method equals a simpler one, but not as plainly as in the contract suite."""

import pytest
import torch

from tests.algorithms.world import DATA, WORLD, model, model_for, overrides, personal_weights
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, trained

ONE_CLIENT = clients_of([13])
ALONE = f"{ALL_TRAIN} local.epochs=2 local.batch_size=4"


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["local", "fedbn", "fedper", "lg_fedavg", "fedsa_lora"])
def test_a_single_client_that_keeps_some_tensors_has_fedavgs_model(name):
    personal = trained(f"{ALONE} algo={name}", 3, model_for(name), ONE_CLIENT)
    fedavg = trained(ALONE, 3, model_for(name), ONE_CLIENT)
    assert_equal(personal_weights(personal)[0], fedavg.model.weights)


@pytest.mark.parametrize("method", ["fedamp algo.lam=0", "fedproto algo.lam=0 algo.predict=trained_head"])
def test_without_its_pull_it_is_local_training(method):
    special = trained(f"{WORLD} algo={method}", 3, model(), DATA)
    local = trained(overrides("local"), 3, model(), DATA)
    assert_equal(personal_weights(special), personal_weights(local))


@pytest.mark.parametrize(("name", "frozen"), [("fedbabu", "'3'"), ("ffa_lora", "lora_A")])
def test_its_global_model_is_that_of_fedavg_with_a_frozen_layer(name, frozen):
    def parameters(made):
        return made.context.layout.frozen | made.context.layout.named(made.model)

    special = trained(overrides(name), 3, model_for(name), DATA)
    fedavg = trained(f"{WORLD} params.freeze=[{frozen}]", 3, model_for(name), DATA)
    assert_equal(parameters(special), parameters(fedavg))


@pytest.mark.parametrize("name", ["fedrod", "fedlc"])
def test_with_balanced_classes_its_global_model_is_fedavgs(name):
    balanced = clients_of([12, 3, 9, 21, 6])
    assert_same_model(trained(overrides(name), 3, model(), balanced), trained(WORLD, 3, model(), balanced))


def test_fedexp_with_a_huge_epsilon_scores_the_mean_of_fedavgs_last_two_models():
    fedexp = trained(overrides("fedexp", "algo.epsilon=1e9"), 3, model(), DATA)
    fedavg = trained(WORLD, 2, model(), DATA)
    second = fedavg.model.weights.clone()
    fedavg.advance(3)
    assert_equal(fedexp.model.weights, (second + fedavg.model.weights) / 2)


def test_fedasync_that_takes_each_model_whole_from_a_single_client_is_fedavg():
    whole_batches = f"{ALL_TRAIN} local.epochs=2 local.batch_size=null"  # a job shuffles otherwise than a round
    fedasync = trained(f"{whole_batches} algo=fedasync algo.alpha=1 algo.mu=0", 3, model(), ONE_CLIENT)
    assert_same_model(fedasync, trained(whole_batches, 3, model(), ONE_CLIENT))
