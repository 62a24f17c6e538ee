import random
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2

from fl_experiments import run
from fl_experiments.records.events import Events
from tests.helpers import board_of, metrics_of, result_of


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run("rounds=6", "local.steps=1", folder=tmp_path_factory.mktemp("events") / "run", quiet=True).folder


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "rounds_kept"),
    [
        (lambda content: content[:-20], [1, 2, 3, 4, 5]),
        (lambda content: flipped(content, content.rindex(b"train/drift")), [1, 2, 3, 4, 5]),
        (lambda content: flipped(content, content.index(b"optimizer:")), []),
        (lambda content: b"\0" * len(content), []),
        (lambda content: b"", []),
    ],
)
def test_a_damaged_event_file_is_kept_up_to_the_damage(original, cli, tmp_path, damage, rounds_kept):
    folder = shutil.copytree(original, tmp_path / "run")
    (file,) = (folder / "tensorboard").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    code, output, _ = cli(f"resume={folder} rounds=7")
    assert code == 0 and "TensorBoard will lack" in output and result_of(folder)["status"] == "finished"
    board = board_of(folder)
    assert board["train/drift"] == [*rounds_kept, 7] and board["config"] == board["partition"] == [0]


def test_no_damage_raises_and_a_sound_file_gives_no_warning(original, tmp_path, caplog):
    (file,) = (original / "tensorboard").iterdir()
    content = file.read_bytes()
    whole_board = board_of(original)
    generator = random.Random(0)
    versions = [content, content + b"torn", *(flipped(content, generator.randrange(len(content))) for _ in range(15))]
    for number, version in enumerate(versions):
        folder = tmp_path / str(number) / "tensorboard"
        folder.mkdir(parents=True)
        (folder / file.name).write_bytes(version)
        caplog.clear()
        Events(folder, 6).journal.file.close()
        assert ("damaged" in caplog.text) == (number > 1)
        assert (board_of(folder.parent) == whole_board) == (number < 2)


@pytest.mark.parametrize("selection", ["val/accuracy", "val/loss"])
def test_hparams_leads_with_the_scores_of_the_last_round_also_after_a_resume(tmp_path, selection):
    folder = run("rounds=8", "optimizer.lr=3", f"select.metric={selection}", folder=tmp_path / "r", quiet=True).folder
    last = run(f"resume={folder}", "rounds=9", quiet=True).metrics
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [each.step for each in board.Scalars("10_last_round/test")] == list(range(1, 10))
    selected, tested = (board.Scalars(tag)[-1].value for tag in sorted(board.Tags()["scalars"])[:2])
    assert [selected, tested] == pytest.approx([last[name] for name in (selection, f"test{selection[3:]}")])


def test_accuracy_and_loss_have_copies_in_front_and_a_custom_layout(original):
    board = EventAccumulator(str(original / "tensorboard")).Reload()
    for name, copy in (("test/accuracy", "1_accuracy/test"), ("train/loss", "2_loss/train")):
        expected = pytest.approx([row[name] for row in metrics_of(original)])
        assert [each.value for each in board.Scalars(name)] == [each.value for each in board.Scalars(copy)] == expected
    layout = layout_pb2.Layout.FromString(board.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    for chart in (chart for category in layout.category for chart in category.chart):
        assert any(re.search(chart.multiline.tag[0], tag) for tag in board.Tags()["scalars"]), chart.title
