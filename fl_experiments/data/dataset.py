"""What a data source returns."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fl_experiments.data.rows import Rows

Target = Literal["class", "multilabel", "regression", "tokens"]


@dataclass(frozen=True)
class Spec:
    """What a model and a task must know about the data. It is saved with the model, as JSON."""

    target: Target
    """`y` is an int64 class, or `outputs` floats (0 or 1 if multi-label). With `tokens` there is no `y`."""
    shape: tuple[int, ...]
    """Of one row's `x`, or of one step's: (features,), (channels, height, width), or () for a token."""
    outputs: int
    """Classes, labels, regression targets, or the vocabulary's size."""
    names: tuple[str, ...] = ()
    """Of the outputs, where they have names."""
    sequential: bool = False
    labels_per_step: bool = False
    vocabulary: int = 0
    """The number of distinct tokens, where `x` holds tokens. A text includes its begin and end marks."""
    mirror: bool = False
    """Whether an image keeps its label when flipped left to right."""
    target_scale: tuple[float, ...] = ()
    target_shift: tuple[float, ...] = ()
    """Where regression targets are standardised, `y * target_scale + target_shift` is in the file's units."""
    encoding: dict[str, Any] = field(default_factory=dict)
    """How a file became tensors, so that a new file can be read the same way."""


Encode = Callable[[np.ndarray, np.ndarray], tuple[Rows, Spec]]
"""From the training rows' numbers and every row's client (-1: none) to all rows, encoded."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Examples before they are split. Every array has one entry per row.

    Scalers and vocabularies may be fitted on training rows only, so the tensors come from `encode`, after the split.
    A sweep calls it once for each split; it must leave the dataset as it was.
    """

    size: int
    encode: Encode
    fingerprint: str
    """Changes when the content does, but not when its file moves."""
    classes: np.ndarray | None = None
    """The class to partition by; for a sequence, its commonest."""
    client: np.ndarray | None = None
    """Positions in `client_names`. A test row that belongs to no client has -1."""
    client_names: Sequence[str] = ()
    is_test: np.ndarray | None = None
    """Set where the source brings its own test rows."""

    @classmethod
    def of(cls, rows: Rows, spec: Spec, fingerprint: str, **per_row: Any) -> "Dataset":
        """A dataset that needs nothing fitted."""
        return cls(len(rows), lambda train, client: (rows, spec), fingerprint, **per_row)


def fingerprint(*parts: np.ndarray | Tensor | bytes | str | None) -> str:
    """A short hash of arrays and text."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:16]
