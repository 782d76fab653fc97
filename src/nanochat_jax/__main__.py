"""Makes `python -m nanochat_jax` the same as `nanochat`."""

from nanochat_jax.cli.main import main

main()
