import io
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

import fl_experiments as fl
from fl_experiments import predict
from fl_experiments.app.run.build_data import build_federation
from fl_experiments.data.roles import Role
from fl_experiments.errors import InputError
from tests.examples import ROOT, blocks, commands
from tests.helpers import assert_same_model, job, metrics_of, result_of, trained, trainer

KEYS = "data=series data.label=load data.client=site data.window=6 data.horizon=2"


def table(steps=50):
    """Two sites, row by row in time, with a trend. The test period begins at 40, and that of validation at 36."""
    rng = np.random.default_rng(0)
    time = np.arange(steps).repeat(2)
    load = np.tile([10, 500], steps) + time + np.tile([3, 30], steps) * np.sin(time) + rng.normal(size=2 * steps) / 9
    return pd.DataFrame({"site": ["a", "b"] * steps, "time": time, "load": load, "heat": rng.normal(size=2 * steps)})


@pytest.fixture
def saved(tmp_path):
    def save(frame, name="d.csv"):
        frame.to_csv(tmp_path / name, index=False)
        return f"{KEYS} data.path={tmp_path / name}"

    return save


def first_targets(overrides, frame):
    """For each role, the times that its windows forecast first."""
    federation = build_federation(job(overrides).config, torch.device("cpu"))
    times = frame["time"].to_numpy()[federation.indices]
    return {role: np.unique(times[federation.role == role]).tolist() for role in Role}


@pytest.mark.parametrize("more", ["", "partition=iid partition.clients=3 data.server_fraction=0.3 seed=4"])
def test_a_window_has_the_role_of_the_period_of_all_its_targets(saved, more):
    times = first_targets(f"{saved(table())} {more}", table())
    assert times[Role.VAL] == [36, 37, 38]
    assert times[Role.TEST] == [*range(40, 49)]
    assert times[Role.UNUSED] == [35, 39]


def test_no_client_trains_on_a_time_at_which_another_is_scored(saved):
    frame = table().query("site == 'a' or time < 40")
    overrides = saved(frame)
    times = first_targets(overrides, frame)
    assert max(times[Role.TRAIN]) == 34
    assert min(times[Role.TEST]) == 40
    assert min(first_targets(f"{overrides} data.cuts=each", frame)[Role.TEST]) == 32
    left_out = f"{saved(table(), 'all.csv')} data.holdout_clients=[b]"
    assert first_targets(left_out, table())[Role.HOLDOUT] == [*range(40, 49)]


@pytest.mark.parametrize("more", ["model=lstm data.scale=client", "partition=iid partition.clients=3"])
def test_later_values_change_no_weight(saved, more):
    def weights(name):
        return trained(f"{saved(frame, name)} {more} engine=loop", rounds=1).model.weights

    frame = table().assign(kind=["x", "x", "y", "y"] * 25)
    before = weights("d.csv")
    frame.loc[frame["time"] >= 36, ["load", "heat", "kind"]] = [1e4, -70, "z"]
    frame.loc[frame["time"] == 47, "load"] = np.nan
    assert torch.equal(weights("later.csv"), before)
    frame.loc[frame["time"] == 35, "load"] += 1
    assert not torch.equal(weights("past.csv"), before)


def test_both_engines_agree(saved):
    assert_same_model(*(trained(f"{saved(table())} engine={name}") for name in ("loop", "stacked")))


@pytest.mark.parametrize(("more", "kind"), [("model=lstm", "test"), ("algo=local data.scale=client", "test/personal")])
def test_the_scores_are_those_of_predict_and_of_the_last_value_in_the_datas_units(cli, saved, more, kind):
    frame = table()
    assert cli(saved(frame), more, "data.label=[load,heat] rounds=2 engine=loop hydra.run.dir=run")[0] == 0
    ends = range(40, 49)
    found = []
    for end in ends:
        saved(frame[frame["time"] < end], "new.csv")
        found.append(fl.predict_file("run", "new.csv"))
    found = pd.concat(found)
    last = found["last_time"].astype(int)
    known = frame.set_index(["site", "time"])
    truth = known.loc[list(zip(found["site"], last + found["steps_ahead"], strict=True))].to_numpy().ravel()
    naive = known.loc[list(zip(found["site"], last, strict=True))].to_numpy().ravel()
    metrics = result_of(Path("run"))["metrics"]
    for prefix, values in (("", found[["load", "heat"]].to_numpy().ravel()), ("naive_", naive)):
        assert metrics[f"{kind}/{prefix}rmse"] == pytest.approx(root_mean_squared_error(truth, values), rel=1e-5)
        assert metrics[f"{kind}/{prefix}mae"] == pytest.approx(mean_absolute_error(truth, values), rel=1e-5)


def test_windows_across_a_gap_or_a_missing_label_are_not_used(saved):
    gap = table().query("time != 20")
    assert first_targets(saved(gap), gap)[Role.TRAIN] == [*range(6, 19), *range(27, 35)]
    assert len(first_targets(f"{saved(gap)} data.gaps=ignore", gap)[Role.TRAIN]) == 28
    missing = table().assign(load=lambda frame: frame["load"].mask(frame["time"] == 20))
    assert first_targets(saved(missing, "m.csv"), missing)[Role.TRAIN] == [*range(6, 19), *range(27, 35)]


@pytest.mark.parametrize(
    ("step", "form", "key"),
    [
        ("MS", "%Y-%m-%d", ""),
        ("MS", "%Y%m", ""),
        ("D", "%Y%m%d", ""),
        ("h", "%Y-%m-%dT%H:%M%z", ""),
        ("D", "%d.%m.%Y", "data.time_format='%d.%m.%Y'"),
    ],
)
def test_dates_are_steps(saved, step, form, key):
    stamps = pd.date_range("2024-03-30", periods=50, freq=step, tz="Europe/Berlin").strftime(form)
    overrides = f"{saved(table().assign(time=stamps.repeat(2)))} {key}"
    assert first_targets(overrides, table())[Role.TRAIN] == [*range(6, 35)]


@pytest.mark.parametrize(
    ("change", "more", "message"),
    [
        (lambda frame: frame.iloc[[2, 1, 0, *range(3, 100)]], "", "row 4: the time '0' is earlier than that of row 2"),
        (None, "data.client=null", "row 3: the time '0' repeats.*data.client"),
        (lambda frame: frame.assign(time="1/2/24"), "", "data.time_format"),
        (lambda frame: frame.rename(columns={"time": "when"}), "", "data.time"),
        (lambda frame: frame[frame["time"] % 7 < 5], "", "a gap in time.*data.gaps=ignore"),
        (lambda frame: frame.assign(split=["train"] * 80 + ["test"] * 20), "", "split by time"),
        (None, "data.window=49", "longest series has 50 steps"),
        (None, "data.horizon=5", "validation period"),
        (None, "partition=file partition.path=x", "overlapping windows"),
        (None, "partition=iid data.holdout_clients=1", "test period"),
        (None, "augment.mixup=0.2", "not for masks or forecasts"),
        (None, "shift=noise", "last value"),
        (None, "privacy=example privacy.noise=1 data.scale=none", "lies in many"),
        (None, "privacy=central privacy.noise=1", "data.fit_path"),
        (None, "privacy=central data.scale=none partition=iid", "overlapping windows to many"),
        (None, "privacy=central data.scale=none algo=fltrust", "an algorithm that needs none"),
    ],
)
def test_refusals(saved, change, more, message):
    frame = change(table()) if change else table()
    with pytest.raises(InputError, match=message):
        trainer(f"{saved(frame)} engine=loop {more}")


def test_the_servers_windows_lie_in_the_training_period(saved):
    for more in ("algo=fltrust", "data.server_fraction=0.5 partition=iid partition.clients=2"):
        assert max(first_targets(f"{saved(table())} {more}", table())[Role.SERVER]) < 35


def test_a_run_resumes_exactly_and_predict_refuses_a_flawed_last_window(cli, saved):
    frame = table()
    assert cli(saved(frame), "rounds=3 hydra.run.dir=whole")[0] == 0
    assert cli(saved(frame), "rounds=1 hydra.run.dir=run")[0] == cli("resume=run rounds=3")[0] == 0
    assert metrics_of(Path("run")) == metrics_of(Path("whole"))
    for new, message in (
        (frame[:10], "has 5 steps"),
        (frame.drop(94), "not one step"),
        (frame.assign(time=frame["time"] * 2), "not one step"),
        (frame.assign(load=frame["load"].mask(frame["time"] == 44)), "label is missing"),
    ):
        saved(new, "new.csv")
        with pytest.raises(InputError, match=message):
            fl.predict_file("run", "new.csv")


def test_a_run_does_not_start_from_weights_that_trained_on_its_test_period(cli, saved):
    keys = f"{saved(table())} model=lstm engine=loop"
    assert cli(keys, "rounds=1 hydra.run.dir=first")[0] == 0
    trainer(f"{keys} init_from=first data.test_fraction=0.1")  # a later test period is accepted
    for overrides in (keys, keys.replace("window=6", "window=4")):
        with pytest.raises(InputError, match=r"Lower data\.test_fraction"):
            trainer(f"{overrides} init_from=first data.test_fraction=0.5")


def test_nor_from_weights_whose_last_targets_reach_into_it(cli, saved):
    keys = f"{saved(table())} model=lstm engine=loop data.horizon=6 data.val_fraction=0"
    assert cli(keys, "rounds=1 hydra.run.dir=first")[0] == 0  # its last window forecasts the steps 34 to 39
    for overrides in (keys, keys.replace("window=6", "window=4")):
        trainer(f"{overrides} init_from=first")  # the same test period is accepted
        with pytest.raises(InputError, match=r"Lower data\.test_fraction"):
            trainer(f"{overrides} init_from=first data.test_fraction=0.22")


@pytest.mark.usefixtures("without_drawing")
def test_the_docs_example_beats_the_last_value(cli):
    page = ROOT / "docs/sequences.md"
    exec(blocks(page, "python")[0], {})
    train, forecast, sweep = (shlex.split(line)[3:] for line in commands(page) if "load.csv" in line)
    assert "naive_rmse" in cli(train, "eval.every=20")[1]
    metrics = result_of(Path("outputs/load"))["metrics"]
    assert metrics["test/rmse"] < metrics["test/naive_rmse"] / 2
    found = pd.read_csv(io.StringIO(cli(forecast, main=predict.main)[1])).query("site == 'south'")
    assert found["load"].to_numpy() == pytest.approx(80 + 10 * np.sin(2 * np.pi * np.arange(16, 19) / 24), abs=3)
    assert "RMSE of the last value" in cli(sweep, "rounds=1 local.steps=1 engine=loop hydra.launcher.processes=1")[1]
