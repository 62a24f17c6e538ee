from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

from fl_experiments import Dataset, InputError, Shift, Spec, from_tensors, preview
from fl_experiments.data.partitions import Iid
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.rows import RowsView, SequenceRows
from fl_experiments.data.shifting import shifted
from fl_experiments.data.splitting import federate
from tests.built_in import LabelNoise, Natural, Noise, Rotation
from tests.helpers import trained, trainer


def images(shape=(2, 5, 5), rows=400):
    x = torch.rand(rows, *shape, generator=torch.Generator().manual_seed(0))
    y = torch.arange(rows) % 4
    splitting = Splitting(labelled_fraction=0.8, holdout_clients=1, server_fraction=0.1)
    return federate(from_tensors(x[40:], y[40:], test=(x[:40], y[:40])), Iid(clients=8), splitting, 0)


def everything(federation):
    return federation.rows.take(np.arange(len(federation.rows)))


@pytest.mark.parametrize(("shape", "degrees"), [((2, 5, 5), None), ((1, 4, 6), None), ((2, 6, 5), -25.0)])
def test_rotation_turns_all_of_a_clients_rows_as_scipy_does(shape, degrees):
    plain = images(shape)
    before = everything(plain)
    turned = shifted(plain, Rotation(4, degrees), 0)
    assert sorted(turned.shift / (degrees or 90)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (plain.client[plain.role == Role.TEST] >= 0).all()  # the data's own test rows are dealt out first
    angles = np.where(plain.role == Role.SERVER, 0, turned.shift[plain.client])
    for x, angle, found in zip(before["x"], angles, everything(turned)["x"], strict=True):
        expected = ndimage.rotate(x, angle, (1, 2), reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(found, expected, atol=1e-5)
    torch.testing.assert_close(everything(plain), before, rtol=0, atol=0)
    assert turned.rows.columns["y"] is plain.rows.columns["y"]
    assert turned.fingerprint != plain.fingerprint and turned.fingerprint[:17] == plain.fingerprint[:17]


def test_noise_has_each_clients_deviation():
    plain = images()
    noisy = shifted(plain, Noise(0.7), 0)
    assert sorted(noisy.shift) == pytest.approx(np.arange(8) / 10)
    added = everything(noisy)["x"] - everything(plain)["x"]
    assert [added[plain.client == client].std().item() for client in range(8)] == pytest.approx(noisy.shift, rel=0.06)
    assert not torch.equal(everything(shifted(plain, Noise(0.7), 1))["x"], everything(noisy)["x"])


def test_label_noise_touches_only_labelled_training_rows():
    plain = images((1,), 20_000)
    noisy = shifted(plain, LabelNoise(0.5, 0.3), 0)
    assert sorted(noisy.shift) == [0] * 4 + [0.3] * 4
    assert (noisy.classes == everything(noisy)["y"].numpy()).all()
    at_risk = (plain.role == Role.TRAIN) & (noisy.shift[plain.client] > 0)
    steps = (noisy.classes - plain.classes) % 4
    assert not steps[~at_risk].any()
    assert np.bincount(steps[at_risk]) / at_risk.sum() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.02)


def test_an_algorithm_counts_the_noisy_labels():
    made = trainer("shift=label_noise partition.alpha=0.05 engine=loop")
    clean = trainer("partition.alpha=0.05 engine=loop")
    ids = np.arange(20)
    federation = made.setup.federation
    counts, true = (each.clients(ids, "test", 1, 0.0, 0.0).class_counts.numpy() for each in (made, clean))
    labels = everything(federation)["y"].numpy()
    assert counts.tolist() == [np.bincount(labels[federation.train[each]], minlength=10).tolist() for each in ids]
    assert (counts == federation.class_counts(ids)).all() and (counts != true).any()


class OnDemand(RowsView):
    def changed(self, batch, index):
        return batch


@pytest.mark.parametrize("shift", [Rotation(), Noise(), LabelNoise()], ids=repr)
def test_rows_that_are_read_on_demand_get_the_same_shift(shift):
    plain = images()
    index = np.array([301, 7, 7, 120, 399, 64])
    in_memory = shifted(plain, shift, 0)
    on_demand = shifted(replace(plain, rows=OnDemand(plain.rows)), shift, 0)
    torch.testing.assert_close(on_demand.rows.take(index), in_memory.rows.take(index), rtol=0, atol=0)
    assert (on_demand.classes == in_memory.classes).all()


def test_a_sequences_noise_spares_the_padding_and_rows_of_no_client():
    rows = SequenceRows(np.array([2, 5, 3, 4]), {"x": torch.ones(14, 2)}, {"y": torch.tensor([0, 1, 0, 1])})
    last = np.arange(4) == 3
    clients = {"client": np.array([0, 0, 0, -1]), "client_names": ("a",), "unknown_client": last, "is_test": last}
    data = Dataset.of(rows, Spec("class", (2,), 2, sequential=True), "", **clients)
    noisy = shifted(federate(data, Natural(), Splitting(), 0), Noise(), 0)
    alone = noisy.rows.take(np.array([0]))["x"][0]
    x = everything(noisy)["x"]
    assert torch.equal(x[0, :2], alone) and (alone != 1).all()
    assert not x[0, 2:].any()
    assert (x[3, :4] == 1).all()


@dataclass(frozen=True)
class Swapped(Shift):
    change: object = lambda y, batch: (y + batch.level) % 4
    relabels_held_out = True

    def levels(self, clients, rng):
        return np.arange(clients) % 2

    def labels(self, y, batch):
        return self.change(y, batch)


def test_a_shift_of_ones_own_may_relabel_held_out_rows():
    plain = images()
    odd = (plain.client % 2 == 1) & (plain.role != Role.SERVER)
    assert (shifted(plain, Swapped(), 0).classes == (plain.classes + odd) % 4).all()


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (Rotation(9), "exceeds the 8 clients"),
        (LabelNoise(0.01), "none of 8 clients"),
        (object(), "subclass of fl_experiments.Shift"),
        (Swapped(lambda y, batch: y + 4), "Swapped.labels must return integers from 0 to 3"),
        (Swapped(lambda y, batch: y[1:]), "of the shape that it gets"),
        (Swapped(lambda y, batch: torch.randint_like(y, 4)), "global random generator"),
    ],
)
def test_refusals(shift, message):
    with pytest.raises(InputError, match=message):
        shifted(images(), shift, 0)


def test_a_run_and_a_preview_show_the_levels(cli):
    assert cli("shift=rotation rounds=1 local.steps=1 engine=loop hydra.run.dir=run")[0] == 0
    assert cli("shift=rotation hydra.run.dir=look", main=preview.main)[0] == 0
    levels = pd.read_csv("run/clients.csv")["shift"]
    assert levels.value_counts().to_dict() == dict.fromkeys([0, 90, 180, 270], 5)
    assert levels.equals(pd.read_csv("look/clients.csv")["shift"])


def test_ifca_recovers_four_rotation_groups():
    made = trained("partition=iid shift=rotation algo=ifca algo.clusters=4 clients_per_round=20 optimizer.lr=0.3", 15)
    chosen = made.algorithm.best_fitting(made.clients(np.arange(20), "scoring", 15, 0.0, 0.0), made.server_state(15))
    assert adjusted_rand_score(made.setup.federation.shift, chosen) == 1
    assert made.evaluate(15).metrics["test/personal/accuracy"] > 0.85
