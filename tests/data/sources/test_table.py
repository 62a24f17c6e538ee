import logging

import numpy as np
import pytest
import torch

from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import table
from tests.data.sources.helpers import encoded, whole, write
from tests.helpers import real_data

ROWS = "site,x,colour,y\na,1,red,0\na,3,blue,1\nb,10,red,0\nb,14,red,1\nb,,green,1\na,1000,red,0\n"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "t.csv", ROWS)


def test_scalers_and_categories_come_from_training_rows_only(path):
    batch, _ = encoded(table(path, label="y", client="site"), train=[0, 1])
    assert batch["x"].tolist() == [[-1, 0, 1], [1, 1, 0], [8, 0, 1], [12, 0, 1], [0, 0, 0], [998, 0, 1]]


def test_each_client_can_have_its_own_scale_also_in_a_new_file(path, tmp_path):
    batch, spec = encoded(table(path, label="y", client="site", columns=["x"], scale="client"), train=[0, 1, 2, 3])
    assert batch["x"].flatten().tolist() == [-1, 1, -1, 1, 0, 998]
    new = write(tmp_path / "new.csv", "X;Site\n16;b\n4;a\n7;elsewhere\n")
    assert whole(read_unseen(new, spec))["x"].flatten().tolist() == [2, 2, 0]


def test_a_new_file_is_read_by_column_name_with_or_without_labels(path, tmp_path):
    batch, spec = encoded(table(path, label="y", client="site"))
    assert torch.equal(whole(read_unseen(path, spec))["x"], batch["x"])
    new = write(tmp_path / "new.jsonl", '{"colour": "blue", "extra": 1, "x": 3}')
    assert torch.equal(whole(read_unseen(new, spec))["x"], batch["x"][1:2])
    with pytest.raises(InputError, match="no column 'colour'"):
        read_unseen(write(tmp_path / "short.csv", "x\n1\n"), spec)


def test_a_test_file_adds_rows_but_no_class_or_client(path, tmp_path):
    test = write(tmp_path / "test.csv", "y,colour,x,site\n1.0,red,5,b\n0,pink,6,c\n")
    dataset = table(path, test, label="y", client="site")
    assert dataset.is_test.tolist() == [False] * 6 + [True] * 2
    assert (dataset.client[6:].tolist(), dataset.classes[6:].tolist()) == ([1, -1], [1, 0])
    with pytest.raises(InputError, match=r"test\.csv, row 3: the label '2' is outside the model's range"):
        table(path, write(test, "y,colour,x\n1,red,5\n2,red,6\n"), label="y", client="site")


def test_regression_targets_are_standardised_by_training_rows(tmp_path):
    dataset = table(write(tmp_path / "t.csv", "x,price\n1,1.5\n2,5.5\n3,9.5\n"), label="price")
    batch, spec = encoded(dataset, train=[0, 1])
    assert (spec.target, spec.target_shift, spec.target_scale, dataset.classes) == ("regression", (3.5,), (2,), None)
    assert (batch["y"].tolist(), batch["y"].dtype) == ([[-1], [1], [3]], torch.float32)


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("t.csv", "x,a,b\n1,1,no\n2,0,Yes\n3,1.0,TRUE\n", ["a", "b"]),
        ("t.csv", "x,tags\n1,a\n2,b\n3,b | a\n", "tags"),
        ("t.jsonl", '{"x":1,"tags":["a"]}\n{"x":2,"tags":["b"]}\n{"x":3,"tags":["a","b"]}', "tags"),
    ],
)
def test_multi_label_forms(tmp_path, name, content, label):
    batch, spec = encoded(table(write(tmp_path / name, content), label=label))
    assert (spec.target, spec.names, batch["y"].tolist()) == ("multilabel", ("a", "b"), [[1, 0], [0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (range(100), "class", ("class", 100)),
        (np.arange(100) + 0.5, None, ("regression", 1)),
        ([-1, 1], None, ("class", 2)),
        ([0, 1, 2], "regression", ("regression", 1)),
        ([0.5, 1.5], "class", ("class", 2)),
        (['"Paris, France"', '"Lyon, France"', '"Paris, Texas"'], None, ("class", 3)),
    ],
)
def test_the_kind_of_label_is_inferred_or_set(tmp_path, labels, task, expected):
    content = "x,y\n" + "".join(f"{row}.5,{label}\n" for row, label in enumerate(labels))
    _, spec = encoded(table(write(tmp_path / "t.csv", content), label="y", task=task))
    assert (spec.target, spec.outputs) == expected


def test_column_types_can_be_forced(tmp_path):
    path = write(tmp_path / "t.csv", "a,b,c,y\n1,5,0,p\nlow,7,0,q\n3,5,0,p\n")
    batch, _ = encoded(table(path, label="y", numeric="a", categorical=["B"], drop=["c"], scale="none"))
    assert batch["x"].tolist() == [[1, 1, 0], [2, 0, 1], [3, 1, 0]]


def test_the_log_tells_how_columns_were_read_and_what_was_left_out(tmp_path, caplog):
    lines = [f"p{row},{row}.5,{'red' if row else 'Red'},{row % 2}" for row in range(30)]
    with caplog.at_level(logging.INFO):
        dataset = table(write(tmp_path / "t.csv", "\n".join(["id,x,colour,y", *lines, "p,1,red,?"])), label="y")
    assert dataset.size == 30
    for told in ("1 rows without a label", "'id' is left out", "'colour': 2 categories", "look alike", "mean): x."):
        assert told in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": None}, r"data\.path is not set"),
        ({"label": None}, r"data\.label is not set.*site, x, colour, y"),
        ({"drop": ["color"]}, "Did you mean 'colour'"),
        ({"columns": ["x", "y"]}, "'y' is the label"),
        ({"drop": ["site", "x", "colour"]}, "no column is left"),
    ],
)
def test_bad_settings_name_their_key(path, options, message):
    with pytest.raises(InputError, match=message):
        table(**{"path": path, "label": "y"} | options)


def test_heart_disease_needs_no_other_setting():
    dataset = table(real_data("heart.csv"), label="num", client="hospital")
    batch, spec = encoded(dataset)
    assert (spec.target, spec.outputs, spec.shape) == ("class", 5, (13,))
    assert np.bincount(dataset.client).tolist() == [303, 294, 123, 200]
    assert batch["x"].mean(0).abs().max() < 1e-5
