"""What can go wrong, split by who has to act."""

import os
import traceback
from typing import Literal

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
"""Why a record is rejected."""

SEE_INIT = "twindiff init FILE prints a job that fits a file"
"""How a message ends if it is about flags that do not fit the input. A run never guesses."""


class TwindiffError(Exception):
    """A failure with a message fit for the person who started the job."""


class UsageError(TwindiffError):
    """Wrong arguments, rules or input: someone has to change them, a retry will not help."""


class TransientError(TwindiffError):
    """A late export, a failed write or a lost worker: a retry may mend it."""


class TwindiffWarning(UserWarning):
    """What a command prints as a warning, where a function has no summary to put it in."""


class RecordError(Exception):
    """One record is bad. It becomes a row of `rejects`, so the message never quotes it."""

    def __init__(
        self, reason: Reason, cause: str, detail: str | None = None, advised: str | None = None
    ) -> None:
        """Many records may share a `cause`. The `detail` is this record's own, as a position.

        `advised` is the cause with advice that quotes the record, and so only for its sender.
        """
        super().__init__(reason, cause, detail, advised)
        self.reason: Reason = reason
        self.cause = cause
        self.detail = detail
        self.advised = advised

    @property
    def message(self) -> str:
        return f"{self.cause} ({self.detail})" if self.detail else self.cause

    def bare(self) -> "RecordError":
        """Returns a copy to keep: a raised error holds on to its stack, and so to the record."""
        return RecordError(self.reason, self.cause, self.detail, self.advised)


def type_of(error: BaseException) -> str:
    """Stands for a library's message, which may quote the input. Raise `from` the error."""
    return f"{type(error).__name__} (for its message, see __cause__ or set TWINDIFF_DEBUG=1)"


def where_it_arose(error: BaseException) -> str:
    """A library's own words may quote the input, and so a secret."""
    frames = traceback.extract_tb(error.__traceback__)
    # `<frozen os>` would not tell whose line has asked for a missing variable.
    *_, last = (frame for frame in frames if not frame.filename.startswith("<frozen"))
    return f"{type(error).__name__} in {os.path.basename(last.filename)}, line {last.lineno}"
