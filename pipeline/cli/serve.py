"""The command that answers pairs over HTTP."""

import logging
import os
from contextlib import suppress
from typing import Annotated

import typer

from pipeline.base.errors import UsageError
from pipeline.cli.arguments import Labels, RulesFiles, option, parse_labels
from pipeline.cli.stopping import Stopped
from pipeline.cli.terminal import say
from pipeline.read.layout import Layout

_PRICE, _NETWORK, _SECONDS = "0.003", "eip155:8453", 30


def serve(
    host: Annotated[str, typer.Option(metavar="H", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")
    ] = 8000,
    rules: RulesFiles = None,
    label: Labels = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="How many pairs are compared at once.")
    ] = 2,
    pay_to: Annotated[
        str | None, option("ADDRESS", "Sell each answer by x402, for this wallet.")
    ] = None,
    facilitator: Annotated[
        str | None, option("URL", "The x402 service that checks and settles payments.")
    ] = None,
    price: Annotated[str | None, option("USDC", f"Of one answer. {_PRICE} if not given.")] = None,
    network: Annotated[str | None, option("CHAIN", f"{_NETWORK}, Base, if not given.")] = None,
    facilitator_auth: Annotated[
        str | None, option("MODULE:FUNCTION", "Gives the headers for each call to the facilitator.")
    ] = None,
    facilitator_timeout: Annotated[
        int | None,
        typer.Option(metavar="SECONDS", min=1, max=300, help=f"{_SECONDS} if not given."),
    ] = None,
) -> None:
    """Answer single pairs at POST /v1/twin-diff, for free or for a payment.

    TWINDIFF_FACILITATOR_TOKEN is sent to the facilitator as a bearer token.

    \b
    Examples:
      twindiff serve --rules rules.yaml
      twindiff serve --pay-to "$WALLET" --facilitator "$FACILITATOR" --facilitator-auth auth:headers
    """
    try:
        from pipeline.serve.payment import Offer
        from pipeline.serve.server import serve as serve_pairs
    except ImportError:
        raise UsageError("serve needs its extra: pip install 'twindiff[serve]'") from None

    offer = None
    if pay_to is not None and facilitator is not None:
        offer = Offer(
            pay_to,
            facilitator,
            _PRICE if price is None else price.removeprefix("$"),
            _NETWORK if network is None else network,
            facilitator_timeout or _SECONDS,
            facilitator_auth,
            os.environ.get("TWINDIFF_FACILITATOR_TOKEN", "").strip(),
        )
    elif {pay_to, facilitator, price, network, facilitator_auth, facilitator_timeout} != {None}:
        raise UsageError("to sell answers, give both --pay-to and --facilitator")
    terms = f"for {offer.price} USDC on {offer.network}" if offer else "for free"
    layout = Layout(labels=parse_labels(label, "POINTER"))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # A signal is the usual end of a server, and no failure.
    with suppress(Stopped):
        serve_pairs(
            (host, port), rules, layout, workers, offer, lambda url: say(f"Serving {url} {terms}")
        )
