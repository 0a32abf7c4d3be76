"""The engines that we run as child processes: their command lines, and their life."""
