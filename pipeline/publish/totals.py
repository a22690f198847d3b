"""Finishes a draft's tables once every shard is done."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.report_format import TABLES
from pipeline.base.scratch_db import load, scratch_db
from pipeline.job.summary import WorstPath
from pipeline.publish.draft import Draft
from pipeline.publish.rows import COUNTS, SCHEMAS
from pipeline.publish.writer import TableWriter

_WORST_PATHS = 5
_ROWS_AT_ONCE = 8192
_SUMS = ", ".join(f"sum({name})::BIGINT AS {name}" for name in COUNTS)


def finish_tables(
    draft: Draft, written: Sequence[Sequence[str]]
) -> tuple[list[str], list[WorstPath]]:
    """Takes the tables that each shard wrote. Returns all the files, and the worst paths."""
    shards = {table: [n for n, tables in enumerate(written) if table in tables] for table in TABLES}
    worst = _add_up_paths(draft, shards["paths"])
    shards["paths"] = [0]
    for table, numbers in shards.items():
        if not numbers:
            numbers.append(0)
            with TableWriter(table, draft.folder / draft.file(table, 0)) as empty:
                empty.open()
    return [draft.file(table, number) for table in TABLES for number in shards[table]], worst


def _add_up_paths(draft: Draft, shards: Sequence[int]) -> list[WorstPath]:
    worst = SCHEMAS["paths"].empty_table()
    with (
        scratch_db(draft.scratch) as db,
        TableWriter("paths", draft.folder / draft.file("paths", 0)) as file,
    ):
        file.open()
        load(db, "shares", _shares(draft, shards))
        summed = db.sql(f"SELECT path, {_SUMS} FROM shares GROUP BY path")
        for batch in summed.to_arrow_reader(_ROWS_AT_ONCE):
            totals = pa.table(batch).cast(SCHEMAS["paths"])
            file.write(totals)
            order = [("deviations", "descending"), ("path", "ascending")]
            worst = pa.concat_tables([worst, totals]).sort_by(order)[:_WORST_PATHS]
    rows = zip(worst["path"].to_pylist(), worst["deviations"].to_pylist(), strict=True)
    return [WorstPath(path, deviations) for path, deviations in rows if deviations]


def _shares(draft: Draft, shards: Sequence[int]) -> Iterator[pa.Table]:
    yield SCHEMAS["paths"].empty_table()
    for number in shards:
        with draft.shard_file("paths", number).open() as stream:
            file = pq.ParquetFile(stream)
            yield from map(file.read_row_group, range(file.num_row_groups))
