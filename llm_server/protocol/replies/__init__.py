"""Writes a job's events in the shape of each API."""
