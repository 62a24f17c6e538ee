"""Faulty clients, and the aggregators that withstand them."""
