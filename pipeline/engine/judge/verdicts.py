"""Judges the joined rows step by step, and adds up what the rules did."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import chain, repeat

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Bools, Ints, encode, encode_objects, encode_together
from pipeline.engine.batch_rules import BatchRules, count_pairs_by_bit
from pipeline.engine.explode.table import LongTable, cast_paths
from pipeline.engine.frames import (
    SEVERITY,
    STATUS,
    TYPE,
    flag_by_rule,
    null_column,
    sparse_column,
    to_categories,
)
from pipeline.engine.judge.checking import check_values, sides_agree
from pipeline.engine.judge.expectations import find_required_paths
from pipeline.engine.judge.rows import rows_to_judge
from pipeline.engine.judge.secret_rows import mask_secrets
from pipeline.report.tables import MASK
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, Effects, Outcome, ToleranceEntry
from pipeline.rules.options import ArrayNaming
from pipeline.rules.ruleset import Rule
from pipeline.rules.waivers import Waivers
from pipeline.support.errors import RecordError

REMOVED_PATHS = "removed"
"""A column that a batch may have: the paths that layers took out of each target."""

_NO_CATEGORIES = pl.Enum([])
_NO_WAIVER = -1


@dataclass(frozen=True)
class JudgedBatch:
    rows: pl.DataFrame
    """The columns of `leaves`, but for `doc_id`: `pair` is a position in the batch."""
    paths: pa.Array
    """The categories of the enum `path`."""
    is_targeted: Bools
    """For each pair: whether anything of its target, or an expectation, is left to judge."""
    errors: dict[int, RecordError]
    """The pairs that turned out to be rejects. They have no rows."""
    refusals: Counter[int]
    """How many desired properties the devices refused, by their code."""
    effects: Effects
    """What the file's rules did, in all four steps."""
    own_arrays: set[ArrayNaming]
    """The records' own entries that gave an element a name."""


def judge(
    joined: pl.DataFrame, table: LongTable, pairs: pa.Table, batch_rules: BatchRules, run_date: date
) -> JudgedBatch:
    book = batch_rules.book
    if required := find_required_paths(table, batch_rules):
        table = table.with_paths(required.requirements["path"])
        joined = joined.with_columns(cast_paths(table.target["path"].dtype))
    rows = rows_to_judge(joined, required, table, batch_rules)
    checked = check_values(rows.frame, rows.rules, run_date)
    errors = checked.errors | table.errors | batch_rules.errors
    kept = checked.frame.filter(~pl.col("pair").is_in(list(errors))) if errors else checked.frame
    decided, refusals = _decide_deviations(kept, rows.rules, pairs, batch_rules)
    masked, paths, of_secrets = mask_secrets(decided, rows.rules, table, batch_rules)
    leaves, of_waivers = _apply_waivers(masked, rows.rules, pairs, book.waivers, run_date)

    of_overrides = _override_effects(batch_rules)
    effects = chain(
        of_overrides, table.effects, rows.effects, checked.effects, of_secrets, of_waivers
    )
    named = (one.rule for one in table.effects if one.outcome == Outcome.APPLIED and one.count)
    return JudgedBatch(
        rows=leaves,
        paths=paths,
        is_targeted=rows.is_targeted,
        errors=errors,
        refusals=refusals,
        effects=Effects(effect for effect in effects if _is_from_rules_file(effect, book)),
        own_arrays={one for one in named if isinstance(one, ArrayNaming)} - book.namings,
    )


def _override_effects(batch_rules: BatchRules) -> Iterable[Effect]:
    code, sets = encode_objects(batch_rules.overrides)
    counts = count_pairs_by_bit(sets, code.take(batch_rules.of_pair))
    return (
        Effect(f"overrides[{n}]", Outcome.MATCHED_DOCUMENT, count) for n, count in counts.items()
    )


def _is_from_rules_file(effect: Effect, book: Rulebook) -> bool:
    """Leaves out the records' own entries, which get no warnings and may number millions."""
    if isinstance(effect.rule, ArrayNaming):
        return effect.rule in book.namings
    return not isinstance(effect.rule, ToleranceEntry) or effect.rule.field in book.patterns


def presence_of(pairs: pa.Table, is_targeted: Bools, observes_nothing: Bools) -> pl.Series:
    """Returns each pair's presence. An empty report proves nothing, so its device is silent."""
    return pl.select(
        pl.when(pl.Series(pairs["is_silent"]) | pl.Series(is_targeted & observes_nothing))
        .then(pl.lit("silent"))
        .when(pl.Series(is_targeted))
        .then(pl.lit("compared"))
        .otherwise(pl.lit("untargeted"))
    ).to_series()


def _decide_deviations(
    rows: pl.DataFrame, rules: Sequence[Rule], pairs: pa.Table, batch_rules: BatchRules
) -> tuple[pl.DataFrame, Counter[int]]:
    """Adds `deviates`, `severity` and `expected`, with no waiver or `target_source` yet.

    It also counts the desired properties that devices refused, by their code. The steps before this
    one go by types, values and rules alone, and cannot tell two devices apart.
    """
    rows, refusals = _fail_refused(rows, rules, pairs["refusals"], batch_rules)
    if REMOVED_PATHS in pairs.column_names:
        rows = _unexcuse_removed(rows, pairs[REMOVED_PATHS].combine_chunks())
    has_failed = rows["status"] != "in_tolerance"
    severities = pl.Series([rule.severity for rule in rules], dtype=SEVERITY)
    failed = has_failed.arg_true()
    expected = to_categories([rule.expected for rule in rules])
    all_null = null_column(_NO_CATEGORIES, len(rows))
    rows = rows.select_seq(
        pl.exclude("is_excused"),
        deviates=has_failed & ~rows["is_excused"],
        severity=sparse_column(severities[rows["rule_id"][failed]], failed, len(rows)),
        expected=expected[rows["rule_id"]] if expected.count() else all_null,
        waiver=all_null,
        waiver_place=all_null,
        target_source=all_null,
    )
    return rows, refusals


def _unexcuse_removed(rows: pl.DataFrame, removed: pa.DictionaryArray) -> pl.DataFrame:
    """Stops excusing a value at a path that a layer removed. A null there counts as removed."""
    prefixes = pl.Series("prefix", removed.dictionary).to_frame().with_row_index("owner")
    has_a_value = pl.col("observed_type") != "null"
    excused = rows.with_row_index("row").filter("is_excused", has_a_value)
    owner = pl.Series("owner", removed.indices, pl.UInt32)[excused["pair"]]
    prefixes = prefixes.explode("prefix").drop_nulls()
    row = _join_at_or_below(excused.select("row", "path", owner), prefixes)["row"].sort()
    return rows.with_columns(is_excused=rows["is_excused"].clone().scatter(row, False))


def _join_at_or_below(rows: pl.DataFrame, prefixes: pl.DataFrame) -> pl.DataFrame:
    """Joins each row to every `prefix` of its `owner` that is at or above its `path`."""
    rows, path = rows.join(prefixes, "owner", "semi"), pl.col("path").cast(pl.String)
    return pl.concat(
        rows.with_columns(prefix=path.str.extract(f"^((?:/[^/]*){{{depth}}})")).join(
            prefixes, ["owner", "prefix"]
        )
        for depth in {0, *prefixes["prefix"].str.count_matches("/").unique()}
    )


def _fail_refused(
    rows: pl.DataFrame, rules: Sequence[Rule], by_pair: pa.ChunkedArray, batch_rules: BatchRules
) -> tuple[pl.DataFrame, Counter[int]]:
    """Fails the rows at and below a path that the device refused, as it may echo the value."""
    if by_pair.null_count == len(by_pair):
        return rows, Counter()

    def report_path(pair: int, path: str) -> str:
        root = batch_rules.key_rules_of(batch_rules.of_pair[pair])
        return root.new_path(path) if root else path

    listed = [
        (pair, report_path(pair, path), code)
        for pair, found in enumerate(by_pair.to_pylist())
        for path, code in found or ()
    ]
    refusals = pl.DataFrame(
        listed, {"owner": rows["pair"].dtype, "prefix": pl.String, "code": pl.Int32}, orient="row"
    )
    desired = rows.with_row_index("row").filter(pl.col("target_type").is_not_null())
    refused = _join_at_or_below(desired.select("row", "path", owner="pair"), refusals)
    is_refused = pl.int_range(pl.len()).is_in(refused["row"].to_list())
    is_expected = pl.Series(flag_by_rule((rule.condition for rule in rules), rows))
    flips = is_refused & (pl.col("status") == "in_tolerance")
    rows = rows.with_columns(
        # A distance within what is allowed would contradict the status.
        *(pl.when(~flips).then(name).alias(name) for name in ("delta", "allowed")),
        rule=pl.when(~flips | is_expected).then("rule"),
        status=pl.when(flips).then(pl.lit("out_of_tolerance", STATUS)).otherwise("status"),
    )
    return rows, Counter(refused.unique(["owner", "prefix"])["code"])


def _apply_waivers(
    rows: pl.DataFrame, rules: Sequence[Rule], pairs: pa.Table, waivers: Waivers, run_date: date
) -> tuple[pl.DataFrame, list[Effect]]:
    """Takes the deviations that a waiver covers out of the count. Of several, the last counts.

    It sees the rows as the report will show them. So a pin goes by the path that users read, and no
    pin can match a secret.
    """
    if not waivers.entries:
        return rows, []
    set_of_pair, sets = _waivers_of_pairs(pairs, waivers)
    effects = [
        Effect(waivers.entries[number].origin, Outcome.MATCHED_DOCUMENT, count)
        for number, count in count_pairs_by_bit(sets, set_of_pair).items()
    ]
    in_force = [bits & waivers.in_force(run_date) for bits in sets]

    row = rows["deviates"].arg_true()
    row = row.filter(~pl.Series(pairs["is_silent"])[rows["pair"][row]])
    deviations = rows["pair", "path", "rule_id", "observed_type", "observed_value"][row]
    deviations = deviations.with_columns(set=set_of_pair.take(deviations["pair"].to_numpy()))
    number = _last_waiver_by_path(deviations, rules, waivers, in_force)
    if waivers.pinned:
        pinned = _matching_pins(deviations, rules, waivers, in_force)
        np.maximum.at(number, pinned["row"].to_numpy(), pinned["number"].to_numpy())

    row = row.filter(number != _NO_WAIVER)
    code, used = encode(number[number != _NO_WAIVER])
    entries = [waivers.entries[one] for one in used.tolist()]
    reason = sparse_column(
        to_categories([one.waiver.reason for one in entries])[code], row, len(rows)
    )
    return rows.with_columns(
        waiver=reason,
        waiver_place=sparse_column(
            to_categories([one.origin for one in entries])[code], row, len(rows)
        ),
        deviates=pl.col("deviates") & reason.is_null(),
    ), effects


def _waivers_of_pairs(pairs: pa.Table, waivers: Waivers) -> tuple[Ints, list[int]]:
    """Returns a code for the set of waivers that match each pair's id and labels, and the sets."""
    ids = (doc_id if waivers.lists(doc_id) else None for doc_id in pairs["doc_id"].to_pylist())
    labels = map(tuple, pairs["labels"].to_pylist()) if waivers.need_labels else repeat(())
    profile_of_pair, profiles = encode_objects(zip(ids, labels, strict=False))
    set_of_profile, sets = encode_objects(
        waivers.matching_document(*profile) for profile in profiles
    )
    return set_of_profile.take(profile_of_pair), sets


def _last_waiver_by_path(
    deviations: pl.DataFrame, rules: Sequence[Rule], waivers: Waivers, sets: Sequence[int]
) -> Ints:
    """Returns the number of the last waiver that covers each row whatever its value."""
    case_of_row, set_of_case, rule_of_case = encode_together(
        deviations["set"].to_numpy(), deviations["rule_id"].to_numpy()
    )
    of_rule = [waivers.matching_path(rule.waived_by) for rule in rules]
    numbers = [
        (sets[set_id] & of_rule[rule_id]).bit_length() - 1
        for set_id, rule_id in zip(set_of_case.tolist(), rule_of_case.tolist(), strict=True)
    ]
    return np.array(numbers, np.int32).take(case_of_row)


def _matching_pins(
    deviations: pl.DataFrame, rules: Sequence[Rule], waivers: Waivers, sets: Sequence[int]
) -> pl.DataFrame:
    """Returns each `row` with the `number` of each waiver that is pinned to its path and value."""
    rows = deviations.with_row_index("row").cast({"path": pl.String})
    paths = [path for path in rows["path"].unique() if path in waivers.pinned]
    rows = rows.filter(pl.col("path").is_in(paths), pl.col("observed_value").ne_missing(MASK))
    cases = rows["set", "path"].unique()
    pins = pl.DataFrame(
        [
            (set_id, path, number, *leaf)
            for set_id, path in cases.iter_rows()
            for number, leaf in waivers.pins_at(path, sets[set_id])
        ],
        {**cases.schema, "number": pl.Int32, "target_type": TYPE, "target_value": pl.String},
        orient="row",
    )
    candidates = rows.join(pins, cases.columns)
    return candidates.filter(sides_agree(candidates, [rule.compared or rule for rule in rules]))
