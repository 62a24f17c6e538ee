"""A file as people save it gives the same tensors as the clean one, or a message that names the cause."""

import csv
import gzip
import io
import unicodedata

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_experiments.data.files.limits import LIMITS
from fl_experiments.data.files.reading import read_text
from fl_experiments.data.files.tables import delimited, json_rows
from fl_experiments.data.files.tables.delimited import read_delimited
from fl_experiments.data.keys import FileFormat
from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import table
from tests.data.sources.helpers import encoded, whole, write

CLEAN = "site,body mass,dose,city,label\n007,70.5,1.125,Zürich,ill\n7,,2.5,Köln,well\n007,1200.5,3,Köln,well\n"
EXPECTED = [[70.5, 1.125, 0, 1], [635.5, 2.5, 1, 0], [1200.5, 3, 1, 0]]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LINES = CLEAN.splitlines()
SAVED = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "grouped, with decimal commas": SEMICOLONS.replace("1200,5", "1.200,5"),
    "grouped": CLEAN.replace("1200.5", '"1,200.5"'),
    "currency": CLEAN.replace("70.5", "$70.5"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN[:-20]) + CLEAN[-20:],
    "utf-32": CLEAN.encode("utf-32"),
    "spaces before quotes": CLEAN.replace(",Zürich", ', "Zürich, old town"'),
    "a stray quote among tabs": CLEAN.replace(",", "\t").replace("Zürich", '"Zürich').replace("Köln", '"Köln" Süd'),
    "trailing delimiters in some rows": CLEAN.replace("ill", "ill,,").replace("2.5,Köln,well", "2.5,Köln,well,"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Patients, by site\nExported today,,,,\n\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "other column names": CLEAN.replace("site", " SITE ").replace("label", "Label"),
    "row index": "\n".join(f"{index},{line}" for index, line in zip(["", 0, 1, 2], LINES, strict=True)),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "quoted line break": CLEAN.replace("Zürich", '"Zürich,\nold town"'),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def load(path, **options):
    return table(path, **{"label": "label", "client": "site", "scale": "none"} | options)


def assert_clean(dataset):
    batch, spec = encoded(dataset)
    assert batch["x"].tolist() == EXPECTED
    assert (batch["y"].tolist(), spec.names) == ([0, 1, 1], ("ill", "well"))
    assert (dataset.client.tolist(), dataset.client_names) == ([0, 1, 0], ("007", "7"))


@pytest.mark.parametrize("form", SAVED)
def test_delimited_text_as_people_save_it(tmp_path, form):
    assert_clean(load(write(tmp_path / "t.csv", SAVED[form])))


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl", "t.json", "t.xlsx"])
def test_other_formats_give_the_same_rows_and_fingerprint(tmp_path, name):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"site": str})
    path = tmp_path / name
    if path.suffix == ".parquet":
        frame.astype({"city": "category"}).set_axis([5, 3, 9]).to_parquet(path)
    elif path.suffix == ".xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"notes": ["read me"]}).to_excel(book, sheet_name="About")
            frame.to_excel(book, sheet_name="Data", startrow=2)
    else:
        frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    assert_clean(load(path))
    assert load(path).fingerprint == load(write(tmp_path / "t.csv", CLEAN)).fingerprint


def test_nested_objects_and_lists_become_columns(tmp_path):
    lines = '{"a": {"b": 1}, "v": [2, 3], "label": true}\n{"label": false, "v": [5, 6], "a": {"b": 4}}\n'
    batch, spec = encoded(load(write(tmp_path / "t.jsonl", lines), client=None))
    assert (batch["x"].tolist(), spec.names) == ([[1, 2, 3], [4, 5, 6]], ("false", "true"))


@pytest.mark.parametrize(
    ("content", "cell"), [("x;label\n1.234;a\n2;b\n", "1.234"), ('x,label\n"1,234",a\n2,b', "1,234")]
)
def test_an_ambiguous_number_is_refused_until_the_mark_is_set(tmp_path, content, cell):
    path = write(tmp_path / "t.csv", content)
    with pytest.raises(InputError, match=rf"row 2: '{cell}'.*data\.decimal"):
        load(path, client=None)
    readings = [encoded(load(path, client=None, decimal=mark))[0]["x"][0, 0].item() for mark in ("point", "comma")]
    assert readings == pytest.approx([1.234, 1234] if "." in cell else [1234, 1.234])


def test_another_column_settles_the_decimal_mark(tmp_path):
    path = write(tmp_path / "t.csv", "x;z;label\n1.234;0,5;a\n2;1,250;b\n")
    assert encoded(load(path, client=None))[0]["x"].tolist() == [[1234, 0.5], [2, 1.25]]


def test_options_for_a_file_without_a_header(tmp_path):
    path = write(tmp_path / "t.data", "1.5  čaj\n2.5  káva\n".encode("cp1250"))
    batch, spec = encoded(table(path, label=2, scale="none", header_row=0, delimiter="space", encoding="cp1250"))
    assert (batch["x"].tolist(), spec.names) == ([[1.5], [2.5]], ("káva", "čaj"))


def test_two_fitting_sheets_need_a_choice(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        for name, rows in (("old", 2), ("new", 3)):
            pd.read_csv(io.StringIO(CLEAN))[:rows].to_excel(book, sheet_name=name, index=False)
    with pytest.raises(InputError, match=r"data\.sheet"):
        load(path)
    assert load(path, sheet="new").size == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", LINES[0], "no rows"),
        ("t.csv", CLEAN.replace("label", "lable"), "no column 'label'.*Did you mean 'lable'"),
        ("t.csv", CLEAN[:-12], "row 4: 3 cells, but the header .* names 5"),
        ("t.csv", CLEAN.replace("Köln", "Köln, Süd", 1), "row 3: 6 cells"),
        ("t.csv", CLEAN.replace("Zürich", '"Zürich'), "row 2: a quoted cell"),
        ("t.csv", CLEAN.encode()[:-9], "row 4: .*cut short"),
        ("t.csv", CLEAN.encode("cp1252") + b"\x81\n", "row 2: not valid utf-8.*data\\.encoding"),
        ("t.csv", CLEAN.replace("Zürich", '"Zü"rich'), "row 2: a quoted cell"),
        ("t.csv", CLEAN.replace("ill", "\0"), "zero bytes"),
        ("t.csv", CLEAN.replace("ill", "well"), "at least two classes"),
        ("t.csv", CLEAN.encode().replace(b"2.5", b"2\xe9"), r"row 3: not valid utf-8, at byte \d+.*data\.encoding"),
        ("t.tsv", 'x\tlabel\tsite\n"\ta\t1\nb\tb\t1\n"\ta\t1\n', r"row 2: a quote may.*data\.quotes=false"),
        ("t.dat", "1::2::3\n4::5::6\n", "has '::' between its cells"),
        ("t.csv", CLEAN.replace("2.5", "1e39"), "row 3: .*'dose'.* infinite"),
        ("t.csv", CLEAN.replace("2.5", "high"), r"row 3: 'high' in the numeric column 'dose'.*data\.numeric"),
        ("t.csv", CLEAN.replace("\n7,", "\n,"), "row 3: the column 'site'.* is empty"),
        ("t.csv", CLEAN.replace("dose", "label"), "'label' appears twice"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("t.jsonl", '{"label": 1}\n{"label": ', "row 2: not valid JSON"),
        ("t.jsonl", '{"label": 1, "label": 2}', "row 1: .*'label' appears twice"),
        ("t.jsonl", '{"a":' * 40 + "1" + "}" * 40, "nesting"),
        ("t.jsonl", "[" * 20_000, "nested too deeply|not valid JSON"),
        ("t.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("t.xlsx", "PK", "cannot be read as a spreadsheet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_gives_one_message_that_names_it(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as raised:
        load(write(tmp_path / name, content))
    assert name in str(raised.value)


@pytest.mark.parametrize("unit", ["bytes", "rows", "columns", "values", "clients", "categories", "classes"])
def test_each_limit_refuses(tmp_path, monkeypatch, unit):
    monkeypatch.setitem(LIMITS, unit, 1)
    with pytest.raises(InputError, match=f"{unit} are over the limit of 1"):
        encoded(load(write(tmp_path / "t.csv", CLEAN)))


def test_json_columns_may_appear_and_become_lists_in_later_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "ROWS_AT_ONCE", 2)
    lines = '{"a": 1}\n{"a": null}\n{"b": true, " a": [2, 3]}\n{"a": 4}\n{"c": {"d": "x"}}'
    found = json_rows.read_json(write(tmp_path / "t.jsonl", lines), None)
    assert {name: column.to_pylist() for name, column in found.columns.items()} == {
        "a": [["1"], None, ["2", "3"], ["4"], None],
        "b": [None, None, "true", None, None],
        "c.d": [None, None, None, None, "x"],
    }


CELLS = st.text('ab ,;\t"\n§ü', max_size=5).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS, st.integers(0, 2)), min_size=1, max_size=6), st.sampled_from(",;\t §^"))
def test_cells_come_back_as_the_csv_module_wrote_them(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    if delimiter == " ":  # Any run of spaces and tabs is then one delimiter, but csv quotes only for spaces.
        rows = [(a.replace("\t", " "), b.replace("\t", " "), 0) for a, b, _ in rows]
    padded = [[a, b] + [""] * surplus for a, b, surplus in rows]
    csv.writer(text, delimiter=delimiter).writerows([["title"], ["x", "y"], *padded])
    path = write(tmp_path_factory.getbasetemp() / "written.csv", text.getvalue())
    found = read_delimited(read_text(path), path, FileFormat(delimiter=delimiter, quotes=True), ["x", "y"])
    assert [found.columns[name].to_pylist() for name in "xy"] == [[row[at] for row in rows] for at in (0, 1)]
    assert found.rows.tolist() == list(range(3, len(rows) + 3))


def test_a_long_cell_is_read(tmp_path):
    cell = "a" * 1_100_000  # more than the csv module's limit, and than Arrow's usual block
    path = write(tmp_path / "t.csv", f"x,y\n{cell},1\n")
    assert read_delimited(read_text(path), path, FileFormat(), ["y"]).columns["x"].to_pylist() == [cell]


def test_arff_leaves_the_limit_of_the_csv_module_as_it_was(tmp_path):
    content = "@relation r\n@attribute x numeric\n@attribute y {a,b}\n@data\n1,a\n2,b\n"
    before = csv.field_size_limit(12_345)
    try:
        table(write(tmp_path / "t.arff", content), label="y")
        assert csv.field_size_limit() == 12_345
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("cells", ["$$##,•,€\n", "\x1b[0m,\x07,©\n", "1,2,3\n" * 5000 + "4,5,é\n"], ids=len)
def test_untidy_text_keeps_its_encoding(tmp_path, caplog, cells, encoding):
    text = "a,b,c\n" + cells * 7
    assert read_text(write(tmp_path / "t.csv", text.encode(encoding))) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_repeated_names_are_numbered_as_pandas_does_and_infinite_cells_are_gaps(tmp_path):
    path = write(tmp_path / "t.csv", "a,b,a,a.1,a,y\n1,inf,2,3,4,p\n5,6,7,8,9,q\n1,-Infinity,2,3,5,q\n1,8,2,3,6,p\n")
    batch, spec = encoded(table(path, label="y", scale="none"))
    assert [column["name"] for column in spec.encoding["columns"]] == list(pd.read_csv(path).columns[:-1])
    assert batch["x"][:, 1].tolist() == [7, 6, 7, 8]


@pytest.mark.parametrize("delimiter", ["\t", " ", ","])
def test_lone_quotes_are_cells_if_the_user_says_so(tmp_path, delimiter):
    words = ["a", '"', "b", '"', 'c"']
    path = write(tmp_path / "t.txt", "".join(f"{word}{delimiter}t\n" for word in ["word", *words]))
    found = read_delimited(read_text(path), path, FileFormat(quotes=False, header_row=1), ["word", "t"])
    assert found.columns["word"].to_pylist() == words


def test_a_row_over_the_limit_is_refused_briefly(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "LONGEST_ROW", 1000)
    with pytest.raises(InputError, match="row 3: the row is over the limit"):
        load(write(tmp_path / "t.csv", CLEAN.replace("2.5", "x" * 1001)))
    with pytest.raises(InputError, match="not a number") as raised:
        load(write(tmp_path / "t.csv", CLEAN.replace("2.5", "x" * 900)))
    assert "x" * 100 not in str(raised.value)


@pytest.mark.parametrize("form", ['"yyyy-MM-dd HH:mm:ss"', "", "'dd MMM yyyy, HH:mm Z'"])
def test_arff_dates_are_texts_in_any_form(tmp_path, form):
    head = f"@relation r\n@attribute 'the day' date {form}\n@attribute x numeric\n@attribute y {{a,b}}\n@data\n"
    path = write(tmp_path / "t.arff", head + '"2020-01-02 10:00:00",1,a\n"2020-01-03 11:30:00",2,b\n')
    batch, spec = encoded(table(path, label="y", scale="none"))
    assert spec.encoding["columns"][0]["categories"] == ["2020-01-02 10:00:00", "2020-01-03 11:30:00"]
    assert batch["x"][:, -1].tolist() == [1, 2]


def test_long_libsvm_labels_stay_apart(tmp_path):
    path = write(tmp_path / "t.svm", "1234567,1234568 1:1\n1234568 1:2\n")
    assert encoded(table(path))[1].names == ("1234567", "1234568")


def test_a_list_of_labels_is_not_read_as_a_number_with_a_decimal_comma(tmp_path):
    path = write(tmp_path / "t.csv", 'x,y\n1,"2,0"\n2,"0,1"\n3,1.0\n4,1.0|2.0\n5,\n')
    batch, spec = encoded(table(path, label="y", task="multilabel"))
    assert spec.names == ("0", "1", "2")
    assert batch["y"].tolist() == [[1, 0, 1], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 0]]


def inputs_of(path, **options):
    return encoded(table(path, label="y", scale="none", **options))[0]["x"].tolist()


@pytest.mark.parametrize(
    "commas",
    ["x;z;y\n1,125;0,5;a\n", 'x,z,y\n"1,125","0,5",a\n'],  # The second starts as the other file does.
)
@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_each_file_has_its_own_decimal_mark(tmp_path, commas, name):
    write(tmp_path / name, commas)
    write(tmp_path / "b.csv", 'x,z,y\n1.5,2.375,b\n"1,250",2,b\n')
    assert sorted(inputs_of(tmp_path)) == [[1.125, 0.5], [1.5, 2.375], [1250, 2]]


@pytest.mark.parametrize(("unclear", "proof", "mark"), [("1,125", "1.5", "point"), ("1.125", "1,5", "comma")])
def test_one_file_does_not_settle_the_decimal_mark_of_another(tmp_path, unclear, proof, mark):
    write(tmp_path / "a.tsv", f"x\ty\n{unclear}\ta\n")
    write(tmp_path / "b.tsv", f"x\ty\n{proof}\tb\n")
    with pytest.raises(InputError, match=rf"a\.tsv, row 2: '{unclear}'.*data\.decimal.*save them with the same mark"):
        inputs_of(tmp_path)
    assert inputs_of(tmp_path, decimal=mark) == [[1125], [1.5]]


def test_another_column_of_lists_proves_no_decimal_comma(tmp_path):
    path = write(tmp_path / "t.csv", 'x,wards,y\n1.125,"2,0",a\n2.375,"0,1,4",b\n3.625,1,a\n')
    assert inputs_of(path, drop="wards") == [[1.125], [2.375], [3.625]]


def test_lists_of_labels_prove_no_decimal_comma_in_training_or_prediction(tmp_path):
    path = write(tmp_path / "t.csv", 'x,y\n1.125,"2,0"\n2.375,"0,1"\n3.625,1\n')
    expected = [[1.125], [2.375], [3.625]]
    batch, spec = encoded(table(path, label="y", task="multilabel", scale="none"))
    assert batch["x"].tolist() == whole(read_unseen(path, spec))["x"].tolist() == expected

    _, spec = encoded(table(path, label="y", task="multilabel", fit_path=path))
    assert spec.encoding["columns"][0]["mean"] == [2.375]


def test_labels_that_may_be_lists_or_decimals_need_a_task(tmp_path):
    path = write(tmp_path / "t.tsv", "x\ty\n1.125\t2,5\n2\t0,5\n")
    with pytest.raises(InputError, match=r"row 2: the label '2,5' may be a list.*data\.task=multilabel"):
        inputs_of(path)
    assert inputs_of(path, task="multilabel") == [[1.125], [2]]
    assert inputs_of(path, task="regression") == [[1125], [2]]


@pytest.mark.parametrize("content", ["x;y\n1;2,5\n2;0,5\n", "x\ty\n1,5\t2,5\n2\t0,5\n"])
def test_labels_with_commas_are_decimals_where_the_file_suggests_it(tmp_path, content):
    batch, _ = encoded(table(write(tmp_path / "t.csv", content), label="y", scale_targets=False))
    assert batch["y"].tolist() == [[2.5], [0.5]]
