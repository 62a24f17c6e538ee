"""A comparison of runs as a table, for the terminal and for summary.csv."""

import csv
import io
from typing import Any

from fl_experiments.records.report.summary import Setting, Spread, Summary
from fl_experiments.records.storage import inert

CSV_COLUMNS = (
    "finished,diverged,failed,interrupted,metric,val_mean,val_std,test_mean,test_std,last_test_mean,last_test_std,"
    "finetuned_test_mean,finetuned_test_std,epsilon,"
    "target,rounds_to_target_mean,rounds_to_target_std,seeds_at_target,test_diff_mean,test_diff_std,paired_seeds,winner"
)


def csv_text(summary: Summary) -> str:
    """A row per setting. What was not measured is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["setting", *map(inert, summary.keys), *CSV_COLUMNS.split(",")])
    for setting in summary.settings:
        target = summary.targets.get(setting)
        cells: list[Any] = [setting.number]
        for key in summary.keys:
            cells.append(inert(setting.text(key)) if isinstance(setting.values.get(key), str) else setting.text(key))
        cells += [*setting.counts.values(), inert(setting.val_metric or setting.test_metric or "")]
        cells += [*setting.val[:2], *setting.test[:2], *setting.last_test[:2], *setting.finetuned_test[:2]]
        cells += [setting.epsilon, target]
        cells += [None] * 3 if target is None else setting.rounds_to(target)
        difference = setting.difference_from(summary.settings[0])
        cells += difference if difference.seeds else [None] * 3
        writer.writerow([*cells, setting is summary.winner])
    return text.getvalue()


def score_columns(summary: Summary) -> dict[str, list[str]]:
    """Each heading with its cells. A column with nothing in it is left out."""
    settings = summary.settings
    metrics = [setting.val_metric or setting.test_metric or "" for setting in settings]
    columns = {
        "seeds": [", ".join(f"{n} {status}" for status, n in setting.counts.items() if n) for setting in settings],
        "metric": metrics if len(set(metrics) - {""}) > 1 else [],
        "best val": [spread_text(setting.val) for setting in settings],
        "test at best": [spread_text(setting.test) for setting in settings],
        "last test": [spread_text(setting.last_test) for setting in settings],
        "fine-tuned test": [spread_text(setting.finetuned_test) for setting in settings],
        "epsilon": ["" if setting.epsilon is None else f"{setting.epsilon:.3g}" for setting in settings],
        "test vs #1": [spread_text(setting.difference_from(settings[0]), "+") for setting in settings],
        "rounds to target": [_rounds_text(setting, summary.targets.get(setting)) for setting in settings],
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def terminal_table(summary: Summary) -> str:
    """The table, its notes, and last the winner or why there is none."""
    settings = summary.settings
    columns = [["#", *(f"{setting.number}{'*' * (setting is summary.winner)}" for setting in settings)]]
    columns += [[key, *(shorten(setting.text(key) or "-", 60) for setting in settings)] for key in summary.keys]
    columns += [[heading, *(cell or "-" for cell in cells)] for heading, cells in score_columns(summary).items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    verdict = f"No winner: {summary.why_no_winner}."
    if winner := summary.winner:
        name = " ".join([f"#{winner.number}", *(shorten(part, 100) for part in summary.label(winner))])
        verdict = f"Winner: {name}, with {winner.val_metric} {spread_text(winner.val)}"
        verdict += f" and {winner.test_metric} {spread_text(winner.test)}." if winner.test.seeds else "."
    text = [*lines, "", *summary.notes, verdict]
    return "\n".join("".join(letter if letter.isprintable() else "?" for letter in line) for line in text)


def spread_text(spread: Spread, sign: str = "") -> str:
    if spread.mean is None:
        return ""
    size = abs(spread.mean)
    style = ".4f" if size == 0 or 1e-3 <= size < 100 or (sign and size < 100) else ".5g"
    return f"{spread.mean:{sign}{style}}" + ("" if spread.std is None else f" ± {spread.std:{style}}")


def shorten(text: str, width: int) -> str:
    """Cut from the middle: long paths and lists tend to differ at their ends."""
    kept = (width - 3) // 2
    return text if len(text) <= width else f"{text[:kept]}...{text[-kept:]}"


def _rounds_text(setting: Setting, target: float | None) -> str:
    if target is None:
        return ""
    rounds = setting.rounds_to(target)
    return f"{'never' if rounds.mean is None else f'{rounds.mean:.1f}'} ({rounds.seeds}/{len(setting.runs)})"
