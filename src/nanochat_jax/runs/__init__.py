"""The run folder: its description, checkpoints, metrics and scores."""
