"""A LoRA run's `adapter/`, opened with peft, and runs that refer to their base model."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from fl_experiments import InputError, load_model, run
from fl_experiments.models import export
from tests.built_in import CausalLm, Classifier, MaskedLm
from tests.helpers import DEVICE, metrics_of, trainer
from tests.models.test_export import built, saved

TOKENS = torch.tensor([[2, 5, 6, 7, 3]])
LENGTH = torch.tensor([5])


def opened(folder, auto_class):
    """As the docs say."""
    base = json.loads((folder / "base.json").read_text())
    net = getattr(tf, auto_class).from_pretrained(base["name"], dtype=torch.float32, **base["settings"])
    return peft.PeftModel.from_pretrained(net, folder, torch_device="cpu")


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize(
    ("kind", "base", "targets"),
    [
        (Classifier, "gpt", ["c_attn"]),
        (Classifier, "bert", ["query", "dense"]),  # its new pooler is adapted, and trains
        (Classifier, "bart", ["q_proj"]),  # peft does not know its head
        (CausalLm, "llama", ["embed_tokens", "lm_head"]),
        (MaskedLm, "bert with two end marks", ["query"]),
    ],
)
@torch.no_grad()
def test_peft_gives_the_models_logits(tmp_path, kind, base, targets):
    model = built(kind, saved(base, tmp_path / "base"), targets)
    of_base = next(tensor for name, tensor in model.named_parameters() if "norm" in name.lower() or "ln_" in name)
    for tensor in (of_base, *(each for each in model.parameters() if each.requires_grad)):
        tensor.add_(torch.randn_like(tensor), alpha=0.1)
    folder = tmp_path / "adapter"
    model.to(DEVICE).export_adapter(folder)
    found = opened(folder, kind.auto_class)(input_ids=TOKENS).logits
    torch.testing.assert_close(found, model.cpu().eval()(TOKENS, LENGTH), atol=1e-5, rtol=1e-5)


def test_an_adapter_that_differs_is_not_written(tmp_path, monkeypatch):
    model = built(Classifier, saved("bert", tmp_path / "base"), ["query"])
    monkeypatch.setattr(export, "_beyond_the_adapter", lambda _: {})
    with pytest.raises(InputError, match="logits differ"):
        model.export_adapter(tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_a_run_without_its_base_resumes_loads_and_notices_another_base(tmp_path, verses):
    name = saved("llama", tmp_path / "base")
    config = f"{verses} model=hf_causal_lm model.name={name} model.lora.rank=2 device={DEVICE} local.steps=1".split()
    config.append("engine=loop")
    whole = run(*config, "rounds=2", folder=tmp_path / "whole", quiet=True).folder
    small = run(*config, "rounds=1", "model.save_base=false", folder=tmp_path / "small", quiet=True).folder
    run(f"resume={small}", "rounds=2", quiet=True)
    assert metrics_of(small) == metrics_of(whole)
    assert (whole / "pretrained").exists()
    assert (whole / "adapter").exists()
    assert not (small / "pretrained").exists()
    for file in ("model", "checkpoints/frozen", "adapter/adapter_model"):
        assert all("lora_" in key or key.endswith("#sha256") for key in load_file(small / f"{file}.safetensors"))

    expected = load_model(whole)(TOKENS, LENGTH)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(small / "adapter", dtype=torch.float32).cpu()
    torch.testing.assert_close(adapted(TOKENS).logits, expected)
    torch.testing.assert_close(load_model(small)(TOKENS, LENGTH), expected, atol=0, rtol=0)
    torch.testing.assert_close(load_model(small, best=True).state_dict(), load_model(whole, best=True).state_dict())

    other = tf.AutoModelForCausalLM.from_pretrained(name)
    torch.nn.init.zeros_(other.model.norm.weight)
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(tmp_path / "base/model.safetensors")
    for use in (lambda: load_model(small), lambda: run(f"resume={small}", "rounds=3", quiet=True)):
        with pytest.raises(InputError, match=r"norm\.weight.*other values"):
            use()


@pytest.mark.parametrize(
    ("algo", "sent", "changed"),
    [
        ("ffa_lora", 2 * 16 + 2 * 32, {"lora_B", "lora_embedding_A"}),
        ("fedsa_lora", 2 * 16 + 2 * 32, {"lora_A", "lora_embedding_A"}),
    ],
)
def test_the_lora_methods_find_pefts_factors(tmp_path, verses, algo, sent, changed):
    lora = "model.lora.rank=2 model.lora.targets=[q_proj,embed_tokens] optimizer.weight_decay=0.1"
    made = trainer(f"{verses} model=hf_causal_lm model.name={saved('llama', tmp_path)} {lora} algo={algo} engine=loop")
    before = made.context.layout.named(made.model)
    assert made.advance(1)["bytes/up"] == 4 * 8 * sent
    moved = [name for name, now in made.context.layout.named(made.model).items() if not now.equal(before[name])]
    assert {part for name in moved for part in name.split(".") if part.startswith("lora_")} == changed
    with pytest.raises(InputError, match=r"model\.lora\.rank"):
        trainer(f"algo={algo}")
