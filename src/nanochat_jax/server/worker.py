"""Runs the engine on a thread of its own, and streams its outputs to the event loop."""

import asyncio
import queue
import threading
import traceback
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from nanochat_jax.config import Sampling
from nanochat_jax.inference.engine import Engine, Output


class EngineFailed(Exception):
    """A step failed. Its requests are lost, and the server goes on."""


@dataclass
class _Ticket:
    deliver: Callable[[Output | None], object]  # None reports a failure
    request: int = -1


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tickets: dict[int, _Ticket] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    async def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Output, None]:
        """The outputs for a checked prompt. Closing the generator cancels the request."""
        loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        ticket = _Ticket(lambda output: loop.call_soon_threadsafe(outputs.put_nowait, output))

        def add() -> None:
            ticket.request = self.engine.add(prompt, sampling)
            self._tickets[ticket.request] = ticket

        self._commands.put(add)
        try:
            while output := await outputs.get():
                yield output
                if output.finish_reason:
                    return
            raise EngineFailed("The model failed on this request. The server's log says why.")
        finally:
            self._commands.put(lambda: self._forget(ticket.request))

    def _run(self) -> None:
        while True:
            while not (self.engine.busy and self._commands.empty()):
                command = self._commands.get()
                if command is None:
                    return
                command()
            try:
                for output in self.engine.step():
                    self._tickets[output.request].deliver(output)
            except Exception:
                traceback.print_exc()
                for request, ticket in list(self._tickets.items()):
                    ticket.deliver(None)
                    self._forget(request)

    def _forget(self, request: int) -> None:
        self.engine.cancel(request)
        self._tickets.pop(request, None)
