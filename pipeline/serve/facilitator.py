"""The headers by which a facilitator knows us: a fixed token, or the seller's own function.

A function's errors may quote a key, so only their type and their place are told.

The service that checks payments and settles them on the chain, and what its replies mean.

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

from pipeline.support.errors import TransientError, UsageError, where_it_arose

Step = Literal["supported", "verify", "settle"]

_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]*$")]
_BY_STEP = TypeAdapter(dict[Step | Literal["list", "bazaar"], dict[_Name, _Value]])


class Credentials:
    def __init__(self, token: str, function: str | None) -> None:
        """`function` is a name such as `auth:headers`. It is tried once, to fail at the start."""
        if not re.fullmatch("[!-~]*", token):
            raise UsageError("TWINDIFF_FACILITATOR_TOKEN has a blank, or a character beyond ASCII")
        self._bearer = {"authorization": f"Bearer {token}"} if token else {}
        self._create_headers = dict if function is None else _imported(function)
        try:
            self.headers("supported")
        except TransientError as error:
            raise UsageError(str(error)) from error.__cause__

    def headers(self, step: Step) -> dict[str, str]:
        """Calls the function anew each time, as a signed token may be good for one call only."""
        try:
            given = self._create_headers()
        except (Exception, SystemExit) as error:
            raise TransientError(f"--facilitator-auth raised {where_it_arose(error)}") from error
        try:
            steps = _BY_STEP.validate_python(vars(given) if type(given) is AuthHeaders else given)
        except ValidationError:
            raise TransientError(
                "the function of --facilitator-auth has to return headers, in strings of ASCII, for"
                ' each call: {"verify": {"Authorization": "..."}, "settle": ..., "supported": ...}'
            ) from None
        # To the `x402` package, `list` is the older name of `supported`.
        headers = steps.get(step, steps.get("list", {}) if step == "supported" else {})
        return self._bearer | {name.lower(): value for name, value in headers.items()}


def _imported(name: str) -> Callable[[], object]:
    if not re.fullmatch(r"\w[\w.]*:\w[\w.]*", name) or ".py:" in name:
        raise UsageError("--facilitator-auth takes MODULE:FUNCTION, as auth:headers for auth.py")
    # Only for now, or the workers would import from the current folder too.
    sys.path.insert(0, folder := os.getcwd())
    try:
        function: Callable[[], object] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        is_about_names = isinstance(error, ImportError | AttributeError | SyntaxError)
        cause = error if is_about_names else where_it_arose(error)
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


_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_WITH_A_VERDICT, _NOT_LET_IN = (200, 400, 402), (401, 403)
_SHORTEST_SECRET = 8
_CODE = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_HASH = re.compile(r"0x[0-9a-fA-F]{64}")

# Each facilitator has codes of its own, which are made of the same words.
_UNCONFIRMED = re.compile("pending|confirmation|receipt")
"""A transaction was sent, and its fate is not known."""
_CLEAR_REFUSAL = re.compile(
    "insufficient|already_used|signature|valid_(before|after)|expired|mismatch"
    "|revert|transaction_(failed|state)|failed_onchain"
)
"""The payment is no good, or the chain has turned it down. No money has moved."""

_log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The payment is no good. The message is for the caller, and so is a failed settlement."""

    def __init__(self, message: str, settlement: SettleResponse | None = None) -> None:
        super().__init__(message)
        self.settlement = settlement


class _NoReplyError(TransientError):
    """The request may have arrived."""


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
        return code if _CODE.fullmatch(code := self.text(name)) else None

    @property
    def trouble(self) -> str:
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

    async def require(self, terms: PaymentRequirements) -> None:
        """One that is down may come back, so that is only a warning."""
        try:
            reply = await self._ask("supported", timeout=5)
            kinds = SupportedResponse.model_validate(reply.members).kinds
        except (TransientError, ValueError) as error:
            trouble = error if isinstance(error, TransientError) else reply.trouble
            advice = "check --facilitator, and its token or --facilitator-auth"
            _log.warning("%s; payments get 503 until it works: %s", trouble, advice)
            return
        wanted = (2, terms.scheme, terms.network)
        if wanted not in ((kind.x402_version, kind.scheme, kind.network) for kind in kinds):
            raise UsageError(f"the facilitator takes no exact x402 v2 payments on {terms.network}")

    async def verify(self, payment: PaymentPayload, terms: PaymentRequirements) -> None:
        """Raises `RefusedError`, or `TransientError` if there is no verdict."""
        reply = await self._ask("verify", json=_question(payment, terms))
        is_valid = reply.members.get("isValid")
        if is_valid is False and reply.status in _WITH_A_VERDICT:
            raise _refusal(reply.code("invalidReason"))
        if is_valid is not True or reply.status != 200:
            raise TransientError(reply.trouble)

    async def settle(
        self, payment: PaymentPayload, terms: PaymentRequirements
    ) -> SettleResponse | None:
        """Returns the receipt, or None if the money may have moved. Raises if it surely has not."""
        try:
            outcome = _settlement(await self._ask("settle", json=_question(payment, terms)), terms)
        except _NoReplyError as error:
            outcome = str(error)
        if isinstance(outcome, SettleResponse):
            return outcome
        _log.warning("an answer was given, and whether it was settled is not known: %s", outcome)
        return None

    async def _ask(self, step: Step, **options: Any) -> _Reply:
        # The seller's function may wait for a key store, which must not hold up other callers.
        signing = asyncio.to_thread(self._credentials.headers, step)
        try:
            headers = await asyncio.wait_for(signing, self._seconds)
        except TimeoutError:
            raise TransientError(f"--facilitator-auth took over {self._seconds} s") from None
        try:
            method = "GET" if step == "supported" else "POST"
            response = await self._http.request(method, step, headers=headers, **options)
        except httpx.HTTPError as error:
            kind = TransientError if isinstance(error, _NEVER_SENT) else _NoReplyError
            raise kind(f"the facilitator did not answer ({type(error).__name__})") from None
        try:
            body = response.json()
        except ValueError:
            body = None
        words = " ".join(headers.values()).split()
        secrets = [word for word in words if len(word) >= _SHORTEST_SECRET]
        return _Reply(response.status_code, body if isinstance(body, dict) else {}, secrets)


def _settlement(reply: _Reply, terms: PaymentRequirements) -> SettleResponse | str:
    """Returns the receipt, or why it is not known whether the buyer has paid. Raises if not."""
    if reply.status in _NOT_LET_IN:
        raise TransientError(reply.trouble)
    success, transaction = reply.members.get("success"), reply.text("transaction")
    if success is True and reply.status == 200:
        payer = reply.text("payer") or None
        return SettleResponse(
            success=True, transaction=transaction, network=terms.network, payer=payer
        )
    reason, hash_ = reply.code("errorReason"), transaction if _HASH.fullmatch(transaction) else ""
    is_clear = _CLEAR_REFUSAL.search(reason or "")
    # Some write 0x or 0x00… where there is no transaction.
    if _UNCONFIRMED.search(reason or "") or (transaction.strip("0x") and not is_clear):
        return f"{hash_ or 'the transaction'} is not confirmed ({reason or 'no reason'})"
    if success is False and (is_clear or reply.status in _WITH_A_VERDICT):
        failed = SettleResponse(
            success=False, error_reason=reason, transaction=hash_, network=terms.network
        )
        raise _refusal(reason, failed)
    if 300 <= reply.status < 500:
        raise TransientError(reply.trouble)
    return reply.trouble


def _question(payment: PaymentPayload, terms: PaymentRequirements) -> dict[str, Any]:
    """Verifying and settling take the same."""
    question = VerifyRequest(x402_version=2, payment_payload=payment, payment_requirements=terms)
    return question.model_dump(mode="json", exclude_none=True)


def _refusal(reason: str | None, settlement: SettleResponse | None = None) -> RefusedError:
    return RefusedError("the payment was refused" + (f": {reason}" if reason else ""), settlement)


def _is_a_base_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    is_reachable = url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16
    return bool(is_reachable) and not (url.query or url.fragment)
