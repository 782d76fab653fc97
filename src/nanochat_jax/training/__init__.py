"""The optimizer, the recipe, the compiled step and the one training loop."""
