"""What a run will need, or is doing."""
