"""Files in rare forms get advice that works, and files in other units or splits are not taken at face value."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from fl_experiments import InputError, predict_file
from tests.helpers import result_of

SMALL = "rounds=1 hydra.run.dir=run"


def noise(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 3)), columns=[*"abc"]).assign(y=rng.integers(0, 2, rows))


def test_double_colons_load_once_they_are_tabs(cli):
    text = noise(60).to_csv(index=False, header=False).replace(",", "::")
    Path("d.dat").write_text(text)
    assert "Replace each by a tab" in cli("data=table data.path=d.dat data.label=rating")[2]
    Path("d.dat").write_text(text.replace("::", "\t"))
    assert cli("data=table data.path=d.dat data.header_row=0 data.label=4 partition.clients=2", SMALL)[0] == 0


def test_a_cell_for_each_client_loads_as_a_file_for_each(cli):
    parts = [noise(20 + number, number) for number in range(3)]
    cells = {name: np.empty((1, 3), object) for name in "xy"}
    for number, part in enumerate(parts):
        cells["x"][0, number], cells["y"][0, number] = part[[*"abc"]].to_numpy(), part[["y"]].to_numpy()
    savemat("d.mat", cells)
    assert "in a file of its own, and name their folder" in cli("data=arrays data.path=d.mat")[2]
    Path("sites").mkdir()
    for number in range(3):
        savemat(f"sites/site{number}.mat", {name: cells[name][0, number] for name in "xy"})
    assert "Data: 3 clients" in cli("data=arrays data.path=sites", SMALL)[1]


def test_a_hub_sets_validation_split_validates(cli):
    pytest.importorskip("datasets")
    Path("d/data").mkdir(parents=True)
    for split, rows in (("train", 80), ("validation", 33), ("test", 21)):
        noise(rows, rows).to_parquet(f"d/data/{split}-00000-of-00001.parquet")
    assert "80 train, 33 val, 21 test" in cli("data=hf data.path=d data.label=y partition.clients=2", SMALL)[1]


@pytest.mark.parametrize("key", ["data.labelled_fraction=0.5", "data.holdout_clients=[2]"])
def test_a_split_file_does_not_silently_overrule_a_key(cli, key):
    assert cli("rounds=0 data.labelled_fraction=0.2 data.holdout_clients=[1] hydra.run.dir=source")[0] == 0
    code, _, error = cli("partition=file partition.path=source", key, SMALL)
    assert code == 2 and key.partition("=")[0] in error


def test_pixels_in_other_units_are_refused(cli):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 1, 6, 6), dtype=np.uint8)
    np.savez("d.npz", x=pixels, y=np.arange(200) % 2)
    assert cli("data=arrays data.path=d.npz partition.clients=2", SMALL)[0] == 0
    assert result_of(Path("run"))["status"] == "finished"
    for name, x in {"bytes": pixels, "shares": pixels / 255, "floats": pixels.astype(float)}.items():
        np.savez(f"{name}.npz", x=x)
    assert predict_file("run", "bytes.npz")["prediction"].equals(predict_file("run", "shares.npz")["prediction"])
    with pytest.raises(InputError, match="units of the training data"):
        predict_file("run", "floats.npz")
