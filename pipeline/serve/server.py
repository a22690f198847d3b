"""Checks the settings, starts what the endpoint needs, and serves until a signal comes."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack

import uvicorn

from pipeline.base.errors import UsageError
from pipeline.base.options import RulesSource
from pipeline.read.layout import Layout, check_layout
from pipeline.rules.files import load_rules, rules_to_json
from pipeline.serve.app import app_of
from pipeline.serve.comparers import Comparers, Settings
from pipeline.serve.payment import Offer, Seller
from pipeline.serve.schemas import ROUTE, openapi, request_schema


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
    settings = Settings(rules_to_json(load_rules(rules, layout.labels)), layout)
    seller = Seller(offer, request_schema(layout)) if offer else None

    async def run() -> None:
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(_bound(*address))
            if seller:
                stack.push_async_callback(seller.facilitator.close)
                await seller.facilitator.require(seller.terms)
            comparers = await stack.enter_async_context(Comparers(settings, workers))
            app = app_of(comparers, seller, openapi(layout, is_paid=bool(seller)))
            # h11 limits the size of headers. An access log would hold what callers put into URLs.
            config = uvicorn.Config(
                app, http="h11", lifespan="off", ws="none", log_config=None, access_log=False
            )
            host, port = listener.getsockname()[:2]
            announce(f"http://{f'[{host}]' if ':' in host else host}:{port}{ROUTE}")
            await uvicorn.Server(config).serve([listener])

    asyncio.run(run())


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen on {host}, port {port}: {error}") from None
    # Its connections inherit this. Without it, each body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
