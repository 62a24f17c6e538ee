"""No command replaces a file that the product did not write."""

import errno
from pathlib import Path

import pytest

from fl_experiments import preview, report
from fl_experiments.app.cli import main as train
from fl_experiments.records import storage

QUICK = "rounds=1 model=linear"


def users_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


def test_a_run_and_a_preview_keep_every_file_that_they_would_write(cli):
    assert cli(QUICK, "algo=centralized hydra.run.dir=run")[0] == cli("hydra.run.dir=look", main=preview.main)[0] == 0
    for folder, main in (("run", train), ("look", preview.main)):
        names = [file.relative_to(folder) for file in Path(folder).rglob("*") if file.is_file() and file.name[0] != "."]
        assert len(names) > 3
        for number, name in enumerate(names):
            file = users_file(f"{folder}{number}/{name}")
            code, _, error = cli(QUICK, f"hydra.run.dir={folder}{number}", main=main)
            assert code == 2 and "another folder" in error and file.read_text() == "mine", name


def test_other_files_and_an_unchanged_preview_are_no_obstacle(cli):
    file = users_file("study/notes.csv")
    for keys in ("seed=0", "seed=1"):
        assert cli(keys, "hydra.run.dir=study", main=preview.main)[0] == 0
    clients = Path("study/clients.csv").read_bytes()
    users_file("study/clients.csv")
    assert cli(QUICK, "hydra.run.dir=study")[0] == 2
    Path("study/clients.csv").write_bytes(clients)
    assert cli(QUICK, "hydra.run.dir=study")[0] == 0 and file.read_text() == "mine"


def test_a_report_and_a_sweep_keep_every_file_that_they_would_write(cli):
    assert cli("-m seed=0,1", QUICK, "hydra.sweep.dir=sweep")[0] == cli("sweep --output out", main=report.main)[0] == 0
    names = [file.relative_to("out") for file in Path("out").rglob("*.*")]
    assert len(names) > 5 and cli("sweep --output out", main=report.main)[0] == 0
    for number, name in enumerate(names):
        file = users_file(f"out{number}/{name}")
        assert cli(f"sweep --output out{number}", main=report.main)[0] == 2 and file.read_text() == "mine"
    for number, name in enumerate(["summary.csv", "seed-1/config.json"]):
        file = users_file(f"sweep{number}/{name}")
        assert cli("-m seed=0,1", QUICK, f"hydra.sweep.dir=sweep{number}")[0] == 2 and file.read_text() == "mine"
        assert not Path(f"sweep{number}/seed-0").exists()


@pytest.mark.parametrize("writes", [0, 1, 4, 7])
def test_after_a_full_disk_the_command_can_be_repeated_or_resumed(cli, monkeypatch, writes):
    left = iter(range(writes))
    replace = Path.replace

    def until_full(path, target):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as full:
        full.setattr(storage, "PAUSES", ())
        full.setattr(Path, "replace", until_full)
        assert cli(QUICK, "hydra.run.dir=run")[0] == 1
    assert cli(QUICK, "hydra.run.dir=run")[0] == 0


def test_an_extension_keeps_folders_that_the_run_did_not_write(cli):
    assert cli("rounds=1 hydra.run.dir=run")[0] == 0
    mine = [Path("run", name, "mine.pt") for name in ("pretrained", "adapter", "before_extension")]
    for file in mine:
        file.parent.mkdir()
        file.write_text("mine")
    assert cli("resume=run rounds=2")[0] == 0 and all(file.read_text() == "mine" for file in mine)
