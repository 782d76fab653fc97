"""From files to rows of token ids. Nothing here imports JAX."""
