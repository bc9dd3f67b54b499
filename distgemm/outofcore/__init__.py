"""Products of files that may exceed memory, computed part by part, and able to stop and resume."""
