"""The experiments that come with the package. Each is written as a user would write it."""
