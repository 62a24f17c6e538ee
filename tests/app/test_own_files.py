"""A user's config files: experiments with settings for several options, and options named like later built-in ones."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from fl_experiments import InputError, Partition, run
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from tests.helpers import result_of

OWN_CODE = """from dataclasses import dataclass
from fl_experiments.algorithms import FedAvg

@dataclass(frozen=True)
class Mine(FedAvg):
    strength: float
    mu: float = 0.0
"""


@pytest.fixture
def own(cli, monkeypatch):
    """Writes an experiment beside an algorithm of the user's, and gives the job of some overrides."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "own_algorithm", raising=False)
    for folder in ("algo", "experiment"):
        Path("own", folder).mkdir(parents=True)
    Path("own/own_algorithm.py").write_text(OWN_CODE)
    Path("own/algo/mine.yaml").write_text("_target_: own_algorithm.Mine\nstrength: 1\n")

    def job(experiment, overrides=""):
        Path("own/experiment/study.yaml").write_text(f"# @package _global_\n{experiment}\n")
        return plan_run(Composer("own"), parse(f"experiment=study {overrides}".split())).job

    return job


SEVERAL = "algo: {threshold: 0.5, mu: 0.25, strength: 3}\nrounds: 1"


@pytest.mark.parametrize(
    ("algo", "taken"),
    [
        ("fedavg", {}),
        ("fedprox", {"mu": 0.25}),
        ("fedlabels", {"threshold": 0.5}),
        ("mine", {"mu": 0.25, "strength": 3}),
    ],
)
def test_each_algorithm_takes_its_own_settings(own, algo, taken):
    job = own(SEVERAL, f"algo={algo}")
    keys = {"threshold", "mu", "strength"}
    assert {key: value for key, value in job.config["algo"].items() if key in keys} == taken
    assert {note.split()[2] for note in job.notes} == {f"algo.{key}" for key in keys - taken.keys()}


@dataclass(frozen=True, kw_only=True)
class InTurn(Partition):
    def deal(self, rows, classes, rng):
        return rows % self.clients


def test_ones_own_partition_replaces_that_of_an_experiment(own, tmp_path):
    own(SEVERAL)
    (tmp_path / "own/partition").mkdir()
    (tmp_path / "own/partition/in_turn.yaml").write_text(f"_target_: {__name__}.InTurn")
    job = plan_run(Composer("own"), parse(["experiment=niid_bench", "partition=in_turn"])).job
    assert job.config["partition"] == {"_target_": f"{__name__}.InTurn", "clients": 10}


def test_the_log_says_what_was_left_out(own, cli):
    own(SEVERAL)
    note = "Left out algo.threshold of experiment/study.yaml: algo=fedavg has no such key"
    code, output, _ = cli("--config-dir own experiment=study algo=fedavg hydra.run.dir=run")
    assert code == 0 and output.count(note) == 1 and note in Path("run/run.log").read_text()
    code, output, _ = cli("--config-dir own -m experiment=study algo=fedavg,fedlabels hydra.sweep.dir=s")
    assert code == 0 and f"{note} (1 of the 2 jobs)" in output and note in Path("s/algo-fedavg/run.log").read_text()
    assert result_of(Path("s/algo-fedlabels"))["settings"]["algo.threshold"] == 0.5
    run("experiment=study", config_dir="own", folder="python", quiet=True)
    assert note in Path("python/run.log").read_text() and note in cli("--config-dir own experiment=study --cfg job")[1]


def test_other_groups_take_their_own_settings(own):
    text = "optimizer: {nesterov: true, momentum: 0.9, eps: 0.5}\npartition: {alpha: 0.1, clients: 4}"
    adam = own(text, "optimizer=adam partition=iid").config
    sgd = own(text, "optimizer=sgd partition=dirichlet").config
    assert adam["optimizer"]["eps"] == 0.5 and "momentum" not in adam["optimizer"] and adam["partition"]["clients"] == 4
    assert sgd["optimizer"]["momentum"] == 0.9 and sgd["partition"]["alpha"] == 0.1
    assert own("clients_per_round: 3", "algo=centralized").notes == (
        "Left out clients_per_round: algo=centralized has no server",
    )


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("algo: {treshold: 0.5}", "algo=fedavg", "no key 'algo.treshold'"),
        ("algo: {treshold: 0.5}", "algo=fedlabels", "Did you mean 'threshold'?"),
        (SEVERAL, "algo=fedavg algo.threshold=0.1", "algo=fedavg has no key 'algo.threshold'"),
        ("privacy: {epsilon: 1}", "", "no privacy is chosen"),
        ("defaults: [override /algo: centralized]\nclients_per_round: 3", "", "clients_per_round has no effect"),
        ("hydra: {runtime: {cwd: here}}", "", "hydra.runtime.cwd in experiment/study.yaml has no effect"),
        ("hydra: 5", "", "set to the one value '5'"),
    ],
)
def test_mistakes_are_still_refused(own, text, overrides, message):
    with pytest.raises(InputError) as refusal:
        own(text, overrides)
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", ["algo/moon.yaml", "algo/fedsam.yaml", "tracker/mlflow.yaml"])
def test_a_file_with_the_name_of_a_built_in_one_is_refused(own, name):
    Path("own", name).parent.mkdir(exist_ok=True)
    Path("own", name).write_text("_target_: own_algorithm.Mine\n")
    chosen = name.removesuffix(".yaml").replace("/", "=")
    with pytest.raises(InputError, match="has the name of a built-in config"):
        Composer("own")
    with pytest.raises(InputError, match="has the name of a built-in config"):
        plan_run(Composer(), parse(["hydra.searchpath=[file://own]", chosen]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_files_text_survives_its_encoding(own, encoding):
    Path("own/experiment/saved.yaml").write_bytes("# @package _global_\r\ndata: {label: Größe €}\r\n".encode(encoding))
    assert plan_run(Composer("own"), parse(["data=table", "experiment=saved"])).job.config["data"]["label"] == "Größe €"
