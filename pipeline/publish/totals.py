"""Finishes a draft's tables once every shard is done, and reads its paths back."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.base.scratch_db import load, scratch_db
from pipeline.base.storage import Location
from pipeline.base.tables import PATHS, TABLES, Table
from pipeline.publish.draft import Draft
from pipeline.publish.writer import TableWriter

_ROWS_AT_ONCE = 8192
_BYTES_IN_MEMORY = 4 << 20
_SAMPLED_PATHS = 20_000


def finish_tables(draft: Draft, written: Sequence[Collection[Table]]) -> list[str]:
    """Takes the tables that each shard wrote. Returns all the files, at least one a table."""
    files = []
    for table in TABLES:
        shards = [number for number, tables in enumerate(written) if table in tables]
        if table.summed_by or not shards:
            with TableWriter(table, draft.folder / draft.file(table, 0)) as file:
                file.open()
                for rows in _added_up(draft, table, shards):
                    file.write(rows)
            shards = [0]
        files += [draft.file(table, number) for number in shards]
    return files


def paths_by_deviations(draft: Draft, count: int | None = None) -> list[tuple[str, int]]:
    """Returns the paths that have deviations, each with their number. The most come first."""
    order, worst = [("deviations", "descending"), ("path", "ascending")], []
    for rows in _row_groups(draft.folder / draft.file(PATHS, 0)):
        deviating = rows.select(["path", "deviations"]).filter(pc.greater(rows["deviations"], 0))
        worst.append(deviating.sort_by(order)[:count])
    found = pa.concat_tables(worst).sort_by(order)[:count].to_pylist() if worst else []
    return [(row["path"], row["deviations"]) for row in found]


def sample_paths(draft: Draft) -> list[str]:
    groups = _row_groups(draft.folder / draft.file(PATHS, 0))
    return next((rows["path"][:_SAMPLED_PATHS].to_pylist() for rows in groups), [])


def _added_up(draft: Draft, table: Table, shards: Sequence[int]) -> Iterator[pa.Table]:
    key, shares = table.summed_by, [draft.shard_file(table, number) for number in shards]
    groups = (rows for share in shares for rows in _row_groups(share))
    # A fleet's paths are few, unless its keys never repeat. Then they need DuckDB, which can spill.
    first, size = [], 0
    while size <= _BYTES_IN_MEMORY and (rows := next(groups, None)) is not None:
        first.append(rows)
        size += rows.nbytes
    if size <= _BYTES_IN_MEMORY:
        if first:
            yield pl.DataFrame(pa.concat_tables(first)).group_by(key).sum().to_arrow()
        return
    sums = ", ".join(f"sum({name})::BIGINT AS {name}" for name, *_ in table.columns if name != key)
    with scratch_db(draft.scratch) as db:
        load(db, "shares", chain(first, groups))
        summed = db.sql(f"SELECT {key}, {sums} FROM shares GROUP BY {key}")
        yield from map(pa.table, summed.to_arrow_reader(_ROWS_AT_ONCE))


def _row_groups(location: Location) -> Iterator[pa.Table]:
    with location.open() as stream:
        file = pq.ParquetFile(stream)
        yield from map(file.read_row_group, range(file.num_row_groups))
