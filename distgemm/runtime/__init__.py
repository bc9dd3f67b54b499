"""Contexts, the path of a call, the plan cache and the executor."""
