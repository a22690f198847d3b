"""Drops callers who hold a connection for nothing.

uvicorn has no time limit for a request's headers, nor for a caller to read its answer. The limit
for a body is the route's, as that can answer 408.
"""

import asyncio
import socket
import struct

from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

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
