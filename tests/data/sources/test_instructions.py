"""Prompts, responses and chat messages: which tokens the model reads, and on which the loss lies."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf

from fl_experiments import InputError, predict_file, run
from fl_experiments.data.sources.instructions import encode_conversations
from fl_experiments.data.sources.text import read_new_text_table
from tests.built_in import hf, text
from tests.helpers import DEVICE, trained, trainer
from tests.models.test_adapters import opened
from tests.models.test_export import saved, words

TURNS = [("system", "a"), ("user", "to be"), ("assistant", "to be"), ("user", "b"), ("assistant", "or not")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
HEAD = "{% for m in messages %}[BEGIN] {{ 'question' if m.role == 'user' else 'is' }} "
TEMPLATE = HEAD + "{{ m.content }} [END] {% endfor %}"


def written(path, rows):
    frame = pd.DataFrame(rows)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path, index=False)
    return path


def with_template(folder, template=TEMPLATE):
    words(bos_token="[BEGIN]", chat_template=template).save_pretrained(folder)
    return str(folder)


def shown(dataset):
    """Each row's tokens, with a star after those that the loss counts."""
    rows, spec = dataset.encode(np.arange(dataset.size), np.zeros(dataset.size, int))
    names = spec.encoding.get("tokens") or words().convert_ids_to_tokens(range(spec.vocabulary))
    lines = []
    for row in range(len(rows)):
        batch = rows.take(np.array([row]))
        tokens = zip(batch["x"][0].tolist(), batch["in_response"][0].tolist(), strict=True)
        lines.append(" ".join(f"{names[token]}*" if is_counted else names[token] for token, is_counted in tokens))
    return lines


@pytest.mark.parametrize(
    ("suffix", "cell"),
    [
        ("jsonl", CHAT),
        ("parquet", CHAT),
        ("csv", CHAT),  # as Python writes a list
        ("csv", json.dumps(CHAT)),
        ("jsonl", [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": c} for r, c in TURNS]),
        ("jsonl", [{"role": role.title(), "content": [{"type": "text", "text": c}]} for role, c in TURNS]),
    ],
)
def test_chat_messages_go_through_the_template(tmp_path, suffix, cell):
    found = text(written(tmp_path / f"d.{suffix}", [{"m": cell}]), messages="m", tokenizer=with_template(tmp_path))
    assert shown(found) == [
        "[BEGIN] is a [END] [BEGIN] question to be [END] [BEGIN] is to* be* [END]* "
        "[BEGIN] question b [END] [BEGIN] is or* not* [END]*"
    ]


def test_a_template_may_write_the_last_turn_differently_or_the_date(tmp_path):
    template = "{{ 'a' if strftime_now('%Y') == '2025' else 'b' }} " + HEAD
    template += "{{ 'c' if loop.last }} {{ m.content }} [END] {% endfor %} !"
    file = written(tmp_path / "d.jsonl", [{"m": [CHAT[2], CHAT[4]]}])
    found = text(file, text="m", tokenizer=with_template(tmp_path, template))
    assert shown(found) == ["a [BEGIN] is to* be* [END]* [BEGIN] is c or* not* [END]* !"]


PROMPT = "{{ '[BEGIN] is ' if add_generation_prompt }}"
ASKED = "[BEGIN] question to be"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # No mark ends a turn, so the tokenizer's is put in, and the next turn's [BEGIN] is not taken for one.
        (
            HEAD + "{{ m.content }} {% endfor %}" + PROMPT,
            f"{ASKED} [BEGIN] is to* be* [END]* [BEGIN] question b [BEGIN] is or* not* [END]*",
        ),
        # Words stand between a response and its mark.
        (
            HEAD + "{{ m.content }} ! [END] {% endfor %}" + PROMPT,
            f"{ASKED} ! [END] [BEGIN] is to* be* !* [END]* [BEGIN] question b ! [END] [BEGIN] is or* not* !* [END]*",
        ),
        # The template opens the last response with words that the generation prompt lacks.
        (
            HEAD + "{{ 'a c ' if loop.last and m.role != 'user' }}{{ m.content }} [END] {% endfor %}" + PROMPT,
            f"{ASKED} [END] [BEGIN] is to* be* [END]* [BEGIN] question b [END] [BEGIN] is a* c* or* not* [END]*",
        ),
        # The generation prompt holds the opening, and the last turn of a history is written otherwise.
        (
            HEAD + "{{ 'a c ' if m.role != 'user' }}{{ m.content }} {{ '!' if loop.last and m.role == 'user' }} [END] "
            "{% endfor %}{{ '[BEGIN] is a ' if add_generation_prompt }}",
            f"{ASKED} [END] [BEGIN] is a c* to* be* [END]* [BEGIN] question b [END] [BEGIN] is a c* or* not* [END]*",
        ),
    ],
    ids=["no end", "late end", "opening", "rewritten history"],
)
def test_the_loss_runs_from_the_generation_prompt_to_a_stop_mark(tmp_path, template, expected):
    file = written(tmp_path / "d.jsonl", [{"m": CHAT[1:]}])
    assert shown(text(file, messages="m", tokenizer=with_template(tmp_path, template))) == [expected]


def test_a_run_that_recorded_no_stop_marks_encodes_as_it_trained(tmp_path):
    file = written(tmp_path / "d.jsonl", [{"m": CHAT[3:]}])
    found = text(file, messages="m", tokenizer=with_template(tmp_path, HEAD + "{{ m.content }} {% endfor %}"))
    encoding = found.encode(np.arange(1), np.zeros(1, int))[1].encoding
    assert encoding.pop("stop_marks") == [3]
    rows = encode_conversations(read_new_text_table(file, encoding), encoding)
    assert rows.steps["in_response"].tolist() == [False] * 5 + [True] * 2


def test_a_message_that_the_template_drops_is_refused(tmp_path):
    name = with_template(tmp_path, TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(InputError, match=r"row 2.*message 1, whose role is 'system'"):
        text(written(tmp_path / "d.jsonl", [{"m": CHAT[1:]}, {"m": CHAT}]), messages="m", tokenizer=name)


def test_the_exports_stop_at_the_templates_own_mark(tmp_path, pairs):
    name = saved("llama", tmp_path / "base")
    words(bos_token="[BEGIN]", mask_token="[MASK]", chat_template=TEMPLATE.replace("END", "MASK")).save_pretrained(name)
    config = f"{pairs} model=hf_causal_lm model.name={name} model.lora.rank=2 rounds=0"
    done = run(*config.split(), folder=tmp_path / "run", quiet=True)
    adapted = opened(done.folder / "adapter", "AutoModelForCausalLM")
    adapted.generation_config = tf.GenerationConfig.from_pretrained(done.folder / "adapter")
    for net in (tf.AutoModelForCausalLM.from_pretrained(done.folder / "pretrained"), adapted, done.model.net):
        ids = net.generate(input_ids=torch.tensor([[2, 5]]), max_new_tokens=5, sequence_bias=[[[4], 100.0]])
        assert ids.tolist() == [[2, 5, 4]]


def test_prompts_and_responses_in_every_form(tmp_path):
    rows = [{"task": "a", "input": "b", "out": "to be"}, {"task": "c", "input": "", "out": "or"}, {"task": "a"}]
    keys = {"path": written(tmp_path / "d.csv", rows), "prompt": ["task", "input"], "response": "out"}
    name = with_template(tmp_path)
    assert shown(text(**keys, tokenizer=name))[0] == "[BEGIN] question a b [END] [BEGIN] is to* be* [END]*"
    plain = shown(text(**keys, tokenizer=name, chat_template=False))
    assert plain == ["[BEGIN] a b to* be* [END]*", "[BEGIN] c or* [END]*"]
    assert shown(text(**keys))[1] == "<begin> c \n o* r* <end>*"
    file = written(tmp_path / "lists.jsonl", [{"p": CHAT[1:4], "r": CHAT[4:]}])
    assert shown(text(file, prompt="p", response="r", tokenizer=name))[0].count("*") == 3


def test_messages_without_a_template_are_lines_with_their_roles(tmp_path):
    found = text(written(tmp_path / "d.jsonl", [{"messages": CHAT[1:4]}]), text="messages", tokenizer="words")
    assert shown(found) == ["<begin> user : to be assistant : to* be* user : b <end>"]


def test_every_response_ends_also_without_a_template(tmp_path):
    file = written(tmp_path / "d.jsonl", [{"p": CHAT[1:2], "r": CHAT[2:]}])
    found = text(file, prompt="p", response="r", tokenizer=with_template(tmp_path), chat_template=False)
    assert shown(found) == ["[BEGIN] to be to* be* [END]* b or* not* [END]*"]


def test_a_cut_response_gets_no_end_mark_and_the_log_counts_what_is_lost(tmp_path, caplog):
    file = written(tmp_path / "d.csv", [{"p": "a", "r": "b b b b"}, {"p": "a a a a", "r": "b"}, {"p": "a", "r": "b"}])
    found = text(file, prompt="p", response="r", tokenizer="words", max_length=4)
    assert shown(found) == ["<begin> a b* b*", "<begin> a b* <end>*"]
    assert "1 rows are skipped" in caplog.text and "responses of 1 rows are cut" in caplog.text


def test_several_text_columns_equal_one_that_is_joined(tmp_path):
    file = written(tmp_path / "d.jsonl", [{"a": "to", "b": "be", "c": "to\nbe"}, {"b": "or", "c": "or"}])
    assert text(file, text=["a", "b"]).fingerprint == text(file, text="c").fingerprint


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        (CHAT, {"prompt": "m"}, "both data.prompt and data.response"),
        (CHAT, {"messages": "m", "label": "y"}, "data.label has no effect"),
        (CHAT, {"messages": "m", "max_length": 5}, "Raise data.max_length"),
        (CHAT, {"text": ["y", "m"]}, "set data.messages"),
        (CHAT[:2], {"messages": "m"}, "no row has a response"),
        (["a", "b"], {"text": "m"}, "row 1.*lacks a role"),
        ("hello", {"messages": "m"}, "no list of messages"),
        ([{"role": "user", "content": [{"type": "image"}]}], {"messages": "m"}, "not all text"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], {"messages": "m"}, "tool call"),
    ],
)
def test_refusals(tmp_path, cell, keys, message):
    with pytest.raises(InputError, match=message):
        text(written(tmp_path / "d.jsonl", [{"m": cell, "y": "x"}]), **keys)


def test_a_templates_refusal_names_the_row(tmp_path):
    name = with_template(tmp_path, "{{ raise_exception('No system') if messages[0].role == 'system' }}" + TEMPLATE)
    with pytest.raises(InputError, match=r"row 2.*No system.*chat_template=false"):
        text(written(tmp_path / "d.jsonl", [{"m": CHAT[1:]}, {"m": CHAT}]), messages="m", tokenizer=name)


@pytest.fixture
def pairs(tmp_path):
    rows = [{"p": "to be " * (n % 3 + 1), "r": "a b c"[: 1 + 2 * (n % 2)]} for n in range(12)]
    file = written(tmp_path / "d.csv", rows)
    paths = f"data.path={file} data.test_path={file} data.allow_repeats=true"
    return f"data=text {paths} data.prompt=p data.response=r partition.clients=2"


def test_the_loss_is_transformers_own_with_the_prompts_ignored(tmp_path, pairs):
    name = with_template(saved("llama", tmp_path / "base"))
    config = f"{pairs} model=hf_causal_lm model.name={name} model.lora.rank=2 device={DEVICE} rounds=1"
    done = run(*config.split(), folder=tmp_path / "run", quiet=True)
    net = tf.AutoModelForCausalLM.from_pretrained(done.folder / "pretrained")
    tokenizer = tf.AutoTokenizer.from_pretrained(done.folder / "pretrained")
    losses = []
    counts = []
    for prompt, response in pd.read_csv(tmp_path / "d.csv").to_numpy():
        ids = tokenizer(f"[BEGIN] question {prompt} [END] [BEGIN] is {response} [END]", return_tensors="pt").input_ids
        counts.append(len(response.split()) + 1)
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - counts[-1], -100)
        losses.append(net(ids, labels=labels).loss.item())
    assert done.metrics["test/perplexity"] == pytest.approx(np.exp(np.average(losses, weights=counts)), rel=1e-4)
    predicted = predict_file(done.folder, tmp_path / "d.csv")
    assert predicted["tokens"].tolist() == counts
    assert predicted["perplexity"].tolist() == pytest.approx(np.exp(losses), rel=1e-4)


def test_chunks_of_time_count_the_same_responses(pairs):
    whole = trainer(f"{pairs} model.hidden=[4]").evaluate(0).metrics
    chunks = f"{pairs} model.hidden=[4] bptt.length=4 bptt.mode"
    assert trainer(f"{chunks}=chunked").evaluate(0).metrics["test/loss"] == pytest.approx(whole["test/loss"])
    for mode in ("chunked", "streaming"):
        assert trained(f"{chunks}={mode}").evaluate(2).metrics["test/loss"] < whole["test/loss"]


def test_a_hugging_face_data_set_of_prompts(tmp_path):
    pytest.importorskip("datasets").Dataset.from_list([{"p": "a", "r": "b", "m": CHAT[3:]}]).save_to_disk(tmp_path)
    assert shown(hf(tmp_path, prompt="p", response="r", tokenizer="words")) == ["<begin> a b* <end>*"]
    assert shown(hf(tmp_path, text="m", tokenizer="words")) == ["<begin> user : b assistant : or* not* <end>*"]


def test_accents_in_messages_are_composed(tmp_path):
    path = written(tmp_path / "t.jsonl", [{"chat": [{"role": "assistant", "content": "cafe\u0301"}]}])
    assert "f* \u00e9*" in shown(text(path, messages="chat"))[0]
