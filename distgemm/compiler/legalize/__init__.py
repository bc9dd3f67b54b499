"""Rewrites of a rank's products until a kernel takes each as it lies."""
