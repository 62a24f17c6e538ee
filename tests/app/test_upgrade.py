"""A later release, simulated by a copy of the package with more config keys, opens what earlier ones stored."""

import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from fl_experiments import load_results
from fl_experiments.app.config.upgrade import upgrade
from tests.helpers import ROOT, job, result_of

NEW_KEYS = [
    ("conf/config.yaml", "\nseed: 0", "\nnovel: 3\nseed: 0"),
    ("conf/config.yaml", "\nlocal:", "\nsection:\n  inner: true\nlocal:"),
    ("conf/config.yaml", "  - sampler: uniform", "  - sampler: uniform\n  - sampler@second_sampler: poisson"),
    ("conf/model/mlp.yaml", "\nhidden:", "\ngain: 1.0\nhidden:"),
    ("fl_experiments/models/feedforward.py", "def mlp(", "def mlp(gain: float, "),
    (
        "fl_experiments/app/run/build.py",
        "    machine: Machine = make(",
        '    config["novel"], config["section"]["inner"], config["second_sampler"]["_target_"]\n'
        "    machine: Machine = make(",
    ),
]
USES = """
from fl_experiments import predict, report
from fl_experiments.app.cli import main
sweep = "-m rounds=5 checkpoint.every=2 device=cpu device.dtype=float64 device.threads=1 local.steps=2 model.hidden=[3]"
sweep += " data=table data.path=sweep/data.csv data.label=ill data.drop=text data.client=site"
assert main(["resume=table", "rounds=5", "data.path=table/data.csv"]) == 0
assert predict.main(["table", "table/data.csv", "--output", "predicted.csv"]) == 0
assert main(f"{sweep} algo=fedavg,scaffold seed=0,1,2 hydra.sweep.dir=sweep".split()) == 0
assert main(f"{sweep.replace('=5', '=4')} algo=fedavg,scaffold seed=0,1,2 hydra.sweep.dir=mixed".split()) == 0
assert report.main(["mixed", "--output", "again"]) == 0
"""


def test_stored_runs_resume_predict_extend_and_report_after_keys_were_added(tmp_path):
    release, study = tmp_path / "release", tmp_path / "study"
    for part in ("fl_experiments", "conf"):
        shutil.copytree(ROOT / part, release / part)
    for file, old, new in NEW_KEYS:
        text = (release / file).read_text()
        assert old in text, old
        (release / file).write_text(text.replace(old, new))
    for name, stored in (("table", "table"), ("sweep", "sweep"), ("mixed", "sweep")):
        shutil.copytree(ROOT / "tests/fixtures/format_1" / stored, study / name)
    environment = os.environ | {"PYTHONPATH": str(release)}
    ended = subprocess.run([sys.executable, "-c", USES], cwd=study, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert result_of(study / "table")["settings"]["novel"] == 3 and len(pd.read_csv(study / "predicted.csv")) == 30
    assert load_results(study / "sweep")["rounds_done"].tolist() == [5] * 6
    assert "novel" not in result_of(study / "mixed/algo-fedavg_seed-0")["settings"]  # it was not run again
    assert pd.read_csv(study / "again/summary.csv")["finished"].tolist() == [3, 3]  # two old seeds and a new one


@pytest.mark.parametrize("overrides", ["", "algo=fedprox server_optimizer=adam scheduler=regime_drops privacy=local"])
def test_a_current_config_is_left_as_it_is(overrides):
    made = job(overrides)
    stored = {"config": made.config, "choices": dict(made.choices), "settings": made.settings}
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
