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
    wanted = LEFT_OUT in table.layout.columns if table.request.average is None else table.request.average
    groups: dict[Label, list[Column]] = {}
    for column in table.columns if wanted else ():
        groups.setdefault(tuple(item for item in column.label if item[0] == SCORED), []).append(column)
    return {label: _over(columns, table) for label, columns in groups.items() if len(columns) > 1}


def _over(columns: Sequence[Column], table: ResultsTable) -> dict[Label, Average]:
    """Only a row with a score of one kind in every column has an average."""
    found = {}
    for row in table.rows:
        cells = [column.cells[row] for column in columns if row in column.cells]
        scores = [cell.chosen.by_seed(cell.chosen.test_metric) for cell in cells]
        if len(cells) == len(columns) and len({(cell.chosen.measure, cell.chosen.kind) for cell in cells}) == 1:
            found[row] = Average(Spread.of(_means_by_seed(scores)), cells)
    is_tuned_by_row = set(table.hyperparameters) & set(table.layout.rows)  # test scores must not choose among those
    if is_tuned_by_row or any(column.why_no_winner for column in columns):
        return found
    means = {
        row: each.cells[0].chosen.sign * each.spread.mean
        for row, each in found.items()
        if each.spread.mean is not None and all(cell.is_rival for cell in each.cells)
    }
    best = [row for row, mean in means.items() if ties(mean, max(means.values()))]
    return {row: each._replace(is_best=row in best) for row, each in found.items()}


def _means_by_seed(scores: Sequence[Mapping[Any, float]]) -> list[float]:
    return [fmean(each[seed] for each in scores) for seed in scores[0] if all(seed in each for each in scores)]
