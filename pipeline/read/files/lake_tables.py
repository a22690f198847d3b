"""Refuses the files of Delta, Iceberg and Hudi tables.

Such a table's folder also holds the rows that were overwritten or deleted. Only its log says which
files count, so reading the folder would compare devices as they once were.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pipeline.base.errors import UsageError
from pipeline.base.storage import REQUESTS_AT_ONCE, Location

_EXPORTS = {
    "a Delta": "COPY (FROM delta_scan('TABLE')) TO 'export.parquet' in DuckDB",
    "an Iceberg": "COPY (FROM iceberg_scan('TABLE')) TO 'export.parquet' in DuckDB",
    "a Hudi": "spark.read.format('hudi').load('TABLE').write.parquet('export') in Spark",
}


def refuse_lake_tables(parquet_files: Iterable[Location]) -> None:
    """Looks at every folder above the files, as an INPUT may be just a part of a table."""
    folders = list(_folders_above(parquet_files))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for folder, kind in zip(folders, pool.map(_kind_of_table, folders), strict=True):
            if kind:
                raise UsageError(
                    f"{folder} is {kind} table, whose folder also holds removed rows; export its"
                    f" current rows to a new place and read those, as with {_EXPORTS[kind]}"
                )


def _folders_above(files: Iterable[Location]) -> Iterator[Location]:
    seen: set[Location] = set()
    for file in files:
        folder = file.parent()
        while folder is not None and folder not in seen:
            seen.add(folder)
            yield folder
            folder = folder.parent()


def _kind_of_table(folder: Location) -> str | None:
    # The job may well have no right to look into the folders above its input.
    with suppress(PermissionError):
        if (folder / "_delta_log").is_dir():
            return "a Delta"
        if (folder / ".hoodie").is_dir():
            return "a Hudi"
        if any(".metadata.json" in name for name in (folder / "metadata").names()):
            return "an Iceberg"
    return None
