"""Batches of labelled and unlabelled rows, the methods that use views, and their experiment files."""

import numpy as np
import pytest
import torch

from fl_experiments import InputError
from fl_experiments.algorithms import Objective, Views
from fl_experiments.algorithms.few_labels.fixmatch import FixMatchLoss
from fl_experiments.core import randomness
from fl_experiments.core.plan import PADDING, Groups, Work, plan_training, with_further_rows
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, job, trained, trainer

DATA = clients_of([30, 1, 2, 1, 14, 1, 1, 1, 1])
FIXMATCH = f"{ALL_TRAIN} algo=fixmatch algo.threshold=0.4 data.labelled_fraction=0.4 local.batch_size=5"


def test_a_batch_is_its_labelled_rows_and_then_whole_epochs_of_the_others():
    labelled = Groups(np.arange(9), np.array([5, 0, 3, 1]))
    others = Groups(100 + np.arange(49), np.array([4, 5, 0, 40]))
    keys = randomness.mix(7, np.arange(4))
    plain = plan_training(labelled, keys, Work(steps=3, batch_size=4), None)
    mixed = with_further_rows(plain, others, keys, 2)
    assert mixed.steps.tolist() == [3, 0, 3, 3]
    for client, added in enumerate([[8, 2, 8], [], [0, 0, 0], [2, 2, 2]]):
        stream = []
        for before, after, count in zip(plain.of(client), mixed.of(client), added, strict=True):
            own = before[before != PADDING].tolist()
            assert after[: len(own)].tolist() == own
            assert (after[len(own) + count :] == PADDING).all()
            stream += after[len(own) : len(own) + count].tolist()
        assert set(stream) <= set(others[client])
        size = max(others.sizes[client], 1)
        epochs = [stream[start : start + size] for start in range(0, len(stream), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_a_plan_that_would_fill_the_memory_is_refused():
    with pytest.raises(InputError, match="Lower the ratio"):
        trained(f"{FIXMATCH} algo.unlabelled_ratio=1000 local.steps=20000", 1, data=DATA)


def test_only_labelled_rows_show_a_label():
    split = trainer(FIXMATCH, data=DATA).setup.federation
    index = np.array([split.train.rows[0], split.unlabelled.rows[0], split.train.rows[1]])
    true = split.classes[index].tolist()
    batch = split.partly_labelled(split.rows).take(index)
    assert batch["y"].tolist() == [true[0], -100, true[2]]
    assert batch["hidden_label"].tolist() == true
    assert batch["unlabelled"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unlabelled_ratio": 2}, "needs a loss"),
        ({"unlabelled_ratio": 2, "objective": Objective(numbers={"a": 1})}, "needs a loss"),
        ({"unlabelled_ratio": 1.5, "objective": Objective(FixMatchLoss(Views()))}, "whole number"),
        ({"unlabelled_ratio": 2, "unlabelled": True, "objective": Objective(FixMatchLoss(Views()))}, "Remove one"),
    ],
)
def test_a_fit_that_cannot_use_unlabelled_rows_is_refused(arguments, message):
    made = trainer(FIXMATCH, data=DATA)
    with pytest.raises(InputError, match=message):
        made.clients(np.arange(2), "batches", 1, 0.1, 0.0).fit(made.model, **arguments)


@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize("same", ["local.micro_batch_size=4", "loss.weight=[3,3,3]"])
def test_fixmatch_keeps_the_balance_of_its_two_terms(same, engine):
    plain, other = (trained(f"{FIXMATCH} engine={engine} {more}", data=DATA) for more in ("", same))
    split = plain.setup.federation
    assert 0 in split.train.sizes
    assert 0 in split.unlabelled.sizes
    assert 0 < plain.history[1]["fixmatch/kept"] < 1
    assert_same_model(plain, other)


def test_fixmatch_says_when_it_kept_nothing():
    assert "fixmatch/kept" in trained(f"{FIXMATCH} algo.threshold=1", data=DATA).remarks()["inactive"]
    assert "inactive" not in trained(FIXMATCH, data=DATA).remarks()


@pytest.mark.parametrize(
    ("name", "other"),
    [("fixmatch", "algo.threshold=0.5 algo.weight=2 algo.unlabelled_ratio=3"), ("strong_view", "")],
)
def test_jobs_that_differ_in_their_numbers_train_as_one_stacked_request(name, other, monkeypatch):
    kinds = []
    for more in ("", f"{other} algo.noise=0.2 algo.magnitude=0.9"):
        made = trainer(f"algo={name} engine=stacked {more}")

        def recording_fit(request, fit=made.setup.engine.fit):
            kinds.append(request.kind())
            return fit(request)

        monkeypatch.setattr(made.setup.engine, "fit", recording_fit)
        clients = made.clients(np.arange(3), "batches", 1, 0.1, 0.0)
        result = made.algorithm.train(clients, made.server_state(1))
        assert "one client at a time" not in result.path
        assert torch.isfinite(result.weights).all()
    assert len(kinds) == 2
    assert kinds[0] == kinds[1]


def test_all_methods_of_the_digits_experiment_get_the_same_problem():
    names = ("fedavg", "fedlabels", "fixmatch", "strong_view")
    runs = [trainer(f"experiment=fedlabels_digits algo={name}") for name in names]
    assert [type(made.algorithm).__name__ for made in runs] == ["FedAvg", "FedLabels", "FixMatch", "StrongView"]
    assert len({made.setup.federation.fingerprint for made in runs}) == 1
    assert job("experiment=fedlabels_digits").config == job("experiment=fedlabels_digits algo=fedlabels").config
