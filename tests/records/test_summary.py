import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest

from fl_experiments.app.results import make_table
from fl_experiments.errors import InputError
from fl_experiments.records.report.plain_text import csv_text, terminal_text
from fl_experiments.records.report.request import TableRequest
from fl_experiments.records.report.summary import summarise
from fl_experiments.records.results import StoredRun


def run(settings, seed=0, val=(0.5,), test=None, *, status="finished", metric="accuracy", target=None, swept=None):
    """A run with these scores in rounds 1, 2...; `val=None` is a run without validation data."""
    history = [{"round": number, f"test/{metric}": score} for number, score in enumerate(test or val, 1)]
    result = {"metrics": history[-1], "sweep": swept and {"keys": swept}}
    if val:
        for row, score in zip(history, val, strict=True):
            row[f"val/{metric}"] = score
        choose = min if metric == "loss" else max
        result["best"] = {"metrics": history[val.index(choose(val))]}
        result["select"] = {"metric": f"val/{metric}", "mode": choose.__name__, "target": target}
    made = StoredRun(Path(f"{status}-{seed}"), status, settings | {"seed": seed}, result)
    vars(made)["history"] = history
    return made


def table(runs, **wishes):
    return make_table(runs, TableRequest.parse(**wishes))


def terminal(runs, **wishes):
    made = table(runs, **wishes)
    return terminal_text(made, summarise(made))


def rows(*runs, target=None, **wishes):
    summary = summarise(replace(table(runs, **wishes), target=target))
    return list(csv.DictReader(io.StringIO(csv_text(summary.rows()), newline="")))


def column(name, *runs, target=None):
    return [row[name] for row in rows(*runs, target=target)]


A = {"algo": "fedavg"}
B = {"algo": "fedprox", "algo.mu": 0.1}


def test_statistics_match_values_worked_by_hand():
    first, second = rows(
        run(A, 0, [0.5, 0.4], [0.4, 0.9]),
        run(A, 1, [0.3, 0.7], [0.1, 0.6]),
        run(B, 1, [0.9, 0.8], [0.9, 0.5]),
        run(B, 0, [0.6, 0.7], [0.2, 0.5]),
        run(B, 2, [0.2, 0.5], [0.2, 0.7]),
        target=0.7,
        round="best",
    )
    expected = {
        "finished": 3,
        "val_mean": 0.7,  # of 0.9, 0.7 and 0.5
        "val_std": 0.2,
        "test_mean": 0.7,  # of 0.9, 0.5 and 0.7, from those same rounds
        "test_std": 0.2,
        "last_test_mean": 1.7 / 3,
        "last_test_std": 0.2 / 3**0.5,
        "rounds_to_target_mean": 1.5,
        "rounds_to_target_std": 0.5**0.5,
        "seeds_at_target": 2,
        "test_diff_mean": 0.2,  # of 0.5 - 0.4 and 0.9 - 0.6; seed 2 has no partner
        "test_diff_std": 0.02**0.5,
        "paired_seeds": 2,
    }
    assert {name: float(second[name]) for name in expected} == pytest.approx(expected)
    assert (first["winner"], second["winner"]) == ("False", "True")
    assert first["test_diff_mean"] == first["rounds_to_target_std"] == ""


@pytest.mark.parametrize("test_scores", [(0.0, 1.0), (1.0, 0.0)])
def test_test_scores_never_choose_a_hyperparameter(test_scores):
    runs = run(B, 0, [0.6], test_scores[:1]), run(B | {"algo.mu": 1}, 0, [0.5], test_scores[1:])
    assert column("winner", *runs) == ["True", "False"]


@pytest.mark.parametrize("status", ["diverged", "failed", "interrupted"])
def test_a_lost_seed_is_counted_but_not_scored_and_costs_the_win(status):
    runs = run(A, 0, [0.9]), run(A, 1, [0.1], status=status), run(B, 0, [0.5]), run(B, 1, [0.5])
    assert [(row[status], row["val_mean"], row["winner"]) for row in rows(*runs)] == [
        ("1", "" if status == "diverged" else "0.9", "False"),
        ("0", "0.5", "True"),
    ]


def test_a_lower_loss_wins_and_sets_the_default_target():
    first, second = rows(run(A, 0, [3.0, 2.2], metric="loss"), run(B, 0, [2.2, 2.05, 2.0], metric="loss"))
    assert float(second["target"]) == pytest.approx(2.1)
    assert (second["winner"], second["rounds_to_target_mean"], first["seeds_at_target"]) == ("True", "2.0", "0")


def test_the_target_is_the_argument_then_the_config_then_the_default():
    assert column("target", run(A, target=0.3), target=0.0) == ["0.0"]
    assert column("target", run(A, target=0.3)) == ["0.3"]
    assert column("target", run(A)) == ["0.475"]
    with pytest.raises(InputError, match="finite"):
        rows(run(A), target=float("nan"))


@pytest.mark.parametrize(
    ("runs", "reason"),
    [
        ([run({"algo.mu": mu}, val=None, test=[mu]) for mu in (0.1, 0.9)], "no validation score"),
        ([run(A), run(B, metric="loss")], "cannot be compared"),
        ([run({"loss": "mse"}, metric="loss"), run({"loss": "l1"}, metric="loss")], "cannot be compared"),
        ([run(A), run(A, 1, status="diverged")], "a seed that diverged"),
        ([StoredRun(Path("a"), "failed", A, {})], "no run finished"),
    ],
)
def test_no_winner_comes_with_its_reason(runs, reason):
    assert "True" not in column("winner", *runs) and reason in terminal(runs).splitlines()[-1]


def test_without_validation_the_last_test_scores_are_compared():
    _, second = rows(run(A, val=None, test=[0.9, 0.5]), run(B, val=None, test=[0.1, 0.75]))
    assert [second[name] for name in ("test_mean", "last_test_mean", "test_diff_mean")] == ["0.75", "0.75", "0.25"]


def test_personal_accuracy_does_not_compete_with_accuracy():
    _, second = rows(run(A), run(B, 0, [0.75], metric="personal/accuracy"))
    assert (second["winner"], second["test_diff_mean"]) == ("False", "")


def test_a_copy_of_a_run_counts_once_and_says_so():
    made = table([run(A, status="failed"), run(A), run(A, 0, [0.9])])
    assert made.settings[0].val == (0.5, None, 1)
    assert sum("same settings and seed" in note for note in made.warnings) == 2


def test_swept_keys_grow_when_they_would_merge_different_settings():
    runs = [run(A | {"rounds": rounds}, seed, swept=["algo", "seed"]) for seed, rounds in enumerate([5, 9])]
    assert table(runs).layout.keys == ["algo", "rounds"]


def test_loose_runs_get_few_keys_with_a_group_before_its_own():
    configs = [A | {"lr": 1}, B | {"lr": 2}, B | {"algo.mu": 1.0, "lr": 2}]
    made = table([run(config | {"rounds": 5}) for config in configs])
    assert made.layout.keys == ["algo", "algo.mu"]
    assert "The settings also differ in lr." in made.warnings


def test_text_stays_text_in_the_csv_and_the_terminal():
    runs = [run({"name": value}) for value in ["=1+1", " @x", "-a", -0.5, 'a,"b"\n\x1b[2J', None]]
    assert column("name", *runs) == ["'=1+1", "' @x", "'-a", "-0.5", 'a,"b"\n\x1b[2J', "null"]
    assert 'a,"b"??[2J' in terminal(runs)


def test_runs_on_different_data_are_never_compared():
    runs = run({"data": "digits"}, val=[0.9]), run({"data": "table"})
    assert column("test_diff_mean", *runs) == ["", ""]
    assert "No winner: the settings learn from different data" in terminal(runs, rows="data")


def test_winners_targets_and_differences_stay_within_a_condition():
    scores = [(A, 0.1, 0.5), (A, 1, 0.875), (B, 0.1, 0.75), (B, 1, 0.75)]
    found = rows(*(run(algo | {"partition.alpha": alpha}, 0, [score]) for algo, alpha, score in scores))
    assert [row["winner"] for row in found] == ["False", "True", "True", "False"]
    assert [row["test_diff_mean"] for row in found] == ["", "", "0.25", "-0.125"]
    assert [float(row["target"]) for row in found] == pytest.approx([0.95 * 0.75, 0.95 * 0.875] * 2)


def test_a_split_that_no_key_explains_is_pointed_out():
    first, second = run(A), run(B)
    assert "different rows" not in terminal([first, second])
    second.result["fingerprint"] = "another"
    assert "different rows" in terminal([first, second])


def test_the_fine_tuned_score_and_epsilon_are_tabulated():
    tuned = run(A)
    tuned.result["metrics"].update({"test/finetuned/accuracy": 0.75, "privacy/epsilon": 2.5})
    found = [(row["finetuned_test_mean"], row["epsilon"], row["epsilon_unit"]) for row in rows(tuned, run(B))]
    assert found == [("0.75", "2.5", "client"), ("", "", "")]
