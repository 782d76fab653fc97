"""Fits scaling laws and compares variants, from a table of runs. Nothing here imports JAX.

Start at analysis.py. It takes the runs from table.py, and fits them in the three ways of the
Chinchilla paper (Hoffmann et al. 2022): envelope.py, isoflop.py and parametric.py. summary.py
puts the outcome into words.
"""
