"""Decides which rows count against their document, and what is known of it.

The steps before it go by types, values and rules, and cannot tell two devices apart.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.frames import SEVERITY, STATUS, by_rule, nulls, sparse, words
from pipeline.rules.ruleset import Rule

REMOVED = "removed"
"""A column that a batch may have: the paths that layers took out of each target."""

_NO_WORDS = pl.Enum([])


@dataclass(frozen=True)
class Decided:
    frame: pl.DataFrame
    """The rows, with `deviates`, `severity`, `expected`, and no waiver or `target_source` yet."""
    refusals: Counter[int]
    """How many desired properties the devices refused, by their code."""


def decide(
    rows: pl.DataFrame, rules: Sequence[Rule], pairs: pa.Table, batch: BatchRules
) -> Decided:
    rows, refusals = _with_refusals(rows, rules, pairs["refusals"], batch)
    if REMOVED in pairs.column_names:
        rows = _without_excuses(rows, pairs[REMOVED].combine_chunks())
    has_failed = rows["status"] != "in_tolerance"
    severities = pl.Series([rule.severity for rule in rules], dtype=SEVERITY)
    failed = has_failed.arg_true()
    expected = words([rule.expected for rule in rules])
    no_word = nulls(_NO_WORDS, len(rows))
    rows = rows.select_seq(
        pl.exclude("is_excused"),
        deviates=has_failed & ~rows["is_excused"],
        severity=sparse(severities[rows["rule_id"][failed]], failed, len(rows)),
        expected=expected[rows["rule_id"]] if expected.count() else no_word,
        waiver=no_word,
        waiver_place=no_word,
        target_source=no_word,
    )
    return Decided(rows, refusals)


def presence_of(pairs: pa.Table, is_targeted: Flags, observes_nothing: Flags) -> pl.Series:
    """An empty report proves nothing, so its device is as silent as one that sent none."""
    return pl.select(
        pl.when(pl.Series(pairs["is_silent"]) | pl.Series(is_targeted & observes_nothing))
        .then(pl.lit("silent"))
        .when(pl.Series(is_targeted))
        .then(pl.lit("compared"))
        .otherwise(pl.lit("untargeted"))
    ).to_series()


def _without_excuses(rows: pl.DataFrame, removed: pa.DictionaryArray) -> pl.DataFrame:
    """What a layer took away is not just unexpected. A null there says what the layer says."""
    places = pl.Series("place", removed.dictionary).to_frame().with_row_index("owner")
    has_a_value = pl.col("observed_type") != "null"
    excused = rows.with_row_index("row").filter("is_excused", has_a_value)
    owner = pl.Series("owner", removed.indices, pl.UInt32)[excused["pair"]]
    found = _at_or_below(excused.select("row", "path", owner), places.explode("place").drop_nulls())
    return rows.with_columns(
        is_excused=rows["is_excused"].clone().scatter(found["row"].sort(), False)
    )


def _at_or_below(rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    """Joins each row to every `place` of its `owner` at or above its `path`."""
    rows, path = rows.join(places, "owner", "semi"), pl.col("path").cast(pl.String)
    return pl.concat(
        rows.with_columns(place=path.str.extract(f"^((?:/[^/]*){{{depth}}})")).join(
            places, ["owner", "place"]
        )
        for depth in {0, *places["place"].str.count_matches("/").unique()}
    )


def _with_refusals(
    rows: pl.DataFrame, rules: Sequence[Rule], of_pair: pa.ChunkedArray, batch: BatchRules
) -> tuple[pl.DataFrame, Counter[int]]:
    """A device may echo a value that it refused. So at and below that path, agreeing is failing."""
    if of_pair.null_count == len(of_pair):
        return rows, Counter()

    def in_the_report(pair: int, path: str) -> str:
        return at.new_path(path) if (at := batch.of_keys(batch.of_pair[pair])) else path

    listed = enumerate(of_pair.to_pylist())
    refusals = pl.DataFrame(
        [
            (pair, in_the_report(pair, path), code)
            for pair, found in listed
            for path, code in found or ()
        ],
        {"owner": rows["pair"].dtype, "place": pl.String, "code": pl.Int32},
        orient="row",
    )
    desired = rows.with_row_index("row").filter(pl.col("target_type").is_not_null())
    refused = _at_or_below(desired.select("row", "path", owner="pair"), refusals)
    is_refused = pl.int_range(pl.len()).is_in(refused["row"].to_list())
    is_expected = pl.Series(by_rule((rule.condition for rule in rules), rows))
    turns = is_refused & (pl.col("status") == "in_tolerance")
    rows = rows.with_columns(
        # A distance within what is allowed would contradict the status.
        *(pl.when(~turns).then(name).alias(name) for name in ("delta", "allowed")),
        rule=pl.when(~turns | is_expected).then("rule"),
        status=pl.when(turns).then(pl.lit("out_of_tolerance", STATUS)).otherwise("status"),
    )
    return rows, Counter(refused.unique(["owner", "place"])["code"])
