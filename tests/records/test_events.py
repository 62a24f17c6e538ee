import random
import shutil

import pytest

from fl_experiments import run
from fl_experiments.records.events import Events
from tests.helpers import board_of, result_of


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run("rounds=6", "local.steps=1", folder=tmp_path_factory.mktemp("events") / "run", quiet=True).folder


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "rounds_kept"),
    [
        (lambda content: content[:-20], [1, 2, 3, 4, 5]),
        (lambda content: flipped(content, content.index(b"train/drift")), [2, 3, 4, 5, 6]),
        (lambda content: flipped(content, content.index(b"optimizer:")), [1, 2, 3, 4, 5, 6]),
        (lambda content: b"\0" * len(content), []),
        (lambda content: b"", []),
    ],
)
def test_a_damaged_event_file_costs_only_what_is_damaged(original, cli, tmp_path, damage, rounds_kept):
    folder = shutil.copytree(original, tmp_path / "run")
    (file,) = (folder / "tensorboard").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    code, output, _ = cli(f"resume={folder} rounds=7")
    assert code == 0 and "TensorBoard will lack" in output and result_of(folder)["status"] == "finished"
    board = board_of(folder)
    assert board["train/drift"] == [*rounds_kept, 7] and board["config"] == board["partition"] == [0]


def test_no_damage_raises_and_a_sound_file_gives_no_warning(original, tmp_path, caplog):
    (file,) = (original / "tensorboard").iterdir()
    content, generator = file.read_bytes(), random.Random(0)
    versions = [content, content + b"torn", *(flipped(content, generator.randrange(len(content))) for _ in range(15))]
    for number, version in enumerate(versions):
        (folder := tmp_path / str(number) / "tensorboard").mkdir(parents=True)
        (folder / file.name).write_bytes(version)
        caplog.clear()
        Events(folder, 6).journal.file.close()
        assert ("damaged" in caplog.text) == (number > 1)
        assert (board_of(folder.parent) == board_of(original)) == (number < 2)
