"""What all routes share: the client's connection, its body, its key, and limits on its pace."""
