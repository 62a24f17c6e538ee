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

from fl_experiments import randomness
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import batches
from fl_experiments.engines.kit import Kit
from fl_experiments.engines.layers import is_frozen
from fl_experiments.engines.layout import Model
from fl_experiments.engines.pieces import Steps, time_chunks
from fl_experiments.engines.requests import CLIENT, Fit, Score, Trained, join_columns, select, supervised
from fl_experiments.engines.step import Guidance, Learner, Piece, Shares, step
from fl_experiments.engines.tally import Tally
from fl_experiments.optim.scheduled import grouped, set_rate
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import Columns

log = logging.getLogger(__name__)

BLOCK_BYTES = 32 << 20
VANISHED, EXPLODED, SMALL_LOSS = 1e-6, 1e4, 0.1


class ModuleLearner(Learner):
    """Steps the kit's own module."""

    clients = 1
    optimizer: Optimizer
    seeds = True
    """Whether torch's generator is keyed for each client."""

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.net: Callable[..., Any] = kit.module
        self.weights = [tensor.detach()[None] for tensor in kit.layout.weights.tensors]
        self.buffers = [tensor[None] for tensor in kit.layout.buffers.tensors]
        self.states: dict[tuple[str | None, int], Any] = {}
        self.observer: Callable[[Any, Piece], None] | None = None
        self.steps_taken, self.warned = 0, False

    def train(self, request: Fit, steps: Steps, before_step: Callable[[], None] | None = None) -> Iterator[Shares]:
        """Take one client's steps, from the weights that the module holds, with `self.optimizer`."""
        kit = self.kit
        self.guidance = Guidance.of(kit, request)
        if self.seeds:
            randomness.seed_torch((int(request.keys[0]) >> 2) + steps.share.rank, kit.device)
        kit.module.train()
        if getattr(kit.module, "sampling_rate", request.sampling_rate) != request.sampling_rate:
            kit.module.sampling_rate = request.sampling_rate  # type: ignore[assignment]
        with batch_norm_guarded(kit.module):
            for pieces in steps:
                if before_step:
                    before_step()
                yield step(self, request.objective, request.work, pieces)

    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        net = self.net if teacher is None else self._teacher(teacher)
        layer = self.kit.last_linear if features else None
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
        task = self.kit.task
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
        module, tensors = self.kit.module, {key: value[0] for key, value in self.guidance.teachers[name].items()}

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return functional_call(module.eval(), tensors, args, kwargs)
            finally:
                module.train()

        return call

    def gradients(self, fill: bool) -> dict[int, Tensor]:
        found = {}
        for number, tensor in enumerate(self.kit.layout.weights.tensors):
            if tensor.grad is not None or fill:
                tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                found[number] = tensor.grad[None]
        return found

    def update(self, live: Tensor | None) -> None:
        if live is None or live.item():
            self.optimizer.step()
        for tensor in self.kit.layout.weights.tensors:
            tensor.grad = None

    def inspect(self, total: Tensor, denominator: Tensor, divided: bool) -> None:
        """Recurrent models fail quietly, so look at every sixteenth gradient until one has given cause to warn."""
        self.steps_taken += 1
        if self.warned or self.steps_taken % 16 != 1 or not self.kit.task.spec.sequential or not denominator:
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

    def __init__(self, kit: Kit, block: int | None = None) -> None:
        self.kit, self.learner = kit, ModuleLearner(kit)
        self.block = block or int(np.clip(BLOCK_BYTES // (kit.layout.weights.size * kit.dtype.itemsize), 1, 64))

    def fit(self, request: Fit) -> Trained:
        kit, layout, clients = self.kit, self.kit.layout, len(request)
        result = Model(*(flat.new_empty(flat.shape) for flat in (request.start.weights, request.start.buffers)))
        tally, steps, samples = Tally(kit, clients), np.zeros(clients), np.zeros(clients, np.int64)
        for client in range(clients):
            one = select(request, slice(client, client + 1))
            layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            self.learner.optimizer = grouped(kit.optimizer, layout.weights.tensors, kit.rate_scales, kit.decay_scales)
            set_rate(self.learner.optimizer, float(one.rate[0]), float(one.weight_decay[0]))
            planned = Steps(kit, one, keyed=one.objective.loss is not supervised)
            tally.add(slice(client, client + 1), self.learner.train(one, planned))
            steps[client], samples[client] = planned.count, planned.samples
            layout.read(out=Model(result.weights[client], result.buffers[client]))
        return tally.trained(result, steps, samples)

    @torch.no_grad()
    def score(self, request: Score) -> Columns:
        kit, parts = self.kit, []
        kit.module.eval()
        for client in range(len(request)):
            one = select(request, slice(client, client + 1))
            kit.layout.write(Model(one.start.weights[0], one.start.buffers[0]))
            for batch, rows in batches(kit, one):
                parts.append(measured(kit, self.predict(batch), batch, rows, np.full(len(rows), client)))
        return join_columns(parts)

    def predict(self, batch: Batch) -> Any:
        """The module's output. Under truncated BPTT it passes through time in chunks, as in training."""
        with self.kit.autocast():
            pieces = time_chunks(self.kit, Piece(batch))
            outputs = [self.learner.run(self.kit.module, piece.batch) for piece in pieces]
        if len(outputs) == 1:
            return outputs[0]
        if outputs[0].dim() == 3:
            return torch.cat(outputs, 1)
        return sum(output * piece.batch["ends"][:, None] for output, piece in zip(outputs, pieces, strict=True))


def measured(kit: Kit, output: Any, batch: Batch, rows: np.ndarray, clients: np.ndarray) -> Columns:
    output = kit.full_precision(output)
    loss = kit.task.loss(output, batch)
    found = {"loss": loss.total, "denominator": loss.denominator}
    return kit.task.measure(output, batch) | found | {"row": torch.from_numpy(rows), CLIENT: torch.from_numpy(clients)}
