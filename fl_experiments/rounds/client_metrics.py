"""A task's metrics for each client, from the columns that were measured for all clients together."""

import logging
import warnings

import numpy as np
import torch

from fl_experiments.core.loss import Columns
from fl_experiments.tasks.draws import keyed_metrics
from fl_experiments.tasks.sequences import STEPS, is_by_row
from fl_experiments.tasks.task import Task

log = logging.getLogger(__name__)


def metrics_by_client(task: Task, columns: Columns, owner: np.ndarray, clients: int) -> dict[str, np.ndarray]:
    """Each of `task.metrics` as one value for each client; NaN where its rows do not define it.

    Args:
        task: The task that measured.
        columns: What it measured, with an entry for each row, or for each scored step of a sequence.
        owner: Each row's client, as a number below `clients`, or that number itself for a row of no client.
        clients: How many there are.
    """
    owners = {"row": owner}
    if STEPS in columns:
        owners["step"] = np.repeat(owner, columns[STEPS].numpy())
    parts = {}
    for name, column in columns.items():
        fitting = [kind for kind, each in owners.items() if len(each) == len(column)]
        if not fitting:
            log.warning("clients.csv lacks the task's metrics, since '%s' does not have an entry for each row.", name)
            return {}
        whose = owners["row" if is_by_row(name) else fitting[-1]]
        in_order = column[torch.from_numpy(np.argsort(whose, kind="stable"))]
        parts[name] = in_order.split(np.bincount(whose, minlength=clients).tolist())

    by_client = {name: np.full(clients, np.nan) for name in keyed_metrics(task, columns)}
    failures = []
    with warnings.catch_warnings(action="ignore"):  # a few rows often leave a metric undefined
        for client in np.unique(owner[owner < clients]).tolist():
            try:
                metrics = keyed_metrics(task, {name: part[client] for name, part in parts.items()})
            except Exception as error:  # a user's metric may refuse, say, rows that are all of one class
                failures.append(error)
                continue
            for name, value in metrics.items():
                if name not in by_client:
                    by_client[name] = np.full(clients, np.nan)
                by_client[name][client] = value
    if failures:
        log.warning("The task's metrics fail for %d clients, so clients.csv has gaps: %r", len(failures), failures[0])
    return by_client
