"""This host's GPUs, and which engine runs on which. Only driver.py does I/O."""
