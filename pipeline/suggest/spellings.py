"""Proposes the options under which one value, written in two ways, agrees with itself."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import numpy as np
import polars as pl

from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.meanings import KINDS
from pipeline.suggest.groups import A_FEW, ARE_NUMERALS, Flags, Group, are_too_few
from pipeline.suggest.proposals import Proposal, about, first_that_holds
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


def with_spellings(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds a column for each option or kind, which says whether it would quiet the row."""
    some = rows.filter("deviates", ~ARE_NUMERALS, ~pl.col("is_masked"))
    # These rules treat all paths alike, so one path spares matching thousands.
    some = some.with_columns(path=pl.lit("/value"))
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
    commas = pl.col("^.*_value$").str.count_matches(",", literal=True)
    return rows.with_columns(commas=pl.sum_horizontal(commas))


def spellings(group: Group, survey: Survey) -> Iterator[tuple[Proposal, Flags]]:
    """Yields each entry with the rows that it quiets."""
    for name in (max(_READINGS, key=lambda one: np.count_nonzero(group.rows[one])), _EMPTIES):
        if len(rows := group.rows[group.rows[name]]):
            doubt = first_that_holds(
                (group.share(rows) < A_FEW or are_too_few(rows), "only a few devices do so"),
                (name == _JSON and _may_be_too_large(group, survey), "it may exceed max_fields"),
            )
            option, members = ("compare_as", {"as": name}) if name in KINDS else (name, {})
            evidence = f"{about(group.share(rows))} of the values {_EVIDENCE[name]}."
            entry = Proposal.of(group, option, evidence, members, doubt)
            yield replace(entry, is_apart=lambda rows: rows["are_numerals"]), group.rows[name]


def _may_be_too_large(group: Group, survey: Survey) -> bool:
    """A device outside the sample may have twice the leaves of any within it."""
    leaves = np.bincount(group.rows["device"], group.rows["commas"]).max() + 2 * survey.most_rows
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
