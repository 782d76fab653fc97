"""Sweeps: families of pretraining runs, for a scaling law or an ablation.

Start at sweep.py. A `SweepSpec` (spec.py) says what is asked for, the `Planner` (planner.py)
turns that into points, and workers.py trains each as an ordinary run inside the sweep's folder
(folder.py). fit/ then fits laws to the results.
"""
