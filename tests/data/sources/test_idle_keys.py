import pytest

from fl_experiments import InputError
from tests.built_in import configured


@pytest.mark.parametrize(
    "source, name, keys",
    [
        ("table", "t.csv", {"label": "y", "sheet": "First"}),
        ("table", "t.jsonl", {"label": "y", "header_row": 2}),
        ("text", "t.txt", {"delimiter": ";"}),
        ("text", "t.txt", {"tokenizer": "a/model", "max_vocabulary": 50}),
        ("leaf", "t.json", {"max_length": 9}),
        ("leaf", "t.json", {"task": "regression", "classes": 3}),
    ],
)
def test_a_key_that_does_not_apply_to_the_file_is_refused(tmp_path, source, name, keys):
    (tmp_path / name).write_text('{"user_data": {"a": {"x": [[1], [2]], "y": [0, 1]}}}')
    with pytest.raises(InputError, match=rf"data\.{list(keys)[-1]} has no effect"):
        configured("data", source)(tmp_path / name, **keys)
