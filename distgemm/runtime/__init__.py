"""Contexts, agreement between ranks, and the executor."""
