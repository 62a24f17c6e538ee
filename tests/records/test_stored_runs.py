"""Run folders of each released format. They stay as they are, and every later version must open and resume them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import load_model, load_results, run
from fl_experiments.records.storage import FORMAT
from tests.helpers import ROOT, board_of, metrics_of

STORED = ROOT / "tests/fixtures"
RUNS = sorted(path.parent for path in STORED.glob("format_*/*/result.json"))


def test_the_current_format_has_its_fixtures():
    assert len(load_results(STORED / f"format_{FORMAT}")) >= 4


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_and_resumes_to_the_stored_result(stored, tmp_path):
    torch.testing.assert_close(load_model(stored).state_dict(), load_file(stored / "model.safetensors"))
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "checkpoints/latest.safetensors").unlink()  # so that it redoes the last rounds
    assert run(f"resume={folder}", "rounds=5", quiet=True).status == "finished"
    for ours, theirs in zip(metrics_of(folder)[:4], metrics_of(stored), strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs)
    assert board_of(folder)["train/rate"] == [1, 2, 3, 4, 5]
