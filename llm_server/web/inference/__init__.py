"""The routes that answer with a model: /v1 and its like."""
