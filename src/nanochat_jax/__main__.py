from nanochat_jax.cli.main import main

main()
