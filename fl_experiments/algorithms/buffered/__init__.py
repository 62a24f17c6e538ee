"""Asynchronous methods."""
