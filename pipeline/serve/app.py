"""The endpoint's routes, the limits on a request, and the HTTP status of each outcome."""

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

from pipeline.serve.comparers import ComparerPool
from pipeline.serve.facilitator import RefusedError
from pipeline.serve.payment import MalformedPaymentError, Seller
from pipeline.serve.schemas import ROUTE, Schema
from pipeline.support.errors import RecordError, TransientError, TwindiffError, locate_error
from pipeline.syntax.json_text import to_json

MAX_BODY_BYTES = 4 << 20
MAX_IN_FLIGHT = 64
MAX_BYTES_HELD = 64 << 20
"""The limit on all request bodies and unread answers in memory, together."""
_CHUNK_BYTES = 64 << 10
"""An answer is sent in chunks of this size. What fits in one is exempt from the limit above."""
SECONDS_FOR_A_BODY, _SECONDS_TO_LINGER = 30, 2
_JSON = "application/json"

_log = logging.getLogger(__name__)


class _HttpError(Exception):
    """A request is refused. The arguments are an HTTP status, a reason and a message."""


def make_app(comparers: ComparerPool, seller: Seller | None, openapi: Schema) -> FastAPI:
    # FastAPI would round a body's numbers, so no route lets it read one, and we write the schema.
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
        response = _error_response(error.status_code, "no_such_route", message)
        response.headers.update(error.headers or {})
        return response

    return app


class _Endpoint:
    def __init__(self, comparers: ComparerPool, seller: Seller | None) -> None:
        self._comparers, self._seller = comparers, seller
        self._in_flight = 0
        self._bytes_held: dict[Request, int] = {}
        """The size of each request's body so far, and then that of its answer."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.is_read = False
        try:
            response = await self._respond(request)
            self._bytes_held[request] = len(response.body)
            await _send_in_chunks(response, request, send)
        finally:
            self._bytes_held.pop(request, None)

    async def _respond(self, request: Request) -> Response:
        try:
            with self._count_in_flight():
                if self._seller:
                    return await self._sell_answer(request, self._seller)
                return Response(await self._answer(request), media_type=_JSON)
        except RecordError as error:
            return _error_response(400, error.reason, error.message)
        except _HttpError as error:
            return _error_response(*error.args)
        except MalformedPaymentError:
            message = "the header is not an x402 payment in base64"
            return _error_response(400, "invalid_payment", message)
        except ClientDisconnect:
            return Response(status_code=400)
        except TransientError as error:
            _log.warning("%s", error)
            return _error_response(503, "unavailable", "nothing was charged; try again shortly")
        except Exception as error:
            _log.error("%s", error if isinstance(error, TwindiffError) else locate_error(error))
            message = "the server has failed, and has logged where"
            return _error_response(500, "internal_error", message)

    @contextmanager
    def _count_in_flight(self) -> Iterator[None]:
        if self._in_flight >= MAX_IN_FLIGHT:
            raise _HttpError(503, "busy", f"{MAX_IN_FLIGHT} requests are in flight already")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def _reserve_bytes(self, request: Request, size: int) -> None:
        self._bytes_held[request] = size
        if size > _CHUNK_BYTES and sum(self._bytes_held.values()) > MAX_BYTES_HELD:
            message = f"the requests in flight hold {MAX_BYTES_HELD >> 20} MiB already"
            raise _HttpError(503, "busy", message)

    async def _sell_answer(self, request: Request, seller: Seller) -> Response:
        async def work() -> bytes:
            answer = await self._answer(request)
            # A caller who has given up meanwhile must not be charged.
            if await request.is_disconnected():
                raise ClientDisconnect
            return answer

        payment = request.headers.get("payment-signature") or request.headers.get("payment")
        try:
            answer, receipt = await seller.sell(payment if request.method == "POST" else None, work)
        except RefusedError as refusal:
            terms = seller.payment_required(str(request.url.replace(query="")), str(refusal))
            headers = {"PAYMENT-REQUIRED": encode_payment_required_header(terms)}
            headers |= _settlement_header(refusal.settlement)
            return Response(terms.model_dump_json(exclude_none=True), 402, headers, _JSON)
        return Response(answer, headers=_settlement_header(receipt), media_type=_JSON)

    async def _answer(self, request: Request) -> bytes:
        answer = await self._comparers.answer(await self._read_body(request))
        self._reserve_bytes(request, len(answer))
        return answer

    async def _read_body(self, request: Request) -> bytes:
        too_large = 413, "too_large", f"the body is over {MAX_BODY_BYTES >> 20} MiB"
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _HttpError(*too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise _HttpError(*too_large)
                    self._reserve_bytes(request, len(body))
        except TimeoutError:
            message = f"the body took over {SECONDS_FOR_A_BODY} s to arrive"
            raise _HttpError(408, "too_slow", message) from None
        request.state.is_read = True
        return bytes(body)


async def _send_in_chunks(response: Response, request: Request, send: Send) -> None:
    """Sends a chunk once the caller has taken the last, so that no copy of the answer piles up."""
    head = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **head})
    for start in range(0, len(response.body), _CHUNK_BYTES):
        chunk = response.body[start : start + _CHUNK_BYTES]
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    if not request.state.is_read:
        # Closing on a caller who is still sending would reset the connection, and lose the refusal.
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_LINGER):
                while (await request.receive()).get("more_body"):
                    pass
    await send({"type": "http.response.body"})


def _settlement_header(settlement: SettleResponse | None) -> dict[str, str]:
    return {"PAYMENT-RESPONSE": encode_payment_response_header(settlement)} if settlement else {}


def _error_response(status: int, reason: str, message: str) -> Response:
    body = to_json({"error": {"reason": reason, "message": message}})
    headers = {503: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(status)
    return Response(body, status, headers, _JSON)
