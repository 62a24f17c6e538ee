"""Builds a safe module's stacked form, and as a second guard tries it against the module itself."""

import logging
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from fl_experiments.core.loss import Batch
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.loop.learner import batch_norm_guarded
from fl_experiments.engines.stacked.layers import Mode
from fl_experiments.engines.stacked.program import Program, all_tensors, mapped, run_task
from fl_experiments.engines.stacked.safety import NeutralDropout, Unstackable, require_safe
from fl_experiments.engines.stacked.task_safety import require_safe_task
from fl_experiments.engines.stacked.tracing import traced
from fl_experiments.errors import first_line
from fl_experiments.models.state import left_unchanged
from fl_experiments.models.structure import tensors_in
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3}
"""The relative difference that rounding explains. float32 serves where the module or the device has no float64."""
MOST_ROWS = 32
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""BatchNorm's buffers, the only ones that a safe module changes."""


def proven_programs(context: TrainingContext, rows: Rows, sample: np.ndarray) -> tuple[Program, Program]:
    """The programs for training and for scoring: on stacked layers if possible, else through vmap.

    `sample` holds the numbers of about one batch of rows. Raises Unstackable.
    """
    if not context.task.is_built_in:
        try:
            require_safe_task(context, rows, sample)
        except Unstackable:
            raise
        except Exception as error:  # a user's task may raise anything on a batch that it does not expect
            raise Unstackable(f"the task cannot be watched at work ({_first_sentence(error)})") from error
    try:
        require_safe(context, rows, sample)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise Unstackable(f"the model cannot be watched at work ({_first_sentence(error)})") from error
    # Two widths, since one could equal another axis by chance. The clients have a full batch, padding, or one row.
    width = int(np.clip(len(sample), 4, MOST_ROWS))
    blocks = [(width, width - 1, 1), (3, 3)]
    batch = sample_batch(context, rows, np.resize(sample, 3 * width))
    dtype = _finest_type(context, batch)
    ways: list[Callable[[TrainingContext, bool], Program]] = [traced, mapped]
    for way in ways:
        try:
            with left_unchanged(context.module):
                programs = way(context, True), way(context, False)
            with left_unchanged(context.module, dtype), warnings.catch_warnings():
                warnings.filterwarnings("error", ".*performance drop")  # vmap would loop over the clients itself
                tensors = _perturbed(context.module, clients=3)
                for program in programs:
                    _check_layers(program)
                    for counts in blocks if program.training else blocks[:1]:
                        _compare(context, program, tensors, _as_type(batch, dtype), counts, TOLERANCES[dtype])
            return programs
        except Exception as error:  # a user's forward may raise anything on a proxy or a batched tensor
            reason = _first_sentence(error)
            log.debug("A way to stack the model failed", exc_info=True)
    raise Unstackable(f"the model runs neither on stacked layers nor through vmap ({reason})")


@torch.no_grad()
def agree(context: TrainingContext, programs: tuple[Program, Program], rows: Rows, sample: np.ndarray) -> bool:
    """Whether two scoring programs give the same outputs, as one with kernels and the proven one must."""
    tensors = _perturbed(context.module, clients=2)
    batch = sample_batch(context, rows, np.resize(sample, 6))
    outputs = (run_task(context, each, each.bind(tensors, 2), Mode(2), batch) for each in programs)
    first, second = map(_by_row, outputs)
    return first.shape == second.shape and bool((first - second).norm() <= TOLERANCES[torch.float32] * first.norm())


def _first_sentence(error: Exception) -> str:
    return first_line(error).partition(". ")[0]


def _as_type(batch: Batch, dtype: torch.dtype) -> Batch:
    return {name: column.to(dtype) if column.is_floating_point() else column for name, column in batch.items()}


@torch.no_grad()
def _finest_type(context: TrainingContext, batch: Batch) -> torch.dtype:
    """float64 if the module can compute in it, and else the type that it does compute in."""
    try:
        with left_unchanged(context.module, torch.float64):
            context.module.eval()
            output = context.task.forward(context.module, _as_type(batch, torch.float64))
    except (RuntimeError, TypeError):
        return context.dtype
    return torch.float32 if any(part.dtype == torch.float32 for part in tensors_in(output)) else torch.float64


def _check_layers(program: Program) -> None:
    """Refuse the layers that could pass a trial by luck, and go wrong later under `vmap`."""
    for op in program.ops:
        for layer in op.layer.modules() if op.layer is not None and op.rule is None else ():
            if isinstance(layer, _BatchNorm):
                raise Unstackable("padding would enter BatchNorm's statistics")
            if getattr(layer, "padding_idx", None) is not None:
                raise Unstackable("vmap mistreats an embedding's padding_idx")


def _perturbed(module: nn.Module, clients: int) -> dict[str, Tensor]:
    """Each client's tensors, with noise added. Initial weights may hold a factor of 0 that hides other layers."""
    generator = torch.Generator().manual_seed(0)
    made = {}
    for name, tensor in all_tensors(module).items():
        made[name] = tensor.detach().repeat(clients, *[1] * tensor.dim())
        if tensor.requires_grad or name.endswith(_STATISTICS[:2]):
            noise = torch.rand(made[name].shape, generator=generator).to(tensor) - 0.5
            made[name] += noise * (float(made[name].abs().mean()) or 1)
    return made


def _compare(
    context: TrainingContext,
    program: Program,
    tensors: dict[str, Tensor],
    batch: Batch,
    counts: Sequence[int],
    tolerance: float,
) -> None:
    """Clients with so many real rows must each get the module's own outputs, gradients and buffers."""
    module = context.module
    layout = context.layout
    clients = len(counts)
    width = counts[0]
    batch = {name: column[: clients * width] for name, column in batch.items()}
    real = (torch.arange(width) < torch.tensor(counts)[:, None]).to(context.device)
    stacked = {name: tensor[:clients].clone() for name, tensor in tensors.items()}
    leaves = [stacked[name].requires_grad_() for name in layout.weights.names]
    keys = batch["key"].view(clients, -1) if program.training else None
    mode = Mode(clients, None if real.all() or not program.training else real, keys, drops=False)
    with torch.set_grad_enabled(program.training):
        output = run_task(context, program, program.bind(stacked, clients), mode, batch)
        ours = _by_row(output).unflatten(0, (clients, width))
        directions = torch.rand(ours.shape, generator=torch.Generator().manual_seed(1)).to(ours) * real[..., None]
        gradients = _gradients(ours * directions, leaves)

        module.train(program.training)
        for client, count in enumerate(counts):
            for name, tensor in all_tensors(module).items():
                tensor.data = tensors[name][client].clone()
            rows = {name: column[client * width :][:count].clone() for name, column in batch.items()}
            try:
                with batch_norm_guarded(module), NeutralDropout():
                    theirs = _by_row(context.task.forward(module, rows), count)
            except (RuntimeError, ValueError, IndexError):
                if count > 1:
                    raise
                continue  # not every module can take a single row
            _require_close([ours[client, :count]], [theirs], tolerance, "its output differs")
            expected = _gradients(theirs * directions[client, :count], layout.weights.tensors)
            _require_close([each[client] for each in gradients], expected, tolerance, "its gradients differ")
            statistics = [name for name in layout.buffers.names if name.endswith(_STATISTICS)]
            buffers = [stacked[name][client] for name in statistics]
            _require_close(buffers, [*map(module.get_buffer, statistics)], tolerance, "its buffers differ")


def _by_row(output: object, rows: int | None = None) -> Tensor:
    """All of an output's tensors side by side, as rows × values."""
    parts = tensors_in(tree_map_only(Tensor, lambda part: part.reshape(rows or len(part), -1), output))
    return torch.cat(parts, 1)


def _gradients(values: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(values.sum(), tensors, materialize_grads=True) if torch.is_grad_enabled() else ()


@torch.no_grad()
def _require_close(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float, reason: str) -> None:
    """Raise Unstackable unless the tensors agree. The tolerance of one that is nearly 0 comes from the largest one."""
    theirs = [each.to_dense() for each in theirs]
    sizes = [float(each.square().sum()) ** 0.5 for each in theirs]
    for found, expected, size in zip(ours, theirs, sizes, strict=True):
        difference = float((found != expected).any() if not found.is_floating_point() else (found - expected).norm())
        if found.shape != expected.shape or not difference <= tolerance * (size + 0.01 * max(sizes)):
            raise Unstackable(reason)
