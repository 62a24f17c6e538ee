"""The host waits for the accelerator a few times in a round, however many clients and steps the round has."""

import pytest

from tests.devices.workloads import counts_of_a_round
from tests.helpers import clients_of


def test_a_default_round():
    training, evaluation = counts_of_a_round("")
    assert training.operations > 100
    assert training.waits.total() == 3, training.waits  # the block's losses, the update's norm, and the model's check
    assert evaluation.waits.total() == 2, evaluation.waits  # the validation rows' scores, and the test rows'


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=scaffold compression=top_k",
        "algo=fedbn model.norm=batch optimizer=adam augment.pad=1 augment.subtract_mean=true",
        "augment.mixup=1 augment.cutout=2 augment.randaugment=1",
        "algo=fedprox privacy=central gradients.statistics=true engine=loop",
    ],
)
def test_other_rounds(overrides):
    data = clients_of([20, 9, 14, 30, 11, 25, 12, 17], (1, 2, 2))
    training, evaluation = counts_of_a_round(f"model.hidden=[4] {overrides}", data)
    assert training.waits.total() <= 6, training.waits
    assert evaluation.waits.total() <= 4, evaluation.waits


def test_a_step_on_sequences_waits_once(sensors):
    """It must learn how many of the batch's places are no padding. Stacked clients learn that together."""
    few, more = (counts_of_a_round(f"{sensors} local.batch_size=2 local.steps={steps}")[0] for steps in (1, 2))
    assert more.waits.total() - few.waits.total() == 1, more.waits
