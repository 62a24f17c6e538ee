"""Tiny transformers models, built from a config."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fl_experiments import InputError, load_model, run
from tests.helpers import DEVICE, metrics_of, trainer

WORDS = "[PAD] [UNK] [BEGIN] [END] [MASK] to be or not that is the question a b c ! !!".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    marks = {"unk_token": "[UNK]", "bos_token": "[BEGIN]", "eos_token": "[END]"}
    size = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    # With the default of 0.02, a frozen random body gives its head almost the same features for every text.
    bert = transformers.BertConfig(**size, intermediate_size=16, initializer_range=0.2)
    transformers.BertForMaskedLM(bert).save_pretrained(folder / "bert")
    gpt = transformers.GPT2Config(**size, bos_token_id=2, eos_token_id=3)
    transformers.GPT2LMHeadModel(gpt).bfloat16().save_pretrained(folder / "gpt")
    for name, more in (("bert", {"pad_token": "[PAD]", "mask_token": "[MASK]"}), ("gpt", {})):
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks, **more).save_pretrained(folder / name)
    return folder


KINDS = {
    "hf_classifier": ("bert", "data.label=kind", transformers.AutoModelForSequenceClassification),
    "hf_causal_lm": ("gpt", "", transformers.AutoModelForCausalLM),
    "hf_masked_lm": ("bert", "model.mask_probability=0.4", transformers.AutoModelForMaskedLM),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rank", "algo"), [(0, "fedavg"), (2, "fedavg"), (2, "centralized")])
def test_it_learns_resumes_and_exports(hub, verses, tmp_path, kind, rank, algo):
    name, more, auto_class = KINDS[kind]
    config = f"{verses} model={kind} model.name={hub / name} {more} algo={algo} model.lora.rank={rank}".split()
    config += ["optimizer=adam", "optimizer.lr=0.02", "local.batch_size=null", f"device={DEVICE}"]
    # Each start of the stacked engine proves anew that the model may be stacked, so one case stands for that engine.
    if algo == "fedavg" and (kind, rank) != ("hf_causal_lm", 2):
        config.append("engine=loop")
    start = run(*config, "rounds=1", folder=tmp_path / "parts", quiet=True)
    whole = run(*config, "rounds=3", folder=tmp_path / "whole", quiet=True)
    run(f"resume={start.folder}", "rounds=3", quiet=True)
    assert whole.metrics["test/loss"] < start.metrics["test/loss"]
    assert metrics_of(start.folder) == metrics_of(whole.folder)

    tokens = torch.tensor([[2, 5, 6, 3]])
    expected = whole.model.cpu()(tokens, torch.tensor([4]))
    torch.testing.assert_close(auto_class.from_pretrained(whole.folder / "pretrained")(tokens).logits, expected)
    torch.testing.assert_close(load_model(whole.folder).cpu()(tokens, torch.tensor([4])), expected)
    marked = transformers.AutoTokenizer.from_pretrained(whole.folder / "pretrained")("to be")["input_ids"]
    assert marked == ([2, 5, 6] if kind == "hf_causal_lm" else [2, 5, 6, 3])


@pytest.mark.parametrize("kind", KINDS)
def test_dp_sgd_gives_noise_to_every_adapter(hub, verses, kind):
    name, more, _ = KINDS[kind]
    private = "privacy=example local.batch_size=null clients_per_round=1"
    made = trainer(f"{verses} model={kind} model.name={hub / name} {more} model.lora.rank=2 {private}")
    start = made.model.weights
    assert made.advance(1)["privacy/epsilon"] > 0
    assert (made.model.weights != start).all()


def test_lora_sends_only_its_adapters_and_trains_in_train_mode(hub, verses):
    made = trainer(f"{verses} model=hf_causal_lm model.name={hub / 'gpt'} model.lora.rank=2 engine=loop")
    modes = []
    made.context.module.register_forward_pre_hook(
        lambda module, _: modes.append(all(each.training for each in module.modules()))
    )
    assert made.advance(1)["bytes/up"] == 4 * 8 * 2 * (16 + 48)
    assert set(modes) == {True}


@pytest.mark.parametrize("kind", KINDS)
def test_padding_counts_for_nothing(hub, verses, kind):
    name, more, _ = KINDS[kind]
    config = f"{verses} model={kind} model.name={hub / name} {more} engine=loop"
    alone, padded = (trainer(f"{config} eval.batch_size={size}").evaluate(0).metrics for size in (1, 9))
    assert alone["test/loss"] == pytest.approx(padded["test/loss"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=hf_causal_lm", "Set model.name"),
        ("model=hf_causal_lm model.name={hub}/bert", "both directions"),
        ("model=hf_masked_lm model.name={hub}/gpt", "does not load as AutoModelForMaskedLM"),
        ("model=hf_causal_lm model.name={hub}/gpt model.lora.rank=1000000000", "model.lora.rank must be at most 4,096"),
        ("model=hf_classifier model.name={hub}/bert", "labelled text"),
        ("model=hf_causal_lm model.name={hub}/gpt data.tokenizer=words", "its own tokenizer"),
        (
            "model=hf_causal_lm model.name={hub}/gpt model.lora.rank=2 model.lora.targets=[nothing]",
            "LoRA does not apply",
        ),
    ],
)
def test_refusals(hub, verses, overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(f"{verses} {overrides.format(hub=hub)}")
