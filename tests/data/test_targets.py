import doctest

import numpy as np
import pytest

from fl_experiments.data import tensors
from fl_experiments.data.targets import infer_task

C, M, R = "class", "multilabel", "regression"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([3, 500, 3], (C, C, C)),
        (["a", "b"], (C, C, C)),
        ([0.0, 1.0, 1.0], (C, C, C)),
        ([0.5, 1.0], (R, R, R)),
        ([-1.0, 1.0, 1.0], (R, C, C)),
        (np.arange(50.0), (R, C, C)),
        ([100.0, 200.0] * 3, (R, R, C)),
        ([2.0, 5.0, 11.0, 17.0], (R, C, R)),
        ([20.0, 50.0, 110.0, 170.0], (R, R, R)),
        ([[0, 1], [1, 1]], (M, M, M)),
        ([[0, 1], [1, 2]], (R, R, R)),
    ],
)
def test_the_task_of_labels_in_a_tensor_an_array_file_and_a_table(labels, expected):
    columns = np.reshape(labels, (len(labels), -1))
    assert tuple(infer_task(columns, origin) for origin in ("tensor", "array file", "table")) == expected


def test_the_example_of_from_tensors_runs():
    result = doctest.testmod(tensors)
    assert result.attempted and not result.failed
