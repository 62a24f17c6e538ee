"""The rows on which faulty clients train: with flipped labels, or with a backdoor's trigger."""

import math

import numpy as np
import torch

from fl_experiments.core import randomness
from fl_experiments.core.plan import Groups
from fl_experiments.core.transfer import to_device
from fl_experiments.data.augment import Crop
from fl_experiments.data.federation import Federation, ScoredSet
from fl_experiments.data.roles import Role, share_of_each
from fl_experiments.data.rows import Batch, Rows, RowsView, per_row
from fl_experiments.errors import InputError

SAMPLED_ROWS = 256
"""The trigger's value is the largest among so many training rows."""


class FlippedLabels(RowsView):
    """Class c becomes class C - 1 - c in the faulty clients' rows."""

    def __init__(self, federation: Federation, faulty: np.ndarray) -> None:
        if federation.spec.target != "class":
            raise InputError("faults.kind=label_flip needs class labels. Use sign_flip or noise.")
        super().__init__(federation.rows)
        self.marked = np.isin(federation.client, faulty)
        self.classes = federation.spec.outputs

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        label = batch["y"]
        return batch | {"y": torch.where(per_row(self.marked[index], label), self.classes - 1 - label, label)}


class Backdoor:
    """A trigger that is to make the model predict the class `target` (Gu et al., 2017; Bagdasaryan et al., 2020).

    It is a bright square of the side `patch` in an image's lower right corner, or a vector's last `patch` features.
    With a `crop`, the corner is that of the centre crop, which is all that the model sees in evaluation.
    """

    def __init__(self, federation: Federation, target: int, patch: int, crop: Crop | None) -> None:
        spec = federation.spec
        if spec.target != "class" or spec.sequential or spec.vocabulary:
            raise InputError("faults.kind=backdoor needs images or vectors with one class each. Use another kind.")
        if target >= spec.outputs:
            raise InputError(f"faults.target={target} is no class. Use a number from 0 to {spec.outputs - 1}.")
        sides = spec.shape[-2:]
        visible_sides = (crop.size, crop.size) if crop and crop.size else sides
        if patch > min(visible_sides):
            size = " × ".join(map(str, visible_sides))
            raise InputError(f"faults.patch={patch} exceeds the inputs' {size}. Lower it.")
        ends = [(side + visible) // 2 for side, visible in zip(sides, visible_sides, strict=True)]
        self.federation = federation
        self.target = target
        self.trigger = np.zeros(spec.shape, bool)
        channels = [slice(None)] * (len(spec.shape) - len(sides))
        self.trigger[tuple(channels + [slice(end - patch, end) for end in ends])] = True
        train = federation.train.rows
        sample = train[:: math.ceil(len(train) / SAMPLED_ROWS)]
        self.value = federation.rows.take(sample)["x"].max().item()

    def training_rows(self, faulty: np.ndarray, share: float, seed: int) -> Rows:
        """All rows, with the trigger and the target's label on a share of each faulty client's training rows."""
        client = self.federation.client
        role = self.federation.role
        candidates = (role == Role.TRAIN) & np.isin(client, faulty)
        marked = np.zeros(len(role), bool)
        marked[share_of_each(candidates, client, share, 0, randomness.key(seed, "backdoor"))] = True
        if not marked.any():
            count = candidates.sum()
            raise InputError(f"faults.poisoned={share} is none of the faulty clients' {count} rows. Raise it.")
        return _Triggered(self, marked)

    def test_sets(self) -> dict[str, ScoredSet]:
        """The test rows of the other classes, with the trigger. The success rate is the share taken for the target."""
        federation = self.federation
        if "backdoor" in federation.test_sets:
            raise InputError("faults.kind=backdoor adds the test set 'backdoor', and the data has one. Rename that.")
        chosen = federation.role == Role.TEST
        test_rows = np.flatnonzero(chosen)
        chosen[test_rows] = federation.labels(test_rows) != self.target
        if not chosen.any():
            raise InputError(
                f"The backdoor's success is measured on test rows outside class {self.target}, and there are none. "
                "Raise data.test_fraction, or change faults.target."
            )
        owned = federation.client >= 0
        by_client = Groups.by_client(chosen & owned, federation.client, len(federation.names))
        rows = _Triggered(self, chosen)
        return {"test/backdoor": ScoredSet(rows, by_client, np.flatnonzero(chosen & ~owned), "success_rate")}


class _Triggered(RowsView):
    """The marked rows have the backdoor's trigger, and its target as their label."""

    def __init__(self, backdoor: Backdoor, marked: np.ndarray) -> None:
        super().__init__(backdoor.federation.rows)
        self.backdoor = backdoor
        self.marked = marked

    def changed(self, batch: Batch, index: np.ndarray) -> Batch:
        marked = self.marked[index]
        backdoor = self.backdoor
        if not marked.any():
            return batch
        x = batch["x"]
        y = batch["y"]
        stamped = per_row(marked, x) & to_device(backdoor.trigger, x.device)
        return batch | {
            "x": x.masked_fill(stamped, backdoor.value),
            "y": y.masked_fill(per_row(marked, y), backdoor.target),
        }
