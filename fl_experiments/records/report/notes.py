"""The sentences that say how to read a table: its caption, how it was made, and what its marks mean."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fl_experiments.records.outcome import AUDIT
from fl_experiments.records.report import comparability
from fl_experiments.records.report.averages import averages
from fl_experiments.records.report.grids import INACTIVE_MARK, LOST_SEEDS_MARK, in_percent, shown_metrics
from fl_experiments.records.report.measures import TO_TARGET
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import CONFIDENCE
from fl_experiments.records.report.table import Cell, ResultsTable
from fl_experiments.records.report.targets import is_timed, target_notes

MOST_NAMED = 4


def caption(table: ResultsTable) -> str:
    """A sentence that says what the cells hold."""
    scored = [cell.chosen for cell in table.cells if cell.chosen.test.seeds]
    if not scored:
        is_running = any(setting.counts["running"] for setting in table.settings)
        return "There are no test scores yet." if is_running else "There are no test scores."

    what = " or ".join(dict.fromkeys(_measure_in_words(table, setting) for setting in scored))
    if in_percent(table):
        what += " (%)"
    test_rows = {setting.test_rows for setting in scored}
    if "holdout" in test_rows:
        what += " on the left-out clients"
    if len(test_rows) > 1:
        what += ", if any,"
    when = " or ".join(dict.fromkeys(_moment_in_words(setting) for setting in scored))

    fewest = min(setting.test.seeds for setting in scored)
    most = max(setting.test.seeds for setting in scored)
    if most == 1:
        return f"Test {what} {when}, for one seed."
    seeds = f"{most}" if fewest == most else f"{fewest} to {most}"
    return f"Test {what} {when}: mean ± standard deviation over {seeds} seeds."


def _measure_in_words(table: ResultsTable, setting: Setting) -> str:
    name = table.names.of(setting.measure)
    return f"{name} (lower is better)" if setting.sign < 0 else name


def _moment_in_words(setting: Setting) -> str:
    if isinstance(setting.moment, int):
        count = min(setting.moment, max(len(run.evaluations) for run in setting.scored))
        return f"averaged over the last {count} evaluations"
    return "at the best validation round" if setting.moment == "best" else "after the last round"


def explanations(table: ResultsTable, best_mark: str, with_tests: bool = True) -> list[str]:
    """How the table was made, and the meaning of its marks. `best_mark` names the way a format shows the best."""
    notes = [*_winners(table, best_mark), *_tuning(table), *_budget(table)]
    if averages(table):
        notes.append("The average is taken over the columns for each seed.")
    if with_tests:
        notes += test_notes(table)
    return [*notes, *_scores(table), *_privacy(table), *_marks(table)]


def _winners(table: ResultsTable, best_mark: str) -> Iterator[str]:
    if any(column.winners and len(column.cells) > 1 for column in table.columns):
        where = " of each column" if len(table.columns) > 1 else ""
        yield f"{best_mark} marks the best test mean{where}."
        if by_row := [key for key in table.hyperparameters if key in table.layout.rows]:
            yield f"Of rows that differ only in {_keys(table, by_row)}, only the best on validation data competes."


def _tuning(table: ResultsTable) -> Iterator[str]:
    if table.layout.tuned:
        yield f"Tuned for each cell on validation data: {_keys(table, table.layout.tuned)}."
        chosen = [cell.chosen for cell in table.cells]
        if others := dict.fromkeys(setting.selection_metric for setting in chosen if setting.requested_score):
            yield f"The tuning went by {' or '.join(map(table.names.of, others))}."


def test_notes(table: ResultsTable) -> Iterator[str]:
    """What the differences and the p values are."""
    if any(cell.difference.seeds for cell in table.cells):
        yield f"Differences are from {table.names.label(table.baseline)}, seed by seed."
    if tests := sum(cell.test is not None for cell in table.cells):
        family = f"the table's {tests} tests" if tests > 1 else "the table's one test"
        yield f"The {CONFIDENCE:.0%} interval and p are a paired t-test's; Holm's p corrects for {family}."


def _budget(table: ResultsTable) -> Iterator[str]:
    """Under successive halving, the rounds that were trained against those of the whole grid."""
    runs = table.runs
    if seeds := max((run.section("sweep").get("grid_seeds", 0) for run in runs), default=0):
        seeds = max(seeds, len({run.seed for run in runs}))
        lengths = {setting.runs[0].folder: setting.values.get("rounds", 0) for setting in table.settings}
        trained = sum(run.result.get("rounds", 0) for run in runs)
        whole = seeds * sum(lengths.values())
        if trained < whole:
            yield (
                "Successive halving stopped the worse settings early, so "
                f"{trained:,} of the grid's {whole:,} rounds were trained ({trained / whole:.0%})."
            )


def _scores(table: ResultsTable) -> Iterator[str]:
    cells = table.cells
    if any("saved_round" in run.result for cell in cells for run in cell.chosen.scored):
        yield "A run that stopped early for lack of progress is scored at its best validation round."
    has_time = any(is_timed(cell.chosen) for cell in cells)
    if has_time or any(metric in TO_TARGET for metric in shown_metrics(table)):
        simulated = " Seconds are simulated." if has_time else ""
        yield f"A cost to the target is the mean over the seeds that reached it, which are in brackets.{simulated}"
        yield from target_notes(table)
    kinds = {cell.chosen.model_kind for cell in cells if cell.chosen.test.seeds}
    if "personal" in kinds:
        yield "(personal) is the score of each client's own model on its own rows."
    if "fine-tuned" in kinds:
        counts = {cell.chosen.text("eval.finetune_steps") for cell in cells if cell.chosen.model_kind == "fine-tuned"}
        steps = f" for {' or '.join(sorted(counts))} steps" if all(counts) else ""
        yield f"(fine-tuned) is the score of the global model after each client fine-tuned it{steps}."
    appearances = Counter(cell.chosen for cell in cells)
    for row in dict.fromkeys(cell.row for cell in cells if appearances[cell.chosen] > 1):
        yield f"The runs of {table.names.label(row)} stand in several columns, whose keys have no effect on them."


def _privacy(table: ResultsTable) -> Iterator[str]:
    if private := [cell.chosen for cell in table.cells if comparability.epsilon(cell.chosen) is not None]:
        yield f"{_epsilon_meaning(private)} {_epsilon_scope(table, private)}"
    if any(metric.startswith(f"{AUDIT}/") for metric in shown_metrics(table)):
        yield "An attack's AUC is one half by chance. A higher one shows a leak, but one half does not prove privacy."


def _epsilon_meaning(private: Sequence[Setting]) -> str:
    units = " or per ".join(sorted({comparability.epsilon_unit(setting) or "" for setting in private}))
    deltas: set[Any] = {
        run.result.get("delta", setting.numeric("privacy.delta")) for setting in private for run in setting.scored
    }
    if known := [f"{delta:.15f}".rstrip("0") for delta in sorted(deltas - {None})]:
        return f"ε is per {units}, at δ = {' or '.join(known)}."
    return f"ε is per {units}."


def _epsilon_scope(table: ResultsTable, private: Sequence[Setting]) -> str:
    uncovered = []
    if table.layout.tuned:
        uncovered.append("tuning")
    if any(setting.moment == "best" for setting in private):
        uncovered.append("the choice of the best round")
    if uncovered:
        return f"It covers one run, and not {' or '.join(uncovered)}."
    return "It covers one run."


def _marks(table: ResultsTable) -> Iterator[str]:
    marked: dict[tuple[str, str], list[Cell]] = {}
    for cell in table.cells:
        if cell.chosen.scored:
            for flaw in _flaws(cell):
                marked.setdefault(flaw, []).append(cell)
    for (mark, reason), cells in marked.items():
        yield f"{mark} {name_cells(table, cells)} cannot win: {reason}"
    if any(cell.chosen.counts["diverged"] for cell in table.cells):
        yield "diverged (k/n): k of the n seeds diverged, so the setting has no score."


def _flaws(cell: Cell) -> Iterator[tuple[str, str]]:
    """Each reason why a cell cannot win, after its mark."""
    chosen = cell.chosen
    if chosen.inactive:
        share = f"{len(chosen.inactive)} of {len(chosen.finished)} seeds"
        yield INACTIVE_MARK, f"the method was inactive in {share}. {chosen.inactive[0]}"
    if lost := {status: count for status, count in chosen.counts.items() if count and status != "finished"}:
        reason = ", ".join(f"{count} of {len(chosen.runs)} seeds {status}" for status, count in lost.items())
        yield LOST_SEEDS_MARK, f"{reason}."
    if not cell.is_tuned:
        yield LOST_SEEDS_MARK, "some settings to choose from failed or did not finish."


def name_cells(table: ResultsTable, cells: Sequence[Cell]) -> str:
    """Some of the table's cells, as a phrase for a sentence."""
    if len(cells) == len(table.cells) > 2:
        return "every cell"
    names = []
    for cell in cells:
        row = table.names.label(cell.row)
        column = table.names.label(cell.column)
        if row and column:
            names.append(f"{row} ({column})")
        else:
            names.append(row or column or "the only setting")
    return join_names(names)


def join_names(names: Sequence[str]) -> str:
    """Such as `A, B and C`. Of many names, only the first few are given."""
    separator = "; " if any("," in name for name in names) else ", "
    if len(names) > MOST_NAMED + 1:
        names = [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED} more"]
    *first, last = names
    return f"{separator.join(first)} and {last}" if first else last


def _keys(table: ResultsTable, keys: Sequence[str]) -> str:
    return ", ".join(map(table.names.of, keys))
