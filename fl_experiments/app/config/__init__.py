"""Composing, checking and upgrading configs. No other package imports Hydra."""
