"""`llm-server reload`: newly installed code takes over while requests go on."""
