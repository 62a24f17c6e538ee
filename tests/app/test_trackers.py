"""Only local and offline modes. conftest.py switches the libraries' telemetry off."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import fl_experiments as fl
from fl_experiments.app.run import trackers
from tests.helpers import ROOT, metrics_of, result_of


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(uri, tmp_path):
    """The overrides for an experiment of this test's own, and a function that reads its runs and their losses."""
    client = pytest.importorskip("mlflow").MlflowClient(uri)

    def read():
        runs = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
        curves = [client.get_metric_history(run.info.run_id, "val/loss") for run in runs]
        return {
            run.info.run_name: (run, sorted((each.step, each.value) for each in curve))
            for run, curve in zip(runs, curves, strict=True)
        }, len(runs)

    return ["tracker=mlflow", f"tracker.uri='{uri}'", f"tracker.experiment={tmp_path.name}"], read


def losses(folder):
    return [(each["round"], each["val/loss"]) for each in metrics_of(Path(folder)) if "val/loss" in each]


def test_mlflow_gets_each_job_of_a_packed_sweep_and_a_resumed_job_goes_on(mlflow):
    keys, read = mlflow
    stop = [lambda round: round.settings["seed"] == 1 and round.number == 3]
    fl.sweep(*keys, "seed=0,1", "rounds=4", "eval.every=2", folder="s", callbacks=stop, quiet=True)
    runs, _ = read()
    for seed in "01":
        run, curve = runs[f"seed-{seed}"]
        assert (run.info.status, run.data.params["seed"], curve) == ("FINISHED", seed, losses(f"s/seed-{seed}"))
        assert ("stopped" in run.data.tags) == (seed == "1")
    fl.run("resume=s/seed-1", "rounds=6", "tracker=mlflow", quiet=True)
    runs, count = read()
    assert count == 2 and runs["seed-1"][1] == losses("s/seed-1") and "stopped" not in runs["seed-1"][0].data.tags
    assert not any(key.startswith("tracker") for key in result_of(Path("s/seed-1"))["settings"])


def test_a_run_of_the_release_gets_a_tracker_on_resume_with_its_earlier_rounds(mlflow):
    keys, read = mlflow
    shutil.copytree(ROOT / "tests/fixtures/format_1/fedprox", "old")
    fl.run("resume=old", "rounds=6", *keys, quiet=True)
    assert read()[0]["old"][1] == losses("old") and len(losses("old")) == 6
    fl.run("resume=old", "rounds=7", "tracker=none", quiet=True)
    assert read()[0]["old"][1] == losses("old")[:6]


def test_a_failing_tracker_ends_no_training_and_a_resume_sends_the_rest(mlflow, monkeypatch, capsys):
    keys, read = mlflow
    with monkeypatch.context() as patch:
        patch.setattr(trackers.Mlflow, "_send", lambda self, rounds: 1 / 0)
        assert fl.run(*keys, "rounds=3", folder="r", quiet=True).status == "finished"
    assert capsys.readouterr().out.count("The tracker failed") == 1
    fl.run("resume=r", quiet=True)
    assert read()[0]["r"][1] == losses("r") and read()[1] == 1


def test_a_launchers_jobs_are_tracked(mlflow, cli):
    keys, read = mlflow
    assert cli(keys, "-m hydra/launcher=basic seed=0,1 rounds=2 hydra.sweep.dir=s")[0] == 0
    curves = {name: curve for name, (_, curve) in read()[0].items()}
    assert curves == {name: losses(f"s/{name}") for name in ("seed-0", "seed-1")}


def test_a_tracker_that_cannot_start_is_refused_before_the_run_has_a_folder(mlflow, monkeypatch):
    with pytest.raises(fl.InputError, match="tracker=mlflow cannot start"):
        fl.run("tracker=mlflow", "tracker.uri='nonsense://'", folder="r", quiet=True)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(fl.InputError, match=r"pip install.*\[wandb\]"):
        fl.sweep("tracker=wandb", "seed=0,1", folder="r", quiet=True)
    assert not Path("r").exists()


def records_in(file):
    """The records in one of W&B's logs. It has blocks of 32 KiB, and a header of 7 bytes before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()
    position = 7
    record = b""
    while position + 7 <= len(content):
        size = int.from_bytes(content[position + 4 : position + 6], "little")
        kind = content[position + 6]
        record += content[position + 7 : position + 7 + size]
        position += 7 + size
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def offline_losses(folder):
    """The run ids and the losses in W&B's files."""
    ids = set()
    curve = []
    for file in Path(folder).glob("wandb/offline-run-*/*.wandb"):
        for record in records_in(file):
            if record.run.run_id:
                ids.add(record.run.run_id)
            if row := {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}:
                curve.append((row["_step"], row["val/loss"]))
    return ids, sorted(curve)


def test_wandb_gets_each_job_of_a_packed_sweep_and_a_resumed_job_keeps_its_id(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        fl.sweep("tracker=wandb", "tracker.mode=offline", "seed=0,1", "rounds=2", folder="s", quiet=True)
        fl.run("resume=s/seed-1", "rounds=3", quiet=True)
        assert wandb.run is None
    finally:
        wandb.teardown()
    first_ids, first_curve = offline_losses("s/seed-0")
    second_ids, second_curve = offline_losses("s/seed-1")
    assert first_curve == losses("s/seed-0")
    assert second_curve == losses("s/seed-1") and len(second_curve) == 3
    assert len(first_ids) == len(second_ids) == 1 and first_ids != second_ids


def test_ones_own_tracker_is_a_callback_on_the_command_line(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine/tracker").mkdir(parents=True)
    Path("mine/tracker/until.yaml").write_text("_target_: own_until.until\nlast: 2\n")
    Path("mine/own_until.py").write_text("def until(last):\n    return lambda round: round.number == last\n")
    assert cli("--config-dir mine tracker=until hydra.run.dir=r")[0] == 0
    assert result_of(Path("r"))["rounds"] == 2 and result_of(Path("r"))["code"] == {}
    assert cli("--config-dir mine resume=r tracker.last=4")[0] == 0 and result_of(Path("r"))["rounds"] == 4
