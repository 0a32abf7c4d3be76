"""A fair, OpenAI-compatible endpoint in front of vLLM."""
