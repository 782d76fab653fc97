"""Whole jobs: each turns its inputs into a run directory."""
