import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fl_experiments import InputError, predict_file, run
from fl_experiments.predict import main
from tests.helpers import ROOT


def trained(folder, keys):
    overrides = f"{keys} rounds=0 partition=iid partition.clients=2 engine=loop".split()
    return run(*overrides, folder=folder / "run", quiet=True).folder


@pytest.mark.parametrize("keys", ["data=table data.columns=[a]", "data=text data.text=a model=lstm"])
def test_ids_stay_as_they_are_written(tmp_path, capsys, keys):
    ids = ["007", "7", "-5", "=1+1", "NA", "", *(f"n{n}" for n in range(14))]
    pd.DataFrame({"Case": ids, "a": range(20), "y": ["p", "q"] * 10}).to_csv(file := tmp_path / "d.csv", index=False)
    folder = trained(tmp_path, f"{keys} data.path={file} data.label=y")
    found = predict_file(folder, file, id_column="Case")
    assert found.pop("Case").tolist() == ids and found.equals(predict_file(folder, file))
    assert main([str(folder), str(file), "--id-column", "Case"]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str, keep_default_na=False)
    assert printed.iloc[:6, 0].tolist() == ["007", "7", "-5", "'=1+1", "NA", ""]
    with pytest.raises(InputError, match="no column 'cast'"):
        predict_file(folder, file, id_column="cast")


@pytest.mark.parametrize("per_step", [True, False])
def test_ids_follow_sequences_whose_rows_are_interleaved(tmp_path, per_step):
    rows = [{"trial": f"t{n % 10}", "step": f"s{n}", "a": n, "y": "pq"[n % 2]} for n in range(25)]
    pd.DataFrame(rows).to_csv(file := tmp_path / "d.csv", index=False)
    keys = f"data=sequences data.path={file} data.sequence=trial data.label=y data.drop=[step] data.per_step={per_step}"
    folder = trained(tmp_path, keys)
    if per_step:
        assert predict_file(folder, file, id_column="step")["step (id)"][:4].tolist() == ["s0", "s10", "s20", "s1"]
    else:
        assert predict_file(folder, file, id_column="trial")["trial"].tolist() == [f"t{n}" for n in range(10)]
        with pytest.raises(InputError, match="changes within a sequence"):
            predict_file(folder, file, id_column="step")


@pytest.mark.parametrize(
    ("label", "values", "header", "cells"),
    [
        ("y", ["=1+1", "@a"], "prediction,p(=1+1),p(@a)", {"'=1+1", "'@a"}),
        ("y", [-1, -2], "prediction,p(-2),p(-1)", {"-1", "-2"}),
        ("=2+2", [-0.5, -1.5], "'=2+2", None),
    ],
)
def test_names_stay_text_in_the_file(tmp_path, capsys, label, values, header, cells):
    pd.DataFrame({"a": [0.5, 1.5] * 10, label: values * 10}).to_csv(file := tmp_path / "d.csv", index=False)
    folder = trained(tmp_path, f"data=table data.path={file} data.label='{label}'")
    capsys.readouterr()
    assert main([str(folder), str(file)]) == 0
    first, *lines = capsys.readouterr().out.splitlines()
    found = {line.split(",")[0] for line in lines}
    assert first == header
    assert len(lines) == 20
    if cells:
        assert found <= cells
    else:
        assert all(float(cell) < 0 for cell in found)


def test_the_output_replaces_no_file(tmp_path):
    (file := tmp_path / "d.csv").write_text("mine")
    (tmp_path / "link.csv").symlink_to(tmp_path / "elsewhere.csv")
    for output in (file, tmp_path / "link.csv"):
        assert main([str(ROOT / "tests/fixtures/format_1/text"), str(file), "--output", str(output)]) == 2
    assert file.read_text() == "mine" and (tmp_path / "link.csv").is_symlink()


def test_ids_of_arrays_and_images(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (20, 1, 6, 6), np.uint8)
    np.savez(file := tmp_path / "d.npz", x=x, y=np.arange(20) % 2, case=np.arange(20) + 100, short=[1])
    folder = trained(tmp_path, f"data=arrays data.path={file}")
    by_array = predict_file(folder, file, id_column="case").set_index("case")
    (tmp_path / "new").mkdir()
    for row in (11, 3):
        Image.fromarray(x[row, 0]).save(tmp_path / f"new/{100 + row}.png")
    by_file = predict_file(folder, tmp_path / "new", id_column="file")
    assert by_file["p(1)"].tolist() == pytest.approx(by_array["p(1)"][by_file["file"].str[-7:-4]].tolist())
    with pytest.raises(InputError, match="1 values, but there are 20 rows"):
        predict_file(folder, file, id_column="short")
