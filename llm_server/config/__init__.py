"""YAML to frozen, typed settings."""
