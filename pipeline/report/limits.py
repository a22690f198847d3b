"""The limits that the gate holds a night to."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from pipeline.base.errors import UsageError
from pipeline.base.vocabulary import Severity


@dataclass(frozen=True)
class Limit:
    """A count, or a percentage of some whole."""

    flag: str
    text: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]+|[0-9]*\.?[0-9]+ ?%", self.text):
            raise UsageError(f"{self.flag} takes a count such as 10, or a percentage such as 0.5%")

    def of(self, whole: int) -> int:
        if self.text.endswith("%"):
            return math.floor(Fraction(self.text.removesuffix("%")) * whole / 100)
        return int(self.text)


@dataclass(frozen=True)
class Limits:
    max_nonconforming: Limit
    max_rejects: Limit
    min_documents: int | None
    max_absent: Limit | None
    severity: Severity | None = None
    """The least that counts for `max_nonconforming`."""
