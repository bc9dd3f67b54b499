"""Verification of a distributed product."""
