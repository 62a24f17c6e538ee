"""Normal noise from a keyed NumPy generator. Large draws are made on the accelerator, by a stream that it keys."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from fl_experiments.core.device_memory import has_own_memory
from fl_experiments.core.ranks import from_first
from fl_experiments.core.transfer import to_device

FEWEST_ON_DEVICE = 4096
"""A stream costs a kernel's launch, so shorter ones are drawn by NumPy and sent together."""


def normal_rows(
    generators: Sequence[np.random.Generator] | np.ndarray,
    count: int,
    device: torch.device,
    dtype: torch.dtype,
    same_on_all_ranks: bool = False,
) -> Tensor:
    """So many standard normal values from each generator, as a row of float32 or float64.

    With `same_on_all_ranks`, all ranks must call this together.
    """
    if count < FEWEST_ON_DEVICE or not has_own_memory(device):
        values = np.empty((len(generators), count), np.float32 if dtype == torch.float32 else np.float64)
        for generator, row in zip(generators, values, strict=True):
            generator.standard_normal(dtype=values.dtype, out=row)
        return to_device(values, device)
    noise = torch.empty(len(generators), count, dtype=dtype, device=device)
    stream = Generator(device)  # not the global one, whose seed any code could read
    for generator, part in zip(generators, noise, strict=True):
        seed, start = generator.integers(2**64, size=2, dtype=np.uint64).tolist()
        stream.manual_seed(seed)
        stream.set_offset(start >> 3 << 2)  # 61 more bits of a secret. CUDA takes multiples of 4.
        part.normal_(generator=stream)
    return from_first(noise) if same_on_all_ranks else noise  # GPUs of two types lay one stream out differently
