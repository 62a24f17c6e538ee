"""Sizes that no machine could train, refused before they fill its memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
from torch.overrides import TorchFunctionMode

from fl_experiments.app.config.job import Config
from fl_experiments.core.nested import leaves
from fl_experiments.core.plan import MOST_VISITS, Work, require_plannable
from fl_experiments.data.federation import Federation
from fl_experiments.errors import InputError

COPIES_OF_A_MODEL = 4
"""Training needs at least the module, its gradients, the global weights and an update."""


def clients_to_plan_at_once(work: Work, rows: int, section: str) -> int:
    """How many clients with this many rows can be planned at once. Work too large for even one is refused."""
    key = f"{section}.steps={work.steps}" if work.steps else f"{section}.epochs={work.epochs}"
    return _clients_at_once(work, rows, key)


def clients_for_other_fits(config: Config, work: Work, federation: Federation) -> int:
    """As `clients_to_plan_at_once`, for the fits beside the ordinary one. Some of them come only after many rounds."""
    rows = int(federation.train.sizes.max())
    uncapped = replace(work, epochs=None, steps=None, max_samples=None)
    limits = [MOST_VISITS]
    if steps := config["eval"]["finetune_steps"]:
        limits.append(_clients_at_once(replace(uncapped, steps=steps), rows, f"eval.finetune_steps={steps}"))
    for section, algo in (("algo", config["algo"]), ("algo.client", config["algo"].get("client"))):
        if not isinstance(algo, dict) or not algo.get("_target_", "").startswith("fl_experiments/"):
            continue  # a user's own keys may mean anything
        if epochs := algo.get("finetune_epochs"):
            fit = replace(uncapped, epochs=epochs)
            limits.append(_clients_at_once(fit, rows, f"{section}.finetune_epochs={epochs}"))
        if epochs := algo.get("head_epochs"):
            fit = replace(work, epochs=epochs, steps=None)
            limits.append(_clients_at_once(fit, rows, f"{section}.head_epochs={epochs}"))
        if steps := algo.get("student_steps"):
            fit = replace(uncapped, steps=steps, batch_size=algo["student_batch_size"])
            unlabelled = int(federation.unlabelled.sizes.max())
            limits.append(_clients_at_once(fit, unlabelled, f"{section}.student_steps={steps}"))
        if ratio := algo.get("unlabelled_ratio"):
            limits.append(_clients_with_unlabelled_rows(work, rows, ratio, f"{section}.unlabelled_ratio={ratio}"))
    return min(limits)


def _clients_at_once(work: Work, rows: int, key: str) -> int:
    """`key` is what a refusal names."""
    steps, width = _steps_and_width(work, rows)
    require_plannable(np.array([steps], np.int64), width, np.array([rows]), key)
    return max(MOST_VISITS // max(steps * width, 1), 1)


def _clients_with_unlabelled_rows(work: Work, rows: int, ratio: int, key: str) -> int:
    steps, width = _steps_and_width(work, rows)
    visits = max(steps * width * (1 + ratio), 1)
    if visits > MOST_VISITS:
        raise InputError(
            f"With {key}, one client would train on {visits:,} rows in a round. The limit is {MOST_VISITS:,}. "
            "Lower the ratio, or the local epochs or steps."
        )
    return MOST_VISITS // visits


def _steps_and_width(work: Work, rows: int) -> tuple[int, int]:
    """The steps of a client with this many rows, and the rows in each."""
    count = np.array(rows, float)  # an absurd number of epochs would overflow an integer
    return int(work.steps_for(count).clip(max=2**62)), int(work.batch_for(count))


class ModelSizeLimit(TorchFunctionMode):
    """Adds up the tensors of a model while it is built, and refuses the first that would pass the limit."""

    def __init__(self, node: Config) -> None:
        super().__init__()
        self.node = node
        self.bytes = 0
        self.limit = psutil.virtual_memory().total // COPIES_OF_A_MODEL

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        allocates = func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args
        if allocates and str(kwargs.get("device") or torch.get_default_device()) != "meta":
            shape = args[0] if isinstance(args[0], tuple | list) else args
            self.bytes += math.prod(shape) * (kwargs.get("dtype") or torch.float32).itemsize
            if self.bytes > self.limit:
                raise InputError(
                    f"With {self._largest_key()}, the model takes at least {self.bytes / 1e9:,.1f} GB. The limit is "
                    f"{self.limit / 1e9:,.1f} GB, a quarter of this machine's memory. Choose a smaller model."
                )
        return func(*args, **kwargs)

    def _largest_key(self) -> str:
        """The model's key with the largest whole number, which is the likeliest cause of its size."""

        def size(value: Any) -> int:
            if isinstance(value, list):
                return max(map(size, value), default=0)
            return value if type(value) is int else 0

        key, value = max(leaves(self.node), key=lambda item: size(item[1]))
        return f"model.{key}={str(value).replace(' ', '')}" if size(value) else "this data"
