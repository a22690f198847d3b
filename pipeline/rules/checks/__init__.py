"""The kinds of check that say whether two leaves agree. To add one, write it and list it here."""

from pipeline.rules.checks.check import Check
from pipeline.rules.checks.empties import Empties
from pipeline.rules.checks.numbers import Numbers, NumericStrings
from pipeline.rules.checks.strings import Strings
from pipeline.rules.checks.timestamps import Timestamps

CHECKS: tuple[type[Check], ...] = (Empties, Numbers, NumericStrings, Timestamps, Strings)
"""The first kind that judges a row decides. A row that none judges agrees if its texts match."""
