"""All access to Redis. lua/ has one file for each state change."""
