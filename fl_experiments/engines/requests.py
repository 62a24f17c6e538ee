"""Keeps algorithms working that import from here, as those of version 0.1 did. Use `fl_experiments.algorithms`."""

from fl_experiments.core.objective import Objective
from fl_experiments.core.requests import LOSS, Trained

__all__ = ["LOSS", "Objective", "Trained"]
