"""A pretrained classifier's own head, against transformers' logits for the same labels."""

import json

import pytest
import torch
import transformers as tf

from fl_experiments import InputError, Spec, load_model, run
from tests.built_in import Classifier
from tests.models.test_adapters import LENGTH, TOKENS, opened
from tests.models.test_export import BART, SIZE, marked

CONFIGS = {
    "bert": lambda **labels: tf.BertConfig(**SIZE, intermediate_size=16, initializer_range=0.5, **labels),
    "bart": lambda **labels: tf.BartConfig(**BART, d_model=16, init_std=0.5, **labels),  # peft does not know its head
}


def base(folder, labels, kind="bert"):
    """Saves a classifier with these labels, and gives its logits for TOKENS."""
    torch.manual_seed(0)
    net = tf.AutoModelForSequenceClassification.from_config(CONFIGS[kind](id2label=dict(enumerate(labels)))).eval()
    net.save_pretrained(folder)
    marked().save_pretrained(folder)
    return net(input_ids=TOKENS).logits


def classifier(folder, classes, **keys):
    spec = Spec("class", (), len(classes), tuple(classes), sequential=True, vocabulary=32)
    return Classifier(spec, str(folder), **keys).eval()


@pytest.mark.parametrize(
    ("labels", "classes", "head", "order"),
    [
        (["c", "a", "b"], "abc", "by_name", [1, 2, 0]),
        (["VERY_GOOD", "BAD"], ["bad", "very good"], "by_name", [1, 0]),
        (["1", "0"], "01", "by_name", [1, 0]),
        (["yes", "no"], "01", "by_name", [0, 1]),
        (["LABEL_0", "LABEL_1"], "ab", "by_name", [0, 1]),
        (["b", "a"], "ab", "by_position", [0, 1]),
    ],
)
def test_each_output_keeps_its_label(tmp_path, labels, classes, head, order):
    logits = base(tmp_path, labels)
    torch.testing.assert_close(classifier(tmp_path, classes, head=head)(TOKENS, LENGTH), logits[:, order])


def test_other_labels_are_refused_unless_the_head_is_new(tmp_path):
    logits = base(tmp_path, ["negative", "positive"])
    for classes in (["ham", "spam"], ["neutral", "positive"]):
        with pytest.raises(InputError, match=r"'negative', 'positive'.*model\.head=new"):
            classifier(tmp_path, classes)
    assert not classifier(tmp_path, ["ham", "spam"], head="new")(TOKENS, LENGTH).allclose(logits, atol=0.01)
    assert classifier(tmp_path, "abc")(TOKENS, LENGTH).shape == (1, 3)


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_carries_the_reordered_head(tmp_path, verses, kind):
    expected = base(tmp_path / "base", ["y", "x"], kind).flip(1)
    config = f"{verses} data.label=kind model=hf_classifier model.name={tmp_path / 'base'} model.save_base=false"
    lora = f"model.lora.rank=2 model.lora.targets=[{'query' if kind == 'bert' else 'q_proj'}] rounds=0 engine=loop"
    folder = run(*config.split(), *lora.split(), folder=tmp_path / "run", quiet=True).folder
    torch.testing.assert_close(load_model(folder)(TOKENS, LENGTH), expected)
    torch.testing.assert_close(opened(folder / "adapter", Classifier.auto_class)(input_ids=TOKENS).logits, expected)


def test_a_run_from_before_the_key_opens_whatever_its_labels(tmp_path, verses):
    expected = base(tmp_path / "base", ["negative", "positive"])
    config = f"{verses} data.label=kind model=hf_classifier model.name={tmp_path / 'base'} model.head=by_position"
    folder = run(*config.split(), "rounds=0", "engine=loop", folder=tmp_path / "run", quiet=True).folder
    stored = json.loads((folder / "config.json").read_text())
    del stored["config"]["model"]["head"]
    (folder / "config.json").write_text(json.dumps(stored))
    torch.testing.assert_close(load_model(folder)(TOKENS, LENGTH), expected)
