"""What a kind of check has to provide: its options, expression, exact fallback and explanation."""

from collections.abc import Callable, Collection, Sequence
from datetime import date
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import polars as pl

from pipeline.rules.values import Entry, PatternList, Strict

TARGET, OBSERVED = pl.col("target_value"), pl.col("observed_value")
"""The two values of a row, as text. A number is as it was written, and a string has no quotes."""


def both_are(type_: str) -> pl.Expr:
    return (pl.col("target_type") == type_) & (pl.col("observed_type") == type_)


def map_where(texts: pl.Series, where: pl.Series, spell: Callable[[str], str | None]) -> pl.Series:
    """Maps the selected texts in Python, for the few that no Polars expression can handle."""
    row = where.fill_null(False).arg_true()
    return texts.clone().scatter(row, pl.Series(map(spell, texts[row]), dtype=pl.String))


class Verdict(NamedTuple):
    """`delta` is observed less target, and `allowed` its limit. None where there is no distance."""

    agrees: bool
    delta: float | None = None
    allowed: float | None = None


class Check(msgspec.Struct, frozen=True):
    """A subclass is a kind of check, and an instance is that check with one path's settings."""

    members: ClassVar[type[Entry] | None] = None
    """The members that this kind adds to an entry of `tolerances`. Each defaults to None."""
    set_by: ClassVar[tuple[str, ...]] = ()
    """The members that select this kind. An entry may have only one, across all kinds."""
    needs: ClassVar[str] = "it takes none of those"
    """Ends the warning "the tolerance for /a never applied: its values are string, and ..."."""
    options: ClassVar[type[Strict] | None] = None
    """The options that this kind adds to a rules file, an override and a record."""
    takes: ClassVar[pl.Expr]
    """Which rows this kind judges, by their types and values. It sees equal sides too."""
    also_reads: ClassVar[tuple[str, ...]] = ()
    """The type columns that `judge` needs besides the two values."""
    columns: ClassVar[dict[str, type[pl.DataType]]] = {}
    """The attributes of the check that `judge` needs as columns, with their types."""

    field: str | None
    """The pattern of the entry that set the check, which the report shows as `rule`."""

    @classmethod
    def chosen(
        cls, entries: Sequence[Any], options: Any, lists: Collection[PatternList]
    ) -> Self | None:
        """Returns the check for a path, or None if this kind does not apply there.

        `entries` are the tolerances that match the path, best first. `options` are the options in
        force, and `lists` the pattern lists that the path is on. Each kind chooses by itself, so
        to yield to a better entry of another kind, return None on meeting that entry.
        """
        raise NotImplementedError

    @classmethod
    def with_settings(
        cls, rows: pl.DataFrame, checks: Sequence[Self | None], run_date: date
    ) -> pl.DataFrame:
        """Adds the `columns` of each row's check. A row's `rule_id` is its index in `checks`."""
        settings = (
            pl.Series(name, [one and getattr(one, name) for one in checks], type_, strict=False)
            for name, type_ in cls.columns.items()
        )
        return rows.hstack([column[rows["rule_id"]] for column in settings])

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        """Adds the columns of a `Verdict` to the rows that the check `takes`.

        Drop a row to decline it, and the next kind in `CHECKS` decides. Leave `agrees` null where
        the call is too close, and `settle` decides, on the two values as they are left here.
        """
        raise NotImplementedError

    def settle(self, target: str, observed: str) -> Verdict:
        """Decides exactly a row that `judge` left open. A `RecordError` rejects the pair."""
        raise NotImplementedError

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        """Returns a canonical text for each value, so that equal values vote together as peers.

        `leaves` has the observed side of some rows, and the check's `columns`. Tolerances play no
        part. A value that this kind does not judge gets null.
        """
        return pl.repeat(None, len(leaves), dtype=pl.String, eager=True)

    def doubts(self, target: str, observed: str) -> bool:
        """Whether `settle` may have misread these values, which deserves a warning."""
        return False

    def explain(self) -> tuple[str, str]:
        """Returns a heading of one word, and a line, for `twindiff explain`."""
        raise NotImplementedError
