"""Validation and normalization of requests. No I/O."""
