"""The server under 32 streaming clients, beside its engine alone, and then a long, rough load.

python benchmarks/server.py [--requests 2000]
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import sys
import time
import urllib.request
from collections import Counter
from statistics import median
from typing import NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from shapes import NEW_TOKENS, PROMPT_TOKENS, TOP_K, endless_model, random_prompt

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.config.commands import ServerConfig
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.runtime.console import aligned
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.server.app import bind, serve_engine

CLIENTS = 32
REQUESTS_A_ROUND = 4 * CLIENTS


class Reply(NamedTuple):
    ending: str
    first_token_seconds: float
    tokens: int


def serve(listener: socket.socket) -> None:
    select_devices()
    engine = Engine(endless_model("middle"), EngineConfig())
    serve_engine(engine, {"id": "benchmark"}, ServerConfig(), listener)


async def ask(port: int, prompt: list[int], leave_after: int | None) -> Reply:
    """A bare client, since it shares the server's cores. HTTP/1.0 makes a stream plain lines."""
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "top_k": TOP_K, "stream": True}
    content = json.dumps(body | {"stream_options": {"include_usage": True}})
    head = f"Content-Type: application/json\r\nContent-Length: {len(content)}"
    start, first, words, tokens = time.perf_counter(), 0.0, 0, 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/completions HTTP/1.0\r\n{head}\r\n\r\n{content}".encode())
    ending = f"status {int((await reader.readline()).split()[1])}"
    async for line in reader:
        if not line.startswith(b"data: {"):
            continue
        event, first = json.loads(line[6:]), first or time.perf_counter() - start
        if "error" in event:
            ending = event["error"]["code"]
        elif event["usage"]:
            ending, tokens = "finished", event["usage"]["completion_tokens"]
        else:
            words += len(event["choices"][0]["text"].split())
        if leave_after and words >= leave_after:
            ending = "dropped"
            break
    writer.transport.abort()
    return Reply(ending, first, tokens)


async def load(port: int, asks: list[tuple[list[int], int | None]]) -> list[Reply]:
    queue = iter(asks)

    async def client() -> list[Reply]:
        return [await ask(port, *one) for one in queue]

    by_client = await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [reply for replies in by_client for reply in replies]


def metrics(port: int) -> dict[str, float]:
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    families = text_string_to_metric_families(
        fetch(f"http://127.0.0.1:{port}/metrics").read().decode()
    )
    return {sample.name: sample.value for family in families for sample in family.samples}


def main(port: int, rounds: int, requests: int) -> bool:
    model, rng = endless_model("middle"), np.random.default_rng(0)
    engine, sampling = Engine(model, EngineConfig()), Sampling(1, TOP_K, max_tokens=NEW_TOKENS)
    engine.warm_up()
    metrics(port)  # waits for the server
    alone, served, waits = [], [], []
    for _ in range(rounds):
        prompts = [random_prompt(model, PROMPT_TOKENS, rng) for _ in range(REQUESTS_A_ROUND)]
        start = time.perf_counter()
        tokens = sum(len(reply.ids) for reply in complete(engine, prompts, sampling))
        alone.append(tokens / (time.perf_counter() - start))
        start = time.perf_counter()
        replies = asyncio.run(load(port, [(prompt, None) for prompt in prompts]))
        served.append(sum(reply.tokens for reply in replies) / (time.perf_counter() - start))
        waits += [reply.first_token_seconds for reply in replies]
    shares, (middle, worst) = np.divide(served, alone), 1000 * np.percentile(waits, [50, 99])
    print(f"Tokens/s: {median(alone):,.0f} by the engine alone, {median(served):,.0f} over HTTP.")
    print(f"That is {median(shares):.0%}, from {shares.min():.0%} to {shares.max():.0%}.")
    print(f"The first token took {middle:.0f} ms at the median, {worst:.0f} ms at the 99th.")

    endings: Counter[str] = Counter()
    table = [["requests", "server's memory, MB", "pages still held"]]
    for part in np.array_split(np.arange(requests), 8):
        asks = [
            (
                random_prompt(model, rng.integers(8, 65), rng),
                None if number % 5 else int(rng.integers(1, NEW_TOKENS * 3 // 4)),
            )
            for number in part
        ]
        endings.update(reply.ending for reply in asyncio.run(load(port, asks)))
        time.sleep(0.5)
        now = metrics(port)
        megabytes = now.get("process_resident_memory_bytes", np.nan) / 1e6  # only on Linux
        table.append([f"{endings.total()}", f"{megabytes:.1f}", f"{now['nanochat_pages_used']:g}"])
    print(aligned(table), dict(endings), sep="\n")
    return set(endings) <= {"finished", "dropped"} and not now["nanochat_pages_used"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=2000)
    flags = parser.parse_args()
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        server = multiprocessing.get_context("spawn").Process(target=serve, args=[listener])
        server.start()
        try:
            select_devices()
            sys.exit(not main(listener.getsockname()[1], flags.rounds, flags.requests))
        finally:
            server.terminate()
