"""Dropout's masks in one pass. They are those of `core.randomness.keeps`."""

import numpy as np

from fl_experiments.core.randomness import GOLDEN, MIXING_ROUNDS
from fl_experiments.engines.stacked.kernels.compiled.vectors import get, kernel, put

_STEP = np.uint64(GOLDEN)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(np.uint64, each) for each in MIXING_ROUNDS)


def run(keys: np.ndarray, lowest: int, scale: float, mask: np.ndarray) -> None:
    """Each key's row of the mask gets `scale` where its 16-bit draw is at least `lowest`, and 0 elsewhere."""
    hashes = np.empty(-(-mask.shape[1] // 4), np.uint64)
    _fill(keys, lowest, scale, mask, hashes, hashes.view(np.int16))


@kernel
def _fill(keys: np.ndarray, lowest: int, scale: float, mask: np.ndarray, hashes: np.ndarray, draws: np.ndarray) -> None:
    length = mask.shape[1]
    kept = np.float32(scale)
    dropped = np.float32(0)
    for row in range(len(keys)):
        for counter in range(len(hashes)):
            state = get(keys, row) + np.uint64(counter) * _STEP
            state = (state ^ (state >> _SHIFT_1)) * _FACTOR_1
            state = (state ^ (state >> _SHIFT_2)) * _FACTOR_2
            put(hashes, counter, state)
        for place in range(length):
            put(mask, row * length + place, kept if get(draws, place) >= np.int16(lowest) else dropped)
