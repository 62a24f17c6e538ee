"""Rounds that are programs of exchanges: their bytes and time by hand, their identities, and what is refused."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from fl_experiments import InputError, load_model, load_results, load_table, run, sweep
from fl_experiments.algorithms import FedAvg, Upload
from fl_experiments.parts.part import Part
from tests.helpers import ALL_TRAIN, EXACT, assert_same_model, clients_of, kept, metrics_of, trained, trainer

pytestmark = pytest.mark.usefixtures("without_drawing")

SIZES = [13, 4, 9, 22, 6, 8]
DATA = clients_of(SIZES)
WORLD = f"{ALL_TRAIN} model.hidden=[8] local.batch_size=4"
WEIGHTS = 4 * 8 + 8 + 8 * 3 + 3


def of_width(units):
    return 4 * units + units + units * 3 + 3


def own(kind, **keys):
    return {"_target_": f"{__name__}.{kind.__name__}", **keys}


@pytest.mark.parametrize(
    ("config", "up", "down"),
    [
        ("algo=fltrust", 6 * WEIGHTS, 6 * WEIGHTS),
        ("algo=fedamp", 6 * WEIGHTS, 6 * WEIGHTS),
        ("algo=diloco", 6 * WEIGHTS, 6 * WEIGHTS),
        ("algo=feddf algo.steps=1", 6 * WEIGHTS, 6 * WEIGHTS),
        ("algo=feddf algo.steps=1 +model@client_models.small=linear", 3 * WEIGHTS + 3 * 15, 3 * WEIGHTS + 3 * 15),
        ("algo=heterofl algo.widths=[1,0.5,0.2]", *[2 * (WEIGHTS + of_width(4) + of_width(2))] * 2),
        ("algo=heterofl algo.widths=[0.5] algo.mask_classes=true", 6 * (of_width(4) + 3), 6 * of_width(4)),
        ("algo=gossip", 6 * 2 * WEIGHTS, 0),
        ("algo=gossip topology=complete", 6 * 5 * WEIGHTS, 0),
        ("algo=gossip topology=torus", 6 * 3 * WEIGHTS, 0),  # in 2 × 3, the rows above and below are one
        ("algo=gossip topology=exponential", 6 * 4 * WEIGHTS, 0),  # 4 places on is 2 places back
        ("algo=gossip topology=regular topology.degree=3", 6 * 3 * WEIGHTS, 0),
    ],
)
def test_bytes_equal_a_count_by_hand(config, up, down):
    metrics = trained(f"{WORLD} {config}", 2, data=DATA).history[-1]
    assert (metrics["bytes/up"], metrics["bytes/down"]) == (2 * 8 * up, 2 * 8 * down)
    assert (metrics["train/clients"], metrics["train/clients_dropped"]) == (6, 0)


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        # The widths work at the same time. Client 3 has the most rows, and half the width.
        ("algo=heterofl algo.widths=[1,0.5]", 22 / 2 + 2 * 8 * of_width(4) / 1000),
        # First all send, and then all receive and train.
        ("algo=fedamp", 22 / 2 + 2 * 8 * WEIGHTS / 1000),
        # A node sends to two neighbours, and receives from two.
        ("algo=gossip", 22 / 2 + 4 * 8 * WEIGHTS / 1000),
    ],
)
def test_simulated_time_by_hand(config, seconds):
    system = "system=uniform system.spread=0 system.speed=2 system.bandwidth=1000"
    assert trained(f"{WORLD} {system} {config}", 1, data=DATA).history[0]["simulated/seconds"] == pytest.approx(seconds)


def personal(made):
    return made.algorithm.personal(made.scored_clients(np.arange(6), 3), made.server_state(3)).weights


def test_fedamp_without_a_pull_and_gossip_without_edges_are_local_training(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\n00,00\n")
    alone = personal(trained(f"{WORLD} algo=local", 3, data=DATA))
    for config in ("algo=fedamp algo.lam=0", f"algo=gossip topology=file topology.path={tmp_path}/edges.csv"):
        torch.testing.assert_close(personal(trained(f"{WORLD} {config}", 3, data=DATA)), alone)


def test_without_training_a_ring_keeps_the_mean_and_its_disagreement_shrinks_by_the_second_eigenvalue():
    made = trained(f"{WORLD} algo=gossip", 1, data=DATA)
    mean = made.model.weights
    made.rates = lambda round: (0.0, 0.0)
    spreads = [made.advance(round)["train/disagreement"] for round in range(2, 25)]
    torch.testing.assert_close(made.model.weights, mean)
    assert math.sqrt(spreads[-1] / spreads[-2]) == pytest.approx(1 / 3 + 2 / 3 * math.cos(2 * math.pi / 6))


def test_metropolis_weights_keep_the_mean_on_a_star(tmp_path):
    (tmp_path / "star.csv").write_text("source,target\n" + "".join(f"00,0{leaf}\n" for leaf in range(1, 6)))
    graph = trainer(f"{WORLD} algo=gossip topology=file topology.path={tmp_path}/star.csv", data=DATA).assembly.topology
    values = torch.eye(6, dtype=torch.float64)
    expected = torch.diag(torch.tensor([1, 5, 5, 5, 5, 5.0])).double()
    expected[0, 1:] = expected[1:, 0] = 1
    torch.testing.assert_close(graph.mix(np.arange(6), values, values), expected / 6)


def test_a_large_ring_mixes_as_a_small_one():
    graph = trainer("algo=gossip data=synthetic data.clients=1100 model=linear").assembly.topology
    values = torch.arange(1100.0)[:, None]
    torch.testing.assert_close(graph.mix(np.arange(1100), values, values)[1:-1], values[1:-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\n00,07\n", "row 2: '07' is no client"),
        ("source,target,weight\n00,01,2\n", "no others"),
        ("00,01\n01,02\n", "source and target"),
    ],
)
def test_a_bad_file_of_edges_is_refused(tmp_path, text, message):
    (tmp_path / "edges.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} algo=gossip topology=file topology.path={tmp_path}/edges.csv", data=DATA)


def test_a_changed_file_of_edges_is_noticed(tmp_path):
    (edges := tmp_path / "edges.csv").write_text("source,target\n00,01\n")
    folder = run("algo=gossip", "topology=file", f"topology.path={edges}", "rounds=1", data=DATA, quiet=True).folder
    edges.write_text("source,target\n00,02\n")
    with pytest.raises(InputError, match=r"content of topology\.path"):
        run(f"resume={folder}", "rounds=2", data=DATA, quiet=True)


def test_fltrust_ignores_the_size_of_an_upload_and_steps_no_further_than_the_server():
    plain, scaled = (
        trained(f"{WORLD} algo=fltrust {faults}", 3, data=DATA)
        for faults in ("", "faults.fraction=0.5 faults.kind=label_flip faults.scale=1")
    )
    larger = trained(f"{WORLD} algo=fltrust faults.fraction=0.5 faults.kind=label_flip faults.scale=1e6", 3, data=DATA)
    assert_same_model(scaled, larger)
    assert not torch.allclose(plain.model.weights, scaled.model.weights)


def test_fltrust_withstands_a_majority_that_breaks_the_median():
    attack = "partition=iid model=linear faults.fraction=0.6 faults.scale=5"
    scores = [trained(f"{attack} {each}", 30).evaluate(30).metrics for each in ("algo=fltrust", "aggregator=median")]
    assert scores[0]["test/accuracy"] > 0.85 and scores[1]["test/accuracy"] < 0.5


def test_identical_teachers_teach_nothing():
    start = trainer(f"{WORLD} algo=feddf", data=DATA)
    assert_same_model(trained(f"{WORLD} algo=feddf algo.steps=1 optimizer.lr=0", 1, data=DATA), start, 1e-7)


def test_each_architecture_is_scored_saved_and_resumed(tmp_path):
    config = f"{EXACT} algo=feddf algo.steps=2 model.hidden=[8] +model@client_models.small=linear".split()
    given = {"data": clients_of([40] * 4), "quiet": True}
    whole = run(*config, "rounds=3", folder=tmp_path / "whole", **given)
    parts = run(*config, "rounds=1", folder=tmp_path / "parts", **given).folder
    run(f"resume={parts}", "rounds=3", **given)
    assert metrics_of(parts) == metrics_of(whole.folder)

    federation = trainer(" ".join(config), data=given["data"]).setup.federation
    batch = federation.rows.take(federation.test.rows)
    for client, metric, layers in (("01", "test/model_small/loss", 1), ("02", "test/loss", 2)):
        model = load_model(whole.folder, client=client)
        assert sum(isinstance(layer, nn.Linear) for layer in model.modules()) == layers
        assert nn.functional.cross_entropy(model(batch["x"]), batch["y"]).item() == pytest.approx(whole.metrics[metric])


@pytest.mark.parametrize("engine", ["loop", "stacked"])
@pytest.mark.parametrize(
    "optimizer",
    ["optimizer=adamw", "optimizer=adam optimizer.amsgrad=true", "optimizer.momentum=0.9 optimizer.dampening=0.3"],
)
def test_one_client_that_keeps_its_optimizer_trains_without_interruption(engine, optimizer):
    common = f"{WORLD} {optimizer} optimizer.lr=0.01"
    whole = trained(f"{common} algo=centralized", 3, data=clients_of([14]))
    for method in (
        "local.keep_optimizer=true",
        "algo=diloco server_optimizer=sgd" + " optimizer=sgd" * ("=ada" not in optimizer),
    ):
        assert_same_model(trained(f"{common} {method} engine={engine}", 3, data=clients_of([14])), whole)
    assert not torch.allclose(trained(common, 3, data=clients_of([14])).model.weights, whole.model.weights)


@pytest.mark.parametrize("optimizer", ["rmsprop", "adagrad", "adamax", "adadelta"])
def test_any_torch_optimizer_can_be_kept(optimizer):
    common = f"{WORLD} optimizer={optimizer}"
    whole = trained(f"{common} algo=centralized", 3, data=clients_of([14]))
    assert_same_model(trained(f"{common} local.keep_optimizer=true", 3, data=clients_of([14])), whole)


def test_a_client_that_is_dropped_keeps_its_earlier_optimizer():
    made = trained(f"{WORLD} algo=diloco system=uniform system.dropout=0.5", 1, data=DATA)
    assert len(kept(made, "optimizer of fit 0")) == made.history[0]["train/clients"] < 6


class Residual(nn.Module):
    def __init__(self, join=torch.add, joined=8):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.head, self.join = nn.BatchNorm2d(8), nn.Linear(joined * 16, 3), join

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype)).relu()
        return self.head(self.join(x, self.norm(self.second(x))).flatten(1))


IMAGES = clients_of(SIZES, shape=(1, 4, 4))


def test_a_narrow_client_changes_only_its_slice_and_statistics_are_measured_on_all_rows():
    made = trainer(f"{ALL_TRAIN} algo=heterofl algo.widths=[0.25]", Residual(), IMAGES)
    before = made.context.layout.named(made.model)
    made.advance(1)
    after = made.context.layout.named(made.model)
    moved = {
        name: (after[name] != before[name]).nonzero().amax(0).add(1).tolist()
        for name in ("second.weight", "head.weight")
    }
    assert moved == {"second.weight": [2, 2, 3, 3], "head.weight": [3, 2 * 16]}

    made.context.layout.write(made.model)
    module, rows = made.context.module, made.setup.federation.rows.take(np.arange(sum(SIZES)))
    torch.testing.assert_close(
        after["norm.running_mean"], module.second(module.first(rows["x"]).relu()).mean((0, 2, 3))
    )


@pytest.mark.parametrize("model", ["cnn model.norm=group", "resnet18", "vgg", "lenet model.norm=batch"])
def test_built_in_models_can_be_narrowed(model):
    made = trainer(f"{ALL_TRAIN} algo=heterofl algo.widths=[0.25] model={model}", data=IMAGES)
    narrow = made.setup.architectures.narrowed(0.25, True).context.layout.weights.size
    assert 1 / 17 < narrow / made.context.layout.weights.size < 1 / 10


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), "no hidden layer"),
        (lambda: Residual(lambda a, b: torch.cat([a, b], 1), 16), "concatenated"),
        (
            lambda: nn.Sequential(
                nn.Flatten(), nn.Linear(16, 8), nn.Unflatten(1, (2, 4)), nn.Flatten(), nn.Linear(8, 3)
            ),
            "fails",
        ),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.PReLU(8), nn.Linear(8, 3)), "a PReLU"),
    ],
)
def test_a_model_whose_first_units_form_no_model_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{ALL_TRAIN} algo=heterofl", model(), IMAGES)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("algo=fltrust aggregator=median", "by its own rule"),
        ("algo=feddf aggregator=median", "protects only what passes"),
        ("algo=heterofl faults.fraction=0.3 faults.kind=ipm", "all of a round's honest uploads"),
        ("algo=fedbuff +algo@algo.client=diloco", "also chooses the optimizer"),
        ("algo=gossip weighting=examples", "weighs the clients itself"),
        ("algo=fltrust privacy=central", "needs single uploads"),
        ("algo=fedamp server_optimizer=adam", "takes no step"),
        ("algo=fedamp compression=top_k", "sends whole models"),
        ("algo=gossip privacy=local", "sends whole models"),
        ("algo=gossip topology=none", "needs a graph"),
        ("algo=gossip replay.fraction=0.1", "takes no step"),
        ("algo=heterofl aggregator=median", "whole cohort"),
        ("algo=heterofl model.norm=batch privacy=local", "BatchNorm"),
        ("topology=ring", "talk to the server only"),
        ("+model@client_models.small=linear", "trains one architecture"),
        ("algo=heterofl +model@client_models.small=linear", "trains one architecture"),
        ("algo=fednova optimizer.momentum=0.5 local.keep_optimizer=true", "starts at 0"),
        ("local.keep_optimizer=true", "has no state"),
        ("algo=diloco local.keep_optimizer=false", "always keeps"),
    ],
)
def test_what_a_round_cannot_take_is_refused_before_it_begins(config, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} {config}", data=DATA)


@dataclass(frozen=True)
class Program(FedAvg):
    """Runs one of the functions below as its round."""

    name: str

    def initial_state(self, server, context):
        return replace(server, memory={"secret": torch.ones(2)})

    def run_round(self, server):
        return globals()[self.name](self, server)


def as_in_the_default(self, server):
    replies = server.exchange(server.select(), self.train)
    return server.step(*self.combine(server.state, replies.means, replies.participation))


def twice(self, server):
    cohort = server.select()
    for _ in range(2):
        server.step(server.exchange(cohort, self.train).means["update"])
    return server.state


def by_gradients(self, server):
    def work(clients, received):
        return clients.reply(gradient=clients.gradient(received.weights))

    return server.step(0.1 * server.exchange(server.select(), work, uploads=[Upload("gradient")]).means["gradient"])


def from_own_starts(self, server):
    cohort = server.select()
    starts = server.state.weights * torch.from_numpy(cohort + 1)[:, None]
    replies = server.exchange(cohort, lambda clients, got: clients.reply(got.weights * 2), start=starts, keep="each")
    torch.testing.assert_close(
        replies.models.weights, 2 * server.state.weights * torch.tensor(replies.senders + 1)[:, None]
    )
    server.record_metric("checked", len(replies.senders))
    return server.state


@pytest.mark.parametrize("config", ["", "privacy=central", "aggregator=median faults.fraction=0.3", "model.norm=batch"])
def test_the_default_round_can_be_written_out(config):
    config = f"{WORLD} clients_per_round=4 server_optimizer=adam {config}"
    written = trained(config, 3, data=DATA, algo=own(Program, name="as_in_the_default"))
    usual = trained(config, 3, data=DATA)
    assert_same_model(written, usual, 0)
    assert written.history == usual.history


def test_full_gradients_make_one_step_of_centralized_descent():
    made = trained(f"{WORLD} engine.block=4", 2, data=DATA, algo=own(Program, name="by_gradients"))
    assert_same_model(made, trained(f"{WORLD} algo=centralized local.batch_size=null", 2, data=DATA))


def test_each_client_can_start_from_a_model_of_its_own_and_replies_keep_the_cohorts_order():
    config = f"{WORLD} engine.block=4 system=uniform system.dropout=0.3"
    assert 0 < trained(config, 1, data=DATA, algo=own(Program, name="from_own_starts")).history[0]["checked"] < 6


def test_work_that_is_done_again_has_new_batches_and_costs_privacy_again():
    program = own(Program, name="twice")
    made = trainer(WORLD, data=DATA, algo=program)
    plans = []
    made.parts.append(watcher := Part())
    watcher.collect = lambda block: plans.append(block.clients.plan.batches)
    made.advance(1)
    assert not np.array_equal(*plans) and np.array_equal(np.unique(plans[0]), np.unique(plans[1]))

    for privacy in ("local", "example"):
        config = f"{WORLD} privacy={privacy}"
        once, again = trained(config, 4, data=DATA), trained(config, 2, data=DATA, algo=program)
        assert again.history[-1]["privacy/epsilon"] == pytest.approx(once.history[-1]["privacy/epsilon"])
        fitted = trained(f"{config} privacy.epsilon=9 rounds=3", 3, data=DATA, algo=program)
        assert fitted.history[-1]["privacy/epsilon"] == pytest.approx(9, rel=0.02)
    with pytest.raises(InputError, match="several exchanges"):
        trainer(f"{WORLD} privacy=central", data=DATA, algo=program)


def mifa(self, server):
    """Gu et al., 2021: the step is the mean of every client's last update."""
    replies = server.exchange(server.select(), self.train, keep="each")
    server.store("last", replies.senders, replies["update"] / server.rate)
    last = server.recall("last", server.federation.trainable, torch.zeros_like(server.state.weights))
    return server.step(server.rate * last.mean(0))


@pytest.mark.parametrize("privacy", ["none", "local"])
def test_with_all_clients_mifa_is_unweighted_fedavg(privacy):
    config = f"{WORLD} privacy={privacy} weighting=uniform"
    assert_same_model(trained(config, 3, data=DATA, algo=own(Program, name="mifa")), trained(config, 3, data=DATA))


def test_heterofl_moves_nothing_that_nobody_held_also_under_the_servers_momentum():
    made = trained(f"{WORLD} algo=heterofl algo.widths=[1,0.5] server_optimizer.momentum=0.9", 1, data=DATA)
    before = made.context.layout.named(made.model)["hidden1.weight"]
    made.assembly.timing.selector.sampler = lambda population, *_: population[1::2]
    made.advance(2)
    assert (made.context.layout.named(made.model)["hidden1.weight"] != before).any(1).tolist()[4:] == [False] * 4


def test_a_sweep_compares_the_global_models_and_gives_a_method_only_what_it_takes(tmp_path):
    config = "algo=fedavg,gossip,feddf algo.steps=0 weighting=uniform clients_per_round=null topology=complete"
    more = f"{EXACT} rounds=2 model.hidden=[8] +model@client_models.small=linear hydra.launcher.processes=1"
    sweep(*config.split(), *more.split(), data=clients_of([40] * 4), folder=tmp_path, quiet=True)
    results = load_results(tmp_path).set_index("algo")
    assert results["test/loss"]["gossip"] == pytest.approx(results["test/loss"]["fedavg"])
    assert results["test/model_small/loss"].notna().to_dict() == {"fedavg": False, "gossip": False, "feddf": True}
    assert load_table(tmp_path).set_index("algo")["test_mean"].to_dict() == results["test/accuracy"].to_dict()


def reads_unsent(self, server):
    server.exchange(server.select(), lambda clients, got: clients.fit(got, shift=got.recall("secret")[0] * got.weights))


MISTAKES = {
    "which was not sent": reads_unsent,
    "run_round gave a NoneType": lambda self, server: None,
    "distinct clients": lambda self, server: server.exchange([0, 0], self.train),
    "is no upload": lambda self, server: server.exchange([0], self.train, uploads=["gradient"]),
    "kept only the means": lambda self, server: server.exchange([0], self.train)["update"],
    "no upload 'updates'": lambda self, server: server.exchange([0], self.train, keep="each")["updates"],
    "work gave a Tensor": lambda self, server: server.exchange([0], lambda clients, got: got.weights),
    "an entry for each": lambda self, server: server.exchange([0], self.train, send_each={"v": torch.ones(2)}),
    "needs rows at the server": lambda self, server: server.as_client,
    "pseudo-gradient of the shape": lambda self, server: server.step(torch.ones(2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_round_is_named_before_the_run(message, monkeypatch):
    monkeypatch.setitem(globals(), "mistake", MISTAKES[message])
    with pytest.raises(InputError, match=message):
        trainer(WORLD, data=DATA, algo=own(Program, name="mistake"))
