"""Write a comparison of runs: summary.csv, and report.html, which needs no other file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import combinations
from pathlib import Path

from fl_experiments.records.report.charts import GREY, PALETTE, curves_svg, mean_curve
from fl_experiments.records.report.summary import Setting, Summary, summarise
from fl_experiments.records.report.tables import csv_text, score_columns, shorten, spread_text, terminal_table
from fl_experiments.records.results import StoredRun
from fl_experiments.records.storage import write_atomically

COSTS = {"bytes/up": "bytes sent", "privacy/epsilon": "ε"}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222b38; background: #fff; max-width: 1240px;
  margin: 0 auto; padding: 28px 24px 56px; overflow-wrap: break-word }
h1 { font-size: 26px; margin: 0 } h2 { font-size: 18px; margin: 34px 0 8px } p { margin: 4px 0 }
small, .note { color: #5d6878; font-size: 13px } small { display: block; color: inherit; opacity: .75 }
.verdict { display: flex; flex-wrap: wrap; gap: 12px 44px; margin-top: 18px; padding: 16px 22px;
  background: #eef6fb; border-left: 4px solid #0072b2; border-radius: 6px }
.verdict b { font-size: 20px } .verdict > :first-child { flex: 1 1 340px; min-width: 0 }
.scroll { overflow-x: auto; margin: 8px 0 }
table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: 6px 8px; text-align: left } th { color: #5d6878; font-weight: 600 }
td:first-child { white-space: nowrap } .winner { background: #eef6fb; font-weight: 600 }
.scores { width: 100% } .scores tr { border-bottom: 1px solid #e6e9ee }
.value { display: block; width: max-content; max-width: 290px }
.heat td { text-align: center; min-width: 76px; border: 2px solid #fff; background: #f7f8fa }
.heat thead th { text-align: center } .heat thead .value { margin: auto } .heat tbody .value { margin-left: auto }
.heat .winner { outline: 2px solid #e69f00; outline-offset: -3px }
.dot { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 50% }
.legend { display: flex; flex-wrap: wrap; gap: 2px 20px; font-size: 13px; margin: 8px 0 14px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 20px }
figure { margin: 0 } figcaption { font-weight: 600; font-size: 14px } svg { width: 100%; height: auto }
pre { margin: 2px 0 12px; padding: 8px 12px; max-height: 12em; overflow: auto; white-space: pre-wrap;
  background: #fbf3f0; border-radius: 6px; font-size: 12.5px }
"""


def write_report(runs: Sequence[StoredRun], title: str, output: Path, target: float | None = None) -> str:
    """Compare the runs, write summary.csv and report.html into `output`, and return the table."""
    summary = summarise(runs, target)
    files = {"summary.csv": csv_text(summary), "report.html": _page(shorten(title, 80), summary, runs)}
    for name, text in files.items():
        write_atomically(output / name, text.encode(errors="replace"))
    return terminal_table(summary)


def _page(title: str, summary: Summary, runs: Sequence[StoredRun]) -> str:
    colours = _colours(summary)
    return "\n".join([
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{STYLE}</style></head><body><h1>{escape(title)}</h1>",
        _note(f"Settings: {len(summary.settings)} · Runs: {len(runs)}"),
        _verdict(summary),
        *_curves(summary, colours),
        *_heat_map(summary),
        *_table(summary, colours),
        *_failures(runs),
        "</body></html>",
    ])  # fmt: skip


def _colours(summary: Summary) -> dict[Setting, str]:
    """More colours than these cannot be told apart, so they go to the best settings and to the first."""
    drawn = [setting for setting in summary.settings if setting.finished]
    ranked = sorted(drawn, key=lambda setting: setting.merit, reverse=True) if summary.winner else drawn
    chosen = ranked if len(ranked) <= len(PALETTE) else dict.fromkeys([*ranked[:5], drawn[0]])
    return dict(zip(chosen, PALETTE, strict=False))


def _verdict(summary: Summary) -> str:
    winner = summary.winner
    if winner is None:
        return f'<div class="verdict"><div><b>No winner</b><p>Because {escape(summary.why_no_winner)}.</p></div></div>'
    facts = {
        "Winner, chosen on validation data": _name(summary, winner),
        f"{winner.test_metric} at the best round": spread_text(winner.test),
        f"{winner.val_metric}": spread_text(winner.val),
    }
    boxes = (f"<div><small>{escape(name)}</small><b>{escape(fact)}</b></div>" for name, fact in facts.items() if fact)
    return f'<div class="verdict">{"".join(boxes)}</div>'


def _table(summary: Summary, colours: Mapping[Setting, str]) -> Iterator[str]:
    columns = score_columns(summary)
    yield '<h2>Settings</h2><div class="scroll"><table class="scores"><tr>'
    yield "".join(f"<th>{escape(name).replace('.', '.<wbr>')}</th>" for name in ["#", *summary.keys, *columns])
    yield "</tr>"
    for row, setting in enumerate(summary.settings):
        cells = [_dot(colours.get(setting, GREY)) + str(setting.number)]
        cells += [_value(setting.text(key)) for key in summary.keys]
        for column in columns.values():  # A narrow table may break a cell before its ± only.
            cells.append(re.sub(" (?!±)", "&nbsp;", escape(column[row] or "–").replace(", ", "<br>")))
        yield f"<tr{_winner_class(summary, setting)}>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
    yield "</table></div>"
    yield from map(_note, summary.notes)


def _curves(summary: Summary, colours: Mapping[Setting, str]) -> Iterator[str]:
    figures = []
    for caption, x_name, y_names in _chart_plans(summary.settings):
        curves = {setting: curve for setting, name in y_names.items() if (curve := mean_curve(setting, x_name, name))}
        if curves:
            svg = curves_svg(curves, colours, x_name)
            figures.append(f"<figure><figcaption>{escape(caption)}</figcaption>{svg}</figure>")
    if not figures:
        return
    legend = [_dot(colour) + escape(_name(summary, setting)) for setting, colour in colours.items()]
    if any(setting.finished and setting not in colours for setting in summary.settings):
        legend.append(_dot(GREY) + "the other settings")
    yield "<h2>Curves</h2>" + _note("Lines are means over the finished seeds; bands are ± one standard deviation.")
    yield f'<div class="legend">{"".join(f"<span>{entry}</span>" for entry in legend)}</div>'
    yield f'<div class="charts">{"".join(figures)}</div>'


def _chart_plans(settings: Sequence[Setting]) -> Iterator[tuple[str, str, dict[Setting, str | None]]]:
    """Each chart's caption, its x, and the metric that each of its settings shows."""
    measures = dict.fromkeys(setting.measure for setting in settings if setting.measure)
    groups = {measure: [setting for setting in settings if setting.measure == measure] for measure in measures}
    for measure, group in groups.items():
        yield f"Validation {measure}", "round", {setting: setting.val_metric for setting in group}
        yield f"Test {measure}", "round", {setting: setting.test_metric for setting in group}
    yield "Training loss", "round", dict.fromkeys(settings, "train/loss")
    for measure, group in groups.items():
        for x_name, cost in COSTS.items():
            totals = (mean_curve(setting, x_name, x_name) for setting in group)
            if len({f"{total.x[-1]:.3g}" if total else None for total in totals}) > 1:
                yield f"Test {measure} against {cost}", x_name, {setting: setting.test_metric for setting in group}


def _heat_map(summary: Summary) -> Iterator[str]:
    """A table, not a picture, so that long values wrap."""
    settings = summary.settings
    levels = {key: list(dict.fromkeys(setting.text(key) for setting in settings)) for key in summary.keys}
    varied = [key for key in levels if len(levels[key]) > 1]
    validated = [setting for setting in settings if setting.val.seeds]
    scored = validated or [setting for setting in settings if setting.last_test.seeds]
    if len(varied) < 2 or len({(setting.measure, setting.sign) for setting in scored}) != 1:
        return
    down, across = max(combinations(varied, 2), key=lambda pair: len({tuple(map(s.text, pair)) for s in settings}))
    hidden = [key for key in varied if key not in (down, across)]
    # The last setting to claim a cell keeps it: the best on validation data, or else the first.
    ranked = sorted(settings, key=lambda setting: (setting.merit, setting in scored, -setting.number))
    cells = {(setting.text(down), setting.text(across)): setting for setting in ranked}
    scores = {setting: setting.val if validated else setting.last_test for setting in cells.values()}
    sign = scored[0].sign if validated else -1 if scored[0].measure.endswith("loss") else 1
    goodness = {setting: sign * score.mean for setting, score in scores.items() if score.mean is not None}
    low, high = min(goodness.values()), max(goodness.values())

    def cell(setting: Setting | None) -> str:
        if setting is None:
            return "<td></td>"
        depth = (goodness.get(setting, low) - low) / (high - low or 1)
        style = f"background:hsl(203 75% {95 - 67 * depth:.0f}%);color:{'#fff' if depth > 0.7 else '#111'}"
        lost = "".join(f", {n} {status}" for status, n in setting.counts.items() if n and status != "finished")
        text = f"{spread_text(scores[setting]._replace(std=None)) or '–'}<small>#{setting.number}{lost}</small>"
        return f'<td{_winner_class(summary, setting)} style="{style if setting in goodness else ""}">{text}</td>'

    caption = f"Mean {'best validation' if validated else 'last test'} {scored[0].measure}; darker is better."
    if hidden:
        which = "best on validation data" if validated else "first"
        caption += f" These two keys tell the most settings apart; over {', '.join(hidden)}, a cell shows the {which}."
    yield f"<h2>Heat map: {escape(down)} by {escape(across)}</h2>{_note(caption)}"
    yield f'<div class="scroll"><table class="heat"><thead><tr><th></th><th colspan="{len(levels[across])}">'
    yield f'{escape(across)}</th></tr><tr><th style="text-align:right">{escape(down)}</th>'
    yield "".join(f"<th>{_value(column)}</th>" for column in levels[across]) + "</tr></thead>"
    for row in levels[down]:
        yield f"<tr><th>{_value(row)}</th>{''.join(cell(cells.get((row, column))) for column in levels[across])}</tr>"
    yield "</table></div>"


def _failures(runs: Sequence[StoredRun]) -> Iterator[str]:
    if unfinished := [run for run in runs if run.status != "finished"]:
        yield "<h2>Runs that did not finish</h2>"
    for run in unfinished:
        yield f"<p><b>{escape(run.status)}</b> {escape(str(run.folder))}</p>"
        if error := run.result.get("error"):
            yield f"<pre>{escape(str(error))}</pre>"


def _name(summary: Summary, setting: Setting) -> str:
    return " ".join([f"#{setting.number}", *(shorten(part, 70) for part in summary.label(setting))])


def _value(text: str) -> str:
    return f'<span class="value" title="{escape(text)}">{escape(shorten(text, 70) or "–")}</span>'


def _winner_class(summary: Summary, setting: Setting) -> str:
    return ' class="winner"' if setting is summary.winner else ""


def _dot(colour: str) -> str:
    return f'<span class="dot" style="background:{colour}"></span>'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'
