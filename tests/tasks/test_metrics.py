import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fl_experiments import from_tensors
from fl_experiments.tasks.metrics import class_scores, mean_average_precision
from tests.helpers import trained, trainer

RNG = np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_class_scores_equal_scikit_learns():
    label, predicted = RNG.choice([0, 1, 4], 200, p=[0.7, 0.2, 0.1]), RNG.choice([0, 1, 2], 200)
    assert class_scores(label, predicted) == pytest.approx(
        {
            "balanced_accuracy": sk.balanced_accuracy_score(label, predicted),
            "macro_f1": sk.f1_score(label, predicted, average="macro"),
        }
    )


def test_map_equals_scikit_learns_with_ties_and_skips_classes_without_a_positive():
    positive, scores = RNG.random((300, 4)) < [0.5, 0.1, 0.02, 0], RNG.random((300, 4)).round(1)
    expected = sk.average_precision_score(positive[:, :3], scores[:, :3])
    assert mean_average_precision(positive, scores)["map"] == pytest.approx(expected)


def test_interpolated_precision_takes_the_best_of_the_later_ranks():
    # Hits at ranks 2 and 3 have the precisions 1/2 and 2/3.
    found = mean_average_precision(np.array([[False], [True], [True]]), np.array([[3.0], [2.0], [1.0]]))
    assert found == pytest.approx({"map": 7 / 12, "map_interpolated": 2 / 3})


@pytest.mark.parametrize("target", ["regression", "multilabel"])
def test_other_tasks_equal_scikit_learn(target):
    x, y = torch.randn(80, 3, dtype=torch.float64), torch.randn(80, 2, dtype=torch.float64)
    y = y if target == "regression" else (y > 0).double()
    made = trained("partition.clients=2", data=from_tensors(x, y, test=(x[:50], y[:50])))
    found = made.evaluate(2).metrics
    made.context.layout.write(made.model)
    output, y = made.context.module(x[:50]).detach().numpy(), y[:50].numpy()
    if target == "regression":
        expected = {"rmse": sk.mean_squared_error(y, output) ** 0.5, "r2": sk.r2_score(y, output)}
    else:
        expected = {
            "map": sk.average_precision_score(y, output),
            "macro_f1": sk.f1_score(y, output > 0, average="macro"),
        }
    assert {name: found[f"test/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_perplexity_neither_divides_by_zero_nor_overflows(verses):
    task = trainer(verses).context.task
    assert task.metrics({"token_nll": torch.zeros(0), "queries": torch.zeros(0)}) == {}
    assert task.metrics({"token_nll": torch.tensor([1e6]), "queries": torch.ones(1)})["perplexity"] == math.inf
