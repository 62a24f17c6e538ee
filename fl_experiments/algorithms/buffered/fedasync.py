from dataclasses import dataclass, field

import numpy as np

from fl_experiments.algorithms import Asynchronous


@dataclass(frozen=True, kw_only=True)
class FedAsync(Asynchronous):
    """On each arrival, w becomes (1 - a) * w + a * w_k, with a = alpha * weight(staleness) (Xie et al., 2019)."""

    alpha: float
    mu: float = field()  # without this, it would inherit a default
    mixes_models = True

    def weight(self, staleness: np.ndarray) -> np.ndarray:
        return self.alpha * super().weight(staleness)
