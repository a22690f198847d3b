"""Paid calls with real signatures, through x402's own facilitator, on a chain on loopback."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import vyper
from eth_account import Account
from web3 import Web3
from x402 import x402ClientSync, x402FacilitatorSync
from x402.http.utils import decode_payment_response_header, encode_payment_signature_header
from x402.mechanisms.evm import EthAccountSigner, FacilitatorWeb3Signer
from x402.mechanisms.evm.exact import register_exact_evm_client, register_exact_evm_facilitator
from x402.schemas import PaymentRequired, VerifyRequest

from pipeline.serve.schemas import EXAMPLE, ROUTE
from tests.docs.test_manual import blocks
from tests.integration.conftest import free_ports, serving
from tests.serve.support import NETWORK, PAYEE, Facilitator, endpoint
from tests.support import ROOT, SAMPLES, is_listening, wait_until, write

USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
PRICE, FUNDS, TIMEOUT = 3000, 10_000, 5


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    (port,) = free_ports(1)
    anvil = [ROOT / "build/anvil/anvil", "--chain-id", 8453, "--host", "127.0.0.1", "--port", port]
    with serving(anvil, tmp_path_factory.mktemp("chain")):
        wait_until(lambda: is_listening(port))
        yield Web3(Web3.HTTPProvider(f"http://127.0.0.1:{port}"))


@pytest.fixture(scope="module")
def usdc(chain):
    source = Path(__file__).with_name("token.vy").read_text()
    token = vyper.compile_code(source, output_formats=["abi", "bytecode_runtime"])
    chain.provider.make_request("anvil_setCode", [USDC, token["bytecode_runtime"]])
    return chain.eth.contract(USDC, abi=token["abi"])


@pytest.fixture(scope="module")
def facilitator(chain, usdc):
    account = Account.create()
    chain.provider.make_request("anvil_setBalance", [account.address, hex(10**20)])
    signer = FacilitatorWeb3Signer(account.key.hex(), chain.provider.endpoint_uri)
    real = register_exact_evm_facilitator(x402FacilitatorSync(), signer, NETWORK)

    def step(method):
        def call(body):
            asked = VerifyRequest.model_validate(body)
            return method(asked.payment_payload, asked.payment_requirements).model_dump()

        return call

    with Facilitator(
        supported=lambda _: real.get_supported().model_dump(),
        verify=step(real.verify),
        settle=step(real.settle),
    ) as facilitator:
        yield facilitator


@pytest.fixture(scope="module")
def running(facilitator):
    with endpoint(*facilitator.flags, "--facilitator-timeout", TIMEOUT) as server:
        yield server
        assert "0x" not in server.log


@pytest.fixture
def server(running, facilitator):
    facilitator.reset()
    return running


class Buyer:
    def __init__(self, server, chain, usdc, funds):
        self.account, self._server, self._usdc = Account.create(), server, usdc
        minting = usdc.functions.mint(self.account.address, funds)
        chain.eth.wait_for_transaction_receipt(minting.transact({"from": chain.eth.accounts[0]}))
        self._before = self._balances()

    def payment(self, **other_terms):
        """It claims to be on the server's terms, whatever was signed."""
        demand = PaymentRequired.model_validate(self._server.client.get(ROUTE).json())
        (terms,) = demand.accepts
        demand.accepts = [terms.model_copy(update=other_terms)]
        client = register_exact_evm_client(x402ClientSync(), EthAccountSigner(self.account))
        payment = client.create_payment_payload(demand).model_copy(update={"accepted": terms})
        return {"PAYMENT-SIGNATURE": encode_payment_signature_header(payment)}

    @property
    def paid(self):
        (own, payees), (own_before, payees_before) = self._balances(), self._before
        assert own_before - own == payees - payees_before
        return own_before - own

    def _balances(self):
        owners = self.account.address, Web3.to_checksum_address(PAYEE)
        return [self._usdc.functions.balanceOf(owner).call() for owner in owners]


@pytest.fixture
def buyer(server, chain, usdc):
    return Buyer(server, chain, usdc, FUNDS)


def test_the_buyer_in_the_manual(server, buyer):
    def buy(url, request):
        script = write("buy.py", blocks("endpoint.md", "python")[0])
        environment = os.environ | {"WALLET_KEY": buyer.account.key.to_0x_hex()}
        command = [sys.executable, script, url, request]
        return subprocess.check_output(command, env=environment, text=True)

    assert buy(server.url, write("bad.json", "{")).startswith(
        '400 {"error":{"reason":"invalid_json"'
    )
    assert buy(f"{server.url}/", SAMPLES / "request.json").startswith("404 ")
    assert buyer.paid == 0
    assert buy(server.url, SAMPLES / "request.json").startswith('200 {"conforms":false')
    assert buyer.paid == PRICE


def test_the_receipt_names_the_transaction_and_a_replay_gets_nothing(server, chain, buyer):
    payment = buyer.payment()
    receipt = decode_payment_response_header(
        server.post(EXAMPLE, payment).headers["PAYMENT-RESPONSE"]
    )
    assert receipt.payer == buyer.account.address
    assert chain.eth.get_transaction_receipt(receipt.transaction).status == 1
    assert server.post(EXAMPLE, payment).status_code == 402
    assert buyer.paid == PRICE


def test_a_replay_on_another_server_gets_nothing(server, facilitator, buyer):
    payment = buyer.payment()
    with endpoint(*facilitator.flags, "--workers", 1) as other:
        statuses = [one.post(EXAMPLE, payment).status_code for one in (server, other)]
    assert statuses == [200, 402]
    assert buyer.paid == PRICE


def test_five_at_once(server, facilitator, buyer):
    with ThreadPoolExecutor(5) as pool:
        responses = pool.map(server.post, [EXAMPLE] * 5, [buyer.payment()] * 5)
        assert sorted(one.status_code for one in responses) == [200, 402, 402, 402, 402]
    assert facilitator.calls == ["verify", "settle"]
    assert buyer.paid == PRICE


def test_a_refused_request_leaves_the_payment_good(server, buyer):
    payment = buyer.payment()
    assert server.post({"target": {}}, payment).status_code == 400
    assert server.post(bytes(5 << 20), payment).status_code == 413
    slash = server.client.post(f"{ROUTE}/", json=EXAMPLE, headers=payment, follow_redirects=True)
    assert slash.status_code == 404
    assert buyer.paid == 0
    assert server.post(EXAMPLE, payment).status_code == 200
    assert buyer.paid == PRICE


@pytest.mark.parametrize(
    ("signed", "cause"),
    [
        ({"amount": "2999"}, "value_mismatch"),
        ({"amount": "3001"}, "value_mismatch"),
        ({"pay_to": "0x" + "12" * 20}, "recipient_mismatch"),
        ({"extra": {"name": "Another Coin", "version": "2"}}, "signature"),
    ],
)
def test_a_payment_on_other_terms(server, buyer, signed, cause):
    response = server.post(EXAMPLE, buyer.payment(**signed))
    assert response.status_code == 402
    assert response.json()["error"].endswith(cause)
    assert buyer.paid == 0


def test_an_empty_wallet(server, chain, usdc):
    buyer = Buyer(server, chain, usdc, PRICE - 1)
    response = server.post(EXAMPLE, buyer.payment())
    assert response.status_code == 402
    assert response.json()["error"].endswith("insufficient_balance")
    assert buyer.paid == 0


def test_a_wallet_that_is_emptied_before_settling_gets_no_answer(server, facilitator, chain, usdc):
    buyer, both_verified = Buyer(server, chain, usdc, PRICE), threading.Barrier(2, timeout=60)

    def settle(step):
        both_verified.wait()
        return 200, step()

    facilitator.instead["settle"] = settle
    with ThreadPoolExecutor(2) as pool:
        responses = pool.map(server.post, [EXAMPLE] * 2, [buyer.payment(), buyer.payment()])
        assert sorted(one.status_code for one in responses) == [200, 402]
    assert buyer.paid == PRICE


def test_a_facilitator_that_is_down_fails_or_is_late_to_verify(server, facilitator, buyer):
    payment, is_over = buyer.payment(), threading.Event()
    facilitator.stop()
    response = server.post(EXAMPLE, payment)
    facilitator.start()
    assert response.status_code == 503
    for instead in (lambda _: (500, "out of gas money"), lambda _: is_over.wait(60) and None):
        facilitator.instead["verify"] = instead
        response = server.post(EXAMPLE, payment)
        assert response.status_code == 503
        assert "gas" not in response.text
    is_over.set()
    assert buyer.paid == 0
    facilitator.reset()
    assert server.post(EXAMPLE, payment).status_code == 200
    assert buyer.paid == PRICE


def test_a_facilitator_that_goes_down_before_settling(server, facilitator, buyer):
    def verify_and_go(step):
        facilitator.stop()
        return 200, step()

    facilitator.instead["verify"] = verify_and_go
    response = server.post(EXAMPLE, buyer.payment())
    facilitator.start()
    assert response.status_code == 503
    assert buyer.paid == 0


@pytest.mark.parametrize("trouble", ["ReadTimeout", "status 500"])
def test_who_has_paid_gets_the_answer_though_no_receipt_comes(server, facilitator, buyer, trouble):
    payment, is_over = buyer.payment(), threading.Event()

    def settle(step):
        step()
        return (500, "oops") if "500" in trouble else is_over.wait(60) and None

    facilitator.instead["settle"] = settle
    response = server.post(EXAMPLE, payment)
    is_over.set()
    assert response.json()["conforms"] is False
    assert "PAYMENT-RESPONSE" not in response.headers
    assert "whether it was settled is not known" in server.log.splitlines()[-1]
    assert trouble in server.log.splitlines()[-1]
    assert server.post(EXAMPLE, payment).status_code == 402
    assert buyer.paid == PRICE
