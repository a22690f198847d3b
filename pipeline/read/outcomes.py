"""What can become of a record once the ids of the whole run are settled."""

from enum import StrEnum, auto

from pipeline.base.errors import RecordError


class Outcome(StrEnum):
    """The SQL that settles the ids spells these in lower case."""

    COMPARED = auto()
    DELIVERED = auto()
    """A target that is compared in the shard of its observed record."""
    SUPERSEDED = auto()
    OTHER_SIDE_REJECTED = auto()
    UNUSED = auto()
    """A golden target that no observed record names."""
    REJECTED = auto()
    """Bad in itself. The outcomes below reject a good record."""
    REPEATED = auto()
    TIED = auto()
    UNORDERED = auto()
    TOO_OLD = auto()
    NO_TARGET = auto()
    NO_KEY = auto()


REJECTIONS = {
    Outcome.REPEATED: RecordError("duplicate_id", "an earlier record has this id"),
    Outcome.TIED: RecordError(
        "duplicate_id", "an earlier record has this id and the same --latest-by"
    ),
    Outcome.UNORDERED: RecordError(
        "invalid_record", "--latest-by finds both numbers and timestamps for this id"
    ),
    Outcome.TOO_OLD: RecordError(
        "stale", "the latest record of this id is older than --not-before"
    ),
    Outcome.NO_TARGET: RecordError("unknown_target", "no good target has the id at --target-key"),
    Outcome.NO_KEY: RecordError("unknown_target", "the record has nothing at --target-key"),
}
