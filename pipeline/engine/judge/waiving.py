"""Finds the waiver of each row that would deviate."""

from collections.abc import Sequence
from datetime import date
from itertools import repeat

import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import encode_objects, encode_together
from pipeline.engine.frames import sparse, words
from pipeline.rules.ruleset import Rule
from pipeline.rules.usage import Usage
from pipeline.rules.waivers import Waivers


def reasons(
    rows: pl.DataFrame,
    rules: Sequence[Rule],
    pairs: pa.Table,
    waivers: Waivers,
    run_date: date,
    usage: Usage,
) -> pl.Series:
    """Returns the reason for each row, or null. It is looked up once for each distinct case."""
    ids = (one if waivers.lists(one) else None for one in pairs["doc_id"].to_pylist())
    labels = map(tuple, pairs["labels"].to_pylist()) if waivers.need_labels else repeat(())
    profile_of_pair, profiles = encode_objects(zip(ids, labels, strict=False))
    set_of_profile, sets = encode_objects(waivers.of_document(*profile) for profile in profiles)
    usage.waivers.update(*sets)

    row = rows["deviates"].arg_true()
    row = row.filter(~pl.Series(pairs["is_silent"])[rows["pair"][row]])
    case_of_row, set_of_case, rule_of_case = encode_together(
        set_of_profile.take(profile_of_pair).take(rows["pair"][row].to_numpy()),
        rows["rule_id"][row].to_numpy(),
    )
    found = [
        waivers.reason(sets[one], rules[rule_id].waived_by, run_date)
        for one, rule_id in zip(set_of_case.tolist(), rule_of_case.tolist(), strict=True)
    ]
    return sparse(words(found)[case_of_row], row, len(rows))
