"""The report's files: the command, the figures, LaTeX and Markdown, and the page in a browser."""

import re
import shutil
import subprocess

import pandas as pd
import pytest

from fl_experiments.app.results import make_table, read_runs, write_report
from fl_experiments.records import storage
from fl_experiments.records.report.latex import escape
from fl_experiments.records.report.pdf import pdf_bytes
from fl_experiments.records.report.request import TableRequest
from fl_experiments.records.report.writing import plan_figures
from fl_experiments.report import main
from tests.records.made_runs import write_run

HOSTILE = r'_$\frac{$ "></script><img src=x onerror=alert(1)> <b>é中</b> %{x} & #1 | ^~`*' + "\n\\input{nowhere}"
OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


def figures_of(root):
    return {figure.file: figure for figure in plan_figures(make_table(read_runs([root]), TableRequest()))}


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A report whose methods, conditions, tuned keys and messages all hold text that some format would act on."""
    root = tmp_path_factory.mktemp("hostile")
    for number, algo in enumerate(["[a]", HOSTILE[:50], HOSTILE[50:]]):
        for data in ("=1+1", HOSTILE):
            for rate in (1, 2):
                scores = [0.1 * rate, 0.2 + 0.1 * number, 0.5 + 0.1 * number + 0.01 * rate]
                settings = {"algo": algo, "data.name": data, "algo.$<i>_{": rate}
                write_run(root, settings, scores, inactive=HOSTILE if number == 2 else None)
    write_run(root, settings | {"seed": 1}, status="failed", error=HOSTILE, metrics=None, best=None)
    assert "\x1b" not in write_report([root], root)
    return root


def test_the_command_writes_every_file_and_takes_its_flags(tmp_path, capsys):
    for algo, mu, score in (("a", 0, 0.5), ("b", 0, 0.6), ("b", 1, 0.75)):
        write_run(tmp_path, {"algo": algo, "algo.mu": mu}, [0.1, score], [0.1, score / 2])
    output = tmp_path / "a/b"
    flags = f"--output {output} --rows algo --rows algo.mu --baseline algo=b --target 0.6"
    assert main([str(tmp_path / "job000"), *flags.split(), str(tmp_path)]) == 0
    assert "Winner: b, algo.mu = 1." in capsys.readouterr().out
    files = {str(path.relative_to(output)) for path in output.rglob("*.*")}
    figures = {f"figures/{name}.pdf" for name in ("curves", "validation", "score_by_algo.mu")}
    assert files == {"summary.csv", "table.csv", "table.md", "table.tex", "report.html", *figures}
    assert pd.read_csv(output / "table.csv")["baseline"].tolist() == [False, True, False]
    assert pd.read_csv(output / "summary.csv")["seeds_at_target"].tolist() == [0, 1, 1]
    assert "| b | 1 | **37.50** | +7.50 |" in (output / "table.md").read_text()
    assert r"b & 1 & \textbf{37.50} \\" in (output / "table.tex").read_text()


def test_errors_are_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(storage, "PAUSES", ())
    assert main([str(tmp_path / "missing")]) == 2
    write_run(tmp_path, {"mu": 0})
    assert main([str(tmp_path), "--output", str(tmp_path / "job000" / "result.json")]) == 1
    missing, unwritable = capsys.readouterr().err.splitlines()
    assert "is not a folder" in missing and "Cannot write" in unwritable


def test_a_report_replaces_its_own_files_and_no_others(tmp_path, capsys):
    write_run(tmp_path, {"mu": 0})
    second = write_run(tmp_path, {"mu": 1})
    assert main([str(tmp_path)]) == 0
    shutil.copy(tmp_path / "figures/score_by_mu.pdf", tmp_path / "figures/kept.pdf")
    shutil.rmtree(second)
    assert main([str(tmp_path)]) == 0
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"curves", "validation", "kept"}
    (tmp_path / "table.csv").write_text("my,data\n")
    assert main([str(tmp_path)]) == 2 and "not written by a report" in capsys.readouterr().err
    assert (tmp_path / "table.csv").read_text() == "my,data\n"


def test_a_run_with_no_result_still_gives_a_page(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert "No winner: no run finished" in write_report([tmp_path], tmp_path)
    assert "No result.json" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_curve_covers_the_rounds_that_all_finished_seeds_have(tmp_path):
    write_run(tmp_path, {"seed": 0}, [0.1, 0.5, 0.9])
    write_run(tmp_path, {"seed": 1}, [0.3, 0.5])
    write_run(tmp_path, {"seed": 2}, [0.0], status="failed")
    (curve,) = figures_of(tmp_path)["curves"].panels[""]
    assert [*curve.x, *curve.y, *curve.std] == pytest.approx([1, 2, 0.2, 0.5, 0.02**0.5, 0])


def test_each_condition_has_a_panel_of_the_tuned_methods(tmp_path):
    for alpha, scores in ((0.1, (0.6, 0.5)), (1, (0.7, 0.8))):
        for mu, score in zip((0.1, 1), scores, strict=True):
            write_run(tmp_path, {"algo": "b", "algo.mu": mu, "partition.alpha": alpha}, [score], [1 - score])
        write_run(
            tmp_path, {"algo": "a", "partition.alpha": alpha}, [0.25], keys=["algo", "algo.mu", "partition.alpha"]
        )
    figures = figures_of(tmp_path)
    found = {title: [each.y[0] for each in panel] for title, panel in figures["curves"].panels.items()}
    assert found == {
        "partition.alpha = 0.1": pytest.approx([0.4, 0.25]),
        "partition.alpha = 1": pytest.approx([0.2, 0.25]),
    }
    by_mu = [(each.style, each.y) for each in figures["score_by_algo.mu"].panels["partition.alpha = 0.1"]]
    assert by_mu[:3] == [("points", [0.4, 0.5]), ("dotted", [0.6, 0.5]), ("level", [0.25, 0.25])]
    assert figures["score_by_partition.alpha"].panels[""][0].y == pytest.approx([0.4, 0.2])


@pytest.mark.parametrize(
    ("values", "is_log", "places"),
    [
        ([0.5, 1, 2], True, None),
        ([1, 2, 3, 4, 5], False, None),
        ([-1, 1, 100], False, None),
        ([0, 0.1, 0.2], False, None),
        ([0, 0.01, 0.1, 1], True, [0.001, 0.01, 0.1, 1]),
    ],
)
def test_an_axis_is_logarithmic_where_that_fits(tmp_path, values, is_log, places):
    for value in values:
        write_run(tmp_path, {"mu": value})
    figure = figures_of(tmp_path)["score_by_mu"]
    assert figure.log_x == is_log and figure.panels[""][0].x == pytest.approx(places or values)
    assert [text for _, text in figure.ticks] == list(map(str, values))


def test_rates_costs_and_clients_get_figures_where_they_vary(tmp_path):
    for algo, sent in (("a", [1, 2]), ("b", [2, 4])):
        for scheduler, rates in (("steady", [0.1, 0.1]), ("drops", [0.3, 0.01])):
            more = {"train/rate": rates, "train/server_rate": [1, 1], "bytes/up": sent}
            folder = write_run(tmp_path, {"algo": algo, "scheduler": scheduler}, [0.1, 0.2], more=more)
            (folder / "clients.csv").write_text("client,test/accuracy\nx,1.0\ny,\nz,0.2\nw,0.4\n")
    figures = figures_of(tmp_path)
    rates = {title: {each.label: each.y for each in panel} for title, panel in figures["rates"].panels.items()}
    assert rates == {"clients": {"Schedule = steady": [0.1, 0.1], "Schedule = drops": [0.3, 0.01]}}
    assert [each.x for each in figures["bytes"].panels[""]] == [[1, 2], [2, 4]] and "epsilon" not in figures
    assert figures["clients"].panels[""][0].y[::5] == pytest.approx([0.2, 0.3, 0.4, 0.7, 1.0])
    for name in ("rates", "bytes", "clients"):
        assert pdf_bytes(figures[name]).startswith(b"%PDF")


def test_a_figure_with_bands_levels_and_log_axes_always_gives_the_same_pdf(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path, {"algo": "a", "seed": seed}, [900 + seed, 2], metric="loss", keys=["algo", "algo.mu"])
        for mu in (0.01, 1):
            write_run(tmp_path, {"algo": "b", "algo.mu": mu, "seed": seed}, [800, 1 + mu + seed], metric="loss")
    figures = figures_of(tmp_path)
    curves = figures["curves"]
    by_mu = figures["score_by_algo.mu"]
    assert curves.log_y and any(curves.panels[""][0].std)
    assert by_mu.log_x and {series.style for series in by_mu.panels[""]} == {"level", "points", "dotted"}
    assert pdf_bytes(curves) == pdf_bytes(curves) != pdf_bytes(by_mu)


def test_text_stays_text_in_csv_markdown_and_latex(hostile):
    assert pd.read_csv(hostile / "table.csv")["data.name"].tolist()[:2] == ["'=1+1", HOSTILE]
    markdown = (hostile / "table.md").read_text(encoding="utf-8").partition("\n")[2]
    first_table = markdown.split("\n\n")[1].splitlines()
    assert "<" not in markdown and {line.replace(r"\|", "").count("|") for line in first_table} == {4}
    assert escape(r"a_b--\x{é}中%") == r"a\_b-{}-$\backslash$x$\{$\'{e}$\}$(U+4E2D)\%"
    assert (hostile / "figures/score_by_algo.__i___.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
@pytest.mark.parametrize("document", ["table.tex", "paper.tex"])
def test_the_latex_table_compiles_alone_and_inside_a_paper(hostile, tmp_path, document):
    shutil.copy(hostile / "table.tex", tmp_path)
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\typeout{Goes on}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", document]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0 and "Output written" in ended.stdout, ended.stdout[-1500:]
    assert ("Goes on" in ended.stdout) == (document == "paper.tex")
    labels = re.findall(r"newlabel{(.*?)}{{(\d)}", (tmp_path / document).with_suffix(".aux").read_text())
    assert labels == [(f"tab:{hostile.name}", "1"), (f"tab:{hostile.name}:2", "2")]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_hides_zooms_and_reads_values_offline_and_runs_no_users_text(hostile):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE.split())
        page = browser.new_page(offline=True, viewport={"width": 1300, "height": 1600})
        surprises = []
        for event in ("pageerror", "dialog", "console", "request"):
            page.on(event, lambda surprise: surprises.append(surprise))
        page.goto((hostile / "report.html").as_uri())
        lines = page.locator("#curves .js-line")
        plot = page.locator("#curves .plot").first
        expect(lines).to_have_count(6)

        area = plot.locator(".nsewdrag")
        area.scroll_into_view_if_needed()
        box = area.bounding_box()
        left = box["x"]
        middle = box["y"] + box["height"] / 2
        page.mouse.move(left + box["width"] / 2, middle)
        expect(plot.locator(".hoverlayer")).to_contain_text(f"0.3000  {HOSTILE[:50]}")

        def x_range():
            return plot.evaluate("plot => plot.layout.xaxis.range")

        whole = x_range()
        page.mouse.down()
        page.mouse.move(left + box["width"] * 0.9, middle + 2, steps=4)
        page.mouse.up()
        page.wait_for_function("() => document.querySelector('#curves .plot').layout.xaxis.range[0] > 1.9")
        page.locator("#curves .legend input").first.uncheck()
        expect(lines).to_have_count(4)
        assert x_range()[0] > 1.9  # The zoom stays.
        plot.locator("[data-title='Reset axes']").click()
        page.wait_for_function("() => document.querySelector('#curves .plot').layout.xaxis.range[0] < 1.1")
        assert x_range() == pytest.approx(whole)

        expect(page.locator("#score_by_algo\\.__i___ .xtitle").first).to_have_text("algo.$<i>_{")
        assert page.locator("pre").inner_text() == HOSTILE and page.locator("img").count() == 0
        assert [getattr(each, "url", each) for each in surprises] == [page.url]
