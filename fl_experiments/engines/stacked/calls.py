"""Rules for the torch functions that `vmap` lacks, gets wrong or runs slowly: attention, dropout and a few more."""

import math
import sys
import types
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.engines.stacked import layers, recurrence
from fl_experiments.engines.stacked.layers import Unstackable, dropout_by_position
from fl_experiments.engines.stacked.mapping import CallRule, Calls


def _linear(calls: Calls, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight is calls.head_weight:
        calls.mode.features = calls.stacked(input)
    is_shared = not calls.differs(weight) and not calls.differs(bias)
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1) or (is_shared and not calls.differs(input)):
        return F.linear(input, weight, bias)
    x = calls.stacked(input)
    params = {}
    if not is_shared:
        params["weight"] = calls.stacked(weight)
        if bias is not None:
            params["bias"] = calls.stacked(bias)
    with calls.outside():
        y = F.linear(x, weight, bias) if is_shared else layers.linear(None, calls.mode, params, x)
    return calls.batched(y)


def _embedding(calls: Calls, input: Tensor, weight: Tensor, padding_idx: int | None = None, **settings: Any) -> Tensor:
    if not calls.differs(weight):
        return F.embedding(input, weight, padding_idx, **settings)
    rows = len(weight)
    layer = types.SimpleNamespace(num_embeddings=rows, padding_idx=padding_idx and padding_idx % rows)
    x = calls.stacked(input)
    params = {"weight": calls.stacked(weight)}
    with calls.outside():
        y = layers.embedding(layer, calls.mode, params, x)
    return calls.batched(y)


def _dropout(calls: Calls, input: Tensor, p: float, training: bool, inplace: bool, axes: int | None = None) -> Tensor:
    """With `axes`, only that many leading axes get separate draws."""
    if not training or not p:
        return input
    x = calls.stacked(input)
    with calls.outside():
        y = dropout_by_position(calls.mode, x, p, calls.kernels, axes)
    return input.copy_(calls.batched(y)) if inplace else calls.batched(y)


def _attention(
    calls: Calls,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    leading = torch.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value)))
    query, key, value = (calls.stacked(each.expand(*leading, -1, -1)) for each in (query, key, value))
    mask = attn_mask
    if mask is not None:
        mask = calls.stacked(mask[(None,) * (len(leading) + 2 - mask.dim())])
    with calls.outside():
        if dropout_p and calls.mode.drops:
            weights = _attention_weights(query, key, mask, is_causal, scale)
            y = dropout_by_position(calls.mode, weights, dropout_p, calls.kernels) @ value
        else:
            y = _fused_attention(query, key, value, mask, is_causal, scale)
    return calls.batched(y)


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    """As in torch, a query that may see no key gives all of them the weight 0."""
    scores = (query @ key.mT).mul_(1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf).to(scores.dtype)
    sees_nothing = mask.isneginf().all(-1, keepdim=True)
    return (scores + mask.masked_fill(sees_nothing, 0)).softmax(-1) * ~sees_nothing


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """torch's kernels take rows × heads × time × width, so the clients join the rows."""
    leading = query.shape[:-2]
    rows = leading[:-1] or leading

    def joined(tensor: Tensor) -> Tensor:
        if len(leading) == 1:  # there is no axis of heads
            tensor = tensor[:, None]
        return tensor.expand(*rows, -1, -1, -1).flatten(0, -4)

    mask = None if mask is None else joined(mask)
    y = F.scaled_dot_product_attention(
        joined(query), joined(key), joined(value), mask, is_causal=is_causal, scale=scale
    )
    return y.reshape(*leading, *y.shape[-2:])


def _multi_head_attention(calls: Calls, *args: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
    """nn.MultiheadAttention, whose inputs are time × rows × width. torch's own form copies them several times."""
    query, key, value, _, heads, matrix, bias, bias_k, _, add_zero_attn, dropout_p, out_matrix, out_bias = args
    if query.dim() != 3 or bias_k is not None or add_zero_attn or named["static_k"] is not None:
        raise Unstackable("attention with added keys, or without an axis of rows, has no stacked form")
    if query is key is value and matrix is not None:
        packed = _linear(calls, query.transpose(0, 1), matrix, bias).unflatten(2, (3, heads, -1))
        queries, keys, values = packed.permute(2, 0, 3, 1, 4).unbind()
    else:
        matrices = [named[f"{name}_proj_weight"] for name in "qkv"] if matrix is None else matrix.chunk(3)
        biases: Sequence[Tensor | None] = [None] * 3 if bias is None else bias.chunk(3)
        tensors = zip((query, key, value), matrices, biases, strict=True)
        projected = [_linear(calls, x.transpose(0, 1), weight, offset) for x, weight, offset in tensors]
        queries, keys, values = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in projected)
    mask = _joined_masks(named["attn_mask"], named["key_padding_mask"], heads, query.dtype)
    if not (named["training"] and calls.mode.drops):
        dropout_p = 0.0
    weights = None
    if named["need_weights"]:
        weights = _attention_weights(queries, keys, mask, is_causal=False, scale=None)
        weights = _dropout(calls, weights, dropout_p, training=True, inplace=False)
        y = weights @ values
        if named["average_attn_weights"]:
            weights = weights.mean(1)
    else:
        is_causal = named["is_causal"] and named["key_padding_mask"] is None  # torch then trusts it, not the mask
        y = _attention(calls, queries, keys, values, None if is_causal else mask, dropout_p, is_causal)
    return _linear(calls, y.transpose(1, 2).flatten(2), out_matrix, out_bias).transpose(0, 1), weights


def _joined_masks(by_pair: Tensor | None, by_key: Tensor | None, heads: int, dtype: torch.dtype) -> Tensor | None:
    """What is added to the scores of rows × heads × queries × keys. A mask's True hides a key."""
    masks = [] if by_key is None else [by_key[:, None, None]]
    if by_pair is not None:
        masks.append(by_pair.unflatten(0, (-1, heads)) if by_pair.dim() == 3 else by_pair)
    masks = [mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0).to(dtype) for mask in masks]
    return sum(masks[1:], masks[0]) if masks else None


def _truth(calls: Calls, tensor: Tensor) -> bool:
    """A branch on the clients' values cannot be stacked. But transformers asks only whether it may leave a mask out."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    if calls.differs(tensor) and place.startswith("transformers.masking_utils._ignore_"):
        return False
    return bool(tensor)


def _sort(calls: Calls, input: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """Always stable, so that padding cannot change the order of the other rows."""
    return torch.sort(input, dim=dim, descending=descending, stable=True)


RULES: dict[Any, CallRule] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.dropout: _dropout,
    F.dropout2d: partial(_dropout, axes=2),
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head_attention,
    torch._nested_tensor_from_mask_left_aligned: lambda calls, x, mask: False,  # asked before a shortcut of eval mode
    Tensor.__bool__: _truth,
    torch.sort: _sort,
    Tensor.scatter_: lambda calls, x, *args, **named: x.copy_(x.scatter(*args, **named)),
    **recurrence.RULES,
}
