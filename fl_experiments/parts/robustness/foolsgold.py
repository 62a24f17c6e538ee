"""`aggregator=foolsgold`, a defence against sybils: many faulty clients with one aim."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_experiments.core.transfer import to_device
from fl_experiments.errors import InputError
from fl_experiments.parts.aggregation import Reducer, Uploads, Vectors
from fl_experiments.parts.conflicts import Fact, RulesOut
from fl_experiments.parts.robustness.geometry import SafeRows, cosines
from fl_experiments.parts.robustness.reducers import Median

SAME_DIRECTION = 1e-6
"""A cosine this close to 1 counts as 1. Among copies, the division by the largest weight would magnify rounding."""


@dataclass(frozen=True)
class FoolsGold(Reducer):
    """A mean in which a client counts less the more the sum of its updates resembles another's (Fung et al., 2020).

    The authors' code steps by the weighted sum. Here it is divided by the weights' sum, so that the step does not grow
    with the cohort.
    """

    def rules_out(self) -> Iterator[RulesOut]:
        fix = "use another aggregator"
        yield RulesOut(Fact.MIXES_UPLOADS | Fact.WHOLE_MODELS, "FoolsGold compares the clients' own updates", fix)
        yield RulesOut(Fact.SLOTS, "FoolsGold needs the same kind of upload from every client", fix)

    def check(self, cohort: int, buckets: int | None = None) -> None:
        if cohort < 3:
            raise InputError(
                f"FoolsGold needs 3 uploads in a round to tell any apart, but there are {cohort}. "
                "Raise that number, or use another aggregator."
            )

    def reduce(self, uploads: Uploads) -> Vectors:
        name = next(iter(uploads))
        if name in uploads.state.exact:  # an exchange of counts or losses has no direction to compare
            return Median().reduce(uploads)
        assert uploads.senders is not None
        clients, sender = np.unique(uploads.senders, return_inverse=True)
        histories, is_finite = _extend_histories(uploads, clients, sender)
        weights = np.zeros(len(clients))
        if is_finite.any():
            similarity = cosines(histories).cpu().numpy()
            weights[is_finite] = weights_from(similarity[np.ix_(is_finite, is_finite)])
        if not weights.any():
            return {}
        shares = to_device(weights[sender] / weights[sender].sum(), histories.device, histories.dtype)
        return {name: SafeRows(rows).weighted_sum(shares) for name, rows in uploads.items()}


def _extend_histories(uploads: Uploads, clients: np.ndarray, sender: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Add the uploads to their clients' sums, and say which sums stay finite. The others are left as they were."""
    rows = uploads.leading
    kept = uploads.state.of_clients
    name = f"FoolsGold's history of {next(iter(uploads))}"
    before = kept.recall(name, clients, torch.zeros_like(rows[0]))
    after = before.clone()
    for position, row in zip(sender.tolist(), rows, strict=True):  # a buffer may hold two uploads of one client
        after[position] += row
    is_finite = after.isfinite().all(1)
    after = after.where(is_finite[:, None], before)
    kept.store(name, clients, after)
    kept.commit()
    return after, is_finite.cpu().numpy()


def weights_from(similarity: np.ndarray) -> np.ndarray:
    """Each client's weight from 0 to 1, given the cosines between their histories."""
    similarity = similarity * (1 - np.eye(len(similarity)))
    largest = similarity.max(1)
    # An honest client is pardoned for resembling a sybil, which resembles its fellows even more.
    pardon = np.divide(largest[:, None], largest, out=np.ones_like(similarity), where=largest[:, None] < largest)
    weights = 1 - (similarity * pardon).max(1)
    weights[weights < SAME_DIRECTION] = 0
    if not weights.any():
        return weights
    weights = (weights / weights.max()).clip(0.01, 0.99)  # the logit is finite, and is cut off well within these
    return (np.log(weights / (1 - weights)) + 0.5).clip(0, 1)
