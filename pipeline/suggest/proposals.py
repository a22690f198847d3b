"""An entry of a draft, and a draft as the text of a rules file."""

import json
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from pipeline.base.figures import counted, spelled

FEWEST_DEVICES = 10
"""Fewer are no evidence of how a fleet behaves."""
A_FEW, MOST, NEARLY_ALL = 0.1, 0.5, 0.8
"""Shares of the devices. What only a few have is taken for a fault, however harmless it looks."""
MAY_BE_DRIFT = "most of the fleet may be wrong here"

_ORDER = (
    *("arrays", "ignore_fields", "tolerances", "expect", "numeric_strings"),
    *("case_insensitive_fields", "empty_equals_absent"),
    *("allow_unexpected", "forbid_unexpected", "secret_fields"),
)
_PLAIN = re.compile(r"/[A-Za-z0-9_/*.~-]*|members")
_LONGEST_COMMENT = 2000


@dataclass(frozen=True)
class Proposal:
    option: str
    value: str
    """A pattern, or the value of an option that is no list."""
    evidence: str
    members: Mapping[str, object] = field(default_factory=dict)
    """Those beside `field`, if the option lists objects."""
    doubt: str | None = None
    """Why the owner has to decide. Such an entry is written as a comment."""
    removes: int = 0
    leaves: int = 0
    """The deviations at its paths that would stay."""
    is_estimate: bool = False
    allows_any_value: bool = False

    def _member(self, *names: str) -> float:
        """Returns whichever of these members it has, or 0."""
        return sum(float(str(self.members.get(name, 0))) for name in names)

    @property
    def floor(self) -> float:
        return self._member("tolerance_abs", "tolerance_seconds", "min_abs")

    @property
    def ratio(self) -> float:
        return self._member("tolerance_ratio")


def about(share: float) -> str:
    """A share in a sample, which is good for no more than whole percents."""
    return f"{math.floor(100 * share + 1e-9)}%" if share >= 0.01 else "Under 1%"


def as_yaml(notes: Sequence[str], entries: Sequence[Proposal]) -> str:
    parts = [[line for note in notes for line in _comment(note, "")]]
    for option in _ORDER:
        if some := [entry for entry in entries if entry.option == option]:
            parts.append(list(_section(option, some)))
    if all(entry.doubt for entry in entries):
        parts.append(["# Remove the next line if you take an entry.", "{}"] if entries else ["{}"])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _section(option: str, entries: list[Proposal]) -> Iterator[str]:
    heading = f"# {option}:" if all(entry.doubt for entry in entries) else f"{option}:"
    if option == "allow_unexpected":
        yield from _comment(_reasons(entries[0]), "")
        yield f"{heading} {_scalar(entries[0].value)}"
        return
    yield heading
    for entry in sorted(entries, key=lambda one: (bool(one.doubt), -one.removes, one.value)):
        yield from _comment(_reasons(entry), "  ")
        members = (f"{k}: {_scalar(v)}" for k, v in {"field": entry.value, **entry.members}.items())
        item = f"{{{', '.join(members)}}}" if entry.members else _scalar(entry.value)
        yield f"  {'# ' * bool(entry.doubt)}- {item}"


def _reasons(entry: Proposal) -> str:
    removes = ("about " if entry.is_estimate else "") + counted(entry.removes, "deviation")
    removes = removes if entry.removes else "no deviation"
    leaves = f", and leaves {entry.leaves:,}" if entry.leaves else ""
    decide = f"Yours to decide, as {entry.doubt}. " if entry.doubt else ""
    return f"{decide}{entry.evidence} Removes {removes}{leaves}."


def _comment(text: str, indent: str) -> list[str]:
    """Text from devices cannot end a comment, as its line breaks are spelled out."""
    lines = textwrap.wrap(
        spelled(text, _LONGEST_COMMENT), 94, break_long_words=False, break_on_hyphens=False
    )
    return [f"{indent}# {line}" for line in lines]


def _scalar(value: object) -> str:
    r"""JSON is YAML too, but for characters that YAML does not allow or takes for line breaks.

    >>> [_scalar(one) for one in ("/a/*", "**/psk", Decimal("1E-7"), ["é", "\u2028"])]
    ['/a/*', '"**/psk"', '0.0000001', '["é", "\\U00002028"]']
    """
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
