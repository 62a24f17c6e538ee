"""Files in folders, without headers, with comments, and in the formats of other tools."""

import bz2
import io
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file

from fl_experiments.data.files.index_lists import read_index_lists
from fl_experiments.data.files.reading import Paths
from fl_experiments.data.files.tables import json_rows
from fl_experiments.data.files.tables.formats import read_tables
from fl_experiments.data.keys import FileFormat
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import images, leaf, sequences, table, text
from tests.data.sources.helpers import encoded, whole, write

X = [[1.5, 20], [-2, 40], [3, 60], [4, 80]]
Y = [1, 0, 1, 0]
ROWS = "1.5,20,up\n-2,40,down\n3,60,up\n4,80,down\n"
SPACED = ROWS.replace(",", "   ")


def values(dataset):
    batch, _ = encoded(dataset)
    return batch["x"].tolist(), batch["y"].tolist()


def numbered(rows, pattern):
    return "".join(pattern.format(number, row) for number, row in enumerate(rows.splitlines(), 1))


@pytest.mark.parametrize(
    "content",
    [
        '"a","b","y"\n' + numbered(ROWS, "{},{}\n"),
        '"a" "b" "y"\n' + numbered(SPACED.replace("up", '"up up"'), '"r{}" {}\n'),
        '"a","b","y",\n' + numbered(ROWS, "{},{},\n"),
        "a  b y\n" + numbered(SPACED, "  {1} \n"),
        "a b y\n" + SPACED.replace("   u", "\tu"),
        "# a b y\n" + SPACED,
        "# a,b,y\n" + ROWS,
        "# y is the label\n# y\na b y\n" + SPACED + "# the end\n",
        "# made, by, me\n" * 9 + "a,b,y\n" + ROWS.replace("3,", "# a remark\n# with, two, commas\n% more\n3,"),
    ],
    ids=range(9),
)
def test_row_names_spaces_and_comments(tmp_path, content):
    assert values(table(write(tmp_path / "t.txt", content), label="y", scale="none")) == (X, Y)


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        SPACED,
        "|a note\n" + ROWS,
        "A title\n\n" + ROWS,
        "# a,b,c,d\n" + ROWS,
        ROWS.replace(",", ";").replace(".", ","),
    ],
    ids=range(6),
)
def test_a_file_without_a_header_is_refused_until_the_user_says_so(tmp_path, content):
    path = write(tmp_path / "t.data", content)
    for label in (3, "up"):
        with pytest.raises(InputError, match=r"looks like data.*data\.header_row=0"):
            table(path, label=label)
    assert values(table(path, label=3, header_row=0, scale="none")) == (X, Y)


def test_numbers_are_a_header_only_in_the_first_row_and_if_they_count_up(tmp_path):
    rows = "7,8,0\n5,6,1\n0,1,2\n"
    assert table(write(tmp_path / "t.csv", "0,1,2\n" + rows), label=2).size == 3
    with pytest.raises(InputError, match="row 3 looks like data"):
        table(write(tmp_path / "t.csv", rows), label=2)


def test_only_the_key_skips_lines_that_could_be_data(tmp_path):
    path = write(tmp_path / "t.csv", "tag,y\n#fun,0\nplain,1\nplain,0\n")
    assert (table(path, label="y").size, table(path, label="y", comment="#").size) == (3, 2)


def test_the_error_cells_of_a_spreadsheet_are_gaps(tmp_path):
    path = write(tmp_path / "t.csv", "a,y\n1,0\n#DIV/0!,1\n3,0\n#VALUE!,1\n")
    assert values(table(path, label="y", scale="none"))[0] == [[1], [2], [3], [2]]


@pytest.mark.parametrize("form", ["{split}/{site}.csv", "{site}_{split}.csv", "{site}/{split}.csv"])
def test_each_file_is_a_client_and_names_mark_the_splits(tmp_path, caplog, form):
    files = {("train", "A"): 0, ("train", "B"): 1, ("valid", "A"): 2, ("test", "B"): 3, ("test", "Z"): 4}
    for (split, site), number in files.items():
        path = tmp_path / form.format(split=split, site=site)
        path.parent.mkdir(exist_ok=True)
        write(path, f",x,y\n0,{number},0\n1,{number},1\n" if number else ",Y,x\n0,0,0\n1,1,0\n")
    write(tmp_path / "submission.csv", "id\n1\n")
    dataset = table(tmp_path, label="Y", scale="none")
    assert values(dataset) == ([[number] for number in range(5) for _ in "xx"], [0, 1] * 5)
    assert (dataset.client_names, dataset.client[::2].tolist()) == (("A", "B"), [0, 1, 0, 1, -1])
    marks = dataset.is_val + 2 * dataset.is_test + 4 * dataset.unknown_client
    assert marks[::2].tolist() == [0, 0, 1, 2, 6]
    assert "not used (1): 'submission.csv'" in caplog.text


def test_a_column_that_one_file_lacks_is_named_and_left_out(tmp_path, caplog):
    write(tmp_path / "a.csv", "x,z,w,y\n1,2,3,0\n")
    write(tmp_path / "b.csv", "x,z,y,note\n4,5,1,ok\n")
    assert values(table(tmp_path, label="y", scale="none")) == ([[1, 2], [4, 5]], [0, 1])
    assert "not used (2): 'w', 'note'" in caplog.text


@pytest.mark.parametrize("note", ["plain", '"two\nlines"'])
def test_files_that_start_alike_keep_their_own_rows(tmp_path, note):
    for name, rows in {"a": f"1,{note},0\n\n", "b": "", "c": "2,x,1\n\n3,x,0", "d": "4,x,1\n"}.items():
        write(tmp_path / f"{name}.csv", f"Title\nx,note,y\n{rows}")
    [found] = read_tables(Paths(train=tmp_path), FileFormat(), ["y"])
    places = [Path(found.place(position)).name for position in range(4)]
    assert places == ["a.csv, row 3", "c.csv, row 3", "c.csv, row 5", "d.csv, row 3"]


def test_a_pattern_picks_files_and_a_fault_names_its_own_file(tmp_path):
    for name, content in {"s1.csv": "x,y\n1,0\n", "s2.csv": "x,y\n2,1\n3,0\n", "sites.csv": "name\nA\n"}.items():
        write(tmp_path / name, content)
    with pytest.raises(InputError, match=r"sites\.csv has other columns.*a pattern"):
        table(tmp_path, label="y")
    pooled = write(tmp_path / "held.csv", "x,y\n4,1\n")
    dataset = table(tmp_path / "s?.csv", pooled, label="y")
    assert (dataset.client.tolist(), dataset.unknown_client) == ([0, 1, 1, -1], None)
    write(tmp_path / "s2.csv", "x,y\n2,1\nmany,0\n")
    with pytest.raises(InputError, match=r"s2\.csv, row 3: 'many'"):
        table(tmp_path / "s?.csv", label="y")


@pytest.mark.parametrize(
    ("column", "marks"), [("split", ["train", "Test", "train", "val"]), ("is_test", ["0", "1", "0", "0"])]
)
def test_a_column_may_mark_the_split(tmp_path, column, marks):
    lines = [f"{row},{row // 2},{mark}" for row, mark in enumerate(marks)]
    path = write(tmp_path / "t.csv", "\n".join([f"x,y,{column}", *lines]))
    dataset = table(path, label="y", scale="none")
    assert (values(dataset)[0], dataset.is_test.tolist()) == ([[0], [2], [3], [1]], [False, False, False, True])
    assert text(path, text="x").is_test.sum() == 1


def test_each_file_of_lines_is_a_client(tmp_path):
    for name, content in {"ann.txt": "a b\n\nc, d\n", "bob.txt": "e\n", "bob_test.txt": "f\n"}.items():
        write(tmp_path / name, content)
    dataset = text(tmp_path)
    assert (dataset.client.tolist(), dataset.is_test.tolist()) == ([0, 0, 1, 1], [False, False, False, True])


def test_lines_of_equally_many_words_are_not_cut_at_spaces(tmp_path):
    [found] = read_tables(Paths(train=write(tmp_path / "t.txt", "a b 1\nc d 2\n")), FileFormat(header_row=0), ["1"])
    assert found.columns["1"].to_pylist() == ["a b 1", "c d 2"]


def test_labels_in_a_file_of_their_own(tmp_path):
    for split in ("train", "test"):
        pd.DataFrame(X, columns=["a", "b"]).to_csv(tmp_path / f"X_{split}.csv")
        pd.DataFrame({"ill": Y}).to_csv(tmp_path / f"y_{split}.csv")
    dataset = table(tmp_path, label="ill", scale="none")
    assert (values(dataset), dataset.is_test.sum(), dataset.client) == ((X * 2, Y * 2), 4, None)
    write(tmp_path / "y_test.csv", "ill\n1\n")
    with pytest.raises(InputError, match=r"y_test\.csv has 1 rows"):
        table(tmp_path, label="ill")


def side_by_side(folder, x, y, **keys):
    write(folder / "X_train.csv", x)
    write(folder / "y_train.csv", y)
    return values(table(folder, label="ill", scale="none", **keys))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (",a,b\n0,1,5\n1,,\n2,9,9\n3,3,7\n", ",ill\n0,0\n1,1\n2,\n3,0\n"),
        ("a,b\n1,5\n?,?\n9,9\n3,7\n", "ill\n0\n1\n?\n0\n"),
        ("a,b\n1,5\n,\n3,7\n", "ill\n0\n1\n0\n"),
        ("a,b\n1,5\n2,6\n9,9\n3,7\n", 'ill\n0\n1\n""\n0\n'),
        ("a,b\n\n1,5\n\n2,6\n3,7\n", "ill\n0\n1\n0\n\n"),
        ("a,b\n1,5\n\n2,6\n3,7\n\n", "ill\n0\n\n1\n0\n"),
    ],
    ids=["row index", "question marks", "no inputs", "no label", "blank lines", "the same blank lines"],
)
def test_empty_rows_do_not_shift_inputs_against_labels(tmp_path, x, y):
    assert side_by_side(tmp_path, x, y) == ([[1, 5], [2, 6], [3, 7]], [0, 1, 0])


@pytest.mark.parametrize("end", ["", "\n"])
def test_empty_rows_at_different_places_are_refused_except_in_a_stored_run(tmp_path, end):
    x = "a,b\n1,5\n,\n9,9\n3,7\n" + end
    y = 'ill\n0\n1\n""\n0\n'
    with pytest.raises(InputError, match=r"X_train\.csv, row 3: the row is empty.*y_train\.csv.*write \?"):
        side_by_side(tmp_path, x, y)
    assert side_by_side(tmp_path, x, y, check_rows=False) == ([[1, 5], [9, 9], [3, 7]], [0, 1, 0])


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("name,x,y\np,1,a\np,2,\np,4,a|b\nTotal,7,\n,,\n", {"label": "y", "task": "multilabel", "drop": "name"}),
        ("name,x,a,b\np,1,1,0\np,2,0,0\np,4,1,1\nTOTAL:,7,2,1\n", {"label": ["a", "b"], "drop": "name"}),
        (",x,a,b\n0,1,1,0\n1,2,0,0\n2,4,1,1\nTotal,7,2,1\n", {"label": ["a", "b"]}),
    ],
    ids=["lists", "flags", "row index"],
)
def test_a_row_of_totals_is_skipped_except_in_a_stored_run(tmp_path, caplog, content, keys):
    path = write(tmp_path / "a.csv", content)
    assert values(table(path, scale="none", **keys)) == ([[1], [2], [4]], [[1, 0], [0, 0], [1, 1]])
    assert f"1 rows of totals are skipped (first: {path}, row 5)" in caplog.text
    assert table(path, check_rows=False, **keys).size == 4

    write(tmp_path / "b.csv", content)
    assert table(tmp_path, **keys).indices.tolist() == [0, 1, 2, 4, 5, 6]


@pytest.mark.parametrize("kinds", [["total", "partial", "partial", "total"], ["none", "total", "partial", "none"]])
def test_total_may_be_a_category(tmp_path, kinds):
    pd.DataFrame({"kind": kinds, "y": Y}).to_csv(tmp_path / "t.csv", index=False)
    assert table(tmp_path, label="y").size == 4


@pytest.mark.parametrize(("name", "zero_based"), [("t.svm", True), ("a9a.bz2", False)])
def test_libsvm_files_may_differ_in_their_last_index(tmp_path, name, zero_based):
    x = np.array([[0.5, 0, 2], [0, 0, 0], [0, 3, 0]])
    content = io.BytesIO()
    dump_svmlight_file(x, [1, -1, 1], content, zero_based=zero_based, comment="made up")
    path = write(tmp_path / name, content.getvalue() if zero_based else bz2.compress(content.getvalue()))
    test = write(tmp_path / "held.t", f"-1 {1 - zero_based}:7\n")
    dataset = table(path, test, scale="none")
    assert values(dataset) == ([*x.tolist(), [7, 0, 0]], [1, 0, 1, 0])
    assert whole(read_unseen(test, encoded(dataset)[1]))["x"].tolist() == [[7, 0, 0]]


@pytest.mark.parametrize("name", ["t.svm", "a9a"])
def test_libsvm_refuses_the_keys_of_delimited_text(tmp_path, name):
    path = write(tmp_path / name, "1 1:5\n-1 1:7\n")
    for key, value in {"header_row": 0, "delimiter": "space", "quotes": False, "decimal": "comma"}.items():
        with pytest.raises(InputError, match=rf"data\.{key} has no effect.*LIBSVM"):
            table(path, **{key: value})
    assert values(table(path, encoding="ascii", scale="none")) == ([[5], [7]], [1, 0])
    with pytest.raises(InputError, match=r"no column 'y'.*label"):
        table(path, label="y")


ARFF = "% note\n@RELATION r\n@attribute 'a b' real\n@attribute code {1,2}\n@attribute y {no,'ye s'}\n@data\n"


def test_arff_gives_scipys_values_and_keeps_nominal_numbers_as_categories(tmp_path):
    content = ARFF + "1.5,2,no\n% between\n?,1,'ye s'\n2.5,2,no\n"
    numbers = arff.loadarff(io.StringIO(content.replace("'ye s'", "yes")))[0]["a b"]
    expected = [
        [np.nan_to_num(number, nan=2), code == 1, code == 2] for number, code in zip(numbers, (2, 1, 2), strict=True)
    ]
    for saved in (content, content.replace(",", " , "), content.replace("no", "nö")):
        dataset = table(write(tmp_path / "t.arff", saved), label="y", scale="none")
        assert (values(dataset), encoded(dataset)[1].names[1]) == ((expected, [0, 1, 0]), "ye s")


def test_time_series_of_uneven_length(tmp_path):
    path = write(tmp_path / "t.ts", "#note\n@classLabel true a b\n@data\n1,2:3,4:b\n5,6,7:8,9,10:a\n")
    batch, _ = encoded(sequences(path, scale="none"))
    assert batch["x"].tolist() == [[[1, 3], [2, 4], [0, 0]], [[5, 8], [6, 9], [7, 10]]]
    assert (batch["y"].tolist(), batch["length"].tolist()) == ([1, 0], [2, 3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.arff", ARFF + "{0 1.5}\n", "ARFF file with sparse rows"),
        ("t.arff", ARFF + "1,1,no,5\n", "row 7: there are more cells"),
        ("t.dta", "x", "a Stata file.*read_stata"),
        ("t.npz", "x", "Use data=arrays"),
        ("t.zip", "x", "an archive.*Unpack"),
    ],
)
def test_what_is_not_supported_is_named_and_not_called_damaged(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as raised:
        table(write(tmp_path / name, content), label="y")
    assert "damaged" not in str(raised.value).replace(str(tmp_path), "")


def test_arrow_and_python_read_json_lines_alike(tmp_path, monkeypatch):
    rows = [
        {"day": f"2020-01-0{n % 2 + 1}", "n": n / 3, "id": 10**n, "in": {"ok": n > 1}, "y": n % 2} for n in range(4)
    ]
    path = write(tmp_path / "t.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert json_rows._with_arrow(path.read_text(), path) is not None
    fast = table(path, label="y", client="day")
    monkeypatch.setattr(json_rows, "_with_arrow", lambda *_: None)
    assert fast.fingerprint == table(path, label="y", client="day").fingerprint
    assert fast.client_names == ("2020-01-01", "2020-01-02")


def test_columns_that_are_not_inputs_are_named(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        table(write(tmp_path / "t.csv", "a,b,y\n" + ROWS), label="y", columns=["a"])
    assert "not used: 'b'" in caplog.text


def six_rows(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"x": range(6), "y": [0, 1] * 3, **columns}).to_csv(path, index=False)
    return path


def test_a_folder_around_all_files_does_not_hide_their_marks(tmp_path):
    for split in ("train", "test"):
        six_rows(tmp_path / "test_run" / f"{split}.csv")
    assert table(tmp_path, label="y").is_test.tolist() == [False] * 6 + [True] * 6


def test_a_copy_in_another_format_is_not_read_again(tmp_path, caplog):
    pd.read_csv(six_rows(tmp_path / "data.csv")).to_parquet(tmp_path / "data.parquet")
    assert table(tmp_path, label="y").size == 6
    assert "not used (1): 'data.parquet'" in caplog.text


@pytest.mark.parametrize("more", [{}, {"is_train": [0, 0, 1, 1, 1, 1]}])
def test_all_columns_of_flags_count(tmp_path, more):
    path = six_rows(tmp_path / "t.csv", **more, is_test=[1, 0, 0, 0, 0, 0], is_val=[0, 1, 0, 0, 0, 0])
    dataset = table(path, label="y", scale="none")
    assert values(dataset)[0] == [[2], [3], [4], [5], [1], [0]]
    assert (dataset.is_val + 2 * dataset.is_test).tolist() == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    "column", [{"split": ["trainval", "test"] * 3}, {"partition": [0, 1, 2] * 2}, {"test": [0, 0, 0, 0, 1, 1]}]
)
def test_a_column_that_may_mark_rows_is_refused_until_the_user_says(tmp_path, column):
    path = six_rows(tmp_path / "t.csv", **column)
    (name,) = column
    with pytest.raises(InputError, match=rf"the column '{name}' may mark test rows.*data\.marks=false"):
        table(path, label="y")
    for keys in ({"marks": False}, {"drop": [name]}, {"categorical": [name]}):
        assert table(path, label="y", **keys).is_test is None


@pytest.mark.parametrize(
    ("column", "marks"),
    [({"train": [*"FTTTTF"]}, None), ({"Train": [0, 1, 1, 1, 1, 0]}, None), ({"test": [*"100001"]}, True)],
)
def test_flags_are_honoured_and_are_no_input(tmp_path, column, marks):
    dataset = table(six_rows(tmp_path / "t.csv", **column), label="y", marks=marks, scale="none")
    assert values(dataset)[0] == [[1], [2], [3], [4], [0], [5]]
    assert dataset.is_test.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["rome.csv", "paris.csv", "val_d_aosta.csv"],
        ["rome.csv", "train_station.csv", "test_lab.csv"],
        ["train/rome.csv", "train/val_d_aosta.csv"],
        ["rome_train.csv", "val_d_aosta_train.csv"],
        ["a_test.csv", "b_test.csv"],
    ],
)
def test_a_sites_name_that_holds_a_mark_is_refused_until_the_user_says(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        six_rows(tmp_path / name)
    with pytest.raises(InputError, match=r"data\.marks=false"):
        table(tmp_path, label="y")
    dataset = table(tmp_path, label="y", marks=False)
    assert dataset.client_names == tuple(sorted(name.removesuffix(".csv") for name in names))
    assert dataset.is_test is None and dataset.is_val is None


def test_each_folder_of_inputs_and_labels_is_a_client(tmp_path):
    for client, split, first in (("A", "train", 0), ("B", "train", 2), ("B", "test", 4)):
        (tmp_path / client).mkdir(exist_ok=True)
        write(tmp_path / client / f"X_{split}.csv", f"a\n{first}\n{first + 1}\n")
        write(tmp_path / client / f"y_{split}.csv", "ill\n0\n1\n")
    dataset = table(tmp_path, label="ill", scale="none")
    assert values(dataset) == ([[row] for row in range(6)], [0, 1] * 3)
    assert (dataset.client_names, dataset.client.tolist(), dataset.is_test.sum()) == (("A", "B"), [0, 0, 1, 1, 1, 1], 2)


def test_an_arff_value_is_the_same_with_and_without_quotes(tmp_path):
    content = "@relation r\n@attribute a real\n@attribute y {'<=50K',>50K}\n@data\n1,<=50K\n2,'>50K'\n"
    assert encoded(table(write(tmp_path / "t.arff", content), label="y"))[1].names == ("<=50K", ">50K")


def test_unknown_test_clients_keep_the_fingerprint_of_stored_runs(tmp_path):
    train = six_rows(tmp_path / "a.csv", site=[*"ABABAB"])
    test = six_rows(tmp_path / "b.csv", site=[*"CCCCCC"])
    unnamed = table(train, six_rows(tmp_path / "c.csv"), label="y", client="site")
    assert table(train, test, label="y", client="site").fingerprint == unnamed.fingerprint


@pytest.fixture
def image_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FL_EXPERIMENTS_IMAGE_CACHE_GB", "0")
    for split in ("train", "val", "test"):
        for label in ("cat", "dog"):
            (tmp_path / split / label).mkdir(parents=True)
            Image.new("L", (2, 2)).save(tmp_path / split / label / "1.png")
    return tmp_path


def test_an_empty_path_leaves_out_the_images_of_its_split(image_folder):
    assert images(image_folder).is_val.sum() == 2
    dataset = images(image_folder, val_path="")
    assert dataset.is_val is None
    assert dataset.is_test.tolist() == [False, False, True, True]


def test_folders_of_images_mark_nothing_if_the_user_says_so(image_folder):
    dataset = images(image_folder, marks=False)
    assert (dataset.is_val, dataset.is_test) == (None, None)
    assert dataset.client_names == ("test", "train", "val")


def test_two_partitions_of_the_same_rows_are_refused(tmp_path):
    partitions = {"iid": {"a": [0, 2], "b": [1, 3]}, "skewed": {"a": [0, 1], "b": [2, 3]}}
    with pytest.raises(InputError, match="each of the entries 'iid', 'skewed' may be the partition"):
        read_index_lists(write(tmp_path / "s.json", json.dumps(partitions)))


def test_labels_under_an_unknown_key_do_not_make_a_language_model(tmp_path):
    content = {"user_data": {"ann": ["good", "bad"]}, "user_data_label": {"ann": {"sentiment": [1, 0]}}}
    with pytest.raises(InputError, match=r"the labels are no list, but have the keys \['sentiment'\]"):
        leaf(write(tmp_path / "t.json", json.dumps(content)))
