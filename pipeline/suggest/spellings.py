"""Proposes the options under which one value, written in two ways, agrees with itself."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import polars as pl

from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.meanings import KINDS
from pipeline.suggest.proposals import A_FEW, Group, Proposal, about, are_too_few, first_that_holds
from pipeline.suggest.survey import Survey
from pipeline.suggest.trial import judged

_EMPTIES, _JSON = "empty_equals_absent", "json_strings"
_READINGS = {
    "numeric_strings": "are the target's number, in quotes on one side",
    "case_insensitive_fields": "differ from their target in case alone",
    "text": "differ from their target in white space alone",
    **{kind: f"are their target when read as {kind}" for kind in KINDS if kind != "text"},
    _JSON: "hold their target's JSON. A real difference will show leaf by leaf",
}
"""Of those that quiet as many rows, the first is taken."""
_EVIDENCE = _READINGS | {_EMPTIES: "say nothing, as their target does, but in another way"}
_ARE_NUMERALS = pl.all_horizontal(
    pl.col("^.*_kind$").eq_missing("number"), pl.col("status") == "out_of_tolerance"
)
"""The version "2.1" is not "2.10". Only a real number on the other side shows that it is none."""


def with_spellings(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds a column for each option or kind, which says whether it would quiet the row."""
    rows = rows.with_row_index("row")
    some = rows.filter("deviates", ~_ARE_NUMERALS, ~pl.col("is_masked"))
    for name in _EVIDENCE:
        if name == _JSON:
            found = map(_same_json, some["target_value"], some["observed_value"])
            passes = pl.Series(found, dtype=pl.Boolean)
        else:
            rules = (
                {"compare_as": [{"field": "/*", "as": name}]} if name in KINDS else {name: ["/*"]}
            )
            passes = judged(some, Rulebook(load_rules(rules, None)))["passes"]
        rows = rows.with_columns(
            **{name: pl.col("row").is_in(some["row"].filter(passes).implode())}
        )
    return rows


def spellings(group: Group, survey: Survey) -> Iterator[tuple[Proposal, pl.Expr]]:
    """Yields each entry with the rows that it quiets."""
    for name in (max(_READINGS, key=lambda one: group.rows[one].sum()), _EMPTIES):
        if len(rows := group.rows.filter(name)):
            doubt = first_that_holds(
                (group.share(rows) < A_FEW or are_too_few(rows), "only a few devices do so"),
                (name == _JSON and _may_be_too_large(group, survey), "it may exceed max_fields"),
            )
            option, members = ("compare_as", {"as": name}) if name in KINDS else (name, {})
            evidence = f"{about(group.share(rows))} of the values {_EVIDENCE[name]}."
            entry = group.proposal(option, evidence, members, doubt)
            yield replace(entry, is_apart=_ARE_NUMERALS), pl.col(name)


def _may_be_too_large(group: Group, survey: Survey) -> bool:
    """A device outside the sample may have twice the leaves of any within it."""
    commas = pl.sum_horizontal(pl.col("^.*_value$").str.count_matches(",")).sum().over("doc_id")
    leaves = group.rows.select(commas.max()).item() + 2 * max(survey.rows["doc_id"].unique_counts())
    return bool(2 * leaves > survey.policies[0].max_fields)


def _same_json(target: str | None, observed: str | None) -> bool:
    def number(text: str) -> tuple[Decimal]:
        """To Python `true` is 1, but it is not `(1,)`."""
        return (Decimal(text),)

    decode = json.JSONDecoder(parse_int=number, parse_float=number).decode
    with suppress(ValueError, ArithmeticError, RecursionError):
        if target and observed and target.lstrip().startswith(("{", "[")):
            return bool(decode(target) == decode(observed))
    return False
