"""The service that checks payments and settles them on the chain, and what its replies mean.

Its replies may quote our token or a payment, so none reaches a caller or the log.
"""

import logging
import re
from collections.abc import Awaitable
from typing import TypeVar

import httpx
from pydantic import ValidationError
from x402.http import FacilitatorConfig, HTTPFacilitatorClient
from x402.mechanisms.evm import constants
from x402.schemas import (
    PaymentPayload,
    PaymentRequirements,
    SettleResponse,
    SupportedResponse,
    VerifyResponse,
)

from pipeline.base.errors import TransientError, UsageError

Verdict = TypeVar("Verdict", VerifyResponse, SettleResponse)

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_FAILURES = (httpx.HTTPError, ValueError)
_KNOWN_REASONS = {
    "insufficient_funds",
    *(reason for name, reason in vars(constants).items() if name.startswith("ERR_")),
}

_log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The payment is no good. The message is for the caller."""


class Facilitator:
    def __init__(self, url: str, token: str, seconds: float) -> None:
        if not _is_a_base_url(url):
            raise UsageError("--facilitator takes a URL with https:// or http://, and no query")
        if not re.fullmatch("[!-~]*", token):
            raise UsageError("TWINDIFF_FACILITATOR_TOKEN has a blank, or a character beyond ASCII")
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=seconds,
            event_hooks={"response": [_raise_for_status]},
        )
        self._client = HTTPFacilitatorClient(FacilitatorConfig(url=url, http_client=self._http))

    async def close(self) -> None:
        await self._http.aclose()

    async def require(self, terms: PaymentRequirements) -> None:
        """One that is down may come back, so that is only a warning."""
        try:
            reply = await self._http.get(f"{self._client.url}/supported", timeout=5)
            kinds = SupportedResponse.model_validate_json(reply.content).kinds
        except _FAILURES as error:
            advice = "check --facilitator and TWINDIFF_FACILITATOR_TOKEN"
            _log.warning("%s; payments get 503 until it works: %s", _trouble(error), advice)
            return
        wanted = (2, terms.scheme, terms.network)
        if wanted not in ((kind.x402_version, kind.scheme, kind.network) for kind in kinds):
            raise UsageError(f"the facilitator takes no exact x402 v2 payments on {terms.network}")

    async def verify(self, payment: PaymentPayload, terms: PaymentRequirements) -> None:
        """Raises `RefusedError`, or `TransientError` if there is no verdict."""
        try:
            verdict = await _verdict(self._client.verify(payment, terms), VerifyResponse)
        except _FAILURES as error:
            raise TransientError(_trouble(error)) from None
        if not verdict.is_valid:
            raise _refusal(verdict.invalid_reason)

    async def settle(
        self, payment: PaymentPayload, terms: PaymentRequirements
    ) -> SettleResponse | None:
        """Returns the receipt, or None if the money may have moved. Raises if it surely has not."""
        try:
            verdict = await _verdict(self._client.settle(payment, terms), SettleResponse)
        except _FAILURES as error:
            is_turned_away = isinstance(error, httpx.HTTPStatusError) and (
                not error.response.is_server_error
            )
            if is_turned_away or isinstance(error, _NEVER_SENT):
                raise TransientError(_trouble(error)) from None
            trouble = _trouble(error)
        else:
            if verdict.success:
                wanted = {"success", "transaction", "network", "payer"}
                return SettleResponse(**verdict.model_dump(include=wanted, by_alias=False))
            if verdict.error_reason != constants.ERR_SETTLEMENT_PENDING:
                raise _refusal(verdict.error_reason)
            trouble = "the transaction is pending"
        _log.warning("an answer was given, and whether it was settled is not known: %s", trouble)
        return None


def _is_a_base_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    is_reachable = url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16
    return bool(is_reachable) and not (url.query or url.fragment)


async def _raise_for_status(response: httpx.Response) -> None:
    """The package's own error has the status only within its text."""
    await response.aread()
    response.raise_for_status()


async def _verdict(asking: Awaitable[Verdict], model: type[Verdict]) -> Verdict:
    """A verdict against a payment may come with the status 400 or 402."""
    try:
        return await asking
    except httpx.HTTPStatusError as error:
        if error.response.status_code not in (400, 402):
            raise
        try:
            return model.model_validate_json(error.response.content)
        except ValidationError:
            raise error from None


def _refusal(reason: str | None) -> RefusedError:
    return RefusedError(
        "the payment was refused" + (f": {reason}" if reason in _KNOWN_REASONS else "")
    )


def _trouble(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"the facilitator answered with the status {error.response.status_code}"
    if isinstance(error, httpx.HTTPError):
        return f"the facilitator did not answer ({type(error).__name__})"
    return "the facilitator's answer is not x402"
