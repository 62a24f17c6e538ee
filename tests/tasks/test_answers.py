"""Generated answers: their scores, their cadence, and that transformers generates the same."""

import json
import shlex

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fl_experiments import InputError, load_model, predict, predict_file, run, sweep
from fl_experiments.records.report import writing
from fl_experiments.tasks.answers import answers as answers_of
from fl_experiments.tasks.text_metrics import rouge_l
from tests.data.sources.test_instructions import with_template
from tests.examples import ROOT, commands
from tests.helpers import metrics_of, trainer
from tests.models.test_export import BART, T5, marked, saved, words

ROUGE = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer())  # without one, it logs and so sets up the root logger
ANSWERS = {"a": "to be", "b": "or not to be", "c": "that is"}
PROMPTS = [f"{'question ' * (n % 4)}{'the ' * (n // 4 % 3)}{'abc'[n // 12]}" for n in range(36)]
SMALL = "data.tokenizer=words model.hidden=[12] model.embedding=8 optimizer=adam optimizer.lr=0.03 engine=loop"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """A folder with pairs.csv, whose test rows are also in held.csv."""
    folder = tmp_path_factory.mktemp("pairs")
    rows = pd.DataFrame(
        {"prompt": PROMPTS, "site": ["x", "y"] * 18, "split": ["train", "train", "train", "val", "test", "test"] * 6}
    )
    rows["response"] = [ANSWERS[prompt[-1]] for prompt in PROMPTS]
    rows.loc[rows["site"] == "y", "response"] += " !"
    rows.to_csv(folder / "pairs.csv", index=False)
    rows[rows["split"] == "test"].to_csv(folder / "held.csv", index=False)
    return folder


def data_keys(pairs):
    return f"data=text data.path={pairs / 'pairs.csv'} data.prompt=prompt data.response=response data.client=site"


def keys(pairs, more):
    return f"{data_keys(pairs)} eval.generate=true eval.max_new_tokens=6 {more}".split()


def skip_figures(monkeypatch):
    monkeypatch.setattr(writing, "plan_figures", lambda table: [])


def assert_scores(metrics, prefix, answers, references):
    pairs = list(zip(references, answers, strict=True))
    assert metrics[f"{prefix}/exact_match"] == pytest.approx(sum(a == b for a, b in pairs) / len(pairs))
    expected = sum(ROUGE.score(*pair)["rougeL"].fmeasure for pair in pairs) / len(pairs)
    assert metrics[f"{prefix}/rouge_l"] == pytest.approx(expected)


@given(*[st.text("abA1 é,_\n", max_size=200)] * 2)
def test_rouge_l_is_that_of_rouge_score(reference, answer):
    assert rouge_l(reference, answer) == pytest.approx(ROUGE.score(reference, answer)["rougeL"].fmeasure)


def base_model(kind, folder):
    torch.manual_seed(0)
    if kind == "t5":
        parts = tf.T5ForConditionalGeneration(tf.T5Config(**T5)), words("$A [END]", pad_token="[PAD]")
    elif kind == "bart":
        parts = tf.BartForConditionalGeneration(tf.BartConfig(**BART, d_model=16, decoder_start_token_id=3)), marked()
    else:
        saved("gpt", folder)
        return with_template(folder, "{% for m in messages %}{{ m.content }} [END] {% endfor %}")
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("kind", "lora"), [("t5", ""), ("bart", "q_proj,v_proj,lm_head"), ("gpt", "c_attn,lm_head")])
def test_evaluation_predict_and_the_exports_give_the_same_answers(pairs, tmp_path, kind, lora):
    model = f"model={'hf_causal_lm' if kind == 'gpt' else 'hf_seq2seq'} model.name={base_model(kind, tmp_path / 'b')}"
    if lora:
        model += f" model.lora.rank=8 model.lora.targets=[{lora}]"
    work = "algo=centralized optimizer=adam optimizer.lr=0.02 rounds=8 eval.every=8 local.batch_size=6"
    ended = run(*keys(pairs, f"{model} {work}"), folder=tmp_path / "run", quiet=True)
    held = pd.read_csv(pairs / "held.csv")
    found = predict_file(ended.folder, pairs / "held.csv")
    assert_scores(ended.metrics, "test", found["answer"], held["response"])
    assert ended.metrics["test/rouge_l"] > 0.3
    held[["prompt"]].to_csv(tmp_path / "asked.csv", index=False)
    assert predict_file(ended.folder, tmp_path / "asked.csv").equals(found[["answer"]])

    auto = tf.AutoModelForCausalLM if kind == "gpt" else tf.AutoModelForSeq2SeqLM
    nets = [auto.from_pretrained(ended.folder / "pretrained")]
    if lora:
        base = auto.from_pretrained(tmp_path / "b", dtype=torch.float32)
        nets.append(peft.PeftModel.from_pretrained(base, ended.folder / "adapter").eval())
    tokenizer = tf.AutoTokenizer.from_pretrained(ended.folder / "pretrained")
    for row in (0, 5, 11):  # one at a time, so without padding
        prompt = held["prompt"][row]
        inputs = tokenizer(f"{prompt} [END]" if kind == "gpt" else prompt, return_tensors="pt")
        first_new = inputs["input_ids"].shape[1] if kind == "gpt" else 0
        for net in nets:
            ids = net.generate(**inputs, max_new_tokens=6)[0, first_new:]
            assert tokenizer.decode(ids, skip_special_tokens=True) == found["answer"][row]
        if kind != "gpt":
            labels = tokenizer(held["response"][row], return_tensors="pt")["input_ids"]
            loss = nets[0](**inputs, labels=labels).loss.item() * labels.shape[1]
            assert found["loss"][row] == pytest.approx(loss, rel=1e-3)


def test_each_client_answers_with_its_own_model(pairs, tmp_path):
    ended = run(*keys(pairs, f"{SMALL} algo=local local.epochs=40 rounds=1"), folder=tmp_path, quiet=True)
    held = pd.read_csv(pairs / "held.csv")
    answers = predict_file(tmp_path, pairs / "held.csv")["answer"]
    assert_scores(ended.metrics, "test/personal", answers, held["response"])
    assert answers.str.endswith("!").tolist() == (held["site"] == "y").tolist()
    by_client = pd.read_csv(tmp_path / "clients.csv")["test/personal/exact_match"]
    assert by_client.tolist() == pytest.approx((answers == held["response"]).groupby(held["site"]).mean().tolist())


def rounds_with_answers(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["round"] for row in rows if "val/exact_match" in row]


def test_the_cadence_resuming_and_patience(pairs, tmp_path):
    config = keys(pairs, f"{SMALL} eval.generate_every=2 select.metric=val/rouge_l")
    run(*config, "rounds=5", folder=tmp_path / "whole", quiet=True)
    run(*config, "rounds=2", folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=5", quiet=True)
    assert rounds_with_answers(tmp_path / "whole") == [2, 4, 5]
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")

    run(*config, "optimizer.lr=1e-9", "select.patience=2", folder=tmp_path / "patient", quiet=True)
    assert rounds_with_answers(tmp_path / "patient") == [2, 4, 6]
    stop = [lambda round: "enough" if round.number == 3 else None]
    run(*config, callbacks=stop, folder=tmp_path / "stopped", quiet=True)
    assert rounds_with_answers(tmp_path / "stopped") == [2, 3]


def test_a_best_round_between_those_with_answers_gets_its_own(pairs, tmp_path):
    config = keys(pairs, f"{SMALL} algo=ditto local.epochs=6 rounds=2 eval.generate_every=2 select.mode=max")
    ended = run(*config, folder=tmp_path, quiet=True)
    best = json.loads((tmp_path / "result.json").read_text())["best"]
    references = pd.read_csv(pairs / "held.csv")["response"]
    assert best["round"] == 1
    assert best["metrics"]["test/rouge_l"] != ended.metrics["test/rouge_l"]
    assert_scores(best["metrics"], "test", predict_file(tmp_path, pairs / "held.csv", best=True)["answer"], references)
    assert_scores(ended.metrics, "test", predict_file(tmp_path, pairs / "held.csv")["answer"], references)
    torch.testing.assert_close(load_model(tmp_path).state_dict(), ended.model.state_dict())


def test_halving_and_a_mean_of_last_evaluations_go_by_the_rounds_with_answers(pairs, tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    tuned = "rounds=5 eval.generate_every=2 select.metric=val/rouge_l tuning=halving report.round=2 local.epochs=4"
    sweep(*keys(pairs, f"{SMALL.replace('0.03', '1e-9,0.03')} {tuned}"), folder=tmp_path, quiet=True)
    winner = next(tmp_path.glob("lr-0.03*"))
    scores = [row["test/rouge_l"] for row in metrics_of(winner)[-2:]]
    assert pd.read_csv(tmp_path / "table.csv")["test_mean"].tolist() == pytest.approx([sum(scores) / 2])


def test_the_docs_example_and_the_name_of_the_accuracy(cli, pairs, tmp_path, monkeypatch):
    pd.read_csv(pairs / "pairs.csv").to_csv("pairs.csv", index=False)
    pd.DataFrame({"prompt": ["a", "b"]}).to_csv("questions.csv", index=False)
    train, ask = (shlex.split(line)[3:] for line in commands(ROOT / "docs/language.md")[:2])
    code, out, log = cli(train, "rounds=1 eval.max_new_tokens=4 engine=loop")
    assert code == 0
    assert "exact_match" in out + log
    assert " token_accuracy" in out + log
    assert " accuracy" not in out + log
    assert "/accuracy" not in out + log
    assert cli(ask, main=predict.main)[1].splitlines()[0] == "answer"
    more = "-m seed=0,1 rounds=1 select.metric=val/accuracy hydra.sweep.dir=study"
    table = cli(keys(pairs, f"{SMALL} {more}"))[1]
    assert all(name in table.lower() for name in ("token accuracy", "exact match", "rouge-l"))
    assert "est accuracy" not in (tmp_path / "study/report.html").read_text()
    assert pd.read_csv("study/table.csv")["metric"].tolist() == ["token_accuracy"]
    assert pd.read_csv("study/summary.csv")["metric"].tolist() == ["val/token_accuracy"]
    board = EventAccumulator("study/seed-0/tensorboard").Reload()
    assert {tag for tag in board.Tags()["scalars"] if tag[:2] == "1_"} == {
        "1_token_accuracy/val",
        "1_token_accuracy/test",
    }
    assert b"Test token accuracy" in board.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    skip_figures(monkeypatch)
    spread = cli(keys(pairs, f"{SMALL} {more} report.metrics=[client_accuracy_std]"))[1]
    assert "client_token_accuracy_std" in spread.replace(" ", "_")


class EncoderDecoder(torch.nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads
        self.embedding = torch.nn.Embedding(32, 32)

    def forward(self, tokens, lengths, responses):
        real = torch.arange(tokens.shape[1]) < lengths[:, None]
        prompt = (self.embedding(tokens) * real[..., None]).sum(1, keepdim=True)
        before = torch.nn.functional.pad(responses, (1, -1))
        read = self.embedding(responses if self.reads == "each token" else before)
        if self.reads == "ahead":
            read = read + read.mean(1, keepdim=True)
        return prompt + read


def test_a_users_own_decoder_is_scored_unless_it_sees_its_targets(pairs, tmp_path):
    marked().save_pretrained(tmp_path / "words")
    config = [*data_keys(pairs).split(), f"data.tokenizer={tmp_path / 'words'}", "rounds=1", "data.seq2seq=true"]
    ended = run(*config, model=EncoderDecoder("before"), folder=tmp_path / "run", quiet=True)
    losses = []
    for row in pd.read_csv(pairs / "held.csv").itertuples():
        prompt, response = (torch.tensor([marked()(text)["input_ids"]]) for text in (row.prompt, row.response))
        logits = ended.model(prompt, torch.tensor([prompt.shape[1]]), response)
        losses += torch.nn.functional.cross_entropy(logits[0], response[0], reduction="none").tolist()
    assert ended.metrics["test/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    for reads in ("each token", "ahead"):
        with pytest.raises(InputError, match="sees the tokens that it is to predict"):
            run(*config, model=EncoderDecoder(reads), folder=tmp_path / reads, quiet=True)
    with pytest.raises(InputError, match=r"Set data\.seq2seq=true"):
        run(*config[:-1], model=EncoderDecoder("before"), folder=tmp_path / "unset", quiet=True)


def answers_by(pairs, net, folder, size):
    for part in (net, marked()):
        part.save_pretrained(folder)
    kind = "hf_seq2seq" if net.config.is_encoder_decoder else "hf_causal_lm"
    made = trainer(" ".join(keys(pairs, f"model={kind} model.name={folder} engine=loop")))
    return answers_of(made.context, made.setup.federation.rows, np.arange(12), 4, size)


def test_answers_do_not_depend_on_the_batch_if_a_model_counts_padding_as_positions(pairs, tmp_path):
    torch.manual_seed(0)
    net = tf.BartForCausalLM(tf.BartConfig(**BART, d_model=16, init_std=1.0, forced_eos_token_id=None))
    alone = answers_by(pairs, net, tmp_path, 1)
    assert len(set(alone)) > 1
    assert answers_by(pairs, net, tmp_path, 12) == alone


def test_a_base_models_own_settings_do_not_shape_the_answers(pairs, tmp_path):
    torch.manual_seed(0)
    net = tf.BartForConditionalGeneration(tf.BartConfig(**BART, d_model=16, init_std=1.0, decoder_start_token_id=3))
    plain = answers_by(pairs, net, tmp_path / "plain", 12)
    net.generation_config.update(encoder_no_repeat_ngram_size=1, min_new_tokens=4, num_beams=2, num_return_sequences=2)
    assert any(plain)
    assert answers_by(pairs, net, tmp_path / "set", 12) == plain


def test_no_test_row_vanishes_from_the_score_for_its_length(pairs, tmp_path, caplog):
    rows = pd.read_csv(pairs / "pairs.csv")
    rows.loc[0, "prompt"] = "the " * 20
    rows.to_csv(tmp_path / "pairs.csv", index=False)
    config = keys(tmp_path, f"{SMALL} data.max_length=16 eval.max_new_tokens=4")
    trainer(" ".join(config))
    assert "4 of the 18 scored responses are longer than an answer may be" in caplog.text
    rows.loc[4, "prompt"] = "a " * 20
    rows.to_csv(tmp_path / "more.csv", index=False)
    with pytest.raises(InputError, match="The prompts of 1 validation or test rows fill the 16 tokens"):
        trainer(" ".join(config).replace("pairs.csv", "more.csv"))


def test_a_reference_is_the_files_whole_text_and_rouge_is_left_out_where_it_reads_nothing(tmp_path):
    pd.DataFrame({"q": [f"{n}" for n in range(20)], "a": "да " * 9 + "нет"}).to_csv(tmp_path / "d.csv", index=False)
    data = f"data=text data.path={tmp_path / 'd.csv'} data.prompt=q data.response=a partition.clients=2"
    made = trainer(f"{data} data.max_length=8 model.hidden=[4] engine=loop eval.generate=true")
    assert made.setup.federation.rows.reference(0) == "да " * 9 + "нет"
    assert [name for name in made.evaluate(0).metrics if "exact" in name or "rouge" in name] == [
        "val/exact_match",
        "test/exact_match",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.generate=true", "needs prompts and responses"),
        ("eval.max_new_tokens=3", "eval.generate is off"),
        ("{verses} select.metric=val/exact_match", "Set eval.generate=true"),
        ("{verses} model=hf_seq2seq model.name=x data.tokenizer=bytes", "needs prompts and responses"),
        ("{pairs} eval.every=2 eval.generate_every=3", "no multiple"),
        ("{pairs} data.seq2seq=true", "pretrained tokenizer"),
    ],
)
def test_refusals(verses, pairs, overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides.format(verses=verses, pairs=" ".join(keys(pairs, ""))))
