"""Mistakes that other implementations of these methods make, and settings that the methods cannot take."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from fl_experiments import InputError, from_tensors, run
from fl_experiments.algorithms import Survey
from fl_experiments.algorithms.samplers.by_size import by_size
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.engines.packing import run_together
from tests.algorithms import transcriptions
from tests.algorithms.test_by_hand import POINTS, one_weight
from tests.algorithms.transcriptions import BODY, HEAD
from tests.algorithms.world import DATA, WORLD, World, model, overrides, personal_weights
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, job, kept, trained, trainer

MOVING = "optimizer.momentum=0.9 optimizer.weight_decay=0.1"


def test_by_size_draws_distinct_clients_in_proportion_to_their_rows():
    survey = Survey(np.array([9, 1, 0, 3, 6]), None)
    rng = np.random.default_rng(0)
    population = np.arange(1, 5)
    counts = np.bincount([by_size(population, 1, 1, rng, survey)[0] for _ in range(3000)])
    assert counts / 3000 == pytest.approx([0, 0.1, 0, 0.3, 0.6], abs=0.025)
    assert sorted(by_size(population, 4, 1, rng, survey)) == [1, 3, 4]


def test_fedexp_saves_the_mean_of_its_last_two_iterates(tmp_path):
    # Clients with y = 8 and -4 go 3/4 of the way. From 0 that is 6 and -3, so the rate is 22.5 / (2 · 1.5²) = 5, and
    # the iterate 7.5. From there, they move by 0.375 and -8.625: the rate is 37.27 / (2 · 4.125²) = 1.095.
    data = from_tensors(torch.ones(2, 1), torch.tensor([8.0, -4]), client=list("ab"), task="regression")
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    config = f"{ALL_TRAIN} algo=fedexp algo.epsilon=1e-12 optimizer.lr=0.25 local.epochs=2 rounds=2"
    saved = run(*config.split(), model=module, data=data, folder=tmp_path, quiet=True).model
    second = 7.5 - (0.375**2 + 8.625**2) / 2 / (2 * 4.125)
    assert saved.weight.item() == pytest.approx((7.5 + second) / 2)


def test_fedacg_scores_the_mean_and_measures_updates_from_the_look_ahead():
    # Round 1 ends at 4.5, so round 2 starts at 6.75. The clients go 3/4 of the way from there to 4 and to 8.
    made = one_weight("algo=fedacg algo.lam=0.5 algo.mu=0 weighting=uniform", rounds=2)
    assert made.model.weights.item() == pytest.approx(6.75 + 0.75 * (6 - 6.75))
    assert made.history[1]["train/drift"] == pytest.approx(0.75 * (2.75 + 1.25) / 2)


def test_qffl_takes_each_clients_own_loss_from_before_training():
    # The losses at 0 are 16 and 64, the updates 3 and 6, and L is 4.
    expected = (16 * 12 + 64 * 24) / (12**2 + 4 * 16 + 24**2 + 4 * 64)
    assert one_weight("algo=qffl algo.q=1").model.weights.item() == pytest.approx(expected)
    # 64^1000 overflows. Only the second client counts then, with a tiny step.
    assert one_weight("algo=qffl algo.q=1000").model.weights.item() == pytest.approx(6 / (1 + 1000 * 4 * 36 / 64))


def test_fedntd_with_two_classes_is_fedavg_and_says_so():
    data = clients_of([9, 5], classes=2)
    made = trained("algo=fedntd", data=data)
    assert_same_model(made, trained(data=data))
    assert "was inactive" in made.remarks()["inactive"]


@pytest.mark.parametrize("name", ["fedntd", "fedrod", "fedlc"])
def test_huge_logits_and_absent_classes_give_no_nan(name):
    sure = model()
    sure[3].weight.data *= 1e4
    made = trained(f"{ALL_TRAIN} algo={name}", 1, sure, DATA)
    assert np.isfinite(list(made.history[0].values())).all()


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_fedrep_really_freezes_each_part_in_turn(engine):
    def with_momentum_and_decay(part, batches, function):
        return transcriptions.sgd(part, batches, lambda v, x, y: function(v, x, y) + 0.05 * v.square().sum(), 0.9)

    made = trainer(overrides("fedrep", f"{MOVING} engine={engine} clients_per_round=1"), model(), DATA)
    w = made.model.weights
    world = World(made)
    [(k, batches)] = world.rounds[0].items()
    loss = transcriptions.joined_loss
    head = with_momentum_and_decay(w[HEAD], world.batches(k, 1, epochs=3), lambda v, x, y: loss(w[BODY], v, x, y))
    body = with_momentum_and_decay(w[BODY], batches, lambda v, x, y: loss(v, head, x, y))
    made.advance(1)
    torch.testing.assert_close(personal_weights(made)[k], torch.cat([body, head]))


def test_nothing_moves_fedbabus_head_until_it_is_fine_tuned():
    more = f"{MOVING} server_optimizer.weight_decay=0.1 privacy=central"
    made = trained(overrides("fedbabu", more), 2, model(), DATA)
    start = model()[3].weight.detach().double().flatten()
    assert torch.equal(made.model.weights[35:50], start)
    assert (personal_weights(made)[:, 35:50] != start).all()


@pytest.mark.parametrize("name", ["per_fedavg", "fedbabu"])
def test_adapting_reads_no_held_out_row_and_leaves_the_run_alone(name):
    made = trained(f"algo={name}", 1, model(), clients_of([30, 20]))
    before = personal_weights(made)
    split = made.setup.federation
    weights = made.model.weights.clone()
    split.rows.columns["x"][np.concatenate([split.val.rows, split.test.rows])] = torch.nan
    assert torch.equal(personal_weights(made), before)
    assert torch.equal(made.model.weights, weights)
    assert not torch.equal(before[0], weights)


def test_the_hessian_free_form_is_the_gradient_of_the_adapted_loss():
    # A step of α = 1/8 takes w a quarter of the way to y. So the adapted loss is (3/4)² (w - y)², whose gradient at 0
    # is -9/8 y. The first-order form misses a factor of 3/4.
    common = "algo=per_fedavg algo.alpha=0.125 local.epochs=1 weighting=uniform"
    assert one_weight(f"{common} algo.hessian_free=true").model.weights.item() == pytest.approx(0.25 * 9 / 8 * 6)
    assert one_weight(common).model.weights.item() == pytest.approx(0.25 * 3 / 2 * 6)


def test_per_fedavg_adapts_by_a_plain_step_under_any_optimizer():
    made = one_weight("algo=per_fedavg algo.alpha=0.125 optimizer=adam local.clip_norm=0.1", rounds=0)
    assert personal_weights(made).flatten().tolist() == pytest.approx([1, 2])


def test_per_fedavg_takes_its_batches_from_chunks_of_time(sensors):
    common = f"{sensors} bptt.length=3 local.batch_size=3 local.max_samples=30"
    chunked = f"{common} bptt.mode=chunked"
    assert_same_model(trained(f"{chunked} algo=per_fedavg algo.alpha=0"), trained(chunked))
    with pytest.raises(InputError, match="a stream has one"):
        trained(f"{common} bptt.mode=streaming algo=per_fedavg")


def test_pfedme_solves_the_proximal_problem_and_only_the_cohort_trains():
    # (θ - y)² + (λ / 2) θ² with λ = 2 is least at y / 2, and the local model moves rate · λ = 1/2 of the way there.
    config = "algo=pfedme algo.lam=2 algo.personal_steps=40 algo.personal_lr=0.2 algo.personal_decay=0 local.epochs=1"
    made = one_weight(f"{config} clients_per_round=1")
    [(client, personal)] = kept(made, "weights").items()
    y = (4, 8)[client]
    assert (personal.item(), made.model.weights.item()) == pytest.approx((y / 2, y / 4))


def test_fedrod_takes_log_probabilities_but_no_other_layer_after_the_head():
    plain = trained(f"{WORLD} algo=fedrod", 2, model(), DATA)
    logarithms = trained(f"{WORLD} algo=fedrod", 2, ending_in(nn.LogSoftmax(1)), DATA)
    torch.testing.assert_close(personal_weights(logarithms), personal_weights(plain))
    with pytest.raises(InputError, match="come straight from"):
        trainer(f"{WORLD} algo=fedrod", ending_in(nn.Tanh()), DATA)


def ending_in(layer):
    return nn.Sequential(*model(), layer)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fedntd", ["algo.beta=1", "algo.beta=3"]),
        ("fedrod", ["optimizer.lr=0.1", "optimizer.lr=0.3"]),
        ("pfedme", ["algo.lam=1", "algo.lam=3"]),
        ("per_fedavg", ["algo.alpha=0.1", "algo.alpha=0.3"]),
        ("fedrep", ["seed=0", "seed=1"]),
    ],
)
def test_packed_jobs_merge_and_equal_the_jobs_alone(name, settings):
    def two_rounds(made):
        made.advance(1)
        made.advance(2)

    jobs = [trainer(overrides(name, each), model(), DATA) for each in settings]
    assert run_together([lambda made=made: two_rounds(made) for made in jobs], at_once=2) == 2
    alone = trained(overrides(name, settings[1]), 2, model(), DATA)
    torch.testing.assert_close(personal_weights(jobs[1]), personal_weights(alone))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("algo=fedexp compression=top_k", "exact mean"),
        ("algo=fedexp server_optimizer.lr=2", "by its own rule"),
        ("algo=fedacg server_optimizer.momentum=0.9", "by its own rule"),
        ("algo=qffl weighting=examples", "weighs the clients itself"),
        ("algo=fedrep model=linear", "trainable layers before"),
        ("algo=fedbabu params.freeze=[output]", "trainable last linear"),
        ("algo=lg_fedavg algo.shared_layers=2", "leaves none"),
        ("algo=fedrod loss.label_smoothing=0.1", "masks absent classes"),
        ("algo=fedrod loss=bce_with_logits", "balances a softmax"),
        ("algo=fedlc loss.label_smoothing=0.1", "masks absent classes"),
        ("algo=fedrod params.freeze=[output]", "come straight from"),
        ("algo=per_fedavg algo.hessian_free=true device.dtype=bfloat16", "bfloat16 cannot"),
        ("sampler=by_size privacy=local", "chooses by sizes"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(config, message):
    with pytest.raises(InputError, match=message):
        trainer(config, data=DATA)


@pytest.mark.parametrize("name", ["fedntd", "fedrod"])
def test_methods_for_classes_refuse_regression(name):
    with pytest.raises(InputError, match="one class each"):
        trainer(f"{ALL_TRAIN} algo={name}", data=POINTS)


SKEWED = "partition=dirichlet partition.alpha=0.1 clients_per_round=20 local.steps=5 model.hidden=[16]"


@cache
def validation_after_five_rounds(name):
    return trained(f"{SKEWED} algo={name}", 5).evaluate(5).metrics


@pytest.mark.parametrize("name", ["apfl", "per_fedavg"])
def test_on_its_defaults_a_personal_model_is_far_above_fedavg_under_label_skew(name):
    fedavg = validation_after_five_rounds("fedavg")["val/accuracy"]
    assert validation_after_five_rounds(name)["val/personal/accuracy"] > fedavg + 0.2


def test_on_its_defaults_qffl_takes_most_of_fedavgs_step():
    qffl, fedavg = (trained(f"{SKEWED} {each}", 1).history[0] for each in ("algo=qffl", "weighting=uniform"))
    assert qffl["train/update_norm"] > 0.7 * fedavg["train/update_norm"]


def test_on_its_defaults_fedbuff_has_stale_uploads():
    # Of ten clients that start together, five fill the first buffer. The others arrive one step of the server later.
    assert [each["train/staleness"] for each in trained("algo=fedbuff").history] == [0, 1]


@pytest.mark.parametrize("as_client", [False, True])
def test_a_stored_apfl_goes_on_moving_alpha_in_every_step_wherever_it_is_named(as_client):
    apfl = {"_target_": "fl_experiments/algo/apfl", "alpha": 0.25}
    config = job("algo=fedbuff").config
    if as_client:
        config["algo"]["client"] = apfl
    else:
        config["algo"] = apfl
    algo = upgrade({"config": config})["config"]["algo"]
    assert algo.get("client", algo) == apfl | {"adaptive": True, "alpha_steps": None}


@pytest.mark.parametrize("nesterov", [False, True])
def test_under_momentum_a_control_of_scaffold_is_still_the_clients_gradient(nesterov):
    """At a tiny rate the gradient stays as it is, so any weighted mean of its values is that gradient."""
    momentum = f"optimizer.momentum=0.9 optimizer.nesterov={nesterov} optimizer.lr=1e-7"
    made = trained(f"{ALL_TRAIN} algo=scaffold {momentum} local.batch_size=null local.epochs=5", 2, data=DATA)
    for client, control in kept(made, "control").items():
        gradient = made.clients(np.array([client]), "test", 1).gradient(made.model)[0]
        torch.testing.assert_close(control, gradient, rtol=0, atol=1e-5)
