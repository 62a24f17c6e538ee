"""The stacked engine's general path: the shared step, with autograd and stored gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fl_experiments.core.objective import Objective
from fl_experiments.core.plan import PADDING
from fl_experiments.core.requests import Fit
from fl_experiments.data.rows import Batch
from fl_experiments.engines.feed import Chunk
from fl_experiments.engines.learner import ClientConstants, GradientWatch, Learner, MetricSums, Piece, RowsOfPiece
from fl_experiments.engines.row_gradients import RowGradients
from fl_experiments.engines.stacked import optimizers
from fl_experiments.engines.stacked.by_row import program_by_row
from fl_experiments.engines.stacked.layers import Mode, Unstackable
from fl_experiments.engines.stacked.optimizers import OptimizerState
from fl_experiments.engines.stacked.program import Program, run_task
from fl_experiments.engines.stacked.separation import with_reduction_checks
from fl_experiments.engines.step import step
from fl_experiments.tasks.context import TrainingContext

FEWEST_PRIVATE_ROWS = 4
"""The fewest rows of each client in a pass of DP-SGD. Every pass reads all of the block's weights."""


class StackedLearner(Learner):
    """Takes the general step for a fixed set of active clients."""

    def __init__(
        self,
        programs: tuple[Program, Program],
        context: TrainingContext,
        request: Fit,
        watch: GradientWatch,
        weights: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        variables: Mapping[str, Tensor],
        constants: ClientConstants,
        optimizer: OptimizerState,
    ) -> None:
        self.training, self.scoring = programs
        self.context = context
        self.request = request
        self.watch = watch
        self.constants = constants
        self.optimizer = optimizer
        self._weights = weights
        self._buffers = list(buffers.values())
        self.clients = len(weights[0])
        names = self.context.layout.weights.names
        only = request.only
        self.leaves = [
            tensor.detach().requires_grad_(only is None or name in only)
            for name, tensor in zip(names, weights, strict=True)
        ]
        self.variables = {name: tensor.detach().requires_grad_() for name, tensor in variables.items()}
        self.bound = self.training.bind(dict(zip(names, self.leaves, strict=True)) | dict(buffers), self.clients)
        self.teachers = {name: self.scoring.bind(each, self.clients) for name, each in constants.teachers.items()}
        self.draws = 0
        self.is_first_step = self.clients == len(request)

    @property
    def weights(self) -> Sequence[Tensor]:
        return self._weights

    @property
    def buffers(self) -> Sequence[Tensor]:
        return self._buffers

    def train(self, chunk: Chunk) -> Iterator[MetricSums]:
        """Take the chunk's steps, and give each one's loss and diagnostics."""
        width = chunk.rows.shape[2]
        size = self.request.work.micro_batch_size or width
        if self.request.privacy:
            size = min(size, max(self.request.privacy.rows_at_once // self.clients, FEWEST_PRIVATE_ROWS))
        padded = (chunk.rows[..., -1] == PADDING).any(1)
        for number in range(len(chunk.rows)):
            self.draws = 0
            real = chunk.real[number] if padded[number] and chunk.real is not None else None
            pieces = []
            for start in range(0, width, size):
                rows = slice(start, start + size)
                batch = {name: column[number, :, rows].flatten(0, 1) for name, column in chunk.batch.items()}
                pieces.append(Piece(batch, None if real is None else real[:, rows]))
            request = with_reduction_checks(self.request) if self.is_first_step else self.request
            yield step(self, request, pieces)
            self.is_first_step = False

    def forward(self, piece: Piece, batch: Batch, teacher: str | None, features: bool) -> Any:
        keys = batch["key"].view(self.clients, -1) if "key" in batch else None
        head = self.context.layout.head_layer if features else None
        mode = Mode(self.clients, piece.real, keys, self.draws, head=head)
        program = self.scoring if teacher else self.training
        bound = self.teachers[teacher] if teacher else self.bound
        output = run_task(self.context, program, bound, mode, batch)
        self.draws = mode.draws
        return (output, features_of(mode)) if features else output

    def gradients(self, fill: bool) -> dict[int, Tensor]:
        if fill:
            for leaf in self.leaves:
                if leaf.requires_grad and leaf.grad is None:
                    leaf.grad = torch.zeros_like(leaf)
        return {number: leaf.grad for number, leaf in enumerate(self.leaves) if leaf.grad is not None}

    def trainable(self) -> list[int]:
        return [number for number, leaf in enumerate(self.leaves) if leaf.requires_grad]

    def row_gradients(self, objective: Objective, pieces: Sequence[Piece]) -> Iterator[RowsOfPiece]:
        """For the ordinary loss of a built-in task, which is known to treat each row by itself."""
        context = self.context
        names = self.context.layout.weights.names
        numbers = {names[number]: number for number in self.trainable()}
        bound = [{local: tensor.detach() for local, tensor in params.items()} for params in self.bound]
        for piece in pieces:
            rows = len(piece.batch["x"])
            gradients = RowGradients(context.dtype)
            program, tensors = program_by_row(self.training, bound, numbers, rows // self.clients, gradients)
            mode = Mode(rows, keys=piece.batch["key"][:, None] if "key" in piece.batch else None)
            with context.autocast():
                output = context.full_precision(run_task(context, program, tensors, mode, piece.batch))
            loss = context.task.training_loss(output, piece.batch)
            gradients.backward(loss.total)
            yield gradients, loss, piece.real

    def update(self, live: Tensor | None) -> None:
        tensors = [*self.weights, *self.variables.values()]
        gradients = self.gradients(fill=False)
        variables = enumerate(self.variables.values(), start=len(self.weights))
        gradients |= {number: variable.grad for number, variable in variables if variable.grad is not None}
        optimizers.update(self.context, self.optimizer, tensors, gradients, live)
        self.set_gradients({})

    def set_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        for number, leaf in enumerate(self.leaves):
            leaf.grad = gradients[number].clone() if number in gradients and leaf.requires_grad else None
        for variable in self.variables.values():
            variable.grad = None

    def mark_draws(self) -> Callable[[], object]:
        return partial(setattr, self, "draws", self.draws)


def features_of(mode: Mode) -> Tensor:
    """The head's input in the pass that had this mode, as rows × features."""
    if mode.features is None:
        raise Unstackable("the head lies inside another layer")
    return mode.features.flatten(0, 1)
