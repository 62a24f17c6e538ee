"""`pretrained/`, opened with transformers' Auto classes, gives the trained model's outputs."""

import math

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fl_experiments import InputError, Spec, predict_file, run
from fl_experiments.data.files.text.tokens import tokenize
from fl_experiments.models import export, text_export
from tests.built_in import CausalLm, Classifier, MaskedLm
from tests.helpers import DEVICE

WORDS = "[UNK] [PAD] [BEGIN] [END] [MASK] to be or not that is the question a b c !".split()  # noqa: SIM905
TEXTS = ["to be", "a", "that is the question a b c to be or not", "or not to be"]
MAX_LENGTH = 8
IDS = {"vocab_size": 32, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
SIZE = IDS | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
BART = IDS | {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in HALVES.items()}
T5 = IDS | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}


def words(template=None, **settings):
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if template:
        marks = [(word, WORDS.index(word)) for word in WORDS[2:5]]
        core.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", eos_token="[END]", **settings)


def marked(template="[BEGIN] $A [END]", **settings):
    return words(template, pad_token="[PAD]", bos_token="[BEGIN]", mask_token="[MASK]", **settings)


def letters():
    vocabulary = ["<pad>", "<unk>", "Ġ", "<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz,."]
    return tf.GPT2Tokenizer(vocab={token: number for number, token in enumerate(vocabulary)}, merges=[])


def pieces():
    vocabulary = ["<unk>", "<pad>", "▁", "</s>", *"abcdefghijklmnopqrstuvwxyz,."]
    return tf.T5Tokenizer(vocab=[(token, -1.0) for token in vocabulary], extra_ids=0)


TYPES = ["input_ids", "token_type_ids", "attention_mask"]
BASES = {
    "gpt": lambda: (
        tf.GPT2LMHeadModel(tf.GPT2Config(**SIZE)).half(),
        words(padding_side="left", truncation_side="left", model_input_names=TYPES),
    ),
    "gpt with its own class of tokenizer": lambda: (tf.GPT2LMHeadModel(tf.GPT2Config(**SIZE)), letters()),
    "llama": lambda: (
        tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE, intermediate_size=16, tie_word_embeddings=True)).bfloat16(),
        words("[BEGIN] $A", bos_token="[BEGIN]", padding_side="left", model_max_length=6),
    ),
    "bert": lambda: (tf.BertForMaskedLM(tf.BertConfig(**SIZE, intermediate_size=16)), marked(model_input_names=TYPES)),
    "bert with two end marks": lambda: (
        tf.BertModel(tf.BertConfig(**SIZE, intermediate_size=16)),
        marked("[BEGIN] $A [END] [MASK]:1", model_input_names=TYPES),
    ),
    "bart": lambda: (tf.BartModel(tf.BartConfig(**BART, d_model=16)), marked()),
    "t5": lambda: (tf.T5Model(tf.T5Config(**T5)), pieces()),
}


def saved(base, folder):
    torch.manual_seed(0)
    for part in BASES[base]():
        part.save_pretrained(folder)
    return str(folder)


def built(kind, name, targets=None, **more):
    encoding = {"tokenizer": name, "max_length": MAX_LENGTH}
    target, outputs = ("class", 3) if kind is Classifier else ("tokens", 32)
    lora = targets and {"rank": 2, "alpha": 4, "dropout": 0.5, "targets": targets}
    return kind(Spec(target, (), outputs, sequential=True, vocabulary=32, encoding=encoding), name, lora, **more)


@pytest.mark.parametrize(
    ("kind", "base", "targets"),
    [
        (Classifier, "gpt", None),
        (Classifier, "gpt with its own class of tokenizer", ["c_attn"]),
        (Classifier, "llama", ["q_proj", "embed_tokens"]),
        (Classifier, "bert", ["query", "dense"]),
        (Classifier, "bert with two end marks", None),
        (Classifier, "bart", ["q_proj", "out_proj"]),
        (Classifier, "bart", ["embed_tokens"]),
        (Classifier, "t5", ["q"]),
        (CausalLm, "gpt", ["wte"]),
        (CausalLm, "gpt with its own class of tokenizer", None),
        (CausalLm, "llama", ["q_proj", "lm_head"]),
        (CausalLm, "llama", ["embed_tokens", "lm_head"]),
        (MaskedLm, "bert", ["decoder"]),
        (MaskedLm, "bert", ["word_embeddings"]),
        (MaskedLm, "bert with two end marks", ["query"]),
    ],
)
@torch.no_grad()
def test_single_texts_and_a_padded_batch_give_the_models_logits(tmp_path, kind, base, targets):
    name = saved(base, tmp_path / "base")
    model = built(kind, name, targets).train()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    folder = tmp_path / "pretrained"
    model.to(DEVICE).export(folder)
    assert model.cpu().training

    net = getattr(tf, kind.auto_class).from_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    together = net(**tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")).logits
    lengths, ids, _ = tokenize(TEXTS, name, None, MAX_LENGTH)
    for text, tokens, in_batch in zip(TEXTS, ids.split(lengths.tolist()), together, strict=True):
        expected = model.eval()(tokens[None], torch.tensor([len(tokens)]))[0]
        if kind is CausalLm:  # a prompt has no end token
            expected = expected[:-1]
        alone = net(**tokenizer(text, truncation=True, return_tensors="pt")).logits[0]
        for found in (alone, in_batch):
            torch.testing.assert_close(found[: len(expected)], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "base", "targets", "new"),
    [
        (Classifier, "bart", ["q_proj"], {"classification_head.dense", "classification_head.out_proj"}),
        (Classifier, "bert", ["query"], {"bert.pooler.dense", "classifier.modules_to_save.default"}),
        (CausalLm, "llama", ["q_proj"], set()),
        (
            MaskedLm,
            "bert with two end marks",
            ["query"],
            {"cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"},
        ),
    ],
)
def test_lora_trains_the_newly_initialised_layers_and_no_others(tmp_path, kind, base, targets, new):
    model = built(kind, saved(base, tmp_path), targets)
    trained = [name for name, tensor in model.net.base_model.model.named_parameters() if tensor.requires_grad]
    assert {name.rpartition(".")[0] for name in trained if "lora_" not in name} == new


def test_a_resumed_run_keeps_frozen_what_it_froze(tmp_path):
    head = {f"net.base_model.model.bert.pooler.dense.{name}" for name in ("weight", "bias")}
    model = built(Classifier, saved("bert", tmp_path), ["query"], resumed_frozen=head)
    assert not any(model.get_parameter(name).requires_grad for name in head)


@pytest.mark.parametrize(("step", "cause"), [("_untie", "logits differ"), ("_with_special_tokens", "special tokens")])
def test_an_export_that_differs_is_not_written(tmp_path, monkeypatch, step, cause):
    model = built(CausalLm, saved("gpt", tmp_path / "base"), ["wte"])
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(tensor)
    monkeypatch.setattr(export if step == "_untie" else text_export, step, lambda given, *_: given)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/notes.txt").write_text("mine")
    for folder in ("pretrained", "own"):
        with pytest.raises(InputError, match=f"is not written.*{cause}"):
            model.export(tmp_path / folder)
    assert not (tmp_path / "pretrained").exists()
    assert [file.name for file in (tmp_path / "own").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_logit_that_is_not_finite_hides_no_mismatch(value):
    finite = torch.tensor([1.0, 2.0])
    spoilt = torch.tensor([1.0, value])
    export.require_same_logits(lambda: (spoilt, spoilt))
    for pair in ((finite, spoilt), (spoilt, finite), (spoilt, spoilt + 1)):
        with pytest.raises(InputError, match="logits differ"):
            export.require_same_logits(lambda pair=pair: pair)


def test_a_run_finishes_without_an_export_that_differs(tmp_path, monkeypatch, verses):
    monkeypatch.setattr(text_export, "_with_special_tokens", lambda given, *_: given)
    config = f"{verses} model=hf_causal_lm model.name={saved('gpt', tmp_path / 'base')} rounds=0 engine=loop"
    done = run(*config.split(), folder=tmp_path / "run", quiet=True)
    assert done.status == "finished"
    assert not (done.folder / "pretrained").exists()
    assert "pretrained is not written" in (done.folder / "run.log").read_text()


def test_training_on_from_an_export_marks_once_and_may_take_longer_texts(tmp_path):
    name = saved("gpt", tmp_path / "base")
    built(Classifier, name).export(tmp_path / "pretrained")
    first, second = (tokenize(TEXTS, each, None, 100)[1].tolist() for each in (name, str(tmp_path / "pretrained")))
    assert first == second
    assert first[:4] == [3, 5, 6, 3]


@pytest.mark.parametrize("task", ["class", "multilabel", "regression"])
def test_a_pipeline_gives_what_predict_gives(tmp_path, task):
    rows = [f"{TEXTS[row % 4]},{row % 2}" for row in range(24)]
    data = tmp_path / "texts.csv"
    data.write_text("\n".join(["text,y", *rows]))
    config = f"data=text data.path={data} data.label=y data.task={task} data.max_length={MAX_LENGTH} partition=iid"
    config += f" partition.clients=2 model=hf_classifier model.name={saved('gpt', tmp_path / 'base')} rounds=1"
    folder = run(*config.split(), "engine=loop", folder=tmp_path / "run", quiet=True).folder
    pipeline = tf.pipeline("text-classification", str(folder / "pretrained"), top_k=None, truncation=True, device="cpu")
    found = [next(each["score"] for each in row if each["label"] != "0") for row in pipeline(TEXTS, batch_size=4)]
    if task == "regression":
        config = pipeline.model.config
        found = [value * config.target_scale[0] + config.target_shift[0] for value in found]
    assert found == pytest.approx(predict_file(folder, data).iloc[:4, -1].tolist(), abs=1e-5)
