"""Loads a run and serves it until it is stopped."""

import asyncio
import os
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType

import uvicorn
from fastapi import FastAPI

from nanochat_jax.config import Device, Dtype, EngineConfig
from nanochat_jax.errors import UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.trained import load
from nanochat_jax.runs.folder import DESCRIPTION, Run
from nanochat_jax.runtime.console import say
from nanochat_jax.server.app import create_app
from nanochat_jax.server.failures import Failure
from nanochat_jax.server.options import KEY_VARIABLE, ServerConfig, is_loopback

# The system would buffer megabytes for a client that has stopped reading, and so hide that it has.
SEND_BUFFER_BYTES = 2**16
LAST_WORDS_SECONDS = 2  # for the errors of requests that didn't finish in time to go out


def serve(
    run: Path,
    config: ServerConfig = ServerConfig(),
    engine: EngineConfig = EngineConfig(),
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
    any_port: bool = False,
) -> None:
    """With `any_port`, a port that is taken gives way to a free one."""
    config = replace(config, api_key=config.api_key or os.environ.get(KEY_VARIABLE))
    with bind(config.host, config.port, any_port) as listener:
        described, model = Run.open(run), load(run, device, dtype, architecture)
        card = {
            "id": run.resolve().name,
            "created": int((run / DESCRIPTION).stat().st_mtime),
            "context": model.config.context,
            "base": described.is_base,
            "synthetic": described.is_synthetic,
        }
        serve_engine(Engine(model, engine), card, config, listener)


def serve_engine(
    engine: Engine, card: dict[str, object], config: ServerConfig, listener: socket.socket
) -> None:
    layout, (address, port) = engine.layout, listener.getsockname()[:2]
    say(f"Starting the engine, with {layout.rows} rows and {layout.pages:,} pages.")
    engine.warm_up()
    server = DrainingServer(create_app(engine, card, replace(config, host=address)), config)
    if not is_loopback(address) and not config.api_key:
        say(f"Warning: anyone who can reach {address} can use this model. Set {KEY_VARIABLE}.")
    listener.listen()
    host = f"[{config.host}]" if ":" in config.host else config.host
    with server.capture_signals():  # from before the address is out
        say(f"Chat at http://{host}:{port}/ (Ctrl-C stops it)")
        server.run([listener])


class DrainingServer(uvicorn.Server):
    """Stops listening at a signal, and lets open requests finish or tells them that they won't."""

    def __init__(self, app: FastAPI, config: ServerConfig) -> None:
        self._worker, self._seconds = app.state.worker, config.drain_seconds
        self._is_hurried = False
        super().__init__(uvicorn.Config(app, log_level="error", ws="none"))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would cancel the requests with a traceback each, and raise the signal again.
        self._is_hurried, self.should_exit = self.should_exit and sig == signal.SIGINT, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            say(f"Open requests ({count}) get {self._seconds:g} s to finish. Ctrl-C ends them now.")
        deadline = asyncio.create_task(self._end_requests_in_time())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests_in_time(self) -> None:
        end = time.monotonic() + self._seconds
        while time.monotonic() < end and not self._is_hurried:
            await asyncio.sleep(0.05)
        self._worker.close(Failure(503, "The server is shutting down.", "shutting_down"))
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def bind(host: str, port: int, any_port: bool = False) -> socket.socket:
    """Before the model loads, so that a port that is taken is reported at once."""
    # With IPPROTO_TCP named, asyncio turns off Nagle's delay, which would hold back tokens.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        if any_port and port:
            say(f"Port {port} is taken, so the page gets another.")
            return bind(host, 0)
        raise UserError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    return listener
