"""The processes that `torchrun` starts for one run. Each is called a rank."""

import os
from typing import TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


def connect(device: torch.device) -> None:
    """Join the other ranks, if `torchrun` started this process."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def disconnect() -> None:
    if ranks() > 1:
        dist.destroy_process_group()


def ranks() -> int:
    """The number of processes of this run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0. Rank 0 writes the run's folder."""
    return dist.get_rank() if ranks() > 1 else 0


def from_all(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
