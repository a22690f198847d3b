"""The paid endpoint, with a facilitator that says what it is told to, and has no chain."""

import base64
import itertools
import json
import math
import sys
import threading
from pathlib import Path

import jsonschema
import pytest
from x402.extensions.bazaar import validate_discovery_extension
from x402.http.utils import decode_payment_response_header

from pipeline.serve.schemas import EXAMPLE, ROUTE
from tests.docs.test_manual import blocks
from tests.serve.support import NETWORK, Facilitator, endpoint, with_long_rows
from tests.support import wait_until, write

TOKEN = "tok_abc123"
HASH = "0x" + "7e" * 32
RECEIPT = {"success": True, "transaction": HASH, "network": NETWORK}
FAILED = {"success": False, "errorMessage": TOKEN}
"""Coinbase's facilitator leaves `transaction` and `network` out."""
NONCES = itertools.count(0xAA)


@pytest.fixture(scope="module")
def facilitator():
    kinds = [{"x402Version": 2, "scheme": "exact", "network": NETWORK}]
    with Facilitator(
        supported=lambda _: {"kinds": kinds},
        verify=lambda _: {"isValid": True},
        settle=lambda _: RECEIPT | {"extra": {"echo": TOKEN}},
    ) as facilitator:
        yield facilitator


@pytest.fixture(scope="module")
def running(facilitator):
    """It starts while the facilitator is down."""
    flags = *facilitator.flags, "--workers", 1
    facilitator.stop()
    with endpoint(*flags, TWINDIFF_FACILITATOR_TOKEN=f"{TOKEN}\n") as server:
        facilitator.start()
        assert "WARNING the facilitator did not answer" in server.log
        yield server
        assert [word for word in (TOKEN, "5169", "firmware", "Trace") if word in server.log] == []


@pytest.fixture
def server(running, facilitator):
    facilitator.reset()
    return running


def decoded(header):
    return json.loads(base64.b64decode(header))


def header_of(payment):
    return {"PAYMENT-SIGNATURE": base64.b64encode(json.dumps(payment).encode()).decode()}


@pytest.fixture
def payment(server):
    signed = {"from": "0x" + "cd" * 20, "nonce": f"0x{next(NONCES):064x}"}
    return {
        "x402Version": 2,
        "accepted": server.post(EXAMPLE).json()["accepts"][0],
        "payload": {"signature": "0x5169", "authorization": signed},
    }


@pytest.mark.parametrize("method", ["POST", "GET", "PUT"])
def test_the_terms(server, facilitator, method):
    headers = {"Accept": "text/html", "User-Agent": "Mozilla/5.0"}
    response = server.client.request(method, f"{ROUTE}?a=b", headers=headers)
    terms = response.json()
    assert response.status_code == 402
    assert decoded(response.headers["PAYMENT-REQUIRED"]) == terms
    assert terms["x402Version"] == 2
    assert terms["resource"]["url"] == server.url
    assert terms["accepts"] == [
        {
            "scheme": "exact",
            "network": NETWORK,
            "asset": "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913",
            "amount": "3000",
            "payTo": "0xABaBaBaBABabABabAbAbABAbABabababaBaBABaB",
            "maxTimeoutSeconds": 300,
            "extra": {"name": "USD Coin", "version": "2"},
        }
    ]
    assert sum(len(name + value) + 4 for name, value in response.headers.items()) < 3900
    assert facilitator.calls == []


def test_the_listing(server):
    listing = server.client.get(ROUTE).json()["extensions"]["bazaar"]
    assert validate_discovery_extension(listing).valid
    assert listing["info"]["input"]["method"] == "POST"
    assert listing["info"]["input"]["body"] == EXAMPLE
    schema = listing["schema"]["properties"]["input"]["properties"]["body"]
    assert not jsonschema.Draft202012Validator(schema).is_valid(EXAMPLE | {"tolerances": [{}]})


def test_health_and_the_schemas_are_free(server):
    assert server.client.get("/health").status_code == 200
    assert "402" in server.client.get("/openapi.json").json()["paths"][ROUTE]["post"]["responses"]


@pytest.mark.parametrize("name", ["PAYMENT-SIGNATURE", "PAYMENT"])
def test_a_payment_buys_one_answer(server, facilitator, payment, name):
    header = {name: header_of(payment)["PAYMENT-SIGNATURE"]}
    assert server.client.get(ROUTE, headers=header).status_code == 402
    response = server.post(EXAMPLE, header)
    assert response.json()["conforms"] is False
    assert decoded(response.headers["PAYMENT-RESPONSE"]) == RECEIPT
    signed = payment["payload"]["authorization"]
    signed |= {"from": signed["from"].upper(), "nonce": signed["nonce"].removeprefix("0x")}
    for again in (header, header_of(payment | {"extensions": {}})):
        assert server.post(EXAMPLE, again).status_code == 402
    assert facilitator.calls == ["verify", "settle"]
    assert {one["Authorization"] for one in facilitator.headers} == {f"Bearer {TOKEN}"}


def test_a_malformed_payment_is_400(server, facilitator, payment):
    payments = [
        *([], None, {}, payment | {"payload": {}}),
        payment | {"payload": {"authorization": {"from": 1, "nonce": None}}},
        payment | {"resource": {"url": "\ud800"}},
    ]
    junk = [{"PAYMENT": text} for text in ("?", b"\xe9", base64.b64encode(b"[" * 5000))]
    for header in (*map(header_of, payments), *junk):
        response = server.post(EXAMPLE, header)
        assert response.status_code == 400, header
        assert response.json()["error"]["reason"] == "invalid_payment"
    assert facilitator.calls == []


def test_a_payment_on_other_terms_never_reaches_the_facilitator(server, facilitator, payment):
    for other in (
        {"x402Version": 3},
        {"x402Version": 1, "scheme": "exact", "network": "base"},
        {"payload": {"signature": "0x5169", "permit2Authorization": {}}},
        {"accepted": payment["accepted"] | {"amount": "1"}},
    ):
        assert server.post(EXAMPLE, header_of(payment | other)).status_code == 402, other
    assert facilitator.calls == []


def test_what_the_facilitator_is_asked(server, facilitator, payment, monkeypatch):
    asked = []
    monkeypatch.setitem(facilitator.steps, "verify", asked.append)
    server.post(EXAMPLE, header_of(payment | {"extensions": {"odd": [math.nan, 2**70]}}))
    sent = payment | {"extensions": {"odd": [None, 2**70]}}
    assert asked == [
        {"x402Version": 2, "paymentPayload": sent, "paymentRequirements": payment["accepted"]}
    ]


def failed(reason, **members):
    return FAILED | {"errorReason": reason} | members


REPLIES = [
    ("verify", (200, {"isValid": False, "invalidReason": TOKEN}), 402),
    ("verify", (400, {"isValid": False, "invalidMessage": TOKEN}), 402),
    ("verify", (401, {"isValid": False, "invalidMessage": TOKEN}), 503),
    ("verify", (500, {"isValid": True, "error": TOKEN}), 503),
    ("verify", (200, TOKEN), 503),
    ("verify", (302, TOKEN), 503),
    ("verify", None, 503),
    ("settle", (200, FAILED), 402),
    ("settle", (400, FAILED), 402),
    ("settle", (200, FAILED | {"transaction": "", "network": NETWORK}), 402),
    ("settle", (200, failed({"code": 7}, transaction=None)), 402),
    ("settle", (200, failed("unknown_error", transaction="0x" + "0" * 64)), 402),
    ("settle", (400, failed("settle_exact_failed_onchain", transaction=HASH)), 402),
    ("settle", (400, failed("invalid_exact_evm_transaction_failed", transaction=HASH)), 402),
    ("settle", (200, failed("transaction_failed", transaction=HASH, network=NETWORK)), 402),
    ("settle", (500, failed("insufficient_funds")), 402),
    ("settle", (402, {"errorType": "payment_method_required", "errorMessage": TOKEN}), 503),
    ("settle", (403, FAILED), 503),
    ("settle", (429, failed("rate_limited")), 503),
    ("settle", (404, TOKEN), 503),
    ("settle", (200, failed("settlement_pending", transaction=HASH, network=NETWORK)), 200),
    ("settle", (400, failed("settlement_pending", transaction=HASH)), 200),
    ("settle", (400, failed("settle_exact_evm_transaction_confirmation_timed_out")), 200),
    ("settle", (400, failed("invalid_exact_evm_failed_to_get_receipt", transaction=HASH)), 200),
    ("settle", (400, failed("settle_exact_node_failure", transaction=HASH)), 200),
    ("settle", (200, failed("unheard_of", transaction=HASH, network=NETWORK)), 200),
    ("settle", (200, failed(TOKEN, transaction=HASH)), 200),
    ("settle", (400, {"errorType": "unheard_of", "transaction": HASH}), 200),
    ("settle", (202, RECEIPT), 200),
    ("settle", (500, TOKEN), 200),
    ("settle", (500, FAILED), 200),
    ("settle", (200, TOKEN), 200),
    ("settle", None, 200),
]


@pytest.mark.parametrize(("step", "reply", "status"), REPLIES)
def test_what_the_facilitator_replies(server, facilitator, payment, step, reply, status):
    facilitator.instead[step] = lambda _: reply
    doubts = server.log.count("whether it was settled is not known")
    response = server.post(EXAMPLE, header_of(payment))
    assert response.status_code == status
    assert ("leaves" in response.json()) == (status == 200)
    assert ("Retry-After" in response.headers) == (status == 503)
    assert TOKEN not in response.text
    settlement = response.headers.get("PAYMENT-RESPONSE")
    assert bool(settlement) == (step == "settle" and status == 402)
    if settlement:
        assert decode_payment_response_header(settlement).success is False
        assert TOKEN not in str(decoded(settlement))
    assert server.log.count("whether it was settled is not known") == doubts + (status == 200)

    facilitator.reset()
    is_used = step == "settle" and status != 503
    assert server.post(EXAMPLE, header_of(payment)).status_code == (402 if is_used else 200)


@pytest.mark.parametrize(
    ("reason", "is_passed_on"),
    [
        ("insufficient_funds", True),
        ("kyt_risk_detected", True),
        ("see https://rpc.example/key", False),
        ("x" * 101, False),
        (f"bad_token_{TOKEN}", False),
    ],
)
def test_a_reason_is_passed_on_if_it_is_a_plain_code(
    server, facilitator, payment, reason, is_passed_on
):
    why = "the payment was refused" + f": {reason}" * is_passed_on
    facilitator.instead["verify"] = lambda _: (400, {"isValid": False, "invalidReason": reason})
    assert server.post(EXAMPLE, header_of(payment)).json()["error"] == why

    facilitator.reset()
    facilitator.instead["settle"] = lambda _: (400, failed(reason))
    response = server.post(EXAMPLE, header_of(payment))
    assert response.json()["error"] == why
    settlement = {"success": False, "transaction": "", "network": NETWORK}
    settlement |= {"errorReason": reason} if is_passed_on else {}
    assert decoded(response.headers["PAYMENT-RESPONSE"]) == settlement


def test_the_log_names_a_transaction_that_is_in_doubt(server, facilitator, payment):
    facilitator.instead["settle"] = lambda _: (400, failed("unknown_error", transaction=HASH))
    assert server.post(EXAMPLE, header_of(payment)).status_code == 200
    assert server.log.endswith(f"not known: {HASH} is not confirmed (unknown_error)\n")


def test_the_credentials_in_the_manual(facilitator, payment):
    write("auth.py", blocks("endpoint.md", "python")[1])
    flags = *facilitator.flags, "--facilitator-auth", "auth:headers", "--workers", 1
    with endpoint(*flags, FACILITATOR_KEY=TOKEN) as server:
        assert server.post(EXAMPLE, header_of(payment)).status_code == 200
    assert [one["X-Secret-Key"] for one in facilitator.headers] == [TOKEN] * 3


SIGNER = """
import itertools, os, time
numbers = itertools.count()

def headers():
    if os.path.exists("locked"):
        raise SystemExit("key-in-an-error")
    while os.path.exists("slow"):
        time.sleep(0.01)
    number = next(numbers)
    steps = ("supported", "verify", "settle")
    return {step: {"Authorization": f"Bearer {step}_token_{number}\\n"} for step in steps}
"""


def test_each_call_to_the_facilitator_is_signed_anew(facilitator, payment):
    write("signer.py", SIGNER)
    flags = "--facilitator-auth", "signer:headers", "--facilitator-timeout", 2, "--workers", 1
    facilitator.reset()
    with endpoint(*facilitator.flags, *flags, TWINDIFF_FACILITATOR_TOKEN=TOKEN) as server:
        echo = {"isValid": False, "invalidReason": "verify_token_2"}
        facilitator.instead["verify"] = lambda _: (200, echo)
        assert server.post(EXAMPLE, header_of(payment)).json()["error"] == "the payment was refused"

        # The function fails between verifying and settling.
        facilitator.instead["verify"] = lambda step: write("locked", "") and (200, step())
        assert server.post(EXAMPLE, header_of(payment)).status_code == 503
        facilitator.instead.clear()
        Path("locked").unlink()
        assert server.post(EXAMPLE, header_of(payment)).status_code == 200
        assert [one.get_all("Authorization") for one in facilitator.headers] == [
            [f"Bearer {step}_token_{number}"]
            for number, step in enumerate(["supported", "verify", "verify", "verify", "settle"], 1)
        ]

        write("slow", "")
        payment["payload"]["authorization"]["nonce"] = "0x01"
        assert server.post(EXAMPLE, header_of(payment)).status_code == 503
        assert "--facilitator-auth raised SystemExit in signer.py, line 7" in server.log
        assert "--facilitator-auth took over 2 s" in server.log
        assert "key-in-an-error" not in server.log


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("auth", "", "takes MODULE:FUNCTION"),
        ("auth.py:headers", "", "as auth:headers for auth.py"),
        ("elsewhere:headers", "", "No module named 'elsewhere'"),
        ("auth:headers", "", "has no attribute 'headers'"),
        ("auth:headers", f"headers = '{TOKEN}' +", "invalid syntax (auth.py, line 1)"),
        ("auth:headers", "import os; os.environ['NO_KEY']", "KeyError in auth.py, line 1"),
        ("auth:headers", f"headers = '{TOKEN}'", "has to be a function"),
        ("auth:headers", "def headers(step): pass", "that takes no arguments"),
        ("auth:headers", "async def headers(): pass", "not an async one"),
        ("auth:headers", f"import sys; sys.exit('{TOKEN}')", "SystemExit in auth.py, line 1"),
        ("auth:headers", f"headers = lambda: int('{TOKEN}')", "ValueError in auth.py, line 1"),
        ("auth:headers", f"headers = lambda: {{'Key': '{TOKEN}'}}", '{"verify": {'),
        ("auth:headers", "headers = lambda: {'verify': {'Key': 'a\\nb'}}", "strings of ASCII"),
    ],
    ids=range(13),
)
def test_a_function_that_cannot_sign_stops_the_start(cli, facilitator, name, source, message):
    write("auth.py", source)
    outcome = cli("serve", *facilitator.flags, "--facilitator-auth", name)
    sys.modules.pop("auth", None)
    assert outcome.code == 2
    assert message in outcome.err
    assert TOKEN not in outcome.err


def test_an_answer_over_the_limit_is_not_charged(server, facilitator, payment):
    assert server.post(with_long_rows(4000), header_of(payment)).status_code == 400
    assert facilitator.calls == ["verify"]


def test_a_caller_who_has_gone_is_not_charged(server, facilitator, payment):
    has_gone, body = threading.Event(), json.dumps(EXAMPLE).encode()
    facilitator.instead["verify"] = lambda step: has_gone.wait(60) and (200, step())
    with server.begin(len(body), header_of(payment), body):
        wait_until(lambda: facilitator.calls)
    has_gone.set()
    wait_until(lambda: server.post(EXAMPLE, header_of(payment)).status_code == 200)
    assert facilitator.calls == ["verify", "verify", "settle"]


WRONG_FLAGS = {
    ("--pay-to", ""): "--pay-to takes a wallet's address",
    ("--pay-to", "0x" + "0" * 40): "--pay-to takes a wallet's address",
    ("--pay-to", "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02914"): "typing error",
    ("--price", "0"): "--price takes",
    ("--price", "0,003"): "--price takes",
    ("--price", "0.0030001"): "--price takes",
    ("--network", "base"): "--network takes",
    ("--network", "eip155:9"): "--network takes",
    ("--network", "eip155:84532"): "takes no exact x402 v2 payments on eip155:84532",
    ("--facilitator", "127.0.0.1:1"): "--facilitator takes a URL",
    ("--facilitator", "http://127.0.0.1:port"): "--facilitator takes a URL",
}


@pytest.mark.parametrize("flag", WRONG_FLAGS, ids=" ".join)
def test_wrong_flags(cli, facilitator, flag):
    facilitator.reset()
    flags = dict([*zip(facilitator.flags[::2], facilitator.flags[1::2], strict=True), flag])
    outcome = cli("serve", "--port", 0, *(word for pair in flags.items() for word in pair))
    assert outcome.code == 2
    assert WRONG_FLAGS[flag] in outcome.err


@pytest.mark.parametrize(
    "flag", ["--pay-to", "--facilitator", "--price", "--network", "--facilitator-auth"]
)
def test_half_an_offer_does_not_serve_for_free(cli, flag):
    outcome = cli("serve", flag, "")
    assert outcome.err == "error: to sell answers, give both --pay-to and --facilitator\n"
