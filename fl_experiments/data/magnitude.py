"""How large a model's inputs were in training, by which a file in other units is noticed."""

from dataclasses import replace

import numpy as np

from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError

SAMPLE_ROWS = 256
TOO_LARGE, TOO_SMALL = 10, 50
"""The factors beyond which a file is refused. Pixels are mostly off by 16 or by 255."""


def with_magnitude(spec: Spec, rows: Rows, train: np.ndarray) -> Spec:
    """The spec with the usual and the largest size of the training inputs, if there are `train` rows to fit on."""
    if spec.vocabulary or spec.encoding.get("source") == "images" or not len(train):  # image files lie in [0, 1]
        return spec
    sizes = _sizes(rows, train)
    return replace(spec, encoding=spec.encoding | {"magnitude": [float(np.median(sizes)), float(sizes.max())]})


def require_same_magnitude(spec: Spec, rows: Rows, place: object) -> None:
    """Refuse new rows whose inputs are far larger or far smaller than those of training."""
    white = spec.encoding.get("white", 1)
    usual, largest = spec.encoding.get("magnitude") or ((0.0, 1.0) if white > 1 else (0.0, 0.0))
    if not largest or not len(rows):
        return
    sizes = _sizes(rows, np.arange(len(rows)))
    is_small = 0 < sizes.max() < usual / TOO_SMALL and np.prod(spec.shape) > 8  # a few inputs may all be near 0
    if np.median(sizes) > TOO_LARGE * largest or (is_small and not spec.is_forecast):  # a series may lie still
        pixels = f" Integers are divided by {white}, and floats are taken as they are." if white > 1 else ""
        raise InputError(
            f"{place}: the inputs reach {np.median(sizes):.3g} in a usual row, where those of training reached "
            f"{largest:.3g}, so the predictions would be wrong.{pixels} Save them in the units of the training data."
        )


def _sizes(rows: Rows, among: np.ndarray) -> np.ndarray:
    """The largest absolute input of each of some rows."""
    sample = among[:: max(1, len(among) // (16 if rows.lazy or rows.lengths is not None else SAMPLE_ROWS))]
    return rows.take(sample)["x"].reshape(len(sample), -1).abs().amax(1).float().cpu().numpy()
