import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fl_experiments import InputError, from_tensors, load_model, run
from fl_experiments.algorithms import FedAvg
from fl_experiments.errors import Diverged
from fl_experiments.records import checkpoints
from fl_experiments.rounds.cohort import Stragglers
from tests.helpers import (
    ALL_TRAIN,
    assert_same_model,
    board_of,
    clients_of,
    cohort_of,
    kept,
    metrics_of,
    part_of,
    trained,
    trainer,
)


def with_a_wild_client():
    x = torch.ones(12, 2, dtype=torch.float64)
    x[8:] = 1e200
    return from_tensors(x, torch.ones(12, dtype=torch.float64), client=["tame"] * 8 + ["wild"] * 4, task="regression")


def test_divergence_names_the_round_and_the_client():
    with pytest.raises(Diverged, match="Round 1: the update of client wild"):
        trained(f"{ALL_TRAIN} model=linear", data=with_a_wild_client())


@pytest.mark.parametrize("how", ["drop_non_finite=true", "algo=dga"])
def test_a_non_finite_update_can_be_dropped_and_counted(how):
    made = trained(f"{ALL_TRAIN} model=linear {how}", data=with_a_wild_client())
    tame = from_tensors(
        torch.ones(8, 2, dtype=torch.float64),
        torch.ones(8, dtype=torch.float64),
        client=["tame"] * 8,
        task="regression",
    )
    assert_same_model(made, trained(f"{ALL_TRAIN} model=linear", data=tame))
    assert made.history[1]["train/clients_dropped"] == 1


def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path):
    regimes = "scheduler.regimes=[{start:1,lr:0.1},{start:4,lr:1e30}]"
    ended = run("scheduler=regime", regimes, "checkpoint.every=1", folder=tmp_path, quiet=True)
    saved = checkpoints.read_latest(tmp_path)
    assert (ended.status, saved["round"]) == ("diverged", 3) and "Round 4" in ended.result["error"]
    assert all(tensor.isfinite().all() for tensor in saved["trainer"]["model"].values())
    seldom = run("scheduler=regime", regimes, folder=tmp_path / "seldom", quiet=True)
    assert checkpoints.read(seldom.folder / checkpoints.BEST)["round"] == seldom.result["best"]["round"] > 0


def test_a_round_without_updates_leaves_the_server_as_it_was_while_schedules_advance():
    made = trained("server_optimizer=adam scheduler=exponential scheduler.gamma=0.5", 1)
    before = made.state()
    made.assembly.timing.selector.stragglers = Stragglers(1.0, keep=False)
    metrics = made.advance(2)
    torch.testing.assert_close(made.state()["model"], before["model"], rtol=0, atol=0)
    torch.testing.assert_close(made.state()["optimizer"], before["optimizer"], rtol=0, atol=0)
    assert (metrics["train/rate"], metrics["train/clients"]) == (0.05, 0) and "train/loss" not in metrics


def test_stragglers_are_kept_or_dropped():
    found = [
        trained(f"local.epochs=4 stragglers.fraction=0.7 stragglers.keep={keep}", 1).history[0]
        for keep in (True, False)
    ]
    assert [each["train/clients"] for each in found] == [10, 3]
    assert found[0]["train/drift"] < trained("local.epochs=4", 1).history[0]["train/drift"]


def test_buffers_are_averaged_outside_the_server_optimizer_and_pass_to_no_other_client():
    x = torch.tensor([[1.0], [3], [10], [10], [20], [20]], dtype=torch.float64)
    model, data = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)), from_tensors(x, [0, 1] * 3, client=list("aabbbb"))
    for engine in ("loop", "stacked"):
        made = trained(f"{ALL_TRAIN} engine={engine} server_optimizer=adam server_optimizer.lr=5", 1, model, data)
        state = made.context.layout.named(made.model)
        assert state["0.running_mean"].item() == pytest.approx(0.1 * (2 * 2 + 4 * 15) / 6)
        assert state["0.num_batches_tracked"].dtype == torch.int64 and state["0.num_batches_tracked"] == 1


def test_one_seed_gives_every_algorithm_the_same_start_and_cohorts():
    first, *others = (
        trainer(f"algo={name} data.labelled_fraction=0.5") for name in ("fedavg", "scaffold", "fedlabels")
    )
    for other in others:
        assert_same_model(first, other, 0)
        assert other.setup.federation.fingerprint == first.setup.federation.fingerprint
        assert cohort_of(other, 7).tolist() == cohort_of(first, 7).tolist()
    assert set(cohort_of(trainer("seed=1"), 7)) != set(cohort_of(first, 7))


def test_held_out_clients_are_scored_and_never_trained():
    made = trainer("data.holdout_clients=[0,5] clients_per_round=99")
    assert sorted(cohort_of(made, 1)) == [client for client in range(20) if client not in (0, 5)]
    assert np.flatnonzero(~np.isnan(made.evaluate(0).by_client["holdout/accuracy"])).tolist() == [0, 5]


def test_the_spread_over_clients_by_hand():
    x, y = torch.ones(8, 1), torch.tensor([1, 1, 1, 0, 1, 0, 1, 1])
    data = from_tensors(x, y, client=list("aabbccdd"), test=(x, y, list("aaaabbcc")))
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1]]), "bias": torch.zeros(2)})
    found = trainer("data.val_fraction=0", model, data).evaluate(0).metrics
    assert [found[f"test/{name}"] for name in ("accuracy", "client_accuracy_worst_tenth")] == [0.75, 0.5]
    assert found["test/client_accuracy_std"] == pytest.approx(np.std([0.75, 0.5, 1]))
    assert not any(name.startswith("val/") for name in found)


def test_replay_trains_its_layers_with_an_optimizer_that_persists():
    overrides = (
        "optimizer.lr=0 replay.fraction=0.2 replay.batch_size=null replay.train=[output] replay.optimizer.momentum=0.9"
    )
    made, reference = trained(overrides, 3), trainer(overrides)
    model = reference.context.module
    rows = reference.setup.federation.rows.take(part_of(reference, "Replay").pooled.groups.rows)
    optimizer = torch.optim.SGD(model.output.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows["x"].double()), rows["y"]).backward()
        optimizer.step()
    torch.testing.assert_close(made.model.weights, reference.context.layout.read().weights)
    capped = trained("replay.fraction=0.2 replay.max_samples=40 scheduler@replay.scheduler=exponential").history[1]
    assert (capped["replay/samples"], capped["replay/rate"]) == (64, pytest.approx(0.099))


def test_fall_back_returns_to_the_best_model(tmp_path):
    regimes = "scheduler.regimes=[{start:1,lr:0.3},{start:6,lr:50}]"
    ended = run("scheduler=regime", regimes, "rounds=7", "select.fall_back=true", folder=tmp_path, quiet=True)
    assert (
        ended.metrics["fall_back/rejected_score"]
        < ended.metrics["val/accuracy"]
        == ended.result["best"]["metrics"]["val/accuracy"]
    )
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), load_model(tmp_path, best=True).state_dict())


def test_early_stopping_and_the_best_checkpoint(tmp_path):
    ended = run(
        "select.patience=3", "select.metric=val/loss", "optimizer.lr=0.9", "eval.every=2", folder=tmp_path, quiet=True
    )
    losses = {line["round"]: line["val/loss"] for line in metrics_of(tmp_path) if "val/loss" in line}
    best = min(losses, key=losses.get)
    assert ended.result["rounds"] == best + 6 < 100 and ended.result["best"]["round"] == best
    again = run(f"init_from={tmp_path / checkpoints.BEST}", "rounds=0", folder=tmp_path / "again", quiet=True)
    assert again.metrics["val/loss"] == pytest.approx(losses[best]) and metrics_of(again.folder) == []


def test_selection_never_sees_test_data():
    with pytest.raises(InputError, match="no validation metric"):
        trainer("select.metric=test/accuracy")


def test_personal_and_fine_tuned_scores_stand_apart_from_the_global_ones():
    found = (
        trained("algo=ditto partition.alpha=0.05 clients_per_round=20 eval.finetune_steps=20", 3).evaluate(3).metrics
    )
    assert min(found["test/personal/accuracy"], found["test/finetuned/accuracy"]) > found["test/accuracy"] + 0.15


def test_client_memory_is_allocated_on_first_use():
    made = trained("algo=scaffold clients_per_round=3", 1)
    assert sorted(kept(made, "control")) == sorted(cohort_of(made, 1))


def test_evaluating_more_often_changes_nothing(tmp_path):
    config = "rounds=4", "model.dropout=0.3", "engine=loop", "eval.finetune_steps=1"
    saved = [
        run(*config, f"eval.every={n}", folder=tmp_path / str(n), quiet=True).folder / "model.safetensors"
        for n in (1, 9)
    ]
    assert saved[0].read_bytes() == saved[1].read_bytes()


def test_the_whole_server_resumes_bit_for_bit(tmp_path):
    config = (
        "experiment=full_server scheduler=plateau scheduler.patience=0 replay.optimizer.momentum=0.9 optimizer.lr=1"
    )
    run(*config.split(), "rounds=9", folder=tmp_path / "whole", quiet=True)
    run(*config.split(), "rounds=5", folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=9", quiet=True)
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")
    assert metrics_of(tmp_path / "whole")[-1]["train/rate"] < 1 and "gradient/variance" in board_of(tmp_path / "whole")


@pytest.mark.parametrize("engine", ["loop", "stacked"])
def test_one_client_for_one_round_is_centralized_training(engine):
    common = "partition.clients=1 optimizer.momentum=0.9 model.norm=batch local.epochs=2"
    assert_same_model(trained(f"{common} engine={engine}", 1), trained(f"{common} algo=centralized", 1), 1e-8)


def test_centralized_training_records_each_epoch(tmp_path):
    ended = run(
        "algo=centralized", "rounds=3", "checkpoint.every=1", "checkpoint.keep_all=true", folder=tmp_path, quiet=True
    )
    summaries = np.load(tmp_path / "summaries_0.npz")
    assert summaries["train_samples"].tolist() == [1293] * 3 and summaries["val_samples"].tolist() == [145] * 3
    assert summaries["val_samples_per_second"] == pytest.approx(145 / summaries["val_seconds"])
    assert summaries["train_accuracy"][2] > 0.8 and summaries["train_loss"][2] == ended.metrics["train/loss"]
    assert math.isclose(
        summaries["train_weight_sum"][2], sum(each.sum().item() for each in ended.model.parameters()), rel_tol=1e-4
    )
    assert len(list(tmp_path.glob("checkpoints/round_*"))) == 4
    assert "Linear(in_features=64" in (log := (tmp_path / "run.log").read_text()) and "4,810 parameters" in log


def test_a_long_epoch_shows_running_values(sensors, monkeypatch):
    monkeypatch.setattr("fl_experiments.rounds.centralized.SECONDS_BETWEEN_RUNNING_VALUES", -1)
    made, shown = trainer(f"{sensors} algo=centralized local.batch_size=4"), []
    made.show = shown.append
    assert made.advance(1)["train/map"] == shown[-1]["map"] != shown[0]["map"]


def test_a_model_that_does_not_fit_the_data_is_refused():
    for model, message in ((nn.Linear(5, 3), "rows of the shape \\[4\\]"), (nn.Linear(4, 2), "has 3 outputs")):
        with pytest.raises(InputError, match=message):
            trainer("", model, clients_of([9, 9]))
    with pytest.raises(InputError, match="needs images"):
        trainer("model=lenet", data=clients_of([9, 9]))


class Shaken(FedAvg):
    def train(self, clients, server):
        return clients.fit(server.weights + 0.01 * torch.randn_like(server.weights))

    def combine(self, server, means, share):
        return means["update"] + 0.01 * torch.randn_like(server.weights), server.memory


def test_an_algorithm_that_draws_from_torch_resumes_exactly(tmp_path):
    algo = {"_target_": f"{__name__}.Shaken"}
    state, resumed = trained("", 1, algo=algo).state(), trained("", 0, algo=algo)
    (tmp_path / "state").write_bytes(checkpoints.encode(state))
    resumed.restore(checkpoints.read(tmp_path / "state"))
    resumed.advance(2)
    assert_same_model(resumed, trained("", 2, algo=algo), 0)
