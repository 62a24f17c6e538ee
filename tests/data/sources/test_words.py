"""A label for each word: from lists and from CoNLL, scored as seqeval scores it."""

import shlex

import numpy as np
import pandas as pd
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import accuracy_score, f1_score

from fl_experiments import InputError, predict, predict_file, run
from fl_experiments.tasks.text_metrics import entity_f1
from tests.built_in import hf, text
from tests.examples import ROOT, commands
from tests.helpers import metrics_of, trainer
from tests.models.test_export import saved

TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "LOC-A"))]
PEOPLE = [["a"], ["b", "c"], ["a!c"]]  # the last is one word of three tokens
PLACES = [["question"], ["the", "question"]]
SENTENCES = [
    (
        [*person, *between, *place],
        ["B-PER", "I-PER"][: len(person)] + ["O"] * len(between) + ["B-LOC", "I-LOC"][: len(place)],
    )
    for between in (["is"], ["to", "be"], ["or"], ["not", "that"], ["is", "not"], ["be"])
    for person in PEOPLE
    for place in PLACES
]


def as_lists(path, sentences=SENTENCES):
    rows = pd.DataFrame(sentences, columns=["tokens", "ner_tags"]).assign(site=lambda rows: rows.index % 2)
    if path.suffix == ".csv":
        rows.to_csv(path, index=False)
    else:
        rows.to_json(path, orient="records", lines=True)
    return path


def as_conll(path, sentences=SENTENCES, line="{word} NN {tag}", head=""):
    blocks = []
    for words, tags in sentences:
        numbered = enumerate(zip(words, tags, strict=True), 1)
        blocks.append("".join(line.format(number=n, word=word, tag=tag) + "\n" for n, (word, tag) in numbered))
    path.write_text(head + "\n".join(blocks))
    return path


def read_back(dataset):
    rows, spec = dataset.encode(np.arange(dataset.size), np.zeros(dataset.size, int))
    batch = rows.take(np.arange(len(rows)))
    tags = [[spec.names[y] for y in row[marks]] for row, marks in zip(batch["y"], batch["labelled"], strict=True)]
    return list(zip(rows.words, tags, strict=True))


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(*[st.integers(0, 8)] * 2), min_size=1, max_size=12), min_size=1, max_size=6))
def test_entity_f1_is_seqevals(sentences):
    sentences = [[(label, label if guess % 2 else guess) for label, guess in each] for each in sentences]
    found = entity_f1(TAGS, *np.concatenate(sentences).T, np.array([*map(len, sentences)]))
    expected = f1_score(*([[TAGS[word[side]] for word in each] for each in sentences] for side in (0, 1)))
    assert found.get("entity_f1", 0) == pytest.approx(expected)


def test_every_form_gives_the_same_sentences(tmp_path):
    for name in ("d.jsonl", "d.csv"):
        assert read_back(text(as_lists(tmp_path / name), text="tokens", label="ner_tags")) == SENTENCES
    universal = "# text = a b\n# note\n1-2\tab\t_\t_\t_\n"
    for path, keys in [
        (as_conll(tmp_path / "d.conll"), {}),
        (as_conll(tmp_path / "d.txt", head="-DOCSTART- -X- O\n\n"), {}),
        (as_conll(tmp_path / "d.tsv", line="{number}\t{word}\t{tag}\tO"), {"conll": True, "text": 2, "label": 3}),
        (as_conll(tmp_path / "d.conllu", line="{number}\t{word}\t_\t{tag}\t_", head=universal), {}),
    ]:
        assert read_back(text(path, **keys)) == SENTENCES, path


def test_a_hub_sets_numbered_tags_get_their_names(tmp_path):
    import datasets

    rows = datasets.Dataset.from_pandas(pd.DataFrame(SENTENCES, columns=["tokens", "tags"]))
    kind = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    rows.cast_column("tags", kind).save_to_disk(tmp_path)
    assert read_back(hf(tmp_path, text="tokens", label="tags")) == SENTENCES


def test_scores_predictions_the_export_and_resuming(tmp_path):
    held = SENTENCES[24:]
    files = f"data.path={as_conll(tmp_path / 'a.conll', SENTENCES[:24])}"
    files += f" data.test_path={as_conll(tmp_path / 'b.conll', held)}"
    model = f"model=hf_token_classifier model.name={saved('bert', tmp_path / 'base')} model.lora.rank=2"
    work = "optimizer=adam optimizer.lr=0.03 local.epochs=3"
    config = f"data=text {files} {model} partition=iid partition.clients=2 {work}".split()
    ended = run(*config, "rounds=2", folder=tmp_path / "whole", quiet=True)
    run(*config, "rounds=1", folder=tmp_path / "parts", quiet=True)
    run(f"resume={tmp_path / 'parts'}", "rounds=2", quiet=True)
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")
    assert ended.result["select"]["metric"] == "val/entity_f1"

    found = predict_file(ended.folder, as_conll(tmp_path / "new.conll", held, "{word}")).groupby("sequence")
    assert found["word"].agg(list).tolist() == [words for words, _ in held]
    tags = [tags for _, tags in held], found["prediction"].agg(list).tolist()
    assert 0 < ended.metrics["test/entity_f1"] == pytest.approx(f1_score(*tags))
    assert ended.metrics["test/token_accuracy"] == pytest.approx(accuracy_score(*tags))

    assert (ended.folder / "adapter").exists()
    tokenizer = tf.AutoTokenizer.from_pretrained(ended.folder / "pretrained")
    net = tf.AutoModelForTokenClassification.from_pretrained(ended.folder / "pretrained")
    inputs = tokenizer(held[-1][0], is_split_into_words=True, return_tensors="pt")
    firsts = [inputs.word_ids().index(word) for word in range(len(held[-1][0]))]
    chances = net(**inputs).logits[0, firsts].softmax(1).detach().numpy()
    assert found.get_group(len(held) - 1).filter(like="p(").to_numpy() == pytest.approx(chances, abs=1e-4)


def test_the_docs_example(cli, tmp_path):
    as_lists(tmp_path / "sentences.jsonl")
    train, apply = (shlex.split(line)[3:] for line in commands(ROOT / "docs/language.md") if "sentences.jsonl" in line)
    code, out, log = cli(train, f"rounds=1 model.name={saved('bert', tmp_path / 'base')}")
    assert code == 0 and "entity_f1" in out + log
    rows = cli(apply, "--id-column site", main=predict.main)[1].splitlines()
    assert rows[0].startswith("site,sequence,step,word,prediction,") and rows[5].startswith("1,1,1,is,")


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ("a O\nb\n", "", "line 2: it has 1 columns"),
        ("a\nb\n", "", "lacks that of the words or that of their labels"),
        ("a O\nb B-X\n", "data.label=tags", "Give a number from 1"),
        ("a O\nb B-X\n\n" * 9 + "a O\n" * 9, "data.max_length=8", "row 28: the sentence has 20 tokens"),
        ("a O\nb B-X\n\n" * 9, "model=hf_classifier model.name=x data.tokenizer=bytes", "hf_token_classifier"),
        ('{"w": ["a", "b"], "t": ["O"]}', "data.text=w data.label=t", "2 words and 1 labels"),
        ('{"w": ["a", "b"], "t": ["O", null]}', "data.text=w data.label=t", "2 words and 1 labels"),
    ],
)
def test_refusals(tmp_path, content, more, message):
    path = tmp_path / ("d.jsonl" if "{" in content else "d.conll")
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        trainer(f"data=text data.path={path} partition=iid partition.clients=2 {more}")
