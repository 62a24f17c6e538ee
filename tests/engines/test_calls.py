"""Attention, recurrence and Hugging Face models, stacked, against the loop engine in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import TensorDataset

from fl_experiments import InputError, from_dataset, run, sweep
from fl_experiments.engines.stacked import calls, layers
from fl_experiments.engines.stacked.engine import StackedEngine
from fl_experiments.engines.stacked.mapping import for_each_client
from tests.engines.modules import Encoder, Packing
from tests.helpers import ALL_TRAIN, assert_same_model, clients_of, metrics_of, result_of, trained, trainer
from tests.models.test_export import saved

SIZES = [7, 3, 1, 5]


def both(overrides, model=None, data=None, tolerance=1e-10):
    """Gives the stacked run, none of whose requests fell to the loop engine."""
    loop, stacked = (trained(f"{overrides} engine={engine}", 1, model, data) for engine in ("loop", "stacked"))
    assert_same_model(loop, stacked, tolerance)
    ours, theirs = (made.history[0] | made.evaluate(1).metrics for made in (stacked, loop))
    for name, value in theirs.items():
        if not name.startswith("time/"):
            assert ours[name] == pytest.approx(value), name
    assert not any("one client at a time" in path for path in stacked.paths)
    return stacked


def assert_as_each_client_alone(module, function, *inputs):
    """`function(module, *inputs)` and its gradients, for three clients with weights of their own."""
    module.double()
    stacked = {
        name: (0.5 * torch.randn(3, *each.shape)).double().requires_grad_() for name, each in module.named_parameters()
    }
    by_id = {id(each): stacked[name] for name, each in module.named_parameters()}
    ours = for_each_client(lambda given: function(module, *given), inputs, by_id, layers.Mode(3), calls.RULES, None)
    direction = torch.randn_like(ours)
    found = torch.autograd.grad(ours, [*stacked.values()], direction, materialize_grads=True)
    for client in range(3):
        module.load_state_dict({name: each[client] for name, each in stacked.items()})
        theirs = function(module, *(each[client] for each in inputs))
        expected = torch.autograd.grad(theirs, [*module.parameters()], direction[client], materialize_grads=True)
        torch.testing.assert_close(
            [ours[client], *(each[client] for each in found)], [theirs, *expected], rtol=1e-9, atol=1e-9
        )


def flat(*values):
    return torch.cat([each.flatten() for each in torch.utils._pytree.tree_leaves(values) if each is not None])


@settings(max_examples=60)
@given(st.data())
def test_recurrent_layers_of_random_shapes_and_lengths(data):
    def size(most):
        return data.draw(st.integers(1, most))

    torch.manual_seed(0)
    bias, batch_first, bidirectional, packs, has_start = (data.draw(st.booleans()) for _ in range(5))
    kind, extra = data.draw(
        st.sampled_from(
            [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 1}), (nn.GRU, {}), (nn.RNN, {}), (nn.RNN, {"nonlinearity": "relu"})]
        )
    )
    rows = size(4)
    time = size(6)
    inputs = size(3)
    width = 1 + size(3)
    depth = size(3)
    layer = kind(inputs, width, depth, bias=bias, batch_first=batch_first, bidirectional=bidirectional, **extra)

    def function(layer, x, lengths, start):
        start = (start[..., : layer.proj_size or None], start) if kind is nn.LSTM else start
        x = x.transpose(0, 1) if batch_first else x
        x = pack_padded_sequence(x, lengths.cpu(), batch_first, enforce_sorted=False) if packs else x
        y, last = layer(x, start if has_start else None)
        return flat(pad_packed_sequence(y, batch_first, -1.0, time + 1)[0] if packs else y, last)

    start = torch.randn(3, depth * (1 + bidirectional), rows, width).double()
    x = torch.randn(3, time, rows, inputs).double()
    assert_as_each_client_alone(layer, function, x, torch.randint(1, time + 1, (3, rows)), start)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    assert_as_each_client_alone(kind(2, 3), lambda cell, x: flat(cell(x, cell(x))), torch.randn(3, 4, 2).double())


@settings(max_examples=60)
@given(st.data())
def test_multi_head_attention_of_random_shapes_and_masks(data):
    torch.manual_seed(0)
    rows, time, heads, width = (data.draw(st.integers(1, 4)) for _ in range(4))
    bias, batch_first, pads, weights, averaged, is_self, narrow = (data.draw(st.booleans()) for _ in range(7))
    masking = data.draw(st.sampled_from([None, "causal", "by head"]))
    width *= heads
    other = width if is_self or not narrow else 1
    layer = nn.MultiheadAttention(width, heads, bias=bias, batch_first=batch_first, kdim=other, vdim=other)

    def function(layer, x, memory, lengths, by_head):
        x, memory = (each if batch_first else each.transpose(0, 1) for each in (x, memory))
        keys = x if is_self else memory
        hidden = torch.arange(time) >= lengths[:, None] if pads else None
        mask = {None: None, "causal": torch.ones(time, time, dtype=torch.bool).triu(1), "by head": by_head}[masking]
        return flat(layer(x, keys, keys, hidden, weights, mask, averaged, is_causal=masking == "causal"))

    by_head = (torch.rand(3, rows * heads, time, time) < 0.3) & (torch.arange(time) > 0)
    x, memory = (torch.randn(3, rows, time, each).double() for each in (width, other))
    assert_as_each_client_alone(layer, function, x, memory, torch.randint(1, time + 1, (3, rows)), by_head)


@pytest.mark.parametrize("leading", [(), (2,), (2, 4), (3, 2, 4)])
@pytest.mark.parametrize("masking", ["none", "causal", "mask", "added", "grouped"])
def test_attention_as_a_function(leading, masking):
    def function(layer, x, mask):
        query, key, value = layer(x).chunk(3, -1)
        settings = {"causal": {"is_causal": True}, "mask": {"attn_mask": mask}, "added": {"attn_mask": x[..., :1].mT}}
        if masking == "grouped" and len(leading) > 1:
            return F.scaled_dot_product_attention(query, key[..., :2, :, :], value[..., :2, :, :], enable_gqa=True)
        return F.scaled_dot_product_attention(query, key, value, scale=0.3, **settings.get(masking, {}))

    mask = (torch.rand(3, 5, 5) < 0.6) & (torch.arange(5)[:, None] > 0)  # the first query sees nothing
    assert_as_each_client_alone(nn.Linear(2, 6), function, torch.randn(3, *leading, 5, 2).double(), mask)


def with_dropout(function, *inputs):
    mode = layers.Mode(2, keys=torch.tensor([[5], [6]]))
    return for_each_client(lambda given: function(*given), inputs, {}, mode, calls.RULES, None)


def test_dropout_in_attention_drops_its_share_of_the_weights_and_scales_the_rest():
    def function(x, mask):
        return F.scaled_dot_product_attention(x, x, torch.eye(50).expand(8, 50, 50), mask, dropout_p=0.2)

    mask = (torch.arange(50)[:, None] > 0).expand(2, 50, 50)
    weights = with_dropout(function, torch.zeros(2, 8, 50, 1), mask)
    assert not weights[:, :, 0].any() and weights.unique().tolist() == pytest.approx([0, 1 / 50 / 0.8])
    kept = (weights[:, :, 1:] > 0).float()
    assert float(kept.mean()) == pytest.approx(0.8, abs=0.01)
    for axis in range(4):  # neighbours along any axis are independent
        first = kept.narrow(axis, 0, kept.shape[axis] - 1)
        second = kept.narrow(axis, 1, kept.shape[axis] - 1)
        assert float((first * second).mean()) == pytest.approx(0.64, abs=0.015)


def test_dropout_between_recurrent_layers_drops_its_share_and_scales_the_rest():
    layer = nn.RNN(1, 40, 2, nonlinearity="relu", dropout=0.25).requires_grad_(False)
    for tensor in layer.parameters():
        tensor.zero_()
    layer.bias_ih_l0.fill_(1)
    layer.weight_ih_l1.copy_(torch.eye(40))
    y = with_dropout(lambda x: layer(x)[0], torch.zeros(2, 20, 10, 1))
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and float(y.mean()) == pytest.approx(1, abs=0.02)


class DroppingByTime(Packing):
    def forward(self, x, lengths):
        steps = F.dropout(x.flatten(0, 1), 0.5, self.training)
        return super().forward(steps.view_as(x), lengths)


@pytest.fixture
def steps(sensors):
    return sensors.replace("model.hidden=[5] partition.clients=2", "partition.clients=3 local.batch_size=3")


@pytest.mark.parametrize("overrides", ["algo=fedprox", "algo=moon optimizer=adam optimizer.eps=0.01"])
def test_a_transformer_on_a_table(overrides):
    both(f"{overrides} local.batch_size=4 data.val_fraction=0.2", Encoder(), clients_of([9, 6, 12]))


@pytest.mark.parametrize("model", [Packing, lambda: Encoder(2)])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_modules_that_mask_their_padding(model, steps):
    both(f"{steps} local.epochs=2 optimizer.momentum=0.5", model())


@pytest.mark.parametrize(
    "overrides",
    [
        "{sensors} local.batch_size=3 local.micro_batch_size=2 algo=fedsam",
        "{verses} model.hidden=[4,3] model.embedding=4 algo=scaffold local.clip_norm=0.1 local.batch_size=4",
        "{verses} data.label=kind model=lstm model.hidden=[4] optimizer=adam optimizer.eps=0.01 local.batch_size=4",
    ],
)
def test_the_built_in_recurrent_models(overrides, sensors, verses):
    both(overrides.format(sensors=sensors, verses=verses))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: Packing(packs=False), "padding in time"),
        (lambda: Encoder(2, masks=False), "padding in time"),
        (DroppingByTime, "dropout would depend on the padding"),
    ],
)
def test_a_module_that_sees_its_padding_is_not_stacked(model, reason, steps):
    with pytest.raises(InputError, match=reason):
        trainer(f"{steps} engine=stacked", model())


@pytest.mark.parametrize("model", [lambda: Packing(0.4), lambda: Encoder(2, 0.4)])
def test_dropout_does_not_depend_on_the_block(model, steps):
    module = model()
    whole, single = (trained(f"{steps} engine=stacked engine.block={block}", 1, module) for block in (3, 1))
    assert_same_model(whole, single)


def test_scoring_keeps_torchs_shortcut_where_that_changes_the_output():
    class MeanOverPadding(Encoder):
        def forward(self, x):
            hidden = torch.arange(4) >= 2 + (x[:, :1] > 0)
            return self.last(self.encoder(self.first(x[..., None]), src_key_padding_mask=hidden).sum(1))

    with pytest.raises(InputError, match="its output differs"):
        trainer(f"{ALL_TRAIN} engine=stacked", MeanOverPadding(), clients_of(SIZES))


class TwoInputs(nn.Module):
    def __init__(self, mixes=False):
        super().__init__()
        self.first = nn.Linear(2, 3)
        self.second = nn.Embedding(5, 3)
        self.gate = nn.Parameter(torch.zeros(1))
        self.mixes = mixes

    def forward(self, x, ids=None):
        found = self.second(ids)
        return self.first(x) + found + (self.gate * found.mean(0) if self.mixes else 0)


def test_a_model_of_several_inputs():
    rows = TensorDataset(torch.randn(30, 2), torch.arange(30) % 5, torch.arange(30) % 3)
    data = from_dataset(rows, client=np.arange(30) % 4)
    both("local.batch_size=3", TwoInputs(), data)
    assert trainer("", TwoInputs(mixes=True), data).setup.engine.name == "loop"


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        ("bert", "model=hf_classifier data.label=kind model.lora.rank=2"),
        ("bert", "model=hf_masked_lm"),
        ("gpt", "model=hf_causal_lm model.lora.rank=2"),
        ("llama", "model=hf_causal_lm model.lora.rank=2"),
    ],
)
def test_hugging_face_models(base, overrides, verses, tmp_path, monkeypatch):
    monkeypatch.setattr(nn.Module, "train", lambda module, mode=True, train=nn.Module.train: train(module, False))
    both(f"{verses} {overrides} model.name={saved(base, tmp_path)} local.batch_size=4 optimizer.lr=0.1", tolerance=1e-8)


def test_a_sweeps_jobs_share_the_frozen_base_and_equal_single_runs(verses, tmp_path, monkeypatch):
    sizes = []
    fit = StackedEngine.fit

    def noting_the_size(engine, request):
        sizes.append(len(request))
        return fit(engine, request)

    monkeypatch.setattr(StackedEngine, "fit", noting_the_size)
    model = f"model=hf_classifier data.label=kind model.name={saved('bert', tmp_path / 'base')} model.lora.rank=2"
    words = f"{verses} {model} device.dtype=float64 rounds=1 hydra.launcher.processes=1".split()
    sweep(*words, "seed=0,1", folder=tmp_path / "sweep", quiet=True)
    alone = run(*words[:-1], "seed=1", folder=tmp_path / "alone", quiet=True)
    (packed,) = (
        each.parent for each in tmp_path.glob("sweep/*/result.json") if result_of(each.parent)["settings"]["seed"]
    )
    assert sizes == [8, 4]
    assert metrics_of(packed)[-1] == pytest.approx(metrics_of(alone.folder)[-1], rel=1e-9)


@pytest.mark.parametrize("model", [Packing, lambda: Encoder(2)])
def test_mixed_precision_stays_near_full_precision(model, steps):
    module = model()
    mixed, full = (
        trained(f"{steps} engine=stacked device.dtype={each}", 1, module) for each in ("bfloat16", "float32")
    )
    assert 0 < (mixed.model.weights - full.model.weights).abs().max() < 0.01


def test_padding_is_seen_though_the_trials_short_rows_have_no_label_that_counts(steps):
    with pytest.raises(InputError, match="padding in time"):
        trainer(f"{steps} engine=stacked loss.weight=[0,0,1]", Packing(packs=False))


def test_an_unknown_token_fails_and_does_not_read_the_next_clients_table():
    with pytest.raises(IndexError):
        layers.embedding(nn.Embedding(3, 2), None, {"weight": torch.zeros(2, 3, 2)}, torch.tensor([[3], [0]]))
