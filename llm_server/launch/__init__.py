"""Child processes: Redis, engines, gunicorn."""
