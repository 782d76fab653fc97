"""Sweeps: families of pretraining runs, for a scaling law or an ablation.

Start at sweep.py. A `SweepSpec` (spec.py) says what is asked for, the `Planner` (planner.py)
turns that into points, and workers.py trains each as an ordinary run inside the sweep's folder
(folder.py). growth.py adds points where an optimum is at an edge, and trunks.py lets horizons share
their steps. fit/ then fits laws to the results, and register.py writes the larger run's settings.
"""
