"""Engines and transports. Each loads only when a context asks for it."""
