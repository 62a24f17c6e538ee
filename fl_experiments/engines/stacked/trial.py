"""Builds a safe module's stacked form, and as a second guard tries it against the module itself."""

import copy
import logging
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from fl_experiments.core.loss import Batch
from fl_experiments.data.inputs import inputs_of
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import cloned, sample_batch
from fl_experiments.engines.loop.learner import batch_norm_guarded
from fl_experiments.engines.stacked.layers import Mode, Unstackable
from fl_experiments.engines.stacked.program import Program, all_tensors, run_task, vmap_program
from fl_experiments.engines.stacked.safety import NeutralDropout, require_safe
from fl_experiments.engines.stacked.task_safety import require_safe_task
from fl_experiments.engines.stacked.tracing import trace_program
from fl_experiments.errors import first_line
from fl_experiments.models.state import left_unchanged
from fl_experiments.models.structure import tensors_in
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3}
"""The relative difference that rounding explains. float32 serves where the module or the device has no float64."""
MOST_ROWS = 32
MOST_PRODUCTS = 300_000_000
"""The most multiply-adds in a client's forward pass of the trial. A larger model gets fewer rows."""
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""BatchNorm's buffers, the only ones that a safe module changes."""


def proven_programs(
    context: TrainingContext, rows: Rows, sample: np.ndarray, products: int = 0
) -> tuple[Program, Program]:
    """The programs for training and for scoring: on stacked layers if possible, else through vmap.

    `sample` holds the numbers of about one batch of rows, and `products` is the multiply-adds of their forward pass.
    Raises Unstackable.
    """
    if not context.task.is_built_in:
        if context.task.spec.sequential:
            raise Unstackable("a task of your own on sequences has no stacked form")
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
    affordable = MOST_PRODUCTS * len(sample) // max(products, 1)
    width = int(np.clip(min(len(sample), affordable), 4, MOST_ROWS))
    blocks = [(width, width - 1, 1), (3, 3)]
    index = _trial_rows(rows, sample, width)
    dtype = _finest_type(context, sample_batch(context, rows, index.ravel()))
    is_plain = not context.task.spec.sequential and len(inputs_of(context.task.spec)) < 2
    makers = [trace_program, vmap_program] if is_plain else [vmap_program]
    for make_program in makers:
        try:
            with left_unchanged(context.module):
                training = make_program(context, training=True)
                scoring = make_program(context, training=False)
            with left_unchanged(context.module, dtype), warnings.catch_warnings():
                warnings.filterwarnings("error", ".*performance drop")  # vmap would loop over the clients itself
                trial = _Trial(context, rows, index, dtype)
                _check_layers(training)
                _check_layers(scoring)
                for counts in blocks:
                    trial.compare(training, counts)
                training = trial.with_proven_masks(training, blocks[0])
                training.skips_padding = trial.may_skip_padding(training, blocks[0])
                if not context.task.spec.sequential:  # the loop engine scores sequences
                    trial.compare(scoring, blocks[0])
            return training, scoring
        except Exception as error:  # a user's forward may raise anything on a proxy or a batched tensor
            reason = _first_sentence(error)
            log.debug("A way to stack the model failed", exc_info=True)
    raise Unstackable(f"the model runs neither on stacked layers nor through vmap ({reason})")


def _trial_rows(rows: Rows, sample: np.ndarray, width: int) -> np.ndarray:
    """The row numbers of three clients, as clients × width. Of sequences, only the first client has longer ones."""
    index = np.resize(sample, (3, width))
    if rows.lengths is not None and rows.lengths.min() < rows.lengths.max():
        shortest = np.flatnonzero(rows.lengths == rows.lengths.min())
        index[1:] = np.resize(shortest[:width], width)
        index[0, [0, 2]] = _longer_row(rows.lengths)
        index[0, 1] = shortest[0]  # a model that reorders its rows must not find them sorted
    return index


def _longer_row(lengths: np.ndarray) -> int:
    """Of the rows that are longer than the shortest, the one nearest to the median length."""
    longer = np.flatnonzero(lengths > lengths.min())
    return int(longer[abs(lengths[longer] - np.median(lengths)).argmin()])


@torch.no_grad()
def agree(context: TrainingContext, programs: tuple[Program, Program], rows: Rows, sample: np.ndarray) -> bool:
    """Whether two scoring programs give the same outputs, as one with kernels and the proven one must."""
    tensors = _perturbed_tensors(context, clients=2)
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
        if op.layer is None or op.rule is not None:
            continue
        if any(isinstance(layer, _BatchNorm) for layer in op.layer.modules()):
            raise Unstackable("padding would enter BatchNorm's statistics")


def _perturbed_tensors(context: TrainingContext, clients: int) -> dict[str, Tensor]:
    """Each client's tensors, with noise added. Initial weights may hold a factor of 0 that hides other layers."""
    generator = torch.Generator().manual_seed(0)
    stacked = {}
    for name, tensor in all_tensors(context.module).items():
        stacked[name] = tensor.detach().expand(clients, *tensor.shape)
        if tensor.requires_grad or name.endswith(_STATISTICS[:2]):
            noise = torch.rand(stacked[name].shape, generator=generator).to(tensor) - 0.5
            stacked[name] = stacked[name] + noise * (float(tensor.detach().abs().mean()) or 1)
    return stacked


class _StackedPass(NamedTuple):
    """What a forward pass of the stacked form gave."""

    values: Tensor
    """Clients × rows × any number."""
    tensors: dict[str, Tensor]
    """The clients' tensors afterwards."""
    real: Tensor
    draws: int
    """The number of dropout's masks."""


class _Trial:
    """Three clients with weights and rows of their own. `index` has their rows' numbers, as clients × width."""

    def __init__(self, context: TrainingContext, rows: Rows, index: np.ndarray, dtype: torch.dtype) -> None:
        self.context = context
        self.rows = rows
        self.index = index
        self.dtype = dtype
        self.tensors = _perturbed_tensors(context, len(index))
        self.owned = {*context.layout.weights.names, *context.layout.buffers.names}

    def compare(self, program: Program, counts: Sequence[int]) -> None:
        """Clients with `counts` real rows must each get the module's own outputs, gradients and buffers."""
        layout = self.context.layout
        tolerance = TOLERANCES[self.dtype]
        with torch.set_grad_enabled(program.training):
            ours, stacked, real, _ = self._run_stacked(program, range(len(counts)), counts, drops=False)
            directions = torch.rand(ours.shape, generator=torch.Generator().manual_seed(1)).to(ours)
            directions = directions * real[..., None]
            gradients = _gradients(ours * directions, [stacked[name] for name in layout.weights.names])
            for client, count in enumerate(counts):
                try:
                    theirs = self._run_module(client, count, program.training)
                except (RuntimeError, ValueError, IndexError):
                    if count > 1:
                        raise
                    continue  # not every module can take a single row
                _require_close([ours[client, :count]], [theirs], tolerance, self._output_differs)
                expected = _gradients(theirs * directions[client, :count], layout.weights.tensors)
                _require_close([each[client] for each in gradients], expected, tolerance, "its gradients differ")
                statistics = [name for name in layout.buffers.names if name.endswith(_STATISTICS)]
                buffers = [stacked[name][client] for name in statistics]
                _require_close(buffers, [*map(layout.module.get_buffer, statistics)], tolerance, "its buffers differ")

    def with_proven_masks(self, program: Program, counts: Sequence[int]) -> Program:
        """Require that padding changes no mask of dropout. A program that draws none is marked so."""
        if not program.is_mapped:
            return program
        together = self._run_stacked(program, range(len(counts)), counts, drops=True)
        if not together.draws:
            return program.with_ops([replace(op, may_draw=op.may_draw and not op.is_mapped) for op in program.ops])
        alone = self._run_stacked(program, [1], counts[1:2], drops=True)
        reason = "its dropout would depend on the padding"
        _require_close([together.values[1, : counts[1]]], [alone.values[0]], TOLERANCES[self.dtype], reason)
        return program

    @torch.no_grad()
    def may_skip_padding(self, program: Program, counts: Sequence[int]) -> bool:
        """Whether recurrent layers may leave out padding. Two shapes are tried, since one may fit by chance."""
        recurs = any(isinstance(layer, nn.LSTM | nn.GRU) for layer in self.context.module.modules())
        if not (recurs and self.context.task.spec.sequential and self.context.device.type == "cpu"):
            return False
        skipping = copy.copy(program)
        skipping.skips_padding = True
        try:
            for clients, rows in ((range(len(counts)), counts), ([1], counts[1:2])):
                skipped = self._run_stacked(skipping, clients, rows, drops=False)
                whole = self._run_stacked(program, clients, rows, drops=False)
                reason = "skipping the padding changes its output"
                _require_close([skipped.values[whole.real]], [whole.values[whole.real]], TOLERANCES[self.dtype], reason)
        except Unstackable:
            return False
        return True

    @property
    def _output_differs(self) -> str:
        if self.context.task.spec.sequential:
            return "its output depends on the padding in time"
        return "its output differs"

    def _batch(self, index: np.ndarray) -> Batch:
        return _as_type(sample_batch(self.context, self.rows, index.ravel()), self.dtype)

    def _by_row(self, output: Any, batch: Batch) -> Tensor:
        """What is compared. An output at the padding means nothing, so for sequences the real steps are summed.

        Their loss alone would not do, since a short row may have no label that counts.
        """
        task = self.context.task
        rows = len(batch["x"])
        if not task.spec.sequential:
            return _by_row(output, rows)
        loss = task.training_loss(output, batch).total
        if "in_response" in batch:  # the time of a decoder is not that of `length`
            return _by_row(loss, rows)
        if output.dim() == 3:
            real = torch.arange(output.shape[1], device=output.device) < batch["length"][:, None]
            output = output.where(real[..., None], 0).sum(1)
        return _by_row((loss, output), rows)

    def _run_stacked(
        self, program: Program, clients: Sequence[int], counts: Sequence[int], drops: bool
    ) -> _StackedPass:
        width = counts[0]
        batch = self._batch(self.index[list(clients), :width])
        real = (torch.arange(width) < torch.tensor(counts)[:, None]).to(self.context.device)
        span = slice(clients[0], clients[-1] + 1)
        stacked = {
            name: each[span].clone() if name in self.owned else each[span] for name, each in self.tensors.items()
        }
        for name in self.context.layout.weights.names:
            stacked[name].requires_grad_()
        keys = batch["key"].view(len(clients), -1) if program.training else None
        needs_mask = program.training and not real.all()
        mode = Mode(len(clients), real if needs_mask else None, keys, drops=drops)
        output = run_task(self.context, program, program.bind(stacked, len(clients)), mode, batch)
        values = self._by_row(output, batch).unflatten(0, (len(clients), width))
        return _StackedPass(values, stacked, real, mode.draws)

    def _run_module(self, client: int, count: int, training: bool) -> Tensor:
        """The module's own values for a client's real rows. In eval mode it may take torch's fast paths."""
        module = self.context.module
        module.train(training)
        for name, tensor in all_tensors(module).items():
            if name in self.owned:
                tensor.data = self.tensors[name][client].clone()
        batch = self._batch(self.index[client, :count])
        with batch_norm_guarded(module), NeutralDropout() if training else nullcontext():
            output = self.context.task.forward(module, cloned(batch))
        return self._by_row(output, batch)


def _by_row(output: object, rows: int | None = None) -> Tensor:
    """All of an output's tensors side by side, as rows × values."""
    parts = tensors_in(tree_map_only(Tensor, lambda part: part.reshape(rows or len(part), -1), output))
    return torch.cat(parts, 1)


def _gradients(values: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not torch.is_grad_enabled():
        return ()
    return torch.autograd.grad(values.sum(), tensors, materialize_grads=True)


@torch.no_grad()
def _require_close(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float, reason: str) -> None:
    """Raise Unstackable unless the tensors agree. The tolerance of one that is nearly 0 comes from the largest one."""
    theirs = [each.to_dense() for each in theirs]
    sizes = [float(each.square().sum()) ** 0.5 for each in theirs]
    for actual, expected, size in zip(ours, theirs, sizes, strict=True):
        if actual.shape != expected.shape:
            raise Unstackable(reason)
        difference = float((actual - expected).norm() if actual.is_floating_point() else (actual != expected).any())
        if not difference <= tolerance * (size + 0.01 * max(sizes)):  # written so that NaN fails too
            raise Unstackable(reason)
