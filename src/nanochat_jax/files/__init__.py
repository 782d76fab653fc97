"""Reading and writing files: our own, users' text, and users' Python."""
