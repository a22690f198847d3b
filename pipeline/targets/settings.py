"""The flags that say where targets come from, checked before any work is done."""

import difflib
import re
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

from pipeline.read.files.walk import Template
from pipeline.support.errors import UsageError

MIN_PEERS = 5
"""In a smaller group 80% is every device, so a device can deviate only from an earlier date."""
MIN_VOTERS = 2
DEFAULT_AGREEMENT = "80%"

TARGET_FLAGS_HINT = (
    "--peers or --peers-by LABEL to hold each device to what most of its like have,"
    " or --layer FILE for a base file with overrides"
)


class PeerSettings(NamedTuple):
    by: tuple[str, ...]
    """The labels to group by, sorted. With no labels, the whole fleet is one group."""
    agreement: Fraction


def parse_agreement(given: str | float | None) -> Fraction:
    """Parses `--agreement`. It must be over half, so 90 and 0.9 can both only mean 90%.

    >>> parse_agreement("90%") == parse_agreement(90) == parse_agreement("0.9")
    True
    """
    text = DEFAULT_AGREEMENT if given is None else str(given).strip()
    if found := re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,12}) ?(%?)", text):
        number = Fraction(found[1])
        share = number / 100 if found[2] or number > 1 else number
        if Fraction(1, 2) < share <= 1:
            return share
    raise UsageError(f"--agreement takes a share above 50% and up to 100%, not {text!r}")


def require_labels_defined(
    layers: Sequence[Template], peers: PeerSettings | None, labels: Collection[str]
) -> None:
    """Refuses a layer or `--peers-by` that uses an undefined label, as no device could match."""
    uses = {name: f"the layer {layer.shown}" for layer in layers for name in layer.labels}
    uses |= dict.fromkeys(peers.by if peers else (), "--peers-by")
    for name, user in uses.items():
        if name not in labels:
            likely = difflib.get_close_matches(name, labels, n=1)
            pointer = name if name.startswith("/") else f"/{name}"
            fix = f"--label {pointer.rpartition('/')[2]}={pointer}"
            raise UsageError(
                f"{user} goes by the label {name}, which this run does not define; "
                + (
                    f"did you mean {likely[0]}?"
                    if likely
                    else f"point at it, as with {fix}, or give --inventory with such a column"
                )
            )
