import datasets
import pytest
from PIL import Image

from fl_experiments.errors import InputError
from tests.built_in import hf
from tests.data.sources.helpers import encoded


def save(folder, **columns):
    split = datasets.Dataset.from_dict(columns | {"writer": ["b", "a", "b"], "kind": [0, 1, -1]})
    split = split.cast_column("kind", datasets.ClassLabel(names=["cat", "dog"]))
    datasets.DatasetDict(train=split, test=split.select([1])).save_to_disk(folder)
    return folder


@pytest.mark.parametrize(
    ("columns", "options", "x"),
    [
        ({"age": [1, 2, 3], "v": [[4, 5], [6, 7], [8, 9]]}, {"scale": "none"}, [[1, 4, 5], [2, 6, 7], [2, 6, 7]]),
        ({"text": ["a", "b", "c"]}, {}, [[2, 4, 3], [2, 5, 3], [2, 5, 3]]),
        ({"photo": [Image.new("L", (1, 1), shade) for shade in (0, 255, 9)]}, {}, [[0], [1], [1]]),
    ],
)
def test_columns_texts_and_images(tmp_path, columns, options, x):
    dataset = hf(save(tmp_path, **columns), client="writer", **options)
    batch, spec = encoded(dataset)
    assert (batch["x"].flatten(1).tolist(), batch["y"].tolist(), spec.names) == (x, [0, 1, 1], ("cat", "dog"))
    assert (dataset.client.tolist(), dataset.is_test.tolist()) == ([1, 0, 0], [False, False, True])


def test_a_hub_name_is_handed_to_the_library(tmp_path, monkeypatch):
    saved = datasets.load_from_disk(save(tmp_path, age=[1, 2, 3]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {("someone/set", "small"): saved}[asked])
    assert hf("someone/set", subset="small", test_split="").size == 2
    with pytest.raises(InputError, match=r"no split 'tset'.*Did you mean 'test'"):
        hf("someone/set", subset="small", test_split="tset")
    with pytest.raises(InputError, match="the hub did not give it"):
        hf("someone/other")


def test_sentences_are_read_and_hidden_test_labels_point_to_the_validation_split(tmp_path):
    def split(labels):
        columns = {"sentence": [f"line {n}" for n in range(30)], "label": labels * 15, "idx": [*range(30)]}
        return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["bad", "good"]))

    datasets.DatasetDict(train=split([0, 1]), validation=split([1, 0]), test=split([-1, -1])).save_to_disk(tmp_path)
    with pytest.raises(InputError, match=r"data\.test_split=validation"):
        hf(tmp_path)
    assert encoded(hf(tmp_path, test_split="validation"))[1].encoding["text"] == "sentence"
    assert hf(tmp_path, test_split="", val_split="validation").is_val.sum() == 30
