"""Federated-learning experiments on PyTorch.

These names, those of `fl_experiments.algorithms` and the config's keys are the public interface.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "app.api": ("run", "Run", "sweep", "Sweep"),
    "app.run.callbacks": ("Round",),
    "app.run.inference": ("load_model", "predict_file"),
    "app.results": ("load_results", "load_metrics", "load_table"),
    "records.weights": ("load_weights",),
    "data.tensors": ("from_tensors",),
    "app.datasets": ("from_dataset",),
    "data.dataset": ("Dataset", "Spec"),
    "data.partitions": ("Partition",),
    "data.shifts": ("Shift", "ShiftBatch"),
    "tasks.task": ("Task",),
    "core.loss": ("Loss",),
    "tasks.supervised": ("Classification",),
    "errors": ("InputError", "StorageError"),
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line can answer before torch has loaded."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
