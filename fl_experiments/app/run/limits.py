"""Sizes that no machine could train, refused before they fill its memory."""

import math
from typing import Any

import numpy as np
import psutil
import torch
from torch.overrides import TorchFunctionMode

from fl_experiments.app.config.job import Config
from fl_experiments.core.nested import leaves
from fl_experiments.core.plan import MOST_VISITS, Work, require_plannable
from fl_experiments.errors import InputError

COPIES_OF_A_MODEL = 4
"""Training needs at least the module, its gradients, the global weights and an update."""


def clients_to_plan_at_once(work: Work, rows: int, section: str) -> int:
    """How many clients with this many rows can be planned at once. Work too large for even one is refused."""
    width = max(min(work.batch_size or rows, rows), 1)
    steps = min(work.steps or -(-rows // width) * (work.epochs or 1), work.max_samples or math.inf, 2**62)
    key = f"{section}.steps={work.steps}" if work.steps else f"{section}.epochs={work.epochs}"
    require_plannable(np.array([steps], np.int64), width, np.array([rows]), key)
    return max(MOST_VISITS // max(int(steps) * width, 1), 1)


class ModelSizeLimit(TorchFunctionMode):
    """Adds up the tensors of a model while it is built, and refuses the first that would pass the limit."""

    def __init__(self, node: Config) -> None:
        super().__init__()
        self.node, self.bytes, self.limit = node, 0, psutil.virtual_memory().total // COPIES_OF_A_MODEL

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        makes = func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args
        if makes and str(kwargs.get("device") or torch.get_default_device()) != "meta":
            shape = args[0] if isinstance(args[0], tuple | list) else args
            self.bytes += math.prod(shape) * (kwargs.get("dtype") or torch.float32).itemsize
            if self.bytes > self.limit:
                raise InputError(
                    f"With {self._largest_key()}, the model takes at least {self.bytes / 1e9:,.1f} GB. The limit is "
                    f"{self.limit / 1e9:,.1f} GB, a quarter of this machine's memory. Choose a smaller model."
                )
        return func(*args, **kwargs)

    def _largest_key(self) -> str:
        def size(value: Any) -> int:
            return max(map(size, value), default=0) if isinstance(value, list) else value if type(value) is int else 0

        key, value = max(leaves(self.node), key=lambda item: size(item[1]))
        return f"model.{key}={str(value).replace(' ', '')}" if size(value) else "this data"
