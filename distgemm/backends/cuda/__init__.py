"""The engine that multiplies on an NVIDIA GPU."""
