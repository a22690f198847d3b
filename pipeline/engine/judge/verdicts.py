"""Passes a batch through the sieves, and has what falls through all of them settled exactly."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

import polars as pl

from pipeline.base.canonical import EXACT
from pipeline.engine.judge import expressions
from pipeline.engine.judge.exact import settle
from pipeline.rules.ruleset import Rule

_FOREVER = Decimal(10**12)
"""More seconds than lie between any two timestamps."""

_RESULT = [
    *("pair", "path", "status", "deviates", "target_type", "observed_type"),
    *("target_value", "observed_value", "delta", "allowed", "unit", "field"),
]
_ANSWER = {"agrees": pl.Boolean, "delta": pl.Float64, "allowed": pl.Float64}
_QUESTION = ["target_value", "observed_value", "is_numbers", "rule"]
_FOR_EVERY_ROW = ["floor", "ratio", "unit", "field", "allow_unexpected", "has_seconds"]
_FOR_A_CLOSER_LOOK = ["fold_case", "seconds", "nanoseconds", "seconds_field"]


@dataclass(frozen=True)
class Verdicts:
    rows: pl.DataFrame
    out_of_range: list[int]
    """The pairs in which a compared number lies beyond the range of a double."""


class Judge:
    def __init__(self, rules: list[Rule]) -> None:
        self._rules, self._table = rules, _rule_table(rules)

    def prepare(self, plan: pl.DataFrame) -> pl.DataFrame:
        """Adds all that follows from a row's types and its rule."""
        return _collect(expressions.by_types(self._with_rule(plan, _FOR_EVERY_ROW).lazy()))

    def decide(self, rows: pl.DataFrame) -> Verdicts:
        rows = _collect(expressions.by_text(rows.lazy()))
        columns = [*_QUESTION, "target", "floor", "ratio", "may_be_times"]
        closer = rows[columns].with_row_index("at").filter(rows["doubtful"])
        closer = self._with_rule(closer, _FOR_A_CLOSER_LOOK)
        judged = _collect(expressions.by_values(closer.lazy()))
        doubtful = judged[_QUESTION].with_row_index("at").filter(judged["doubtful"])
        rows = _answered(rows, _answered(judged, self._settled(doubtful), _ANSWER), _ANSWER)
        if closer["may_be_times"].any():
            times = _collect(expressions.as_timestamps(closer.lazy()))
            rows = _answered(rows, times, [*_ANSWER, "field"])
        out_of_range = rows["pair"].filter(rows["agrees"].is_null()).unique().to_list()
        return Verdicts(_collect(expressions.verdict(rows.lazy()).select(_RESULT)), out_of_range)

    def _with_rule(self, rows: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        return rows.hstack(self._table[columns][rows["rule"]])

    def _settled(self, doubtful: pl.DataFrame) -> pl.DataFrame:
        """Each distinct question is answered once."""
        if doubtful.is_empty():
            return doubtful
        distinct = doubtful[_QUESTION].unique()
        answers = [
            settle(target, observed, is_numbers, self._rules[rule])
            for target, observed, is_numbers, rule in distinct.iter_rows()
        ]
        distinct = distinct.hstack(pl.DataFrame(answers, schema=_ANSWER, orient="row"))
        return doubtful.join(distinct, _QUESTION, maintain_order="left")


def _answered(rows: pl.DataFrame, answers: pl.DataFrame, columns: Iterable[str]) -> pl.DataFrame:
    if answers.is_empty():
        return rows
    return rows.with_columns(rows[name].scatter(answers["at"], answers[name]) for name in columns)


def _collect(rows: pl.LazyFrame) -> pl.DataFrame:
    """A batch is small enough that planning and streaming would cost more than they save."""
    return rows.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())


def _rule_table(rules: list[Rule]) -> pl.DataFrame:
    units = _enum(rule.unit for rule in rules)
    fields = _enum(field for rule in rules for field in (rule.number_field, rule.seconds_field))
    seconds = [rule.seconds or Decimal(0) for rule in rules]
    whole = [int(EXACT.scaleb(min(one, _FOREVER), 9)) for one in seconds]
    return pl.DataFrame(
        [
            pl.Series("floor", [float(rule.floor) for rule in rules], pl.Float64),
            pl.Series("ratio", [float(rule.ratio) for rule in rules], pl.Float64),
            pl.Series("unit", [rule.unit for rule in rules], units),
            pl.Series("field", [rule.number_field for rule in rules], fields),
            pl.Series("allow_unexpected", [rule.allow_unexpected for rule in rules], pl.Boolean),
            pl.Series("fold_case", [rule.fold_case for rule in rules], pl.Boolean),
            pl.Series("has_seconds", [rule.seconds is not None for rule in rules], pl.Boolean),
            pl.Series("seconds", list(map(float, seconds)), pl.Float64),
            pl.Series("nanoseconds", whole, pl.Int128),
            pl.Series("seconds_field", [rule.seconds_field for rule in rules], fields),
        ]
    )


def _enum(words: Iterable[str | None]) -> pl.Enum:
    return pl.Enum(sorted({word for word in words if word is not None}))
