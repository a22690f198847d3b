"""What the rules did: one table of rule, outcome and count. `advice` makes its warnings from it.

>>> batch = Effects([Effect("/pump/*", Outcome.MATCHED_PATH, 3)])
>>> list(batch + batch)
[Effect(rule='/pump/*', outcome=<Outcome.MATCHED_PATH: 'matched_path'>, count=6)]
>>> batch.rules(Outcome.MATCHED_PATH), batch.rules(Outcome.APPLIED)
({'/pump/*'}, set())
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from pipeline.rules.options import ArrayNaming
from pipeline.rules.spellings import CompareAs, Default, Rewrite


class Outcome(StrEnum):
    MATCHED_DOCUMENT = auto()
    """The rule is the place of an override or a waiver, such as `overrides[2]`."""
    MATCHED_PATH = auto()
    """Here and in the next three, the rule is a pattern, whichever option it stands in."""
    MATCHED_CONTAINER = auto()
    """It bore on a path from a container above it, or as a secret."""
    MATCHED_SECRET = auto()
    MATCHED_ARRAY = auto()
    CHOSEN = auto()
    """From here on the rule is an entry. It won a path that is not ignored."""
    APPLIED = auto()
    """It judged, named, opened, read or changed a value."""
    DOUBTED = auto()
    """An expectation met a value that it could not read."""
    PAIRED = auto()
    """An `unordered` array had an object or an array to pair."""


class TypesMet(NamedTuple):
    """The outcome of a tolerance, in a batch in which it judged nothing."""

    target: str
    observed: str


class EntryCheck(NamedTuple):
    """An entry of `tolerances`, by its pattern and by what its kind of check needs."""

    field: str
    needs: str


class EntryOf(NamedTuple):
    """An entry of `expect` or of `json_strings`."""

    option: str
    field: str


class Effect(msgspec.Struct, frozen=True):
    rule: str | EntryCheck | EntryOf | ArrayNaming | Rewrite | CompareAs | Default
    outcome: Outcome | TypesMet
    count: int


def chosen_and_applied(
    entry: Rewrite | CompareAs | Default, chosen: int, applied: int
) -> list[Effect]:
    return [Effect(entry, Outcome.CHOSEN, chosen), Effect(entry, Outcome.APPLIED, applied)]


class Effects:
    """It has one row for each rule and outcome that occurred, and is never changed."""

    def __init__(self, rows: Iterable[Effect] = ()) -> None:
        self._counts = Counter[tuple[Any, Outcome | TypesMet]]()
        for row in rows:
            if row.count:
                self._counts[row.rule, row.outcome] += int(row.count)

    def __iter__(self) -> Iterator[Effect]:
        return (Effect(*key, count) for key, count in self._counts.items())

    def __add__(self, other: "Effects") -> "Effects":
        return Effects(chain(self, other))

    def has(self, rule: object, *outcomes: Outcome) -> bool:
        """Whether a rule had any of these outcomes."""
        return any((rule, outcome) in self._counts for outcome in outcomes)

    def rules(self, wanted: Outcome) -> set[Any]:
        return {rule for rule, outcome in self._counts if outcome == wanted}
