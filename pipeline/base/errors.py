"""What can go wrong, split by who has to act."""

from pipeline.base.vocabulary import Reason


class TwindiffError(Exception):
    """A failure with a message fit for the person who started the job."""


class UsageError(TwindiffError):
    """Wrong arguments, rules or input: someone has to change them, a retry will not help."""


class TransientError(TwindiffError):
    """A late export, a failed write or a lost worker: a retry may mend it."""


class RecordError(Exception):
    """One record is bad. It becomes a row of `rejects`, so the message never quotes it."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason: Reason = reason
        self.message = message

    def bare(self) -> "RecordError":
        """A copy to keep: a raised error holds on to its stack, and so to the whole record."""
        return RecordError(self.reason, self.message)
