"""The acceptance run for a machine: every collective, layout family, kernel and type, verified and timed."""
