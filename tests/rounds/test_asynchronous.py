"""FedBuff and FedAsync against a plain simulation that trains each job when it starts, one event at a time."""

import copy
import logging
import signal
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fl_experiments import InputError, load_table, run, sweep
from fl_experiments.algorithms import Asynchronous, FedAvg, Upload
from tests.helpers import (
    ALL_TRAIN,
    assert_same_model,
    clients_of,
    fleet_of,
    forked,
    kept,
    metrics_of,
    trained,
    trainer,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("without_drawing")

SIZES, SPEEDS = [12, 6, 8, 4, 9], [7.1, 19.3, 2.3, 5.9, 4.7]
DATA = clients_of(SIZES)
WORLD = f"{ALL_TRAIN} local.epochs=2 local.batch_size=null"
BANDWIDTH = 1000


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    (path := tmp_path_factory.mktemp("trace") / "trace.csv").write_text("\n".join(["speed", *map(str, SPEEDS)]))
    return f"{WORLD} system=trace system.path={path} system.bandwidth={BANDWIDTH}"


def model(norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), norm(5), nn.Tanh(), nn.Linear(5, 3)).double()


def highest_numbers(population, size, round, rng):
    return population[-size:]


def transcription(made, rounds, server_step, buffer, at_work=5, mu=0.0, rate=lambda round: 0.1, deadline=np.inf):
    """Gives the weights, and each round's time and mean staleness. Idle clients start by `highest_numbers`."""
    federation, net = made.setup.federation, model()
    weights, now, version = parameters_to_vector(net.parameters()).detach(), 0.0, 0
    at_work_now, buffered, times, stalenesses = {}, [], [], []

    def local_training(client):
        own, rows = copy.deepcopy(net), federation.rows.take(federation.train[client])
        vector_to_parameters(weights.clone(), own.parameters())
        optimizer = torch.optim.SGD(own.parameters(), lr=rate(version + 1))
        for _ in range(2):
            optimizer.zero_grad()
            distance = (parameters_to_vector(own.parameters()) - weights).square().sum()
            (nn.functional.cross_entropy(own(rows["x"]), rows["y"]) + mu / 2 * distance).backward()
            optimizer.step()
        return parameters_to_vector(own.parameters()).detach()

    while version < rounds:
        while len(at_work_now) < at_work:
            client = max(set(range(5)) - set(at_work_now))
            seconds = 2 * SIZES[client] / SPEEDS[client] + 2 * 8 * len(weights) / BANDWIDTH
            result = local_training(client) if seconds <= deadline else None
            at_work_now[client] = now + min(seconds, deadline), version, weights, result
        client = min(at_work_now, key=lambda each: at_work_now[each][0])
        now, downloaded_at, downloaded, result = at_work_now.pop(client)
        buffered += [] if result is None else [(version - downloaded_at, downloaded, result)]
        if len(buffered) == buffer:
            weights, version = server_step(weights, buffered), version + 1
            times.append(now)
            stalenesses.append(np.mean([each[0] for each in buffered]))
            buffered = []
    return weights, times, stalenesses


def fedbuff_step(weight, server_rate=1.0):
    return lambda w, jobs: w - server_rate * sum(weight(age) * (old - new) for age, old, new in jobs) / len(jobs)


def fedasync_step(weight, alpha):
    return lambda w, jobs: (1 - alpha * weight(jobs[0][0])) * w + alpha * weight(jobs[0][0]) * jobs[0][2]


def root(age):
    return (1 + age) ** -0.5


def hinge(age):
    return 1 if age <= 2 else 1 / (3 * (age - 2) + 1)


CASES = {
    "algo=fedbuff algo.buffer=3": {"server_step": fedbuff_step(root), "buffer": 3},
    "algo=fedbuff algo.buffer=7 algo.mu=0.5 algo.exponent=1 server_optimizer.lr=0.5 engine.block=2": {
        "server_step": fedbuff_step(lambda age: 1 / (1 + age), 0.5),
        "buffer": 7,
        "mu": 0.5,
    },
    "algo=fedbuff algo.buffer=2 +algo@algo.client=fedprox algo.client.mu=0.3 system.deadline=4.2 engine=loop": {
        "server_step": fedbuff_step(root),
        "buffer": 2,
        "mu": 0.3,
        "deadline": 4.2,
    },
    "algo=fedbuff algo.buffer=2 algo.staleness=constant scheduler=exponential scheduler.gamma=0.8": {
        "server_step": fedbuff_step(lambda age: 1),
        "buffer": 2,
        "rate": lambda round: 0.1 * 0.8 ** (round - 1),
    },
    "algo=fedasync": {"server_step": fedasync_step(root, 0.6), "buffer": 1, "mu": 0.005},
    "algo=fedasync algo.alpha=0.9 algo.staleness=hinge algo.hinge_after=2 algo.hinge_slope=3 clients_per_round=4": {
        "server_step": fedasync_step(hinge, 0.9),
        "buffer": 1,
        "mu": 0.005,
        "at_work": 4,
    },
}


@pytest.mark.parametrize("overrides", CASES)
def test_it_matches_the_transcription_event_by_event(timed, overrides):
    made = trained(f"{timed} {overrides}", 14, model(), DATA, sampler={"_target_": f"{__name__}.highest_numbers"})
    weights, times, stalenesses = transcription(made, 14, **CASES[overrides])
    torch.testing.assert_close(made.model.weights, weights, rtol=0, atol=1e-12)
    assert [each["simulated/seconds"] for each in made.history] == pytest.approx(times)
    assert [each["train/staleness"] for each in made.history] == pytest.approx(stalenesses) and max(stalenesses) > 0.5


@pytest.mark.parametrize(
    ("sizes", "system"), [(SIZES * 2, "system=none"), ([6] * 10, "system=lognormal system.sigma=0")]
)
@pytest.mark.parametrize("more", ["server_optimizer=fedadam compression=top_k", "aggregator=median"])
def test_with_equal_speeds_and_a_buffer_of_the_cohort_fedbuff_is_fedavg(sizes, system, more):
    common = f"{ALL_TRAIN} clients_per_round=4 local.batch_size=3 {system} {more}"
    fedbuff, fedavg = (
        trained(f"{common} {each}", 4, model(nn.BatchNorm1d), clients_of([3 * size for size in sizes]))
        for each in ("algo=fedbuff algo.buffer=4", "weighting=uniform")
    )
    assert_same_model(fedbuff, fedavg, 1e-9)
    assert fedbuff.history[-1] == pytest.approx(fedavg.history[-1] | {"train/staleness": 0})


def test_all_arrivals_of_an_instant_are_taken_before_anybody_starts():
    made = trained(f"{WORLD} algo=fedbuff algo.buffer=2 clients_per_round=4", 6, model(), DATA)
    assert [each["train/staleness"] for each in made.history] == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("client", ["", "+algo@algo.client=fedprox"])
def test_a_buffer_of_several_versions_trains_as_one_stack(monkeypatch, client):
    config = "algo=fedbuff algo.buffer=4 partition.clients=100 clients_per_round=40 system=lognormal"
    made = trained(f"{config} {client}", 12)
    requests, fit = [], made.setup.engine.fit
    monkeypatch.setattr(made.setup.engine, "fit", lambda request: requests.append(request) or fit(request))
    made.advance(13)
    assert [len(each) for each in requests] == [4] and len(requests[0].start.weights.unique(dim=0)) > 1
    assert made.assembly.timing.versions.keys() == {job.round for job in made.assembly.timing.events.jobs}


@pytest.mark.parametrize("population", [12, 500])
def test_the_queue_keeps_its_places_filled_with_distinct_clients_that_are_online(population):
    common = f"data=synthetic data.on_demand=true data.rows=5 data.clients={population} model=linear algo=fedbuff"
    common += " algo.buffer=10"
    made = trainer(f"{common} clients_per_round=8 system=lognormal system.dropout=0.3")
    ended = 0
    for round in range(1, 60):
        jobs, attendance = made.assembly.timing.events.fill_buffer(round)
        assert (
            len({job.client for job in made.assembly.timing.events.jobs}) == len(made.assembly.timing.events.jobs) == 7
        )
        assert len({job.key for job in jobs}) == 10 and [job.end for job in jobs] == sorted(job.end for job in jobs)
        ended += attendance.ended
    assert 590 / ended == pytest.approx(0.7, abs=0.05)

    made = trainer(
        f"{common} clients_per_round=8 system=uniform system.spread=0 system.availability=0.3 system.period=0.2"
    )
    jobs = [job for round in range(1, 20) for job in made.assembly.timing.events.fill_buffer(round)[0]]
    seconds = made.setup.federation.train.sizes / 100 + 2 * 610 * 8 / 1.25e6
    assert all(job.client in fleet_of(made).online(job.end - seconds[job.client] + 1e-9) for job in jobs)


@dataclass(frozen=True)
class Counting(FedAvg):
    """It counts each client's jobs, and fails if it is not given one plain model."""

    def train(self, clients, server):
        assert server.weights.dim() == 1
        count = clients.recall("jobs", torch.zeros(())) + 1
        return replace(clients.fit(server.weights), memory={"jobs": count})


@dataclass(frozen=True)
class Twice(Asynchronous):
    from_round: int = 1

    def train(self, clients, server):
        first = clients.fit(server.weights)
        return clients.fit(first) if server.round >= self.from_round else first


def test_a_users_algorithm_sees_one_version_and_what_a_client_stored_earlier_in_the_buffer(timed):
    client = f"++algo.client={{_target_:{__name__}.Counting}}"
    made = trained(f"{timed} algo=fedbuff algo.buffer=12 {client}", 2, model(), DATA)
    assert sum(kept(made, "jobs").values()) == 24


def test_time_counts_every_fit_or_warns_that_it_cannot(timed, caplog):
    def first_arrival(from_round):
        algo = {"_target_": f"{__name__}.Twice", "from_round": from_round}
        return trained(timed, 4, model(), DATA, algo=algo).history[0]["simulated/seconds"]

    with caplog.at_level(logging.WARNING):
        assert first_arrival(1) == pytest.approx(2 * 12 / 19.3 + 2 * 43 * 8 / BANDWIDTH) and not caplog.text
        first_arrival(2)
    assert caplog.text.count("only an estimate") == 1


def test_under_local_privacy_each_upload_has_its_own_noise_and_is_accounted():
    config = f"{WORLD} algo=fedbuff algo.staleness=constant privacy=local optimizer.lr=1e-30 model.hidden=[300]"
    made = trainer(f"{config} algo.buffer=20", data=DATA)
    before = made.model.weights
    made.advance(1)  # each of the five clients sends four times
    assert float((made.model.weights - before).std()) == pytest.approx(20**-0.5, rel=0.05)
    calibrated = trained(f"{config} algo.buffer=7 clients_per_round=2 privacy.epsilon=3 rounds=4", 4, data=DATA)
    assert 2.99 < calibrated.history[-1]["privacy/epsilon"] <= 3


def test_batch_statistics_move_by_the_weight_of_their_upload():
    fedasync, alone = (
        trained(f"{WORLD} clients_per_round=1 {each}", 1, model(nn.BatchNorm1d), DATA)
        for each in ("algo=fedasync algo.alpha=0.25 algo.mu=0", "algo=fedavg")
    )
    ours, theirs = (each.context.layout.named(each.model)["1.running_var"] for each in (fedasync, alone))
    torch.testing.assert_close(ours, 0.75 * 1 + 0.25 * theirs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=fedbuff +algo@algo.client=scaffold", "Scaffold has its own combine"),
        ("algo=fedbuff +algo@algo.client=fedasync", "must be a synchronous algorithm"),
        ("algo=fedbuff +algo@algo.client=centralized", "centralized training has none"),
        ("algo=fedbuff +algo@algo.client=apfl optimizer=adam", "FedBuff with Apfl's formulas"),
        ("algo=fedbuff algo.client=fedprox", "must be a synchronous algorithm"),
        ("algo=fedbuff +algo@algo.client=fedsam algo.mu=1", "algo.client trains the clients"),
        ("algo=fedbuff algo.hinge_after=1", "algo.staleness is polynomial"),
        ("algo=fedbuff system=uniform system.over_selection=0.3", "waits for no cohort"),
        ("algo=fedbuff privacy=central", "Poisson sampling"),
        ("algo=fedbuff stragglers.fraction=0.5 stragglers.keep=false", "waits for nobody"),
        ("algo=fedasync aggregator=median", "nothing to weigh or compare"),
        ("algo=fedbuff algo.buffer=4 aggregator=krum", "Krum needs"),
    ],
)
def test_conflicts_are_refused_with_the_reason(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


def test_a_deadline_that_nobody_meets_ends_in_a_message(timed, monkeypatch):
    monkeypatch.setattr("fl_experiments.rounds.events.MOST_WAITS", 20)
    with pytest.raises(InputError, match=r"no upload arrives.*system\.deadline"):
        trained(f"{timed} algo=fedbuff system.deadline=0.1", 1, model(), DATA)


def run_until_killed(arguments):
    run(*arguments, callbacks=[lambda round: round.number == 29 and signal.pause()])


@pytest.mark.parametrize("algo", ["fedbuff algo.buffer=3 compression=top_k", "fedasync"])
def test_it_resumes_exactly_after_sigkill(algo, tmp_path):
    system = "system=lognormal system.dropout=0.1 system.availability=0.8 system.period=0.5"
    config = f"algo={algo} {system} scheduler=exponential rounds=30 checkpoint.every=7 device.threads=1".split()
    killed, lines = tmp_path / "killed", tmp_path / "killed" / "metrics.jsonl"
    with forked(run_until_killed, [*config, "hydra.run.dir=killed"], cwd=tmp_path) as process:
        wait_until(lambda: lines.exists() and lines.read_bytes().count(b"\n") > 10, process)
    run(f"resume={killed}", quiet=True)
    whole = run(*config, folder=tmp_path / "whole", quiet=True).folder
    assert process.exitcode == -signal.SIGKILL and metrics_of(killed) == metrics_of(whole)
    assert (killed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_a_sampler_that_repeats_itself_fills_every_place_in_a_large_population():
    config = "data=synthetic data.on_demand=true data.rows=5 data.clients=500 model=linear system=lognormal"
    made = trainer(f"{config} algo=fedasync clients_per_round=8", sampler={"_target_": f"{__name__}.highest_numbers"})
    for round in range(1, 20):
        made.assembly.timing.events.fill_buffer(round)
        assert len(made.assembly.timing.events.jobs) == 7


def test_drawing_by_size_leaves_places_free_while_only_clients_without_labels_are_idle():
    config = "data.labelled_fraction=0.02 partition.clients=30 clients_per_round=30 model=linear"
    made = trained(f"{config} algo=fedbuff algo.buffer=3 sampler=by_size system=lognormal")
    sizes = made.setup.federation.train.sizes
    assert not sizes.all() and len(made.assembly.timing.events.jobs) == np.count_nonzero(sizes) - 1


def test_several_batches_a_step_do_not_depend_on_the_other_clients_of_a_buffer(timed):
    config = f"{timed} algo=fedbuff algo.buffer=3 +algo@algo.client=per_fedavg"
    assert_same_model(*(trained(f"{config} {each}", 4, model(), DATA) for each in ("", "engine.block=1")))


def test_each_clients_part_has_a_row_in_the_table(tmp_path):
    config = "algo=fedbuff,fedasync +algo@algo.client=fedprox,fedsam rounds=1 model=linear hydra.launcher.processes=1"
    sweep(*config.split(), data=DATA, folder=tmp_path, quiet=True)
    assert len(load_table(tmp_path)) == 4


@dataclass(frozen=True, kw_only=True)
class Reporting(Asynchronous):
    """Each upload is counted, and a client adds up the rates of its jobs."""

    def declared_uploads(self, context):
        return [Upload("count", (1,), reduce="sum", exact=True)]

    def train(self, clients, server):
        trained, ones = clients.fit(server.weights), torch.ones(len(clients), 1, dtype=torch.float64)
        rates = clients.recall("rates", ones[0] * 0) + clients.rate
        return replace(
            trained, uploads={"count": ones}, memory={"rates": rates}, accumulates={"sum": ("count", clients.rate)}
        )

    def combine(self, server, means, participation):
        return means["update"], {"count": means["count"]}


def test_a_subclass_gets_exact_uploads_undiscounted_and_each_versions_own_factor(timed):
    algo = {"_target_": f"{__name__}.Reporting", "buffer": 3}
    made = trained(f"{timed} scheduler=exponential scheduler.gamma=0.5", 5, model(), DATA, algo=algo)
    assert made.history[-1]["train/staleness"] and float(made.held.memory["count"]) == pytest.approx(3)
    torch.testing.assert_close(kept(made, "sum"), kept(made, "rates"))


class Clustered(Asynchronous):
    def initial_state(self, server, context):
        return replace(server, models=server.for_clients(2))


@pytest.mark.parametrize(
    ("keys", "message"), [({}, "several models"), ({"staleness": "hing"}, "not 'hing'"), ({"buffer": 0}, "at least 1")]
)
def test_a_subclass_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        trainer(WORLD, model(), DATA, algo={"_target_": f"{__name__}.Clustered", **keys})


@pytest.mark.parametrize("limit", ["local.steps=2", "local.max_samples=2"])
def test_a_stream_is_timed_for_the_chunks_that_it_takes(sensors, limit, caplog):
    config = f"{sensors} {ALL_TRAIN} partition=iid bptt.mode=streaming bptt.length=1 local.batch_size=1 {limit}"
    system = "system=uniform system.spread=0 system.speed=1 system.bandwidth=1e30"
    made = trained(f"{config} {system} algo=fedbuff algo.buffer=2", 3)
    assert [each["simulated/seconds"] for each in made.history] == pytest.approx([2, 4, 6])
    assert "only an estimate" not in caplog.text
