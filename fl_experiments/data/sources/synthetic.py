"""Synthetic(α, β) of Li et al., "Federated Optimization in Heterogeneous Networks" (MLSys 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fl_experiments.data.dataset import Dataset, Spec, fingerprint
from fl_experiments.data.files.limits import check_limit
from fl_experiments.data.rows import Batch, Rows, TensorRows

LARGEST_DRAWN_CLIENT = 50_000
"""The most rows that a client gets. The lognormal has a long tail, and one client in 3,000 is cut to this."""
DRAWS_AT_ONCE = 1 << 18
JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835
"""The stride of NumPy's `jumped`. Advancing one generator by it is several times as fast as seeding a new one."""


def synthetic(
    alpha: float,
    beta: float,
    iid: bool,
    clients: int,
    features: int,
    classes: int,
    rows: int | None,
    on_demand: bool,
    seed: int,
) -> Dataset:
    """Make each client's rows from its own random linear model. The arguments are the keys of `data=synthetic`."""
    check_limit(features * classes, "values", "data.features × data.classes", "Lower one of them.")
    if rows is None:
        drawn = np.random.default_rng((seed, 0)).lognormal(4, 2, clients)
        sizes = np.minimum(drawn.astype(np.int64) + 50, LARGEST_DRAWN_CLIENT)
    else:
        sizes = np.full(clients, rows)
    check_limit(int(sizes.sum()), "rows", "data.clients × data.rows", "Lower data.clients, or set a small data.rows.")
    check_limit(int(sizes.max()) * features, "values", "data.rows × data.features", "Lower one of them.")
    check_limit(int(sizes.max()) * classes, "values", "data.rows × data.classes", "Lower one of them.")
    store: Rows = SyntheticRows(alpha, beta, iid, features, classes, seed, sizes, np.cumsum(sizes))
    labels = None
    if not on_demand:
        check_limit(len(store) * features, "values", "All rows × data.features", "Set data.on_demand=true.")
        columns = store.take(np.arange(len(store)))
        store = TensorRows(columns)
        labels = columns["y"].numpy()
    return Dataset.of(
        store,
        Spec("class", (features,), classes, tuple(map(str, range(classes))), encoding={"source": "arrays"}),
        fingerprint(repr(("synthetic", float(alpha), float(beta), iid, features, classes, seed)), sizes),
        classes=labels,
        client=np.repeat(np.arange(clients, dtype=np.int32), sizes),
        client_names=_NumberedNames(clients),
        is_published=True,
    )


@dataclass(frozen=True)
class _NumberedNames(Sequence[str]):
    """The names "0", "1", ..., without a string in memory for each."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: Any) -> Any:
        numbers = range(self.size)[position]
        return list(map(str, numbers)) if isinstance(numbers, range) else str(numbers)


@dataclass(eq=False)
class SyntheticRows(Rows):
    """Rows that are made when they are taken. Each client has its own stretch of one random stream."""

    alpha: float
    beta: float
    iid: bool
    features: int
    classes: int
    seed: int
    sizes: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return int(self.ends[-1])

    def take(self, index: np.ndarray) -> Batch:
        owner = np.searchsorted(self.ends, index, side="right")
        size = self.sizes[owner]
        within = index - self.ends[owner] + size
        x = np.empty((len(index), self.features), np.float32)
        y = np.empty(len(index), np.int64)
        order = np.lexsort((owner, size))
        for group in np.split(order, np.flatnonzero(np.diff(size[order])) + 1):  # Clients of one size stack.
            clients, slot = np.unique(owner[group], return_inverse=True)
            rows = int(within[group].max()) + 1
            step = max(1, DRAWS_AT_ONCE // ((rows + self.classes) * self.features))
            for first in range(0, len(clients), step):
                part = slice(*np.searchsorted(slot, (first, first + step)))
                inputs, labels = self._make(clients[first : first + step], rows)
                chosen = slot[part] - first, within[group[part]]
                x[group[part]] = inputs[chosen]
                y[group[part]] = labels[chosen]
        return {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}

    def _make(self, clients: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The first rows of each client: x as clients × rows × features, and y."""
        bits = np.random.PCG64DXSM((self.seed, 1))
        generator = np.random.Generator(bits)
        origin = bits.state
        widths = np.cumsum([1, 1, self.features, (self.features + 1) * self.classes, rows * self.features])
        draws = np.empty((len(clients), widths[-1]))
        for client, out in zip(clients.tolist(), draws, strict=True):
            bits.state = origin
            bits.advance(client * JUMP % 2**128)
            generator.standard_normal(out=out)
        model_mean, input_mean, centre, model, noise = np.split(draws, widths[:-1], axis=1)
        x = noise.reshape(-1, rows, self.features) * np.arange(1, self.features + 1) ** -0.6
        if self.iid:
            model = np.random.default_rng((self.seed, 2)).standard_normal(model.shape[1:])
        else:
            x += (centre + self.beta * input_mean)[:, None]
            model = model + self.alpha * model_mean
        model = model.reshape(-1, self.features + 1, self.classes)
        return x, (x @ model[:, :-1] + model[:, -1:]).argmax(axis=2)
