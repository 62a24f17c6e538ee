"""`audit=membership`, against scikit-learn, SciPy, gradients in closed form, and the bound that ε implies."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity

from fl_experiments import InputError, from_tensors, load_model, run
from fl_experiments.data.roles import Role
from fl_experiments.parts.privacy.audit.scores import fedmia, success
from fl_experiments.parts.robustness.reducers import Median
from tests.helpers import EXACT, metrics_of, part_of, trained, trainer

pytestmark = pytest.mark.usefixtures("without_drawing")

ATTACKS = "audit/", "audit/cosine/", "audit/fedmia/"
AUDIT = "audit=membership data.public=true data.val_fraction=0 data.test_fraction=0.5"
OVERFIT = f"{AUDIT} model.hidden=[32] optimizer.lr=0.5 local.batch_size=25 local.epochs=2"
SMALL = f"{AUDIT} model.hidden=[4] audit.pairs=20 local.steps=2"


def noise(rows, features, clients):
    """Random labels, which a model can only learn by heart."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, features, generator=generator, dtype=torch.float64)
    return from_tensors(x, torch.randint(3, (rows,), generator=generator), client=torch.arange(rows) % clients)


NOISE = noise(600, 100, 6)
FEW = noise(80, 4, 4)


def last_metrics(made):
    return made.history[-1] | made.evaluate(len(made.history)).metrics


def attacked(made):
    """The attacked rows, and whether each is a member."""
    rows = part_of(made, "LossAttack").scored_sets["audit"].by_client.rows
    return rows, made.setup.federation.role[rows] == Role.TRAIN


@pytest.mark.parametrize(("non_members", "rates"), [(99, []), (100, [100]), (999, [100]), (2500, [100, 1000])])
@pytest.mark.parametrize("decimals", [1, 9])
def test_the_figures_are_scikit_learns(non_members, rates, decimals):
    is_member = np.arange(non_members + 700) < 700
    scores = np.random.default_rng(0).normal(is_member * 1.5).round(decimals)
    false, true, _ = roc_curve(is_member, scores, drop_intermediate=False)
    expected = {f"tpr_at_1_in_{each}": true[false <= 1 / each].max() for each in rates}
    expected |= {"auc": roc_auc_score(is_member, scores), "non_members": non_members}
    assert success(scores, is_member) == pytest.approx(expected)


def test_fedmia_leaves_an_outlier_out_of_its_gaussian():
    usual = np.linspace(-0.1, 0.1, 20)
    found = fedmia(np.array([0.08]), np.append(usual, 0.9)[None])
    assert found == pytest.approx(norm.cdf(0.08, 0, usual.std()), rel=1e-5)


def test_an_overfitted_model_gives_its_rows_away_and_dp_sgd_keeps_the_bound():
    plain = last_metrics(trained(OVERFIT, 5, data=NOISE))
    clipped = last_metrics(trained(f"{OVERFIT} privacy=example privacy.noise=0", 5, data=NOISE))
    private = last_metrics(trained(f"{OVERFIT} privacy=example privacy.noise=30", 5, data=NOISE))
    factor = math.exp(private["privacy/epsilon"])
    # TPR ≤ e^ε · FPR + δ from both ends of the curve. Each bound gets three standard errors of some 280 pairs.
    most_auc = factor / (1 + factor) + 1e-5 + 3 * math.sqrt(1 / 6 / 280)
    most_tpr = factor * 0.01 + 1e-5 + 3 * math.sqrt(2 * factor * 0.01 / 280)
    for attack in ATTACKS:
        assert plain[f"{attack}auc"] > 0.8
        assert plain[f"{attack}tpr_at_1_in_100"] > most_tpr
        assert private[f"{attack}auc"] < most_auc
        assert private[f"{attack}tpr_at_1_in_100"] < most_tpr
        assert f"{attack}tpr_at_1_in_1000" not in plain
    assert clipped["audit/cosine/auc"] > most_auc  # so it is the noise that protects


def test_a_model_that_knows_only_the_classes_shares_has_half():
    """Each client trains mostly on one class, and is tested on all alike. Unmatched rows would show a leak."""
    x = torch.randn(3600, 4, generator=torch.Generator().manual_seed(0))
    number = torch.arange(3600)
    client = number // 3 % 3
    y = torch.where(number // 9 % 10 > 1, client // 2, number % 3)[:2400]
    data = from_tensors(x[:2400], y, client=client[:2400], test=(x[2400:], number[2400:] % 3))
    overrides = "audit=membership data.val_fraction=0 model=linear local.batch_size=null algo=ditto optimizer.lr=1"
    made = trainer(overrides, data=data)
    assert made.evaluate(0).metrics["audit/auc"] == pytest.approx(0.5, abs=0.04)  # untrained
    found = made.advance(1) | made.evaluate(1).metrics
    for attack in (*ATTACKS, "audit/personal/"):
        assert found[f"{attack}auc"] == pytest.approx(0.5, abs=0.04)

    federation = made.setup.federation
    rows = np.concatenate([federation.train.rows, federation.test.rows])
    losses = F.cross_entropy(*linear(made, made.model.weights, rows)[1:], reduction="none")
    assert roc_auc_score(federation.role[rows] == Role.TRAIN, -losses) > 0.58


def linear(made, weights, rows):
    """The inputs, the logits and the labels of these rows under model=linear."""
    matrix, bias = made.context.layout.weights.split(weights)
    batch = made.setup.federation.rows.take(rows)
    x = batch["x"].double()
    return x, x @ matrix.T + bias, batch["y"]


@pytest.mark.parametrize(
    "more",
    ["engine=loop", "engine=stacked engine.block=3 compression=top_k", "privacy=local privacy.noise=0.1"],
)
def test_the_attacks_on_uploads_follow_what_the_reducer_gets(more, monkeypatch):
    got = []
    median = Median.reduce

    def recording(self, uploads):
        got.append(uploads)
        return median(self, uploads)

    monkeypatch.setattr(Median, "reduce", recording)
    made = trainer(f"{AUDIT} model=linear aggregator=median audit.uploads_every=2 {more}", data=FEW)
    rows, is_member = attacked(made)
    is_own = made.setup.federation.client[rows, None] == np.arange(4)
    cosine = []
    calibrated = []
    for round in (1, 2, 3):
        x, logits, y = linear(made, made.model.weights, rows)
        error = logits.softmax(1) - F.one_hot(y, 3)
        gradients = torch.cat([(error[:, :, None] * x[:, None]).flatten(1), error], 1)
        found = made.advance(round)
        cosines = cosine_similarity(gradients, got[-1]["update"][np.argsort(got[-1].senders)])
        others = cosines[~is_own].reshape(-1, 3)
        cosine.append(cosines[is_own])
        calibrated.append(norm.cdf(cosines[is_own], others.mean(1), np.sqrt(others.var(1) + 1e-8)))
    expected = np.array([cosine, calibrated])[:, ::2].sum(1)
    assert part_of(made, "UploadAttacks").sums[:, 0] == pytest.approx(expected)
    areas = [roc_auc_score(is_member, each) for each in expected]
    assert [found[f"{each}auc"] for each in ATTACKS[1:]] == pytest.approx(areas)


def test_only_an_honest_clients_labelled_rows_are_members_and_each_has_its_match():
    roles = "data.labelled_fraction=0.5 data.server_fraction=0.2 data.holdout_clients=1 algo=fltrust"
    roles += " loss=cross_entropy loss.ignore_index=3"
    made = trainer(f"audit=membership {roles} faults.fraction=0.2 partition.clients=10 audit.pairs=150")
    federation = made.setup.federation
    rows, is_member = attacked(made)
    kinds = np.c_[federation.client[rows], federation.classes[rows]]
    assert sorted(kinds[is_member].tolist()) == sorted(kinds[~is_member].tolist())
    assert len(rows) == 300
    assert set(federation.role[rows]) == {Role.TRAIN, Role.VAL, Role.TEST}
    assert not np.isin(kinds[:, 0], part_of(made, "Corruption").faulty).any()
    assert 3 not in kinds[:, 1]


def test_a_test_set_from_elsewhere_does_not_pass_for_leakage():
    x = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > 0).long()
    made = trainer(
        "audit=membership partition.clients=2", data=from_tensors(x[:200], y[:200], test=(-x[200:], y[200:]))
    )
    assert set(made.setup.federation.role[attacked(made)[0]]) == {Role.TRAIN, Role.VAL}


@pytest.mark.parametrize(
    ("more", "attacks"),
    [
        ("model.norm=batch model.dropout=0.5 engine=loop", ["", "cosine/", "fedmia/"]),
        ("algo=fedbuff algo.buffer=5 system=lognormal", ["", "cosine/", "fedmia/"]),
        ("algo=heterofl algo.widths=[1,0.5]", ["", "cosine/"]),  # two clients of a width are too few for FedMIA
        ("algo=fedper", ["personal/", "cosine/", "fedmia/"]),
        ("algo=ifca algo.clusters=4", ["", "personal/", "cosine/"]),
        ("algo=gossip", ["", "personal/"]),
        ("privacy=central", [""]),
        ("algo=centralized", [""]),
        ("audit.uploads_every=null", [""]),
    ],
)
def test_it_attacks_what_an_observer_has_and_changes_nothing(more, attacks):
    without_audit = " ".join(key for key in f"{SMALL} {more}".split() if not key.startswith("audit"))
    audited = trained(f"{SMALL} {more}", 1, data=FEW)
    found = last_metrics(audited)
    assert {name for name in found if name.startswith("audit") and "auc" in name} == {f"audit/{a}auc" for a in attacks}
    other = trained(without_audit, 2, data=FEW)
    audited.advance(2)
    assert torch.equal(audited.model.weights, other.model.weights)
    assert torch.equal(audited.model.buffers, other.model.buffers)


def test_text_is_attacked_too(verses):
    found = last_metrics(
        trained(f"{verses} audit=membership audit.pairs=4 model.hidden=[4] local.steps=1 engine=loop", 1)
    )
    assert [found[f"{attack}non_members"] for attack in ATTACKS] == [4, 4, 4]


def test_it_resumes_exactly(tmp_path):
    overrides = f"{EXACT} {SMALL} clients_per_round=3".split()
    for name, rounds in (("whole", 4), ("resumed", 2)):
        run(*overrides, f"rounds={rounds}", data=FEW, folder=tmp_path / name, quiet=True)
    run(f"resume={tmp_path / 'resumed'}", "rounds=4", data=FEW, quiet=True)
    assert metrics_of(tmp_path / "resumed") == metrics_of(tmp_path / "whole")


def test_after_an_early_stop_the_saved_model_is_attacked_and_all_uploads_count(tmp_path):
    overrides = f"{EXACT} audit=membership audit.pairs=50 model.hidden=[8] optimizer.lr=0.5 select.patience=2"
    result = run(*overrides.split(), data=NOISE, folder=tmp_path, quiet=True)
    made = trainer(overrides, data=NOISE)
    rows, is_member = attacked(made)
    batch = made.setup.federation.rows.take(rows)
    losses = F.cross_entropy(load_model(tmp_path)(batch["x"].double()), batch["y"], reduction="none").detach()
    last = metrics_of(tmp_path)[-1]
    assert result.metrics["audit/auc"] == pytest.approx(roc_auc_score(is_member, -losses)) != last["audit/auc"]
    assert result.metrics["audit/cosine/auc"] == last["audit/cosine/auc"]


def test_a_sweeps_table_shows_it_beside_accuracy_and_epsilon(cli, tmp_path):
    sweep = "-m audit=membership audit.pairs=10 privacy=none,example rounds=1 local.steps=1 hydra.sweep.dir=sweep"
    code, output, _ = cli(sweep, "partition=iid partition.clients=3 model=linear")
    assert code == 0
    assert "ε = " in output
    assert "Loss attack AUC (%)" in output
    table = pd.read_csv(tmp_path / "sweep/table.csv")
    assert table[["test_mean", *(f"{attack}auc_mean" for attack in ATTACKS)]].notna().all(axis=None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.val_fraction=0 data.test_fraction=0", "needs held-out rows of the clients"),
        ("shift=label_noise", "only the training rows' labels"),
        ("select.metric=audit/auc", "no validation metric"),
        ("privacy=central audit.uploads_every=2", "shows nobody a single upload"),
        ("algo=centralized audit.uploads_every=2", "has no server"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"audit=membership {overrides}")


def test_a_series_is_refused(tmp_path):
    (tmp_path / "wave.csv").write_text("t,v\n" + "".join(f"{n},{math.sin(n / 5):.3f}\n" for n in range(600)))
    with pytest.raises(InputError, match="come from a later time"):
        trainer(f"audit=membership data=series data.path={tmp_path}/wave.csv data.time=t data.label=v")
