"""Scaling laws and ablations from a table of runs. Nothing here imports JAX."""
