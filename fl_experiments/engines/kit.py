"""Keeps algorithms working that import from here, as those of version 0.1 did. Use `fl_experiments.algorithms`."""

from fl_experiments.tasks.context import TrainingContext as Kit

__all__ = ["Kit"]
