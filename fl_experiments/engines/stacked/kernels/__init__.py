"""The stacked engine's fast paths."""
