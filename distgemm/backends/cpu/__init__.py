"""The engine that multiplies with NumPy."""
