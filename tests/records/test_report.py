import json
import re

import pytest

from fl_experiments.app.results import read_runs, write_report
from fl_experiments.records.report.charts import mean_curve
from fl_experiments.records.report.summary import summarise
from fl_experiments.report import main


def write_run(root, settings, scores=(0.5, 0.75), per_round=None, **result):
    """A finished run with these accuracies; each metric in `per_round` grows by that much a round."""
    index = len(list(root.glob("job*")))
    history = [
        {"round": number, "train/loss": 1 - score, "val/accuracy": score, "test/accuracy": score / 2}
        | {name: step * number for name, step in (per_round or {}).items()}
        for number, score in enumerate(scores, 1)
    ]
    last = history[-1] if history else {"test/accuracy": 0.1}
    result = {
        "format": 1,
        "status": "finished",
        "settings": settings,
        "metrics": last,
        "best": {"metrics": last},
        "select": {"metric": "val/accuracy", "mode": "max"},
        "sweep": {"index": index, "keys": list(settings)},
    } | result
    folder = root / f"job{index}"
    folder.mkdir()
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))


def page(root):
    write_report([root], root)
    return (root / "report.html").read_text(encoding="utf-8")


def captions(html):
    return re.findall("<figcaption>(.*?)<", html)


def test_the_command_writes_both_files_and_names_the_winner(tmp_path, capsys):
    write_run(tmp_path, {"mu": 0}, [0.5], {"bytes/up": 8})
    write_run(tmp_path, {"mu": 1}, [0.75], {"bytes/up": 8})
    assert main([str(tmp_path)]) == 0
    assert "Winner: #2 mu=1, with val/accuracy 0.7500 and test/accuracy 0.3750." in capsys.readouterr().out
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert captions(html) == ["Validation accuracy", "Test accuracy", "Training loss"]
    assert "Heat map" not in html
    assert (tmp_path / "summary.csv").read_text().startswith("setting,mu,finished,")


def test_output_and_target_can_be_given(tmp_path):
    write_run(tmp_path, {"mu": 0}, [])
    write_run(tmp_path, {"mu": 1})
    assert main([str(tmp_path / "job0"), "--output", str(tmp_path / "a/b"), "--target", "0.6", str(tmp_path)]) == 0
    assert ",0.6,2.0,,1," in (tmp_path / "a/b/summary.csv").read_text()


def test_errors_are_one_line(tmp_path, capsys):
    assert main([str(tmp_path / "missing")]) == 2
    write_run(tmp_path, {"mu": 0}, [])
    assert main([str(tmp_path), "--output", str(tmp_path / "job0" / "result.json")]) == 1
    missing, unwritable = capsys.readouterr().err.splitlines()
    assert "is not a folder" in missing
    assert "Cannot write" in unwritable


def test_a_curve_covers_the_rounds_that_all_finished_seeds_have(tmp_path):
    write_run(tmp_path, {"seed": 0}, [0.1, 0.5, 0.9])
    write_run(tmp_path, {"seed": 1}, [0.3, 0.5])
    write_run(tmp_path, {"seed": 2}, [0.0], status="diverged")
    curve = mean_curve(summarise(read_runs([tmp_path])).settings[0], "round", "val/accuracy")
    assert [*curve.x, *curve.mean, *curve.std] == pytest.approx([1, 2, 0.2, 0.5, 0.02**0.5, 0])


def test_costs_that_vary_get_a_chart(tmp_path):
    write_run(tmp_path, {"noise": 0}, per_round={"bytes/up": 1000})
    write_run(tmp_path, {"noise": 1}, per_round={"bytes/up": 10, "privacy/epsilon": 0.5})
    assert captions(page(tmp_path))[3:] == ["Test accuracy against bytes sent", "Test accuracy against ε"]


def test_the_heat_map_takes_the_two_richest_keys_and_the_best_of_the_rest(tmp_path):
    for a in range(3):
        for b in range(2):
            for c in range(3):
                write_run(tmp_path, {"a": a, "b": b, "c": c}, [0.1 * a + 0.01 * c + 0.5 * b])
    heat_map = page(tmp_path).split("Heat map: a by c")[1].split("</table>")[0]
    assert "over b, a cell shows the best on validation data" in heat_map
    assert re.findall(r">0\.(\d\d)00<small>", heat_map) == ["50", "51", "52", "60", "61", "62", "70", "71", "72"]


def test_the_page_keeps_text_as_text_and_loads_nothing(tmp_path):
    text = '_$\\frac$ "><script>x</script>'
    write_run(tmp_path, {text: text, "mu": 0})
    write_run(tmp_path, {text: "y" * 300, "mu": 1})
    write_run(tmp_path, {text: "z", "mu": 1}, status="failed", error="<img src=x>", metrics=None, best=None)
    html = page(tmp_path)
    assert "_$\\frac$ &quot;&gt;&lt;script&gt;" in html
    assert "<pre>&lt;img src=x&gt;</pre>" in html
    assert "y" * 300 in html
    assert not re.search(r'<script|<img|<link|@import|href="[^#]|url\([^#]', html)


def test_a_run_with_no_result_still_gives_a_page(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert "Because no run finished" in page(tmp_path)
