from dataclasses import dataclass

from nanochat_jax.cli.flags import RunFlags, parse


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Serve a run over HTTP, with a chat page."""

    host: str = "127.0.0.1"
    """The address to listen on. The default takes connections from this machine only."""
    port: int = 8000
    """0 takes any free port."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "serve", arguments)

    from nanochat_jax.server.run import serve

    serve(
        flags.run,
        flags.host,
        flags.port,
        flags.device,
        flags.dtype,
        architecture=flags.architecture,
    )
