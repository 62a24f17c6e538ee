"""Seeds the random generators for a user's own task, so that its draws depend on nothing that was drawn before."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fl_experiments.core import randomness
from fl_experiments.core.loss import Columns
from fl_experiments.tasks.task import Task


@contextmanager
def keyed_draws(task: Task, device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed the global generators and the task's own ones by the key. The global ones are put back afterwards.

    A built-in task draws only from its rows' keys, so nothing is done for it.
    """
    if task.is_built_in:
        yield
        return
    before = randomness.GlobalGenerators()
    randomness.seed_globals(randomness.key("task", *key), device)
    for number, generator in enumerate(task.generators):
        randomness.seed_generator(generator, randomness.key("task's generator", number, *key))
    try:
        yield
    finally:
        before.restore()


def keyed_metrics(task: Task, columns: Columns) -> dict[str, float]:
    """Call `task.metrics` with seeded generators, since it may draw too, as a bootstrap does."""
    with keyed_draws(task, torch.device("cpu"), "metrics"):
        return task.metrics(columns)
