"""Which rows each client has, and which it sees in each step. All engines share these plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_experiments.core import randomness
from fl_experiments.errors import InputError

PADDING = -1
MOST_STEPS = 500_000
"""The steps that one client may plan for one round beyond its first epoch."""
MOST_VISITS = 50_000_000
"""The same for the rows in those steps."""


def positions_within(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ..., size - 1 for each size, end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def positions_of(some: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each of some numbers first stands among others, which need not be sorted."""
    order = np.argsort(among, kind="stable")
    return order[among.searchsorted(some, sorter=order)]


@dataclass(frozen=True, eq=False)
class Groups:
    """The row numbers of several clients. `sizes` says how many each has."""

    rows: np.ndarray
    """The first client's rows, then the second's, and so on."""
    sizes: np.ndarray

    @classmethod
    def by_client(cls, chosen: np.ndarray, client: np.ndarray, clients: int) -> "Groups":
        """Group the rows that the mask `chosen` marks by their `client`, in ascending order within each."""
        rows = np.flatnonzero(chosen)
        owners = client[rows]
        return cls(rows[np.argsort(owners, kind="stable")], np.bincount(owners, minlength=clients))

    @classmethod
    def single(cls, rows: np.ndarray) -> "Groups":
        """All of these rows as one group."""
        return cls(rows, np.array([len(rows)]))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each client's part of `rows` begins."""
        return np.cumsum(self.sizes) - self.sizes

    def of(self, clients: np.ndarray) -> "Groups":
        """The groups of these clients, in this order."""
        sizes = self.sizes[clients]
        return Groups(self.rows[np.repeat(self.starts[clients], sizes) + positions_within(sizes)], sizes)

    def __getitem__(self, client: int) -> np.ndarray:
        return self.rows[self.starts[client] : self.starts[client] + self.sizes[client]]


@dataclass(frozen=True)
class Work:
    """How much a client trains in a fit. The config's `local` keys give the ordinary one, and describe the fields.

    Attributes:
        share: The part of its steps that a client takes, rounded up. It has no key.
    """

    epochs: int | None = None
    steps: int | None = None
    max_samples: int | None = None
    batch_size: int | None = 10
    micro_batch_size: int | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    keep_optimizer: bool = False
    share: float = 1.0

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError(
                f"Both epochs ({self.epochs}) and steps ({self.steps}) are set, but only one can count the work. "
                "Set the other to null, for example local.epochs=null."
            )

    def batch_for(self, held: np.ndarray) -> np.ndarray:
        """The rows in a full batch of clients that hold so many rows."""
        return np.minimum(held, self.batch_size or held).clip(min=1)

    def steps_for(self, held: np.ndarray) -> np.ndarray:
        """The most steps that such clients take in a fit."""
        steps = self.steps or np.ceil(held / self.batch_for(held)) * (self.epochs or 1)
        return np.minimum(steps * (held > 0), self.max_samples or np.inf)

    def rows_for(self, held: np.ndarray) -> np.ndarray:
        """About how many rows such clients visit in a fit."""
        rows = self.steps * self.batch_for(held) * (held > 0) if self.steps else held * (self.epochs or 1)
        return np.minimum(rows, self.max_samples or np.inf)


@dataclass(frozen=True, eq=False)
class Plan:
    """The batches of a block of clients, as row numbers."""

    batches: np.ndarray
    """A table of batches × width, holding row numbers, then PADDING."""
    first: np.ndarray
    """Where each client's batches begin in the table."""
    steps: np.ndarray
    """How many batches each client has."""

    def of(self, client: int) -> np.ndarray:
        """One client's batches."""
        return self.batches[self.first[client] : self.first[client] + self.steps[client]]

    def select(self, clients: np.ndarray | slice) -> "Plan":
        """The plan of some of the clients."""
        return Plan(self.batches, self.first[clients], self.steps[clients])

    def first_batches(self) -> np.ndarray:
        """The first batch of each client that takes a step."""
        return self.batches[self.first[self.steps > 0]]

    def single_step(self, step: int) -> "Plan":
        """The plan of one step, for the clients that take it."""
        return Plan(self.batches, self.first + step, (self.steps > step).astype(np.int64))

    def samples(self, units: np.ndarray | None) -> np.ndarray:
        """What each client processes, given the samples in each row. None counts 1 for a row."""
        done = self._running_samples(units)
        return done.take(self.first + self.steps, mode="clip") - done.take(self.first, mode="clip")

    def samples_of(self, client: int, units: np.ndarray | None) -> int:
        """As `samples`, for one client."""
        rows = self.of(client)
        rows = rows[rows != PADDING]
        return len(rows) if units is None else int(units[rows].sum())

    def capped(self, max_samples: int, units: np.ndarray | None) -> "Plan":
        """Each client stops after the batch with which it reaches the cap."""
        done = self._running_samples(units)
        enough = np.searchsorted(done, done[self.first] + max_samples) - self.first
        return Plan(self.batches, self.first, np.minimum(self.steps, enough))

    def _running_samples(self, units: np.ndarray | None) -> np.ndarray:
        """For each batch of the table, and for its end, the samples in all batches before."""
        real = self.batches != PADDING
        done = np.zeros(len(self.batches) + 1, np.int64)
        samples = real if units is None else units[self.batches] * real
        samples.sum(1).cumsum(out=done[1:])
        return done

    @staticmethod
    def join(plans: Sequence["Plan"]) -> "Plan":
        """One plan with the clients of all."""
        steps = np.concatenate([plan.steps for plan in plans])
        if all(plan.batches is plans[0].batches for plan in plans):  # parts of one plan
            return Plan(plans[0].batches, np.concatenate([plan.first for plan in plans]), steps)
        starts = np.cumsum([0] + [len(plan.batches) for plan in plans])
        batches = np.full((starts[-1], max(plan.batches.shape[1] for plan in plans)), PADDING)
        for start, plan in zip(starts, plans, strict=False):
            batches[start : start + len(plan.batches), : plan.batches.shape[1]] = plan.batches
        first = np.concatenate([plan.first + start for start, plan in zip(starts, plans, strict=False)])
        return Plan(batches, first, steps)


def plan_training(
    groups: Groups, keys: np.ndarray, work: Work, units: np.ndarray | None, effort: np.ndarray | None = None
) -> Plan:
    """Shuffled epochs of each client's rows, with the short last batches kept.

    An `effort` below 1 marks a straggler. It does from one to all but one of its epochs, or else of its steps.
    """
    width = _width(groups, work.batch_size)
    per_epoch = -(-groups.sizes // width)
    steps = per_epoch * (work.epochs or 1) if work.steps is None else np.where(per_epoch > 0, work.steps, 0)
    if work.share < 1:
        steps = np.ceil(work.share * steps - 1e-9).astype(np.int64)
    if effort is not None:
        unit = np.maximum(per_epoch, 1) if (work.epochs or 1) > 1 else 1
        partial = unit * (1 + effort * (steps // unit - 1)).astype(np.int64)
        steps = np.where(effort < 1, np.minimum(partial, steps), steps)

    if work.max_samples is not None:  # a batch has at least one sample, so later steps need no planning
        steps = np.minimum(steps, work.max_samples)
    require_plannable(steps, width, groups.sizes, "the epochs or steps of the fit")
    epochs = -(-steps // np.maximum(per_epoch, 1))
    rows, epoch, position = _shuffled_epochs(groups, keys, epochs)
    planned = epochs * per_epoch
    batches = _table(rows, epoch, position, per_epoch.repeat(epochs), width)
    plan = Plan(batches, np.cumsum(planned) - planned, steps)
    return plan if work.max_samples is None else plan.capped(work.max_samples, units)


def plan_poisson(groups: Groups, keys: np.ndarray, steps: np.ndarray, rates: np.ndarray) -> Plan:
    """Batches for DP-SGD. Each of a client's rows joins each of its `steps` by itself, with the chance in `rates`.

    So their sizes vary, and a batch may be empty.
    """
    first = np.cumsum(steps) - steps
    rows = [groups.rows[:0]]
    batch = [steps[:0]]
    for client in np.flatnonzero(steps).tolist():
        size = groups.sizes[client]
        generator = randomness.generator(keys[client], "batches")
        step, position = np.divmod(_successes(steps[client] * size, rates[client], generator), size)
        rows.append(groups[client][position])
        batch.append(first[client] + step)
    sizes = np.bincount(np.concatenate(batch), minlength=steps.sum())
    batches = np.full((len(sizes), sizes.max(initial=1)), PADDING)
    batches[np.concatenate(batch), positions_within(sizes)] = np.concatenate(rows)
    return Plan(batches, first, steps)


def _successes(trials: int, chance: float, generator: np.random.Generator) -> np.ndarray:
    """Which of so many independent trials succeed. Drawing the gaps between them costs nothing for the failures."""
    found = np.array([-1])
    while found[-1] < trials:
        gaps = generator.geometric(chance, int(1.1 * trials * chance) + 16)
        found = np.concatenate([found, found[-1] + gaps.cumsum()])
    return found[1 : np.searchsorted(found, trials)]


def with_further_rows(plan: Plan, groups: Groups, keys: np.ndarray, ratio: int) -> Plan:
    """The plan's batches, each followed by `ratio` times as many of the client's rows in `groups`, if it has any.

    These rows come in shuffled epochs, and a batch may span several of them.
    """
    width = plan.batches.shape[1] * (1 + ratio)
    if (visits := int(plan.steps.max()) * width) > MOST_VISITS:
        raise InputError(
            f"With {ratio:,} unlabelled rows for each labelled one, a client would train on {visits:,} rows in a "
            f"round. The limit is {MOST_VISITS:,}. Lower the ratio, or the local epochs or steps."
        )
    client = np.repeat(np.arange(len(plan.steps)), plan.steps)  # of each batch
    batches = np.full((len(client), width), PADDING)
    batches[:, : plan.batches.shape[1]] = plan.batches[plan.first[client] + positions_within(plan.steps)]
    filled = (batches != PADDING).sum(1)

    wanted = plan.samples(None) * ratio * (groups.sizes > 0)  # by each client
    epochs = -(-wanted // np.maximum(groups.sizes, 1))
    drawn = epochs * groups.sizes
    shuffled, _, _ = _shuffled_epochs(groups, keys, epochs)
    rows = shuffled[positions_within(drawn) < wanted.repeat(drawn)]
    added = filled * ratio * (groups.sizes[client] > 0)  # to each batch
    batches[np.arange(len(client)).repeat(added), filled.repeat(added) + positions_within(added)] = rows
    return Plan(batches, np.cumsum(plan.steps) - plan.steps, plan.steps)


def _shuffled_epochs(groups: Groups, keys: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All clients' epochs end to end. For each visit: the row, the number of its epoch, and its position in that."""
    client = np.repeat(np.arange(len(epochs)), epochs)  # of each epoch
    epoch = np.repeat(np.arange(len(client)), groups.sizes[client])
    position = positions_within(groups.sizes[client])
    order = randomness.shuffled_within(epoch, position, randomness.mix(keys[client], positions_within(epochs)))
    return groups.rows[groups.starts[client][epoch] + position[order]], epoch, position


def require_plannable(steps: np.ndarray, width: int, sizes: np.ndarray, name: str) -> None:
    """Refuse steps of this width, for clients of these sizes, whose plan would fill the memory."""
    per_epoch = -(-sizes // width)
    beyond = int((steps - per_epoch).max(initial=0))
    if beyond > MOST_STEPS or beyond * width > MOST_VISITS:
        raise InputError(
            f"With {name}, one client would take {int(steps.max()):,} steps on {int(steps.max()) * width:,} rows in a "
            f"round. Beyond one epoch, the limits are {MOST_STEPS:,} steps and {MOST_VISITS:,} rows. Lower it, and "
            "raise rounds instead."
        )


def plan_scoring(groups: Groups, batch_size: int) -> Plan:
    """Every row once, in order."""
    width = _width(groups, batch_size)
    steps = -(-groups.sizes // width)
    client = np.repeat(np.arange(len(steps)), groups.sizes)
    batches = _table(groups.rows, client, positions_within(groups.sizes), steps, width)
    return Plan(batches, np.cumsum(steps) - steps, steps)


def _width(groups: Groups, batch_size: int | None) -> int:
    largest = max(int(groups.sizes.max()), 1)
    return min(batch_size or largest, largest)


def _table(rows: np.ndarray, run: np.ndarray, position: np.ndarray, steps: np.ndarray, width: int) -> np.ndarray:
    """Lay out runs of rows, each beginning a new batch."""
    table = np.full(steps.sum() * width, PADDING)
    table[(np.cumsum(steps) - steps)[run] * width + position] = rows
    return table.reshape(-1, width)
