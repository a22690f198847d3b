"""The words and limits that every stage shares."""

from enum import IntEnum
from typing import Literal, get_args

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_PATH_BYTES = 4 << 10
MAX_NAME_BYTES = 1 << 10
"""Of an id or a label. Each is repeated in every row of its device's drift."""

SIDES = ("target", "observed")
GAP = "?"
"""In a reshaped document and its shape: a scalar that only uses up the number of an element."""
EMPTY_DOCUMENT = r"^\s*\{\s*\}"
"""A regular expression for the JSON of an object with no members."""

Reason = Literal[
    "invalid_json",
    "invalid_record",
    "invalid_rules",
    "too_many_fields",
    "too_large",
    "duplicate_id",
    "unknown_target",
    "stale",
]


class JsonType(IntEnum):
    """Scalars come first, so that one comparison tells them from containers."""

    NUMBER = 0
    STRING = 1
    BOOLEAN = 2
    NULL = 3
    OBJECT = 4
    ARRAY = 5


class Status(IntEnum):
    IN_TOLERANCE = 0
    OUT_OF_TOLERANCE = 1
    MISSING_IN_OBSERVED = 2
    UNEXPECTED_IN_OBSERVED = 3
    TYPE_MISMATCH = 4


Severity = Literal["minor", "major", "critical"]

MASK = "***"
"""What stands in the report for a secret."""

SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""From the least to the worst."""
TYPE_NAMES = tuple(member.name.lower() for member in JsonType)
STATUS_NAMES = tuple(member.name.lower() for member in Status)
