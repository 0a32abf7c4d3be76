"""Wire shapes, errors, SSE and stop matching. No I/O."""
