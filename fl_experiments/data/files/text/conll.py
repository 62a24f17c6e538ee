"""CoNLL's form: a word on each line with its labels beside it, and an empty line after each sentence."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from fl_experiments.data.files.folders import walk
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.files.other_formats import refuse_other_format
from fl_experiments.data.files.reading import plain, read_text, suffix_of
from fl_experiments.data.files.tables.formats import FORMS
from fl_experiments.data.files.tables.table import Table
from fl_experiments.data.keys import FileFormat
from fl_experiments.errors import InputError

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
WORDS = "tokens"
LABELS = "labels"
_NEW_DOCUMENT = "-DOCSTART-"
_COMMENT = re.compile(r"#\s*\w[\w. ]*=\s|# newdoc|# newpar")


def is_conll(path: Path, file_format: FileFormat) -> bool:
    """Whether the extension or the first line of a file, or of the files of a folder, says so."""
    files = [file.path for file in walk(path)]
    if any(suffix_of(file) in FORMS for file in files):
        return False
    if any(suffix_of(file) in SUFFIXES for file in files):
        return True
    texts = (read_text(file, file_format.encoding) for file in files if suffix_of(file) == ".txt")
    return any(text.startswith(_NEW_DOCUMENT) for text in texts)


def read_conll(path: Path, file_format: FileFormat, word: int | None, label: int | None, labelled: bool) -> Table:
    """A table with a row for each sentence, and its lists of `WORDS` and, if it is to be `labelled`, of `LABELS`.

    `word` and `label` count the columns from 1. By default they are the first and the last, or in CoNLL-U those of the
    form and the part of speech.
    """
    if suffix_of(path) != ".tsv":  # CoNLL is often saved under that extension.
        refuse_other_format(path, "text")
    sentences = _sentences(path, file_format)
    width = len(next(iter(sentences.values()))[0])
    default_word, default_label = (2, 4) if suffix_of(path) == ".conllu" else (1, width)
    numbers = {WORDS: word or default_word}
    if labelled:
        numbers[LABELS] = label or default_label
    elif width == 1:  # A file to predict on may hold the words alone.
        numbers[WORDS] = 1
    if max(numbers.values()) > width or len(set(numbers.values())) < len(numbers):
        count = "1 column" if width == 1 else f"{width} columns"
        raise InputError(
            f"{path} has {count}, so it lacks that of the words or that of their labels. "
            "Separate the columns by spaces or tabs, and give their numbers from 1 in data.text and data.label."
        )
    columns = {
        name: pa.array([[line[number - 1] for line in lines] for lines in sentences.values()], pa.list_(pa.string()))
        for name, number in numbers.items()
    }
    return Table(str(path), columns, np.array(list(sentences)), file_format)


def _sentences(path: Path, file_format: FileFormat) -> dict[int, list[list[str]]]:
    """The cells of each sentence's lines, by the number of its first line."""
    is_conllu = suffix_of(path) == ".conllu"
    sentences: dict[int, list[list[str]]] = {}
    first_line: int | None = None  # of the present sentence
    width = 0
    for number, line in enumerate(map(plain, read_text(path, file_format.encoding).split("\n")), 1):
        if not line or line.startswith(_NEW_DOCUMENT):
            first_line = None
            continue
        cells = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
        is_comment = first_line is None and _COMMENT.match(line)
        if is_comment or (is_conllu and not cells[0].isdigit()):  # in CoNLL-U, 3-4 and 5.1 are no words
            continue
        width = width or len(cells)
        if len(cells) != width:
            raise InputError(
                f"{path}, line {number}: it has {len(cells)} columns, but the first word's line has {width}. Give each "
                "word a line with the same columns, and leave a line empty between sentences."
            )
        first_line = first_line or number
        sentences.setdefault(first_line, []).append(cells)
    if not sentences:
        raise InputError(f"{path} has no words. Give each word a line, with its label beside it.")
    check_limit(len(sentences), "rows", path)
    return sentences
