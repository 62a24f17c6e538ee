import numpy as np

from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups, Work, plan_training

GROUPS = Groups(np.arange(100, 119), np.array([7, 0, 3, 9]))
KEYS = randomness.mix(1, np.arange(4))


def batches(plan, client):
    return [[row for row in batch if row >= 0] for batch in plan.of(client).tolist()]


def test_each_epoch_has_every_row_once_in_a_new_order_and_keeps_its_short_batch():
    plan = plan_training(GROUPS, KEYS, Work(epochs=2, batch_size=3), None)
    assert plan.steps.tolist() == [6, 0, 2, 6] and [len(batch) for batch in batches(plan, 0)] == [3, 3, 1] * 2
    first, second = np.concatenate(batches(plan, 3)).reshape(2, 9).tolist()
    assert sorted(first) == sorted(second) == list(range(110, 119)) and first != second


def test_a_clients_batches_do_not_depend_on_its_block():
    work = Work(steps=5, batch_size=4)
    alone = plan_training(GROUPS.of(np.array([3])), KEYS[3:], work, None)
    assert batches(alone, 0) == batches(plan_training(GROUPS, KEYS, work, None), 3)


def test_shuffles_are_uniform():
    many = Groups(np.tile(np.arange(4), 24000), np.full(24000, 4))
    orders = plan_training(many, randomness.mix(2, np.arange(24000)), Work(), None).batches
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and ((counts - 1000) ** 2 / 1000).sum() < 50  # χ² with 23 degrees of freedom, at 0.1%


def test_max_samples_counts_in_the_tasks_unit():
    plan = plan_training(GROUPS, KEYS, Work(epochs=2, batch_size=3, max_samples=7), None)
    assert plan.samples(None).tolist() == [7, 0, 6, 9]
    units = np.full(119, 5)
    plan = plan_training(GROUPS, KEYS, Work(batch_size=1, max_samples=11), units)
    assert plan.samples(units).tolist() == [15, 0, 15, 15]


def test_stragglers_do_from_one_to_all_but_one_of_their_epochs():
    effort = np.array([0.0, 0.5, 0.999, 1.0])
    assert plan_training(GROUPS, KEYS, Work(epochs=20, batch_size=3), None, effort).steps.tolist() == [3, 0, 19, 60]
    assert plan_training(GROUPS, KEYS, Work(steps=5), None, effort).steps.tolist() == [1, 0, 4, 5]
