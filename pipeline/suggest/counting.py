"""Counts over the whole date what each entry would remove."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from pipeline.suggest.describing import described
from pipeline.suggest.proposals import Proposal
from pipeline.suggest.survey import Survey

_SCHEMA = pa.schema(
    {"entry": pa.int32(), "option": pa.string(), "value": pa.string()}
    | dict.fromkeys(("floor", "ratio"), pa.float64())
)
_COVERED = """
CREATE TABLE covered AS
SELECT entries.*, path, deviations FROM entries JOIN families ON value = family
UNION ALL
SELECT entries.*, path, deviations FROM entries JOIN families ON value = pattern AND value <> family
"""
_ROWS = """
FROM leaves JOIN (FROM covered WHERE option <> 'ignore_fields') USING (path)
SEMI JOIN compared USING (doc_id)
WHERE deviates
"""
_REMOVED = f"""
SELECT entry, count(*) FROM {described(_ROWS)}
WHERE CASE option
    WHEN 'tolerances' THEN spelling IS NULL AND abs(distance)
        <= greatest(floor, ratio * greatest(abs(target_number), abs(observed_number)))
    WHEN 'expect' THEN observed_type = 'string'
    ELSE spelling = option
END
GROUP BY entry
"""


def with_counts(entries: Sequence[Proposal], survey: Survey) -> list[Proposal]:
    """Takes entries whose value is a family or a path. Returns those that are of any use."""
    db = survey.db
    rows = [
        {
            "entry": number,
            "option": entry.option,
            "value": entry.value,
            "floor": entry.floor,
            "ratio": entry.ratio,
        }
        for number, entry in enumerate(entries)
    ]
    db.from_arrow(pa.Table.from_pylist(rows, _SCHEMA)).create("entries")
    db.execute(_COVERED)
    in_all = dict(db.execute("SELECT entry, sum(deviations) FROM covered GROUP BY ALL").fetchall())
    removed = dict(db.execute(_REMOVED).fetchall())
    removed |= {n: in_all[n] for n, one in enumerate(entries) if one.option == "ignore_fields"}
    by_value = dict.fromkeys((entry.value for entry in entries), 0)
    for number, entry in enumerate(entries):
        by_value[entry.value] += 0 if entry.doubt else removed.get(number, 0)
    return [
        replace(
            entry,
            removes=removed.get(number, 0),
            leaves=0 if entry.doubt else max(in_all[number] - by_value[entry.value], 0),
        )
        for number, entry in enumerate(entries)
        # An entry that removes nothing may still be what lets a tolerance apply.
        if removed.get(number) or (by_value[entry.value] and not entry.doubt)
    ]
