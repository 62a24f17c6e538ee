"""A job is known by its config, so a command trains only what its folder lacks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_experiments import load_results, load_table, sweep
from tests.helpers import EXACT, ROOT, metrics_of, result_of

SMALL = "partition.clients=4 local.steps=1 model.hidden=[4]"
STORED_KEYS = "rounds=4 checkpoint.every=2 device=cpu device.dtype=float64 device.threads=1 local.steps=2"


def trained_by(*keys, folder):
    """The algorithm, seed and number of each round that a sweep trains."""
    seen = []
    sweep(*" ".join(keys).split(), folder=folder, callbacks=[seen.append], quiet=True)
    return sorted((each.settings["algo"], each.settings["seed"], each.number) for each in seen)


def test_only_what_is_new_is_trained(tmp_path):
    folder = tmp_path / "s"
    assert len(trained_by("algo=fedavg seed=0,1 rounds=1", folder=folder)) == 2
    added = trained_by("algo=fedavg,scaffold seed=0,1 rounds=1", folder=folder)
    assert added == [("scaffold", 0, 1), ("scaffold", 1, 1)]
    assert trained_by("seed=1,0 rounds=1 algo=scaffold,fedavg optimizer.lr=1e-1 device.threads=1", folder=folder) == []
    assert trained_by("seed=0,1,2 rounds=1 device.threads=1", folder=folder) == [("fedavg", 2, 1)]
    assert trained_by("optimizer.lr=0.1,0.2 algo=scaffold rounds=1", folder=folder) == [("scaffold", 0, 1)]
    table = load_table(folder)
    assert table["algo"].tolist() == ["fedavg", "scaffold"] and table["seeds"][0] == 3


@pytest.mark.parametrize("more", ["", "hydra.sweep.subdir=${hydra.job.num} hydra/launcher=basic"])
def test_a_new_job_never_takes_a_stored_jobs_folder(cli, more):
    assert cli(f"-m seed=0,1 rounds=1 hydra.sweep.dir=s {more}")[0] == 0
    before = {folder: result_of(Path(folder)) for folder in load_results("s")["folder"]}
    assert cli(f"-m seed=0,1 rounds=1 algo=scaffold model=linear hydra.sweep.dir=s {more}")[0] == 0
    assert {folder: result_of(Path(folder)) for folder in before} == before and len(load_results("s")) == 4
    assert load_table("s")["diff_mean"].isna().all()  # the models differ, and make columns


def test_a_personal_method_makes_finished_jobs_score_again_but_not_train(tmp_path):
    keys = f"{EXACT} {SMALL} seed=0,1 rounds=2"
    trained_by(keys, folder=tmp_path / "added")
    assert {each[0] for each in trained_by(keys, "algo=fedavg,local", folder=tmp_path / "added")} == {"local"}
    trained_by(keys, "algo=fedavg,local", folder=tmp_path / "whole")
    pd.testing.assert_frame_equal(load_table(tmp_path / "added"), load_table(tmp_path / "whole"))
    rounds = metrics_of(tmp_path / "added/seed-1")
    assert len(rounds) == 2 and rounds[1] == pytest.approx(metrics_of(tmp_path / "whole/seed-1_algo-fedavg")[1])
    assert trained_by(keys, folder=tmp_path / "added") == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_sweep_of_a_release_takes_a_further_method(version, tmp_path):
    folder = shutil.copytree(ROOT / f"tests/fixtures/format_{version}/sweep", tmp_path / "sweep")
    stored = load_results(folder)
    lines = (Path(stored["folder"][0]) / ".hydra/overrides.yaml").read_text().replace("- ", "").split()
    lines = [f"data.path={folder / 'data.csv'}" if line.startswith("data.path") else line for line in lines]
    swept = [key for key in result_of(Path(stored["folder"][0]))["sweep"]["keys"] if key != "algo"]
    keys = [line for line in lines if line.partition("=")[0] not in ("algo", *swept)]
    keys += [f"{key}={','.join(map(str, stored[key].dropna().unique()))}" for key in swept]
    found = trained_by(*keys, f"algo={','.join(stored['algo'].unique())},fednova", folder=folder)
    assert {each[0] for each in found} == {"fednova"}
    assert load_table(folder).set_index("algo").loc["fednova", "paired_seeds"].min() > 0


def test_the_command_line_continues_its_own_run_and_refuses_another(cli):
    assert cli("rounds=1 hydra.run.dir=r")[0] == 0
    assert "holds this run already" in cli("rounds=1 hydra.run.dir=r")[1]
    assert "Resuming r after round 1" in cli("rounds=2 hydra.run.dir=r")[1]
    code, _, error = cli("rounds=2 seed=1 hydra.run.dir=r")
    assert code == 2 and "seed was 0 and is now 1" in error


def test_a_stored_run_is_the_same_job_under_the_keys_that_state_its_guesses(cli):
    shutil.copytree(ROOT / "tests/fixtures/format_2/private_table", "r")
    table = "data=table data.path=r/data.csv data.label=ill data.client=site privacy=example privacy.noise=2"
    command = f"{STORED_KEYS} model.hidden=[3] {table} data.public=true hydra.run.dir=r"
    assert "holds this run already" in cli(command)[1]
    assert cli(command, "data.task=multilabel")[0] == 2


def test_a_longer_try_leaves_the_finished_study_whole(tmp_path):
    trained_by("seed=0,1 rounds=1", folder=tmp_path)
    assert trained_by("seed=0 rounds=2", folder=tmp_path) == [("fedavg", 0, 1), ("fedavg", 0, 2)]
    assert load_table(tmp_path)[["rounds", "seeds"]].to_numpy().tolist() == [[1, 2], [2, 1]]


def test_a_folder_keeps_the_report_keys_of_its_last_command(tmp_path):
    for keys in ("", "report.metrics=[loss]"):
        trained_by("seed=0,1 rounds=1", keys, folder=tmp_path)
    assert load_table(tmp_path)["metric"].tolist() == ["loss"]


def test_a_job_that_was_scored_again_has_no_score_of_earlier_rounds(tmp_path):
    trained_by(SMALL, "seed=0 rounds=2", folder=tmp_path)
    trained_by(SMALL, "seed=0,1 rounds=2 algo=fedavg,local", folder=tmp_path)
    assert load_table(tmp_path, metrics="rounds_to_target")["target"].isna().tolist() == [True, False]
    assert load_table(tmp_path, round=2)[["metric", "best"]].to_numpy().tolist()[0] == ["accuracy", False]


@pytest.mark.parametrize(("copies", "is_compared"), [(2, True), (100, False)])
def test_new_jobs_take_an_earlier_split_unless_it_leaks(cli, copies, is_compared):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 6))).add_prefix("f").assign(y=np.arange(300) % 2)
    pd.concat([rows, rows[:copies]]).to_csv("t.csv", index=False)
    keys = "-m data=table data.path=t.csv data.label=y partition.clients=2 rounds=1 seed=0,1 hydra.sweep.dir=s"
    assert cli(keys, "data.allow_repeats=true")[0] == 0
    for file in Path("s").glob("*/result.json"):  # as a release left it
        result = json.loads(file.read_text())
        del result["began_in_format"], result["settings"]["data.allow_repeats"]
        file.write_text(json.dumps(result))
    output = cli(keys, "algo=fedavg,fedprox")[1]
    assert "Running 2 jobs" in output and ("may be too good" in output) != is_compared
    assert load_table("s")["diff_mean"].notna().any() == is_compared
