"""Immutable values that describe a product. Nothing here communicates or touches a device."""
