"""The one generation engine, and text in and out of it."""
