"""Streams completions from a server on this machine. It needs only the standard library."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import NamedTuple


class Streamed(NamedTuple):
    """When one stream started, gave its first event and ended, by `time.monotonic`, and its new tokens."""

    started: float
    first: float
    ended: float
    tokens: int


def stream_all(port: int, bodies: Sequence[dict[str, object]], at: float = 0) -> list[Streamed]:
    """Sends every request at the time `at`, each on a connection of its own, and reads them to their ends."""

    async def run() -> list[Streamed]:
        await asyncio.sleep(at - time.monotonic())
        return await asyncio.gather(*(_stream(port, body) for body in bodies))

    return asyncio.run(run())


async def _stream(port: int, body: dict[str, object]) -> Streamed:
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    started = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    headers = await reader.readuntil(b"\r\n\r\n")
    if b" 200 " not in headers.partition(b"\r\n")[0]:
        raise RuntimeError((headers + await reader.read(1000)).decode())
    chunks, first = [], 0.0
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
        first = first or time.monotonic()
    ended = time.monotonic()
    writer.close()
    last = json.loads(b"".join(chunks).split(b"\n\n")[-3].removeprefix(b"data: "))
    return Streamed(started, first, ended, last["usage"]["completion_tokens"])
