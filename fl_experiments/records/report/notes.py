"""The sentences under the table: how to read it, and what would lead a reader to the wrong conclusion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fl_experiments.records.report.layout import words
from fl_experiments.records.report.settings import Setting
from fl_experiments.records.report.statistics import CONFIDENCE
from fl_experiments.records.report.table import Cell, Column, Table
from fl_experiments.records.report.targets import is_timed, target_notes

INACTIVE_MARK, LOST_SEEDS_MARK = "†", "‡"
FEWEST_SEEDS = 3
SIGNIFICANCE = 0.05
MOST_NAMED = 4


def caption(table: Table) -> str:
    """What the cells hold."""
    scored = [cell.chosen for cell in table.cells if cell.chosen.test.seeds]
    if not scored:
        return "There are no test scores."
    measures = dict.fromkeys(each.measure + " (lower is better)" * (each.sign < 0) for each in scored)
    moments = {"best": "the best validation round", "last": "the last round"}
    when = " or ".join(dict.fromkeys(moments[each.moment] for each in scored))
    fewest, most = min(each.test.seeds for each in scored), max(each.test.seeds for each in scored)
    seeds = f"{most}" if fewest == most else f"{fewest} to {most}"
    over = ", for one seed" if most == 1 else f": mean ± standard deviation over {seeds} seeds"
    return f"Test {' or '.join(measures)} at {when}{over}."


def explanations(table: Table, best_mark: str) -> list[str]:
    """How the table was made, and the meaning of its marks. `best_mark` names the way a format shows the best."""
    cells, notes = table.cells, []
    if any(cell.is_best for cell in cells):
        notes.append(f"{best_mark} marks the best test mean{' of each condition' * (len(table.columns) > 1)}.")
    if any(column.winner and not column.winner.is_best and len(column.cells) > 1 for column in table.columns):
        notes.append("A winner is chosen on validation data, so it need not have the best test mean.")
    for column in table.columns:
        if column.winner and sum(cell.chosen.merit == column.winner.chosen.merit for cell in column.cells.values()) > 1:
            notes.append(f"{column.winner.name} is tied on validation data, and wins only because it comes first.")
    if table.layout.tuned:
        notes.append(f"Tuned for each cell by the mean validation score: {', '.join(table.layout.tuned)}.")
    if any(cell.difference.seeds for cell in cells):
        notes.append(f"Differences are from {words(table.baseline)}, seed by seed.")
    if tests := sum(cell.test is not None for cell in cells):
        family = f"the table's {tests} tests" if tests > 1 else "the table's one test"
        notes.append(f"The {CONFIDENCE:.0%} interval and p are a paired t-test's; Holm's p corrects for {family}.")
    if any(is_timed(cell.chosen) for cell in cells):
        notes.append("Seconds to target are simulated: the mean over the seeds that reached it, which are in brackets.")
        notes += target_notes(table)
    kinds = {cell.chosen.model_kind for cell in cells}
    if "personal" in kinds:
        notes.append("(personal) is the score of each client's own model on its own rows.")
    if "fine-tuned" in kinds:
        notes.append("(fine-tuned) is the score of the global model after each client fine-tuned it.")
    places = Counter(cell.chosen for cell in cells)
    for row in dict.fromkeys(cell.row for cell in cells if places[cell.chosen] > 1):
        notes.append(f"The runs of {words(row)} stand in several columns, whose keys have no effect on them.")
    return [*notes, *_marks(cells)]


def warnings(table: Table) -> list[str]:
    """Each reason to doubt the table."""
    found = [*table.warnings, *_edges(table), *_passed_over(table), *_weak_evidence(table)]
    found += [warning for column in table.columns for warning in _unequal_footing(column)]
    if without := [words(column.label) for column in table.columns if table.baseline not in column.cells]:
        found.append(f"The baseline {words(table.baseline)} has no run under {_listed(without)}.")
    return list(dict.fromkeys(found))


def _marks(cells: Sequence[Cell]) -> Iterator[str]:
    marked: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        chosen = cell.chosen
        if chosen.inactive:
            share = f"{len(chosen.inactive)} of {len(chosen.finished)} seeds"
            reason = f"the method's own part never acted in {share}. {chosen.inactive[0]}"
            marked.setdefault((INACTIVE_MARK, reason), []).append(cell)
        lost = {status: n for status, n in chosen.counts.items() if n and status != "finished"}
        if lost:
            reason = ", ".join(f"{n} of {len(chosen.runs)} seeds {status}" for status, n in lost.items())
            marked.setdefault((LOST_SEEDS_MARK, f"{reason}."), []).append(cell)
    return (f"{mark} {_names(alike)} cannot win: {reason}" for (mark, reason), alike in marked.items())


def _edges(table: Table) -> Iterator[str]:
    winners = {column.winner: column.settings for column in table.columns if column.winner}
    for key in table.hyperparameters:
        at_edge: dict[tuple[str, str], list[Cell]] = {}
        choices = {cell: cell.candidates for cell in table.cells} if key in table.layout.tuned else winners
        for cell, candidates in choices.items():
            tried = {value for each in candidates if (value := each.numeric(key)) is not None}
            chosen = cell.chosen.numeric(key)
            if len(tried) > 1 and cell.chosen.val.seeds and chosen:  # Nothing lies beyond a strength of 0.
                for side, edge in (("lower", min(tried)), ("upper", max(tried))):
                    if chosen == edge:
                        at_edge.setdefault((side, cell.chosen.text(key)), []).append(cell)
        for (side, typed), cells in at_edge.items():
            yield f"{key}={typed} is at the {side} edge of its grid for {_names(cells)}. Widen the grid."


def _passed_over(table: Table) -> Iterator[str]:
    cells = [cell for cell in table.cells if any(each.merit[-1] > cell.chosen.merit[-1] for each in cell.candidates)]
    if cells:
        yield (
            f"For {_names(cells)}, tuning passed over a better validation score, "
            "because that setting lost a seed or its method's own part never acted."
        )


def _weak_evidence(table: Table) -> Iterator[str]:
    compared = [cell for cell in table.cells if cell.difference.seeds]
    if few := [cell for cell in compared if cell.difference.seeds < FEWEST_SEEDS]:
        which = "" if len(few) == len(compared) else f" for {_names(few)}"
        yield f"Too few seeds support a claim{which}. Run at least {FEWEST_SEEDS} that the baseline has too."
    if equal := [cell for cell in compared if cell.difference.seeds > 1 and cell.test is None]:
        yield f"Every seed gives the same difference for {_names(equal)}, so there is no t-test."
    doubtful = [
        cell
        for cell in compared
        if cell.is_best and cell not in few and cell.p_holm is not None and cell.p_holm >= SIGNIFICANCE
    ]
    if doubtful:
        yield (
            f"Too few seeds support the lead of {_names(doubtful)} over the baseline: "
            f"Holm's p is not below {SIGNIFICANCE}, so there may be no lead at all."
        )


def _unequal_footing(column: Column) -> Iterator[str]:
    settings = column.settings
    if len({frozenset(run.seed for run in setting.runs) for setting in settings if setting.finished}) > 1:
        yield "The settings were not all run with the same seeds."
    finished = [setting for setting in settings if setting.finished]
    if len({setting.moment for setting in finished}) > 1:
        yield "Settings without validation data cannot win, and differences from them are those of the last round."
    if {"personal", ""} <= {setting.model_kind for setting in finished}:
        yield "Personal models are compared with a global one. Set eval.finetune_steps to compare like with like."
    if _trained_on_different_rows(finished):
        yield (
            "Runs with the same seed trained on different rows, and are compared all the same. "
            "One cause: semi-supervised methods hide labels that others see, unless data.labelled_fraction is set."
        )


def _trained_on_different_rows(settings: Iterable[Setting]) -> bool:
    splits: dict[str, set[str | None]] = {}
    for setting in settings:
        for run in setting.finished:  # The server's share of the rows is a method's to choose.
            splits.setdefault(repr((run.seed, setting.text("replay.fraction"))), set()).add(
                run.result.get("fingerprint")
            )
    return any(len(found) > 1 for found in splits.values())


def _names(cells: Sequence[Cell]) -> str:
    return _listed([cell.name for cell in cells])


def _listed(names: Sequence[str]) -> str:
    return "; ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
