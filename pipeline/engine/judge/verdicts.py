"""Decides which rows count against their document, and what is known of it.

The steps before it go by types, values and rules, and cannot tell two devices apart.

The last step: takes the deviations that a waiver covers out of the count.

It sees the rows as the report will show them. So a pin goes by the path that users read, and no pin
can match a secret.

Judges the joined rows, step by step, and adds up what the rules did.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import chain, repeat

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Flags, Ints, encode, encode_objects, encode_together
from pipeline.engine.batch_rules import BatchRules, count_members
from pipeline.engine.explode.table import LongTable, same_paths_as
from pipeline.engine.frames import SEVERITY, STATUS, TYPE, by_rule, nulls, sparse, words
from pipeline.engine.judge.checking import are_alike, check_values
from pipeline.engine.judge.expectations import required_paths
from pipeline.engine.judge.rows import rows_to_judge
from pipeline.engine.judge.secret_rows import without_secrets
from pipeline.report.tables import MASK
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, Effects, EntryCheck, Outcome
from pipeline.rules.options import ArrayNaming
from pipeline.rules.ruleset import Rule
from pipeline.rules.waivers import Waivers
from pipeline.support.errors import RecordError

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


_NO_WAIVER = -1


def waive(
    rows: pl.DataFrame, rules: Sequence[Rule], pairs: pa.Table, batch: BatchRules, run_date: date
) -> tuple[pl.DataFrame, list[Effect]]:
    """Sets `waiver` and `waiver_place`. Of several waivers that cover a row, the last counts."""
    waivers = batch.book.waivers
    if not waivers.placed:
        return rows, []
    set_of_pair, sets = _of_each_pair(pairs, waivers)
    effects = [
        Effect(waivers.placed[number].place, Outcome.MATCHED_DOCUMENT, count)
        for number, count in count_members(sets, set_of_pair).items()
    ]
    in_force = [of_pair & waivers.in_force(run_date) for of_pair in sets]

    row = rows["deviates"].arg_true()
    row = row.filter(~pl.Series(pairs["is_silent"])[rows["pair"][row]])
    deviations = rows["pair", "path", "rule_id", "observed_type", "observed_value"][row]
    deviations = deviations.with_columns(set=set_of_pair.take(deviations["pair"].to_numpy()))
    number = _last_by_fields(deviations, rules, waivers, in_force)
    if waivers.pinned:
        pinned = _matching_pins(deviations, rules, waivers, in_force)
        np.maximum.at(number, pinned["row"].to_numpy(), pinned["number"].to_numpy())

    row = row.filter(number != _NO_WAIVER)
    code, used = encode(number[number != _NO_WAIVER])
    placed = [waivers.placed[one] for one in used.tolist()]
    reason = sparse(words([one.waiver.reason for one in placed])[code], row, len(rows))
    return rows.with_columns(
        waiver=reason,
        waiver_place=sparse(words([one.place for one in placed])[code], row, len(rows)),
        deviates=pl.col("deviates") & reason.is_null(),
    ), effects


def _of_each_pair(pairs: pa.Table, waivers: Waivers) -> tuple[Ints, list[int]]:
    """Returns a code for the set of waivers that match each pair's id and labels, and the sets."""
    ids = (doc_id if waivers.lists(doc_id) else None for doc_id in pairs["doc_id"].to_pylist())
    labels = map(tuple, pairs["labels"].to_pylist()) if waivers.need_labels else repeat(())
    profile_of_pair, profiles = encode_objects(zip(ids, labels, strict=False))
    set_of_profile, sets = encode_objects(waivers.of_document(*profile) for profile in profiles)
    return set_of_profile.take(profile_of_pair), sets


def _last_by_fields(
    deviations: pl.DataFrame, rules: Sequence[Rule], waivers: Waivers, sets: Sequence[int]
) -> Ints:
    """Returns the number of the last waiver that covers each row whatever its value."""
    case_of_row, set_of_case, rule_of_case = encode_together(
        deviations["set"].to_numpy(), deviations["rule_id"].to_numpy()
    )
    of_rule = [waivers.of_path(rule.waived_by) for rule in rules]
    numbers = [
        (sets[set_id] & of_rule[rule_id]).bit_length() - 1
        for set_id, rule_id in zip(set_of_case.tolist(), rule_of_case.tolist(), strict=True)
    ]
    return np.array(numbers, np.int32).take(case_of_row)


def _matching_pins(
    deviations: pl.DataFrame, rules: Sequence[Rule], waivers: Waivers, sets: Sequence[int]
) -> pl.DataFrame:
    """Returns each `row` with the `number` of each waiver that is pinned to what it has."""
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
    return candidates.filter(are_alike(candidates, [rule.compared or rule for rule in rules]))


@dataclass(frozen=True)
class Judged:
    rows: pl.DataFrame
    """The columns of `leaves`, but for `doc_id`: `pair` is a position in the batch."""
    paths: pa.Array
    """The words of the enum `path`."""
    is_targeted: Flags
    """For each pair: whether anything of its target, or an expectation, is left to judge."""
    faults: dict[int, RecordError]
    """The pairs that turned out to be rejects. They have no rows."""
    refusals: Counter[int]
    """How many desired properties the devices refused, by their code."""
    effects: Effects
    """What the file's rules did, in all four steps."""
    own_arrays: set[ArrayNaming]
    """The records' own entries that gave an element a name."""


def judge(
    joined: pl.DataFrame, table: LongTable, pairs: pa.Table, batch: BatchRules, run_date: date
) -> Judged:
    if required := required_paths(table, batch):
        table = table.with_paths(required.demands["path"])
        joined = joined.with_columns(same_paths_as(table.target["path"].dtype))
    rows = rows_to_judge(joined, required, table, batch)
    checked = check_values(rows.frame, rows.rules, run_date)
    faults = checked.faults | table.faults | batch.faults
    sound = checked.frame.filter(~pl.col("pair").is_in(list(faults))) if faults else checked.frame
    decided = decide(sound, rows.rules, pairs, batch)
    shown, paths, of_secrets = without_secrets(decided.frame, rows.rules, table, batch)
    leaves, of_waivers = waive(shown, rows.rules, pairs, batch, run_date)

    effects = chain(
        _of_overrides(batch), table.effects, rows.effects, checked.effects, of_secrets, of_waivers
    )
    named = (row.rule for row in table.effects if row.outcome == Outcome.APPLIED and row.count)
    return Judged(
        rows=leaves,
        paths=paths,
        is_targeted=rows.is_targeted,
        faults=faults,
        refusals=decided.refusals,
        effects=Effects(row for row in effects if _is_of_the_file(row, batch.book)),
        own_arrays={one for one in named if isinstance(one, ArrayNaming)} - batch.book.namings,
    )


def _of_overrides(batch: BatchRules) -> Iterable[Effect]:
    code, sets = encode_objects(batch.overrides)
    counts = count_members(sets, code.take(batch.of_pair))
    return (
        Effect(f"overrides[{n}]", Outcome.MATCHED_DOCUMENT, count) for n, count in counts.items()
    )


def _is_of_the_file(row: Effect, book: Rulebook) -> bool:
    """The records' own entries get no warnings, and there may be millions of them."""
    if isinstance(row.rule, ArrayNaming):
        return row.rule in book.namings
    return not isinstance(row.rule, EntryCheck) or row.rule.field in book.patterns
