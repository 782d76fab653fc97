"""Pages and figures, drawn from stored files. Nothing here imports JAX."""
