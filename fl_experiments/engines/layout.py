"""Keeps algorithms working that import from here, as those of version 0.1 did. Use `fl_experiments.algorithms`."""

from fl_experiments.core.layout import Layout, Model

__all__ = ["Layout", "Model"]
