import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

from fl_experiments import Classification, Spec, from_tensors, run
from fl_experiments.core.plan import plan_scoring
from fl_experiments.core.requests import Score, tables_of
from fl_experiments.tasks.metrics import area_under_roc, class_scores, mean_average_precision
from tests.built_in import CrossEntropy
from tests.helpers import clients_of, result_of, trained, trainer


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_class_scores_equal_scikit_learns(rng):
    label = rng.choice([0, 1, 4], 200, p=[0.7, 0.2, 0.1])
    predicted = rng.choice([0, 1, 2], 200)
    assert class_scores(label, predicted) == pytest.approx(
        {
            "balanced_accuracy": sk.balanced_accuracy_score(label, predicted),
            "macro_f1": sk.f1_score(label, predicted, average="macro"),
        }
    )


def test_top5_accuracy_equals_scikit_learns_with_ties_and_is_absent_for_five_classes():
    def metrics(scores, label):
        task = Classification(Spec("class", (1,), scores.shape[1]), CrossEntropy(ignore_index=0))
        return task.metrics(task.measure(torch.from_numpy(scores), {"y": torch.from_numpy(label)}))

    rng = np.random.default_rng(1)
    scores = rng.random((300, 9)).round(1)
    label = rng.integers(0, 9, 300)
    expected = sk.top_k_accuracy_score(label[label > 0], scores[label > 0], k=5, labels=range(9))
    assert metrics(scores, label)["top5_accuracy"] == pytest.approx(expected)
    assert metrics(scores * np.nan, label)["top5_accuracy"] == 0
    assert "top5_accuracy" not in metrics(scores[:, :5], label % 5)


def test_map_equals_scikit_learns_with_ties_and_skips_classes_without_a_positive(rng):
    positive = rng.random((300, 4)) < [0.5, 0.1, 0.02, 0]
    scores = rng.random((300, 4)).round(1)
    expected = sk.average_precision_score(positive[:, :3], scores[:, :3])
    assert mean_average_precision(positive, scores)["map"] == pytest.approx(expected)


def test_interpolated_precision_takes_the_best_of_the_later_ranks():
    # Hits at ranks 2 and 3 have the precisions 1/2 and 2/3.
    found = mean_average_precision(np.array([[False], [True], [True]]), np.array([[3.0], [2.0], [1.0]]))
    assert found == pytest.approx({"map": 7 / 12, "map_interpolated": 2 / 3})


@pytest.mark.parametrize("target", ["regression", "multilabel"])
def test_other_tasks_equal_scikit_learn(target):
    torch.manual_seed(0)
    x = torch.randn(80, 3, dtype=torch.float64)
    y = torch.randn(80, 2, dtype=torch.float64)
    if target == "multilabel":
        y = (y > 0).double()
    made = trained("partition.clients=2 data.allow_repeats=true", data=from_tensors(x, y, test=(x[:50], y[:50])))
    found = made.evaluate(2).metrics
    made.context.layout.write(made.model)
    output = made.context.module(x[:50]).detach().numpy()
    y = y[:50].numpy()
    if target == "regression":
        expected = {"rmse": sk.mean_squared_error(y, output) ** 0.5, "r2": sk.r2_score(y, output)}
    else:
        expected = {
            "auc": sk.roc_auc_score(y, output),
            "map": sk.average_precision_score(y, output),
            "macro_f1": sk.f1_score(y, output > 0, average="macro"),
        }
    assert {name: found[f"test/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_perplexity_neither_divides_by_zero_nor_overflows(verses):
    task = trainer(f"{verses} engine=loop").context.task
    assert task.metrics({"token_nll": torch.zeros(0), "queries": torch.zeros(0)}) == {}
    assert task.metrics({"token_nll": torch.tensor([1e6]), "queries": torch.ones(1)})["perplexity"] == math.inf


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_equals_scikit_learns_with_ties(classes, rng):
    task = trainer(data=clients_of([9], classes=classes)).context.task
    logits = torch.from_numpy(rng.normal(size=(300, classes)).round())
    label = rng.integers(classes, size=300)
    chances = logits.softmax(1).numpy()
    expected = sk.roc_auc_score(label, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert task.metrics(task.measure(logits, {"y": torch.from_numpy(label)}))["auc"] == pytest.approx(expected)


def test_auc_leaves_out_the_classes_that_do_not_define_it():
    positive = np.array([[1, 0, 1], [0, 0, 1], [0, 0, 1]], bool)
    scores = np.array([[2.0] * 3, [1.0] * 3, [2.0] * 3])
    assert area_under_roc(positive, scores) == {"auc": 0.75}
    assert area_under_roc(positive[:, 1:], scores[:, 1:]) == {}


def test_auc_can_select_although_the_first_batch_has_one_class(tmp_path):
    config = ["rounds=1", "select.metric=val/auc", "eval.batch_size=1", "data.val_fraction=0.4"]
    done = run(*config, data=clients_of([20]), folder=tmp_path / "run", quiet=True)
    assert result_of(done.folder)["select"] == {"metric": "val/auc", "mode": "max", "target": None}


class Picky(Classification):
    def measure(self, output, batch):
        return super().measure(output, batch) | {"top": output.amax(1)}

    def metrics(self, columns):
        if len(columns["label"].unique()) < 2:
            raise ValueError("one class")
        return super().metrics(columns) | {"top": float(columns["top"].max())}


def test_every_metric_reaches_clients_csv(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(43, 4)
    y = torch.tensor([0, 1, 2, 2] * 10 + [0] * 3)
    client = np.array([*"abcab" * 8, *"ddd"])
    file = tmp_path / "d.npz"
    np.savez(file, x=x, y=y, client=client)
    config = (
        f"data=arrays data.path={file} data.test_path={file} data.allow_repeats=true algo=ditto rounds=1 task=picky"
    )
    (tmp_path / "task").mkdir()
    (tmp_path / "task/picky.yaml").write_text(f"_target_: {__name__}.Picky")
    done = run(*config.split(), config_dir=tmp_path, folder=tmp_path / "run", quiet=True)
    found = pd.read_csv(done.folder / "clients.csv", index_col="client")
    pooled = {name for name in done.metrics if name.startswith(("val/", "test/")) and "client_" not in name}
    assert pooled <= set(found)
    assert "test/personal/top" in pooled
    for name in "abc":
        logits = done.model.cpu()(x[client == name]).detach()
        label = y[client == name]
        expected = [logits.max().item(), sk.roc_auc_score(label, logits.softmax(1), multi_class="ovr")]
        assert found.loc[name, ["test/top", "test/auc"]].tolist() == pytest.approx(expected, abs=1e-5)
    assert found.loc["d", ["test/top", "test/accuracy"]].isna().tolist() == [True, False]


@pytest.mark.parametrize("data", ["{sensors}", "{sensors} bptt.mode=chunked bptt.length=3", "{verses}"])
def test_a_clients_metrics_of_sequences_are_those_of_its_rows_alone(data, sensors, verses):
    made = trainer(data.format(sensors=sensors, verses=verses) + " data.test_fraction=0.5")
    found = made.evaluator.all_by_client(made.evaluate(0))
    federation = made.setup.federation
    for client in range(len(federation.names)):
        plan = plan_scoring(federation.test.of(np.array([client])), 4)
        alone = made.setup.engine.score(
            Score(np.zeros(1, int), tables_of(federation.rows, 1), plan, made.model.for_clients(1))
        )
        expected = made.context.task.metrics(alone)
        assert expected
        assert {name: found[f"test/{name}"][client] for name in expected} == pytest.approx(expected)
