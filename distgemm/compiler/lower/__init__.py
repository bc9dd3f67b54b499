"""From a schedule to one rank's operations."""
