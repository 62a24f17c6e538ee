import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fl_experiments import InputError, load_model, load_weights, predict_file, run
from fl_experiments.optim.schedules import ScheduledSampling
from fl_experiments.parts.part import Counts
from tests.helpers import ALL_TRAIN, board_of, metrics_of, part_of, trained, trainer

SMALL = "model.hidden=[8] model.embedding=6"


def token_losses(model, federation, rows):
    lines = [federation.rows.take(np.array([row]))["x"].T for row in rows]
    return [F.cross_entropy(model(line[:-1])[0][:, 0], line[1:, 0], reduction="none") for line in lines]


def test_loss_per_query_and_perplexity_against_one_unpadded_line_at_a_time(verses):
    made = trainer(f"{verses} {SMALL}")
    losses = token_losses(made.context.module, made.setup.federation, made.setup.federation.test.rows)
    found, everything = made.evaluate(0).metrics, torch.cat(losses)
    assert found["test/loss_per_query"] == pytest.approx(everything.sum().item() / len(losses))
    assert found["test/perplexity"] == pytest.approx(math.exp(everything.mean().item()))
    assert found["time/test_ms_per_batch"] > 0


def test_the_decoder_is_tied_and_sent_once(verses):
    made = trained(f"{verses} {SMALL}", 1)
    assert made.context.module.decoder.weight is made.context.module.embedding.weight
    assert made.history[0]["bytes/up"] == 4 * 8 * sum(tensor.numel() for tensor in made.context.module.parameters())


def test_the_sampling_rate_is_flat_then_linear_then_flat():
    assert [ScheduledSampling(0.2, 0.8, 2, 5).rate(round) for round in range(1, 7)] == pytest.approx(
        [0.2, 0.2, 0.4, 0.6, 0.8, 0.8]
    )


def test_at_a_sampling_rate_of_one_the_model_hears_only_itself(verses):
    model = trainer(f"{verses} {SMALL}").context.module.train()
    model.sampling_rate, first, second = 1.0, torch.tensor([[2], [5], [6]]), torch.tensor([[2], [7], [8]])
    assert torch.equal(model(first)[0], model(second)[0]) and not torch.equal(model.eval()(first)[0], model(second)[0])
    for algo in ("fedavg", "centralized"):
        plain, sampled = (trained(f"{verses} {SMALL} algo={algo} scheduled_sampling.final={rate}") for rate in (0, 1))
        assert plain.history[0]["train/loss"] == sampled.history[0]["train/loss"]
        assert plain.history[1]["train/loss"] != sampled.history[1]["train/loss"]


def test_extraction_and_leakage_by_hand(verses):
    made = trainer(
        f"{verses} {SMALL} {ALL_TRAIN} token_privacy.extraction=true token_privacy.leakage=true "
        "local.batch_size=1 local.steps=1"
    )
    clients, federation, tally = made.clients(np.arange(1), "test", 1, 0.1, 0.0), made.setup.federation, Counts()
    result, row = clients.fit(made.model), clients.plan.of(0)[0]
    own = federation.rows.take(row)["x"].unique().tolist()
    others = [token for token in range(federation.spec.vocabulary) if token not in own]
    result.weights[0] = made.model.weights
    made.context.layout.weights.split(result.weights)[0][0, [*own[1:], others[0]], 0] += 1  # all of its tokens but one
    part_of(made, "TokenPrivacy").exposed(clients, made.model, result, tally)

    losses = []
    for weights in (made.model.weights, result.weights[0]):
        made.context.layout.write(type(made.model)(weights, made.model.buffers))
        losses += token_losses(made.context.module, federation, row)
    found, rare = tally.metrics(), [token for token in own if part_of(made, "TokenPrivacy").rare[token]]
    assert found["token_privacy/extraction"] == pytest.approx(1 - 1 / len(own))
    assert found["token_privacy/rare_extraction"] == pytest.approx(1 - (own[0] in rare) / len(rare))
    assert found["token_privacy/leakage"] == pytest.approx((losses[0] - losses[1]).max().item())


def test_clients_above_a_threshold_are_left_out(verses):
    made = trained(f"{verses} {SMALL} token_privacy.leakage=true token_privacy.max_leakage=0", 1)
    assert made.history[0]["train/clients_dropped"] == 4 and torch.equal(
        made.model.weights, trainer(f"{verses} {SMALL}").model.weights
    )


@pytest.mark.parametrize(
    "more",
    [
        "{verses} scheduled_sampling.final=0.9 scheduled_sampling.end=4 token_privacy.extraction=true",
        "{verses} algo=centralized bptt.mode=streaming bptt.length=5 optimizer=adam",
        "{sensors} bptt.mode=chunked bptt.length=3 scheduler=regime_drops",
    ],
)
def test_sequence_trainers_resume_bit_for_bit(verses, sensors, more, tmp_path):
    config = more.format(verses=f"{verses} {SMALL}", sensors=sensors).split()
    run(*config, "rounds=3", folder=tmp_path / "whole", quiet=True)
    run(*config, "rounds=2", folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=3", quiet=True)
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")
    if "scheduled_sampling" in more:
        assert {"train/sampling_rate", "token_privacy/extraction"} <= board_of(tmp_path / "parts").keys()


def test_a_model_is_rebuilt_from_its_folder_and_loaded_in_place(verses, tmp_path):
    ended = run(*f"{verses} {SMALL} rounds=2".split(), folder=tmp_path, quiet=True)
    rebuilt, fresh = load_model(tmp_path), trainer(f"{verses} {SMALL} device.dtype=float32").context.module
    held = list(fresh.parameters())
    load_weights(fresh, tmp_path)
    assert all(a is b for a, b in zip(held, fresh.parameters(), strict=True))
    for model in (rebuilt, fresh):
        torch.testing.assert_close(model.state_dict(), ended.model.state_dict(), rtol=0, atol=0)
        assert model.decoder.weight is model.embedding.weight
    (tmp_path / "new.csv").write_text("text\nto be\nor not to\n")
    assert predict_file(tmp_path, tmp_path / "new.csv")["tokens"].tolist() == [6, 10]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("{verses} model=mlp", "cannot predict text"),
        ("{verses} data.label=kind", "model=lstm\\."),
        ("{verses} algo=fedlabels", "images or vectors"),
        ("{verses} loss=mse", "does not fit tokens"),
        ("model=lstm_lm", "needs text"),
        ("scheduled_sampling.final=1", "feed itself"),
        ("token_privacy.leakage=true", "need text"),
    ],
)
def test_refusals(verses, overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides.format(verses=verses))
