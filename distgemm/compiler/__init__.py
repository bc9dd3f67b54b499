"""Pure functions that turn a problem into each rank's program, and price it. `pipeline.py` runs them in order."""
