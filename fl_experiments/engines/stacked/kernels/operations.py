"""The compiled kernels as operations on stacked tensors. Importing this needs Numba."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_experiments.core import randomness
from fl_experiments.engines.stacked import layers
from fl_experiments.engines.stacked.kernels import arrays
from fl_experiments.engines.stacked.kernels.arrays import array
from fl_experiments.engines.stacked.kernels.compiled import (
    backward,
    dropout,
    forward,
    linear,
    regression,
    thin,
    vectors,
)
from fl_experiments.engines.stacked.kernels.compiled.forward import TILE
from fl_experiments.engines.stacked.kernels.compiled.vectors import LANES
from fl_experiments.engines.stacked.kernels.dense import Dense, SgdTensor
from fl_experiments.engines.stacked.kernels.factors import ThinProducts
from fl_experiments.engines.stacked.kernels.geometry import (
    Geometry,
    geometry_of,
    is_plain_convolution,
    normalisations,
    pooled_convolutions,
    suits_winograd,
    tiling_window,
)
from fl_experiments.engines.stacked.kernels.recurrent import recur
from fl_experiments.engines.stacked.kernels.residual import fused_normalisation, winograd_convolution
from fl_experiments.engines.stacked.layers import Mode, Params, refuse_second_derivative
from fl_experiments.engines.stacked.program import Op, Program, pass_through


def _file_of(kernel: Any) -> str:
    return kernel.__module__.rpartition(".")[2]


FILES = {_file_of(kernel) for kernel in vectors.KERNELS}


def with_kernels(program: Program) -> Program:
    """The same program, with kernels for all operations that have one."""
    ops = list(program.ops)
    for number, op in enumerate(ops):
        if op.rule is layers.dropout:
            ops[number] = replace(op, run=partial(op.run, masks=_masks))
        elif op.is_mapped:
            ops[number] = replace(op, run=partial(op.run, kernels=_CallKernels))
        elif op.rule is layers.linear:
            ops[number] = replace(op, kernels=_LinearKernels())
        elif is_plain_convolution(op) and layers.has_small_patches(layer := layers.effective_convolution(op.layer)):
            # Its output is channels-last for each client, which is how the kernels read images.
            ops[number] = replace(op, run=partial(layers.convolution_by_patches, layer))
        elif suits_winograd(op):
            ops[number] = replace(op, run=partial(winograd_convolution, layers.effective_convolution(op.layer)))
    for chain in normalisations(program):
        _fuse_normalisation(ops, chain)
    for first in pooled_convolutions(program):
        layer = layers.effective_convolution(ops[first].layer)
        pooling = ops[first + 1].layer
        shapes = cache(partial(geometry_of, layer, pooling, lanes=LANES, tile=TILE))
        ops[first] = replace(ops[first], run=partial(_pooled_convolution, shapes))
        ops[first + 1 : first + 3] = [pass_through(*op.inputs) for op in ops[first + 1 : first + 3]]
    return program.with_ops(ops)


def _fuse_normalisation(ops: list[Op], chain: list[int]) -> None:
    """The fused operation stands in the place of the chain's last, by when the shortcut has been computed."""
    first, *others = (ops[number] for number in chain)
    shortcut = [each for op in others for each in op.inputs if each - 1 not in chain]
    layer = cast(partial, first.run).args[0]  # a copy, in the mode of its trace
    has_relu = any(op.rule is layers.relu for op in others)
    run = partial(fused_normalisation, layer, has_relu)
    if others and (window := tiling_window(others[0])):
        run = partial(run, window=window)
    for number in chain:
        ops[number] = pass_through()
    ops[chain[-1]] = replace(first, run=run, inputs=(*first.inputs, *shortcut))


def are_cached(files: Collection[str]) -> bool:
    """Whether the kernels of these files in `compiled/` lie compiled on disk."""
    return all(vectors.is_cached(kernel) for kernel in vectors.KERNELS if _file_of(kernel) in files)


@torch.enable_grad()
def compile_kernels(files: Collection[str] = FILES) -> None:
    """Run the kernels of these files in `compiled/` once, which compiles them for every shape."""
    layer = nn.Conv2d(1, 1, 1, device="meta")  # with weights, it would draw from the global generator
    images = torch.ones(1, 1, LANES, 4, 4, requires_grad=True)
    if "forward" in files:
        shape = geometry_of(layer, nn.MaxPool2d(2), (4, 4), LANES, TILE)
        _PooledConvolution.apply(images[:, :, :1], torch.ones(1, 1, 1, 1, 1), torch.ones(1, 1), shape).sum().backward()
        one = np.ones((1, 1, 1), np.float32)
        linear.run(one, one, one.copy(), 1.0)
    if "regression" in files:
        sgd = SgdTensor(torch.ones(1, 1), 1.0, None, None, None)
        first = torch.zeros(1, 1, 1, dtype=torch.long)
        _LinearKernels().regress(torch.ones(1, 1), first, first, torch.ones(1, 1, 1), (sgd, sgd), None)
    if "thin" in files:
        rows = torch.ones(1, 1, LANES)
        _LinearKernels().add_up(_LinearKernels().project(rows, rows[0])[1], rows)
    if "winograd" in files:
        params = {"weight": torch.ones(1, LANES, LANES, 3, 3, requires_grad=True)}
        winograd_convolution(nn.Conv2d(1, 1, 3, padding=1, device="meta"), Mode(1), params, images).sum().backward()
    if "normalisation" in files:
        params = dict.fromkeys(("weight", "bias"), torch.ones(1, LANES))
        for window in ((1, 1), (2, 2)):
            fused_normalisation(nn.GroupNorm(1, LANES), True, Mode(1), params, images, window=window).sum().backward()
    if "recurrence" in files:
        params = {"weight": torch.ones(1, 3, 1, requires_grad=True)}
        recur(torch.ones(1, 1, 1, 1), (torch.ones(1, 1, 1),), params, params)[0].sum().backward()
    _masks(torch.ones(1, 1, dtype=torch.long), "", 0.5, 2.0, 4, torch.float32)


def _pooled_convolution(shapes: Any, mode: Mode, params: Params, x: Tensor) -> Tensor:
    if x.shape[2] != params["weight"].shape[2]:  # the kernels do not check their bounds
        raise RuntimeError(f"A convolution of {params['weight'].shape[2]} channels was given {x.shape[2]}.")
    bias = params["bias"] if "bias" in params else x.new_zeros(params["weight"].shape[:2])
    return _PooledConvolution.apply(x, params["weight"], bias, shapes(x.shape[3:]))


class _PooledConvolution(torch.autograd.Function):
    """Convolution, max-pooling and ReLU, of clients × rows × channels × height × width."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shape: Geometry) -> Tensor:
        images = arrays.images(x)
        filters = array(weight)
        sizes = (*x.shape[:2], shape.height, shape.width, shape.channels)
        y, winners = np.empty((2, math.prod(sizes) + LANES), np.float32)
        forward.run(shape, images.ravel(), filters.ravel(), array(bias).ravel(), y, winners)
        ctx.saved = shape, images, filters, winners
        return arrays.from_images(y[:-LANES].reshape(sizes))

    @staticmethod
    def backward(ctx: Any, at_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        refuse_second_derivative()
        shape, images, filters, winners = ctx.saved
        wanted = ctx.needs_input_grad[0]
        at_weight = np.empty_like(filters)
        at_bias = np.zeros(filters.shape[:2], np.float32)
        at_input = np.empty_like(images if wanted else images[:0])
        buffers = images, filters, winners, arrays.images(at_output), at_weight, at_bias, at_input
        backward.run(shape, *(each.ravel() for each in buffers))
        for_input = arrays.from_images(at_input) if wanted else None
        return for_input, torch.from_numpy(at_weight), torch.from_numpy(at_bias), None


class _LinearKernels(ThinProducts):
    """The compiled `dense.LinearKernels`, and the products of a first layer in factors."""

    def project(self, inputs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        clients, rows, count = inputs.shape
        if count % LANES or count != matrix.shape[1]:
            return super().project(inputs, matrix)
        transposed = F.pad(matrix.T, (0, -len(matrix) % LANES)).contiguous().numpy()
        outputs = arrays.empty(clients * rows, transposed.shape[1])
        gram = arrays.empty(clients, rows, rows)
        thin.project(array(inputs), transposed, outputs, gram)
        return torch.from_numpy(outputs[:, : len(matrix)]), torch.from_numpy(gram)

    def add_up(self, changes: Tensor, inputs: Tensor) -> Tensor:
        if inputs.shape[2] % LANES:
            return super().add_up(changes, inputs)
        matrix = arrays.empty(changes.shape[2], inputs.shape[2])
        thin.add_up(array(changes), array(inputs), matrix)
        return torch.from_numpy(matrix)

    def descend(self, x: Tensor, change: Tensor, weight: SgdTensor) -> Tensor | None:
        is_plain = weight.velocity is None and weight.toward is None and weight.shift is None
        if is_plain and x.shape[1] <= linear.MOST_ROWS and weight.tensor[0].numel() >= linear.FEWEST_WEIGHTS:
            return torch.from_numpy(linear.run(array(x), array(change), weight.tensor.numpy(), weight.scale))
        return None

    def regress(
        self,
        table: Tensor,
        places: Tensor,
        labels: Tensor,
        counts: Tensor,
        last: tuple[SgdTensor, SgdTensor],
        first: Dense | None,
    ) -> Tensor:
        hidden = None
        if first and first.sgd_bias and (layer := first.deferred):
            kept = np.empty(0, np.float32) if layer.kept is None else array(layer.kept).ravel()
            factors = layer.gram.numpy(), layer.changes.numpy(), np.float32(layer.scale)
            hidden = regression.Hidden(*factors, kept, int(layer.done[0]), layer.width, _fields(first.sgd_bias))
            layer.done[:] += len(places) * layer.width
        rows = array(table), array(places), array(labels), array(counts)
        return torch.from_numpy(regression.run(*rows, _fields(last[0]), _fields(last[1]), hidden))


def _fields(sgd: SgdTensor) -> tuple[Any, ...]:
    """A tensor's fields as arrays for the kernel. What it lacks is zeros, or empty if it has no correction at all."""
    values = sgd.tensor.numpy().reshape(len(sgd.tensor), -1)
    if sgd.toward is None and sgd.shift is None:
        return values, np.float32(sgd.scale), values[:0], values[:0].ravel(), values[:0]
    target, shift = (
        np.zeros_like(values) if each is None else np.array(each.numpy(), order="C").reshape(values.shape)
        for each in (sgd.target, sgd.shift)
    )
    toward = np.zeros(len(values), np.float32) if sgd.toward is None else array(sgd.toward).ravel()
    return values, np.float32(sgd.scale), target, toward, shift


def _masks(keys: Tensor, purpose: str, chance: float, scale: float, count: int, dtype: torch.dtype) -> Tensor:
    mask = np.empty((keys.numel(), count), np.float32)
    seeds = (array(keys).ravel() ^ randomness.key(purpose)).view(np.uint64)
    dropout.run(seeds, randomness.lowest_kept(chance), scale, mask)
    return torch.from_numpy(mask.reshape(*keys.shape, count))


class _CallKernels:
    """What the rules of `calls.py` and `recurrence.py` take from the kernels."""

    masks = staticmethod(_masks)
    recur = staticmethod(recur)
