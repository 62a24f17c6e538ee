"""HeteroFL's slices against the published sizes, and the widths that are drawn anew in each round."""

import runpy

import numpy as np
import pytest

from tests.helpers import ALL_TRAIN, ROOT, clients_of, trained, trainer


def test_the_slices_of_the_papers_cnn_have_the_published_numbers_of_parameters():
    conv = runpy.run_path(str(ROOT / "benchmarks/papers/heterofl_mnist.py"))["conv"]
    made = trainer(f"{ALL_TRAIN} algo=heterofl engine=loop", conv(1), clients_of([10, 10], (1, 8, 8), classes=10))
    # From the table of Flower's baselines/heterofl.
    for width, published in {1: 1_556_874, 1 / 2: 391_370, 1 / 4: 98_922, 1 / 8: 25_274, 1 / 16: 6_594}.items():
        narrow = made.setup.architectures.narrowed(width, True)
        assert len(narrow.weight_index.unique()) == len(narrow.context.layout.read().weights) == published


def test_redrawn_widths_are_uniform_and_independent_and_follow_the_seed():
    world = f"{ALL_TRAIN} algo=heterofl algo.widths=[1,0.5] algo.redraw=true model.hidden=[8]"
    data = clients_of([3] * 8)
    wide = 4 * 8 + 8 + 8 * 3 + 3
    narrow = 4 * 4 + 4 + 4 * 3 + 3

    def wide_clients(overrides, rounds):
        """How many of the 8 had the full width in each round, by the float64 numbers that they sent."""
        sent = np.diff([0, *(each["bytes/up"] / 8 for each in trained(overrides, rounds, data=data).history)])
        return (sent - 8 * narrow) / (wide - narrow)

    counts = wide_clients(world, 60)
    assert counts.mean() == pytest.approx(4, abs=0.6)
    assert counts.var() == pytest.approx(2, abs=1)  # binomial
    assert wide_clients(f"{world} engine=loop engine.block=3", 6).tolist() == counts[:6].tolist()
    assert wide_clients(f"{world} seed=1", 6).tolist() != counts[:6].tolist()
