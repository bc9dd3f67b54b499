"""The choice of which rank multiplies which tile in which step, and the moves that follow from it."""
