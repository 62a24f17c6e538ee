"""A split that was exported, or that another paper lists, is the split that trains."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_experiments import InputError, from_tensors
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.split_files import split_file
from fl_experiments.data.splitting import federate
from fl_experiments.preview import main as preview
from tests.built_in import Auto, FromFile, Natural, Quantity
from tests.data.sources.helpers import write
from tests.helpers import metrics_of

X, Y = np.arange(60.0), np.arange(60) % 3
OWN_TEST = from_tensors(X[:6], Y[:6], test=(X[6:9], Y[6:9]))
NAMED = from_tensors(X, Y, client=np.repeat(["=1+1", "10", "NA", "é, b"], 15), test=(-X[1:3], Y[:2], ["NA", "new"]))


@pytest.mark.parametrize("most_csv_rows", [1000, 0])
@pytest.mark.parametrize(
    ("dataset", "partition", "splitting"),
    [
        (NAMED, Natural(), Splitting(0.2, None, 0.5, 1, 0.1)),
        (from_tensors(X, Y), Quantity(clients=12, alpha=0.1, min_rows=0), Splitting(0, 0.3)),
    ],
)
def test_an_exported_split_comes_back_whatever_the_seed(tmp_path, dataset, partition, splitting, most_csv_rows):
    first = federate(dataset, partition, splitting, 0)
    name, content = split_file(first.client, first.role, first.names, most_csv_rows)
    write(tmp_path / name, content)
    again = federate(dataset, FromFile(path=str(tmp_path)), Splitting(), 7)
    assert (again.fingerprint, list(again.names)) == (first.fingerprint, list(first.names))
    assert b'"=1+1' not in content


LISTS = [[4, 0, 1], [2, 3, 5]]
SAVED = {
    "a.json": json.dumps(dict(enumerate(LISTS))),
    "b.json": json.dumps(LISTS),
    "c.json": json.dumps(
        {"alpha": 0.5, "counts": [[2, 1], [1, 2]], "data_indices": [{"train": rows} for rows in LISTS]}
    ),
    "l.json": json.dumps({"separation": {"train": [0, 1], "total": 2}, "data_indices": LISTS}),
    "d.pkl": pickle.dumps({np.int64(client): np.array(rows) for client, rows in enumerate(LISTS)}),
    "e.pkl": pickle.dumps({client: set(np.array(rows)) for client, rows in enumerate(LISTS)}, protocol=2),
    "f.txt": "0: [4, 0, 1]\n1: [2, 3, 5]\n",
    "g.txt": "# seed 1\n4 0 1\n2 3 5\n",
    "h.txt": "0\n0\n1\n1\n0\n1\n",
    "i.csv": "client_id;index\n" + "".join(f"{client};{row}\n" for client in (0, 1) for row in LISTS[client]),
    "j.npy": np.array(LISTS),
    "k.npy": dict(enumerate(LISTS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_lists_of_indices(tmp_path, name):
    save = np.save if name.endswith("npy") else write
    save(tmp_path / name, SAVED[name])
    split = federate(OWN_TEST, FromFile(path=str(tmp_path / name)), Splitting(0), 0)
    assert (split.names, split.train[0].tolist(), split.train[1].tolist()) == (["0", "1"], [0, 1, 4], [2, 3, 5])
    assert split.test.sizes.sum() == 3


@pytest.mark.parametrize(
    "lists",
    [
        {"train": {"a": [0, 1], "b": [2]}, "test": {"a": [2], "b": [0, 1]}},
        {"a": {"train": [0, 1], "test": [8]}, "b": {"train_idx": [2], "test_idx": [6, 7]}},
    ],
)
def test_test_indices_count_in_the_whole_data_or_in_its_test_set(tmp_path, caplog, lists):
    split = federate(OWN_TEST, FromFile(path=str(write(tmp_path / "s.json", json.dumps(lists)))), Splitting(0), 0)
    assert (split.test[0].tolist(), split.test[1].tolist()) == ([8], [6, 7])
    assert (split.role[3:6] == Role.UNUSED).all() and "does not list 3 of the 9 rows" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.json", "[[0, 1], [1, 2]]", "row 1 more than once"),
        ("s.json", "[[1, 2], [9]]", "0 to 8. Subtract 1"),
        ("s.json", "[[0], [-1]]", "row -1"),
        ("s.json", "[[0], [6]]", "own test rows"),
        ("s.json", '{"train": [[3, 4], [5]], "test": [[0], [1, 2]]}', "own test rows start at 6"),
        ("s.json", '{"seed": 1}', "no list of row indices"),
        ("s.json", "[[0, 1], [2.5]]", "whole number"),
        ("s.json", '{"a": [0, null, 1], "b": [2]}', "'a' has a gap"),
        ("s.csv", "row,client,role\n0,a,train\n#N/A,a,test\n", "row 3: there is a role, but no row index"),
        ("s.txt", "0 1\n2 x\n", "row 2"),
        ("s.csv", "row,client,role\n0,a,trian\n", "row 2: the role 'trian'"),
        ("s.csv", "row,client\n0,a\n1,\n", "no client"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        federate(OWN_TEST, FromFile(path=str(write(tmp_path / name, content))), Splitting(), 0)


def test_indices_as_numpy_writes_them_as_text(tmp_path):
    np.savetxt(tmp_path / "s.txt", np.arange(60).reshape(2, 30))
    split = federate(from_tensors(X, Y), FromFile(path=str(tmp_path / "s.txt")), Splitting(0, 0), 0)
    assert split.train[1].tolist() == [*range(30, 60)]


def test_the_datas_own_validation_rows_replace_the_drawn_ones():
    dataset = replace(from_tensors(X, Y), is_val=X >= 50)
    assert sorted(federate(dataset, Auto(clients=2), Splitting(), 0).val.rows) == [*range(50, 60)]
    with pytest.raises(InputError, match=r"data\.val_fraction does not apply"):
        federate(dataset, Auto(), Splitting(0.3), 0)


def test_a_preview_and_a_run_export_the_split_that_repeats_the_run(cli):
    rows = "".join(f"{n % 7},{n % 3},{'AB'[n % 2]}\n" for n in range(40))
    write(Path("a.csv"), "x,y,site\n" + rows)
    write(Path("b.csv"), "x,y,site\n9,0,A\n9,1,Z\n9,1,Z\n")
    data = "data=table data.path=a.csv data.test_path=b.csv data.label=y data.client=site data.label_map={2:1}"
    data += " rounds=1 engine=loop"
    assert cli(data, "hydra.run.dir=look", main=preview)[0] == cli(data, "hydra.run.dir=first")[0] == 0
    assert Path("look/split.csv").read_bytes() == Path("first/split.csv").read_bytes()
    assert cli(data, "partition=file partition.path=look partition.seed=5 hydra.run.dir=again")[0] == 0
    metrics = metrics_of(Path("first"))[-1]
    assert metrics == metrics_of(Path("again"))[-1]
    # The three test rows have the same input, so either A's is right or the two of the unknown client are.
    own = pd.read_csv("first/clients.csv")["test/accuracy"]
    assert (own[0], metrics["test/accuracy"]) in [(1, pytest.approx(1 / 3)), (0, pytest.approx(2 / 3))]
    assert own.isna()[1]


def test_sets_of_lists_without_a_split_are_refused(tmp_path):
    path = write(tmp_path / "s.json", json.dumps({"0": [[0, 1], [2]], "1": [[3, 4], [5]]}))
    with pytest.raises(InputError, match="does not say which are for training"):
        FromFile(path=str(path)).read(OWN_TEST)
