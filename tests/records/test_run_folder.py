"""The run folder: what it holds, and how it stands up to faults."""

import errno
import itertools
import json
import os
import pickle
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fl_experiments import InputError, load_model, run
from fl_experiments.records import checkpoints, claims, storage
from fl_experiments.rounds import run_loop
from fl_experiments.rounds.federated import Federated
from tests.helpers import board_of, metrics_of, result_of, trained, trainer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    overrides = ("algo=fedprox", "rounds=6", "checkpoint.every=2")
    return run(*overrides, folder=tmp_path_factory.mktemp("run"), quiet=True).folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def test_what_it_holds(original):
    files = {
        str(path.relative_to(original))
        for path in original.rglob("*")
        if path.is_file() and "tfevents" not in path.name
    }
    assert files - {".lock"} == {
        *("split.csv", "split.json"),
        *("result.json", "metrics.jsonl", "model.safetensors", "config.json", "clients.csv", "run.log"),
        *(f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")),
        *(f"checkpoints/{name}.safetensors" for name in ("latest", "previous", "best")),
    }
    result = result_of(original)
    board = board_of(original)
    assert (result["format"], result["status"], result["rounds"], result["engine"]) == (3, "finished", 6, "stacked")
    assert result["metrics"].pop("time/train_seconds") > 0 and result["metrics"].pop("time/evaluate_seconds") > 0
    assert {"round": 6, **result["metrics"]} == metrics_of(original)[-1]
    assert result["versions"]["torch"] == version("torch")
    assert 0 < result["seconds"]["train"] < result["seconds"]["total"]
    for tag in ("train/proximal_term", "train/drift", "train/update_norm", "test/accuracy_by_client", "val/loss"):
        assert board[tag] == [1, 2, 3, 4, 5, 6]
    assert {"config", "partition", "_hparams_/session_start_info"} <= board.keys()


def test_json_stays_valid_when_a_value_is_not_finite():
    assert json.loads(storage.to_json({"a": [float("nan"), 1.0], "b": float("inf")})) == {"a": [None, 1.0], "b": None}


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-50], lambda content: content[:-1] + bytes([content[-1] ^ 1])]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(original, folder, cli, damage):
    (folder / checkpoints.LATEST).write_bytes(damage((folder / checkpoints.LATEST).read_bytes()))
    with (folder / "metrics.jsonl").open("a") as torn:
        torn.write('{"round": 7, "tra')
    code, output, _ = cli(f"resume={folder}")
    assert code == 0 and "Warning: The checkpoint" in output and "of round 4" in output
    assert metrics_of(folder) == metrics_of(original) and board_of(folder) == board_of(original)
    assert checkpoints.read(folder / checkpoints.PREVIOUS)["round"] == 4 and not Path("outputs").exists()


def test_a_run_that_died_before_its_first_checkpoint_starts_again(original, folder, cli):
    shutil.rmtree(folder / "checkpoints")
    for name in ("model.safetensors", "clients.csv", "metrics.jsonl", "result.json"):
        (folder / name).unlink()
    assert cli(f"resume={folder}")[0] == 0 and metrics_of(folder) == metrics_of(original)


@pytest.mark.parametrize(("failures", "code"), [(2, 0), (99, 1)])
def test_a_failed_write_is_retried_and_a_full_disk_leaves_the_checkpoint_whole(
    folder, cli, monkeypatch, failures, code
):
    calls = itertools.count()

    def fsync(_):
        if next(calls) < failures:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(storage, "PAUSES", (0, 0))
    found, _, error = cli(f"resume={folder} rounds=8")
    assert found == code and ("No space left on device" in error) == bool(code) and "Traceback" not in error
    assert checkpoints.read(folder / checkpoints.LATEST)["round"] == (6 if code else 8)
    assert not list(folder.rglob("*.partial"))


def test_a_folder_that_cannot_be_made_gives_one_message(cli, monkeypatch):
    monkeypatch.setattr(storage, "PAUSES", (0, 0))
    Path("outputs").write_text("a file in the way")
    code, _, error = cli("rounds=1")
    assert code == 1 and error.startswith("Error: Cannot write outputs")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo.mu=0.5", "algo.mu=0.5 differs: it was 0.01"),
        ("optimizer=adam", "it was sgd"),
        ("rounds=2", "no fewer than"),
        ("-m", "continues one run"),
    ],
)
def test_a_resume_with_another_config_is_refused(folder, cli, arguments, message):
    code, _, error = cli(f"resume={folder} {arguments}")
    assert code == 2 and message in error


def test_the_original_command_may_be_repeated_with_resume(folder, cli):
    assert cli(f"algo=fedprox checkpoint.every=2 rounds=7 device=cpu resume={folder}")[0] == 0
    assert result_of(folder)["rounds"] == 7


def test_an_edited_config_is_refused(folder, cli):
    config = folder / ".hydra/config.yaml"
    config.write_text(config.read_text().replace("mu: 0.01", "mu: 0.5"))
    assert "algo.mu was 0.01 and is now 0.5" in cli(f"resume={folder}")[2]


def test_data_may_move_but_not_change(cli):
    rows = "a,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(60))
    Path("t.csv").write_text(rows)
    assert cli("data=table data.path=t.csv data.label=y partition.clients=2 rounds=1 hydra.run.dir=run")[0] == 0
    Path("moved.csv").write_text(rows)
    Path("t.csv").write_text(rows.replace("59.5,", "59.7,"))
    code, _, error = cli("resume=run rounds=2")
    assert code == 2 and "t.csv has changed" in error
    assert cli("resume=run rounds=2 data.path=moved.csv")[0] == 0


def test_a_new_run_never_overwrites_and_two_never_share_a_folder(original, folder, cli, monkeypatch):
    assert "already holds a run" in cli(f"hydra.run.dir={folder}")[2]
    monkeypatch.setattr(claims, "LOCK_SECONDS", 0)
    with claims.lock(folder):
        assert "Another process" in cli(f"resume={folder}")[2]
    assert result_of(folder) == result_of(original)


def test_a_newer_format_is_refused(folder, cli, monkeypatch):
    monkeypatch.setattr(storage, "FORMAT", 0)
    assert "from a newer fl_experiments" in cli(f"resume={folder}")[2]


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_stored_file_runs_no_code(folder, cli):
    Path("weights.pt").write_bytes(pickle.dumps({"model": Bomb()}, protocol=2))
    assert "could run code" in cli("init_from=weights.pt")[2]

    planted = {"_target_": "os.mkdir", "path": "ran"}
    state = checkpoints.read(folder / checkpoints.LATEST)
    state["config"]["model"] = planted
    (folder / checkpoints.LATEST).write_bytes(checkpoints.encode(state))
    shutil.rmtree(folder / ".hydra")
    assert "trust=[os]" in cli(f"resume={folder}")[2]

    described = json.loads((folder / "config.json").read_text())
    described["config"]["model"]["hidden"] = [planted]
    (folder / "config.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match="neither built in"):
        load_model(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("key", [None, "model", "model_state_dict"])
def test_init_from_takes_other_trainers_weights(tmp_path, prefix, key):
    source = trainer("seed=7 model.norm=batch")
    state = {prefix + name: tensor for name, tensor in source.context.module.state_dict().items()}
    torch.save({key: state, "epoch": 3} if key else state, tmp_path / "saved.pt")
    loaded = trainer(f"model.norm=batch init_from={tmp_path / 'saved.pt'}")
    assert torch.equal(loaded.model.weights, source.model.weights)


def test_init_from_refuses_what_does_not_fit(original, tmp_path):
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    for overrides, message in [
        (f"init_from={tmp_path / 'missing.pt'}", "no weights at"),
        (f"init_from={tmp_path / 'other.safetensors'}", "'hidden1.weight' is missing"),
        (f"init_from={original} model.hidden=[8]", r"\[64, 64\], not \[8, 64\]"),
        (f"init_from={original} init_optimizer=true server_optimizer=adam", "same kind"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer(overrides)


def test_init_from_can_restore_the_optimizer_while_schedules_start_anew(tmp_path):
    config = "algo=centralized optimizer.momentum=0.9 local.batch_size=null device.dtype=float64"
    run(*config.split(), "rounds=2", folder=tmp_path, quiet=True)
    made = trained(f"{config} init_from={tmp_path} init_optimizer=true scheduler=exponential", 1)
    torch.testing.assert_close(made.model.weights, trained(config, 3).model.weights)


@pytest.mark.parametrize("seconds, before_the_last", [(0, 2), (1000, 0)])
def test_without_a_fixed_cadence_checkpoints_follow_the_clock(tmp_path, monkeypatch, seconds, before_the_last):
    monkeypatch.setattr(run_loop, "CHECKPOINT_SECONDS", seconds)
    monkeypatch.setattr(run_loop, "CHECKPOINT_SHARE", float("inf"))
    run("rounds=3", folder=tmp_path, quiet=True)
    rounds = [checkpoints.read(tmp_path / name)["round"] for name in (checkpoints.PREVIOUS, checkpoints.LATEST)]
    assert rounds == [before_the_last, 3]
    with pytest.raises(InputError, match=r"Set checkpoint\.every"):
        run("checkpoint.keep_all=true")


def test_a_run_that_is_cut_off_has_the_best_checkpoint_that_it_names(tmp_path, monkeypatch):
    def advance(self, round, advance=Federated.advance):
        if round == 4:
            raise KeyboardInterrupt
        return advance(self, round)

    monkeypatch.setattr(Federated, "advance", advance)
    with pytest.raises(KeyboardInterrupt):
        run("checkpoint.every=100", folder=tmp_path, quiet=True)
    assert checkpoints.read(tmp_path / checkpoints.BEST)["round"] == result_of(tmp_path)["best"]["round"] > 0
