"""Pages and figures, drawn from stored files. Nothing here imports JAX.

report.py lays out the page. Its figures come from curves.py and probes.py for runs, and from
scaling.py for a sweep or a table.
"""
