"""The server's settings. Field docstrings become the help of the flags."""

import ipaddress
import re
from dataclasses import dataclass, field

from nanochat_jax.errors import require, require_at_least

KEY_VARIABLE = "NANOCHAT_API_KEY"


@dataclass(frozen=True)
class ServerConfig:
    """Where the server listens, who may call it, and how much they may ask."""

    host: str = "127.0.0.1"
    """The address to listen on. The default takes connections from this machine only."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    api_key: str | None = field(default=None, repr=False)
    """What clients must send as `Authorization: Bearer KEY`.
    None: $NANOCHAT_API_KEY if it is set, which other users can't read as they can a flag."""
    allow_origin: tuple[str, ...] = ()
    """Sites whose pages may call the server (CORS), such as https://example.org, or * for all."""
    max_body_bytes: int = 2**20
    """The most bytes in a request's body. A larger one gets the status 413."""
    max_tokens: int = 65_536
    """The most new tokens that a request may ask for, over all its choices. More gets a 400."""
    max_queue: int = 256
    """How many choices (replies) may wait for a free row. Beyond them, a request gets a 429."""
    stall_seconds: float = 10.0
    """A client that reads none of its stream for this many seconds loses its request."""
    drain_seconds: float = 25.0
    """After SIGTERM, the seconds that open requests get to finish."""

    def __post_init__(self) -> None:
        require(0 <= self.port < 2**16, f"--port must be from 0 to 65535, not {self.port}.")
        require_at_least(1, "", self, "max_body_bytes", "max_tokens")
        require_at_least(0, "", self, "max_queue", "drain_seconds")
        require_at_least(0.1, "", self, "stall_seconds")
        require(
            self.api_key is None or bool(re.fullmatch(r"[!-~]+", self.api_key)),
            f"The API key, from --api-key or {KEY_VARIABLE}, must be printable ASCII without "
            "spaces, and not empty.",
        )
        for origin in self.allow_origin:
            require(
                bool(re.fullmatch(r"\*|[a-z][a-z+-]*://[^/\sA-Z]+", origin)),
                f"--allow-origin {origin}: give a scheme and a host in lower case, and no path, "
                "as in https://example.org.",
            )


def is_loopback(host: str) -> bool:
    """Says whether an address or a host's name means this machine only."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
