"""The traps of FedCM, FedSpeed, FedDecorr, FedVARP, CCVR, FedALA, FedPAC and CFL."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_experiments import InputError, from_tensors, load_model, run
from fl_experiments.algorithms.global_model.ccvr import virtual_rows
from fl_experiments.algorithms.global_model.feddecorr import correlation
from fl_experiments.algorithms.personal.fedpac import mixtures
from fl_experiments.records.results import read_runs
from tests.algorithms.transcriptions import BODY
from tests.algorithms.world import DATA, WORLD, model, overrides, personal_weights
from tests.helpers import ALL_TRAIN, assert_same_model, kept, metrics_of, trained, trainer


def test_fedcms_direction_has_the_rate_that_made_the_updates():
    config = overrides("fedcm", "local.epochs=null local.steps=2 scheduler=exponential scheduler.gamma=0.5")
    made = trainer(config, model(), DATA)
    for round in (1, 2):
        before = made.model.weights
        rate = made.advance(round)["train/rate"]
        torch.testing.assert_close(made.held.memory["direction"], (before - made.model.weights) / (2 * rate))
    assert rate == 0.05


def test_fedcm_counts_its_direction_as_a_download():
    fedcm, fedavg = (trained(f"{WORLD} algo={name}", 1, model(), DATA).history[0] for name in ("fedcm", "fedavg"))
    assert fedcm["bytes/down"] == 2 * fedavg["bytes/down"]


def test_fedspeed_without_a_perturbation_is_feddyn():
    fedspeed = trained(overrides("fedspeed", "algo.rho=0"), 3, model(), DATA)
    assert_same_model(fedspeed, trained(overrides("feddyn"), 3, model(), DATA))


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_feddecorrs_term_is_about_the_rows_times_the_mean_squared_correlation(rows):
    features = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64).requires_grad_()
    found = correlation(features)
    squares = features.T.corrcoef()[~torch.eye(6, dtype=torch.bool)].square().mean().item() if rows > 1 else 0
    assert found.item() == pytest.approx(squares * (rows - 1) ** 2 / rows, rel=1e-5)
    assert torch.autograd.grad(found, features)[0].isfinite().all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("algo=feddecorr local.micro_batch_size=2", "Remove local.micro_batch_size"),
        ("algo=feddecorr params.train=['3']", "trainable layers before"),
        ("algo=fedpac params.train=['3']", "trainable layers before"),
        ("algo=fedcm optimizer.momentum=0.9", "plain SGD"),
        ("algo=fedala system=uniform system.deadline=9", "far longer.*Remove system.deadline"),
        ("algo=ccvr system=uniform system.deadline=9", "far longer.*Remove system.deadline"),
        ("algo=ccvr system=uniform system.over_selection=0.5", "far longer.*Remove system.over_selection"),
        ("algo=ccvr algo.every=1 select.fall_back=true", "scored by, but select.fall_back"),
        ("algo=ccvr algo.every=2 select.patience=1", "scored by, but select.patience"),
        ("algo=ccvr select.patience=1", "scored by, but select.patience"),  # it would stop before it calibrates
        ("algo=ccvr replay.fraction=0.2", "scored by.*Remove replay.fraction"),
        ("algo=fedala algo.layers=4", "3 trainable layers"),
    ],
)
def test_what_would_change_the_method_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} {config}", model(), DATA)


def test_ccvr_draws_from_the_gaussian_of_singular_moments():
    """Class 0 has three rows in a plane, class 1 none, and class 2 a single one."""
    rows = [torch.tensor([[9.0, 1, 0, 5], [11, 1, 2, 5], [10, 1, 7, 5]]), torch.zeros(0, 4), torch.ones(1, 4)]
    moments = {
        "counts": torch.tensor([3.0, 0, 1]),
        "sums": torch.stack([each.sum(0) for each in rows]),
        "products": torch.stack([each.T @ each for each in rows]),
    }
    features, labels = virtual_rows(moments, 20_000, np.random.default_rng(0))
    assert labels.unique().tolist() == [0, 2]
    assert (features[labels == 2] == 1).all()
    torch.testing.assert_close(features[labels == 0].mean(0), rows[0].mean(0), rtol=0, atol=0.1)
    torch.testing.assert_close(features[labels == 0].T.cov(), rows[0].T.cov(), rtol=0.05, atol=0.05)


def test_ccvr_calibrates_once_and_a_longer_run_goes_on_from_fedavgs_head(tmp_path):
    given = {"model": model(), "data": DATA, "quiet": True}
    words = ["algo=ccvr", "algo.samples=5", "server_optimizer=adam"]
    fedavg = run("server_optimizer=adam", "rounds=3", folder=tmp_path / "fedavg", **given).folder
    whole = run(*words, "rounds=3", folder=tmp_path / "whole", **given).folder
    parts = run(*words, "rounds=2", folder=tmp_path / "parts", **given).folder
    run(f"resume={parts}", "rounds=3", **given)
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert metrics_of(whole)[:2] == metrics_of(fedavg)[:2]
    ours, theirs = (load_model(each, model=model()).state_dict() for each in (whole, fedavg))
    assert [name for name in ours if not ours[name].equal(theirs[name])] == ["3.weight", "3.bias"]


def test_a_table_scores_only_the_rounds_that_ccvr_calibrated(tmp_path):
    """Its rate is so large that calibrating does harm, and FedAvg's rounds would win."""
    words = "algo=ccvr algo.every=2 algo.lr=30 algo.samples=3 rounds=4 select.metric=val/loss partition=iid"
    (stored,) = read_runs([run(*words.split(), folder=tmp_path / "run", quiet=True).folder], lambda result: result)
    _, second, _, fourth = (row["val/loss"] for row in stored.history)
    assert stored.result["best"]["round"] == 3
    assert stored.score("val/loss", "best") == min(second, fourth)
    assert stored.score("val/loss", 3) == pytest.approx((second + fourth) / 2)


def test_ccvrs_upload_is_a_covariance_for_each_class_that_a_client_has():
    ccvr, fedavg = (
        trained(f"{WORLD} rounds=1 algo={name}", 1, model(), DATA).history[0] for name in ("ccvr", "fedavg")
    )
    assert ccvr["bytes/up"] - fedavg["bytes/up"] == 8 * (6 * 3 + 17 * (5 + 25))
    assert ccvr["bytes/down"] - fedavg["bytes/down"] == 8 * 6 * 53


def test_fedalas_first_blending_is_bounded_and_takes_only_that_clients_time():
    """All six clients have one full batch. In round 2 they take seven passes, and in round 3 one."""
    config = f"{ALL_TRAIN} algo=fedala algo.tolerance=0 algo.max_epochs=7 local.batch_size=null clients_per_round=6"
    system = "system=uniform system.spread=0 system.speed=22 system.bandwidth=1e30"
    made = trained(f"{config} {system}", 3, model(), DATA)
    assert [each["simulated/seconds"] for each in made.history] == pytest.approx([1, 9, 11])
    assert all(len(blend) == 18 and 0 <= blend.min() < 1 for blend in kept(made, "blend").values())


def test_fedalas_blending_leaves_a_kept_optimizer_alone():
    common = "optimizer.momentum=0.9 local.keep_optimizer=true"
    fedala = trained(overrides("fedala", f"algo.lr=0 {common}"), 3, model(), DATA)
    assert_same_model(fedala, trained(f"{WORLD} {common}", 3, model(), DATA))


def test_fedpac_weighs_alike_clients_by_their_precision_and_leaves_out_a_distant_one():
    centres = torch.tensor([[1.0, 2], [1, 2], [1, 2], [900, 0]], dtype=torch.float64)
    shares = mixtures(centres, torch.tensor([1.0, 2, 4, 1]))
    assert shares[0].tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7, 0], abs=1e-5)
    assert shares[3, 3] > 0.999
    assert mixtures(centres[2:], torch.zeros(2)).tolist() == [[1, 0], [0, 1]]


def test_fedpac_with_one_client_a_round_and_no_alignment_is_fedrep():
    fedpac, fedrep = (
        trained(f"{WORLD} clients_per_round=1 algo={each} algo.head_epochs=2", 3, model(), DATA)
        for each in ("fedpac algo.lam=0", "fedrep")
    )
    torch.testing.assert_close(personal_weights(fedpac), personal_weights(fedrep), rtol=0, atol=1e-12)
    assert not fedpac.model.weights[BODY].equal(trainer(WORLD, model(), DATA).model.weights[BODY])


def test_cfl_on_its_defaults_finds_the_clients_that_swap_two_labels():
    x = torch.randn(800, 4, generator=torch.Generator().manual_seed(0))
    client = torch.arange(800) % 8
    swaps = client % 4 == 1
    data = from_tensors(x, ((x[:, 0] > 0) ^ swaps).long(), client=client.tolist())
    torch.manual_seed(0)
    made = trained("algo=cfl optimizer.momentum=0.9", 24, nn.Linear(4, 2), data)
    assert [each["train/splits"] for each in made.history[19:22]] == [0, 1, 1]
    assert made.held.memory["cluster"].tolist() == [0, 1, 0, 0, 0, 1, 0, 0]
    scores = made.evaluate(24).metrics
    assert scores["test/personal/accuracy"] > 0.95 > 0.8 > scores["test/accuracy"]
