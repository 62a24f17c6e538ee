"""What CUDA refuses, and what it waits for. check_counting.py holds these rules against a real GPU."""

import torch

aten, HOST = torch.ops.aten, torch.device("cpu")

# These need a value from the device, or the size of their result depends on one.
READS = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten.masked_scatter_backward, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive),
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def require_one_device(operation, args, on_host):
    """CUDA takes from the host only a single number, the source of a copy, or indices into a tensor of its own."""
    kind = operation.overloadpacket
    allowed = args[1] if kind in INDEXING and not args[0].is_cpu else ()
    for tensor in on_host if kind is not aten.copy_ else ():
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
