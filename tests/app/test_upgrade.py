"""Runs that an earlier release stored go on working, although config keys have been added since."""

import copy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from fl_experiments import load_results, predict, report
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.app.run.earlier_data import original_data_config
from fl_experiments.core.nested import is_within
from tests.helpers import EXACT, ROOT, job, result_of

ADDED_SINCE_FORMAT_1 = {"client_models": None, "augment.mixup": 0, "mixing": "none", "data.group": None}
"""A top-level key, a section's key, a new group and an option's key, with their defaults."""
STORED_SWEEP = (
    f"-m checkpoint.every=2 {EXACT} local.steps=2 model.hidden=[3] algo=fedavg,scaffold seed=0,1,2 "
    "data=table data.path=sweep/data.csv data.label=ill data.drop=text data.client=site"
)


def copy_stored(name, destination):
    shutil.copytree(ROOT / "tests/fixtures/format_1" / name, destination)


def test_a_stored_run_resumes_and_predicts_with_the_defaults_of_later_keys(cli):
    copy_stored("table", "table")
    assert result_of(Path("table"))["settings"].keys().isdisjoint(ADDED_SINCE_FORMAT_1)

    assert cli("resume=table rounds=5 data.path=table/data.csv")[0] == 0
    settings = result_of(Path("table"))["settings"]
    assert {key: settings[key] for key in ADDED_SINCE_FORMAT_1} == ADDED_SINCE_FORMAT_1

    assert cli("table table/data.csv --output predicted.csv", main=predict.main)[0] == 0
    assert len(pd.read_csv("predicted.csv")) == 30


def test_a_stored_sweep_takes_more_rounds(cli):
    copy_stored("sweep", "sweep")
    assert cli(STORED_SWEEP, "rounds=5 hydra.sweep.dir=sweep")[0] == 0
    assert load_results("sweep")["rounds_done"].tolist() == [5] * 6


def test_old_and_new_seeds_share_a_cell_of_the_table(cli):
    copy_stored("sweep", "sweep")
    assert cli(STORED_SWEEP, "rounds=4 hydra.sweep.dir=sweep")[0] == 0
    assert "mixing" not in result_of(Path("sweep/algo-fedavg_seed-0"))["settings"]  # it was not run again
    assert cli("sweep --output again", main=report.main)[0] == 0
    assert pd.read_csv("again/summary.csv")["finished"].tolist() == [3, 3]  # two old seeds and a new one


@pytest.mark.parametrize("key", ["server_clip_norm", "stragglers", "sampler", "replay.scheduler", "model.hidden"])
def test_a_key_that_a_stored_config_lacks_takes_its_default(key):
    current = job("")
    expected = {"config": current.config, "choices": dict(current.choices), "settings": current.settings}
    stored = copy.deepcopy(expected)
    section, _, name = key.rpartition(".")
    del (stored["config"][section] if section else stored["config"])[name]
    stored["choices"].pop(key, None)
    stored["settings"] = {other: value for other, value in current.settings.items() if not is_within(other, key)}
    assert upgrade(stored) == expected


@pytest.mark.parametrize("overrides", ["", "algo=fedprox server_optimizer=adam scheduler=regime_drops privacy=local"])
def test_a_current_config_is_left_as_it_is(overrides):
    current = job(overrides)
    stored = {"config": current.config, "choices": dict(current.choices), "settings": current.settings}
    assert upgrade(stored) == stored


def test_a_users_own_option_keeps_the_keys_that_it_had():
    own = {"_target_": "mine.FedProx", "strength": 1}
    config = job("").config | {"algo": own}
    assert upgrade({"config": config, "choices": {"algo": "fedprox"}})["config"]["algo"] == own


def test_a_users_file_may_name_a_target_that_has_moved(cli, tmp_path):
    (tmp_path / "own/privacy").mkdir(parents=True)
    (tmp_path / "own/privacy/mine.yaml").write_text("_target_: fl_experiments.aggregation.privacy.Central\nclip: 2")
    assert cli("--config-dir own privacy=mine rounds=1 hydra.run.dir=run")[0] == 0
    assert result_of(tmp_path / "run")["metrics"]["privacy/epsilon"] > 0


def test_a_stored_run_that_made_two_guesses_gets_its_rows_again(tmp_path):
    """One is the only way to read the file, and the other shows only in the rows."""
    lines = ["name,x,y", *(f'p{n % 3},"1,{n:03}",{n % 2}' for n in range(30)), "Total,9,1"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    config = job(f"data=table data.path={tmp_path / 'a.csv'} data.label=y partition.clients=2").config
    guesses = {"decimal": "point", "check_rows": False}
    likeliest = original_data_config(config, {"fingerprint": "of other data"}, tmp_path)
    as_it_was = likeliest | {"data": likeliest["data"] | guesses}
    stored = {"fingerprint": build_federation(as_it_was, torch.device("cpu"), None).fingerprint}
    assert original_data_config(config, stored, tmp_path) == as_it_was != likeliest
