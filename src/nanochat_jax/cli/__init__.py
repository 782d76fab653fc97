"""The `nanochat` command. `main.py` lists the commands, and says which file holds each.

A command is a dataclass of flags and a function `run_NAME`, which parses them, calls the library
and prints the result. It imports the library only after parsing, so that `--help` and a mistyped
flag are answered at once, without waiting for JAX.
"""
