"""Calls the facilitator: the service that verifies payments and settles them on the chain.

Its replies may quote our token or a payment, so only a reason's code and a transaction's hash are
passed on. They are not read by the `x402` package, whose models require members that Coinbase's
facilitator leaves out.
"""

import asyncio
import inspect
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import httpx
from pydantic import StringConstraints, TypeAdapter, ValidationError
from x402.http import AuthHeaders
from x402.schemas import (
    PaymentPayload,
    PaymentRequirements,
    SettleResponse,
    SupportedResponse,
    VerifyRequest,
)

from pipeline.support.errors import TransientError, UsageError, locate_error

_Call = Literal["supported", "verify", "settle"]

_HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
_HeaderValue = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]*$")]
_HEADERS_BY_CALL = TypeAdapter(
    dict[_Call | Literal["list", "bazaar"], dict[_HeaderName, _HeaderValue]]
)

_NEVER_SENT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_VERDICT_STATUSES, _UNAUTHORIZED_STATUSES = (200, 400, 402), (401, 403)
_SECONDS_FOR_START_UP_CHECK = 5
_MIN_SECRET_LENGTH = 8
_REASON_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_TRANSACTION_HASH = re.compile(r"0x[0-9a-fA-F]{64}")

# Each facilitator has reason codes of its own, so these look for the words that they share.
_UNCONFIRMED = re.compile("pending|confirmation|receipt")
"""A transaction was sent, and its outcome is not known."""
_CLEAR_REFUSAL = re.compile(
    "insufficient|already_used|signature|valid_(before|after)|expired|mismatch"
    "|revert|transaction_(failed|state)|failed_onchain"
)
"""The payment is no good, or the chain has turned it down. No money has moved."""

_log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The payment is no good. The caller gets the message, and the failed settlement if any."""

    def __init__(self, message: str, settlement: SettleResponse | None = None) -> None:
        super().__init__(message)
        self.settlement = settlement


class _NoReplyError(TransientError):
    """The facilitator did not reply, but may have received the request."""


class Credentials:
    """The headers that identify us to a facilitator: a fixed token, or the seller's own function.

    The function's errors may quote a key, so only their type and source line are reported.
    """

    def __init__(self, token: str, function: str | None) -> None:
        """`function` is a name such as `auth:headers`. It is tried once, to fail at the start."""
        if not re.fullmatch("[!-~]*", token):
            raise UsageError("TWINDIFF_FACILITATOR_TOKEN has a blank, or a character beyond ASCII")
        self._bearer = {"authorization": f"Bearer {token}"} if token else {}
        self._create_headers = dict if function is None else _import_function(function)
        try:
            self.headers("supported")
        except TransientError as error:
            raise UsageError(str(error)) from error.__cause__

    def headers(self, call: _Call) -> dict[str, str]:
        """Calls the function anew each time, as a signed token may be good for one call only."""
        try:
            given = self._create_headers()
        except (Exception, SystemExit) as error:
            raise TransientError(f"--facilitator-auth raised {locate_error(error)}") from error
        try:
            as_dict = vars(given) if type(given) is AuthHeaders else given
            by_call = _HEADERS_BY_CALL.validate_python(as_dict)
        except ValidationError:
            raise TransientError(
                "the function of --facilitator-auth has to return headers, in strings of ASCII, for"
                ' each call: {"verify": {"Authorization": "..."}, "settle": ..., "supported": ...}'
            ) from None
        # To the `x402` package, `list` is the older name of `supported`.
        headers = by_call.get(call, by_call.get("list", {}) if call == "supported" else {})
        return self._bearer | {name.lower(): value for name, value in headers.items()}


def _import_function(name: str) -> Callable[[], object]:
    if not re.fullmatch(r"\w[\w.]*:\w[\w.]*", name) or ".py:" in name:
        raise UsageError("--facilitator-auth takes MODULE:FUNCTION, as auth:headers for auth.py")
    # The folder is removed again below, or the workers would import from it too.
    sys.path.insert(0, folder := os.getcwd())
    try:
        function: Callable[[], object] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        is_about_names = isinstance(error, ImportError | AttributeError | SyntaxError)
        cause = error if is_about_names else locate_error(error)
        raise UsageError(f"--facilitator-auth cannot load {name}: {cause}") from error
    finally:
        sys.path.remove(folder)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        raise UsageError(f"{name} has to be a function that takes no arguments") from None
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{name} has to be a plain function, not an async one")
    return function


class _Reply(NamedTuple):
    status: int
    members: dict[str, Any]
    """Empty if the body is no JSON object."""
    secrets: list[str]
    """The words of the headers that we sent."""

    def text(self, name: str) -> str:
        """Returns "" for a member that is absent, is no string, or quotes our credentials."""
        value = self.members.get(name)
        is_safe = isinstance(value, str) and not any(word in value for word in self.secrets)
        return str(value) if is_safe else ""

    def code(self, name: str) -> str | None:
        return code if _REASON_CODE.fullmatch(code := self.text(name)) else None

    @property
    def failure(self) -> str:
        if self.status == 200:
            return "the facilitator's answer is not x402"
        return f"the facilitator answered with the status {self.status}"


class Facilitator:
    def __init__(self, url: str, credentials: Credentials, seconds: float) -> None:
        if not _is_a_base_url(url):
            raise UsageError("--facilitator takes a URL with https:// or http://, and no query")
        self._http = httpx.AsyncClient(base_url=url, timeout=seconds)
        self._credentials, self._seconds = credentials, seconds

    async def close(self) -> None:
        await self._http.aclose()

    async def check_supports(self, terms: PaymentRequirements) -> None:
        """Fails if the facilitator does not take these terms. If it is down, only warns."""
        try:
            reply = await self._request("supported", timeout=_SECONDS_FOR_START_UP_CHECK)
            kinds = SupportedResponse.model_validate(reply.members).kinds
        except (TransientError, ValueError) as error:
            failure = error if isinstance(error, TransientError) else reply.failure
            advice = "check --facilitator, and its token or --facilitator-auth"
            _log.warning("%s; payments get 503 until it works: %s", failure, advice)
            return
        wanted = (2, terms.scheme, terms.network)
        if wanted not in ((kind.x402_version, kind.scheme, kind.network) for kind in kinds):
            raise UsageError(f"the facilitator takes no exact x402 v2 payments on {terms.network}")

    async def verify(self, payment: PaymentPayload, terms: PaymentRequirements) -> None:
        """Raises `RefusedError`, or `TransientError` if there is no verdict."""
        reply = await self._request("verify", json=_request_body(payment, terms))
        is_valid = reply.members.get("isValid")
        if is_valid is False and reply.status in _VERDICT_STATUSES:
            raise _refusal(reply.code("invalidReason"))
        if is_valid is not True or reply.status != 200:
            raise TransientError(reply.failure)

    async def settle(
        self, payment: PaymentPayload, terms: PaymentRequirements
    ) -> SettleResponse | None:
        """Returns the receipt, or None if it is unknown whether money moved. Raises if none did."""
        try:
            reply = await self._request("settle", json=_request_body(payment, terms))
            outcome = _read_settlement(reply, terms)
        except _NoReplyError as error:
            outcome = str(error)
        if isinstance(outcome, SettleResponse):
            return outcome
        _log.warning("an answer was given, and whether it was settled is not known: %s", outcome)
        return None

    async def _request(self, call: _Call, **options: Any) -> _Reply:
        # The seller's function may wait for a key store, which must not hold up other callers.
        signing = asyncio.to_thread(self._credentials.headers, call)
        try:
            headers = await asyncio.wait_for(signing, self._seconds)
        except TimeoutError:
            raise TransientError(f"--facilitator-auth took over {self._seconds} s") from None
        try:
            method = "GET" if call == "supported" else "POST"
            response = await self._http.request(method, call, headers=headers, **options)
        except httpx.HTTPError as error:
            error_type = TransientError if isinstance(error, _NEVER_SENT_ERRORS) else _NoReplyError
            raise error_type(f"the facilitator did not answer ({type(error).__name__})") from None
        try:
            body = response.json()
        except ValueError:
            body = None
        words = " ".join(headers.values()).split()
        secrets = [word for word in words if len(word) >= _MIN_SECRET_LENGTH]
        return _Reply(response.status_code, body if isinstance(body, dict) else {}, secrets)


def _read_settlement(reply: _Reply, terms: PaymentRequirements) -> SettleResponse | str:
    """Returns the receipt, or why it is unknown whether money moved. Raises if none did."""
    if reply.status in _UNAUTHORIZED_STATUSES:
        raise TransientError(reply.failure)
    success, transaction = reply.members.get("success"), reply.text("transaction")
    if success is True and reply.status == 200:
        payer = reply.text("payer") or None
        return SettleResponse(
            success=True, transaction=transaction, network=terms.network, payer=payer
        )
    reason = reply.code("errorReason")
    hash_ = transaction if _TRANSACTION_HASH.fullmatch(transaction) else ""
    is_clear = _CLEAR_REFUSAL.search(reason or "")
    # Some facilitators write 0x or 0x00… where there is no transaction.
    if _UNCONFIRMED.search(reason or "") or (transaction.strip("0x") and not is_clear):
        return f"{hash_ or 'the transaction'} is not confirmed ({reason or 'no reason'})"
    if success is False and (is_clear or reply.status in _VERDICT_STATUSES):
        failed = SettleResponse(
            success=False, error_reason=reason, transaction=hash_, network=terms.network
        )
        raise _refusal(reason, failed)
    if 300 <= reply.status < 500:
        raise TransientError(reply.failure)
    return reply.failure


def _request_body(payment: PaymentPayload, terms: PaymentRequirements) -> dict[str, Any]:
    body = VerifyRequest(x402_version=2, payment_payload=payment, payment_requirements=terms)
    return body.model_dump(mode="json", exclude_none=True)


def _refusal(reason: str | None, settlement: SettleResponse | None = None) -> RefusedError:
    return RefusedError("the payment was refused" + (f": {reason}" if reason else ""), settlement)


def _is_a_base_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    is_reachable = url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16
    return bool(is_reachable) and not (url.query or url.fragment)
