"""What a data source returns."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fl_experiments.data.contents import Contents
from fl_experiments.data.roles import Splitting
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError

Target = Literal["class", "multilabel", "regression", "tokens", "segmentation"]
LEFT_OUT = -1
"""The class of a row that is not to be used."""


@dataclass(frozen=True)
class Spec:
    """What a model and a task must know about the data. A model gets it by taking an argument named `spec`.

    It is saved with the run as JSON, so that the model can be built again without the data.

    Attributes:
        target: What is predicted. With `"class"`, `y` is one int64 for each row. With `"multilabel"` (0 or 1) and
            `"regression"`, it is rows × `outputs` floats. With `"tokens"` there is no `y`: the text is its own target.
            With `"segmentation"`, it is rows × height × width int64 classes, with -100 for a pixel to ignore.
        shape: The shape of one row's `x`, or of one step's in a sequence: (features,), (channels, height, width), or
            () for a token.
        outputs: The number of classes, labels or regression targets, or the size of the vocabulary.
        names: The name of each output, or () if they have none.
        sequential: Whether rows are sequences. A batch's `x` is then rows × time × `shape`, padded with zeros, and its
            `length` holds each row's number of steps.
        labels_per_step: Whether each step of a sequence has a label, so that `y` has a time axis too.
        vocabulary: The number of distinct tokens if `x` holds tokens, else 0. A text includes its begin and end tokens.
        mirror: Whether an image keeps its label when flipped left to right.
        target_scale: For standardised regression targets, each one's standard deviation; else ().
        target_shift: Each one's mean, so that `y * target_scale + target_shift` is in the file's units.
        encoding: How the source turned a file into tensors, so that prediction can read a new file in the same way.
    """

    target: Target
    shape: tuple[int, ...]
    outputs: int
    names: tuple[str, ...] = ()
    sequential: bool = False
    labels_per_step: bool = False
    vocabulary: int = 0
    mirror: bool = False
    target_scale: tuple[float, ...] = ()
    target_shift: tuple[float, ...] = ()
    encoding: dict[str, Any] = field(default_factory=dict)

    @property
    def is_forecast(self) -> bool:
        """Whether rows are windows of `data=series`: steps × inputs, whose targets are changes from the last step."""
        return self.encoding.get("source") == "series"

    @property
    def scores_tokens(self) -> bool:
        """Whether the accuracy counts tokens or words, and not whole texts."""
        return self.target == "tokens" or "words" in self.encoding


Encode = Callable[[np.ndarray, np.ndarray], tuple[Rows, Spec]]
Doubt = Callable[[np.ndarray], str | None]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Examples before they are split among clients. A data source returns one, and `from_tensors` makes one.

    Scalers and vocabularies may be fitted on training rows only, so the tensors come from `encode`, after the split.

    Attributes:
        size: The number of rows, test rows included.
        encode: Takes the positions of the training rows, and each row's client as (size,) with -1 for none. Returns all
            rows as tensors, and their `Spec`. A sweep calls it once for each split, so it must not change the dataset.
            Under privacy it gets no training rows, unless the data is public, since nothing may be fitted to them.
        fingerprint: A hash that changes when the content does, but not when its file moves. Resuming checks it.
        classes: Each row's class as (size,), for partitions to deal by; for a sequence, its commonest. A row of the
            class -1 is not used. None if the labels are not classes.
        client: Each row's client as (size,) positions in `client_names`, with -1 for a test or validation row that
            has none. Such rows are dealt out, for scores by client. None if the data names no clients.
        client_names: The names of the clients.
        is_test: (size,) booleans that mark the source's own test rows. None if it has none.
        is_val: The same for its own validation rows. With them, no training rows are held out for validation.
        unknown_client: (size,) booleans that mark the rows which name a client that training lacks. They are not
            dealt out, and count only in the pooled scores. None if there are none.
        test_sets: Further test rows by name, encoded already. `size` does not count them. The global model is scored
            on each as `test/NAME/accuracy` and so on. Nothing is trained on them, or selected by them.
        group: Each row's group, such as its patient, as (size,) numbers from 0. A group's rows share a role and a
            drawn client. None if every row stands alone.
        indices: Each row's index in the source's files, which lists of indices refer to. None if it is its position.
        rows_in_files: With `indices`, the number of rows in those files, also those that are skipped.
        contents: Gives hashes of the rows' inputs, by which copies are found. With None, the encoded rows are hashed.
        doubt: Takes one row of each group, and gives a message if the rows seem to form further groups.
        is_published: Whether this is a built-in set. It is public, and is used with any copies that it has.
        is_server: (size,) booleans that mark the server's own rows. No client gets them, nothing is fitted to them,
            and privacy does not cover them. None if it has none.
        by_time: For windows of time series, gives each row's role. They overlap, so no role is ever drawn for them.
    """

    size: int
    encode: Encode
    fingerprint: str
    classes: np.ndarray | None = None
    client: np.ndarray | None = None
    client_names: Sequence[str] = ()
    is_test: np.ndarray | None = None
    is_val: np.ndarray | None = None
    unknown_client: np.ndarray | None = None
    test_sets: Mapping[str, Rows] = field(default_factory=dict)
    group: np.ndarray | None = None
    indices: np.ndarray | None = None
    rows_in_files: int = 0
    contents: Callable[[], Contents] | None = None
    doubt: Doubt | None = None
    is_published: bool = False
    is_server: np.ndarray | None = None
    by_time: Callable[[Splitting], np.ndarray] | None = None

    def __post_init__(self) -> None:
        for name in self.test_sets:
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name in ("personal", "finetuned"):
                raise InputError(
                    f"A test set cannot be named {name!r}, since the name goes into those of its metrics. Use letters, "
                    "digits and _ . -, and neither 'personal' nor 'finetuned'."
                )

    @classmethod
    def of(cls, rows: Rows, spec: Spec, fingerprint: str, **per_row: Any) -> "Dataset":
        """A dataset of rows that are encoded already. `per_row` sets the fields from `classes` on."""
        return cls(len(rows), lambda train, client: (rows, spec), fingerprint, **per_row)


def with_encoding(dataset: Dataset, **entries: Any) -> Dataset:
    """The same dataset, with these entries added to its `Spec.encoding`."""

    def encode(train: np.ndarray, client: np.ndarray) -> tuple[Rows, Spec]:
        rows, spec = dataset.encode(train, client)
        return rows, replace(spec, encoding=spec.encoding | entries)

    return replace(dataset, encode=encode)


def content_of(per_row: dict[str, Any]) -> list[Any]:
    """The fields from `client` on that a fingerprint covers. The others count only through the split's hash."""
    covered = [value for name, value in per_row.items() if name not in ("unknown_client", "indices", "rows_in_files")]
    if "is_server" in per_row:
        covered.append("server")  # or its mask would hash like one of test rows
    return covered


def fingerprint(*parts: np.ndarray | Tensor | bytes | str | None) -> str:
    """A short hash of arrays and text."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray) and part.dtype == object:
            part = repr(part.tolist())
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:16]
