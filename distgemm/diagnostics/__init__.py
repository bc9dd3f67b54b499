"""What a machine does: timed products of generated inputs, the measured model, and faults of the set-up."""
