"""How labels are read, mapped, and matched between training and test rows, in tables and in arrays alike."""

from functools import partial

import numpy as np
import pytest

from fl_experiments import InputError, from_tensors
from fl_experiments.data.partitions import Iid
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.splitting import federate
from tests.built_in import arrays, table
from tests.data.sources.helpers import encoded, write


@pytest.fixture(params=["table", "arrays"])
def load(request, tmp_path):
    def saved(name, labels, start):
        x = np.arange(len(labels)) + start
        if request.param == "table":
            return write(
                tmp_path / f"{name}.csv", "x,y\n" + "".join(f"{a}.5,{b}\n" for a, b in zip(x, labels, strict=True))
            )
        np.savez(tmp_path / f"{name}.npz", x=x, y=labels)
        return tmp_path / f"{name}.npz"

    source = table if request.param == "table" else arrays
    return lambda train, test=None, **keys: source(
        saved("a", train, 0), test and saved("b", test, 999), label="y", **keys
    )


@pytest.mark.parametrize("label_map", [{2: 1, "3": 1}, {1: [2, 3]}])
def test_labels_are_merged(load, label_map):
    dataset = load([0, 1, 2, 3], [3], label_map=label_map)
    assert (dataset.classes.tolist(), encoded(dataset)[1].names) == ([0, 1, 1, 1, 1], ("0", "1"))


def test_a_map_may_leave_rows_out_but_may_not_name_an_unknown_label(load):
    split = federate(load(list("abcabc"), label_map={"b": None}), Iid(clients=1), Splitting(0, 0), 0)
    assert (split.train.rows.tolist(), split.spec.names) == ([0, 2, 3, 5], ("a", "c"))
    with pytest.raises(InputError, match="names 'd', which is no label"):
        load(list("abc"), label_map={"d": "a"})
    with pytest.raises(InputError, match=r"data\.label_map has no effect"):
        load([1, 2], label_map={1: 2}, task="regression")


def test_a_test_label_that_differs_by_a_full_stop_is_the_same_class(load, caplog):
    assert load(["<=50K", ">50K"], [">50K.", "<=50K."]).classes.tolist() == [0, 1, 1, 0]
    assert "'>50K.' is read as '>50K'" in caplog.text


def test_a_class_that_only_test_rows_have(load):
    with pytest.raises(InputError, match=r"'a' is outside.*data\.new_classes=add"):
        load(["b", "c"], ["a", "c"])
    added, skipped = (
        federate(load(["b", "c"], ["a", "c"], new_classes=choice), Iid(clients=1), Splitting(0), 0)
        for choice in ("add", "skip")
    )
    assert (added.spec.names, added.classes[added.test.rows].tolist()) == (("b", "c", "a"), [2, 1])
    assert (skipped.spec.names, skipped.role[2:].tolist()) == (("b", "c"), [Role.UNUSED, Role.TEST])


@pytest.mark.parametrize("kind", [int, float])
def test_many_whole_numbers_need_a_task(load, kind):
    labels = [kind(number) for number in [*range(11), *range(12, 22)]] * 3
    with pytest.raises(InputError, match=r"21 different whole numbers.*data\.task=class.*data\.task=regression"):
        load(labels)
    assert [encoded(load(labels, task=task))[1].target for task in ("class", "regression")] == ["class", "regression"]
    assert encoded(load(labels[:20] * 2))[1].target == "class"


def test_labels_that_look_alike_need_a_word_from_the_user(load):
    labels = ["Yes", "yes", "no", "yes"]
    with pytest.raises(InputError, match=r"'Yes', 'yes' differ only.*data\.lookalikes=merge"):
        load(labels)
    assert load(labels, lookalikes="merge").classes.tolist() == [1, 1, 0, 1]
    assert load(labels, lookalikes="keep").classes.tolist() == [0, 2, 1, 2]


def test_so_do_clients(tmp_path):
    path = write(tmp_path / "t.csv", "site,x,y\nrome,1,0\nROME,2,1\noslo,3,0\n")
    np.savez(tmp_path / "t.npz", x=[1, 2, 3], y=[0, 1, 0], site=["rome", "ROME", "oslo"])
    for load in (partial(table, path, label="y"), partial(arrays, tmp_path / "t.npz")):
        with pytest.raises(InputError, match=r"clients 'ROME', 'rome' differ only"):
            load(client="site")
        merged = load(client="site", lookalikes="merge")
        assert [merged.client_names[each] for each in merged.client] == ["rome", "rome", "oslo"]


def test_na_among_words_may_be_a_class(tmp_path):
    path = write(tmp_path / "t.csv", "x,y,n\n1,EU,1\n2,NA,NA\n3,AS,0\n4,?,1\n")
    with pytest.raises(InputError, match=r"row 3: the label NA may be a class.*data\.missing_labels"):
        table(path, label="y")
    assert encoded(table(path, label="y", missing_labels=[]))[1].names == ("AS", "EU", "NA")
    assert table(path, label="y", missing_labels=["NA"]).size == 2 and table(path, label="n").size == 3


def test_one_hot_rows_are_classes(tmp_path):
    path = write(tmp_path / "t.csv", "x,dog,cat\n1,0,1\n2,1,0\n")
    for dataset in (table(path, label=["dog", "cat"]), from_tensors([1, 2], [[0.0, 1], [1, 0]])):
        assert dataset.classes.tolist() == [1, 0]
    assert encoded(table(path, label=["dog", "cat"]))[1].names == ("dog", "cat")
    assert encoded(table(path, label=["dog", "cat"], task="multilabel"))[1].target == "multilabel"
