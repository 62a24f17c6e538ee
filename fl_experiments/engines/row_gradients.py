"""The gradient of each row of a batch, and their clipped sum, for DP-SGD.

A row's gradient of a linear layer or a convolution is a product of two things that an ordinary pass has anyway: the
layer's input, and the gradient of its output. Any other tensor gets a copy for each row, and autograd does the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.core.transfer import to_device


@dataclass(frozen=True)
class Convolution:
    """The settings of a convolution, named and ordered as `F.conv2d` takes them after the bias."""

    stride: int | Sequence[int] = 1
    padding: int | Sequence[int] | str = 0
    dilation: int | Sequence[int] = 1
    groups: int = 1

    def patches(self, x: Tensor, kernel: Sequence[int]) -> Tensor:
        """The inputs that each output reads: from rows × ... × channels × space to rows × groups × places × values."""
        axes = len(kernel)
        strides, gaps = (np.broadcast_to(each, axes).tolist() for each in (self.stride, self.dilation))
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
        if self.padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in spans]
        else:
            sizes = np.broadcast_to(0 if self.padding == "valid" else self.padding, axes).tolist()
            margins = [(size, size) for size in sizes]
        x = F.pad(self.grouped(x, axes), [side for pair in reversed(margins) for side in pair])
        index = _patch_index(x.shape[3:], tuple(zip(spans, strides, gaps, strict=True)), x.device)
        values = x.flatten(3).flatten(0, 2).index_select(1, index)
        return values.view(len(x), self.groups, -1, x.shape[3] * math.prod(kernel))

    def grouped(self, x: Tensor, axes: int) -> Tensor:
        """As rows × groups × images of a row × channels of a group × space, which has `axes` axes."""
        channels, *space = x.shape[-1 - axes :]
        return x.reshape(len(x), -1, self.groups, channels // self.groups, *space).transpose(1, 2)


@lru_cache(maxsize=256)
def _patch_index(shape: torch.Size, windows: tuple[tuple[int, int, int], ...], device: torch.device) -> Tensor:
    """Where an image's patches lie in it, given each axis's span, stride and gap. Gathering beats a strided copy."""
    index = torch.arange(math.prod(shape)).view(shape)
    for axis, (span, stride, gap) in enumerate(windows, start=1):
        index = index.unfold(axis, span, stride)[..., ::gap]
    return to_device(index.movedim(0, len(windows)).flatten(), device)


@dataclass(frozen=True, eq=False)
class _Use:
    """One call of a linear layer or a convolution."""

    number: int
    shape: torch.Size
    convolution: Convolution | None
    input: Tensor
    probe: Tensor
    """Zeros that were added to the output. Their gradient is the output's, also if that was later changed in place."""

    def factors(self, gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Two tensors of rows × groups × places × values. A row's gradient is firstᵀ · second."""
        gradient = gradient.to(dtype)
        x = self.input.to(dtype)
        rows = len(gradient)
        if self.convolution is None:
            return gradient.reshape(rows, 1, -1, self.shape[0]), x.reshape(rows, 1, -1, self.shape[1])
        by_place = self.convolution.grouped(gradient, len(self.shape) - 2).movedim(3, -1).flatten(2, -2)
        return by_place, self.convolution.patches(x, self.shape[2:])


class RowGradients:
    """Call `copies` and `tap` during a forward pass, then `backward`, then `add_clipped`.

    Every tensor has a leading axis of rows: the first client's, then the second's. Weights go by their number.
    """

    def __init__(self, dtype: torch.dtype, whole: Mapping[int, Tensor] | None = None) -> None:
        """`whole` has gradients that are known already."""
        self.dtype = dtype
        self.whole = dict(whole or {})
        self.factored: dict[int, tuple[Tensor, Tensor]] = {}
        """The gradients that are the outer product of two vectors. They are never multiplied out for single rows."""
        self._copies: list[tuple[int, Tensor]] = []
        self._uses: list[_Use] = []

    def copies(self, number: int, values: Tensor) -> Tensor:
        """Watch a weight's copies, one for each row. The pass must use the result in their place."""
        values = values.detach().requires_grad_()
        self._copies.append((number, values))
        return values

    def tap(self, number: int, shape: torch.Size, convolution: Convolution | None, x: Tensor, y: Tensor) -> Tensor:
        """Watch a layer with a weight of this shape that made `y` from `x`. The pass must go on with the result."""
        probe = y.new_zeros(()).expand_as(y).requires_grad_()
        self._uses.append(_Use(number, shape, convolution, x.detach(), probe))
        return y + probe

    def backward(self, losses: Tensor, unwatched: Sequence[Tensor] = ()) -> None:
        """Take the gradients of the rows' losses. Raises RuntimeError if these depend on an `unwatched` tensor."""
        leaves = [*(values for _, values in self._copies), *(use.probe for use in self._uses), *unwatched]
        remaining = iter(torch.autograd.grad(losses.sum(), leaves, allow_unused=True))
        for number, _ in self._copies:
            if (gradient := next(remaining)) is not None:
                self._add(number, gradient.to_dense())
        reached = [(use, gradient) for use in self._uses if (gradient := next(remaining)) is not None]
        if any(gradient is not None for gradient in remaining):
            raise RuntimeError("A weight was used in a way that gives no gradient for each row.")
        numbers = [use.number for use, _ in reached]
        for use, gradient in reached:
            left, right = use.factors(gradient, self.dtype)
            is_only_use = numbers.count(use.number) == 1 and use.number not in self.whole
            if is_only_use and left.shape[1:3] == (1, 1):
                self.factored[use.number] = left[:, 0, 0], right[:, 0, 0]
            else:
                self._add(use.number, left.mT @ right)

    def _add(self, number: int, gradient: Tensor) -> None:
        gradient = gradient.reshape(len(gradient), -1)
        self.whole[number] = self.whole[number] + gradient if number in self.whole else gradient

    def values(self) -> int:
        """How many values it holds, for all rows together."""
        watched = sum(use.input.numel() + use.probe.numel() for use in self._uses)
        return watched + sum(gradient.numel() for gradient in self.whole.values())

    def add_clipped(self, sums: Mapping[int, Tensor], scales: Tensor, clip: Tensor) -> Tensor:
        """Scale each row's gradient, clip it, and add it to its client's sum.

        Args:
            sums: By weight, contiguous tensors with a leading client axis. They are changed in place.
            scales: The factor on each row's loss, of shape (clients, rows of a client). It is 0 for padding.
            clip: Each client's largest norm for a row.

        Returns:
            Which rows were clipped, in the shape of `scales`.
        """
        clients, width = scales.shape
        norms = [gradient.reshape(clients * width, -1).norm(dim=1) for gradient in self.whole.values()]
        norms += [left.norm(dim=1) * right.norm(dim=1) for left, right in self.factored.values()]
        norm = torch.stack(norms).norm(dim=0).view_as(scales) * scales if norms else torch.zeros_like(scales)
        factors = (scales * clip[:, None] / norm.maximum(clip[:, None]))[:, None]
        for number, gradient in self.whole.items():
            sums[number].view(clients, 1, -1).baddbmm_(factors, gradient.reshape(clients, width, -1))
        for number, pair in self.factored.items():
            left, right = (each.reshape(clients, width, -1) for each in pair)
            sums[number].view(clients, left.shape[2], -1).baddbmm_(left.mT * factors, right)
        return norm > clip[:, None]
