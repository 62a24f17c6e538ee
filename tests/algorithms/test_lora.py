"""FLoRA, FlexLoRA and FedEx-LoRA: their traps, their bytes, and all that must follow a base that changes."""

import copy

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn

from fl_experiments import InputError, from_tensors, load_model, predict_file, run, sweep
from fl_experiments.algorithms import Clients, Model
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.records import shared_tensors
from tests.helpers import (
    ALL_TRAIN,
    EXACT,
    LoraNet,
    assert_same_model,
    clients_of,
    cohort_of,
    metrics_of,
    trained,
    trainer,
)
from tests.models.test_adapters import LENGTH, TOKENS, opened
from tests.models.test_export import saved

pytestmark = pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
METHODS = ["flora", "flexlora", "fedex_lora"]
SIZES = [13, 4, 9, 22, 6, 8]
DATA = clients_of(SIZES)
WORLD = f"{ALL_TRAIN} engine=loop local.steps=2 local.batch_size=4"


@pytest.fixture
def fits(monkeypatch):
    """Each client's weights after its last fit."""
    found = {}
    fit = Clients.fit

    def recording_fit(clients, *arguments, **options):
        result = fit(clients, *arguments, **options)
        found.update(zip(clients.ids.tolist(), result.weights, strict=True))
        return result

    monkeypatch.setattr(Clients, "fit", recording_fit)
    return found


class EveryKind(nn.Module):
    """All its matrices are square, so a wrong transpose would fit."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 4)
        self.linear = nn.Linear(4, 4)
        self.transposed = tf.pytorch_utils.Conv1D(4, 4)
        self.convolution = nn.Conv2d(1, 4, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.transposed(self.linear(x + self.table(x.argmax(1))).tanh()) + x
        return self.head(self.convolution(x.view(-1, 1, 2, 2)).flatten(1))


def every_kind(**settings):
    torch.manual_seed(0)
    targets = ["table", "linear", "transposed", "convolution"]
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": targets} | settings)
    model = peft.inject_adapter_in_model(config, EveryKind())
    model.head.requires_grad_()
    return model


def by_peft(made, weights):
    """Each adapted layer's W and its s·B·A, as peft would merge them."""
    made.context.layout.write(Model(weights, made.model.buffers))
    layers = [copy.deepcopy(each) for each in made.context.module.modules() if hasattr(each, "base_layer")]
    assert len(layers) == 4
    found = []
    for layer in layers:
        base = layer.base_layer.weight.detach().clone()
        layer.merge()
        found.append(torch.stack([base, layer.base_layer.weight.detach() - base]).view(2, 4, 4))
    return torch.stack(found).unbind(1)


@pytest.mark.parametrize("algo", ["flora algo.ranks=[2,1]", "fedex_lora", "flexlora algo.ranks=[2,1]"])
def test_the_merged_model_is_the_mean_of_the_clients_merged_models(algo, fits):
    made = trained(f"{WORLD} weighting=examples algo={algo}", 1, every_kind(), DATA)
    before = by_peft(made, made.model.weights)[0]
    metrics = made.advance(2)
    mean = 0
    for client, weights in fits.items():
        base, change = by_peft(made, weights)
        assert torch.equal(base, before)
        rank = 1 if "ranks" in algo and client % 2 else 2
        scale = 2 / rank if "flexlora" in algo else 1
        assert torch.linalg.matrix_rank(change, atol=1e-12).tolist() == [rank] * 4
        mean = mean + change * scale * SIZES[client] / sum(SIZES)
    base, change = by_peft(made, made.model.weights)
    if "flexlora" in algo:
        values = torch.linalg.svdvals(mean)
        assert torch.equal(base, before)
        torch.testing.assert_close((mean - change).norm(dim=(1, 2)), values[:, 2:].norm(dim=1), rtol=1e-6, atol=1e-12)
        assert metrics["train/truncation_error"] == pytest.approx(float(values[:, 2:].norm() / values.norm()))
    else:
        torch.testing.assert_close(base + change, before + mean, rtol=0, atol=1e-12)
        assert metrics["train/base_change"] == pytest.approx(float((base - before).norm()))
        assert change.any() == ("fedex" in algo)


def merged_tensors(made):
    tensors = made.context.layout.frozen | made.context.layout.named(made.model)
    product = tensors.pop("lora_B.weight") @ tensors.pop("lora_A.weight")
    return tensors | {"base_layer.weight": tensors["base_layer.weight"].detach() + product}


@pytest.mark.parametrize(
    ("algo", "common", "rounds"),
    [
        ("fedex_lora", "clients_per_round=1 optimizer=adam", 3),
        ("fedex_lora", "params.lr_scale=[{match:lora_A,scale:0}] weighting=examples", 3),
        ("flexlora algo.ranks=[2]", "clients_per_round=1", 1),
        ("flexlora algo.ranks=[2]", "params.lr_scale=[{match:lora_A,scale:0}]", 1),
    ],
)
def test_with_one_client_or_a_fixed_a_it_is_fedavg(algo, common, rounds):
    own, fedavg = (trained(f"{WORLD} {common} algo={each}", rounds, LoraNet(), DATA) for each in (algo, "fedavg"))
    torch.testing.assert_close(merged_tensors(own), merged_tensors(fedavg), rtol=0, atol=1e-12)
    assert all(each.get("train/base_change", 0) < 1e-14 for each in own.history)


def test_floras_adapters_are_new_for_each_client_and_round(fits):
    made = trainer(f"{WORLD} algo=flora algo.ranks=[2] optimizer.lr=0", LoraNet(), DATA)
    starts = []
    for round in (1, 2):
        made.advance(round)
        starts += [made.context.layout.named(Model(each, made.model.buffers)) for each in fits.values()]
    a = torch.stack([each["lora_A.weight"] for each in starts])
    assert len(a.unique()) == 12 * 8
    assert 0.4 < a.abs().max() <= 0.5
    assert not any(each["lora_B.weight"].any() for each in starts)


def test_flexlora_keeps_the_ranks_alive_that_a_round_leaves_empty():
    made = trained(f"{WORLD} algo=flexlora algo.ranks=[1] clients_per_round=1", 2, LoraNet(), DATA)
    named = made.context.layout.named(made.model)
    assert not named["lora_B.weight"][:, 1].any()
    assert named["lora_A.weight"][1].all()


class Wide(nn.Module):
    """A component has 4 + 40 values, W has 160, and the head 123."""

    scaling = 2.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base_layer = nn.Linear(4, 40).requires_grad_(False)
        self.lora_A = nn.Linear(4, 2, bias=False)
        self.lora_B = nn.Linear(2, 40, bias=False)
        self.head = nn.Linear(40, 3)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.head((self.base_layer(x) + self.scaling * self.lora_B(self.lora_A(x))).relu())


@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("flora", "clients_per_round=1"),
        ("flora", "clients_per_round=6"),
        ("flora", "clients_per_round=2 stragglers.fraction=0.5 stragglers.keep=false"),
        ("flexlora", "clients_per_round=3"),
        ("fedex_lora", "clients_per_round=2"),
    ],
)
def test_bytes_and_time_are_those_of_each_clients_rank_and_of_what_it_missed(algo, more):
    system = "system=uniform system.spread=0 system.speed=1e30 system.bandwidth=8"
    ranks = "" if algo == "fedex_lora" else "algo.ranks=[2,1,1]"
    made = trainer(f"{WORLD} algo={algo} {ranks} {more} {system}", Wide(), DATA)
    everyone = trainer(f"{WORLD} {more.split()[0]}", Wide(), DATA)
    rank = [2, 1, 1] * 2 if ranks else [2] * 6
    missed = {client: [] for client in range(6)}
    up = down = seconds = 0
    for round in range(1, 7):
        senders = cohort_of(made, round).tolist()
        jobs = {}
        for client in cohort_of(everyone, round).tolist():
            changes = 44 * sum(missed[client])
            jobs[client] = 123 if algo == "flora" else 123 + 44 * rank[client]
            jobs[client] += min(changes, 160) if len(missed[client]) > 1 else changes
            missed[client] = []
        down += sum(jobs.values())
        up += sum(123 + 44 * rank[client] for client in senders)
        seconds += max(jobs[client] + 123 + 44 * rank[client] for client in senders)
        change = {"flora": sum(rank[client] for client in senders), "flexlora": 0, "fedex_lora": 2}[algo]
        missed = {client: [*each, change] for client, each in missed.items()}
        metrics = made.advance(round)
        assert (metrics["bytes/up"], metrics["bytes/down"]) == (8 * up, 8 * down)
        assert metrics["simulated/seconds"] == pytest.approx(seconds)


def twenty_rounds_of_an_adapter(algo):
    """The trainer, and how much accuracy it has gained on a linear problem in which only the adapter trains."""
    torch.manual_seed(0)
    x = torch.randn(600, 8)
    data = from_tensors(x, x[:, :4].argmax(1), client=torch.arange(600) % 10)
    lora = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"])
    model = peft.inject_adapter_in_model(lora, nn.Sequential(nn.Linear(8, 4)))
    config = "engine=stacked data.test_fraction=0.3 local.batch_size=16 local.epochs=2 optimizer.lr=0.3"
    made = trainer(f"algo={algo} {config}", model, data)
    made.first_model = made.context.layout.named(made.model)
    accuracy = "test/personal/accuracy" if made.selects_personal else "test/accuracy"
    before = made.evaluate(0).metrics[accuracy]
    made.history = [made.advance(round) for round in range(1, 21)]
    return made, made.evaluate(20).metrics[accuracy] - before


@pytest.mark.parametrize(("algo", "shared", "values"), [("ffa_lora", "lora_B", 4 * 4), ("fedsa_lora", "lora_A", 4 * 8)])
def test_on_its_defaults_it_learns_and_shares_only_one_factor(algo, shared, values):
    made, gain = twenty_rounds_of_an_adapter(algo)
    assert gain > 0.2
    last_model = made.context.layout.named(made.model)
    changed = [name for name, tensor in last_model.items() if not tensor.equal(made.first_model[name])]
    assert changed == [f"0.{shared}.default.weight"]
    assert made.history[0]["bytes/up"] == 8 * 10 * values


@pytest.mark.parametrize("algo", METHODS)
def test_on_its_defaults_it_learns_what_the_adapter_alone_can_and_its_own_part_acts(algo):
    made, gain = twenty_rounds_of_an_adapter(algo)
    history = made.history
    assert gain > 0.2
    if algo == "flexlora":  # eight clients have the rank 1, yet it keeps all three directions of four logits
        assert made.context.layout.named(made.model)["0.lora_B.default.weight"].norm(dim=0)[:3].min() > 1e-3
    else:
        assert all(each["train/base_change"] > 1e-4 for each in history)
    assert history[0]["bytes/up"] == 8 * 12 * (40 if algo == "fedex_lora" else 14)


@pytest.mark.parametrize(
    ("algo", "base", "targets", "more"),
    [
        ("flora", "gpt", "c_attn,c_proj", "model.save_base=true"),
        ("fedex_lora", "gpt", "c_proj", "model.save_base=false"),
        ("fedex_lora", "bert", "query,dense", "model.save_base=true"),  # the new pooler's W trains as well
        ("flexlora", "bert", "query,value", "model.save_base=true"),
    ],
)
def test_every_way_to_use_the_run_has_the_scored_model(tmp_path, verses, algo, base, targets, more):
    name = saved(base, tmp_path / "base")
    config = f"{verses} data.label=kind model=hf_classifier model.name={name} model.lora.rank=2 engine=loop".split()
    config += [f"model.lora.targets=[{targets}]", "optimizer=adam", "optimizer.lr=0.05", "local.steps=2", more]
    result = run(*config, f"algo={algo}", "rounds=2", folder=tmp_path / "run", quiet=True)
    folder = result.folder
    expected = result.model(TOKENS, LENGTH)
    auto = "AutoModelForSequenceClassification"
    nets = [opened(folder / "adapter", auto)]
    if "true" in more:
        nets.append(getattr(tf, auto).from_pretrained(folder / "pretrained"))
    for net in nets:
        torch.testing.assert_close(net(input_ids=TOKENS).logits, expected, atol=1e-5, rtol=1e-4)
    loaded = load_model(folder)
    torch.testing.assert_close(loaded(TOKENS, LENGTH), expected, atol=0, rtol=0)
    assert [each.requires_grad for each in result.model.parameters()] == [
        each.requires_grad for each in loaded.parameters()
    ]
    changed = loaded.base_digests.keys() - loaded.unchanged(loaded.state_dict()).keys()
    assert bool(changed) == (algo != "flexlora")
    assert all(each.endswith("base_layer.weight") for each in changed)

    (tmp_path / "new.csv").write_text("text\nto be or\n")
    chances = predict_file(folder, tmp_path / "new.csv")[["p(x)", "p(y)"]].to_numpy()
    inputs = tf.AutoTokenizer.from_pretrained(folder / "adapter")("to be or", return_tensors="pt")
    assert chances == pytest.approx(nets[0](**inputs).logits.softmax(1).detach().numpy(), abs=1e-5)
    again = run(*config, "model.save_base=false", f"init_from={folder}", "rounds=0", quiet=True, folder=tmp_path / "on")
    assert again.metrics["test/loss"] == pytest.approx(result.metrics["test/loss"], rel=1e-6)


@pytest.mark.parametrize("algo", ["flora", "flexlora"])
def test_an_adapter_from_an_earlier_run_is_not_lost(algo):
    model = LoraNet()
    nn.init.normal_(model.lora_B.weight)
    own, given = (trainer(f"{WORLD} algo={each} optimizer.lr=0", model, DATA) for each in (algo, "fedavg"))
    torch.testing.assert_close(merged_tensors(own), merged_tensors(given), rtol=0, atol=1e-12)
    if algo == "flora":
        own.advance(1)
        torch.testing.assert_close(merged_tensors(own), merged_tensors(given), rtol=0, atol=1e-12)
    else:
        first, second = own.context.layout.named(own.model)["lora_B.weight"].T
        assert first.norm() > second.norm()
        assert abs(first @ second) < 1e-12


def behind_a_front():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), LoraNet())


@pytest.mark.usefixtures("without_drawing")
def test_a_sweeps_jobs_share_their_frozen_tensors_and_a_front_but_no_change(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_tensors, "SMALLEST_TENSOR", 0)
    monkeypatch.setattr("fl_experiments.app.run.execution.is_worth_sharing", lambda *_: True)
    sizes = []
    fit = StackedEngine.fit

    def counting_fit(engine, request):
        sizes.append(len(request))
        return fit(engine, request)

    monkeypatch.setattr(StackedEngine, "fit", counting_fit)
    given = {"model": behind_a_front(), "data": DATA, "quiet": True}
    config = f"{EXACT} rounds=2 local.steps=2 eval.finetune_steps=2".split()
    swept = "algo=fedavg,flora", "optimizer.lr=0.1,0.3", "engine=stacked"
    sweep(*config, *swept, folder=tmp_path / "study", **given)
    assert max(sizes) >= 12
    assert any((tmp_path / "study/frozen_tensors").glob("*.safetensors"))
    for algo in ("fedavg", "flora"):
        job = next(tmp_path.glob(f"study/algo-{algo}*0.3"))
        alone = run(*config, f"algo={algo}", "optimizer.lr=0.3", "engine=loop", folder=tmp_path / algo, **given)
        assert "behind the frozen front" in (job / "run.log").read_text()
        assert metrics_of(job)[-1] == pytest.approx(metrics_of(alone.folder)[-1])
        torch.testing.assert_close(load_model(job, model=given["model"]).state_dict(), alone.model.state_dict())
        best = (load_model(each, best=True, model=given["model"]).state_dict() for each in (job, alone.folder))
        torch.testing.assert_close(*best)
        assert ("2.base_layer.weight" in load_file(job / "model.safetensors")) == (algo != "fedavg")


def test_fine_tuning_leaves_the_base_alone(fits):
    made = trained("algo=fedex_lora engine=loop eval.finetune_steps=2", 1, LoraNet(), DATA)
    fits.clear()
    made.evaluate(1)
    moved = torch.stack([*fits.values()]) != made.model.weights
    assert not moved[:, :20].any()
    assert moved[:, 20:38].any(1).all()


def test_dp_sgds_noise_stays_within_a_clients_rank(fits):
    config = f"{WORLD} algo=flora algo.ranks=[1,2] privacy=example privacy.noise=1"
    made = trainer(config, LoraNet(), DATA)
    assert made.advance(1)["privacy/epsilon"] > 0
    for client, weights in fits.items():
        named = made.context.layout.named(Model(weights, made.model.buffers))
        assert named["lora_A.weight"][1].any() == named["lora_B.weight"][:, 1].any() == client % 2
        assert torch.equal(named["base_layer.weight"], LoraNet().base_layer.weight.double())


def test_flipped_signs_reverse_floras_change():
    config = f"{ALL_TRAIN} engine=loop algo=flora local.steps=1"
    attack = "faults.fraction=1 faults.kind=sign_flip faults.scale=1"
    start = trainer(config, LoraNet(), DATA).model.weights[:20]
    honest = trained(config, 1, LoraNet(), DATA).model.weights[:20]
    flipped = trained(f"{config} {attack}", 1, LoraNet(), DATA).model.weights[:20]
    assert not torch.equal(honest, start)
    torch.testing.assert_close(flipped - start, start - honest, rtol=0, atol=1e-12)


@pytest.mark.parametrize("algo", METHODS)
def test_a_round_in_which_nobody_arrives_changes_nothing(algo):
    config = f"{WORLD} algo={algo} system=uniform system.deadline=1e-9"
    assert_same_model(trained(config, 2, LoraNet(), DATA), trainer(config, LoraNet(), DATA))


def tied():
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Linear(5, 4), LoraNet())
    model[0].weight = model[2].base_layer.weight
    return model


class OtherScale(LoraNet):
    def forward(self, x):
        return self.head(self.base_layer(x) + 2 * self.lora_B(self.lora_A(x)))


@pytest.mark.parametrize(
    ("overrides", "model", "message"),
    [
        ("algo=flora privacy=central privacy.noise=1", LoraNet, "exact mean.*privacy"),
        ("algo=fedex_lora privacy=local privacy.noise=1", LoraNet, "exact mean.*privacy"),
        ("algo=flexlora aggregator=median", LoraNet, "aggregator=mean"),
        ("algo=flora compression=top_k", LoraNet, "compression=none"),
        ("algo=fedex_lora server_optimizer=adam", LoraNet, "own rule.*server_optimizer"),
        ("algo=flexlora server_clip_norm=1", LoraNet, "own rule.*server_clip_norm"),
        ("algo=fedbuff +algo@algo.client=flora", LoraNet, "waits for a whole round"),
        ("algo=flora optimizer=adam local.keep_optimizer=true", LoraNet, "new in every round"),
        ("algo=flexlora optimizer=adam local.keep_optimizer=true", LoraNet, "another basis"),
        ("algo=flora faults.fraction=0.3 faults.kind=ipm", LoraNet, "multiplied out"),
        ("algo=flora algo.ranks=[4,1]", LoraNet, "Set model.lora.rank=4"),
        ("algo=flexlora algo.ranks=[]", LoraNet, "empty"),
        ("algo=flexlora algo.ranks=[0]", LoraNet, "at least 1"),
        ("algo=fedex_lora params.freeze=[lora_A]", LoraNet, "ffa_lora"),
        ("algo=flora", lambda: None, "set model.lora.rank"),
        ("algo=flora", tied, "another layer shares"),
        ("algo=fedex_lora", OtherScale, "changes its outputs"),
        ("algo=flexlora", lambda: every_kind(rank_pattern={"linear": 1}), "different ranks"),
    ],
)
def test_what_cannot_be_right_is_refused(overrides, model, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{WORLD} {overrides}", model(), DATA)


def test_clients_that_a_sampler_only_asks_download_their_adapter_too():
    config = f"{WORLD} algo=flexlora algo.ranks=[2,1] sampler=power_of_choice sampler.candidates=6 clients_per_round=2"
    assert trained(config, 1, Wide(), DATA).history[0]["bytes/down"] == 8 * (6 * 123 + 44 * 3 * (2 + 1))
