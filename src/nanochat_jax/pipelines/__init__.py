"""Whole recipes that chain several stages: the demo and the speedrun."""
