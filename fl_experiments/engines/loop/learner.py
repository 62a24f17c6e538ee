"""The step's learner for an ordinary module and a torch optimizer."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from fl_experiments.core import randomness
from fl_experiments.core.layout import Segments
from fl_experiments.core.objective import Objective
from fl_experiments.core.requests import Fit
from fl_experiments.data.rows import Batch
from fl_experiments.engines.learner import ClientConstants, GradientWatch, Learner, MetricSums, Piece, RowsOfPiece
from fl_experiments.engines.loop.by_row import row_gradients
from fl_experiments.engines.loop.pieces import Steps
from fl_experiments.engines.step import step
from fl_experiments.errors import InputError, first_line, is_out_of_memory, place_in_own_code, with_place
from fl_experiments.models.structure import is_frozen
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import with_row_axis


class ModuleLearner(Learner):
    """Takes the steps of one client on the context's own module."""

    clients = 1
    optimizer: Optimizer

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.net: Callable[..., Any] = context.module
        self.states: dict[tuple[str | None, int], Any] = {}
        """The recurrent state after the last chunk of time, by teacher and by `Piece.part`."""
        self.watch = GradientWatch()
        self.generator: torch.Generator | None = None
        """Where the module draws from, if that is not the global generators."""

    @property
    def weights(self) -> list[Tensor]:
        """They are looked up anew each time, since a `forward` may assign to a parameter's `data`."""
        return [tensor.detach()[None] for tensor in self.context.layout.weights.tensors]

    @property
    def buffers(self) -> list[Tensor]:
        self.context.layout.reclaim_buffers()
        return [tensor[None] for tensor in self.context.layout.buffers.tensors]

    def save_state(self) -> Any:
        return super().save_state(), dict(self.states)

    def load_state(self, state: Any) -> None:
        super().load_state(state[0])
        self.states = dict(state[1])

    def train(self, request: Fit, steps: Steps, before_step: Callable[[], None] | None = None) -> Iterator[MetricSums]:
        """Take one client's steps, from the weights that the module holds, with `self.optimizer`."""
        context = self.context
        self.constants = ClientConstants.of(context, request)
        seed = (int(request.keys[0]) >> 2) + steps.rank_part.rank
        if self.generator is None:
            randomness.seed_globals(seed, context.device)
        else:
            self.generator.manual_seed(seed)
        context.module.train()
        if getattr(context.module, "sampling_rate", request.sampling_rate) != request.sampling_rate:
            context.module.sampling_rate = request.sampling_rate  # type: ignore[assignment]
        with batch_norm_guarded(context.module), _training_only(context.layout.weights, request.only):
            for pieces in steps:
                if before_step:
                    before_step()
                yield step(self, request, pieces)

    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        net = self.net if teacher is None else self._teacher(teacher)
        with recording_inputs(self.context.layout.head_layer if features else None) as seen:
            output = self.run(net, batch, (teacher, piece.part))
        if self.observer and teacher is None:
            self.observer(output, piece)
        return (output, seen[-1]) if features else output

    def run(self, net: Callable[..., Any], batch: Batch, lane: tuple[str | None, int] = (None, 0)) -> Any:
        """The task's forward pass. For a chunk of time, the state comes from the chunk before, without gradient."""
        try:
            return self._forward_pass(net, batch, lane)
        except (RuntimeError, IndexError, ValueError) as error:
            if len(batch["x"]) > 1 or is_out_of_memory(error):
                raise
            cause = with_place(first_line(error), place_in_own_code(error))
            raise InputError(
                f"The model fails on a batch of one row: {cause}. If it calls squeeze(), name the axis to drop, "
                "or use flatten(1)."
            ) from error

    def _forward_pass(self, net: Callable[..., Any], batch: Batch, lane: tuple[str | None, int]) -> Any:
        task = self.context.task
        if "fresh" not in batch or not isinstance(task, Sequences):
            return with_row_axis(task.forward(net, batch), batch["x"].shape[0])
        kept = ~batch["fresh"]
        state = None
        if kept.any():
            state = tree_map(lambda part: part.where(kept.view(1, -1, *[1] * (part.dim() - 2)), 0), self.states[lane])
        output, state = task.advance(net, batch, state)
        self.states[lane] = tree_map(Tensor.detach, state)
        return output

    def _teacher(self, name: str) -> Callable[..., Any]:
        """The module in eval mode, with the tensors of one of the objective's teachers."""
        module = self.context.module
        tensors = {key: value[0] for key, value in self.constants.teachers[name].items()}

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                module.eval()
                if not isinstance(module, torch.jit.ScriptModule):
                    return functional_call(module, tensors, args, kwargs)
                with _holding(module, tensors):  # functional_call refuses TorchScript
                    return module(*args, **kwargs)
            finally:
                module.train()

        return call

    def gradients(self, fill: bool) -> dict[int, Tensor]:
        gradients = {}
        for number, tensor in enumerate(self.context.layout.weights.tensors):
            if tensor.grad is not None or (fill and tensor.requires_grad):
                tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                gradients[number] = tensor.grad[None]
        return gradients

    def trainable(self) -> list[int]:
        return [number for number, tensor in enumerate(self.context.layout.weights.tensors) if tensor.requires_grad]

    def row_gradients(self, objective: Objective, pieces: Sequence[Piece]) -> Iterator[RowsOfPiece]:
        return row_gradients(self, objective, pieces)

    def update(self, live: Tensor | None) -> None:
        if live is None or live.item():
            if any(each.grad is not None and each.grad.is_sparse for each in self.context.layout.weights.tensors):
                self._fit_sparse_gradients_to_optimizer()
            self.optimizer.step()
        self.set_gradients({})

    def _fit_sparse_gradients_to_optimizer(self) -> None:
        """Make them dense, unless the optimizer is SparseAdam or plain SGD without decay. Most others refuse them."""
        is_plain = self.context.optimizer.plain_sgd and isinstance(self.optimizer, torch.optim.SGD)
        decays = any(group.get("weight_decay") for group in self.optimizer.param_groups)
        if not isinstance(self.optimizer, torch.optim.SparseAdam) and (decays or not is_plain):
            self.gradients(fill=False)  # which makes them dense

    def set_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        for number, tensor in enumerate(self.context.layout.weights.tensors):
            tensor.grad = gradients[number][0].clone() if number in gradients and tensor.requires_grad else None
        for variable in self.variables.values():
            variable.grad = None

    def mark_draws(self) -> Callable[[], object]:
        if self.generator is None:
            return randomness.GlobalGenerators().restore
        return partial(self.generator.set_state, self.generator.get_state())


@contextmanager
def _holding(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the module's tensors of these names other values for a while."""
    held = module.state_dict(keep_vars=True)
    before = {name: held[name].data for name in tensors}
    try:
        for name, values in tensors.items():
            held[name].data = values
        yield
    finally:
        for name, values in before.items():
            held[name].data = values


@contextmanager
def _training_only(weights: Segments, names: Collection[str] | None) -> Iterator[None]:
    """Freeze all tensors but the named ones. A gradient of 0 would still let momentum and weight decay move them."""
    named = zip(weights.names, weights.tensors, strict=True)
    frozen = [] if names is None else [tensor for name, tensor in named if name not in names]
    try:
        for tensor in frozen:
            tensor.requires_grad_(False)
        yield
    finally:
        for tensor in frozen:
            tensor.requires_grad_(True)


@contextmanager
def recording_inputs(layer: nn.Module | None) -> Iterator[list[Tensor]]:
    """A list that collects what the layer is called with."""
    seen: list[Tensor] = []

    def collect(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(torch.atleast_2d(inputs[0]))  # a model's squeeze() drops the axis of a single row

    with nullcontext() if layer is None else layer.register_forward_pre_hook(collect):
        yield seen
    if layer is not None and not seen:
        raise InputError(
            "Features are the input of the last linear layer, but the model only uses that layer's weights. Call it."
        )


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
