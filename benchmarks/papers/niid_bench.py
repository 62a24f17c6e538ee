"""What is particular to NIID-Bench as Flower's baselines rerun it (Li et al., ICDE 2022)."""

from dataclasses import dataclass

import numpy as np

from fl_experiments import Partition


@dataclass(frozen=True, kw_only=True)
class GivenPairs(Partition):
    """Client k has the classes k and `second[k]`. A class's rows are shared equally among its owners."""

    second: list[int]

    def deal(self, rows: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        client = np.empty(len(rows), np.int64)
        for label in range(self.clients):
            owners = np.array([k for k, second in enumerate(self.second) if label in (k, second)])
            count = np.count_nonzero(classes == label)
            client[classes == label] = owners[rng.permutation(count) % len(owners)]
        return client
