"""An author shapes the table: its metrics, names, percentages and averages."""

import re
from pathlib import Path

import pandas as pd
import pytest

from fl_experiments import InputError, load_table
from fl_experiments.records import claims
from fl_experiments.report import main
from tests.records.made_runs import QUICK, report, write_run

pytestmark = pytest.mark.usefixtures("without_pdfs")


@pytest.fixture
def study(tmp_path):
    """Two methods by two skews. FedProx has the better accuracy, and FedAvg the better F1 and the lower error."""
    for algo, gain in (("fedavg", 0.0), ("fedprox", 0.1)):
        for alpha in (0.1, 1.0):
            for seed in (0, 1):
                score = 0.5 + gain + alpha / 10 + seed / 50
                more = {"test/macro_f1": [0, 0.9 - score], "test/error": [0, 10 * score], "test/odd": [0, score]}
                more |= {"bytes/up": [1e6, 2e6], "bytes/down": [2e6, 4e6]}
                settings = {"algo": algo, "partition": "dirichlet", "partition.alpha": alpha, "seed": seed}
                directions = {"test/macro_f1": "max", "test/error": "min"}
                keys = ["algo", "partition.alpha"]
                write_run(tmp_path, settings, [0.1, score], more=more, keys=keys, directions=directions)
    return tmp_path


def test_metrics_and_costs_stand_side_by_side(study):
    _, table = report(study, metrics="accuracy,macro_f1,error,bytes,rounds_to_target", target=0.55)
    assert table["macro_f1_mean"].tolist() == pytest.approx((0.9 - table["test_mean"]).tolist())
    assert table["bytes_mean"].tolist() == [6e6] * 4 and table["seeds_at_target"].tolist() == [0, 2, 2, 2]
    latex = (study / "table.tex").read_text()
    assert r"\multicolumn{5}{c}{$\alpha$ = 0.1}" in latex and r"Macro F1 (\%)" in latex
    row = r"FedProx & \textbf{62.00 $\pm$ 1.41} & 28.00 $\pm$ 1.41 & 6.2000 $\pm$ 0.1414 & 6 MB & 2.0 (2/2) &"
    assert row in latex


@pytest.mark.parametrize(("metric", "best"), [("macro_f1", "fedavg"), ("test/error", "fedavg"), ("odd", None)])
def test_another_metric_is_compared_in_its_own_direction(study, metric, best):
    table = load_table(study, metrics=metric)
    assert set(table["metric"]) == {metric.removeprefix("test/")}
    assert table["algo"][table["best"]].tolist() == ([best, best] if best else [])


def test_a_metric_that_no_run_has_is_refused(study):
    with pytest.raises(InputError, match="Did you mean 'macro_f1'"):
        load_table(study, metrics="macro_f")
    with pytest.raises(InputError, match="must be last, best"):
        load_table(study, round="final")


def test_flags_set_names_fractions_and_the_average(study, capsys):
    names = ["--names", "fedprox=Ours & more", "--names", "partition.alpha=β", "--names", "fedprix=x"]
    names += ["--names", "alfa=y", "--names", "moo=z"]
    assert main([str(study), *names, "--no-percent", "--average"]) == 0
    assert re.findall(r"report.names has '(\w+)'", capsys.readouterr().out) == ["fedprix", "alfa", "moo"]
    assert "| Method | β = 0.1 | β = 1 | Average |" in (study / "table.md").read_text()
    assert r"Ours \& more & \textbf{0.6200 $\pm$ 0.0141}" in (study / "table.tex").read_text()
    assert r"& \textbf{0.6650 $\pm$ 0.0141} \\" in (study / "table.tex").read_text()
    assert pd.read_csv(study / "table.csv")["algo"].tolist() == ["fedavg"] * 2 + ["fedprox"] * 2


def test_an_options_file_declares_its_names_and_the_config_overrides_them(cli):
    Path("mine/algo").mkdir(parents=True)
    Path("mine/algo/ours.yaml").write_text("# name: FedÖurs\n# symbols: {mu: κ}\ndefaults: [fedprox]\n", "utf-8")
    keys = "algo=fedavg,ours algo.mu=0.1,1 rounds=1 report.names={fedavg:Plain,optimizer.lr:rate} optimizer.lr=0.1,0.2"
    assert cli("--config-dir mine -m", keys, QUICK, "hydra.sweep.dir=s")[0] == 0
    Path("mine").rename("gone")
    output = cli("s", main=main)[1]
    assert "FedÖurs" in output and "Plain" in output and "validation data: κ, rate." in output


def test_a_running_sweep_is_drawn_so_far_and_gives_no_score(tmp_path):
    folders = [write_run(tmp_path, {"algo": algo}, [0.1, 0.2, 0.3], status="interrupted") for algo in "ab"]
    with claims.lock(folders[0]):
        text, table = report(tmp_path)
    assert "running at round 3" in text and "stopped at round 3" in text and "provisional" in text
    assert table["test_mean"].isna().all() and (tmp_path / "figures/curves.pdf").exists()
    assert pd.read_csv(tmp_path / "summary.csv")[["running", "interrupted"]].to_numpy().tolist() == [[1, 0], [0, 1]]
