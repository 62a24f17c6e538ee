"""Run folders of each released format. They stay as they are, and every later version must open and resume them."""

import io
import re
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import InputError, load_model, load_results, load_table, load_weights, predict_file, run
from fl_experiments.records.storage import FORMAT
from tests.helpers import ROOT, board_of, metrics_of, result_of, trainer

STORED = ROOT / "tests/fixtures"
RUNS = sorted(path.parent for path in STORED.glob("format_*/*/result.json"))
WITHOUT_GLOBAL_MODEL = [
    STORED / "format_1/calibrated",
    STORED / "format_2/fedproto",
    STORED / "format_3/trained_prototypes",
]
SWEEPS = sorted(STORED.glob("format_*/sweep"))


def test_the_current_format_has_its_fixtures():
    assert len(load_results(STORED / f"format_{FORMAT}")) >= 4


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_and_resumes_to_the_stored_result(stored, tmp_path):
    if stored not in WITHOUT_GLOBAL_MODEL:
        torch.testing.assert_close(load_model(stored).state_dict(), load_file(stored / "model.safetensors"))
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "checkpoints/latest.safetensors").unlink()  # so that it redoes the last rounds
    moved = [f"data.path={file}" for file in folder.glob("data.*")]
    rounds = 4 if result_of(stored)["settings"].get("privacy.epsilon") else 5  # calibrated noise allows no more
    assert run(f"resume={folder}", f"rounds={rounds}", *moved, quiet=True).status == "finished"
    for ours, theirs in zip(metrics_of(folder)[:4], metrics_of(stored), strict=True):
        if stored in WITHOUT_GLOBAL_MODEL:  # its release also scored the untrained model
            theirs = {name: each for name, each in theirs.items() if not re.fullmatch(r"(val|test)/\w+", name)}
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs)
    if (stored / "split.csv").exists():
        assert pd.read_csv(folder / "split.csv").iloc[:, 1:].equals(pd.read_csv(stored / "split.csv").iloc[:, 1:])
    assert run(f"resume={folder}", quiet=True).status == "finished"  # now from a checkpoint of today's format
    assert board_of(folder)["train/rate"] == list(range(1, rounds + 1))


@pytest.mark.parametrize("stored", WITHOUT_GLOBAL_MODEL, ids=lambda path: path.name)
def test_a_run_without_a_global_model_opens_by_client(stored):
    for use in (lambda: load_model(stored), lambda: trainer(f"init_from={stored}", model=load_model(stored, client=0))):
        with pytest.raises(InputError, match="no global model"):
            use()
    saved = load_file(stored / "model.safetensors")
    model = load_model(stored, client=0)
    assert not model.output.weight.equal(saved["output.weight"])
    load_weights(model, stored)
    torch.testing.assert_close(model.state_dict(), saved)


@pytest.mark.parametrize(
    "stored", [each for each in SWEEPS if (each / "table.csv").exists()], ids=lambda path: path.parent.name
)
def test_a_sweep_gives_its_stored_table(stored):
    expected = pd.read_csv(stored / "table.csv").dropna(axis=1, how="all")
    if stored.parent.name == "format_2":  # it compared FedAsync with a FedAvg that had three times the uploads
        expected = expected.drop(columns=["diff_mean", "paired_seeds", "best", "winner"])
    found = load_table(stored, round="best" if stored.parent.name == "format_2" else None)
    pd.testing.assert_frame_equal(found[expected.columns], expected, check_dtype=False)


@pytest.mark.parametrize("stored", [run for run in RUNS if any(run.glob("data.*"))], ids=lambda path: path.name)
def test_it_reads_a_file_and_predicts_as_it_did(stored):
    expected = pd.read_csv(stored / "predictions.csv")
    predicted = predict_file(stored, next(stored.glob("data.*"))).to_csv(index=False)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(predicted)), expected)
