"""The reference engine: any module and any torch optimizer, one client at a time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from fl_experiments.core import randomness
from fl_experiments.core.layout import Model
from fl_experiments.core.requests import CLIENT, Fit, Score, Trained, join_columns, select, supervised
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import batches
from fl_experiments.engines.loop.pieces import Steps, time_chunks
from fl_experiments.engines.stacked.layers import is_frozen
from fl_experiments.engines.step import ClientConstants, Learner, Piece, Shares, step
from fl_experiments.engines.tally import Tally
from fl_experiments.optim.scheduled import grouped, set_rate
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import Columns

log = logging.getLogger(__name__)

BLOCK_BYTES = 32 << 20
VANISHED, EXPLODED, SMALL_LOSS = 1e-6, 1e4, 0.1


class ModuleLearner(Learner):
    """Steps the context's own module."""

    clients = 1
    optimizer: Optimizer
    seeds = True
    """Whether torch's generator is keyed for each client."""

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.net: Callable[..., Any] = context.module
        self.weights = [tensor.detach()[None] for tensor in context.layout.weights.tensors]
        self.buffers = [tensor[None] for tensor in context.layout.buffers.tensors]
        self.states: dict[tuple[str | None, int], Any] = {}
        self.observer: Callable[[Any, Piece], None] | None = None
        self.steps_taken, self.warned = 0, False

    def train(self, request: Fit, steps: Steps, before_step: Callable[[], None] | None = None) -> Iterator[Shares]:
        """Take one client's steps, from the weights that the module holds, with `self.optimizer`."""
        context = self.context
        self.constants = ClientConstants.of(context, request)
        if self.seeds:
            randomness.seed_torch((int(request.keys[0]) >> 2) + steps.rank_part.rank, context.device)
        context.module.train()
        if getattr(context.module, "sampling_rate", request.sampling_rate) != request.sampling_rate:
            context.module.sampling_rate = request.sampling_rate  # type: ignore[assignment]
        with batch_norm_guarded(context.module):
            for pieces in steps:
                if before_step:
                    before_step()
                yield step(self, request.objective, request.work, pieces)

    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        net = self.net if teacher is None else self._teacher(teacher)
        layer = self.context.last_linear if features else None
        if layer is None:
            output = self.run(net, batch, (teacher, piece.part))
        else:
            seen: list[Tensor] = []
            with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                output = self.run(net, batch, (teacher, piece.part))
        if self.observer and teacher is None:
            self.observer(output, piece)
        return output if layer is None else (output, seen[-1])

    def run(self, net: Callable[..., Any], batch: Batch, lane: tuple[str | None, int] = (None, 0)) -> Any:
        """The task's forward pass. For a chunk of time, the state comes from the chunk before, without gradient."""
        task = self.context.task
        if "fresh" not in batch or not isinstance(task, Sequences):
            return task.forward(net, batch)
        kept = ~batch["fresh"]
        state = None
        if kept.any():
            state = tree_map(lambda part: part.where(kept.view(1, -1, *[1] * (part.dim() - 2)), 0), self.states[lane])
        output, state = task.advance(net, batch, state)
        self.states[lane] = tree_map(Tensor.detach, state)
        return output

    def _teacher(self, name: str) -> Callable[..., Any]:
        module, tensors = self.context.module, {key: value[0] for key, value in self.constants.teachers[name].items()}

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return functional_call(module.eval(), tensors, args, kwargs)
            finally:
                module.train()

        return call

    def gradients(self, fill: bool) -> dict[int, Tensor]:
        found = {}
        for number, tensor in enumerate(self.context.layout.weights.tensors):
            if tensor.grad is not None or fill:
                tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                found[number] = tensor.grad[None]
        return found

    def update(self, live: Tensor | None) -> None:
        if live is None or live.item():
            self.optimizer.step()
        for tensor in self.context.layout.weights.tensors:
            tensor.grad = None

    def inspect(self, total: Tensor, denominator: Tensor, divided: bool) -> None:
        """Recurrent models fail quietly, so look at every sixteenth gradient until one has given cause to warn."""
        self.steps_taken += 1
        if self.warned or self.steps_taken % 16 != 1 or not self.context.task.spec.sequential or not denominator:
            return
        norm = float(nn.utils.get_total_norm(self.gradients(fill=False).values())) / (
            1 if divided else float(denominator)
        )
        if norm > EXPLODED:
            log.warning("The gradient explodes (norm %.3g). Try local.clip_norm=1 or a lower rate.", norm)
            self.warned = True
        elif norm < VANISHED and (loss := float(total / denominator)) > SMALL_LOSS:
            log.warning("The gradient vanishes (norm %.3g) at a loss of %.3g. Try a lower rate.", norm, loss)
            self.warned = True


@contextmanager
def batch_norm_guarded(module: nn.Module) -> Iterator[None]:
    """BatchNorm uses its running statistics if it is frozen, or has one value for a channel and so no variance."""

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and (inputs[0].numel() == inputs[0].shape[1] or is_frozen(layer)):
            switched.append(layer.eval())

    def after(*_: Any) -> None:
        while switched:
            switched.pop().train()

    switched: list[nn.Module] = []
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    hooks = [layer.register_forward_pre_hook(before) for layer in layers]
    hooks += [layer.register_forward_hook(after) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class LoopEngine:
    name = "loop"

    def __init__(self, context: TrainingContext, block: int | None = None) -> None:
        self.context, self.learner = context, ModuleLearner(context)
        self.block = block or int(np.clip(BLOCK_BYTES // (context.layout.weights.size * context.dtype.itemsize), 1, 64))

    def fit(self, request: Fit) -> Trained:
        context, layout, clients = self.context, self.context.layout, len(request)
        result = Model(*(flat.new_empty(flat.shape) for flat in (request.start.weights, request.start.buffers)))
        tally, steps, samples = Tally(context, clients), np.zeros(clients), np.zeros(clients, np.int64)
        for client in range(clients):
            one = select(request, slice(client, client + 1))
            layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            self.learner.optimizer = grouped(
                context.optimizer, layout.weights.tensors, context.rate_scales, context.decay_scales
            )
            set_rate(self.learner.optimizer, float(one.rate[0]), float(one.weight_decay[0]))
            planned = Steps(context, one, keyed=one.objective.loss is not supervised)
            tally.add(slice(client, client + 1), self.learner.train(one, planned))
            steps[client], samples[client] = planned.count, planned.samples
            layout.read(out=Model(result.weights[client], result.buffers[client]))
        return tally.trained(result, steps, samples)

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        context, parts = self.context, []
        context.module.eval()
        for client in range(len(request)):
            one = select(request, slice(client, client + 1))
            context.layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            for batch, rows in batches(context, one):
                parts.append(measured(context, self.predict(batch), batch, rows, np.full(len(rows), client)))
        return join_columns(parts)

    def predict(self, batch: Batch) -> Any:
        """The module's output. Under truncated BPTT it passes through time in chunks, as in training."""
        with self.context.autocast():
            pieces = time_chunks(self.context, Piece(batch))
            outputs = [self.learner.run(self.context.module, piece.batch) for piece in pieces]
        if len(outputs) == 1:
            return outputs[0]
        if outputs[0].dim() == 3:
            return torch.cat(outputs, 1)
        return sum(output * piece.batch["ends"][:, None] for output, piece in zip(outputs, pieces, strict=True))


def measured(context: TrainingContext, output: Any, batch: Batch, rows: np.ndarray, clients: np.ndarray) -> Columns:
    output = context.full_precision(output)
    loss = context.task.loss(output, batch)
    found = {"loss": loss.total, "denominator": loss.denominator}
    return (
        context.task.measure(output, batch) | found | {"row": torch.from_numpy(rows), CLIENT: torch.from_numpy(clients)}
    )
