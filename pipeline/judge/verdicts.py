"""Runs the expressions over a batch, and has their doubtful rows settled."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

import polars as pl

from pipeline.canonical import EXACT
from pipeline.judge import expressions
from pipeline.judge.exact import settle
from pipeline.rules.ruleset import Rule

_FOREVER = Decimal(10**12)
"""More seconds than lie between any two timestamps."""

_RESULT = [
    *("pair", "path", "status", "deviates", "target_type", "observed_type"),
    *("target_value", "observed_value", "delta", "allowed", "unit", "field"),
]
_SETTLED = {"agrees": pl.Boolean, "delta": pl.Float64, "allowed": pl.Float64}


@dataclass(frozen=True)
class Verdicts:
    rows: pl.DataFrame
    out_of_range: list[int]
    """The pairs in which a compared number lies beyond the range of a double."""


class Judge:
    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules
        self._has_time_rules = any(rule.seconds is not None for rule in rules)

    def prepare(self, plan: pl.DataFrame) -> pl.DataFrame:
        """Adds all that follows from a row's types and its rule."""
        rule_of_row = self._rule_table()[plan["rule"]]
        return expressions.by_types(plan.hstack(rule_of_row).lazy()).collect(engine="in-memory")

    def decide(self, rows: pl.DataFrame) -> Verdicts:
        rows = (
            expressions.by_values(rows.lazy(), has_time_rules=self._has_time_rules)
            .select(
                *{*_RESULT} - {"deviates"},
                "rule",
                "is_numbers",
                "allow_unexpected",
                "agrees",
                "doubtful",
            )
            .collect(engine="in-memory")
        )
        rows = self._settled(rows)
        out_of_range = rows["pair"].filter(rows["agrees"].is_null()).unique().to_list()
        decided = expressions.verdict(rows.lazy()).select(_RESULT).collect(engine="in-memory")
        return Verdicts(decided, out_of_range)

    def _settled(self, rows: pl.DataFrame) -> pl.DataFrame:
        doubtful = rows["doubtful"].arg_true()
        if doubtful.is_empty():
            return rows
        cases = rows.select("target_value", "observed_value", "is_numbers", "rule")[doubtful]
        distinct = cases.unique()
        answers = pl.DataFrame(
            [
                settle(target, observed, is_numbers, self._rules[rule])
                for target, observed, is_numbers, rule in distinct.iter_rows()
            ],
            schema=_SETTLED,
            orient="row",
        )
        cases = cases.join(distinct.hstack(answers), cases.columns, "left", maintain_order="left")
        return rows.with_columns(rows[name].scatter(doubtful, cases[name]) for name in _SETTLED)

    def _rule_table(self) -> pl.DataFrame:
        rules = self._rules
        units = _enum(rule.unit for rule in rules)
        fields = _enum(field for rule in rules for field in (rule.number_field, rule.seconds_field))
        columns = [
            pl.Series("floor", [float(rule.floor) for rule in rules], pl.Float64),
            pl.Series("ratio", [float(rule.ratio) for rule in rules], pl.Float64),
            pl.Series("unit", [rule.unit for rule in rules], units),
            pl.Series("number_field", [rule.number_field for rule in rules], fields),
            pl.Series("fold_case", [rule.fold_case for rule in rules], pl.Boolean),
            pl.Series("allow_unexpected", [rule.allow_unexpected for rule in rules], pl.Boolean),
        ]
        if self._has_time_rules:
            seconds = [rule.seconds for rule in rules]
            whole = [int(EXACT.scaleb(min(one or Decimal(0), _FOREVER), 9)) for one in seconds]
            columns += [
                pl.Series("seconds", [None if one is None else float(one) for one in seconds]),
                pl.Series("nanoseconds", whole, pl.Int128),
                pl.Series("seconds_field", [rule.seconds_field for rule in rules], fields),
            ]
        return pl.DataFrame(columns)


def _enum(words: Iterable[str | None]) -> pl.Enum:
    return pl.Enum(sorted({word for word in words if word is not None}))
