"""Running jobs, here or on another host, and keeping this process's leases."""
