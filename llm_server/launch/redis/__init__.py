"""The private Redis, which we run when the config names none."""
