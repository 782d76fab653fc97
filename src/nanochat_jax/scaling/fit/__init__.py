"""Fits scaling laws and compares variants, from a table of runs. Nothing here imports JAX.

Start at analysis.py. It takes the runs from table.py, and fits them in the three ways of the
Chinchilla paper (Hoffmann et al. 2022): envelope.py, isoflop.py and parametric.py. forecast.py
gives one loss for a larger run. hyperparameters.py, mixture.py, repeats.py and task.py each hold
one more law. All are fitted by regression.py, and backtest.py chooses among rival forms.
"""
