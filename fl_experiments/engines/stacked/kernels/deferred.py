"""The fused step for a first linear layer that has more outputs than a client has rows in the round.

After some steps its matrix is the start plus changesᵀ · inputs. So its output for a row x is
x · startᵀ + (x · inputsᵀ) · changes, and both products with x can be made beforehand, for all steps at once.
No client's matrix is written, and the result stays `Factored`.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fl_experiments.core.plan import PADDING, Plan
from fl_experiments.core.requests import Fit, tables_of
from fl_experiments.data.rows import TensorRows
from fl_experiments.engines.feed import gather_rows, prepared, reads_at_random
from fl_experiments.engines.learner import by_client, on_device
from fl_experiments.engines.stacked.kernels.factors import Factored, ThinProducts
from fl_experiments.engines.stacked.program import Op
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.task import Task

SMALLEST_MATRIX = 1 << 14
"""With fewer values than this, a step's time is mostly Python's overhead."""


def deferrable(context: TrainingContext, before: list[Op], op: Op) -> int | None:
    """The number of the operation's matrix among the trainable tensors, if it reads the data's rows as they are."""
    task = context.task
    names = context.layout.weights.names
    flat = len(task.spec.shape) == 1 and not before
    flattened = bool(before) and all(
        isinstance(each.layer, nn.Flatten) and (each.layer.start_dim, each.layer.end_dim) == (1, -1) for each in before
    )
    untouched = task.crop is None and type(task).prepare is Task.prepare and type(task).loss is Task.loss
    large = isinstance(op.layer, nn.Linear) and op.layer.weight.numel() >= SMALLEST_MATRIX
    trains = large and op.tensors["weight"] in names and context.optimizer.plain_sgd
    return names.index(op.tensors["weight"]) if trains and (flat or flattened) and untouched else None


def pays(context: TrainingContext, number: int, request: Fit) -> bool:
    """Whether this request can keep the matrix with this number in factors, and gains by it.

    All clients must start from one matrix and be pulled to no other. Each must have rows, but no more than the
    matrix's shorter side.
    """
    if reads_at_random(request):
        return False
    start = request.start.weights
    plan = request.plan
    most_rows = plan.steps[0] * plan.batches.shape[1]
    if not plan.steps[-1] or most_rows > min(context.layout.weights.tensors[number].shape):
        return False
    is_one_model = start.stride(0) == 0
    if not is_one_model or request.shift is not None or request.weight_decay.any():
        return False
    return request.anchor.is_set_to(start) or not request.strength[:, number].any()


@dataclass(frozen=True, eq=False)
class Deferred:
    """A first layer's matrix during a fit, as the factors of `Factored`.

    Each client's rows lie step after step, with the plan's whole width for each.
    """

    inputs: Tensor
    gram: Tensor
    changes: Tensor
    scale: float
    kept: Tensor | None
    """The share of the earlier changes that the pull leaves in each step."""
    done: np.ndarray
    """The rows of the steps taken so far."""
    width: int
    products: ThinProducts

    @classmethod
    def begin(
        cls, context: TrainingContext, number: int, request: Fit, products: ThinProducts
    ) -> tuple["Deferred", Fit]:
        """The layer before any step, and a request for the same steps whose `x` is the layer's output at the start."""
        plan = request.plan
        clients = len(request)
        width = request.plan.batches.shape[1]
        steps = np.arange(plan.steps[0])
        rows = plan.batches[np.minimum(plan.first[:, None] + steps, len(plan.batches) - 1)]
        real = (rows != PADDING) & (steps < plan.steps[:, None])[..., None]
        index = np.where(real, rows, rows[:, :1, :1]).reshape(1, clients, -1)  # never another client's, or its NaN
        batch = prepared(context, gather_rows(request.tables, index), None, training=True)
        inputs = batch["x"].flatten(1).unflatten(0, (clients, -1))
        matrix = context.layout.weights.split(request.start.weights[0])[number]
        outputs, gram = products.project(inputs, matrix)

        scale = context.rate_scales[number]
        toward = request.rate * scale * request.strength[:, number]
        kept = by_client(on_device(context, 1 - toward), inputs) if toward.any() else None
        changes = inputs.new_zeros(*inputs.shape[:2], len(matrix))
        deferred = cls(inputs, gram, changes, scale, kept, np.zeros(clients, np.int64), width, products)
        places = np.where(real, np.arange(real.size).reshape(real.shape), PADDING).reshape(-1, width)
        tables = tables_of(TensorRows(batch | {"x": outputs}), clients)
        return deferred, replace(request, tables=tables, plan=Plan(places, np.arange(clients) * len(steps), plan.steps))

    def forward(self, at_start: Tensor) -> Tensor:
        """The layer's present output for the next step's rows, given their output under the starting matrix."""
        done = int(self.done[0])
        if not done:
            return at_start
        return torch.baddbmm(at_start, self.gram[:, done : done + at_start.shape[1], :done], self.changes[:, :done])

    def descend(self, change: Tensor) -> None:
        """Take a step, given the gradient at the output times the negative rate."""
        done = int(self.done[0])
        if self.kept is not None:
            self.changes[:, :done].mul_(self.kept)
        torch.mul(change, self.scale, out=self.changes[:, done : done + change.shape[1]])
        self.done[:] += self.width

    def result(self, start: Tensor, offset: int, rest: Tensor) -> Factored:
        """The trained weights. `rest` has all but this matrix, which begins at `offset` among the coordinates."""
        return Factored(start, offset, rest, self.inputs, self.changes, self.gram, self.products)
