"""The HTTP server and its chat page."""
