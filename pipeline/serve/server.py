"""Checks the settings, starts what the endpoint needs, and serves until a signal comes."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from types import FrameType

import uvicorn
from fastapi import FastAPI

from pipeline.base.errors import UsageError
from pipeline.base.options import RulesSource
from pipeline.read.layout import Layout, check_layout
from pipeline.rules.files import load_rules, pack_rules
from pipeline.serve.app import app_of
from pipeline.serve.comparers import Comparers, Settings
from pipeline.serve.connections import SECONDS_FOR_HEADERS, Connection
from pipeline.serve.payment import Offer, Seller
from pipeline.serve.schemas import ROUTE, openapi, request_schema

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
