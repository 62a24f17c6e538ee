"""Successive halving makes the decisions that pandas makes from the validation curves of the whole grid."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_experiments import load_metrics, load_results, load_table, sweep
from fl_experiments.app.config.composer import parse
from fl_experiments.app.results import planned_table, table_as_asked
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.app.sweep.halving import Halving, Tournament
from fl_experiments.errors import Diverged
from fl_experiments.records.report.request import TableRequest
from fl_experiments.rounds.federated import Federated
from tests.helpers import COMPOSER, EXACT
from tests.records.made_runs import write_run

QUICK = "model=linear partition.clients=4 local.steps=2"
GRID = f"algo=fedavg,scaffold {EXACT} {QUICK} optimizer.lr=0.003,0.03,0.3,30 seed=0,1,2 rounds=6"
JOB = ["algo", "optimizer.lr", "seed"]


def rounds_of(folder, job=JOB):
    return load_results(folder).set_index(job)["rounds_done"].sort_index()


def test_it_keeps_the_better_half_and_states_its_budget(cli):
    code, output, _ = cli(f"-m {GRID} tuning=halving hydra.sweep.dir=halved")
    assert code == 0 and cli(f"-m {GRID} hydra.sweep.dir=grid")[0] == 0
    curves = load_metrics("grid").merge(load_results("grid")[["folder", *JOB]]).query("seed < 2")
    expected = {}
    for algo, own in curves.groupby("algo"):
        two = own.query("round == 2").groupby("optimizer.lr")["val/accuracy"].mean().nlargest(2).index
        one = own[own["optimizer.lr"].isin(two)].query("2 < round <= 4").groupby("optimizer.lr")["val/accuracy"].mean()
        expected |= {(algo, rate, seed): 4 if rate in two else 2 for rate in own["optimizer.lr"] for seed in (0, 1)}
        expected |= {(algo, one.idxmax(), seed): 6 for seed in range(3)}
    assert rounds_of("halved").to_dict() == expected
    assert f"{sum(expected.values())} of the grid's 144 rounds" in output and "trained as one computation" in output
    winners = load_results("halved").query("status == 'finished'").set_index(JOB)["test/loss"]
    assert winners.to_dict() == pytest.approx(load_results("grid").set_index(JOB)["test/loss"][winners.index].to_dict())
    assert load_table("halved")["seeds"].tolist() == [3, 3]
    assert "Running" not in cli(f"-m {GRID} tuning=halving hydra.sweep.dir=halved")[1]
    assert cli(f"-m {GRID} hydra.sweep.dir=halved")[0] == 0
    pd.testing.assert_frame_equal(load_table("halved"), load_table("grid"))


def test_test_labels_change_no_decision(cli):
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    np.savez("train.npz", x=x[:300], y=x[:300].argmax(1))
    for name, y in (("true", x[300:].argmax(1)), ("wrong", x[300:].argmin(1))):
        np.savez(f"{name}.npz", x=x[300:], y=y)
        data = f"data=arrays data.path=train.npz data.test_path={name}.npz partition.clients=4"
        grid = "optimizer.lr=0.0001,0.001,0.03,0.3 seed=0,1,2 tuning=halving"
        cli("-m", data, grid, f"local.batch_size=25 rounds=6 hydra.sweep.dir={name}")
    assert rounds_of("true").equals(rounds_of("wrong")) and rounds_of("true")["fedavg", 0.3].tolist() == [6] * 3
    assert load_table("true")["test_mean"][0] > 0.5 > load_table("wrong")["test_mean"][0]


def halve_one_cell(folder, **arguments):
    """Three rates become two after round 2, and one after round 4, which then gets a second seed."""
    keys = f"{EXACT} {QUICK} optimizer.lr=0.003,0.3,30 seed=0,1 rounds=6 tuning=halving tuning.seeds=1"
    return sweep(*keys.split(), folder=folder, quiet=True, **arguments)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    study = halve_one_cell(tmp_path_factory.mktemp("unbroken"))
    assert sorted(rounds_of(study.folder)) == [2, 4, 6, 6]
    return study


@pytest.mark.parametrize("at", [1, 2, 3, 5])
def test_an_interrupted_study_ends_as_an_unbroken_one(at, tmp_path, unbroken):
    def interrupt(round):
        if round.number == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        halve_one_cell(tmp_path, callbacks=[interrupt])
    resumed = halve_one_cell(tmp_path)
    assert rounds_of(resumed.folder).equals(rounds_of(unbroken.folder))
    pd.testing.assert_frame_equal(resumed.table, unbroken.table)


def test_a_fine_tuned_method_is_ranked_by_the_later_half_of_its_evaluations_too(tmp_path):
    jobs = sweep_jobs(COMPOSER, parse(["algo=fedavg,local", "optimizer.lr=0.1,0.2", "rounds=8"], sweeping=True))
    tournament = Tournament(Halving(seeds=1), jobs, planned_table(jobs, {"rows": None, "columns": None}))
    stages = tournament.stages(tmp_path, lambda runs: table_as_asked(runs, TableRequest()))
    # At the rung of round 4, the rate 0.2 has the better last score, and 0.1 the better mean of the last two.
    curves = {0.1: [0.1, 0.1, 0.8, 0.6], 0.2: [0.1, 0.1, 0.3, 0.7]}
    for name, job in next(stages).items():
        settings = {key: job.settings[key] for key in ("algo", "optimizer.lr")}
        curve = curves[settings["optimizer.lr"]]
        if settings["algo"] == "local":
            folder = write_run(tmp_path, settings, curve, metric="personal/accuracy", status="paused")
        else:
            fine_tuned = {"val/finetuned/accuracy": curve, "test/finetuned/accuracy": curve}
            folder = write_run(tmp_path, settings, [0.5] * 4, more=fine_tuned, status="paused")
        folder.rename(tmp_path / name)
    assert list(next(stages)) == ["algo-fedavg_lr-0.1", "algo-local_lr-0.1"]


def test_the_runner_up_replaces_a_winner_that_diverges_and_a_failure_holds_its_cell(cli, monkeypatch):
    advance = Federated.advance
    error = Diverged("late")

    def fragile(trainer, round):
        if trainer.context.optimizer.rate == 0.3 and round == (4 if isinstance(error, Diverged) else 1):
            raise error
        return advance(trainer, round)

    monkeypatch.setattr(Federated, "advance", fragile)
    command = f"-m {QUICK} optimizer.lr=0.01,0.3 seed=0,1,2 rounds=4 tuning=halving"
    assert cli(command, "hydra.sweep.dir=s")[0] == 0
    assert load_table("s")[["optimizer.lr", "seeds"]].to_numpy().tolist() == [[0.01, 3]]
    error = RuntimeError("no memory")
    assert cli(command, "hydra.sweep.dir=held")[0] == 1 and "finished" not in set(load_results("held")["status"])


def test_a_launcher_runs_the_stages_too(cli):
    keys = f"-m {QUICK} optimizer.lr=0.01,0.3 seed=0,1,2 rounds=2 tuning=halving tuning.seeds=1"
    assert cli(keys, "hydra/launcher=basic hydra.sweep.dir=s")[0] == 0
    assert rounds_of("s", JOB[1:]).to_dict() == {(0.01, 0): 1, (0.3, 0): 2, (0.3, 1): 2, (0.3, 2): 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "one run has nothing to tune"),
        ("-m algo=fedavg,scaffold seed=0,1", "no cell of the table has several settings"),
        ("-m optimizer.lr=0.1,1 data.val_fraction=0", "Raise data.val_fraction"),
        ("-m optimizer.lr=0.1,1 tuning.seeds=1,2", "cannot be swept"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(cli, arguments, message):
    code, _, error = cli(arguments, "tuning=halving")
    assert code == 2 and message in error and not Path("outputs").exists()


def test_a_redirected_log_has_the_time_left_and_the_leaders(cli):
    output = cli(QUICK, "-m algo=fedavg,scaffold optimizer.lr=0.0001,0.3 rounds=10")[1]
    assert re.search(r"Rounds of all jobs: \d+/40 .*about \d\d:\d\d left", output)
    assert all(f"algo={algo}: optimizer.lr=0.3 leads, with val/accuracy" in output for algo in ("fedavg", "scaffold"))


def test_a_further_method_or_length_leaves_the_other_cells_as_they_are(cli):
    keys = f"-m {QUICK} optimizer.lr=0.01,0.3 seed=0,1,2 tuning=halving hydra.sweep.dir=s"
    assert cli(keys, "rounds=2")[0] == cli(keys, "rounds=2 algo=scaffold")[0] == cli(keys, "rounds=4")[0] == 0
    cells = load_table("s")[["algo", "rounds", "optimizer.lr", "seeds"]].to_numpy().tolist()
    assert cells == [["fedavg", 2, 0.3, 3], ["fedavg", 4, 0.3, 3], ["scaffold", 2, 0.3, 3]]


def test_methods_that_were_halved_in_folders_of_their_own_make_the_rows_of_one_table(tmp_path):
    for algo in ("fedavg", "scaffold"):
        overrides = f"{EXACT} {QUICK} algo={algo} optimizer.lr=0.003,0.3 rounds=2 tuning=halving"
        assert sweep(*overrides.split(), folder=tmp_path / algo, quiet=True).table["optimizer.lr"].tolist() == [0.3]
    assert load_table(tmp_path)["algo"].tolist() == ["fedavg", "scaffold"]
