from pathlib import Path

import pytest

from fl_experiments.app.config.schemas import role_of
from fl_experiments.records.report.grouping import group_seeds
from fl_experiments.records.results import StoredRun


def run(seed, path="a.csv", content="aaaa", status="finished", **result):
    marks = {"fingerprint": f"{content}-split{seed}"} if content else {}
    return StoredRun(Path(f"{path}-{content}-{seed}"), status, {"data.path": path, "seed": seed}, marks | result)


def sizes(*runs):
    groups, warnings = group_seeds(runs)
    return [len(group) for group in groups], " ".join(warnings)


def test_a_file_that_only_moved_is_one_setting():
    assert sizes(run(0), run(1, "moved.csv"), run(2, "moved.csv", None, "failed")) == ([3], "")
    assert sizes(run(0), run(1, "other.csv", "bbbb")) == ([1, 1], "")


def test_swept_paths_stay_apart_even_if_the_files_are_equal():
    sweep = {"keys": ["data.path"]}
    assert sizes(run(0, sweep=sweep), run(0, "copy.csv", sweep=sweep)) == ([1, 1], "")


def test_changed_data_is_never_mixed_in_silence():
    counts, warning = sizes(run(0), run(1), run(0, content="bbbb"))
    assert counts == [2, 1] and "content differs. They are kept apart" in warning
    counts, warning = sizes(run(0), run(1, content="bbbb"))
    assert counts == [2] and "content differs. Their seeds differ" in warning


def test_changed_code_is_never_mixed_in_silence():
    assert sizes(run(0, code={"mine": "1"}), run(1, code={"mine": "1", "other": "2"})) == ([2], "")
    assert sizes(run(0), run(1, code={})) == ([2], "")
    assert "The code of mine differs" in sizes(run(0, code={"mine": "1"}), run(1, code={"mine": "2"}))[1]
    assert "no record of its code, so mine may differ" in sizes(run(0), run(1, code={"mine": "2"}))[1]


@pytest.mark.parametrize(
    ("role", "keys"),
    [
        ("method", "algo aggregator server_optimizer sampler compression compression.bits weighting replay.fraction"),
        ("condition", "data data.own partition.alpha faults.kind stragglers.fraction privacy privacy.epsilon"),
        ("condition", "select.metric"),
        ("resource", "model model.hidden model.lora.rank model.own clients_per_round rounds"),
        ("tuned", "algo.mu algo.own.deep optimizer.lr server_optimizer.lr scheduler scheduler.regimes local.epochs"),
        ("tuned", "privacy.clip model.dropout aggregator.fraction replay.optimizer.lr select.patience own_key"),
    ],
)
def test_keys_have_their_roles(role, keys):
    assert {key: role_of(key).value for key in keys.split()} == dict.fromkeys(keys.split(), role)
