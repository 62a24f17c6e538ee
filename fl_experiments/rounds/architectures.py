"""The kinds of model that a run's clients train: the config's, and narrower forms of the global one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fl_experiments.algorithms import Architecture, Submodel, TrainingContext
from fl_experiments.core.layout import MAIN
from fl_experiments.core.requests import Engine
from fl_experiments.core.transfer import to_device
from fl_experiments.data.inputs import zero_inputs
from fl_experiments.errors import InputError
from fl_experiments.models.narrowing import Spans, narrowed, positions_in, spans_for_rolling

EngineFor = Callable[[str, TrainingContext], Engine]
"""Makes the engine of the architecture with this name."""


class Architectures(list[Architecture]):
    """The config's `model`, and then each of its `client_models`."""

    def __init__(
        self, context: TrainingContext, engine: Engine, others: Mapping[str, TrainingContext], engine_for: EngineFor
    ) -> None:
        count = 1 + len(others)
        super().__init__([Architecture(MAIN, context, engine, (0, count))])
        for number, (name, other) in enumerate(others.items(), start=1):
            self.append(Architecture(name, other, engine_for(name, other), (number, count)))
        self.engine_for = engine_for
        self.submodels: dict[tuple[float, bool], Submodel] = {}
        self.spans: dict[str, Spans] = {}

    def narrowed(self, width: float, scaled: bool, offset: int = 0) -> Submodel:
        """See `Server.narrowed`. Each module and its engine are made once."""
        if not 0 < width <= 1:
            raise InputError(f"A model's width must be above 0 and at most 1, not {width}.")
        if (width, scaled) not in self.submodels:
            self.submodels[width, scaled] = self._narrowed(width, scaled)
        first = self.submodels[width, scaled]
        if not offset or width == 1:
            return first
        full = self[0].context
        if first.name not in self.spans:
            run = partial(_run_on_noise, full)
            self.spans[first.name] = spans_for_rolling(full.module, first.context.module, full.layout.layers, run)
        weights, buffers = _indices(full, first.context, offset, self.spans[first.name])
        return replace(first, weight_index=weights, buffer_index=buffers)

    def _narrowed(self, width: float, scaled: bool) -> Submodel:
        name = f"{MAIN} at the width {width}, scaled" if scaled else f"{MAIN} at the width {width}"
        full = self[0].context
        context = full
        engine = self[0].engine
        if width < 1:
            if full.task.spec.sequential:
                raise InputError("A model for sequences cannot be narrowed. Use algo=fedavg.")
            module = narrowed(full.module, full.layout.head_layer, width, scaled, partial(_run_on_noise, full))
            context = replace(full, module=module)
            engine = self.engine_for(name, context)
        weights, buffers = _indices(full, context, 0, {})
        return Submodel(name, context, engine, weight_index=weights, buffer_index=buffers)


def _indices(full: TrainingContext, narrow: TrainingContext, offset: int, spans: Spans) -> tuple[Tensor, Tensor]:
    """Where a narrow model's weights and buffers lie in the full one's."""
    weights = positions_in(full.layout.weights.tensors, narrow.layout.weights.tensors, offset, spans)
    buffers = positions_in(full.layout.buffers.tensors, narrow.layout.buffers.tensors, offset, spans)
    return to_device(weights, full.device), to_device(buffers, full.device)


def _run_on_noise(context: TrainingContext, module: nn.Module) -> Tensor:
    """The module's output in eval mode, for two rows that are always the same."""
    x = torch.randn(2, *context.task.spec.shape, generator=torch.Generator().manual_seed(0))
    batch = {
        "x": to_device(x, context.device, context.dtype),
        "y": torch.zeros(2, dtype=torch.long, device=context.device),
    }
    zeros = zero_inputs(context.task.spec, 2, context.device, context.dtype)
    batch |= {name: column for name, column in zeros.items() if name != "x" or not column.is_floating_point()}
    return context.task.forward(module.eval(), batch)
