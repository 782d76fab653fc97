"""Pages and figures, drawn from stored files. Nothing here imports JAX.

report.py lays out the page. Its figures come from curves.py, series.py and probes.py for runs,
and from scaling.py for a sweep or a table. listing.py finds the runs below a folder, snapshots.py
reads them, and live.py draws the page again while they train.
"""
