"""Strings agree when they are equal in Unicode NFC, and if asked, whatever their case."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import polars as pl
from pydantic import Field

from pipeline.rules.checks.check import OBSERVED, TARGET, Check, Verdict, both_are, map_where
from pipeline.rules.values import Entry, PatternList, Strict
from pipeline.syntax.values import canonical_string


class Options(Strict):
    case_insensitive_strings: bool = Field(
        default=False, description="Fold the case of string values."
    )


def folds_case(options: Any, lists: Collection[PatternList]) -> bool:
    return bool(options.case_insensitive_strings) or PatternList.ANY_CASE in lists


def is_ascii(text: pl.Expr) -> pl.Expr:
    return text.str.len_chars() == text.str.len_bytes()


class Strings(Check, frozen=True):
    options = Options
    takes = both_are("string") & (TARGET != OBSERVED)
    columns: ClassVar = {"fold_case": pl.Boolean}

    fold_case: bool

    @classmethod
    def chosen(
        cls, entries: Sequence[Entry], options: Options, lists: Collection[PatternList]
    ) -> Self:
        return cls(None, folds_case(options, lists))

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        """Different text can only be equal through case folding or Unicode composition."""
        surely_differ = is_ascii(TARGET) & is_ascii(OBSERVED) & ~pl.col("fold_case")
        return rows.with_columns_seq(
            agrees=pl.when(surely_differ).then(False), delta=None, allowed=None
        )

    def settle(self, target: str, observed: str) -> Verdict:
        fold = self.fold_case
        return Verdict(canonical_string(target, fold) == canonical_string(observed, fold))

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        """Returns canonical strings, led by a quote so that none equals a number or `true`."""
        folds = leaves["fold_case"]
        text = pl.when(folds & is_ascii(OBSERVED)).then(OBSERVED.str.to_lowercase())
        is_string = pl.col("observed_type") == "string"
        texts = leaves.select(pl.when(is_string).then(text.otherwise(OBSERVED))).to_series()
        needs_python = leaves.select(is_string & ~is_ascii(OBSERVED)).to_series()
        for fold_case in (False, True):
            spell = partial(canonical_string, fold_case=fold_case)
            texts = map_where(texts, needs_python & (folds == fold_case), spell)
        return '"' + texts

    def explain(self) -> tuple[str, str]:
        return "strings", "equal, whatever their case" if self.fold_case else "equal"
