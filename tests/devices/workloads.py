"""What the checks limit and benchmarks/device_counts.py prints."""

import torch

from fl_experiments import from_tensors
from tests.devices.accelerator import counting, memory_limit, memory_only
from tests.helpers import trainer


def counts_of_a_round(overrides, data=None):
    """The counts of a round's training and of its evaluation, in float32, once what is done only once is done."""
    made = trainer(f"device.dtype=float32 {overrides}", data=data)
    made.advance(1)
    made.evaluate(1)
    with counting() as training:
        made.advance(2)
    with counting() as evaluation:
        made.evaluate(2)
    return training, evaluation


def peaks_of_resnet_with_fedbn(limit):
    """The most bytes in use after a round's training, and after its evaluation too.

    Ten clients have images of CIFAR's size, and each has a full batch of them to be scored on.
    """
    rows = torch.arange(10 * 640)
    images = torch.rand(len(rows), 3, 32, 32, generator=torch.Generator().manual_seed(0))
    data = from_tensors(images, rows // 10 % 10, client=rows % 10)
    settings = "model=resnet18 algo=fedbn local.steps=1 data.val_fraction=0.4 data.test_fraction=0"
    with memory_limit(limit) as peak, memory_only():
        made = trainer(f"device.dtype=float32 engine=stacked {settings}", data=data)
        made.advance(1)
        training = peak()
        made.evaluate(1)
        return training, peak()
