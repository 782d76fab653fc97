"""The `nanochat` command: one thin file per subcommand."""
