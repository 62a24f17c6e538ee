"""No command destroys a stored result, or presents an old or damaged one as current."""

import codecs
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fl_experiments import InputError, load_model, load_results, load_weights, predict, preview, report, run
from fl_experiments.app.cli import main
from fl_experiments.app.run import execution
from fl_experiments.app.sweep import jobs
from fl_experiments.records import checkpoints, storage
from fl_experiments.rounds.federated import Federated
from tests.helpers import ROOT, forked, metrics_of, result_of, trainer

pytestmark = pytest.mark.usefixtures("without_pdfs")

RELEASED = ROOT / "tests/fixtures/format_1/table"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    overrides = ("rounds=4", "checkpoint.every=2", "params.freeze=[hidden1]")
    return run(*overrides, folder=tmp_path_factory.mktemp("run"), quiet=True).folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in (".lock", "run.log"))
    return {path: path.read_bytes() for path in files}


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def extend_until_round(last, folder, monkeypatch):
    def advance(self, round, advance=Federated.advance):
        if round > last:
            raise KeyboardInterrupt
        return advance(self, round)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Federated, "advance", advance)
        run(f"resume={folder}", "rounds=8", quiet=True)


@pytest.mark.parametrize(
    "also_deleted",
    [[], [".hydra/config.yaml"], ["result.json", "metrics.jsonl"], ["result.json", "model.safetensors"]],
)
def test_a_run_without_checkpoints_is_not_restarted(folder, cli, also_deleted):
    shutil.rmtree(folder / "checkpoints")
    for name in also_deleted:
        (folder / name).unlink()
    before = contents(folder)
    code, _, error = cli(f"resume={folder} rounds=6")
    assert code == 2 and "has no checkpoint" in error and contents(folder) == before


def test_an_earlier_checkpoint_does_not_shorten_a_run(folder, cli):
    (folder / checkpoints.LATEST).unlink()
    code, _, error = cli(f"resume={folder} rounds=3")
    assert code == 2 and "no fewer than the 4" in error


def test_a_sweep_without_checkpoints_is_kept_but_not_extended(cli):
    assert cli("-m seed=0,1 rounds=1 hydra.sweep.dir=s")[0] == 0
    shutil.rmtree("s/seed-1/checkpoints")
    assert cli("-m seed=0,1 rounds=1 hydra.sweep.dir=s")[0] == 0
    before = contents("s")
    code, _, error = cli("-m seed=0,1 rounds=2 hydra.sweep.dir=s")
    assert code == 2 and "seed-1 has no checkpoint" in error and contents("s") == before


@pytest.mark.parametrize("launcher", ["packed", "basic"])
@pytest.mark.parametrize(("module", "step"), [(jobs, "Execution"), (execution, "RunFolder")])
def test_a_failure_before_training_leaves_the_result(cli, monkeypatch, launcher, module, step):
    assert cli("-m seed=0,1 rounds=1 hydra.sweep.dir=s")[0] == 0
    before = contents("s/seed-0")
    monkeypatch.setattr(module, step, lambda *_, **__: 1 / 0)
    code, output, _ = cli(f"-m seed=0,1,2 rounds=2 hydra.sweep.dir=s hydra/launcher={launcher}")
    assert code == 1 and "Failed: s/seed-0" in output and contents("s/seed-0") == before
    assert result_of(Path("s/seed-2"))["error"].startswith("ZeroDivisionError")


@pytest.mark.parametrize("moved_aside", [True, False])
def test_an_interrupted_extension_gives_its_newest_weights(original, folder, monkeypatch, capsys, moved_aside):
    extend_until_round(6, folder, monkeypatch)
    for name in ("model.safetensors", "clients.csv", "result.json"):
        assert (folder / "before_extension" / name).read_bytes() == (original / name).read_bytes()
    assert not (folder / "model.safetensors").exists() and not (folder / "clients.csv").exists()
    if not moved_aside:  # as format 1 was first written
        (folder / "before_extension/model.safetensors").rename(folder / "model.safetensors")
        shutil.rmtree(folder / "before_extension")
    six = run("rounds=6", "params.freeze=[hidden1]", folder=folder.parent / "six", quiet=True).model
    for model in (load_model(folder), trainer(f"init_from={folder} device.dtype=float32").context.module):
        torch.testing.assert_close(model.state_dict(), six.state_dict(), rtol=0, atol=0)
    assert capsys.readouterr().err.count("has not finished. Using its newest checkpoint, of round 6") == 2
    assert load_results(folder)["status"].tolist() == ["interrupted"]

    ended = run(f"resume={folder}", quiet=True)
    assert ended.result["rounds"] == 8 and not (folder / "before_extension").exists()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), ended.model.state_dict(), rtol=0, atol=0)


def test_an_extension_that_is_cut_off_twice_keeps_the_finished_model_and_its_length(original, folder, monkeypatch):
    for _ in range(2):
        extend_until_round(5, folder, monkeypatch)
    assert result_of(folder / "before_extension") == result_of(original)
    assert (folder / "before_extension/clients.csv").exists() and not (folder / "clients.csv").exists()
    assert run(f"resume={folder}", quiet=True).result["rounds"] == 8


@pytest.mark.parametrize("name", ["model.safetensors", checkpoints.FROZEN])
def test_damaged_weights_are_refused(folder, name):
    flip_last_bit(folder / name)
    with pytest.raises(InputError, match="checksum does not match"):
        load_model(folder, best=name == checkpoints.FROZEN)


def test_a_model_without_a_checksum_is_compared_with_its_checkpoint_and_can_be_written_again(tmp_path, cli):
    folder = Path(shutil.copytree(RELEASED, tmp_path / "run"))
    flip_last_bit(folder / "model.safetensors")
    code, output, error = cli("run run/data.csv", main=predict.main)
    assert (code, output) == (2, "") and "is damaged" in error and "resume=run" in error
    assert cli("resume=run data.path=run/data.csv")[0] == 0
    torch.testing.assert_close(load_model(folder).state_dict(), load_file(RELEASED / "model.safetensors"))


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", " \n\n").rstrip().encode(),
    ],
)
def test_history_survives_an_editor(original, folder, cli, saved_as):
    (folder / "metrics.jsonl").write_bytes(saved_as((folder / "metrics.jsonl").read_text()))
    code, output, _ = cli(f"resume={folder} rounds=5")
    assert code == 0 and "Warning" not in output and metrics_of(folder)[:-1] == metrics_of(original)


@pytest.mark.parametrize("line", [b'{"round": 2, "a}', b"\0\xff\0", b"[2]", b"{}", b'{"round": "2"}'])
def test_a_damaged_line_costs_only_its_round(folder, cli, line):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    damaged = b"\n".join([lines[0], line, *lines[2:]])
    (folder / "metrics.jsonl").write_bytes(damaged)
    code, output, _ = cli(f"resume={folder} rounds=5")
    assert code == 0 and "lost 1 of its 4 rounds (2)" in output and result_of(folder)["status"] == "finished"
    assert [each["round"] for each in metrics_of(folder)] == [1, 3, 4, 5]
    assert (folder / "metrics.damaged.jsonl").read_bytes() == damaged


def test_another_programs_folder_gets_one_message_and_is_left_alone(cli):
    Path("other/.hydra").mkdir(parents=True)
    Path("other/.hydra/config.yaml").write_text("trainer: {max_epochs: 3}\nmodel: resnet")
    Path("other/.hydra/hydra.yaml").write_text("hydra: {runtime: {choices: {}}, overrides: {task: []}}")
    Path("other/config.json").write_text('{"format": 1, "config": [1], "spec": 2}')
    code, _, error = cli("resume=other")
    assert code == 2 and "not a run of fl_experiments" in error and not Path("other/.lock").exists()
    assert cli("other rows.csv", main=predict.main)[0] == cli("init_from=other")[0] == 2


def test_a_newer_format_gets_one_message_in_every_reader(cli, monkeypatch):
    assert cli("-m seed=0,1 rounds=1 hydra.sweep.dir=s")[0] == 0
    before = contents("s")
    monkeypatch.setattr(storage, "FORMAT", 0)
    for code, _, error in (
        cli("resume=s/seed-0"),
        cli("-m seed=0,1 rounds=2 hydra.sweep.dir=s"),
        cli("s/seed-0 rows.csv", main=predict.main),
        cli("s", main=report.main),
        *(cli(f"init_from=s/seed-0/{name}") for name in ("", "model.safetensors", checkpoints.BEST)),
    ):
        assert code == 2 and error.count("\n") == 1 and "from a newer fl_experiments" in error
    assert contents("s") == before


def test_a_newer_checkpoint_is_not_taken_for_a_damaged_one(tmp_path):
    save_file({"renamed": torch.ones(1)}, tmp_path / "c.safetensors", {"fl_experiments": "99", "state": json.dumps({})})
    with pytest.raises(InputError, match="has format 99"):
        load_weights(torch.nn.Linear(1, 1), tmp_path / "c.safetensors")


def with_closed_output(command):
    """Call `command` with its output going to a pipe that nobody reads, as after `| head`."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # buffered as Python buffers pipes
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    returned = command()
    sys.stdout.flush()  # as Python does when it exits
    sys.stderr.flush()
    return returned


def run_all_commands_with_closed_output():
    commands = [
        lambda: main(["rounds=2", "hydra.run.dir=run"]),
        lambda: main(["-m", "rounds=2", "seed=0,1", "hydra.sweep.dir=sweep"]),
        lambda: main(["rounds=many"]),
        lambda: run("rounds=2").result["rounds"],
        lambda: preview.main([]),
        lambda: report.main(["sweep"]),
        lambda: predict.main([str(RELEASED), str(RELEASED / "data.csv")]),
    ]
    try:
        outcome = str([with_closed_output(command) for command in commands])
    except Exception:
        outcome = traceback.format_exc()  # it could not be printed
    Path("codes").write_text(outcome)


def test_commands_outlast_a_closed_output(tmp_path):
    with forked(run_all_commands_with_closed_output, cwd=tmp_path) as process:
        process.join()
    assert process.exitcode == 0
    assert (tmp_path / "codes").read_text() == "[0, 0, 2, 2, 0, 0, 0]"
    assert load_results(tmp_path / "run", tmp_path / "sweep")["status"].tolist() == ["finished"] * 3
