"""Products through cuBLASLt."""
