import logging

import pytest
import tokenizers

from fl_experiments.data.unseen import read_unseen
from fl_experiments.errors import InputError
from tests.built_in import text
from tests.data.sources.helpers import encoded, whole, write
from tests.helpers import real_data


def test_characters_are_ranked_by_their_count_in_training_rows(tmp_path):
    path = write(tmp_path / "t.txt", "abb\r\n\r\nbzzzz\r\n")
    batch, spec = encoded(text(path), train=[0])
    assert (spec.target, spec.outputs, spec.encoding["tokens"][4:]) == ("tokens", 6, ["b", "a"])
    assert batch["x"].tolist() == [[2, 5, 4, 4, 3, 0, 0], [2, 4, 1, 1, 1, 1, 3]]
    assert "y" not in batch
    assert whole(read_unseen(path, spec))["length"].tolist() == [5, 2, 7]


def test_words_are_capped_and_long_texts_keep_their_end_mark(tmp_path, caplog):
    path = write(tmp_path / "t.csv", 'who,line,mood\nb,"No, no",sad\na,no yes yes no no,glad\n')
    options = {"text": "line", "label": "mood", "client": "who", "tokenizer": "words"}
    with caplog.at_level(logging.INFO):
        batch, spec = encoded(text(path, max_length=5, max_vocabulary=6, **options))
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[2, 4, 1, 4, 3], [2, 4, 5, 5, 3]], [1, 0])
    assert (spec.target, spec.outputs, spec.vocabulary) == ("class", 2, 6)
    assert "1 of 2 texts are cut" in caplog.text
    assert whole(read_unseen(write(tmp_path / "new.csv", "line\nyes\n"), spec))["x"].tolist() == [[2, 5, 3]]


def test_lone_quotes_in_tab_separated_text_merge_no_rows(tmp_path):
    path = write(tmp_path / "t.txt", 'text\tlabel\n"Go\ta\nnow" he said\tb\n')
    batch, spec = encoded(text(path, label="label"))
    assert batch["length"].tolist() == whole(read_unseen(path, spec))["length"].tolist() == [5, 14]


@pytest.mark.parametrize(("template", "expected"), [(None, [1, 2, 3, 1]), ("<s> $A </s>", [0, 2, 3, 1])])
def test_a_pretrained_tokenizer_gets_marks_only_if_it_adds_none(tmp_path, template, expected):
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3}, "</s>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if template:
        core.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(tmp_path / "tokenizer")
    path = write(tmp_path / "t.txt", "a b a a\n")
    batch, spec = encoded(text(path, tokenizer=str(tmp_path / "tokenizer"), max_length=4))
    assert (batch["x"].tolist(), spec.vocabulary) == ([expected], 4)
    assert whole(read_unseen(path, spec))["x"].tolist() == [expected]


def test_a_table_is_not_mistaken_for_lines(tmp_path):
    with pytest.raises(InputError, match=r"no column 'text' \(data.text\)"):
        text(write(tmp_path / "t.csv", "role,line\na,hello\n"))


def test_banking77():
    folder = real_data("banking77")
    dataset = text(folder / "train.csv", folder / "test.csv", text="text", label="category", tokenizer="words")
    assert (dataset.size, dataset.is_test.sum(), encoded(dataset)[1].outputs) == (13_083, 3_080, 77)
