import itertools
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fl_experiments.app.results import check_report, load_results, load_table, make_table, read_runs
from fl_experiments.errors import InputError
from fl_experiments.records.report.caveats import caveats
from fl_experiments.records.report.plain_text import terminal_text
from fl_experiments.records.report.request import TableRequest
from fl_experiments.records.report.statistics import holm
from fl_experiments.records.report.writing import plan_figures
from tests.helpers import ROOT
from tests.records.made_runs import QUICK, report, write_run, write_seeds

pytestmark = pytest.mark.usefixtures("without_pdfs")

AVG = {"algo": "fedavg"}
PROX = {"algo": "fedprox"}


def table_of(root, **wishes):
    return make_table(read_runs([root]), TableRequest.parse(**wishes))


def text_of(root, **wishes):
    return terminal_text(table_of(root, **wishes), None)


def write_grid(root, keys=None, **levels):
    """Every combination of the levels, in which `__` stands for a dot. Later ones validate better."""
    for number, values in enumerate(itertools.product(*levels.values())):
        settings = {key.replace("__", "."): value for key, value in zip(levels, values, strict=True)}
        write_run(root, settings, [0.1 + number / 100], keys=keys)


def test_a_sweep_ends_in_the_table_that_pandas_and_scipy_give(cli, tmp_path):
    grid = "algo=fedavg,scaffold partition.alpha=0.1,1 optimizer.lr=0.03,0.1,0.3 seed=0,1,2"
    code, output, _ = cli(f"-m {grid} {QUICK} rounds=2 hydra.sweep.dir=study")
    assert code == 0 and re.search("Method +α = 0.1 +α = 1\n", output)
    cell = ["algo", "partition.alpha"]
    runs = load_results("study")
    means = runs.groupby([*cell, "optimizer.lr"], as_index=False)["val/accuracy"].mean()
    tuned = means.loc[means.groupby(cell)["val/accuracy"].idxmax(), [*cell, "optimizer.lr"]]
    scores = runs.merge(tuned).pivot(index="seed", columns=cell, values="test/accuracy")

    table = pd.read_csv("study/table.csv")
    pd.testing.assert_frame_equal(table, load_table("study"))
    assert table[tuned.columns].to_numpy().tolist() == tuned.to_numpy().tolist() and len(table) == 4
    table = table.set_index(cell)
    np.testing.assert_allclose(table["test_mean"], scores.mean()[table.index])
    np.testing.assert_allclose(table["test_std"], scores.std()[table.index])
    for alpha in (0.1, 1):
        ours, theirs = scores["scaffold", alpha], scores["fedavg", alpha]
        test = stats.ttest_rel(ours, theirs)
        found = table.loc[("scaffold", alpha), ["diff_mean", "diff_low", "diff_high", "p_value"]].tolist()
        assert found == pytest.approx([(ours - theirs).mean(), *test.confidence_interval(), test.pvalue])
    smaller, larger = sorted(table["p_value"].dropna())
    assert sorted(table["p_holm"].dropna()) == pytest.approx([min(1, 2 * smaller), min(1, max(2 * smaller, larger))])
    assert table.loc["fedavg", ["diff_mean", "p_value"]].isna().all(axis=None)
    assert pd.read_csv("study/summary.csv")["winner"].sum() == table["winner"].sum()
    assert table["best"].equals(table["winner"])
    assert table["best"].equals(table["test_mean"] == table.groupby("partition.alpha")["test_mean"].transform("max"))


def test_changing_the_test_labels_changes_no_tuned_value(cli):
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    np.savez("train.npz", x=x[:300], y=x[:300].argmax(1))
    for name, y in (("true", x[300:].argmax(1)), ("wrong", x[300:].argmin(1))):
        np.savez(f"{name}.npz", x=x[300:], y=y)
        data = f"data=arrays data.path=train.npz data.test_path={name}.npz partition.clients=4"
        cli(f"-m {data} rounds=4 algo=fedavg,scaffold optimizer.lr=0.0001,0.3 hydra.sweep.dir={name}")
    true, wrong = load_table("true"), load_table("wrong")
    chosen = ["optimizer.lr", "val_mean"]
    pd.testing.assert_frame_equal(true[chosen], wrong[chosen])
    assert true["optimizer.lr"].tolist() == [0.3, 0.3]
    by_test = pd.read_csv("wrong/summary.csv").sort_values("test_mean").groupby("algo")["optimizer.lr"].last()
    assert by_test.tolist() == [0.0001, 0.0001]  # Tuning on the wrong labels would have chosen otherwise.


def test_holm_matches_a_family_worked_by_hand():
    # In order: 4 × 0.01; 3 × 0.03; 2 × 0.04, raised to the one before; 1 × 0.6.
    assert holm([0.04, 0.6, 0.01, 0.03]) == pytest.approx([0.09, 0.6, 0.04, 0.09])
    assert holm([0.7, 0.8]) == [1, 1] and holm([]) == []


def test_pairs_are_the_seeds_that_both_finished(tmp_path):
    write_seeds(tmp_path, AVG, 0.5, [0.5, 0.6, 0.7, 0.1])
    for seed, score in ((2, 0.9), (0, 0.6), (1, 0.65), (7, 0.0)):
        write_run(tmp_path, PROX | {"seed": seed}, [0.9], [score])
    write_run(tmp_path, PROX | {"seed": 3}, [0.9], [0.0], status="failed")
    first, second = load_table(tmp_path).to_dict("records")
    test = stats.ttest_rel([0.6, 0.65, 0.9], [0.5, 0.6, 0.7])
    assert (second["paired_seeds"], second["seeds"], second["lost_seeds"]) == (3, 4, 1)
    assert [second["p_value"], second["diff_low"]] == pytest.approx([test.pvalue, test.confidence_interval().low])
    assert (first["winner"], first["best"], second["winner"], second["best"]) == (True, True, False, False)
    assert "‡ FedProx cannot win: 1 of 5 seeds failed." in text_of(tmp_path)
    assert "not all run with the same seeds" in text_of(tmp_path)


@pytest.mark.parametrize(
    ("ours", "warning"),
    [([0.4], "Too few seeds"), ([0.1, 0.2, 0.7], "same difference"), ([0.2, 0.3, 0.8], "same difference")],
)
def test_one_seed_or_equal_differences_give_no_test(tmp_path, ours, warning):
    write_seeds(tmp_path, AVG, 0.5, [0.1, 0.2, 0.7])
    write_seeds(tmp_path, PROX, 0.5, ours)
    cell = load_table(tmp_path).iloc[1]
    assert cell["diff_mean"] == pytest.approx(ours[0] - 0.1) and warning in text_of(tmp_path)
    assert cell[["diff_low", "diff_high", "p_value", "p_holm"]].isna().all()


def test_a_lead_is_doubted_only_without_significance(tmp_path):
    for name, ours in (("clear", [0.8, 0.81, 0.8]), ("noisy", [0.4, 0.9, 0.5])):
        write_seeds(tmp_path / name, AVG, 0.5, [0.5, 0.5, 0.5])
        write_seeds(tmp_path / name, PROX, 0.5, ours)
    assert caveats(table_of(tmp_path / "clear")) == []
    assert "The lead of FedProx over the baseline is not significant" in text_of(tmp_path / "noisy")


def test_a_lower_loss_is_tuned_for_and_bold(tmp_path):
    for algo, rate, val, test in (("a", 1, 2.0, 1.0), ("a", 2, 1.0, 3.0), ("b", 1, 1.5, 2.0), ("b", 2, 4.0, 0.1)):
        write_run(tmp_path, {"algo": algo, "optimizer.lr": rate}, [val], [test], metric="loss")
    found = load_table(tmp_path)[["optimizer.lr", "best", "winner"]].to_numpy().tolist()
    assert found == [[2, False, False], [1, True, True]] and load_table(tmp_path)["diff_mean"][1] == -1
    assert "loss (lower is better)" in text_of(tmp_path)


@pytest.mark.parametrize(("scores", "side"), [((9, 5, 1), "lower"), ((1, 5, 9), "upper"), ((1, 9, 5), None)])
@pytest.mark.parametrize("methods", [[{}], [AVG, PROX]])
def test_a_best_value_at_the_edge_of_its_grid_is_pointed_out(tmp_path, scores, side, methods):
    for method in methods:
        for rate, score in zip((0.01, 0.1, 1), scores, strict=True):
            write_run(tmp_path, method | {"optimizer.lr": rate}, [score / 10])
    edges = [each.fact.partition(" edge")[0].split()[-1] for each in caveats(table_of(tmp_path)) if "edge" in each.fact]
    assert edges == ([side] if side else [])


@pytest.mark.parametrize("flaw", [{"inactive": "No pseudo-label was kept."}, {"status": "diverged"}])
def test_tuning_passes_over_a_flawed_setting_and_says_so(tmp_path, flaw):
    write_seeds(tmp_path, AVG | {"algo.t": 1}, 0.5, [0.5, 0.5])
    write_run(tmp_path, AVG | {"algo.t": 2}, [0.9])
    write_run(tmp_path, AVG | {"algo.t": 2, "seed": 1}, [0.9], **flaw)
    assert load_table(tmp_path)["algo.t"].tolist() == [1] and "ignored a better" in text_of(tmp_path)


def test_an_inactive_cell_is_marked_in_every_format_and_not_crowned(tmp_path):
    write_run(tmp_path, {"algo.temperature": 1}, [0.5])
    write_run(tmp_path, {"algo.temperature": 2}, [0.9], inactive="No pseudo-label was kept.")
    text, table = report(tmp_path)
    assert table["winner"].tolist() == table["best"].tolist() == [True, False]
    assert pd.read_csv(tmp_path / "summary.csv")["winner"].tolist() == [True, False]
    assert table["inactive"].fillna("").tolist() == ["", "No pseudo-label was kept."]
    assert [text for _, text in plan_figures(table_of(tmp_path))[1].ticks] == ["1", "2†"]
    for content in (text, *((tmp_path / name).read_text() for name in ("table.md", "table.tex", "report.html"))):
        assert "90.00 †" in content.replace(r"$^\dagger$", "†") and "No pseudo-label was kept." in content


def test_personal_models_meet_the_fine_tuned_score(tmp_path):
    for rate, val, tuned_val, tuned_test in ((1, 0.6, 0.7, 0.71), (2, 0.5, 0.8, 0.85)):
        more = {"val/finetuned/accuracy": [tuned_val], "test/finetuned/accuracy": [tuned_test]}
        write_run(tmp_path, AVG | {"optimizer.lr": rate}, [val], more=more)
    assert load_table(tmp_path, rows="algo")[["optimizer.lr", "test_mean"]].to_numpy().tolist() == [[1, 0.6]]
    write_run(tmp_path, {"algo": "ditto", "optimizer.lr": 1}, [0.75], metric="personal/accuracy")
    table = load_table(tmp_path)
    assert table["metric"].tolist() == ["finetuned/accuracy", "personal/accuracy"] and table["optimizer.lr"][0] == 2
    assert table["diff_mean"][1] == pytest.approx(-0.1) and table["winner"].tolist() == [True, False]
    text = text_of(tmp_path)
    assert "85.00 (fine-tuned)" in text and "75.00 (personal)" in text and "eval.finetune_steps" not in text
    write_run(tmp_path, PROX | {"optimizer.lr": 1})
    assert "Set eval.finetune_steps" in text_of(tmp_path)


def test_personal_models_can_be_set_apart(tmp_path):
    tuning = {"eval.finetune_steps": 5}
    for rate, val, tuned_val, tuned_test in ((1, 0.6, 0.7, 0.71), (2, 0.5, 0.8, 0.85)):
        more = {"val/finetuned/accuracy": [tuned_val], "test/finetuned/accuracy": [tuned_test]}
        write_run(tmp_path, AVG | tuning | {"optimizer.lr": rate}, [val], more=more, keys=["algo", "optimizer.lr"])
    assert "scored" not in load_table(tmp_path, personal_apart=True)
    for rate, result in ((1, {"metric": "personal/accuracy"}), (2, {"status": "diverged"})):
        settings = {"algo": "ditto", "optimizer.lr": rate} | tuning
        write_run(tmp_path, settings, [0.9], keys=["algo", "optimizer.lr"], **result)
    text, table = report(tmp_path, personal_apart=True)
    assert table[["algo", "scored", "optimizer.lr", "test_mean", "winner"]].to_numpy().tolist() == [
        ["fedavg", "global", 1, 0.6, True],
        ["fedavg", "personal", 2, 0.85, False],
        ["ditto", "personal", 1, 0.9, True],
    ]
    assert table["diff_mean"][2] == pytest.approx(0.05) and "left out" not in text


def test_without_validation_nothing_is_tuned(tmp_path):
    for algo in (AVG, PROX):
        for rate in (1, 2):
            write_run(tmp_path, algo | {"optimizer.lr": rate}, None, [rate / 4])
    assert len(load_table(tmp_path)) == 4 and not load_table(tmp_path)["winner"].any()
    assert "rows instead of tuned, because there is no validation score" in text_of(tmp_path)


@pytest.mark.parametrize(
    ("wishes", "rows", "columns", "tuned"),
    [
        ({}, "algo aggregator", "partition.alpha model", "optimizer.lr"),
        ({"rows": "algo"}, "algo", "partition.alpha model", "aggregator optimizer.lr"),
        ({"rows": ["model", "algo"]}, "model algo", "partition.alpha", "aggregator optimizer.lr"),
        ({"columns": "partition.alpha"}, "algo aggregator", "partition.alpha", "model optimizer.lr"),
        ({"columns": "algo,model"}, "aggregator", "algo model partition.alpha", "optimizer.lr"),
    ],
)
def test_keys_take_their_roles_unless_they_are_placed(tmp_path, wishes, rows, columns, tuned):
    levels = {"algo": ["a", "b"], "aggregator": ["m", "n"], "partition__alpha": [0.1, 1.0], "model": ["x", "y"]}
    write_grid(tmp_path, **levels, optimizer__lr=[0.1, 1.0])
    layout = table_of(tmp_path, **wishes).layout
    assert (layout.rows, layout.columns, layout.tuned) == (rows.split(), columns.split(), tuned.split())


@pytest.mark.parametrize("baseline", ["algo=b,algo.mu=1", ["algo=b", "algo.mu=1e0"], {"algo": "b", "algo.mu": 1}])
def test_the_baseline_can_be_named_in_several_ways(tmp_path, baseline):
    write_grid(tmp_path, algo=["a", "b"], algo__mu=[0.1, 1.0])
    table = load_table(tmp_path, rows="algo,algo.mu", baseline=baseline)
    assert table["diff_mean"].fillna(9).tolist() == pytest.approx([-0.03, -0.02, -0.01, 9])
    assert load_table(tmp_path, baseline="b")["baseline"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"rows": "alg"}, "not swept. Did you mean 'algo'"),
        ({"columns": "seed"}, "cannot be seeds"),
        ({"rows": "algo", "columns": ["algo"]}, "named twice"),
        ({"baseline": "optimizer.lr=0.1"}, "no key of the rows"),
        ({"baseline": "algo=c"}, "Choose from: algo=a; algo=b."),
    ],
)
def test_a_wrong_wish_is_refused_before_a_sweep_as_after_it(tmp_path, wishes, message):
    write_grid(tmp_path, algo=["a", "b"], optimizer__lr=[0.1, 1.0])
    swept = ["algo", "optimizer.lr", "seed"]
    jobs = [run.settings for run in read_runs([tmp_path])]
    check_report(swept, rows="optimizer.lr", columns="algo", baseline="optimizer.lr=1", jobs=jobs)
    with pytest.raises(InputError, match=message):
        check_report(swept, **wishes, jobs=jobs)
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, **wishes)


def test_loose_runs_are_never_compared_across_conditions(tmp_path):
    for algo, alpha, rate in (("a", 0.1, 1), ("a", 0.1, 2), ("b", 0.1, 3), ("b", 1.0, 4)):
        write_run(tmp_path, {"algo": algo, "partition.alpha": alpha, "optimizer.lr": rate}, [rate / 10], keys=[])
    found = load_table(tmp_path)[["algo", "partition.alpha", "optimizer.lr", "paired_seeds"]].fillna(0)
    assert found.to_numpy().tolist() == [["a", 0.1, 2, 0], ["b", 0.1, 3, 1], ["b", 1.0, 4, 0]]
    assert "The baseline a has no run under partition.alpha = 1." in text_of(tmp_path)


def test_stored_report_keys_apply_and_an_idle_key_is_left_out(cli):
    grid = "algo=fedavg,centralized faults.fraction=0.1,0.2 scheduler=regime_steady,none optimizer.lr=0.01,0.02"
    layout = "report.rows=[algo,scheduler] report.baseline={algo:centralized}"
    assert cli("-m", grid, layout, "model=linear local.batch_size=200 rounds=1 hydra.sweep.dir=s")[0] == 0
    table = load_table("s")
    assert table["faults.fraction"].tolist() == [0.1, 0.2] * 4  # Centralized training stands in both columns.
    assert table["optimizer.lr"].isna().tolist() == (table["scheduler"] == "regime_steady").tolist()
    assert table.index[table["baseline"]].tolist() == [4, 5]
    assert len(load_table("s", rows="algo")) == 4
    assert "own report keys do not fit" in text_of(next(iter(load_results("s")["folder"])))


def test_the_stored_sweep_gets_a_table_and_keeps_its_summary(tmp_path):
    stored = ROOT / "tests/fixtures/format_1/sweep"
    copy = shutil.copytree(stored, tmp_path / "sweep")
    _, table = report(copy, round="best")
    assert table[["algo", "test_mean"]].to_numpy().tolist() == [["fedavg", 0.5], ["scaffold", 0.5]]
    summaries = (pd.read_csv(each / "summary.csv").drop(columns="winner") for each in (copy, stored))
    pd.testing.assert_frame_equal(*summaries)


def test_a_search_with_a_refused_trial_has_one_column_and_one_line(tmp_path):
    searched = ["optimizer.lr", "algo.mu", "seed"]
    others = {"algo": "fedprox", "data": "digits"}
    for trial in range(1, 15):
        write_run(tmp_path, others | {"optimizer.lr": 2.0**-trial, "algo.mu": trial / 7}, [trial / 20], keys=searched)
    write_run(tmp_path, {"optimizer.lr": "0.3", "algo.mu": "-1"}, keys=searched, status="failed", error="below 0")
    table = table_of(tmp_path)
    assert (table.layout.rows, table.layout.columns, len(table.rows)) == (searched[:2], [], 15)
    figures = {figure.file: figure for figure in plan_figures(table)}
    assert [len(series.x) for series in figures["score_by_algo.mu"].panels[""]] == [14, 14]  # test and validation
    assert len(figures["curves"].labels) == 10
