"""What the ledger can decide about a good record.

Besides the rejections here, a record is `compared` or `superseded`. In feeds it may also be
`other_side_rejected`, `unused` (a golden target), or `delivered` (a target that is compared where
its observed record is).
"""

from pipeline.base.errors import RecordError

REJECTIONS = {
    "repeated": RecordError("duplicate_id", "an earlier record has this id"),
    "tied": RecordError("duplicate_id", "an earlier record has this id and the same --latest-by"),
    "unordered": RecordError(
        "invalid_record", "--latest-by finds both numbers and timestamps for this id"
    ),
    "too_old": RecordError("stale", "the latest record of this id is older than --not-before"),
    "no_target": RecordError("unknown_target", "no good target has the id at --target-key"),
    "no_key": RecordError("unknown_target", "the record has nothing at --target-key"),
}
