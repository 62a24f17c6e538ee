"""Federated-learning experiments on PyTorch."""
