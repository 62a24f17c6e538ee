import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_experiments import InputError
from fl_experiments.data.partitions import Iid
from tests.built_in import Classes, Dirichlet, Quantity, Shards

CLASSES = np.arange(600) % 10


def counts(partition):
    client = partition.deal(np.arange(600), CLASSES, np.random.default_rng(0))
    return np.histogram2d(client, CLASSES, [np.arange(partition.clients + 1), np.arange(11)])[0]


@given(st.integers(1, 300), st.integers(1, 400), st.sampled_from([1e-300, 1e-9, 0.01, 1, 1e9, 1e308]), st.booleans())
def test_every_row_gets_one_client_or_the_partition_refuses(rows, clients, alpha, balance):
    for partition, least in [
        (Iid(clients=clients), 1),
        (Shards(clients=clients), 2),
        (Quantity(clients=clients, alpha=alpha), 2),
        (Dirichlet(clients=clients, alpha=alpha, balance=balance), 2),
        (Dirichlet(clients=clients, alpha=alpha, equal_sizes=True), 2),
    ]:
        if clients * least > rows:
            with pytest.raises(InputError, match=f"at most {rows // least} clients" if rows >= least else "each"):
                partition.deal(np.arange(rows), CLASSES[:rows], np.random.default_rng(0))
        else:
            sizes = np.bincount(partition.deal(np.arange(rows), CLASSES[:rows], np.random.default_rng(0)))
            assert (len(sizes), sizes.sum()) == (clients, rows) and sizes.min() >= least


def test_iid_shares_are_equal():
    assert set(counts(Iid(clients=7)).sum(1)) == {85, 86}


@pytest.mark.parametrize("alpha", [0.1, 1])
def test_equally_large_clients_have_dirichlet_shares_of_the_classes(alpha):
    classes = np.arange(200_000) % 10
    partition = Dirichlet(clients=1000, alpha=alpha, equal_sizes=True)
    client = partition.deal(np.arange(200_000), classes, np.random.default_rng(0))
    shares = np.bincount(10 * client + classes, minlength=10_000).reshape(1000, 10) / 200
    assert np.allclose(shares.sum(1), 1)
    assert (shares**2).sum(1).mean() == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.08)


def test_equal_sizes_may_leave_clients_empty_if_no_rows_are_required():
    partition = Dirichlet(clients=5, min_rows=0, equal_sizes=True)
    assert sorted(partition.deal(np.arange(3), CLASSES[:3], np.random.default_rng(0))) == [0, 1, 2]


def test_a_shard_client_sees_two_classes_at_most():
    assert (counts(Shards(clients=10)) > 0).sum(1).max() == 2


@pytest.mark.parametrize(("clients", "each"), [(10, 2), (25, 3), (4, 3), (5, 2), (1, 10), (20, 1)])
def test_each_client_gets_its_number_of_classes_and_owners_share_a_class_equally(clients, each):
    held = counts(Classes(clients=clients, classes_per_client=each))
    assert held.sum() == 600 and ((held > 0).sum(1) == each).all()
    assert all(held[client, client % 10] for client in range(clients))
    assert all(np.ptp(shares[shares > 0]) <= 1 for shares in held.T)


def test_the_further_classes_of_a_client_are_drawn_evenly():
    classes = np.arange(40_000) % 4
    client = Classes(clients=1200).deal(np.arange(40_000), classes, np.random.default_rng(0))
    owned = np.histogram2d(client, classes, [np.arange(1201), np.arange(5)])[0] > 0
    assert owned[::4].mean(0) == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], abs=0.08)


@pytest.mark.parametrize("each", [2, 11])
def test_classes_that_cannot_be_spread_are_refused(each):
    with pytest.raises(InputError, match="from 3 to 10"):
        counts(Classes(clients=4, classes_per_client=each))


def test_alpha_sets_how_uneven_the_classes_are():
    assert counts(Dirichlet(clients=5, alpha=1e-4, min_rows=0)).max(0).tolist() == [60] * 10
    assert set(counts(Dirichlet(clients=5, alpha=1e9)).flat) == {12}


def test_a_balanced_client_gets_nothing_once_it_has_its_share():
    assert counts(Dirichlet(clients=5, alpha=1e-4, balance=True)).sum(1).tolist() == [120] * 5


def test_a_billion_clients_are_refused_before_anything_is_allocated():
    with pytest.raises(InputError, match=r"partition\.clients"):
        counts(Dirichlet(clients=10**12))
