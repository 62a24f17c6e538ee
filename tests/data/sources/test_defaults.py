import dataclasses
import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml
from fl_experiments.app.config.schemas.base import IMPORT_PATHS, OPTIONS
from fl_experiments.app.config.schemas.data import Splitting

from fl_experiments import InputError

FOLDER = Path(__file__).parents[3] / "conf/data"


@pytest.mark.parametrize("name", sorted(file.stem for file in FOLDER.glob("[!_]*.yaml")))
def test_a_source_has_the_keys_and_defaults_of_its_config(name):
    values = yaml.safe_load((FOLDER / f"{name}.yaml").read_text())
    for shared in values.pop("defaults"):
        if str(shared).startswith("_") and shared not in ("_splitting", "_self_"):
            values |= yaml.safe_load((FOLDER / f"{shared}.yaml").read_text())
    if "tokenizer" in values:
        values["tokenizer"] = "characters"  # What the interpolation gives for a model without a name.
    schema = OPTIONS["data", name]
    own = {field.name for field in dataclasses.fields(schema)} - {"_target_", *Splitting.__annotations__}
    parameters = inspect.signature(pkgutil.resolve_name(IMPORT_PATHS[schema._target_])).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    defaults.pop("whole_turns", None)  # only the migration of stored runs sets it
    assert defaults == values
    assert own == set(values)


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
        pkgutil.resolve_name(IMPORT_PATHS[f"fl_experiments/data/{source}"])(tmp_path / name, **keys)
