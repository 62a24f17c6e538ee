import dataclasses
import inspect
import subprocess
import sys

import pytest
from hydra.utils import get_object

from fl_experiments.app.config import schemas
from fl_experiments.app.config.composer import parse
from fl_experiments.app.run.build_data import SPLIT_KEYS
from fl_experiments.app.sweep.grid import sweep_jobs
from tests.helpers import COMPOSER, job

SUPPLIED = {
    "spec",
    "setup",
    "context",
    "rows",
    "reducer",
    "sample",
    "criterion",
    "model",
    "params",
    "parameters",
    "population",
    "size",
    "round",
    "rng",
    "survey",
    "workload",
}


@pytest.mark.parametrize(("group", "option"), schemas.OPTIONS)
def test_a_schema_fits_its_targets_signature_and_has_its_file(group, option):
    node = COMPOSER.job(COMPOSER.compose(parse([f"{group}={option}"]))).config[group]
    assert node.keys() == {field.name for field in dataclasses.fields(schemas.OPTIONS[group, option])}
    keys = node.keys() - {"_target_", *SPLIT_KEYS}
    parameters = inspect.signature(get_object(schemas.IMPORT_PATHS[node["_target_"]])).parameters
    named = {name: each for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
    assert keys <= named.keys() or len(named) < len(parameters)
    assert {name for name, each in named.items() if each.default is each.empty} <= keys | SUPPLIED


@pytest.mark.parametrize("name", COMPOSER.options("experiment"))
def test_every_experiment_composes(name):
    params = COMPOSER.base(parse([f"experiment={name}"])).hydra.sweeper.params or {}
    fewer = {key: value.split(",")[0] if key in ("seed", "optimizer.lr") else value for key, value in params.items()}
    jobs = sweep_jobs(COMPOSER, parse([f"experiment={name}", *(f"{key}={value}" for key, value in fewer.items())]))
    assert (len(jobs) > 1) == bool(params) and next(iter(jobs.values())).config != job("").config


def test_a_config_is_checked_without_torch():
    script = (
        "import sys; from fl_experiments.app.cli import main; main(['rounds=-1']); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
