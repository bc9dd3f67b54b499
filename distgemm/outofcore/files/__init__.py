"""Array files, read and written by all ranks at once."""
