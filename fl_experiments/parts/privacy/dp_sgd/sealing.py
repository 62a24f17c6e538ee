"""What an algorithm sees of the data under DP-SGD: rows that it cannot read, and losses that it can only report."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fl_experiments.algorithms.uploads import Trained, with_shares
from fl_experiments.core.requests import Fitted
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.errors import InputError
from fl_experiments.models.structure import tensors_in

_READ_VALUES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__array__", "__bool__", "__float__", "__int__", "__index__", "__contains__"),
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


def outside_the_account(what: str) -> InputError:
    """The refusal of an algorithm or sampler that does `what`."""
    return InputError(
        f"Under privacy=example, only the noisy steps of a round's training may depend on a client's rows, but this "
        f"algorithm or sampler {what}. Choose another, or use privacy=none."
    )


class SealedRows(Rows):
    """Stands for a table that only private steps may read."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, index: np.ndarray) -> Batch:
        raise outside_the_account("reads the rows or counts their labels")


class Unnoised(Tensor):
    """A loss or another diagnostic, which has had no noise. Whatever is computed from it is of this class too.

    It is an empty tensor that stands in for `held`, which may be of a device's own subclass.
    """

    held: Tensor

    @classmethod
    def wrap(cls, held: Tensor) -> "Unnoised":
        """The marked form of a tensor."""
        wrapper = torch.empty(0).as_subclass(cls)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        changed = args[0] if in_place else (kwargs or {}).get("out")
        if name in _READ_VALUES or (changed is not None and not isinstance(changed, cls)):
            raise _acts_on_a_loss()
        args, kwargs = _unwrap((args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls.wrap, result) if tensors_in(result) else result


def _unwrap(tree: Any) -> Any:
    return tree_map_only(Unnoised, lambda tensor: tensor.held, tree)


def _acts_on_a_loss() -> InputError:
    return outside_the_account("acts on the clients' training loss or another diagnostic, which gets no noise")


def marked(fitted: Fitted) -> Fitted:
    """A private fit's result as the algorithm gets it: with its diagnostics marked as `Unnoised`."""
    return replace(fitted, metric_sums={name: Unnoised.wrap(sums) for name, sums in fitted.metric_sums.items()})


def require_unmarked(values: Iterable[Any]) -> None:
    """Refuse tensors, also in dicts and lists, that were computed from a `marked` result's diagnostics."""
    if any(isinstance(tensor, Unnoised) for tensor in tensors_in(list(values))):
        raise _acts_on_a_loss()


def unmarked(trained: Trained) -> Trained:
    """An algorithm's result with plain diagnostics. It is refused if anything else depends on them."""
    require_unmarked(value for name, value in vars(trained).items() if name != "shares")
    return with_shares(trained, _unwrap(dict(trained.shares)))
