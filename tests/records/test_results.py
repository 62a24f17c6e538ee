import json
import subprocess
import sys

import pytest

from fl_experiments.app.results import load_metrics, load_results, read_runs
from fl_experiments.errors import InputError
from fl_experiments.records.results import as_typed


def write_run(folder, lines="", **result):
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps({"format": 1, "status": "finished"} | result))
    (folder / "metrics.jsonl").write_text(lines)


def test_results_have_a_row_per_run(tmp_path):
    write_run(
        tmp_path / "a",
        rounds=3,
        settings={"rounds": 50, "algo.mu": 0.1},
        metrics={"test/accuracy": 0.7},
        best={"round": 2, "metrics": {"test/accuracy": 0.8}},
    )
    write_run(tmp_path / "deep" / "b", status="failed", error="boom", settings={"rounds": 50})
    frame = load_results(str(tmp_path))
    columns = ["rounds", "rounds_done", "algo.mu", "test/accuracy", "best/round", "best/test/accuracy"]
    assert frame.loc[0, columns].tolist() == [50, 3, 0.1, 0.7, 2, 0.8]
    assert frame.loc[1, ["folder", "status", "error"]].tolist() == [str(tmp_path / "deep" / "b"), "failed", "boom"]
    assert frame.loc[1, columns[1:]].isna().all()


def test_metrics_have_a_row_per_round_and_skip_a_torn_last_line(tmp_path):
    write_run(tmp_path / "a", '{"round": 1, "train/loss": 2.0}\n{"round": 2, "train/loss": null}\n{"round": 3, "tr')
    frame = load_metrics(tmp_path)
    assert frame["round"].tolist() == [1, 2]
    assert frame["train/loss"].isna().tolist() == [False, True]


def test_a_run_of_no_rounds_gives_an_empty_frame(tmp_path):
    write_run(tmp_path / "a")
    assert load_metrics(tmp_path)["round"].tolist() == []


def test_damage_before_the_last_line_is_left_out_with_a_warning(tmp_path, caplog):
    write_run(tmp_path / "a", '{"round": 1}\n{"round": 2, "tra\n{"round": 3}\n{"rou')
    assert load_metrics(tmp_path)["round"].tolist() == [1, 3] and "has 1 damaged line." in caplog.text


def test_jobs_come_once_each_in_the_order_of_their_sweep(tmp_path):
    for name, index in [("a/x", 2), ("b/y", 0), ("a/z", 1)]:
        write_run(tmp_path / name, sweep={"index": index})
    assert [run.folder.name for run in read_runs([tmp_path, tmp_path / "a" / ".." / "b"])] == ["y", "z", "x"]


def test_two_sweeps_are_not_interleaved(tmp_path):
    for name, index in [("a/w", 1), ("a/x", 0), ("b/y", 1), ("b/z", 0)]:
        write_run(tmp_path / name, sweep={"index": index})
    assert [run.folder.name for run in read_runs([tmp_path])] == ["x", "w", "z", "y"]


def test_a_run_without_a_result_is_interrupted(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"round": 1}\n')
    assert load_results(tmp_path)["status"].tolist() == ["interrupted"]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 99}', "has format 99.*Upgrade"), ('{"form', "damaged"), ("[]", "damaged"), (None, "holds no run")],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_runs([tmp_path])


def test_regimes_read_as_they_were_typed():
    regimes = [{"start": 1, "lr": 0.1, "weight_decay": None}, {"start": 20, "lr": 0.01, "weight_decay": 0}]
    assert as_typed(regimes) == "[{start:1,lr:0.1},{start:20,lr:0.01,weight_decay:0}]"


def test_reporting_imports_nothing_heavy():
    code = "import sys, fl_experiments.report; print({'torch', 'hydra', 'omegaconf', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
