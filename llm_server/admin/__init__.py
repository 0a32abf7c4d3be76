"""The table of admin operations, which the command line and the admin API share."""
