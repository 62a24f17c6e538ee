"""What differs on a GPU. Without one, the run's context is told that it has one, and the CPU's kernels stand in."""

import json

import pytest
import torch
import transformers as tf
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations import hub_kernels

from fl_experiments.models import export
from fl_experiments.models.structure import backward_nodes
from tests.built_in import CausalLm
from tests.devices.accelerator import without_tf32
from tests.helpers import DEVICE, trainer
from tests.models.test_export import SIZE, built, saved, words


def gpu_context(overrides=""):
    context = trainer(overrides).context
    context.device = torch.device("cuda")
    return context


@pytest.mark.parametrize("under_vmap", [False, True])
def test_attention_is_fused_outside_of_vmap_and_repeats_its_gradients_under_checkpointing(under_vmap):
    context = gpu_context()
    gradients = []
    levels = set()
    context.deterministic = True
    x = torch.randn(1, 2, 2048 if DEVICE == "cuda" else 16, 32, device=DEVICE, requires_grad=True)
    x.register_hook(lambda _: levels.add(torch.get_deterministic_debug_mode()))
    before = torch.get_deterministic_debug_mode()
    for _ in range(5):
        with context.training(under_vmap):
            with context.autocast():
                output = checkpoint(
                    nn.functional.scaled_dot_product_attention, x, x.cos(), x.sin(), use_reentrant=False
                )
            assert any("Attention" in node.name() for node in backward_nodes(output)) != under_vmap
            gradients += torch.autograd.grad(output.square().sum(), x)
    assert all(torch.equal(gradients[0], each) for each in gradients)
    assert levels == {2}  # at 1, CUDA's fused kernels only warn
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.get_deterministic_debug_mode() == before


def test_an_export_works_after_the_user_has_chosen_a_precision(tmp_path):
    with without_tf32(), export.exporting(nn.Linear(1, 1), tmp_path / "export"):
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_small_gradients_under_bfloat16(verses, kind):
    context = gpu_context(f"{verses} model=lstm_lm model.hidden=[4] engine=loop")
    context.bfloat16 = True
    layer = kind(8, 8).to(DEVICE)
    x = torch.randn(5, 3, 8, device=DEVICE).bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16), context.autocast():
        output = layer(x)[0]
        assert nn.functional.linear(output, layer.weight_hh_l0).dtype == torch.bfloat16
    found, expected = (
        torch.autograd.grad(each.sum() * 1e-12, layer.weight_hh_l0)[0] for each in (output, layer(x.float())[0])
    )
    assert output.dtype == torch.float32
    assert found.any()
    torch.testing.assert_close(found, expected, atol=1e-18, rtol=1e-4)


@pytest.fixture
def fetched(monkeypatch):
    """What transformers would have fetched."""
    asked = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, *_, **__: asked.append(name), raising=False)
    monkeypatch.setattr(tf.modeling_utils, "kernelize", lambda *_, **__: asked.append("layers"), raising=False)
    return asked


@pytest.mark.parametrize("settings", [{}, {"attn_implementation": "kernels-community/flash-attn2"}])
def test_no_kernel_is_fetched_to_load_train_or_export(tmp_path, fetched, settings):
    name = saved("llama", tmp_path / "base")
    config = tmp_path / "base" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    model = built(CausalLm, name).to(DEVICE).train()
    model.export(tmp_path / "pretrained")
    assert not fetched
    assert not model.net.use_kernels
    assert model.net.config._attn_implementation == "sdpa"


def test_a_model_that_asks_for_its_own_kernel_does_without(tmp_path, fetched, monkeypatch):
    from transformers.models.rwkv import modeling_rwkv

    for check in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    for part in (tf.RwkvForCausalLM(tf.RwkvConfig(**SIZE | {"num_hidden_layers": 2})), words()):
        part.save_pretrained(tmp_path)
    assert fetched
    fetched.clear()
    built(CausalLm, str(tmp_path))
    assert not fetched


def test_lora_is_merged_on_the_cpu_and_only_adapted_layers_are_copied(tmp_path):
    model = built(CausalLm, saved("llama", tmp_path), ["q_proj"]).to(DEVICE)
    ours = {tensor.data_ptr() for tensor in model.parameters()}
    merged = dict(export._merged(model.net).named_parameters())
    assert {tensor.device.type for tensor in merged.values()} == {"cpu"}
    assert {tensor.device.type for tensor in model.parameters()} == {DEVICE}
    copied = [name for name, tensor in merged.items() if tensor.data_ptr() not in ours]
    assert DEVICE != "cpu" or copied == ["model.layers.0.self_attn.q_proj.weight"]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA's account of its memory")
def test_an_export_takes_no_room_on_the_gpu_for_a_second_model(tmp_path):
    for part in (tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE | {"hidden_size": 512}, intermediate_size=8192)), words()):
        part.save_pretrained(tmp_path / "base")
    model = built(CausalLm, str(tmp_path / "base"), ["up_proj"]).to(DEVICE)
    model(torch.ones(2, 8, dtype=torch.long, device=DEVICE), torch.full((2,), 8, device=DEVICE))  # cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.export(tmp_path / "pretrained")
    assert torch.cuda.max_memory_allocated() - before < sum(each.nbytes for each in model.parameters()) / 2
