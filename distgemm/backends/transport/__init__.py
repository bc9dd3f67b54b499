"""Transports, which move flat buffers between ranks."""
