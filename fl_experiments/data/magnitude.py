"""Records the magnitude of the training inputs, so that a file to predict on in other units can be refused."""

from dataclasses import replace

import numpy as np

from fl_experiments.data.dataset import Spec
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError

SAMPLE_ROWS = 256
TOO_LARGE = 10
TOO_SMALL = 50
"""The factors beyond which a file is refused. Pixels are mostly off by 16 or by 255."""


def with_magnitude(spec: Spec, rows: Rows, train: np.ndarray) -> Spec:
    """The spec with the median and the largest magnitude of the inputs in the `train` rows, if there are any."""
    if spec.vocabulary or spec.encoding.get("source") == "images" or not len(train):  # image files lie in [0, 1]
        return spec
    magnitudes = _magnitudes(rows, train)
    summary = [float(np.median(magnitudes)), float(magnitudes.max())]
    return replace(spec, encoding=spec.encoding | {"magnitude": summary})


def require_same_magnitude(spec: Spec, rows: Rows, place: object) -> None:
    """Refuse new rows whose inputs are far larger or far smaller than those of training."""
    white = spec.encoding.get("white", 1)
    if "magnitude" in spec.encoding:
        usual, largest = spec.encoding["magnitude"]
    elif white > 1:  # pixels lie in [0, 1]
        usual, largest = 0.0, 1.0
    else:
        return
    if not largest or not len(rows):
        return
    magnitudes = _magnitudes(rows, np.arange(len(rows)))
    may_be_near_zero = np.prod(spec.shape) <= 8 or spec.is_forecast  # few inputs, or the changes of a flat series
    is_too_small = 0 < magnitudes.max() < usual / TOO_SMALL and not may_be_near_zero
    if np.median(magnitudes) > TOO_LARGE * largest or is_too_small:
        pixels = f" Integers are divided by {white}, and floats are taken as they are." if white > 1 else ""
        raise InputError(
            f"{place}: the inputs reach {np.median(magnitudes):.3g} in a usual row, where those of training reached "
            f"{largest:.3g}, so the predictions would be wrong.{pixels} Save them in the units of the training data."
        )


def _magnitudes(rows: Rows, among: np.ndarray) -> np.ndarray:
    """The largest absolute input of each row in a sample of the positions `among`."""
    is_costly = rows.lazy or rows.lengths is not None
    wanted = 16 if is_costly else SAMPLE_ROWS
    sample = among[:: max(1, len(among) // wanted)]
    return rows.take(sample)["x"].reshape(len(sample), -1).abs().amax(1).float().cpu().numpy()
