"""Loads a run and serves it until it is stopped."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from nanochat_jax.config import Device, Dtype, require
from nanochat_jax.console import say
from nanochat_jax.errors import UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.trained import load
from nanochat_jax.runs import DESCRIPTION, Run
from nanochat_jax.server.app import create_app

ROWS = 8


def serve(
    run: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: Device = "auto",
    dtype: Dtype = "auto",
    any_port: bool = False,
    architecture: Path | None = None,
) -> None:
    """With `any_port`, a port that is taken gives way to a free one."""
    with _bind(host, port, any_port) as listener:
        app = app_for(run, device, dtype, architecture)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            say(f"Warning: anyone who can reach {address} can use this model. There is no key.")
        listener.listen()
        say(f"Chat at http://{f'[{host}]' if ':' in host else host}:{port}/ (Ctrl-C stops it)")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        with contextlib.suppress(KeyboardInterrupt):  # the usual way to end it
            uvicorn.Server(config).run([listener])


def app_for(
    folder: Path, device: Device = "auto", dtype: Dtype = "auto", architecture: Path | None = None
) -> FastAPI:
    run, engine = Run.open(folder), Engine(load(folder, device, dtype, architecture), ROWS)
    engine.warm_up()
    card = {
        "id": folder.resolve().name,
        "created": int((folder / DESCRIPTION).stat().st_mtime),
        "context": run.model.context,
        "base": run.is_base,
        "synthetic": run.is_synthetic,
    }
    return create_app(engine, card)


def _bind(host: str, port: int, any_port: bool) -> socket.socket:
    """Before the model loads, so that a port that is taken is reported at once."""
    require(0 <= port < 2**16, f"--port must be from 0 to 65535, not {port}.")
    # With IPPROTO_TCP named, asyncio turns off Nagle's delay, which would hold back tokens.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        if any_port and port:
            say(f"Port {port} is taken, so the page gets another.")
            return _bind(host, 0, any_port)
        raise UserError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    return listener
