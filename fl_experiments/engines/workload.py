"""What one client's step costs, measured on a forward pass."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.tasks.context import TrainingContext


@dataclass(frozen=True, eq=False)
class Workload:
    """What one client's step is like, and how many rows the run will train on."""

    rows: Rows
    sample: np.ndarray
    """The numbers of about one batch of training rows."""
    products: int
    """The multiply-adds of its forward pass."""
    layers: Mapping[str, tuple[int, int]]
    """By the name of a convolution's or linear layer's weight: its multiply-adds, and its outputs for a row."""
    row_bytes: int
    """The bytes of one row's activations."""
    footprint: int
    """The bytes of a client's weights and activations."""
    run_rows: float = 0
    """About how many rows all clients visit in all rounds."""
    run_steps: float = 0
    """About how many steps each round's largest client takes, over all rounds."""
    cohort: int = 1
    """The clients in a round."""
    verdicts: dict[str, bool] = field(default_factory=dict)
    """What trials have found. On an accelerator they are stored with the run, and a resumed one does not try again."""


class _Counter(TorchFunctionMode):
    """Counts the products with a weight, whether a layer makes them or a function."""

    def __init__(self) -> None:
        super().__init__()
        self.products: Counter[int] = Counter()
        self.outputs: Counter[int] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d, torch.addmm):
            weight = args[2].T if func is torch.addmm and len(args) > 2 else args[1] if len(args) > 1 else None
            if weight is not None:
                self.products[id(weight)] += result.numel() * weight[0].numel()
                self.outputs[id(weight)] += result.numel()
        return result


@torch.no_grad()
def measure_workload(context: TrainingContext, rows: Rows, sample: np.ndarray) -> Workload:
    """Estimate a step on the sample from a forward pass on two of its rows."""
    counter = _Counter()
    activations = 0

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal activations
        if isinstance(layer, nn.RNNBase) and isinstance(output, tuple) and isinstance(steps := output[0], Tensor):
            counter.products[id(layer)] += steps[..., 0].numel() * sum(each.numel() for each in layer.parameters())
        elif isinstance(output, Tensor):
            activations += output.numel()

    innermost = [layer for layer in context.module.modules() if not any(layer.children())]
    hooks = [layer.register_forward_hook(count) for layer in innermost if not isinstance(layer, torch.jit.ScriptModule)]
    batch = sample_batch(context, rows, np.resize(sample, 2))
    try:
        context.module.eval()
        with counter:
            context.task.forward(context.module, batch)
    finally:
        for hook in hooks:
            hook.remove()
    layers = {
        name: (len(sample) * (counter.products[id(weight)] // 2), counter.outputs[id(weight)] // 2)
        for name, weight in context.module.named_parameters()
    }
    row_bytes = max(activations, counter.outputs.total(), 2) // 2 * context.dtype.itemsize
    footprint = context.layout.weights.size * context.dtype.itemsize + len(sample) * row_bytes
    return Workload(rows, sample, len(sample) * (counter.products.total() // 2), layers, row_bytes, footprint)
