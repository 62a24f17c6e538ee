import doctest

import numpy as np
import pytest

from fl_experiments.data import tensors
from fl_experiments.data.targets import infer_task
from fl_experiments.errors import InputError

C, M, R = "class", "multilabel", "regression"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([3, 500, 3], C),
        (["a", "b"], C),
        ([0.0, 1.0, 1.0], C),
        ([0.5, 1.0], R),
        ([-1.0, 1.0, 1.0], C),
        ([100.0, 200.0] * 3, C),
        ([2.0, 5.0, 11.0, 17.0], C),
        ([[0, 1], [1, 1]], M),
        ([[0, 1], [1, 2]], R),
    ],
)
def test_the_task_of_labels(labels, expected):
    assert infer_task(np.reshape(labels, (len(labels), -1)), "here") == expected


@pytest.mark.parametrize("labels", [np.arange(50), np.arange(50.0), [20.0, 50.0, 110.0, 170.0]])
def test_whole_numbers_that_may_be_counts_are_refused(labels):
    with pytest.raises(InputError, match="whole numbers"):
        infer_task(np.reshape(labels, (-1, 1)), "here")


def test_the_example_of_from_tensors_runs():
    result = doctest.testmod(tensors)
    assert result.attempted and not result.failed
