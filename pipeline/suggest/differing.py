"""The values of a group that differ from their targets, and what can be said of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from pipeline.suggest.proposals import (
    FEWEST_DEVICES,
    MOST,
    NEARLY_ALL,
)
from pipeline.suggest.spread import Floats, Spread, spread_of
from pipeline.suggest.survey import Group, devices_in

_MANY_NUMBERS, _MANY_STRINGS = 30, 50
_USABLE = 1e-150, 1e150
"""With distances beyond these, the arithmetic of a spread could overflow."""


@dataclass(frozen=True)
class Values:
    """The rows of a group in which both sides have a value of one kind, and the two differ."""

    group: Group
    kind: str
    rows: pl.DataFrame

    @cached_property
    def share(self) -> float:
        return self.group.share(self.rows)

    @cached_property
    def distinct(self) -> int:
        return self.rows["observed_value"].n_unique()

    @property
    def are_many(self) -> bool:
        many = _MANY_STRINGS if self.kind == "strings" else _MANY_NUMBERS
        commonest = max(self.rows["observed_value"].unique_counts())
        rows = len(self.rows)
        return self.distinct >= min(many, 0.9 * rows) and bool(commonest < MOST * rows)

    @property
    def are_whole(self) -> bool:
        return bool((self.numbers("distance") % 1 == 0).all())

    def mostly(self, condition: pl.Expr) -> bool:
        return len(self.rows.filter(condition)) > MOST * len(self.rows)

    @property
    def always_change(self) -> bool:
        deviating = self.group.share(self.rows.filter("deviates"))
        return self.share >= NEARLY_ALL and deviating > MOST and self.are_many

    def numbers(self, column: str) -> Floats:
        return self.rows[column].fill_null(0).to_numpy()

    @cached_property
    def size(self) -> Floats:
        return np.maximum(abs(self.numbers("target_number")), abs(self.numbers("observed_number")))

    @cached_property
    def spread(self) -> Spread:
        return spread_of(self.numbers("distance"), self.size)


def values_of(group: Group, *, takes_quoted: bool) -> Values | None:
    """Returns those of the commonest kind, unless too few devices deviate by them."""
    as_numbers = pl.col("kind").replace({"quoted": "numbers" if takes_quoted else "strings"})
    differ = pl.coalesce(pl.col("distance") != 0, pl.col("deviates") & pl.col("spelling").is_null())
    rows = group.rows.with_columns(kind=as_numbers).drop_nulls("kind").filter(differ)
    if not takes_quoted:
        rows = rows.filter(pl.col("status") != "type_mismatch")
    if len(devices_in(rows.filter("deviates"))) < FEWEST_DEVICES:
        return None
    kind = rows["kind"].mode().sort()[0]
    rows = rows.filter(kind=kind)
    rows = rows if kind == "strings" else rows.filter(pl.col("distance").abs().is_between(*_USABLE))
    return Values(group, kind, rows) if len(rows) >= FEWEST_DEVICES else None
