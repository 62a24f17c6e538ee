"""What an algorithm of one's own can ask for, each against plain torch or an identity."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fl_experiments import InputError, from_tensors, load_model, run
from fl_experiments.algorithms import FedAvg, Objective, Pull, Upload, Work
from fl_experiments.core import randomness
from tests.algorithms import transcriptions
from tests.algorithms.world import DATA, WORLD, World, model
from tests.helpers import ALL_TRAIN, assert_same_model, cohort_of, kept, trained, trainer, training_rows

ENGINES = pytest.mark.parametrize("engine", ["engine=loop", "engine=stacked"])


def algo(kind, **settings):
    return {"_target_": f"{__name__}.{kind.__name__}", **settings}


def everyone(overrides="", module=None, data=DATA):
    made = trainer(f"{WORLD} {overrides}", module or model(), data)
    return made, made.clients(made.setup.federation.trainable, "test", 1, 0.1, made.context.optimizer.weight_decay)


@ENGINES
def test_scores_features_and_counts_are_those_of_each_clients_own_rows(engine):
    made, clients = everyone(f"{engine} eval.batch_size=5")
    weights = made.model.weights * torch.linspace(0.5, 2, len(clients)).double()[:, None]
    means = clients.features(weights).class_means()
    for k, (x, y) in World(made).rows.items():
        assert clients.score(weights)[k].item() == pytest.approx(transcriptions.loss(weights[k], x, y).item())
        right = transcriptions.logits(weights[k], x).argmax(1) == y
        assert clients.score(weights, "accuracy")[k].item() == pytest.approx(right.double().mean().item())
        assert clients.class_counts[k].tolist() == y.bincount(minlength=3).tolist()
        expected = [transcriptions.features(weights[k], x[y == c]).mean(0).nan_to_num() for c in range(3)]
        torch.testing.assert_close(means[k], torch.stack(expected))


def test_counts_show_neither_hidden_labels_nor_those_behind_a_flip():
    made, clients = everyone("data.labelled_fraction=0.5 faults.fraction=1 faults.kind=label_flip")
    assert clients.class_counts.sum(1).tolist() == made.setup.federation.train.sizes.tolist() != [13, 4, 9, 22, 6, 2]
    assert torch.equal(replace(clients, rows=training_rows(made)).class_counts, clients.class_counts.flip(1))


@ENGINES
def test_tensors_outside_only_are_really_frozen(engine):
    common = f"{engine} optimizer.momentum=0.9 optimizer.weight_decay=0.1"
    made, clients = everyone(common, model(nn.BatchNorm1d))
    frozen, others = everyone(f"{common} params.train=['3']", model(nn.BatchNorm1d))
    result = clients.fit(made.model, only=made.context.layout.head, pull=Pull(0 * made.model.weights, 0.3))
    expected = others.fit(frozen.model, pull=Pull(0 * frozen.model.weights, 0.3))
    torch.testing.assert_close(result.weights[:, 35:], expected.weights)
    assert (result.weights[:, :35] == made.model.weights[:35]).all()
    assert (result.buffers == made.model.buffers).all()
    with pytest.raises(InputError, match="no tensor of the model"):
        clients.fit(made.model, only={"haed"})


@pytest.mark.parametrize(
    "more", ["engine=loop optimizer=rmsprop", "optimizer=adam local.micro_batch_size=3 local.clip_norm=0.5"]
)
def test_a_gradient_rule_keeps_the_optimizer_and_moves_the_statistics_once(more):
    made, clients = everyone(more, model(nn.BatchNorm1d))

    def looks_around(step):
        here = step.gradient(step.weights)
        step.gradient(step.weights + 1)
        return here

    ruled = clients.fit(made.model, gradient=looks_around)
    plain = clients.fit(made.model)
    torch.testing.assert_close(
        (ruled.weights, ruled.buffers, ruled.mean()), (plain.weights, plain.buffers, plain.mean())
    )


def test_a_gradient_rule_leaves_a_recurrent_state_as_one_pass_does(sensors):
    common = f"{sensors} bptt.mode=streaming bptt.length=3"
    assert_same_model(trained(f"{common} algo=fedsam algo.rho=0"), trained(common))


@ENGINES
@pytest.mark.parametrize("optimizer", ["optimizer.momentum=0.9", "optimizer=adam"])
def test_single_steps_keep_their_momentum(engine, optimizer):
    made, clients = everyone(f"{engine} {optimizer}")
    first = made.model
    second = made.model.weights * 2
    for step in clients.stepwise():
        first = step.fit(first)
        second = step.fit(second)
    torch.testing.assert_close(first.weights, clients.fit(made.model).weights)
    torch.testing.assert_close(second.weights, clients.fit(made.model.weights * 2).weights)


def with_own_offset(step):
    return step.task.training_loss(step.forward() + step.tensor("offset"), step.batch)


@ENGINES
def test_a_variable_is_trained_as_a_parameter_would_be(engine):
    common = f"{engine} optimizer=adam optimizer.weight_decay=0.1 local.micro_batch_size=3 loss.weight=[0,0,1]"
    without_bias = model()
    without_bias[3].bias.requires_grad_(False).zero_()
    with_bias = model()
    with_bias[3].bias.data.zero_()
    made, clients = everyone(common, without_bias)
    reference, others = everyone(common, with_bias)
    found = clients.fit(made.model, objective=Objective(with_own_offset, variables={"offset": torch.zeros(1, 3)}))
    together = torch.cat([found.weights, found.variables["offset"]], 1)
    torch.testing.assert_close(together, others.fit(reference.model).weights)


@ENGINES
def test_gradients_on_one_batch_share_their_dropout_masks_and_other_batches_differ(engine):
    def compare(step):
        first, other, again = (step.gradient(step.weights, batch) for batch in (0, 1, 0))
        gaps = torch.stack([(first - again).abs().sum(1), (first - other).abs().sum(1)], 1)
        step.assign("gaps", step.tensor("gaps") + gaps)
        return first

    made, clients = everyone(engine, model(lambda _: nn.Dropout(0.3)))
    objective = Objective(variables={"gaps": torch.zeros(1, 2)})
    found = clients.fit(made.model, objective=objective, gradient=compare, batches_per_step=2)
    assert not found.variables["gaps"][:, 0].any()
    assert found.variables["gaps"][:, 1].all()
    assert found.samples.tolist() == [2 * 2 * size for size in (13, 4, 9, 22, 6, 2)]
    with pytest.raises(InputError, match="batch 1 of a step's 1"):
        clients.fit(made.model, objective=objective, gradient=compare)


def spread(features):
    return (features - features.mean(0)).square().mean()


def by_client(step):
    output, features = step.forward(features=True)
    return step.task.training_loss(output, step.batch).plus(step.per_client(spread, features))


def across_the_block(step):
    output, features = step.forward(features=True)
    return step.task.training_loss(output, step.batch).plus(spread(features))


def confident_share(step):
    output = step.forward()
    share = (output.softmax(1).amax(1) > 2).double().mean()  # 0, as it may be for the first rounds
    return step.task.training_loss(output * (1 + share), step.batch)


def by_labels_in_the_block(step):
    loss = step.task.training_loss(step.forward(), step.batch)
    return replace(loss, total=loss.total / step.batch["y"].bincount()[step.batch["y"]])


@pytest.mark.parametrize(
    ("arguments", "stays_stacked"),
    [
        ({"objective": Objective(by_client)}, True),
        ({"objective": Objective(across_the_block)}, False),
        ({"objective": Objective(confident_share)}, False),
        ({"objective": Objective(by_labels_in_the_block)}, False),
        ({"gradient": lambda step: F.normalize(step.gradient(step.weights), dim=1)}, True),
        ({"gradient": lambda step: (found := step.gradient(step.weights)) / found.norm().clamp(min=1e3)}, False),
    ],
)
def test_a_loss_or_rule_that_mixes_clients_is_trained_one_client_at_a_time(arguments, stays_stacked):
    loop, stacked = (everyone(f"engine={name}") for name in ("loop", "stacked"))
    expected, found = (clients.fit(made.model, **arguments) for made, clients in (loop, stacked))
    torch.testing.assert_close(found.weights, expected.weights)
    assert found.path.startswith("the general step" if stays_stacked else "one client at a time")


@dataclass(frozen=True)
class WarmingUp(FedAvg):
    def train(self, clients, server):
        def loss(step):
            return across_the_block(step) if server.round > 1 else by_client(step)

        return clients.fit(server.weights, objective=Objective(loss))


def test_a_loss_that_begins_to_mix_clients_later_is_found_then():
    loop = trained(f"{WORLD} engine=loop", 3, model(), DATA, algo=algo(WarmingUp))
    auto = trained(f"{WORLD} engine=auto", 3, model(), DATA, algo=algo(WarmingUp))
    assert_same_model(loop, auto)


@ENGINES
def test_a_gradient_rule_spares_an_unused_tensor_its_weight_decay(engine):
    common = f"{WORLD} {engine} optimizer.weight_decay=0.1"
    assert_same_model(
        trained(f"{common} algo=fedsam algo.rho=0", 2, HeadFirst(), DATA), trained(common, 2, HeadFirst(), DATA)
    )


def test_a_learned_temperature_is_not_the_head():
    class Tempered(HeadFirst):
        def forward(self, x):
            hidden = self.body(x)
            return self.head(hidden) * self.spare(hidden).sigmoid()

    module = Tempered()
    module.spare = nn.Linear(5, 1)
    assert trainer(WORLD, module, DATA).context.layout.head == {"head.weight", "head.bias"}


def test_power_of_choice_asks_for_the_loss_of_a_clients_own_model():
    made = trained(
        f"{WORLD} algo=local sampler=power_of_choice clients_per_round=2 sampler.candidates=6", 12, model(), DATA
    )
    assert len(kept(made, "weights")) > 2


def test_a_class_without_a_prototype_is_never_predicted_and_costs_a_moderate_loss():
    made = trained("algo=fedproto partition=shards clients_per_round=1", 1)
    clients = made.clients(np.arange(1), "test", 1, 0.0, 0.0)
    server = made.server_state(1)
    made.context.layout.write(made.algorithm.personal(clients, server).at(0))
    predicted = made.context.module(torch.rand(200, 64).double()).argmax(1)
    assert not server.memory["known"].all()
    assert server.memory["known"][predicted].all()
    assert made.evaluate(1).metrics["val/personal/loss"] < 10


def test_a_new_field_of_work_takes_no_fast_path():
    @dataclass(frozen=True)
    class Later(Work):
        noise: float = 0.0

    made, clients = everyone()
    assert clients.fit(made.model, work=Later()).path == "the fused SGD step"
    assert clients.fit(made.model, work=Later(noise=1)).path == "one client at a time, because the fit sets work.noise"


@pytest.mark.parametrize(("name", "path"), [("fedprox", "the fused SGD step"), ("moon", "the general step")])
def test_the_log_names_the_path_that_was_taken(name, path, tmp_path):
    ended = run(f"algo={name}", "rounds=2", folder=tmp_path, quiet=True)
    log = (tmp_path / "run.log").read_text()
    assert log.count("Training: ") == 1
    assert f"Training: {path}" in log
    assert ("fused" in log) == (name == "fedprox")
    assert ended.result["paths"][0].startswith(path)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(5, 3)
        self.body = nn.Linear(4, 5)
        self.spare = nn.Linear(5, 3)

    def forward(self, x):
        hidden = self.body(x).tanh()
        output = self.head(hidden)
        self.spare(hidden)
        return output


@ENGINES
@pytest.mark.parametrize("name", ["moon", "fedper"])
def test_the_head_is_the_layer_that_is_used_last(name, engine):
    odd = HeadFirst()
    first, second = (
        trained(f"{WORLD} algo={name} {engine}", 3, each, DATA)
        for each in (odd, nn.Sequential(odd.body, nn.Tanh(), odd.head))
    )
    assert first.context.layout.head == {"head.weight", "head.bias"}
    torch.testing.assert_close(
        first.context.layout.named(first.model)["body.weight"].flatten(), second.model.weights[:20]
    )


@dataclass(frozen=True)
class Counting(FedAvg):
    """Sends each client's label counts, and keeps what the server makes of them."""

    reduce: str = "sum"

    def declared_uploads(self, context):
        return [Upload("counts", (3,), reduce=self.reduce, exact=True)]

    def train(self, clients, server):
        return replace(clients.fit(server.weights), uploads={"counts": clients.class_counts.int()})

    def combine(self, server, means, participation):
        return means["update"], {"counts": means["counts"]}


def test_an_exact_upload_is_summed_whatever_happens_to_the_update():
    made = trained(f"{ALL_TRAIN} compression=top_k faults.fraction=0.5", 1, model(), DATA, algo=algo(Counting))
    assert made.held.memory["counts"].tolist() == pytest.approx([19, 19, 18])
    assert made.history[0]["bytes/up"] == 6 * (3 * 4 + round(0.1 * 53) * (8 + 4))


def test_a_declared_upload_of_any_shape_gets_central_noise():
    common = f"{ALL_TRAIN} privacy=central privacy.clip=1e-6 privacy.noise=1e6"
    found = torch.cat(
        [trained(f"{common} seed={n}", 1, model(), DATA, algo=algo(Counting)).held.memory["counts"] for n in range(12)]
    )
    assert found.std().item() == pytest.approx(1, rel=0.35)


@dataclass(frozen=True)
class Halving(FedAvg):
    """Sends half its update, and the factor that makes it whole again. `declares` is the code of its declarations."""

    declares: str = ""

    def declared_uploads(self, context):
        return eval(f"[{self.declares}]")

    def train(self, clients, server):
        result = clients.fit(server.weights)
        halves = (server.weights - result.weights) / 2
        return replace(result, uploads={"half": halves, "two": torch.full_like(result.steps[:, None], 2)})

    def combine(self, server, means, participation):
        return means["half"] * means["two"], server.memory


def test_an_undeclared_upload_is_refused_with_a_declaration_that_works():
    declares = ""
    for name in ("half", "two"):
        with pytest.raises(InputError, match=f"'{name}', but does not declare it") as refusal:
            trained(WORLD, 1, model(), DATA, algo=algo(Halving, declares=declares))
        declares += str(refusal.value).partition("return [")[2].partition("]")[0] + ","
    found = trained(WORLD, 2, model(), DATA, algo=algo(Halving, declares=declares))
    assert_same_model(found, trained(WORLD, 2, model(), DATA))


@dataclass(frozen=True)
class Tardy(FedAvg):
    def train(self, clients, server):
        values = torch.tensor([1.0, 2, 3, 4, 5, 100], dtype=torch.float64) * server.round
        update = values[clients.ids, None].expand(-1, 53)
        return replace(clients.fit(server.weights), uploads={"update": update}, late=clients.ids >= 3)


def test_late_uploads_join_the_next_rounds_median(tmp_path):
    config = [*ALL_TRAIN.split(), "aggregator=median", "engine.block=2", f"algo._target_={__name__}.Tardy"]
    start = run(*config, "rounds=1", model=model(), data=DATA, folder=tmp_path, quiet=True)
    trust = f"trust=[{__name__.partition('.')[0]}]"
    resumed = run(f"resume={tmp_path}", "rounds=2", trust, model=model(), data=DATA, quiet=True)
    torch.testing.assert_close(model()[3].bias - start.model[3].bias, torch.full((3,), 2.0))
    median = torch.full((3,), 4.5)  # of 2, 4, 6, and the late 4, 5, 100
    torch.testing.assert_close(start.model[3].bias - resumed.model[3].bias, median)


@dataclass(frozen=True)
class FromNeighbour(FedAvg):
    """Each client starts from what its neighbour kept."""

    def train(self, clients, server):
        result = clients.fit(clients.memory.recall("last", (clients.ids + 1) % 6, server.weights))
        return replace(result, memory={"last": result.weights})


def test_memory_that_is_stored_in_a_round_shows_only_in_the_next():
    one_by_one = trained(f"{ALL_TRAIN} engine.block=1", 3, model(), DATA, algo=algo(FromNeighbour))
    together = trained(f"{ALL_TRAIN} engine.block=6", 3, model(), DATA, algo=algo(FromNeighbour))
    assert_same_model(one_by_one, together)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("centre", torch.full((4,), 0.3))

    def forward(self, x):
        return super().forward(x - self.centre)


def test_privacy_takes_a_constant_buffer_and_names_one_that_changes():
    made = trained(f"{ALL_TRAIN} privacy=central", 2, Centred(), DATA)
    assert torch.equal(made.model.buffers, torch.full((4,), 0.3).double())
    assert made.history[0]["bytes/up"] == 6 * 15 * 8
    with pytest.raises(InputError, match=r"buffer '1\.running_mean'"):
        trainer("privacy=local", model(nn.BatchNorm1d), DATA)


@pytest.mark.parametrize(
    ("overrides", "up", "down"),
    [
        ("algo=fedsam", 6 * 53, 6 * 53),
        ("algo=fedlc", 6 * 53, 6 * 53),
        ("algo=fedacg", 6 * 53, 6 * 53),
        ("algo=fedexp", 6 * 54, 6 * 53),
        ("algo=fedbabu", 6 * 35, 6 * 35),
        ("algo=lg_fedavg", 6 * 18, 6 * 18),
        ("algo=fedrod", 6 * 53, 6 * 53),
        ("sampler=by_size clients_per_round=2", 2 * 53, 2 * 53),
        ("algo=ifca algo.clusters=3", 6 * 53, 6 * 3 * 53),
        ("algo=fedproto", (5 * 3 + 2) * 5, 6 * 3 * 5),
        ("sampler=power_of_choice sampler.candidates=5 clients_per_round=2", 2 * 53 + 5, 5 * 53),
    ],
)
def test_bytes_by_hand(overrides, up, down):
    metrics = trained(f"{ALL_TRAIN} {overrides}", 1, model(), DATA).history[0]
    assert (metrics["bytes/up"], metrics["bytes/down"]) == (8 * up, 8 * down)


@ENGINES
def test_power_of_choice_matches_its_equations(engine):
    made = trainer(f"{WORLD} {engine} sampler=power_of_choice sampler.candidates=4 clients_per_round=2", model(), DATA)
    rows = World(made).rows
    sizes = np.array([13, 4, 9, 22, 6, 2])
    for round in (1, 2, 3):
        w = made.model.weights
        asked = randomness.generator(0, "cohort", round).choice(6, 4, replace=False, p=sizes / 56)
        chosen = sorted(asked, key=lambda k: -transcriptions.loss(w, *rows[k]))[:2]
        assert sorted(cohort_of(made, round)) == sorted(chosen)
        batches = World(made).rounds[round - 1]
        made.advance(round)
        expected = transcriptions.mean({k: transcriptions.sgd(w, batches[k]) for k in chosen}, sizes)
        torch.testing.assert_close(made.model.weights, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sampler=power_of_choice sampler.candidates=2", "fewer than the 10 clients"),
        ("sampler=power_of_choice privacy=local", "chooses by sizes"),
        ("algo=ifca privacy=central", "choose among several models"),
        ("algo=ifca replay.fraction=0.1", "Replay trains one"),
        ("algo=fedproto server_optimizer=adam", "no weights are sent"),
        ("algo=fedproto params.freeze=[output]", "trainable bias"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


@pytest.mark.parametrize(("client", "classes"), [(0, [0, 1, 2]), (5, [0, 1])])
def test_fedproto_predicts_the_nearest_prototype_of_a_clients_own_classes(client, classes):
    made = trained(f"{ALL_TRAIN} algo=fedproto", 2, model(), DATA)
    clients = made.clients(np.arange(6), "test", 2, 0.0, 0.0)
    server = made.server_state(2)
    x = torch.randn(200, 4).double()
    weights = made.algorithm.personal(clients, server).weights[client]
    distances = torch.cdist(transcriptions.features(weights, x), server.memory["prototypes"])
    assert distances.argmin(1).unique().tolist() == [0, 1, 2]
    assert torch.equal(transcriptions.logits(weights, x).argmax(1), distances[:, classes].argmin(1))


def test_ifca_finds_two_groups_whose_labels_disagree():
    x = torch.randn(800, 4, generator=torch.Generator().manual_seed(0))
    client = torch.arange(800) % 8
    data = from_tensors(x, ((x[:, 0] > 0) ^ (client < 4)).long(), client=client)
    found = trained("algo=ifca model=linear", 10, data=data).evaluate(10).metrics
    assert found["test/personal/accuracy"] > 0.9
    assert found["test/accuracy"] < 0.6


@pytest.mark.parametrize("source", ["init_from", "python"])
def test_ifca_keeps_trained_weights_and_still_finds_the_groups(source, tmp_path):
    # The groups disagree on one row in six. The given model suits both far better than a new one would.
    x = torch.randn(1600, 2, generator=torch.Generator().manual_seed(0))
    client = torch.arange(1600) % 8
    group = client < 4
    data = from_tensors(x, (x[:, 0] + torch.where(group, 0.27, -0.27) * x[:, 1] > 0).long(), client=client)
    given = nn.Linear(2, 2)
    given.load_state_dict({"weight": torch.tensor([[-2.0, 0], [2, 0]]), "bias": torch.zeros(2)})
    if source == "init_from":
        torch.save(given.state_dict(), tmp_path / "given.pt")
        made = trainer(f"algo=ifca init_from={tmp_path / 'given.pt'}", nn.Linear(2, 2), data)
    else:
        made = trainer("algo=ifca", given, data)
    assert made.held.models.weights.tolist() == [[-2, 0, 2, 0, 0, 0]] * 2
    for round in (1, 2, 3, 4):
        made.advance(round)
    chosen = made.algorithm.best_fitting(made.scored_clients(np.arange(8), 4), made.server_state(4))
    assert chosen.tolist() in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)


@pytest.mark.parametrize("name", ["ditto", "fedper", "ifca", "fedproto", "fedrod", "fedbabu", "per_fedavg"])
def test_a_personal_model_loads_as_the_run_scored_it(name, tmp_path):
    config = f"algo={name} rounds=3 eval.every=3 client_state.memory_mb=0 model.dropout=0.2 optimizer.weight_decay=0.1"
    folder = run(*config.split(), folder=tmp_path, quiet=True).folder
    federation = trainer().setup.federation
    scored = pd.read_csv(folder / "clients.csv")
    for client in (1, 6):
        batch = federation.rows.take(federation.test[client])
        loss = F.cross_entropy(load_model(folder, client=client)(batch["x"].float()), batch["y"]).item()
        assert loss == pytest.approx(scored["test/personal/loss"][client], rel=1e-4)
    with pytest.raises(InputError, match="no client 'nobody'"):
        load_model(folder, client="nobody")


def test_a_run_in_which_the_method_never_acted_says_so(cli, tmp_path):
    code, output, _ = cli("algo=fedlabels rounds=2 hydra.run.dir=idle")
    assert code == 0
    assert "Warning: FedLabels was inactive" in output
    assert "inactive" not in run("algo=fedlabels", "algo.burn_in=1", "algo.threshold=0", "rounds=1", quiet=True).result
    assert "inactive" in (tmp_path / "idle/result.json").read_text()
