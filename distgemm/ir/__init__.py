"""A rank's program as data: buffers, operations, and the waits between queues."""
