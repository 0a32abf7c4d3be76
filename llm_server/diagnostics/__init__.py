"""`llm-server doctor`: checks of an installation, and trials of its engines."""
