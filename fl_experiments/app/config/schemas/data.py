"""Schemas of the `data` group."""

from dataclasses import dataclass
from typing import Any

from fl_experiments.app.config.schemas.base import (
    at_least,
    below_one,
    between,
    mapping,
    one_of,
    option,
    path,
    up_to_one,
    value,
    where,
)
from fl_experiments.data.files.limits import LIMITS


def _count(low: int, unit: str) -> Any:
    """A field that counts something for which data files have a limit too."""
    return where(lambda count: low <= count <= LIMITS[unit], f"at least {low} and at most {LIMITS[unit]:,}")


@dataclass
class Splitting:
    """Keys of every source. They go to the split, not to the source's `_target_`."""

    val_fraction: float = below_one()
    test_fraction: float | None = below_one()
    labelled_fraction: float | None = up_to_one()
    holdout_clients: Any = value()
    allow_repeats: bool = value()
    public: bool | None = value()


@option("data", "digits", ".data.sources.digits.digits")
class Digits(Splitting):
    pass


@option("data", "synthetic", ".data.sources.synthetic.synthetic")
class Synthetic(Splitting):
    alpha: float = at_least(0)
    beta: float = at_least(0)
    iid: bool = value()
    clients: int = _count(1, "clients")
    features: int = _count(1, "features")
    classes: int = _count(2, "classes")
    rows: int | None = _count(1, "rows")
    on_demand: bool = value()
    seed: int = at_least(0)


@option("data", "mnist", ".data.sources.mnist.mnist")
class Mnist(Splitting):
    path: str | None = path()


@option("data", "fashion_mnist", ".data.sources.mnist.fashion_mnist")
class FashionMnist(Splitting):
    path: str | None = path()


@option("data", "cifar10", ".data.sources.cifar.cifar10")
class Cifar10(Splitting):
    path: str | None = path()


@option("data", "cifar100", ".data.sources.cifar.cifar100")
class Cifar100(Splitting):
    path: str | None = path()


@dataclass
class Files(Splitting):
    test_path: str | None = path()
    path: str | None = path()


@dataclass
class FilesWithValidation(Files):
    val_path: str | None = path()
    marks: bool | None = value()


@dataclass
class Task:
    task: str | None = one_of("class", "multilabel", "regression")
    label_map: Any = mapping()
    new_classes: str = one_of("refuse", "skip", "add")
    missing_labels: Any = value()
    lookalikes: str = one_of("refuse", "merge", "keep")
    scale_targets: bool = value()


@dataclass
class Roles(Task):
    label: Any = value()
    client: str | None = value()
    group: str | None = value()


@dataclass
class FileFormat:
    delimiter: str | None = value()
    decimal: str | None = one_of("point", "comma", ".", ",")
    encoding: str | None = value()
    header_row: int | None = _count(0, "rows")
    sheet: str | None = value()
    comment: str | None = value()
    quotes: bool | None = value()


@dataclass
class Columns:
    columns: Any = value()
    drop: Any = value()
    numeric: Any = value()
    categorical: Any = value()
    scale: str = one_of("pooled", "client", "none")
    fit_path: str | None = path()


@dataclass
class Tokens:
    tokenizer: str | None = value()
    max_length: int = at_least(3)
    max_vocabulary: int = at_least(5)


@dataclass
class Conversations:
    prompt: Any = value()
    response: Any = value()
    messages: str | None = value()
    chat_template: bool = value()


@dataclass
class Pictures:
    size: Any = between(1, 16384)
    channels: int | None = where(lambda count: count in (1, 3), "1 or 3")
    mirror: bool = value()


@option("data", "table", ".data.sources.table.table")
class Table(FileFormat, Columns, Roles, FilesWithValidation):
    pass


@option("data", "text", ".data.sources.text.text")
class Text(FileFormat, Conversations, Tokens, Roles, FilesWithValidation):
    text: Any = value()


@option("data", "sequences", ".data.sources.sequences.sequences")
class Sequences(FileFormat, Columns, Roles, FilesWithValidation):
    sequence: str | None = value()
    per_step: bool | None = value()
    axes: list[int] | None = at_least(0)
    mirror: bool = value()


@option("data", "arrays", ".data.sources.arrays.arrays")
class Arrays(Task, FilesWithValidation):
    input: str | None = value()
    label: str | None = value()
    client: str | None = value()
    group: str | None = value()
    classes: int | None = _count(2, "classes")
    axes: list[int] | None = at_least(0)
    mirror: bool = value()


@option("data", "images", ".data.sources.images.images")
class Images(FileFormat, Pictures, Roles, FilesWithValidation):
    image: str | None = value()
    image_dir: str | None = path()


@option("data", "leaf", ".data.sources.leaf.leaf")
class Leaf(Pictures, Tokens, Task, FilesWithValidation):
    input: str | None = value()
    label: str | None = value()
    image_dir: str | None = path()
    classes: int | None = _count(2, "classes")
    shape: list[int] | None = at_least(1)


@option("data", "hf", ".data.sources.hf.hf")
class HuggingFace(Conversations, Pictures, Tokens, Columns, Roles, Splitting):
    path: str | None = path()
    subset: str | None = value()
    split: str = value()
    test_split: str | None = value()
    val_split: str | None = value()
    marks: bool | None = value()
    text: str | None = value()
    image: str | None = value()


@option("data", "flamby_heart", ".data.sources.flamby_heart.flamby_heart")
class FlambyHeart(Splitting):
    path: str | None = path()
    scale: str = one_of("client", "pooled")
    test_scale: str = one_of("client", "pooled")
