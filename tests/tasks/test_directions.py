"""A run selects in the direction that its task declares, and by a score that means something."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from fl_experiments import InputError, Task, from_tensors, load_table, run
from fl_experiments.app.terminal import headline
from fl_experiments.rounds.run_loop import RunLoop
from tests.helpers import clients_of, metrics_of, result_of

X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
LINEAR = from_tensors(X, X[:, 0] - X[:, 1] / 2, client=np.arange(120) % 3)
TAGS = (torch.rand(120, 6, generator=torch.Generator().manual_seed(1)) < 0.1).float()
NOISE = from_tensors(X[:80], TAGS[:80], client=np.arange(80) % 3, test=(X[80:], TAGS[80:]))


class Undeclared(Task):
    def measure(self, output, batch):
        return {"squared": (output - batch["y"]).square().mean(1)}

    def metrics(self, columns):
        mse = float(columns["squared"].mean())
        return {"mse": mse, "error_free": -mse, "worst/loss": mse}


class Declared(Undeclared):
    directions = {"mse": "min"}  # noqa: RUF012


class Extended(Declared):
    directions = {"error_free": "max"}  # noqa: RUF012


class Misdeclared(Undeclared):
    directions = {"mse": "lower"}  # noqa: RUF012


@pytest.fixture
def with_task(tmp_path):
    """Runs a task of this file on the linear data."""

    def start(task, overrides):
        (tmp_path / "task").mkdir(exist_ok=True)
        (tmp_path / "task/own.yaml").write_text(f"_target_: {__name__}.{task.__name__}")
        config = f"task=own model=linear engine=loop rounds=3 optimizer.lr=0.02 {overrides}"
        return run(*config.split(), data=LINEAR, config_dir=tmp_path, folder=tmp_path / "run", quiet=True).folder

    return start


@pytest.mark.parametrize(
    ("metric", "choose", "more"),
    [
        ("val/mse", min, "select.fall_back=true"),
        ("val/error_free", max, ""),
        ("val/personal/mse", min, "algo=ditto"),
        ("val/finetuned/mse", min, "eval.finetune_steps=1"),
    ],
)
def test_the_declared_direction_selects_and_drives_the_plateau(with_task, metric, choose, more):
    folder = with_task(Extended, f"select.metric={metric} scheduler=plateau scheduler.patience=0 {more}")
    rounds = metrics_of(folder)
    result = result_of(folder)
    assert result["best"]["round"] == choose(rounds, key=lambda each: each[metric])["round"] == 3
    assert [each["train/rate"] for each in rounds] == [0.02] * 3
    assert result["directions"][metric] == result["directions"][metric.replace("val", "test")] == choose.__name__
    assert "val/worst/loss" not in result["directions"]


@pytest.mark.parametrize("name", ["mse", "error_free", "worst/loss"])
def test_no_direction_is_guessed_from_a_name(with_task, tmp_path, name):
    with pytest.raises(InputError, match=f'directions = {{"{name}": "min"}}.*select.mode'):
        with_task(Undeclared, f"select.metric=val/{name}")
    assert not (tmp_path / "run").exists()


def test_the_config_can_give_the_direction(with_task):
    result = result_of(with_task(Undeclared, "select.metric=val/mse select.mode=min"))
    assert result["best"]["round"] == 3
    assert result["directions"]["test/mse"] == "min"


def test_a_direction_is_max_or_min(with_task):
    with pytest.raises(InputError, match="gives 'mse' 'lower'"):
        with_task(Misdeclared, "")


@pytest.mark.parametrize("data", [clients_of([30, 30]), LINEAR, NOISE, "{sensors}", "{verses}"])
def test_every_built_in_score_has_its_direction(data, sensors, verses, tmp_path):
    overrides = ["rounds=1", "engine=loop", "local.steps=1"]
    if isinstance(data, str):
        overrides += data.format(sensors=sensors, verses=verses).split()
        data = None
    result = result_of(run(*overrides, data=data, folder=tmp_path / "run", quiet=True).folder)
    lower = {"loss", "rmse", "mae", "perplexity", "loss_per_query", "client_accuracy_std"}
    scores = [name for name in result["metrics"] if name.startswith(("val/", "test/"))]
    expected = {name: "min" if name.rpartition("/")[2] in lower else "max" for name in scores}
    assert expected
    assert {name: result["directions"].get(name) for name in scores} == expected


def test_multi_label_data_selects_by_map(tmp_path):
    done = run("rounds=3", "eval.batch_size=1", "engine=loop", data=NOISE, folder=tmp_path / "run", quiet=True)
    result = result_of(done.folder)
    assert result["select"]["metric"] == "val/map"
    assert result["best"]["round"] == max(metrics_of(done.folder), key=lambda each: each["val/map"])["round"]
    expected = average_precision_score(TAGS[80:], done.model.cpu()(X[80:]).detach())
    assert done.metrics["test/map"] == pytest.approx(expected)
    shown = headline(done.metrics, selected="val/map")
    assert "val/map" in shown
    assert "accuracy" not in shown


def test_a_table_shows_map_also_without_validation_rows(tmp_path):
    done = run("rounds=1", "data.val_fraction=0", "engine=loop", data=NOISE, folder=tmp_path / "run", quiet=True)
    assert load_table(done.folder)["test_mean"].item() == pytest.approx(done.metrics["test/map"])


def test_a_run_from_before_declarations_resumes_as_it_selected(with_task, tmp_path, monkeypatch):
    state = RunLoop.state
    with monkeypatch.context() as earlier:
        earlier.setattr(RunLoop, "state", lambda loop: {k: v for k, v in state(loop).items() if k != "select"})
        earlier.setattr(RunLoop, "_choose_mode", lambda loop, metric: "max")
        earlier.setattr("fl_experiments.rounds.run_loop._MAIN_SCORES", {})
        own = with_task(Undeclared, "select.metric=val/mse")
        tagged = run("rounds=1", "engine=loop", data=NOISE, folder=tmp_path / "tagged", quiet=True).folder
    for rounds in (4, 5):  # the second time, the checkpoint says how
        for folder, data, metric in ((own, LINEAR, "val/mse"), (tagged, NOISE, "val/accuracy")):
            run(f"resume={folder}", f"rounds={rounds}", f"trust={json.dumps([__name__])}", data=data, quiet=True)
            assert result_of(folder)["select"] == {"metric": metric, "mode": "max", "target": None}
