"""The last step: decides which rows count against their document, and what is known of it.

The steps before it go by types, values and rules, and cannot tell two devices apart. Whatever
depends on which device a row is of, or on the night, belongs here.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import reduce
from itertools import repeat
from operator import or_

import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags, encode_objects, encode_together
from pipeline.engine.frames import SEVERITY, STATUS, altered, by_rule, nulls, sparse, words
from pipeline.rules.ruleset import Rule
from pipeline.rules.selectors import members
from pipeline.rules.usage import Usage
from pipeline.rules.waivers import Waivers

_NO_WORDS = pl.Enum([])


@dataclass(frozen=True)
class Context:
    pairs: pa.Table
    """By `pair`: its `doc_id`, its `labels`, and all else that was read with it."""
    run_date: date
    waivers: Waivers
    usage: Usage


@dataclass(frozen=True)
class Decided:
    frame: pl.DataFrame
    """The rows, with `deviates`, `severity`, `expected`, their waivers, and no `target_source`."""
    refusals: Counter[int]
    """How many desired properties the devices refused, by their code."""


def decide(rows: pl.DataFrame, rules: Sequence[Rule], context: Context) -> Decided:
    rows, refusals = _with_refusals(rows, rules, context.pairs["refusals"])
    has_failed = rows["status"] != "in_tolerance"
    severities = pl.Series([rule.severity for rule in rules], dtype=SEVERITY)
    failed = has_failed.arg_true()
    expected = words([rule.expected for rule in rules])
    no_word = nulls(_NO_WORDS, len(rows))
    rows = altered(
        rows,
        without=["is_excused"],
        deviates=has_failed & ~rows["is_excused"],
        severity=sparse(severities[rows["rule_id"][failed]], failed, len(rows)),
        expected=expected[rows["rule_id"]] if expected.count() else no_word,
        waiver=no_word,
        waiver_place=no_word,
        target_source=no_word,
    )
    if context.waivers.placed:
        reason, place = _waivers_of(rows, rules, context)
        deviates = pl.col("deviates") & reason.is_null()
        rows = rows.with_columns(waiver=reason, waiver_place=place, deviates=deviates)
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


def _with_refusals(
    rows: pl.DataFrame, rules: Sequence[Rule], of_pair: pa.ChunkedArray
) -> tuple[pl.DataFrame, Counter[int]]:
    """A device may echo a value that it refused. So at and below that path, agreeing is failing."""
    if of_pair.null_count == len(of_pair):
        return rows, Counter()
    listed = enumerate(of_pair.to_pylist())
    refusals = pl.DataFrame(
        [(pair, path, code) for pair, found in listed for path, code in found or ()],
        {"pair": rows["pair"].dtype, "property": pl.String, "code": pl.Int32},
        orient="row",
    )
    desired = rows.with_row_index("row").filter(pl.col("target_type").is_not_null())
    desired = desired.select("row", "pair", "path").join(refusals, "pair", "semi")
    path = pl.col("path").cast(pl.String)
    refused = pl.concat(
        desired.with_columns(property=path.str.extract(f"^((?:/[^/]*){{{depth}}})")).join(
            refusals, ["pair", "property"]
        )
        for depth in refusals["property"].str.count_matches("/").unique()
    )
    is_refused = pl.int_range(pl.len()).is_in(refused["row"].to_list())
    is_expected = pl.Series(by_rule((rule.condition for rule in rules), rows))
    turns = is_refused & (pl.col("status") == "in_tolerance")
    rows = rows.with_columns(
        # A distance within what is allowed would contradict the status.
        *(pl.when(~turns).then(name).alias(name) for name in ("delta", "allowed")),
        rule=pl.when(~turns | is_expected).then("rule"),
        status=pl.when(turns).then(pl.lit("out_of_tolerance", STATUS)).otherwise("status"),
    )
    return rows, Counter(refused.unique(["pair", "property"])["code"])


def _waivers_of(
    rows: pl.DataFrame, rules: Sequence[Rule], context: Context
) -> tuple[pl.Series, pl.Series]:
    """Returns the reason and the place of each row's waiver, looked up once for each case."""
    pairs, waivers = context.pairs, context.waivers
    ids = (doc_id if waivers.lists(doc_id) else None for doc_id in pairs["doc_id"].to_pylist())
    labels = map(tuple, pairs["labels"].to_pylist()) if waivers.need_labels else repeat(())
    profile_of_pair, profiles = encode_objects(zip(ids, labels, strict=False))
    set_of_profile, sets = encode_objects(waivers.of_document(*profile) for profile in profiles)
    context.usage.waivers.update(members(reduce(or_, sets, 0)))

    row = rows["deviates"].arg_true()
    row = row.filter(~pl.Series(pairs["is_silent"])[rows["pair"][row]])
    case_of_row, set_of_case, rule_of_case = encode_together(
        set_of_profile.take(profile_of_pair).take(rows["pair"][row].to_numpy()),
        rows["rule_id"][row].to_numpy(),
    )
    in_force = waivers.in_force(context.run_date)
    of_rule = [waivers.of_path(rule.waived_by) & in_force for rule in rules]
    found = [
        waivers.last(sets[set_id] & of_rule[rule_id])
        for set_id, rule_id in zip(set_of_case.tolist(), rule_of_case.tolist(), strict=True)
    ]
    reasons = words([placed.waiver.reason if placed else None for placed in found])
    places = words([placed.place if placed else None for placed in found])
    return sparse(reasons[case_of_row], row, len(rows)), sparse(places[case_of_row], row, len(rows))
