"""What a kind of check has to provide: its options, expression, exact fallback and explanation."""

from collections.abc import Callable, Collection, Sequence
from datetime import date
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import polars as pl

from pipeline.rules.values import Entry, Listed, Strict

TARGET, OBSERVED = pl.col("target_value"), pl.col("observed_value")


def both_are(type_: str) -> pl.Expr:
    return (pl.col("target_type") == type_) & (pl.col("observed_type") == type_)


def with_each(texts: pl.Series, where: pl.Series, spell: Callable[[str], str | None]) -> pl.Series:
    """Respells in Python the few texts that no expression can."""
    row = where.fill_null(False).arg_true()
    return texts.clone().scatter(row, pl.Series(map(spell, texts[row]), dtype=pl.String))


class Verdict(NamedTuple):
    agrees: bool
    delta: float | None = None
    allowed: float | None = None


class Check(msgspec.Struct, frozen=True):
    """A subclass is a kind of check, and an instance is that check as one path gets it."""

    members: ClassVar[type[Entry] | None] = None
    """The members that this kind adds to an entry of `tolerances`. Each defaults to None."""
    set_by: ClassVar[tuple[str, ...]] = ()
    """Those of them that set the check. An entry may have one, of all the kinds'."""
    needs: ClassVar[str] = "it takes none of those"
    """Ends the warning about an entry that never applied, after the types that it met."""
    options: ClassVar[type[Strict] | None] = None
    """The options that it adds to a rules file, an override and a record."""
    takes: ClassVar[pl.Expr]
    """Which rows it judges, by their types and values. It sees them even if both are equal."""
    also_reads: ClassVar[tuple[str, ...]] = ()
    """The columns of the rows that `judge` needs beside the two values: their types."""
    columns: ClassVar[dict[str, type[pl.DataType]]] = {}
    """The attributes of the check that `judge` needs as columns, with their types."""

    field: str | None
    """The pattern of the entry that set the check, which the report shows as `rule`."""

    @classmethod
    def chosen(cls, entries: Sequence[Any], options: Any, lists: Collection[Listed]) -> Self | None:
        """The check for a path, or None if this kind does not apply there.

        `entries` are those that match the path, the winner first. `options` are those in force,
        and `lists` those that the path is on.
        """
        raise NotImplementedError

    @classmethod
    def with_settings(
        cls, rows: pl.DataFrame, checks: Sequence[Self | None], run_date: date
    ) -> pl.DataFrame:
        """Adds the `columns` of each row's check. There is one check for each `rule_id`."""
        settings = (
            pl.Series(
                name, [check and getattr(check, name) for check in checks], type_, strict=False
            )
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
        """The exact verdict, if `judge` leaves any row open. A `RecordError` rejects the pair."""
        raise NotImplementedError

    @staticmethod
    def meanings(leaves: pl.DataFrame) -> pl.Series:
        """Returns one text for all the values that it calls equal, tolerances aside.

        Peers vote with these. It takes the observed side of some rows, with the check's `columns`,
        and leaves null what it has no say on.
        """
        return pl.repeat(None, len(leaves), dtype=pl.String, eager=True)

    def doubts(self, target: str, observed: str) -> bool:
        """Whether `settle` may have read these values otherwise than the rules' author meant."""
        return False

    def explain(self) -> tuple[str, str]:
        """A heading and a line for `twindiff explain`."""
        raise NotImplementedError
