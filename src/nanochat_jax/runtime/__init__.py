"""The machine under a run: devices, hosts, sharding, compilation and the terminal."""
