"""Drops callers who hold a connection for nothing.

uvicorn has no time limit for a request's headers, nor for a caller to read its answer. The limit
for a body is the route's, as that can answer 408.

Checks the settings, starts what the endpoint needs, and serves until a signal comes.
"""

import asyncio
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import AsyncExitStack
from types import FrameType

import uvicorn
from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pipeline.read.layout import Layout, check_layout
from pipeline.rules import RulesSource
from pipeline.rules.book import load_rules, pack_rules
from pipeline.serve.app import app_of
from pipeline.serve.comparers import Comparers, Settings
from pipeline.serve.payment import Offer, Seller
from pipeline.serve.schemas import ROUTE, openapi, request_schema
from pipeline.support.errors import UsageError

MOST_CONNECTIONS = 512
"""Well within the 1,024 open files that a process is usually allowed."""
SECONDS_FOR_HEADERS, SECONDS_TO_READ = 10, 30
_MOST_BYTES_AHEAD = 1 << 20
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Connection(H11Protocol):
    """It builds on h11, as uvicorn's other parser has no limit on the size of headers."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So an answer has ended only once the kernel has all of it.
        transport.set_write_buffer_limits(high=0)
        self._routes, self.app = self.app, self._answer_in_time
        self._drop_in(SECONDS_FOR_HEADERS)
        if len(self.connections) > MOST_CONNECTIONS:
            self._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop_in(None)
        # As a cycle, the connection would keep its buffers until garbage is next collected.
        self.app = self._routes
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Requests may be sent ahead of their turn, and uvicorn takes in more with each answer.
        if len(self.conn.trailing_data[0]) > _MOST_BYTES_AHEAD:
            self._drop()

    async def _answer_in_time(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            is_start = message["type"] == "http.response.start"
            if is_start:
                self._drop_in(SECONDS_TO_READ)
            await send(message)
            if not is_start and not message.get("more_body"):
                self._drop_in(SECONDS_FOR_HEADERS)

        self._drop_in(None)
        await self._routes(scope, receive, send_in_time)

    def _drop_in(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        if seconds and self in self.connections:
            self._deadline = self.loop.call_later(seconds, self._drop)

    def _drop(self) -> None:
        if self.transport.get_write_buffer_size():
            # Else the kernel would go on offering its part of the answer, for minutes.
            unread = self.transport.get_extra_info("socket")
            unread.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()


_SECONDS_TO_FINISH = 300
"""A facilitator that never ends its reply would else keep the server from stopping."""
_SEND_BUFFER_BYTES = 256 << 10


def serve(
    address: tuple[str, int],
    rules: RulesSource,
    layout: Layout,
    workers: int,
    offer: Offer | None,
    announce: Callable[[str], None],
) -> None:
    """`announce` gets the endpoint's URL once it answers. Requests in flight are finished."""
    check_layout(layout, has_feeds=False)
    settings = Settings(pack_rules(load_rules(rules, layout.labels)), layout)
    seller = Seller(offer, request_schema(layout)) if offer else None

    async def run() -> None:
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(_bound(*address))
            if seller:
                stack.push_async_callback(seller.facilitator.close)
                await seller.facilitator.require(seller.terms)
            comparers = await stack.enter_async_context(Comparers(settings, workers))
            server = _Server(app_of(comparers, seller, openapi(layout, is_paid=bool(seller))))
            host, port = listener.getsockname()[:2]
            announce(f"http://{f'[{host}]' if ':' in host else host}:{port}{ROUTE}")
            await server.serve([listener])

    asyncio.run(run())


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # It would hold whatever callers put into URLs.
            timeout_keep_alive=SECONDS_FOR_HEADERS,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        super().__init__(config)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self.handle_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C must not cut off a buyer whose payment is being settled."""
        self.should_exit = True


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}") from None
    # Its connections inherit these. Without the first, a body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would else hold megabytes for each caller who does not read.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener
