"""What can go wrong, split by who has to act."""

import os
import traceback
from typing import Literal

RejectReason = Literal[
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

INIT_ADVICE = "twindiff init FILE prints a job that fits a file"
"""The end of a message about flags that do not fit the input, as a run never guesses them."""


class TwindiffError(Exception):
    """A failure with a message fit for the person who started the job."""


class UsageError(TwindiffError):
    """Wrong arguments, rules or input: someone has to change them, a retry will not help."""


class TransientError(TwindiffError):
    """A late export, a failed write or a lost worker: a retry may mend it."""


class TwindiffWarning(UserWarning):
    """A warning from a library function that returns no summary to put it in."""


class RecordError(Exception):
    """One record is bad. It becomes a row of `rejects`, so the message never quotes it."""

    def __init__(
        self,
        reason: RejectReason,
        cause: str,
        detail: str | None = None,
        advised: str | None = None,
    ) -> None:
        """Many records may share a `cause`. `detail` is specific to this one, such as a position.

        `advised` is the cause plus advice that quotes the record, so only its sender may see it.
        """
        super().__init__(reason, cause, detail, advised)
        self.reason: RejectReason = reason
        self.cause = cause
        self.detail = detail
        self.advised = advised

    @property
    def message(self) -> str:
        return f"{self.cause} ({self.detail})" if self.detail else self.cause

    def without_traceback(self) -> "RecordError":
        """Returns a copy with no traceback, which would keep the whole record in memory."""
        return RecordError(self.reason, self.cause, self.detail, self.advised)


def format_error_type(error: BaseException) -> str:
    """Names an error without its message, which may quote the input. Raise `from` the error."""
    return f"{type(error).__name__} (for its message, see __cause__ or set TWINDIFF_DEBUG=1)"


def locate_error(error: BaseException) -> str:
    """Returns an error's type, file and line, but not its message, which may quote a secret."""
    frames = traceback.extract_tb(error.__traceback__)
    # Skips frames such as `<frozen os>`, to name the line that asked for a missing variable.
    *_, last = (frame for frame in frames if not frame.filename.startswith("<frozen"))
    return f"{type(error).__name__} in {os.path.basename(last.filename)}, line {last.lineno}"
