"""What a task counted and noticed. Tallies add up, and stay small whatever the input.

What can become of a record, and what was counted and noticed in one feed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from itertools import islice
from typing import NamedTuple, Self

import pyarrow as pa

from pipeline.support.errors import Reason, RecordError

_NAMES_KEPT = 40
_LONGEST_NAME = 300


class Names:
    """The first few distinct names, in the order in which they were seen."""

    def __init__(self, most: int = _NAMES_KEPT) -> None:
        self._most = most
        self._names: dict[str, None] = {}

    def __iadd__(self, names: Iterable[str]) -> Self:
        if len(self._names) < self._most:
            self._names.update((name[:_LONGEST_NAME], None) for name in islice(names, self._most))
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class Tally:
    """`+=` adds field by field: numbers, counters, `Names` and tallies add up, and sets unite."""

    def __iadd__(self, other: Self) -> Self:
        for name in (member.name for member in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, set):
                mine |= theirs
            else:
                mine += theirs
            setattr(self, name, mine)
        return self


DAYS_TO_GO_STALE = 7
SCALARS_KEPT = 500
_CAUSES_A_TASK = 40


class Outcome(StrEnum):
    """The SQL that settles the ids spells these in lower case."""

    COMPARED = auto()
    DELIVERED = auto()
    """A target that is compared in the shard of its observed record."""
    SUPERSEDED = auto()
    OTHER_SIDE_REJECTED = auto()
    UNUSED = auto()
    """A golden target that no observed record names."""
    LEFT = auto()
    """Of a device that did not report, and that the inventory does not list."""
    UNMANAGED = auto()
    """A live object with no manifest."""
    REJECTED = auto()
    """Bad in itself. The outcomes below reject a good record."""
    CONFLICTING = auto()
    TIED = auto()
    UNORDERED = auto()
    TOO_OLD = auto()
    FAR_BEHIND = auto()
    NO_TARGET = auto()
    NO_KEY = auto()
    AMBIGUOUS = auto()


REJECTIONS = {
    Outcome.CONFLICTING: RecordError(
        "duplicate_id", "another record has this id and differs; --latest-by would order them"
    ),
    Outcome.TIED: RecordError(
        "duplicate_id", "another record has this id and the same --latest-by, and differs"
    ),
    Outcome.UNORDERED: RecordError(
        "invalid_record", "--latest-by finds both numbers and timestamps for this id"
    ),
    Outcome.TOO_OLD: RecordError(
        "stale", "the latest record of this id is older than --not-before"
    ),
    Outcome.FAR_BEHIND: RecordError(
        "stale",
        f"the latest record of this id is over {DAYS_TO_GO_STALE} days older than the median"
        " device's; --not-before sets another limit",
    ),
    Outcome.NO_TARGET: RecordError("unknown_target", "no good target has the id at --target-key"),
    Outcome.NO_KEY: RecordError("unknown_target", "the record has nothing at --target-key"),
    Outcome.AMBIGUOUS: RecordError(
        "invalid_record", "the manifest names no namespace, and several have its kind and name"
    ),
}


class Cause(NamedTuple):
    reason: Reason
    text: str


class Causes:
    """Why records were rejected: how often for each cause, and where each was first seen."""

    def __init__(self) -> None:
        self.counts: Counter[Cause] = Counter()
        self.examples: dict[Cause, str] = {}

    def __iadd__(self, other: Self) -> Self:
        self.counts += other.counts
        self.examples = other.examples | self.examples
        return self


@dataclass
class FeedTally(Tally):
    records: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    """What became of the records that were not rejected."""
    rejects: Counter[Reason] = field(default_factory=Counter)
    causes: Causes = field(default_factory=Causes)
    with_an_id: int = 0
    without_an_id: int = 0
    """Only records that are otherwise good."""
    flags_found: set[str] = field(default_factory=set)
    """Of the flags that point at an id or a time, those that found something in some record."""
    flags_missed: set[str] = field(default_factory=set)
    """Those that found nothing in some record."""
    pages: int = 0
    last_pages: int = 0
    """Those of a platform's pages that do not point to a next one."""
    scalars: Names = field(default_factory=lambda: Names(SCALARS_KEPT))
    """Pointers into the first record that lacks an id, a time or a label, from the top down."""
    fields_passed_over: Names = field(default_factory=Names)
    empty_files: Names = field(default_factory=Names)
    misread_files: Names = field(default_factory=Names)
    """Those that were assumed to be JSONL, and in which most lines are no JSON."""
    rows_left_out: Names = field(default_factory=Names)
    """Of CSV files: units and totals."""
    unused_targets: Names = field(default_factory=Names)
    ambiguous_values: int = 0
    """The plain values that YAML 1.1 and 1.2 read differently, where neither was named."""
    ambiguous_places: Names = field(default_factory=Names)

    def count_rejects(self, rejects: pa.Table) -> None:
        """Takes rows of `rejects` that also have their `cause`."""
        causes = list(map(Cause, rejects["reason"].to_pylist(), rejects["cause"].to_pylist()))
        examples = self.causes.examples
        for cause, count in Counter(causes).items():
            self.rejects[cause.reason] += count
            if cause not in examples and len(examples) < _CAUSES_A_TASK:
                (first,) = rejects.slice(causes.index(cause), 1).to_pylist()
                examples[cause] = "{source}:{record}: {message}".format_map(first)
            if cause in examples:
                self.causes.counts[cause] += count
