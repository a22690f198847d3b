"""What `docs/design.md` says of the code is true."""

import doctest
import subprocess
import sys

import polars as pl

from tests.support import ROOT, write

PLAIN_TABLES = pl.Config(
    tbl_cols=-1,
    tbl_formatting="ASCII_MARKDOWN",
    tbl_hide_dataframe_shape=True,
    tbl_hide_column_data_types=True,
    tbl_width_chars=200,
    fmt_str_lengths=80,
    apply_on_context_enter=True,
)

SHORT_STRINGS = """
from typing import Annotated, ClassVar

import polars as pl

import pipeline
import pipeline.rules.checks as checks
from pipeline.rules.checks.check import OBSERVED, Check, Verdict, both_are
from pipeline.rules.values import WHOLE_NUMBER, Entry


class Members(Entry):
    longest: Annotated[int, WHOLE_NUMBER] | None = None


class ShortStrings(Check, frozen=True):
    members = Members
    takes = both_are("string")
    columns: ClassVar = {"longest": pl.Int64}

    longest: int

    @classmethod
    def chosen(cls, entries, options, lists):
        return next((cls(one.field, one.longest) for one in entries if one.longest), None)

    @staticmethod
    def judge(rows):
        fits = OBSERVED.str.len_bytes() <= pl.col("longest")
        return rows.with_columns(agrees=pl.when(fits).then(True), delta=None, allowed=None)

    def settle(self, target, observed):
        return Verdict(len(observed) <= self.longest)


checks.CHECKS = (ShortStrings, *checks.CHECKS)
side = [{"ascii": "ab", "long": "abc", "wide": "éé"}]
rules = {"tolerances": [{"field": "/*", "longest": 2}]}
leaves = pipeline.compare_pairs(pl.DataFrame({"target": side, "observed": side}), rules)
print(*leaves.filter("deviates").select("path", "rule").rows())
"""


def test_the_walk_through_shows_the_real_tables():
    with PLAIN_TABLES:
        failed, attempted = doctest.testfile(str(ROOT / "docs/design.md"), module_relative=False)
    assert attempted > 0
    assert failed == 0


def test_a_new_kind_of_check_needs_only_its_class_and_sees_equal_sides():
    script = write("short_strings.py", SHORT_STRINGS)
    assert subprocess.check_output([sys.executable, script], text=True) == "('/long', '/*')\n"
