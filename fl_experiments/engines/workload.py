"""What one client's step costs, measured on a forward pass."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.models.accelerated import RECURRENT
from fl_experiments.models.structure import tensors_in
from fl_experiments.tasks.context import TrainingContext


class LayerCost(NamedTuple):
    """What a convolution or a linear layer computes in a forward pass."""

    products: int = 0
    """Its multiply-adds for the whole batch."""
    outputs: int = 0
    """Its output values for one row."""


@dataclass(frozen=True, eq=False)
class Workload:
    """What one client's step is like, and how many rows the run will train on."""

    rows: Rows
    sample: np.ndarray
    """The numbers of about one batch of training rows."""
    products: int
    """The multiply-adds of its forward pass."""
    layers: Mapping[str, LayerCost]
    """By the name of the layer's weight."""
    row_bytes: int
    """The bytes of one row's activations."""
    footprint: int
    """The bytes of a client's weights and activations."""
    recurrent_products: int = 0
    """The multiply-adds in LSTMs and GRUs."""
    frozen_products: int = 0
    """The multiply-adds with frozen weights."""
    frozen_bytes: int = 0
    """The bytes of the frozen weights that take part in products."""
    is_private: bool = False
    """Whether it is a step of DP-SGD."""
    client_rows: float = 0
    """About how many rows a client visits in a round."""
    run_rows: float = 0
    """About how many rows all clients visit in all rounds."""
    run_steps: float = 0
    """About how many steps each round's largest client takes, over all rounds."""
    cohort: int = 1
    """The clients in a round."""
    began_with: str | None = None
    """The name of a resumed run's engine. It keeps that, since the engines' dropout differs."""
    verdicts: dict[str, bool] = field(default_factory=dict)
    """What trials have found. On an accelerator they are stored with the run, and a resumed one does not try again."""

    def cost_of(self, name: str) -> LayerCost:
        """The cost of the layer whose weight has this name. It is zero for any other tensor."""
        return self.layers.get(name, LayerCost())


class ProductCounter(TorchFunctionMode):
    """Counts the products with a weight, whether a layer makes them or a function."""

    def __init__(self) -> None:
        super().__init__()
        self.products: Counter[int] = Counter()
        self.outputs: Counter[int] = Counter()
        self.recurrent = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose2d) and len(args) > 1:
            self._count(args[1], result.numel() // len(args[1]))
        elif func is torch.addmm and len(args) > 2:  # its matrix is inputs × outputs
            self._count(args[2], result.numel() // args[2].shape[1], output_axis=1)
        elif func is F.multi_head_attention_forward:
            for weight in (args[5], args[11]):  # the projections before and after
                if weight is not None:
                    self._count(weight, args[0][..., 0].numel())
        elif func in RECURRENT:
            weights = [each for each in tensors_in(args) if isinstance(each, nn.Parameter) and each.dim() == 2]
            products = sum(self._count(weight, args[0][..., 0].numel()) for weight in weights)
            if func in (torch.lstm, torch.gru):
                self.recurrent += products
        return result

    def _count(self, weight: Tensor, uses: int, output_axis: int = 0) -> int:
        """Note that a weight is used `uses` times. Gives the multiply-adds."""
        self.products[id(weight)] += uses * weight.numel()
        self.outputs[id(weight)] += uses * weight.shape[output_axis]
        return uses * weight.numel()


@torch.no_grad()
def measure_workload(context: TrainingContext, rows: Rows, sample: np.ndarray) -> Workload:
    """Estimate a step on the sample from a forward pass on two of its rows."""
    counter = ProductCounter()
    activations = 0

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal activations
        if isinstance(output, Tensor):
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
        name: LayerCost(len(sample) * (counter.products[id(weight)] // 2), counter.outputs[id(weight)] // 2)
        for name, weight in context.module.named_parameters()
    }
    row_bytes = max(activations, counter.outputs.total(), 2) // 2 * context.dtype.itemsize
    footprint = context.layout.weights.size * context.dtype.itemsize + len(sample) * row_bytes
    frozen = {name: weight for name, weight in context.layout.frozen.items() if layers[name].products}
    return Workload(
        rows=rows,
        sample=sample,
        products=len(sample) * (counter.products.total() // 2),
        layers=layers,
        row_bytes=row_bytes,
        footprint=footprint,
        recurrent_products=len(sample) * (counter.recurrent // 2),
        frozen_products=sum(layers[name].products for name in frozen),
        frozen_bytes=sum(weight.nbytes for weight in frozen.values()),
    )
