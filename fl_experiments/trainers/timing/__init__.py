"""Simulated time: how fast and how reliable the clients are, and when their uploads arrive."""
