"""Inference: the one generation engine, and text in and out of it. Start at engine.py."""
