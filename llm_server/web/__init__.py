"""The Flask app: routes, pages and the client's connection."""
