"""A partition written outside the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from fl_experiments import InputError, Partition, from_tensors, run
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.splitting import federate
from tests.helpers import metrics_of

CODE = '''
from dataclasses import dataclass

import numpy as np

from fl_experiments import Partition


@dataclass(frozen=True)
class HomeClass(Partition):
    """A row goes to its class's home client at the chance `share`, and else to a random client."""

    share: float

    def deal(self, rows, classes, rng):
        anyone = rng.integers(self.clients, size=len(rows))
        return np.where(rng.random(len(rows)) < self.share, classes % self.clients, anyone)
'''
DATA = from_tensors(np.zeros((40, 2)), np.arange(40) % 4)


def test_it_runs_from_a_config_folder_and_resumes(tmp_path, monkeypatch):
    mine = tmp_path / "mine"
    (mine / "partition").mkdir(parents=True)
    (mine / "home_class.py").write_text(CODE)
    (mine / "partition/home_class.yaml").write_text("_target_: home_class.HomeClass\nclients: 10\nshare: 0.8\n")
    monkeypatch.syspath_prepend(mine)
    config = ("partition=home_class", "partition.clients=5", "local.steps=2", "engine=loop")
    options = {"config_dir": mine, "quiet": True}
    whole = run(*config, "rounds=2", folder=tmp_path / "whole", **options)
    part = run(*config, "rounds=1", folder=tmp_path / "part", **options)
    run(f"resume={part.folder}", "rounds=2", **options)
    assert metrics_of(part.folder) == metrics_of(whole.folder)
    assert len(pd.read_csv(whole.folder / "clients.csv")) == 5


@dataclass(frozen=True)
class Given(Partition):
    rule: object

    def deal(self, rows, classes, rng):
        assert (classes == rows % 4).all()
        return self.rule(rows)


def test_it_gets_the_positions_of_the_rows_and_may_leave_a_client_empty():
    federation = federate(DATA, Given(lambda rows: rows // 10, clients=5), Splitting(), 0)
    dealt = np.flatnonzero(federation.role != Role.TEST)
    assert len(dealt) == 32 and (federation.client[dealt] == dealt // 10).all()
    assert federation.trainable.tolist() == [0, 1, 2, 3] and "1 skipped" in federation.describe()


@pytest.mark.parametrize(
    "rule",
    [lambda rows: rows, lambda rows: rows % 2 - 1, lambda rows: rows / 99, lambda rows: [0], lambda rows: None],
    ids=["too large", "negative", "floats", "too few", "nothing"],
)
def test_a_result_that_is_not_one_client_for_each_row_is_refused(rule):
    with pytest.raises(InputError, match=r"Given\.deal must return one integer from 0 to 4 for each of its 32 rows"):
        federate(DATA, Given(rule, clients=5), Splitting(), 0)


def test_another_kind_of_object_is_refused():
    with pytest.raises(InputError, match="subclass of"):
        federate(DATA, object(), Splitting(), 0)
