"""scikit-learn's handwritten digits."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.rows import TensorRows


def digits() -> Dataset:
    """The source `data=digits`: 1,797 images of 8 × 8 pixels."""
    pixels, labels = _load()
    x = np.divide(pixels, 16, dtype=np.float32).reshape(-1, 1, 8, 8)
    y = labels.astype(np.int64)
    spec = Spec("class", (1, 8, 8), 10, tuple("0123456789"), encoding={"source": "arrays", "white": 16})
    rows = TensorRows({"x": torch.from_numpy(x), "y": torch.from_numpy(y)})
    return Dataset.of(rows, spec, fingerprint(x, y), classes=y, is_published=True)


@cache
def _load() -> tuple[np.ndarray, np.ndarray]:
    """Read the file that scikit-learn ships, since importing the package takes a second."""
    package = find_spec("sklearn")
    if package and package.origin:
        file = Path(package.origin).parent / "datasets/data/digits.csv.gz"
        if file.exists():
            table = np.loadtxt(file, delimiter=",", dtype=np.float32)
            if table.shape == (1797, 65):
                return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
