"""Settles whether a run on an accelerator repeats exactly, and notes how it computes."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fl_experiments.core.device_memory import has_own_memory
from fl_experiments.data.rows import Rows
from fl_experiments.engines.feed import sample_batch
from fl_experiments.engines.machine import Machine
from fl_experiments.engines.numerics import float32_formats
from fl_experiments.errors import InputError, first_line, is_not_deterministic
from fl_experiments.models.state import left_unchanged
from fl_experiments.tasks.context import TrainingContext

log = logging.getLogger(__name__)


def settle_determinism(context: TrainingContext, machine: Machine, rows: Rows, sample: np.ndarray) -> None:
    """Try a backward pass with deterministic kernels only, and set `context.deterministic` by the outcome."""
    context.deterministic = machine.device.type != "cpu" and machine.deterministic is not False
    if not context.deterministic:
        return
    batch = sample_batch(context, rows, np.resize(sample, 2))
    try:
        with left_unchanged(context.module), context.training(under_vmap=False), torch.enable_grad():
            context.module.train()
            with context.autocast():
                output = context.full_precision(context.task.forward(context.module, batch))
            context.task.training_loss(output, batch).total.sum().backward()
    except Exception as error:  # any other error is met again in training, where it is explained
        if not is_not_deterministic(error):
            return
        cause = first_line(error).partition(", but")[0]
        if machine.deterministic:
            raise InputError(
                f"device.deterministic=true cannot hold: {cause}. Remove it, or use device=cpu."
            ) from error
        log.warning("This run repeats and resumes to rounding only: %s.", cause)
        context.deterministic = False
    finally:
        context.module.zero_grad()


def numerics_of(context: TrainingContext, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of result.json and of the checkpoints that say how an accelerator computes. A CPU has none."""
    if context.device.type == "cpu":
        return {}
    entries: dict[str, Any] = {"deterministic": context.deterministic and fixed.get("deterministic", True)}
    if has_own_memory(context.device) and context.dtype == torch.float32:
        formats = float32_formats(context.device)
        entries["float32"] = formats
        log.info("float32 means: %s", _in_words(formats))
        if (before := fixed.get("float32", formats)) != formats:
            log.warning("It meant %s, so results agree with the unbroken run's only to rounding.", _in_words(before))
    return entries


def _in_words(formats: Mapping[str, str]) -> str:
    return ", ".join(f"{name} in {kind}" for kind, name in formats.items())
