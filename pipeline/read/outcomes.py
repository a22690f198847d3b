"""What can become of a record, and the tallies of what tasks count while they read.

Tallies add up, and stay small whatever the input.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from itertools import islice
from typing import NamedTuple, Self

import pyarrow as pa

from pipeline.support.errors import RecordError, RejectReason

DAYS_TO_GO_STALE = 7
_MAX_NAMES = 40
_MAX_NAME_LENGTH = 300
_MAX_SCALARS = 500
_MAX_CAUSES_PER_TASK = 40


class Outcome(StrEnum):
    """What became of a record. The SQL in `pairing/ids.py` spells these names in lower case."""

    COMPARED = auto()
    DELIVERED = auto()
    """A target that is compared in the shard of its observed record."""
    SUPERSEDED = auto()
    OTHER_SIDE_REJECTED = auto()
    UNUSED = auto()
    """A golden target that no observed record names."""
    LEFT = auto()
    """The device has left the fleet: it did not report, and the inventory does not list it."""
    UNMANAGED = auto()
    """A live object with no manifest."""
    REJECTED = auto()
    """The record is bad in itself. The outcomes below reject a good record."""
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


class _NameSample:
    """The first few distinct names, in the order in which they were seen."""

    def __init__(self, limit: int = _MAX_NAMES) -> None:
        self._limit = limit
        self._names: dict[str, None] = {}

    def __iadd__(self, names: Iterable[str]) -> Self:
        if len(self._names) < self._limit:
            self._names.update(
                (name[:_MAX_NAME_LENGTH], None) for name in islice(names, self._limit)
            )
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class Tally:
    """Counts that `+=` merges field by field: sets are united, and all other fields are added."""

    def __iadd__(self, other: Self) -> Self:
        for name in (member.name for member in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, set):
                mine |= theirs
            else:
                mine += theirs
            setattr(self, name, mine)
        return self


class _RejectCause(NamedTuple):
    reason: RejectReason
    text: str


class _RejectCauses:
    """Why records were rejected: how often for each cause, and where each was first seen."""

    def __init__(self) -> None:
        self.counts: Counter[_RejectCause] = Counter()
        self.examples: dict[_RejectCause, str] = {}

    def __iadd__(self, other: Self) -> Self:
        self.counts += other.counts
        self.examples = other.examples | self.examples
        return self


@dataclass
class FeedTally(Tally):
    records: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    """What became of the records that were not rejected."""
    rejects: Counter[RejectReason] = field(default_factory=Counter)
    causes: _RejectCauses = field(default_factory=_RejectCauses)
    with_an_id: int = 0
    without_an_id: int = 0
    """How many records are good but for the missing id."""
    flags_found: set[str] = field(default_factory=set)
    """The flags that point at an id or a time, and found one in some record."""
    flags_missed: set[str] = field(default_factory=set)
    """The flags that point at an id or a time, and found none in some record."""
    pages: int = 0
    last_pages: int = 0
    """How many of a platform's pages do not point to a next page."""
    scalars: _NameSample = field(default_factory=lambda: _NameSample(_MAX_SCALARS))
    """Pointers into the first record that lacks an id, a time or a label, from the top down."""
    skipped_fields: _NameSample = field(default_factory=_NameSample)
    empty_files: _NameSample = field(default_factory=_NameSample)
    misread_files: _NameSample = field(default_factory=_NameSample)
    """The files that were assumed to be JSONL, and in which most lines are not JSON."""
    rows_left_out: _NameSample = field(default_factory=_NameSample)
    """The rows of CSV files that hold units or totals."""
    unused_targets: _NameSample = field(default_factory=_NameSample)
    ambiguous_values: int = 0
    """How many unquoted values YAML 1.1 and 1.2 read differently, where no version was given."""
    ambiguous_locations: _NameSample = field(default_factory=_NameSample)

    def count_rejects(self, rejects: pa.Table) -> None:
        """Counts rows of the `rejects` table, which must also have the column `cause`."""
        causes = list(
            map(_RejectCause, rejects["reason"].to_pylist(), rejects["cause"].to_pylist())
        )
        examples = self.causes.examples
        for cause, count in Counter(causes).items():
            self.rejects[cause.reason] += count
            if cause not in examples and len(examples) < _MAX_CAUSES_PER_TASK:
                (first,) = rejects.slice(causes.index(cause), 1).to_pylist()
                examples[cause] = "{source}:{record}: {message}".format_map(first)
            if cause in examples:
                self.causes.counts[cause] += count
