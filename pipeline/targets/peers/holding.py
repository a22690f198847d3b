"""Decides where a group keeps its earlier target, and where the target follows tonight's vote.

Say that 20 devices had TLS on. Tonight it is off on

    5     there is no majority, so `true` is held
    20    and was an open deviation on 2: `true` is held, until `false` is accepted for good
    20    and was on everywhere the night before: the group has moved, and `false` is the target
"""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from pipeline.base.arrays.codes import encode_arrow
from pipeline.base.patterns import PatternSet
from pipeline.base.vocabulary import MASK
from pipeline.engine.batch_rules import MARKS, BatchRules
from pipeline.engine.judge.checking import are_alike
from pipeline.rules.book import Overrides, Rulebook

PLACE = ["group_id", "path"]

_VOTE, _EARLIER = pl.col("agreed"), pl.col("earlier_agreed")
_OBSERVED_TYPE, _OBSERVED_VALUE = pl.col("observed_type"), pl.col("observed_value")
_IS_A_FIRST_MAJORITY = (_EARLIER == "nothing") | (
    (_EARLIER == "present") & _VOTE.is_in(["value", "container"])
)
_HAS_NO_MAJORITY = (_VOTE == "nothing") | ((_VOTE == "present") & (_EARLIER != "absent"))
_OUTCOME = (
    pl.when(pl.col("is_reshaped") | _IS_A_FIRST_MAJORITY)
    .then(pl.lit("new"))
    .when(_HAS_NO_MAJORITY)
    .then(pl.lit("held"))
    .when("is_unchanged")
    .then(None)
    .when(pl.col("was_deviating") | pl.col("has_collapsed"))
    .then(pl.lit("held"))
    # The paths within a container tell how it has moved.
    .when((_VOTE == "container") | (_EARLIER == "container"))
    .then(pl.lit("new"))
    .otherwise(pl.lit("moved"))
)


@dataclass(frozen=True)
class Holding:
    """Compares values as the groups' votes did."""

    book: Rulebook
    overrides: Sequence[Overrides]
    """By the number of the group."""
    reshaped: PatternSet
    """Where the earlier targets no longer count."""

    def outcomes(self, contested: pl.DataFrame) -> pl.DataFrame:
        """Takes rows of `sql/peers/contested.sql`, and gives each its `outcome`.

        That is null where the vote only spells the target otherwise, or is within its tolerance.
        """
        rows = self._with_marks(contested).with_row_index("row")
        voted = rows.filter(~_HAS_NO_MAJORITY)
        earlier = voted.with_columns(observed_type="earlier_type", observed_value="earlier_value")
        unchanged = self._at_the_vote(earlier.filter(_EARLIER != "present"))["row"]
        others = voted.filter(~pl.col("row").is_in(unchanged.implode())).drop_nulls("deviating")
        deviating = self._at_the_vote(others.explode("deviating").unnest("deviating"))["row"]
        paths = filter(self.reshaped.covering, rows["path"].unique())
        rows = rows.with_columns(
            is_reshaped=pl.col("path").is_in(list(paths) if self.reshaped.patterns else []),
            is_unchanged=pl.col("row").is_in(unchanged.implode()),
            was_deviating=pl.col("row").is_in(deviating.implode()),
        )
        return rows.select(
            *contested.drop("deviating").columns,
            outcome=_OUTCOME,
            is_outvoted=_OUTCOME.eq_missing("held") & ~_HAS_NO_MAJORITY,
            waiver=pl.lit(None, pl.String),
        )

    def accepted(self, outvoted: pl.DataFrame, waived: pl.DataFrame) -> pl.DataFrame:
        """Returns each place where `most` devices are waived at the value that they voted for.

        `waived` counts the `devices` by place, observed value and `waiver`. The commonest is kept.
        """
        rows = self._at_the_vote(outvoted.drop("waiver").join(waived, PLACE))
        rows = rows.filter(pl.col("devices").sum().over(PLACE) >= pl.col("most"))
        by_reason = rows.group_by(*PLACE, "waiver").agg(pl.col("devices").sum())
        return by_reason.sort("devices", "waiver").unique(PLACE, keep="last").drop("devices")

    def _at_the_vote(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keeps the rows whose observed side is what the group voted for. A secret may be any."""
        batch = BatchRules.of_overrides(self.book, self.overrides)
        path, paths = encode_arrow(rows["path"].to_arrow())
        ruleset = batch.of_pair.take(rows["group_id"].to_numpy())
        rule_id, rules = batch.compared(ruleset, rows[MARKS].with_columns(path=path), paths)
        is_secret = _OBSERVED_VALUE.eq_missing(MASK)
        sides = rows.with_columns(
            target_type="type",
            target_value="value",
            observed_type=pl.when(is_secret).then(pl.lit("string")).otherwise(_OBSERVED_TYPE),
            rule_id=rule_id,
        )
        is_alike = (is_secret & (_VOTE == "value")) | are_alike(sides, rules)
        return rows.filter(
            pl.when(_VOTE == "present").then(_OBSERVED_TYPE.is_not_null()).otherwise(is_alike)
        )

    def _with_marks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of a path that no device has any more, only the rules tell which segments are names."""
        row = rows["names"].is_null().arg_true()
        places = [
            self.book.place(self.book.ruleset(self.overrides[group]), path)
            for group, path in (rows[PLACE][row].iter_rows() if self.book.namings else ())
        ]
        marks = (rows[name].fill_null(0) for name in MARKS)
        return rows.with_columns(
            mark.scatter(row[: len(places)], [getattr(place, mark.name) for place in places])
            for mark in marks
        )
