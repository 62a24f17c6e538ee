"""The model, task, optimizer settings and device that all of a run's requests use."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fl_experiments.core.groups import Groups
from fl_experiments.core.layout import Layout
from fl_experiments.core.plan import Plan, Work, plan_training
from fl_experiments.data.rows import Rows
from fl_experiments.errors import InputError
from fl_experiments.optim.optimizers import OptimizerRecipe
from fl_experiments.tasks.sequences import Sequences
from fl_experiments.tasks.task import Task


@dataclass(frozen=True)
class Bptt:
    mode: str = "full"
    length: int | None = None


@dataclass(eq=False)
class TrainingContext:
    module: nn.Module
    """On its device. Engines use it as scratch space, so its trainable values mean nothing between requests."""
    task: Task
    optimizer: OptimizerRecipe = field(default_factory=OptimizerRecipe)
    work: Work = field(default_factory=Work)
    rate_scales: Sequence[float] = ()
    decay_scales: Sequence[float] = ()
    bptt: Bptt = field(default_factory=Bptt)
    gradient_statistics: bool = False
    layer_norms: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        self.layout = Layout(self.module)
        self.device, self.dtype = self.layout.weights.device, self.layout.weights.dtype
        ones = [1.0] * len(self.layout.weights.names)
        self.rate_scales, self.decay_scales = self.rate_scales or ones, self.decay_scales or ones
        if (self.bptt.mode == "full") != (self.bptt.length is None):
            raise InputError("Truncated BPTT needs both bptt.mode (chunked or streaming) and bptt.length. Set both.")
        if self.bptt.length and not (isinstance(self.task, Sequences) and self.task.recurrent):
            raise InputError(
                f"bptt.mode={self.bptt.mode} needs sequences and a model with a state, such as lstm or lstm_lm. "
                "Remove the bptt keys."
            )

    @property
    def last_linear(self) -> nn.Module | None:
        """The layer whose input is the model's representation."""
        return next((layer for layer in reversed(list(self.module.modules())) if isinstance(layer, nn.Linear)), None)

    def plan(self, rows: Rows, groups: Groups, keys: np.ndarray, work: Work, effort: np.ndarray | None = None) -> Plan:
        if self.bptt.mode == "streaming":  # a step is then a chunk, so the samples are counted as they pass
            work = replace(work, max_samples=None)
        return plan_training(groups, keys, work, self.task.units(rows), effort)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext()

    def full_precision(self, output: Any) -> Any:
        return tree_map_only(Tensor, lambda part: part.float(), output) if self.bfloat16 else output
