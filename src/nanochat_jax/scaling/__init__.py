"""Plans sweeps and runs their points."""
