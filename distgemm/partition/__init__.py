"""Pure functions that turn a problem into each rank's list of operations, and price it."""
