"""The steps that turn a request into a job. policy/plan.py lists them in order."""
