from dataclasses import dataclass

from nanochat_jax.cli.flags import Inline, RunFlags, parse
from nanochat_jax.config import EngineConfig
from nanochat_jax.server.options import ServerConfig


@dataclass(frozen=True, kw_only=True)
class Flags(RunFlags):
    """Serve a run over HTTP, with OpenAI's routes and a chat page."""

    server: Inline[ServerConfig] = ServerConfig()
    engine: Inline[EngineConfig] = EngineConfig()


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "serve", arguments)

    from nanochat_jax.server.app import serve

    serve(flags.run, flags.server, flags.engine, flags.device, flags.dtype, flags.architecture)
