"""Each row's average over the table's conditions."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from fl_experiments.records.report.measures import ties
from fl_experiments.records.report.personal import SCORED
from fl_experiments.records.report.request import Label
from fl_experiments.records.report.settings import LEFT_OUT
from fl_experiments.records.report.statistics import Spread
from fl_experiments.records.report.table import Cell, Column, ResultsTable


class Average(NamedTuple):
    """The mean of a row's cells for each seed, and its spread over those seeds."""

    spread: Spread
    cells: list[Cell]
    is_best: bool = False


def averages(table: ResultsTable) -> dict[Label, dict[Label, Average]]:
    """The columns of averages, by row. Global and personal columns that stand apart get one each, under their label."""
    is_wanted = table.request.average
    if is_wanted is None:
        is_wanted = LEFT_OUT in table.layout.columns
    if not is_wanted:
        return {}
    groups: dict[Label, list[Column]] = {}
    for column in table.columns:
        label = tuple((key, value) for key, value in column.label if key == SCORED)
        groups.setdefault(label, []).append(column)
    return {label: _row_averages(columns, table) for label, columns in groups.items() if len(columns) > 1}


def _row_averages(columns: Sequence[Column], table: ResultsTable) -> dict[Label, Average]:
    """The average over these columns, for each row that has a score of one kind in all of them."""
    by_row = {}
    for row in table.rows:
        cells = [column.cells[row] for column in columns if row in column.cells]
        if len(cells) == len(columns) and len({(cell.chosen.measure, cell.chosen.kind) for cell in cells}) == 1:
            scores = [cell.chosen.by_seed(cell.chosen.test_metric) for cell in cells]
            by_row[row] = Average(Spread.of(_means_by_seed(scores)), cells)
    is_tuned_by_row = set(table.hyperparameters) & set(table.layout.rows)  # test scores must not choose among those
    if is_tuned_by_row or any(column.why_no_winner for column in columns):
        return by_row
    means = {
        row: average.cells[0].chosen.sign * average.spread.mean
        for row, average in by_row.items()
        if average.spread.mean is not None and all(cell.is_rival for cell in average.cells)
    }
    best = [row for row, mean in means.items() if ties(mean, max(means.values()))]
    return {row: average._replace(is_best=row in best) for row, average in by_row.items()}


def _means_by_seed(scores: Sequence[Mapping[Any, float]]) -> list[float]:
    """The mean over the cells, for each seed that all of them have."""
    seeds = [seed for seed in scores[0] if all(seed in cell for cell in scores)]
    return [fmean(cell[seed] for cell in scores) for seed in seeds]
