"""The routes, and the status that each outcome gets."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from x402.http.utils import encode_payment_required_header, encode_payment_response_header
from x402.schemas import SettleResponse

from pipeline.serve.comparers import Comparers
from pipeline.serve.facilitator import RefusedError
from pipeline.serve.payment import MalformedPaymentError, Seller
from pipeline.serve.schemas import ROUTE, Schema
from pipeline.support.errors import RecordError, TransientError, TwindiffError, where_it_arose
from pipeline.syntax.json_text import to_json

MAX_BODY_BYTES = 4 << 20
MOST_AT_ONCE = 64
MOST_BYTES_HELD = 64 << 20
"""In the bodies that arrive or wait, and the answers that are not yet read, together."""
_PIECE_BYTES = 64 << 10
"""An answer is sent in such pieces. What fits in one always finds room."""
SECONDS_FOR_A_BODY, _SECONDS_TO_LINGER = 30, 2
_JSON = "application/json"

_log = logging.getLogger(__name__)


class _NotTakenError(Exception):
    """Takes a status, a reason and a message."""


def app_of(comparers: Comparers, seller: Seller | None, openapi: Schema) -> FastAPI:
    # The schema is our own, as no route lets FastAPI read a body: it would round the numbers.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    methods = ["POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"] if seller else ["POST"]
    app.routes.append(Route(ROUTE, _Endpoint(comparers, seller), methods=methods))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/openapi.json")
    async def schemas() -> Response:
        return JSONResponse(openapi)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        message = f"send POST {ROUTE}, GET /health or GET /openapi.json, with no / at the end"
        response = _error(error.status_code, "no_such_route", message)
        response.headers.update(error.headers or {})
        return response

    return app


class _Endpoint:
    def __init__(self, comparers: Comparers, seller: Seller | None) -> None:
        self._comparers, self._seller = comparers, seller
        self._in_flight = 0
        self._held: dict[Request, int] = {}
        """The size of each request's body so far, and then that of its answer."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.is_read = False
        try:
            response = await self._response(request)
            self._held[request] = len(response.body)
            await _send(response, request, send)
        finally:
            self._held.pop(request, None)

    async def _response(self, request: Request) -> Response:
        try:
            with self._room():
                if self._seller:
                    return await self._sold(request, self._seller)
                return Response(await self._answer(request), media_type=_JSON)
        except RecordError as fault:
            return _error(400, fault.reason, fault.message)
        except _NotTakenError as refusal:
            return _error(*refusal.args)
        except MalformedPaymentError:
            return _error(400, "invalid_payment", "the header is not an x402 payment in base64")
        except ClientDisconnect:
            return Response(status_code=400)
        except TransientError as error:
            _log.warning("%s", error)
            return _error(503, "unavailable", "nothing was charged; try again shortly")
        except Exception as error:
            _log.error("%s", error if isinstance(error, TwindiffError) else where_it_arose(error))
            return _error(500, "internal_error", "the server has failed, and has logged where")

    @contextmanager
    def _room(self) -> Iterator[None]:
        if self._in_flight >= MOST_AT_ONCE:
            raise _NotTakenError(503, "busy", f"{MOST_AT_ONCE} requests are in flight already")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def _hold(self, request: Request, size: int) -> None:
        self._held[request] = size
        if size > _PIECE_BYTES and sum(self._held.values()) > MOST_BYTES_HELD:
            message = f"the requests in flight hold {MOST_BYTES_HELD >> 20} MiB already"
            raise _NotTakenError(503, "busy", message)

    async def _sold(self, request: Request, seller: Seller) -> Response:
        async def work() -> bytes:
            answer = await self._answer(request)
            # A caller who has given up meanwhile must not be charged.
            if await request.is_disconnected():
                raise ClientDisconnect
            return answer

        payment = request.headers.get("payment-signature") or request.headers.get("payment")
        try:
            answer, receipt = await seller.sell(payment if request.method == "POST" else None, work)
        except RefusedError as why:
            terms = seller.demand(str(request.url.replace(query="")), str(why))
            headers = {"PAYMENT-REQUIRED": encode_payment_required_header(terms)}
            headers |= _payment_response(why.settlement)
            return Response(terms.model_dump_json(exclude_none=True), 402, headers, _JSON)
        return Response(answer, headers=_payment_response(receipt), media_type=_JSON)

    async def _answer(self, request: Request) -> bytes:
        answer = await self._comparers.answer(await self._body_of(request))
        self._hold(request, len(answer))
        return answer

    async def _body_of(self, request: Request) -> bytes:
        too_large = 413, "too_large", f"the body is over {MAX_BODY_BYTES >> 20} MiB"
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _NotTakenError(*too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise _NotTakenError(*too_large)
                    self._hold(request, len(body))
        except TimeoutError:
            message = f"the body took over {SECONDS_FOR_A_BODY} s to arrive"
            raise _NotTakenError(408, "too_slow", message) from None
        request.state.is_read = True
        return bytes(body)


async def _send(response: Response, request: Request, send: Send) -> None:
    """Each piece waits until the caller has taken the last, so no copy of the answer piles up."""
    head = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **head})
    for start in range(0, len(response.body), _PIECE_BYTES):
        piece = response.body[start : start + _PIECE_BYTES]
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    if not request.state.is_read:
        # Closing on a caller who is still sending would reset the connection, and lose the refusal.
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_LINGER):
                while (await request.receive()).get("more_body"):
                    pass
    await send({"type": "http.response.body"})


def _payment_response(settlement: SettleResponse | None) -> dict[str, str]:
    return {"PAYMENT-RESPONSE": encode_payment_response_header(settlement)} if settlement else {}


def _error(status: int, reason: str, message: str) -> Response:
    body = to_json({"error": {"reason": reason, "message": message}})
    headers = {503: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(status)
    return Response(body, status, headers, _JSON)
