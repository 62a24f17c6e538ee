"""How Krum, Bulyan and nearest-neighbour mixing choose among uploads, so that rounding decides no tie.

Ties are common: colluding attackers send one vector, and mixing gives many clients the same mean. Which of two equal
distances is computed as the smaller differs between engines, and another choice changes the result by far more.
The default tolerance is above the rounding of float32, and of the root of a square in float64.
"""

import math

import numpy as np
import torch
from torch import Tensor


def typical_length(rows: Tensor) -> Tensor:
    """The median length of the rows, which no minority can make huge."""
    lengths = torch.linalg.vector_norm(rows, dim=1).sort().values  # NaN comes last
    return lengths[(len(rows) - 1) // 2].nan_to_num(0, 0, 0)


def nearest(squares: Tensor, count: int, length: Tensor, tolerance: float) -> Tensor:
    """The positions of the `count` smallest squared distances along the last axis. The earlier one wins a tie.

    Two distances tie if they differ by less than `tolerance` times the sum of their own size and the uploads' `length`.
    """
    cut = squares.sort(-1).values[..., count - 1 : count]
    margin = tolerance * (length + cut.sqrt())
    ties_with_cut = (squares - cut).abs() < margin * (2 * cut.sqrt() + margin)
    return cut.where(ties_with_cut, squares).argsort(dim=-1, stable=True)[..., :count]


def krum_scores(distances: Tensor, faulty: int) -> Tensor:
    """Each row's sum of squared distances to its n - f - 2 nearest others, or at least to the nearest."""
    return distances.sort(1).values[:, 1 : _neighbours(len(distances), faulty) + 1].sum(1)


def best_by_krum(scores: Tensor, count: int, faulty: int, length: Tensor, tolerance: float) -> Tensor:
    """The positions of the `count` lowest of Krum's scores."""
    return nearest(scores, count, length * math.sqrt(_neighbours(len(scores), faulty)), tolerance)


def chosen_by_bulyan(distances: Tensor, faulty: int, length: Tensor, tolerance: float) -> np.ndarray:
    """The n - 2f rows that Krum picks if each winner leaves before the next is picked. The tensors are on the CPU."""
    left = np.arange(len(distances))
    # Without a tolerance, rounding decides ties, so each score must be summed anew. That takes cubic time.
    running = RunningScores(distances.numpy(), faulty) if tolerance else None
    winners = []
    while len(left) > 2 * faulty:
        if len(left) <= faulty + 2:  # the number of neighbours stops falling here
            running = None
        scores = torch.from_numpy(running.scores[left]) if running else krum_scores(distances[left][:, left], faulty)
        position = int(best_by_krum(scores, 1, faulty, length, tolerance))
        winners.append(left[position])
        left = np.delete(left, position)
        if running:
            running.remove(winners[-1])
    return np.array(winners)


class RunningScores:
    """Krum's scores while rows leave one by one, at a cost of O(n) for each that leaves.

    With a row fewer, each score has one term fewer: the distance to that row if it counted, and else the largest.
    A row's terms stand in rising order, linked in a ring, so that the largest one left is found without a search.
    """

    def __init__(self, distances: np.ndarray, faulty: int) -> None:
        count = len(distances)
        terms = _neighbours(count, faulty) + 1  # with the row's own distance of 0
        order = distances.argsort(1)
        self.ranks = order.argsort(1)
        self.terms = np.take_along_axis(distances, order[:, :terms], 1)
        ring = np.arange(terms + 1, dtype=np.int32)  # its last place holds no term, and follows the largest
        self.previous = np.tile(np.roll(ring, 1), (count, 1))
        self.next = np.tile(np.roll(ring, -1), (count, 1))
        self.scores = self.terms.sum(1)
        self.last_sums = self.scores.copy()

    def remove(self, leaving: int) -> None:
        """Bring the scores up to date after this row has left."""
        rows = np.arange(len(self.scores))
        largest = self.previous[:, -1]
        dropped = np.minimum(self.ranks[:, leaving], largest)
        before = self.previous[rows, dropped]
        after = self.next[rows, dropped]
        self.next[rows, before] = after
        self.previous[rows, after] = before

        with np.errstate(invalid="ignore"):  # inf - inf is summed anew below
            self.scores -= self.terms[rows, dropped]
        self.terms[rows, dropped] = 0
        # Subtracting cancels digits, so a score is summed anew whenever it has halved.
        inexact = ~(self.scores >= self.last_sums / 2)
        self.scores[inexact] = self.terms[inexact].sum(1)
        self.last_sums[inexact] = self.scores[inexact]


def _neighbours(count: int, faulty: int) -> int:
    """How many nearest others a Krum score sums over."""
    return max(count - faulty - 2, 1)
