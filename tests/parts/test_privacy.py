from collections import Counter
from dataclasses import replace

import dp_accounting as dp
import numpy as np
import pytest
import torch

from fl_experiments import InputError, run
from fl_experiments.algorithms import FedAvg
from fl_experiments.core import randomness
from fl_experiments.parts.privacy import accountant
from fl_experiments.parts.privacy.accountant import calibrated_noise, epsilon_after
from tests.built_in import CentralPrivacy
from tests.helpers import ALL_TRAIN, clients_of, cohort_of, metrics_of, trained, trainer


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta", "rdp", "pld"),
    [
        (1.5, 0.04, 2250, 1e-5, 7.3291, 6.769),
        (1.3, 0.0025, 6000, 1e-5, 0.7242, 0.640),
        (1.0, 0.001, 30000, 1e-7, 1.4155, 1.098),
    ],
)
def test_epsilon_matches_the_published_values(noise, rate, steps, delta, rdp, pld):
    assert epsilon_after(((rate, steps),), noise, delta, "rdp") == pytest.approx(rdp, abs=1e-3)
    assert epsilon_after(((rate, steps),), noise, delta, "pld") == pytest.approx(pld, abs=1e-3)


@pytest.mark.parametrize("rate", [0.1, 1])
def test_pld_finds_the_least_noise_with_few_tries_on_its_fine_grid(rate, monkeypatch):
    tries = set()

    def counted(history, multiplier, delta, method, grid=1e-4, spent=()):
        tries.add((multiplier, method, grid))
        return epsilon_after(history, multiplier, delta, method, grid, spent)

    monkeypatch.setattr(accountant, "epsilon_after", counted)
    accountant._least_noise.cache_clear()
    noise = calibrated_noise(0.5, 1e-5, [((rate, 3),)], 1.0, "pld")
    assert 1 <= sum(each[1:] == ("pld", 1e-4) for each in tries) <= 3
    events = (dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(each)) for each in (noise, noise / 1e6 ** (1 / 2**14)))
    reached, one_level_less = (dp.pld.PLDAccountant().compose(each, 3).get_epsilon(1e-5) for each in events)
    assert reached <= 0.5 < one_level_less


def first_step(overrides):
    made = trainer(f"model.hidden=[400] privacy.clip=0.5 {overrides}")
    start = made.model.weights
    return made, made.advance(1), made.model.weights - start


@pytest.mark.parametrize("seeded", [True, False])
def test_central_noise_is_added_once_and_divided_by_the_expected_cohort(seeded):
    made, metrics, step = first_step(
        f"privacy=central privacy.noise=2 privacy.seeded={seeded} algo=scaffold optimizer.lr=0"
    )
    assert step.std().item() == pytest.approx(2 * 0.5 / 10, rel=0.03)
    assert made.held.memory["control"].std().item() == pytest.approx(2 * 0.5 / 20, rel=0.03)
    assert metrics["privacy/epsilon"] == epsilon_after(((10 / 20, 1),), 2, 1e-5, "rdp")
    _, _, again = first_step(f"privacy=central privacy.noise=2 privacy.seeded={seeded} optimizer.lr=0")
    assert torch.equal(step, again) == seeded


def test_local_noise_is_each_clients_own_and_accounted_for_twice_the_clip():
    made, _, step = first_step("privacy=local privacy.noise=8 optimizer.lr=0 clients_per_round=4")
    assert step.std().item() == pytest.approx(8 * 0.5 / 4**0.5, rel=0.03)
    last = [made.advance(round) for round in range(2, 9)][-1]
    most = max(Counter(np.concatenate([cohort_of(made, round) for round in range(1, 9)])).values())
    assert 1 < most < 8
    assert last["privacy/epsilon"] == epsilon_after(((1.0, most),), 4, 1e-5, "rdp")


@pytest.mark.parametrize("compression", ["none", "quantize compression.bits=1"])
def test_all_of_a_clients_uploads_are_clipped_together_after_compression(compression):
    one = "partition.clients=1 clients_per_round=1"
    made, metrics, step = first_step(f"privacy=central privacy.noise=0 algo=scaffold {one} compression={compression}")
    assert torch.cat([step, made.held.memory["control"]]).norm().item() == pytest.approx(0.5)
    assert metrics["privacy/clipped"] == 1


def test_cohorts_are_poisson_and_an_empty_one_gets_noise_and_is_accounted():
    history = trained("privacy=central clients_per_round=1 model=linear local.steps=1", 60).history
    sizes = [each["train/clients"] for each in history]
    assert 0 in sizes
    assert max(sizes) > 1
    assert np.mean(sizes) == pytest.approx(1, abs=0.35)
    assert all(each["train/update_norm"] > 10 for each in history)
    assert (np.diff([each["privacy/epsilon"] for each in history]) > 0).all()


@pytest.mark.parametrize("kind", ["central", "local"])
def test_calibration_reaches_the_target_and_bars_more_rounds(kind, tmp_path):
    # The accountant is far slower at the default sampling rate of 1/2.
    config = f"privacy={kind} privacy.epsilon=3 rounds=6 clients_per_round=2 model=linear"
    ended = run(*config.split(), folder=tmp_path, quiet=True)
    assert 2.98 < ended.metrics["privacy/epsilon"] <= 3
    with pytest.raises(InputError, match="calibrated"):
        run(f"resume={tmp_path}", "rounds=7")


@pytest.mark.parametrize("kind", ["central", "local", "central privacy.clip_quantile=0.3 privacy.count_noise=1"])
def test_epsilon_and_noise_survive_a_resume(kind, tmp_path):
    config = f"privacy={kind} algo=scaffold compression=top_k model=linear local.steps=2".split()
    run(*config, "rounds=5", folder=tmp_path / "whole", quiet=True)
    run(*config, "rounds=2", folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=5", quiet=True)
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("weighting=examples", "count alike"),
        ("privacy.noise=1 privacy.epsilon=1", "Remove one"),
        ("model.norm=batch", "BatchNorm"),
        ("privacy.clip_quantile=0.5", "privacy.count_noise above 0.5"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"privacy=central {overrides}")


def test_an_adaptive_clip_follows_a_transcription_of_its_paper():
    """Algorithm 1 of Andrew et al. 2021, for one full-batch step of softmax regression. Only the draws are shared."""
    z = 0.3
    count_noise = 0.4
    quantile = 0.6
    rate = 0.5
    expected = 4
    bound = 0.05
    keys = f"noise={z} count_noise={count_noise} clip_quantile={quantile} clip_rate={rate} clip={bound}"
    made = trainer(
        f"{ALL_TRAIN} model=linear local.batch_size=null optimizer.lr=0.2 clients_per_round={expected} privacy=central "
        + " ".join(f"privacy.{key}" for key in keys.split()),
        data=clients_of([2, 3, 5, 8, 9, 14, 20]),
    )
    federation = made.setup.federation
    weights = made.model.weights
    shares = []
    for round in range(1, 9):
        total = torch.zeros(15, dtype=torch.float64)
        votes = 0
        for client in cohort_of(made, round):
            rows = federation.rows.take(federation.train[client])
            w = weights.clone().requires_grad_()
            torch.nn.functional.cross_entropy(rows["x"].double() @ w[:12].view(3, 4).T + w[12:], rows["y"]).backward()
            update = 0.2 * w.grad
            total += update * min(1, bound / update.norm())
            votes += 0.5 if update.norm() <= bound else -0.5
        on_updates = (z**-2 - (2 * count_noise) ** -2) ** -0.5 * bound
        total += on_updates * torch.from_numpy(randomness.generator(0, "noise", round, "update").standard_normal(15))
        weights = weights - total / expected
        metrics = made.advance(round)
        assert metrics["privacy/clip"] == pytest.approx(bound)
        torch.testing.assert_close(made.model.weights, weights)
        votes += count_noise * randomness.generator(0, "count", round).standard_normal()
        bound *= np.exp(-rate * (votes / expected + 0.5 - quantile))
        shares.append(metrics["privacy/clipped"])
    assert bound > 0.07
    assert shares[0] == 1
    assert min(shares) < 1
    event = dp.PoissonSampledDpEvent(expected / 7, dp.GaussianDpEvent(z))
    assert metrics["privacy/epsilon"] == pytest.approx(dp.rdp.RdpAccountant().compose(event, 8).get_epsilon(1e-5))


class Telling(FedAvg):
    def train(self, clients, server):
        trained = clients.fit(server.weights)
        return replace(trained, uploads={"loss": trained.mean()[:, None]})


def test_what_would_slip_past_the_noise_is_refused():
    with pytest.raises(InputError, match="does not declare it"):
        trained("privacy=central", algo={"_target_": f"{__name__}.Telling"})
    with pytest.raises(InputError, match="being dropped"):
        trainer("privacy=local drop_non_finite=true")


def test_a_very_noisy_count_leaves_the_clip_finite():
    privacy = CentralPrivacy(clip_quantile=0.5, count_noise=1e6)
    generator = np.random.default_rng(0)
    privacy.use(1.0)
    privacy.expect(10)
    for _ in range(20):
        privacy.adapt(10, 5, generator)
        assert 0 < np.float32(privacy.std) < np.inf
