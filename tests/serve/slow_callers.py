"""Callers who send slowly or never read, and what they cost the endpoint."""

import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from pipeline.serve.app import MAX_BODY_BYTES
from pipeline.serve.schemas import ROUTE
from tests.serve.support import with_long_rows

CALLERS = 200


def post(route, length, body):
    return f"POST {route} HTTP/1.1\r\nHost: t\r\nContent-Length: {length}\r\n\r\n".encode() + body


LARGE_ANSWER = json.dumps(with_long_rows(2600)).encode()
KINDS = {
    "sends nothing": (b"", b""),
    "drips its headers": (f"POST {ROUTE} HTTP/1.1\r\nHost: ".encode(), b"x"),
    "drips the end of 4 MiB": (post(ROUTE, MAX_BODY_BYTES, bytes(MAX_BODY_BYTES - 999)), b" "),
    "drips after a refusal": (post("/nowhere", 999, b""), b" "),
    "never reads 7 MiB": (post(ROUTE, len(LARGE_ANSWER), LARGE_ANSWER), b""),
    "asks on and never reads": (b"GET /openapi.json HTTP/1.1\r\nHost: t\r\n\r\n" * 1000, b""),
}
"""What each sends at once, and what twice a second."""


class Outcome(NamedTuple):
    seconds: Counter
    """By kind: until the server had closed the last such connection."""
    mib_before: int
    mib_at_most: int
    """Of the server's own process, which holds the connections."""


def besiege(server, kinds):
    """Takes names of `KINDS`, among which it shares the callers. Returns once all are dropped."""
    process, seconds = psutil.Process(server.process.pid), Counter()
    before = most = process.memory_info().rss
    with ExitStack() as stack, ThreadPoolExecutor(CALLERS) as pool:
        callers, start = {}, time.monotonic()
        for number in range(CALLERS):
            address, kind = ("127.0.0.1", server.client.base_url.port), kinds[number % len(kinds)]
            caller = stack.enter_context(socket.create_connection(address, 120))
            callers[caller.getsockname()[1]] = (
                kind,
                caller,
                pool.submit(caller.sendall, KINDS[kind][0]),
            )
        while callers:
            time.sleep(0.5)
            assert time.monotonic() - start < 180, "the server holds on to a caller"
            most = max(most, process.memory_info().rss)
            held = {one.raddr.port for one in process.net_connections() if one.raddr}
            for port, (kind, caller, first) in list(callers.items()):
                if port not in held:
                    seconds[kind] = time.monotonic() - start
                    del callers[port]
                elif first.done() and KINDS[kind][1]:
                    with suppress(ConnectionError):
                        caller.send(KINDS[kind][1])
    return Outcome(seconds, before >> 20, most >> 20)
