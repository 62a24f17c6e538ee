"""Synchronous rounds under `system`, against times worked out by hand."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fl_experiments import InputError, load_table, run, sweep
from fl_experiments.algorithms import FedAvg
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, fleet_of, metrics_of, trained, trainer

DATA = clients_of([12, 6, 8, 4])
WORLD = f"{ALL_TRAIN} model=linear local.epochs=2"
MODEL_BYTES = 15 * 8
TRACE = "client,speed,bandwidth\n00,4,120\n01,12,60\n02,2,240\n03,1,30\n"
# Training and both transfers take 24 / 4 + 2 = 8, 12 / 12 + 4 = 5, 16 / 2 + 1 = 9 and 8 / 1 + 8 = 16 seconds.


@pytest.fixture
def trace(tmp_path):
    def written(text=TRACE):
        (path := tmp_path / "trace.csv").write_text(text)
        return f"system=trace system.path={path}"

    return written


def seconds_of(made):
    return [each["simulated/seconds"] for each in made.history]


def only(*clients):
    """The sampler's config, for a cohort of just these."""
    return {"_target_": f"{__name__}.fixed_cohort", "clients": list(clients)}


def fixed_cohort(population, size, round, rng, clients):
    return np.array(clients)


def test_a_round_lasts_as_long_as_its_slowest_client_and_changes_no_weight(trace):
    made, untimed = trained(f"{WORLD} {trace()}", data=DATA), trained(WORLD, data=DATA)
    assert seconds_of(made) == pytest.approx([16, 32]) and "simulated/seconds" not in untimed.history[0]
    assert_same_model(made, untimed, 0)


@pytest.mark.parametrize(
    ("overrides", "seconds"),
    [
        ("compression=top_k compression.fraction=0.2", 8 + 120 / 30 + 3 * 12 / 30),
        ("system.download_bandwidth=120", 8 + 1 + 4),
        ("algo=scaffold", 8 + 2 * 8),
        ("algo=ditto", 2 * 8 + 8),
        ("algo=local", 8),
        ("local.epochs=null local.steps=3 local.batch_size=2", 6 + 8),
    ],
)
def test_time_follows_the_samples_and_the_bytes(trace, overrides, seconds):
    assert seconds_of(trained(f"{WORLD} {trace()} {overrides}", 1, data=DATA)) == pytest.approx([seconds])


@pytest.mark.parametrize("engine", ["loop", "stacked engine.block=1"])
@pytest.mark.parametrize(
    ("overrides", "seconds", "in_time"),
    [
        ("system.deadline=8.5", 8.5, (0, 1)),
        ("system.deadline=20", 16, (0, 1, 2, 3)),
        ("clients_per_round=3 system.over_selection=0.3", 9, (0, 1, 2)),
        ("clients_per_round=3 system.over_selection=0.3 system.deadline=6", 6, (1,)),
    ],
)
def test_only_uploads_that_arrive_in_time_count(trace, engine, overrides, seconds, in_time):
    made = trained(f"{WORLD} {trace()} {overrides} engine={engine}", data=DATA)
    assert_same_model(made, trained(WORLD, data=DATA, sampler=only(*in_time)))
    first = made.history[0]
    assert first["simulated/seconds"] == pytest.approx(seconds) and first["train/clients_dropped"] == 4 - len(in_time)
    assert (first["bytes/up"], first["bytes/down"]) == (len(in_time) * MODEL_BYTES, 4 * MODEL_BYTES)


def test_a_round_without_arrivals_takes_its_time_and_leaves_the_model(trace):
    made = trained(f"{WORLD} {trace()} system.deadline=1", data=DATA)
    assert seconds_of(made) == [1, 2] and "No upload ever counted" in made.remarks()["inactive"]
    assert "inactive" not in trained(f"{WORLD} {trace()} system.deadline=5", data=DATA).remarks()
    assert_same_model(made, trainer(WORLD, data=DATA), 0)


def test_clients_drop_out_and_are_offline_as_often_as_the_trace_says(trace):
    chances = trace("speed,availability,dropout\n1,1,0\n1,0.5,0\n1,0,0\n1,1,0.25\n")
    fleet = fleet_of(trainer(f"{WORLD} {chances} system.period=10", data=DATA))
    online = np.concatenate([fleet.online(10.0 * period + 3) for period in range(2000)])
    assert np.bincount(online) / 2000 == pytest.approx([1, 0.5, 0, 1], abs=0.03)
    assert fleet.online(20).tolist() == fleet.online(29.9).tolist()
    seconds, arrives = fleet.jobs(np.full(4000, 3), np.arange(4000, dtype=np.uint64), np.full(4000, 8), 0, 0)
    assert arrives.mean() == pytest.approx(0.75, abs=0.02) and set(seconds[arrives]) == {8}
    assert stats.kstest(seconds[~arrives], stats.uniform(0, 8).cdf).pvalue > 0.01


def test_the_server_waits_until_somebody_is_online(trace):
    rarely = trace("availability\n0.1\n0\n0\n0\n")
    made = trained(f"{WORLD} {rarely} system.period=100", 3, data=DATA)
    assert_same_model(made, trained(WORLD, 3, data=DATA, sampler=only(0)))
    first = next(period for period in range(1000) if len(fleet_of(made).online(100 * period)))
    assert first > 0 and seconds_of(made)[0] == pytest.approx(100 * first + 24 / 100 + 2 * MODEL_BYTES / 1.25e6)


@pytest.mark.parametrize(
    ("system", "factor"), [("lognormal system.sigma=1.5", stats.lognorm(1.5)), ("uniform", stats.uniform(0.5, 1))]
)
def test_drawn_profiles_have_their_distribution_and_are_keyed_by_client(system, factor):
    common = f"data=synthetic data.on_demand=true data.rows=5 model=linear system={system} system.availability=0.3"
    many, few = (fleet_of(trainer(f"{common} data.clients={count}")).profiles for count in (3000, 20))
    assert stats.kstest(many.speed / 100, factor.cdf).pvalue > 0.01
    assert stats.kstest(many.bandwidth / 1.25e6, factor.cdf).pvalue > 0.01
    assert abs(stats.spearmanr(many.speed, many.bandwidth).statistic) < 0.05
    assert many.availability.mean() == pytest.approx(0.3, abs=0.02)
    assert np.array_equal(many.speed[:20], few.speed)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffClient;Speed;Bandwidth\r\n03;1,0;30\r\n02;2,0;240\r\n01;12,0;60\r\n00;4,0;120\r\n",
        "speed,bandwidth\n4,120\n12,60\n2,240\n1,30\n",
    ],
)
def test_a_trace_is_matched_by_name_or_else_by_order(trace, text):
    assert fleet_of(trainer(f"{WORLD} {trace(text)}", data=DATA)).profiles.speed.tolist() == [
        4,
        12,
        2,
        1,
    ]


def test_a_runs_clients_csv_is_a_trace_of_it(tmp_path):
    config, given = f"{WORLD} rounds=3".split(), {"data": DATA, "quiet": True}
    drawn = run(*config, "system=lognormal", "system.availability=0.6", folder=tmp_path / "drawn", **given).folder
    read = run(*config, "system=trace", f"system.path={drawn}/clients.csv", folder=tmp_path / "read", **given).folder
    assert metrics_of(read)[-1] == pytest.approx(metrics_of(drawn)[-1], rel=1e-5)


def test_clients_draw_among_other_numbers_of_rows_and_unused_parts_are_named(trace, caplog):
    with caplog.at_level(logging.WARNING):
        made = trainer(trace("speed,phone\n1,a\n2,b\n3,c\n"))
    assert set(fleet_of(made).profiles.speed) == {1, 2, 3} and "phone" in caplog.text


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (TRACE.replace("03,", "04,"), "", "no row for the clients '03'.* lists '04'"),
        (TRACE + "00,1,1\n", "", "row 6: the client '00' is listed twice"),
        (TRACE.replace("12,", "0,"), "", "row 3: the column 'speed' needs a number above 0"),
        (TRACE.replace("12,", ","), "", "row 3: the column 'speed' needs a number above 0"),
        (TRACE.replace("12,", "fast,"), "", "'fast' .* is not a number"),
        ("availability\n90\n", "", "needs a chance from 0 to 1"),
        ("availability\n0\n", "", "never online"),
        ("a,b\n1,2\n", "", "one or more of the columns speed"),
        (TRACE, "system.speed=3", "system.speed is set"),
        (TRACE, "system.over_selection=0.5", "needs spare clients"),
        (TRACE, "privacy=local system.deadline=9", "how many rows"),
        (TRACE, "privacy=central system.availability=0.5", "Poisson sampling"),
        (TRACE, "privacy=central clients_per_round=2 system.over_selection=0.5", "Poisson sampling"),
    ],
)
def test_mistakes_are_named(trace, text, overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} {trace(text)} {overrides}", data=DATA)


def test_time_resumes_exactly_and_a_changed_trace_is_refused(trace, tmp_path):
    lossy = "system.availability=0.7 system.period=5 system.dropout=0.3 clients_per_round=2 system.over_selection=0.5"
    config, given = f"{WORLD} {trace()} {lossy}".split(), {"data": DATA, "quiet": True}
    whole = run(*config, "rounds=6", folder=tmp_path / "whole", **given).folder
    parts = run(*config, "rounds=3", folder=tmp_path / "parts", **given).folder
    run(f"resume={parts}", "rounds=6", **given)
    assert metrics_of(parts) == metrics_of(whole)
    trace(TRACE.replace("12,", "13,"))
    with pytest.raises(InputError, match=r"content of system\.path"):
        run(f"resume={parts}", "rounds=7", **given)


def test_the_report_gives_the_time_to_the_target(tmp_path):
    config = "system=lognormal algo=fedavg,fedbuff seed=0,1 model=linear optimizer.lr=1 rounds=12 select.target=0.8"
    sweep(*config.split(), "hydra.launcher.processes=1", folder=tmp_path, quiet=True)
    for row in load_table(tmp_path).itertuples():
        histories = [metrics_of(folder) for folder in tmp_path.glob(f"algo-{row.algo}_*")]
        firsts = [
            next(each["simulated/seconds"] for each in rounds if each["val/accuracy"] >= 0.8) for rounds in histories
        ]
        assert (row.target, row.seeds_at_target) == (0.8, 2)
        assert row.seconds_to_target_mean == pytest.approx(np.mean(firsts))
    assert all("Seconds to target" in (tmp_path / name).read_text() for name in ("table.md", "table.tex"))
    assert {"seconds.pdf", "time_to_target.pdf"} <= {path.name for path in (tmp_path / "figures").iterdir()}


def test_a_sampler_cannot_put_an_offline_client_to_work(trace):
    config = f"{WORLD} " + trace("availability\n1\n1\n1\n0\n")
    with pytest.raises(InputError, match="client number 3, which is offline"):
        trained(config, data=DATA, sampler=only(0, 3))


class MoreForTheSmall(FedAvg):
    def train(self, clients, server):
        small = clients.federation.train.sizes[clients.ids] < 7
        replace(clients, ids=clients.ids[small], keys=clients.keys[small]).fit(server.weights)
        return clients.fit(server.weights)


def test_a_fit_of_some_clients_takes_only_their_time(trace):
    algo = {"_target_": f"{__name__}.MoreForTheSmall"}
    assert seconds_of(trained(f"{WORLD} {trace()}", 1, data=DATA, algo=algo)) == [16 + 8]
    assert seconds_of(trained(f"{WORLD} {trace()}", 1, data=DATA, algo=algo, sampler=only(1, 2))) == [9]


def test_a_late_period_still_ends():
    fleet = trainer(
        f"{WORLD} system=uniform system.availability=0.5 system.period=0.007", data=DATA
    ).assembly.timing.clock.fleet
    for now in np.linspace(1e6, 1e7, 100):
        assert fleet.period_at(fleet.next_period(now)) == fleet.period_at(now) + 1


@pytest.mark.parametrize("key", ["speed=1e-320", "period=1e-320", "over_selection=1e308"])
def test_values_that_would_overflow_are_refused(key):
    with pytest.raises(InputError, match=key.partition("=")[0]):
        trained(f"{WORLD} system=uniform system.availability=0.5 system.{key}", data=DATA)
