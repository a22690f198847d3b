"""Runs the HTTP server until a signal comes, and drops callers who hold a connection idle."""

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
from pipeline.rules.files import load_rules, pack_rules
from pipeline.serve.app import make_app
from pipeline.serve.comparers import ComparerPool, ComparerSettings
from pipeline.serve.payment import Offer, Seller
from pipeline.serve.schemas import ROUTE, openapi, request_schema
from pipeline.support.errors import UsageError

MAX_CONNECTIONS = 512
"""Well within the 1,024 open files that a process is usually allowed."""
_SECONDS_FOR_HEADERS, SECONDS_TO_READ = 10, 30
_MAX_PIPELINED_BYTES = 1 << 20
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SECONDS_TO_FINISH = 300
"""Without this limit, a facilitator that never ends its reply would keep the server running."""
_SEND_BUFFER_BYTES = 256 << 10


def serve(
    address: tuple[str, int],
    rules: RulesSource,
    layout: Layout,
    workers: int,
    offer: Offer | None,
    announce: Callable[[str], None],
) -> None:
    """Serves until a signal, then finishes the requests in flight. `announce` gets the URL."""
    check_layout(layout, has_feeds=False)
    settings = ComparerSettings(pack_rules(load_rules(rules, layout.labels)), layout)
    seller = Seller(offer, request_schema(layout)) if offer else None

    async def run() -> None:
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(_listen(*address))
            if seller:
                stack.push_async_callback(seller.facilitator.close)
                await seller.facilitator.check_supports(seller.terms)
            comparers = await stack.enter_async_context(ComparerPool(settings, workers))
            server = _Server(make_app(comparers, seller, openapi(layout, is_paid=bool(seller))))
            host, port = listener.getsockname()[:2]
            announce(f"http://{f'[{host}]' if ':' in host else host}:{port}{ROUTE}")
            await server.serve([listener])

    asyncio.run(run())


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            http=_TimedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # The log would hold whatever callers put into URLs.
            timeout_keep_alive=_SECONDS_FOR_HEADERS,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        super().__init__(config)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self.handle_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Always stops gracefully: a second Ctrl-C must not cut off a payment being settled."""
        self.should_exit = True


class _TimedConnection(H11Protocol):
    """A connection that is dropped if the caller is slow to send headers or to read an answer.

    uvicorn has no time limit for either. The limit for a body is in the route, which can answer
    408. This builds on h11, as uvicorn's other parser has no limit on the size of headers.
    """

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With no write buffer, an answer counts as sent only once the kernel has all of it.
        transport.set_write_buffer_limits(high=0)
        self._routes, self.app = self.app, self._answer_in_time
        self._set_deadline(_SECONDS_FOR_HEADERS)
        if len(self.connections) > MAX_CONNECTIONS:
            self._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_deadline(None)
        # Breaks a reference cycle, which would keep the buffers until garbage is next collected.
        self.app = self._routes
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # A caller may pipeline requests, and uvicorn buffers more of them with each answer.
        if len(self.conn.trailing_data[0]) > _MAX_PIPELINED_BYTES:
            self._drop()

    async def _answer_in_time(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            is_start = message["type"] == "http.response.start"
            if is_start:
                self._set_deadline(SECONDS_TO_READ)
            await send(message)
            if not is_start and not message.get("more_body"):
                self._set_deadline(_SECONDS_FOR_HEADERS)

        self._set_deadline(None)
        await self._routes(scope, receive, send_in_time)

    def _set_deadline(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        if seconds and self in self.connections:
            self._deadline = self.loop.call_later(seconds, self._drop)

    def _drop(self) -> None:
        if self.transport.get_write_buffer_size():
            # Without a reset, the kernel would keep trying to send the unread answer for minutes.
            raw_socket = self.transport.get_extra_info("socket")
            raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit both options. Without this one, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Without this one, the kernel holds megabytes for each caller who does not read.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener
