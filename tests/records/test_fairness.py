"""Only like is compared with like, and a score is that of the saved model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from fl_experiments import load_metrics, load_model, load_results, load_table, run, sweep
from tests.helpers import EXACT, result_of, trainer
from tests.records.made_runs import QUICK, report, write_run, write_seeds

pytestmark = pytest.mark.usefixtures("without_pdfs")

FORMS = ("table.md", "table.tex", "report.html")


def typeset(folder):
    """Each form of the table, without LaTeX's comments and math."""
    texts = [(Path(folder) / name).read_text() for name in FORMS]
    texts[1] = "\n".join(line for line in texts[1].splitlines() if not line.startswith("%"))
    return [text.replace(r"$\varepsilon$", "ε").replace(r"\%", "%") for text in texts]


def assert_not_compared(table):
    assert table[["diff_mean", "p_value", "p_holm"]].isna().all(axis=None)
    assert not table[["best", "winner"]].any(axis=None)


def test_a_global_method_beside_a_personal_one_is_fine_tuned(cli):
    assert cli(QUICK, "-m algo=fedavg,local partition.alpha=0.05 seed=0,1,2 rounds=2 hydra.sweep.dir=s")[0] == 0
    runs = load_results("s").set_index(["algo", "seed"])
    table = load_table("s")
    test = stats.ttest_rel(runs.loc["local", "test/personal/accuracy"], runs.loc["fedavg", "test/finetuned/accuracy"])
    assert table["metric"].tolist() == ["finetuned/accuracy", "personal/accuracy"]
    assert table["p_value"][1] == pytest.approx(test.pvalue)
    assert all("(fine-tuned)" in text and "also differ" not in text for text in typeset("s"))


def test_without_fine_tuning_they_are_not_compared(cli):
    cli(QUICK, "-m algo=fedavg,local eval.finetune_steps=0 seed=0,1 rounds=1 hydra.sweep.dir=s")
    assert_not_compared(load_table("s"))
    assert all("partly by personal and partly by global" in text for text in typeset("s"))


def test_all_methods_get_the_labels_of_the_semi_supervised_one(cli):
    cli("-m algo=fedavg,fedlabels rounds=1 hydra.sweep.dir=s")
    assert load_results("s")["data.labelled_fraction"].tolist() == [0.2, 0.2]
    assert len({result_of(Path(folder))["fingerprint"] for folder in load_results("s")["folder"]}) == 1
    for algo in ("fedavg", "fedlabels"):
        run(f"algo={algo}", "rounds=1", folder=f"loose/{algo}", quiet=True)
    assert load_table("loose")["diff_mean"].isna().all()


def test_unequal_uploads_are_shown_and_not_compared(cli):
    cli(QUICK, "-m algo=fedavg,fedasync,fedbuff algo.buffer=10 seed=0,1 rounds=3 hydra.sweep.dir=s")
    table = load_table("s").set_index("algo")
    assert table["paired_seeds"].fillna(0).to_dict() == {"fedavg": 0, "fedasync": 0, "fedbuff": 2}
    assert not table["best"].any() and all("(3 uploads)" in text and "(30 uploads)" in text for text in typeset("s"))
    for keys in ("algo=fedavg rounds=1", "algo=fedasync rounds=10"):
        cli(QUICK, f"-m {keys} eval.every=10 seed=0,1 report.columns=[] hydra.sweep.dir=even")
    assert load_table("even")["paired_seeds"][1] == 2
    cli(QUICK, "-m algo=fedavg,fedbuff algo.buffer=2,10 rounds=1 hydra.sweep.dir=tuned")
    assert load_table("tuned")["algo.buffer"].fillna(0).tolist() == [0, 2, 10]


def test_tuning_does_not_buy_accuracy_with_epsilon(cli):
    grid = "algo=fedavg,fedprox local.epochs=1,3 optimizer.lr=0.1,0.3"
    cli("-m", grid, "privacy=example privacy.noise=1 model=linear local.batch_size=32 rounds=1 hydra.sweep.dir=s")
    table = load_table("s")
    spent = load_results("s").groupby(["algo", "local.epochs"])["privacy/epsilon"].max()
    assert table["epsilon"].tolist() == pytest.approx(spent.tolist()) and len(table) == 4
    assert table["diff_mean"].notna().tolist() == [False, False, True, False] and not table["best"].any()
    for text in typeset("s"):
        shown = {float(each.partition(")")[0]) for each in text.split("(ε = ")[1:]}
        for printed, exact in zip(sorted(shown), spent["fedavg"], strict=True):
            assert 0 <= printed - exact < 0.01 * printed


def test_methods_within_one_budget_are_compared(tmp_path):
    for algo, spent, scores in (("a", 2.9, [0.5, 0.6]), ("b", 3.0, [0.7, 0.9])):
        write_seeds(tmp_path, {"algo": algo, "privacy.epsilon": 3}, 0.5, scores, more={"privacy/epsilon": [spent]})
    assert load_table(tmp_path)["diff_mean"][1] == pytest.approx(0.25)


def test_a_setting_that_diverged_has_no_mean(tmp_path):
    write_seeds(tmp_path, {"algo": "a"}, 0.5, [0.5, 0.6, 0.4, 0.5])
    for seed in range(4):
        status = "diverged" if seed < 2 else "finished"
        write_run(tmp_path, {"algo": "b", "seed": seed}, [0.9 + seed / 100], status=status)
    text, table = report(tmp_path)
    assert table.loc[1, ["val_mean", "test_mean", "diff_mean", "p_value"]].isna().all() and table["diverged"][1] == 2
    assert all("diverged (2/4)" in each and "92.50" not in each for each in (text, *typeset(tmp_path)[:2]))


@pytest.mark.parametrize("round", ["last", "best", 3])
def test_each_round_tunes_and_scores_as_pandas_does(round, tmp_path):
    rng = np.random.default_rng(0)
    for algo in "ab":
        for rate in (1, 2, 3):
            for seed in range(3):
                write_run(tmp_path, {"algo": algo, "optimizer.lr": rate, "seed": seed}, *rng.random((2, 6)).tolist())
    rounds = load_metrics(tmp_path).merge(load_results(tmp_path)[["folder", "algo", "optimizer.lr"]])
    by_run = rounds.groupby("folder")
    kept = {"last": by_run.tail(1), "best": rounds.loc[by_run["val/accuracy"].idxmax()], 3: by_run.tail(3)}[round]
    means = kept.groupby(["algo", "optimizer.lr"], as_index=False)[["val/accuracy", "test/accuracy"]].mean()
    expected = means.loc[means.groupby("algo")["val/accuracy"].idxmax()]
    found = load_table(tmp_path, round=None if round == "last" else round)
    np.testing.assert_allclose(found[["optimizer.lr", "val_mean", "test_mean"]], expected.iloc[:, 1:])


@pytest.mark.parametrize("algo", ["fedavg", "ditto", "centralized"])
def test_a_run_that_loses_patience_saves_and_reports_its_best(algo, tmp_path):
    small = "model.hidden=[16] partition.clients=4 local.batch_size=50"
    keys = f"{EXACT} {small} algo={algo} optimizer.lr=1 client_state.memory_mb=0"
    stopped = run(*keys.split(), "select.patience=2", folder=tmp_path / "stopped", quiet=True)
    best = stopped.result["best"]["round"]
    short = run(*keys.split(), f"rounds={best}", folder=tmp_path / "short", quiet=True)
    again = run(*keys.split(), "select.patience=2", folder=tmp_path / "stopped", quiet=True)
    assert stopped.result["rounds"] == best + 2
    for model in (stopped.model, again.model, load_model(stopped.folder)):
        torch.testing.assert_close(model.state_dict(), short.model.state_dict(), rtol=0, atol=0)
    if algo == "ditto":
        torch.testing.assert_close(*(load_model(each.folder, client=3).state_dict() for each in (stopped, short)))
    assert load_table(stopped.folder)["test_mean"][0] == load_table(short.folder)["test_mean"][0]
    assert (stopped.folder / "clients.csv").read_text() == (short.folder / "clients.csv").read_text()
    assert stopped.metrics.get("bytes/up", 1) > short.metrics.get("bytes/up", 0)


def test_each_domain_is_left_out_in_turn_and_scored(cli):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"]).assign(site=["x", "y, z", "odd"] * 80)
    rows.assign(y=(rows["a"] > 0) ^ (rows["site"] == "odd")).to_csv("t.csv", index=False)
    data = "data=table data.path=t.csv data.label=y data.client=site model=linear"
    assert "Add -m" in cli(data, "data.holdout_clients=each")[2]
    grid = "data.holdout_clients=each algo=fedavg,fedprox seed=0,1"
    code, output, _ = cli("-m", data, grid, "rounds=5 eval.every=5 hydra.sweep.dir=s")
    runs = load_results("s").assign(site=lambda frame: frame["data.holdout_clients"].str[0])
    table = load_table("s").assign(site=lambda frame: frame["data.holdout_clients"].str[1:-1])
    table = table.set_index(["algo", "site"])
    expected = runs.groupby(["algo", "site"])["holdout/accuracy"].mean()
    assert code == 0 and len(table) == 6 and table["test_mean"].to_dict() == pytest.approx(expected.to_dict())
    assert table.loc[("fedavg", "odd"), "test_mean"] < 0.2 and "left-out clients" in output
    by_seed = runs.groupby(["algo", "seed"])["holdout/accuracy"].mean()["fedavg"]
    average = table.loc[("fedavg", "x"), ["average_mean", "average_std"]].tolist()
    assert average == pytest.approx([by_seed.mean(), by_seed.std()])


def test_a_warning_about_the_data_is_shown_once_and_logged_by_each_job(cli):
    rng = np.random.default_rng(0)
    pd.DataFrame({"a": rng.normal(size=99), "nothing": None, "y": rng.integers(0, 2, 99)}).to_csv("t.csv", index=False)
    data = "data=table data.path=t.csv data.label=y partition.clients=2"
    _, output, _ = cli(data, "-m seed=0,1,2 rounds=1 hydra.sweep.dir=s")
    assert output.count("'nothing' is empty") == 1 and "In 3 of the 3 jobs" in output
    assert [log.read_text().count("'nothing' is empty") for log in Path("s").glob("*/run.log")] == [1, 1, 1]
    assert "&#39;nothing&#39; is empty" in Path("s/report.html").read_text()


def test_a_run_records_the_uploads_that_its_server_asks_for():
    asked = [
        trainer(keys).remarks()["uploads_per_round"] for keys in ("clients_per_round=99", "algo=fedbuff algo.buffer=3")
    ]
    assert asked == [20, 3]


def test_an_interrupted_sweep_compares_nothing(tmp_path):
    def interrupt(round):
        if round.settings["optimizer.lr"] == 0.3:
            raise KeyboardInterrupt

    keys = f"{QUICK} optimizer.lr=0.01,0.3 algo=fedavg,scaffold seed=0,1 rounds=1 hydra.launcher.at_once=1"
    with pytest.raises(KeyboardInterrupt):
        sweep(*keys.split(), folder=tmp_path, callbacks=[interrupt], quiet=True)
    assert_not_compared(load_table(tmp_path))
    assert all("provisional" in text for text in typeset(tmp_path))


def test_a_cell_whose_other_setting_failed_is_marked_and_not_compared(tmp_path):
    for algo, rate, status in (("a", 1, "finished"), ("a", 2, "failed"), ("b", 1, "finished"), ("b", 2, "finished")):
        write_seeds(tmp_path, {"algo": algo, "optimizer.lr": rate}, 0.5, [0.5, 0.6], status=status)
    text, table = report(tmp_path)
    assert_not_compared(table)
    assert text.count("55.00 ± 7.07 ‡") == 1


def test_a_sweep_of_fine_tuning_steps_shows_the_fine_tuned_scores(cli):
    cli("-m eval.finetune_steps=1,5 rounds=1 hydra.sweep.dir=s")
    assert load_table("s")["test_mean"].tolist() == load_results("s")["test/finetuned/accuracy"].tolist()
