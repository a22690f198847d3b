"""Sells answers by x402: states the terms, and sees that one payment buys one answer.

The `x402` package reads and writes a buyer's messages. Its middleware is not used, as it charges
for a redirect, works on a payment as often as it is sent, and withholds an answer that was paid
for when settling times out.
"""

import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal

from x402 import x402ResourceServer
from x402.extensions.bazaar import declare_discovery_extension
from x402.http.utils import decode_payment_signature_header
from x402.mechanisms.evm.exact.server import ExactEvmScheme
from x402.mechanisms.evm.types import ExactEIP3009Payload, is_permit2_payload
from x402.mechanisms.evm.utils import normalize_address
from x402.schemas import (
    PaymentPayload,
    PaymentRequired,
    PaymentRequirements,
    ResourceInfo,
    SettleResponse,
)

from pipeline.serve.facilitator import Credentials, Facilitator, RefusedError
from pipeline.serve.schemas import DESCRIPTION, EXAMPLE, Schema, shorten_schema
from pipeline.support.errors import TransientError, UsageError

_PaymentId = tuple[int, int]
"""A payer and a nonce. The token contract accepts each pair once, however it is spelled."""

_VALID_SECONDS = 300
_MAX_TRACKED_PAYMENTS = 100_000
"""Older payments are forgotten, as the chain has long known that they are spent."""


class MalformedPaymentError(Exception):
    """The header holds no payment at all."""


@dataclass(frozen=True)
class Offer:
    """The flags of `twindiff serve` that are about payment."""

    pay_to: str
    facilitator: str
    price: str
    network: str
    facilitator_timeout: float
    facilitator_auth: str | None
    token: str = field(repr=False)


class Seller:
    def __init__(self, offer: Offer, request_schema: Schema) -> None:
        self.terms = _make_terms(offer)
        credentials = Credentials(offer.token, offer.facilitator_auth)
        self.facilitator = Facilitator(offer.facilitator, credentials, offer.facilitator_timeout)
        # With the whole schema, the headers would pass the 4 KiB that some proxies allow.
        self._bazaar_listing = declare_discovery_extension(
            input=EXAMPLE, input_schema=shorten_schema(request_schema), body_type="json"
        )
        self._bazaar_listing["bazaar"]["info"]["input"]["method"] = "POST"
        self._claimed: OrderedDict[_PaymentId, None] = OrderedDict()
        """The payments that are in flight or used, the oldest first."""

    def payment_required(self, url: str, reason: str) -> PaymentRequired:
        resource = ResourceInfo(url=url, description=DESCRIPTION, mime_type="application/json")
        return PaymentRequired(
            error=reason, resource=resource, accepts=[self.terms], extensions=self._bazaar_listing
        )

    async def sell(
        self, header: str | None, work: Callable[[], Awaitable[bytes]]
    ) -> tuple[bytes, SettleResponse | None]:
        """Returns the answer, and the receipt if there is one. Raises `RefusedError` for a 402.

        If `work` raises or the facilitator is down, nothing is charged and the payment stays good.
        """
        payment, payment_id = self._parse_payment(header)
        if payment_id in self._claimed:
            raise RefusedError("the payment is in flight, or was sent for settling; sign a new one")
        self._claimed[payment_id] = None
        if len(self._claimed) > _MAX_TRACKED_PAYMENTS:
            self._claimed.popitem(last=False)
        with self._release_payment(payment_id, on=Exception):
            await self.facilitator.verify(payment, self.terms)
            answer = await work()
        with self._release_payment(payment_id, on=TransientError):
            return answer, await self.facilitator.settle(payment, self.terms)

    @contextmanager
    def _release_payment(self, payment_id: _PaymentId, on: type[Exception]) -> Iterator[None]:
        try:
            yield
        except on:
            del self._claimed[payment_id]
            raise

    def _parse_payment(self, header: str | None) -> tuple[PaymentPayload, _PaymentId]:
        if not header:
            raise RefusedError("POST the request, with a payment in PAYMENT-SIGNATURE")
        try:
            payment = decode_payment_signature_header(header)
            # What Python reads but cannot write, such as half a surrogate pair, fails here.
            payment.model_dump_json()
            if not isinstance(payment, PaymentPayload) or payment.x402_version != 2:
                raise RefusedError("the payment is not of x402 version 2")
            is_on_our_terms = x402ResourceServer().find_matching_requirements([self.terms], payment)
            if not is_on_our_terms or is_permit2_payload(payment.payload):
                raise RefusedError("the payment is on other terms than these")
            signed = ExactEIP3009Payload.from_dict(payment.payload).authorization
            return payment, (int(signed.from_address, 16), int(signed.nonce, 16))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise MalformedPaymentError from None


def _make_terms(offer: Offer) -> PaymentRequirements:
    if not re.fullmatch("0x[0-9a-fA-F]{40}", offer.pay_to) or not int(offer.pay_to, 16):
        raise UsageError("--pay-to takes a wallet's address: 0x and 40 hexadecimal digits")
    # The `x402` package's facilitator refuses every payment to an address that lacks its checksum.
    digits, pay_to = offer.pay_to[2:], normalize_address(offer.pay_to)
    if digits not in (digits.lower(), digits.upper(), pay_to[2:]):
        raise UsageError("--pay-to has a typing error: its capitals do not fit its checksum")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,6})?", offer.price) or not Decimal(offer.price):
        raise UsageError("--price takes an amount of USDC above 0, with up to six decimals: 0.003")
    no_usdc = UsageError(
        "--network takes a chain with USDC: eip155:8453 is Base, and eip155:84532 its test chain"
    )
    try:
        scheme = ExactEvmScheme()  # type: ignore[no-untyped-call]
        money = scheme.parse_price(f"{offer.price} USDC", offer.network)
    except ValueError:
        raise no_usdc from None
    if not offer.network.startswith("eip155:") or "assetTransferMethod" in (money.extra or {}):
        raise no_usdc
    return PaymentRequirements(
        scheme="exact",
        network=offer.network,
        asset=money.asset,
        amount=money.amount,
        pay_to=pay_to,
        max_timeout_seconds=_VALID_SECONDS,
        extra=money.extra or {},
    )
