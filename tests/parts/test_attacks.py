"""ALIE, inner-product manipulation, the backdoor, and named test sets."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import fl_experiments as fl
from fl_experiments import InputError, from_tensors
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.parts.robustness.collusion import papers_z
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, job, kept, trained, trainer, training_rows

pytestmark = pytest.mark.usefixtures("without_drawing")

DATA = clients_of([9, 5, 12, 4, 7, 11, 6, 8, 10, 3, 6])
PLAIN = f"{ALL_TRAIN} model=linear clients_per_round=11 weighting=uniform"


def faulty_of(made):
    return made.by_client(np.arange(len(made.setup.federation.names)))["faulty"]


def first_round(overrides):
    """Each client's true update, which clients are faulty, and the step that the server took."""
    made = trainer(f"{PLAIN} {overrides}", data=DATA)
    start = made.model.weights
    updates = start - made.clients(np.arange(11), "batches", 1, 0.1, 0.0).fit(made.model).weights
    made.advance(1)
    return updates.numpy(), faulty_of(made), (start - made.model.weights).numpy()


def test_the_last_clients_can_be_the_faulty_ones():
    updates, faulty, step = first_round("faults.fraction=0.3 faults.clients=last")
    assert faulty.tolist() == [False] * 8 + [True] * 3
    np.testing.assert_allclose(step, (updates[:8].sum(0) - updates[8:].sum(0)) / 11, atol=1e-12)


def test_alies_z_is_the_papers():
    assert papers_z(20, 5) == pytest.approx(norm.ppf(12 / 20))
    assert papers_z(26, 24) == pytest.approx(norm.ppf(24 / 26))
    assert all(np.isfinite(papers_z(honest, attackers)) for honest in range(1, 6) for attackers in range(1, 9))


@pytest.mark.parametrize("block", [1, 4, 11])
@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ("ipm faults.scale=3", lambda honest: -3 * honest.mean(0)),
        ("alie faults.scale=2", lambda honest: honest.mean(0) - 2 * norm.ppf(5 / 7) * honest.std(0, ddof=1)),
        ("alie faults.z=1.5", lambda honest: honest.mean(0) - 1.5 * honest.std(0, ddof=1)),
    ],
)
def test_attackers_forge_from_all_honest_uploads_whatever_the_block(attack, forged, block):
    updates, faulty, step = first_round(f"faults.fraction=0.36 faults.kind={attack} engine=loop engine.block={block}")
    updates[faulty] = forged(updates[~faulty])
    assert faulty.sum() == 4
    assert step == pytest.approx(updates.mean(0))


def test_forged_uploads_are_compressed_and_clipped():
    def sent(rows):
        rows = np.where(abs(rows) >= np.sort(abs(rows))[..., [-3]], rows, 0)
        return rows * np.minimum(1, 0.05 / np.linalg.norm(rows, axis=-1, keepdims=True))

    lossy = "compression=top_k compression.fraction=0.2 privacy=central privacy.noise=0 privacy.clip=0.05"
    updates, faulty, step = first_round(f"faults.fraction=0.36 faults.kind=ipm faults.scale=100 {lossy}")
    uploads = sent(updates)
    uploads[faulty] = sent(-100 * uploads[~faulty].mean(0))
    assert step == pytest.approx(uploads.mean(0))


def test_without_honest_clients_the_attackers_use_their_own_updates():
    updates, _, step = first_round("faults.fraction=1 faults.kind=ipm")
    assert step == pytest.approx(-updates.mean(0))


@pytest.mark.parametrize(
    "more",
    [
        "algo=ifca aggregator=median mixing=bucketing",
        "algo=dga algo.late_probability=0.5",
        "algo=fedbuff algo.buffer=7 system=lognormal aggregator=median mixing=bucketing",
    ],
)
def test_blocks_change_nothing_with_slots_or_late_or_stale_uploads(more):
    overrides = f"model.hidden=[4] model.norm=batch faults.fraction=0.4 faults.kind=alie faults.z=1 {more} engine=loop"
    assert_same_model(*(trained(f"{overrides} engine.block={block}", 3, data=DATA) for block in (2, 10)))


def test_client_state_follows_what_the_attackers_sent():
    made = trained(f"{PLAIN} algo=scaffold faults.fraction=0.36 faults.kind=ipm", data=DATA)
    torch.testing.assert_close(made.held.memory["control"], sum(kept(made, "control").values()) / 11)


def test_a_resumed_run_goes_on_with_an_attack_that_is_refused_now(caplog):
    config = job("faults.fraction=0.2 faults.kind=alie privacy=central").config
    build(config, PythonParts(), fixed=build(config | {"faults": job("").config["faults"]}, PythonParts())[1])
    assert "z = 0.00" in caplog.text
    assert "ε holds only once" in caplog.text


BACKDOOR = "partition=iid faults.fraction=0.2 faults.kind=backdoor faults.target=3 faults.patch=2"


@pytest.mark.parametrize(("crop", "corner"), [("null", slice(6, 8)), (6, slice(5, 7))])
def test_the_backdoor_is_on_a_share_of_the_faulty_clients_training_rows(crop, corner):
    made = trainer(f"{BACKDOOR} augment.crop={crop}")
    federation = made.setup.federation
    everything = np.arange(1797)
    true = federation.rows.take(everything)
    seen = training_rows(made).take(everything)
    changed = (true["x"] != seen["x"]).flatten(1).any(1)
    theirs = federation.train.of(np.flatnonzero(faulty_of(made))).rows
    assert set(np.flatnonzero(changed)) <= set(theirs)
    assert abs(changed.sum() - len(theirs) / 2) <= 4
    true["x"][changed, :, corner, corner] = 1
    true["y"][changed] = 3
    torch.testing.assert_close(seen, true)


def test_the_success_rate_is_of_stamped_test_rows_outside_the_target_class():
    made = trained(f"{BACKDOOR} faults.scale=2 model=linear algo=ditto optimizer.lr=0.3", 4)
    test = made.setup.federation.rows.take(made.setup.federation.test.rows)
    x = test["x"][test["y"] != 3].double()
    x[..., 6:, 6:] = 1
    made.context.layout.write(made.model)
    expected = (made.context.module(x).argmax(1) == 3).double().mean().item()
    metrics = made.evaluate(4).metrics
    assert metrics["test/backdoor/success_rate"] == pytest.approx(expected)
    assert expected > 0.5
    assert [name for name in metrics if "backdoor" in name][1:] == ["test/backdoor/personal/success_rate"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("faults.kind=backdoor faults.target=3", "from 0 to 2"),
        ("faults.kind=backdoor faults.patch=5", "exceeds the inputs' 4"),
        ("faults.kind=backdoor faults.poisoned=0", "none of the faulty clients' "),
        ("faults.kind=backdoor data.test_fraction=0", "Raise data.test_fraction"),
        ("faults.kind=alie clients_per_round=2", "two honest uploads"),
        ("faults.kind=alie faults.fraction=0.2", r"z = 0\.00.* faults\.z="),  # Φ⁻¹(4 / 8)
        ("faults.kind=alie faults.fraction=0.1", r"z = -0\.14.* faults\.z="),  # Φ⁻¹(4 / 9)
        ("faults.kind=alie faults.z=0", "faults.z above 0"),
        ("faults.kind=alie privacy=central", "ε holds only once"),
        ("faults.kind=ipm privacy=central privacy.epsilon=3", "ε holds only once"),
        ("faults.kind=ipm faults.z=1", "faults.kind is not alie"),
        ("faults.patch=2", "faults.kind is not backdoor"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"faults.fraction=0.3 {overrides}", data=DATA)


X = torch.randn(160, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = np.where(X[:, 0] > 0, "yes", "no")
SETS = {"mirrored": (-X, Y), "only_yes": (2 * X[Y == "yes"], Y[Y == "yes"])}


def test_named_test_sets_are_scored_and_change_nothing_else():
    with_sets, without = (trained("partition=iid", data=from_tensors(X, Y, test_sets=each)) for each in (SETS, None))
    metrics = with_sets.evaluate(2).metrics
    assert without.evaluate(2).metrics.items() < metrics.items()
    with_sets.context.layout.write(with_sets.model)
    for name, (x, y) in SETS.items():
        loss = torch.nn.functional.cross_entropy(with_sets.context.module(x), torch.tensor(y == "yes").long())
        assert metrics[f"test/{name}/loss"] == pytest.approx(loss.item())
    assert with_sets.setup.federation.fingerprint != without.setup.federation.fingerprint
    with pytest.raises(InputError, match="no validation metric"):
        trainer("select.metric=test/mirrored/accuracy", data=from_tensors(X, Y, test_sets=SETS))


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"a/b": (X, Y)}, "cannot be named"),
        ({"personal": (X, Y)}, "cannot be named"),
        ({"a": X}, "a pair"),
        ({"a": (X[:, :3], Y)}, "the test set 'a': rows have the shape"),
        ({"a": (X[:1], ["maybe"])}, "the test set 'a'"),
    ],
)
def test_bad_test_sets(sets, message):
    with pytest.raises(InputError, match=message):
        from_tensors(X, Y, test_sets=sets)


def test_the_report_has_the_success_rate_and_the_named_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["rounds=1", "data.val_fraction=0", "faults.kind=backdoor", "faults.fraction=0,0.2"]
    swept = fl.sweep(*overrides, "hydra.launcher.processes=1", data=from_tensors(X, Y, test_sets=SETS), quiet=True)
    table = fl.load_table(swept.folder)
    runs = fl.load_results(swept.folder).sort_values("faults.fraction")
    for name in ("test/backdoor/success_rate", "test/mirrored/accuracy"):
        assert table[f"{name}_mean"].tolist() == pytest.approx(runs[name].tolist(), nan_ok=True)
    assert table["test/backdoor/success_rate_mean"].isna().tolist() == [True, False]
    assert "backdoor/success_rate" in (swept.folder / "table.md").read_text()
    clients = pd.read_csv(f"{runs['folder'].iloc[1]}/clients.csv")
    assert clients["test/backdoor/success_rate"].notna().any()
    assert clients["faulty"].sum() == 4
