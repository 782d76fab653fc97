"""The architecture and what derives from its parameter tree."""
