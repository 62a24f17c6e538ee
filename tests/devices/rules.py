"""What CUDA refuses, asserts, rounds and waits for. check_counting.py holds these rules against a real GPU."""

from functools import cache

import torch

aten = torch.ops.aten
HOST = torch.device("cpu")

# These need a value from the device, or the size of their result depends on one.
READS = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten.masked_scatter_backward, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive),
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# A kernel checks their indices or values itself, and a failed check ends the process's use of the device.
ASSERTING = {
    *INDEXING,
    *(aten.embedding, aten.index_select, aten.gather, aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.index_add, aten.index_add_, aten.take, aten.nll_loss_forward, aten.binary_cross_entropy),
}
NEVER_DETERMINISTIC = {aten._adaptive_avg_pool2d_backward, aten.upsample_bicubic2d_backward, aten.median.dim}


@cache
def may_vary(operation):
    """Whether CUDA's result can differ between two calls, under some of torch's switches."""
    kinds = NEVER_DETERMINISTIC | {aten.convolution_backward, aten.embedding_dense_backward}
    return operation in kinds or operation.overloadpacket in kinds


def repeats(operation, args):
    """Whether an operation that `may_vary` repeats its bits under the present switches. CUDA may also refuse it."""
    level = torch.get_deterministic_debug_mode()
    kind = operation.overloadpacket
    if kind in NEVER_DETERMINISTIC or operation in NEVER_DETERMINISTIC:
        if level == 2:
            raise RuntimeError(
                f"{operation} does not have a deterministic implementation, but you set "
                "'torch.use_deterministic_algorithms(True)'."
            )
        return operation is aten.median.dim  # only its indices may differ
    if kind is aten.convolution_backward:  # a timing may choose another kernel in the next process
        return (level or torch.backends.cudnn.deterministic) and not torch.backends.cudnn.benchmark
    return level or args[1].numel() <= 3072  # an embedding's gradient, by the number of its indices


def takes_tf32(operation, args):
    """cuDNN chooses a kernel by the shapes, and only some round to TF32. Here those for a single group do."""
    is_single = operation is aten.convolution.default and args[0].dtype == torch.float32 and args[8] == 1
    return is_single and torch.backends.cudnn.conv.fp32_precision == "tf32"


def require_one_device(operation, args, on_host):
    """CUDA takes from the host only a single number, the source of a copy, or indices into a tensor of its own."""
    kind = operation.overloadpacket
    if kind is aten.copy_:
        return
    if kind is aten._pack_padded_sequence:
        if not args[1].is_cpu:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return
    allowed = args[1] if kind in INDEXING and not args[0].is_cpu else ()
    for tensor in on_host:
        is_number = tensor.dim() == 0 and not (operation._schema.is_mutable and tensor is args[0])
        if not is_number and not any(tensor is index for index in allowed):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got one on the CPU.")


def waits(operation, args, kwargs, on_host):
    """Whether CUDA would hold the host until the device has done all earlier work."""
    kind = operation.overloadpacket
    if kind is aten.copy_:  # a download counts also if it does not block, since its reader must then wait
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return bool(on_host) and (args[0].is_cpu or not non_blocking)
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        is_fill = kind is not aten.index and len(indices) == 1 and on_host and args[2].dim() == 0  # x[mask] = 0
        from_host = any(index.is_cpu for index in indices)
        return from_host or (any(index.dtype == torch.bool for index in indices) and not is_fill)
    if operation is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return kind in READS or kwargs.get("device") == HOST
