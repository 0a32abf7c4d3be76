"""What has happened and what is happening: usage, profiles, the queue and the engines."""
