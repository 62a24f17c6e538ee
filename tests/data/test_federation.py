import numpy as np
import pytest

from fl_experiments import InputError, from_tensors
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.splitting import federate
from tests.built_in import Auto, Natural, Shards, flamby_heart
from tests.helpers import clients_of, real_data

X, Y = np.zeros((400, 2)), np.arange(400) % 4


def test_roles_are_disjoint_complete_and_in_the_given_shares():
    splitting = Splitting(0.25, 0.2, labelled_fraction=0.5, holdout_clients=("01",))
    split = federate(clients_of([100, 50, 200]), Auto(), splitting, seed=0)
    parts = [split.train, split.unlabelled, split.val, split.test, split.holdout]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(350))
    assert [part.sizes.tolist() for part in parts] == [[30, 0, 60], [30, 0, 60], [20, 0, 40], [20, 0, 40], [0, 50, 0]]
    assert split.trainable.tolist() == [0, 2]


def test_pooled_test_rows_follow_each_clients_classes():
    split = federate(from_tensors(X, Y, test=(X[:80], Y[:80])), Shards(clients=4, shards_per_client=1), Splitting(), 0)
    for client in range(4):
        assert set(split.classes[split.test[client]]) == set(split.classes[split.train[client]])
    assert split.test.sizes.tolist() == [20] * 4


def test_test_labels_do_not_move_other_rows():
    first, second = (
        federate(from_tensors(X, Y, test=(X[:80], y)), Auto(), Splitting(), 0) for y in (Y[:80], Y[:80] // 2)
    )
    assert (first.role == second.role).all() and (first.client[:400] == second.client[:400]).all()


def test_the_partition_seed_fixes_the_split_across_run_seeds():
    prints = {
        own: {federate(from_tensors(X, Y), Auto(seed=own), Splitting(), seed).fingerprint for seed in (0, 1)}
        for own in (None, 5)
    }
    assert (len(prints[None]), len(prints[5])) == (2, 1)


def test_a_client_of_one_row_keeps_it_for_training():
    split = federate(clients_of([1] * 30 + [40]), Natural(), Splitting(0.5, 0.5), seed=0)
    assert (split.role[:30] == Role.TRAIN).all() and split.val.sizes[30] == 10


def test_test_rows_of_an_unknown_client_count_for_no_client():
    dataset = from_tensors(X[:8], Y[:8], client=["a"] * 8, test=(X[:4], Y[:4], ["a", "a", "b", "b"]))
    split = federate(dataset, Natural(), Splitting(), seed=0)
    assert (split.names, split.test[0].tolist(), split.without_client("test").tolist()) == (("a",), [8, 9], [10, 11])


@pytest.mark.parametrize(
    ("partition", "splitting", "message"),
    [
        (Auto(clients=3), Splitting(), "names its own clients"),
        (Auto(), Splitting(holdout_clients=2), "leaves none"),
        (Auto(), Splitting(holdout_clients=("001",)), "Did you mean '01'"),
        (Auto(), Splitting(labelled_fraction=1e-9), "no labelled row"),
    ],
)
def test_refusals(partition, splitting, message):
    with pytest.raises(InputError, match=message):
        federate(clients_of([10, 10]), partition, splitting, seed=0)


def test_the_heart_data_has_flambys_sizes():
    split = federate(flamby_heart(str(real_data("heart.csv"))), Natural(), Splitting(val_fraction=0), seed=0)
    assert (split.train.sizes.tolist(), split.test.sizes.tolist()) == ([199, 172, 30, 85], [104, 89, 16, 45])
    assert split.spec.shape == (13,)
