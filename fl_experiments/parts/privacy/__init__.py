"""Differential privacy for clients and for examples, and its accounts."""
