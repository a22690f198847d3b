"""The last step: takes the deviations that a waiver covers out of the count.

It sees the rows as the report will show them. So a pin goes by the path that users read, and no pin
can match a secret.
"""

from collections.abc import Sequence
from datetime import date
from itertools import repeat

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints, encode, encode_objects, encode_together
from pipeline.base.vocabulary import MASK
from pipeline.engine.batch_rules import BatchRules, count_members
from pipeline.engine.frames import TYPE, sparse, words
from pipeline.engine.judge.checking import are_alike
from pipeline.rules.effects import Effect, Outcome
from pipeline.rules.ruleset import Rule
from pipeline.rules.waivers import Waivers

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
