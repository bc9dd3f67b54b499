"""The engines that run a rank's local operations. Each loads only when a context asks for it."""
