"""Hides what the newest date calls secret in the older dates that still hold it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import UsageError
from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors, escape
from pipeline.base.report_format import DamagedDateError, Manifest, Secrets
from pipeline.base.storage import Location
from pipeline.base.vocabulary import MASK, SIDES
from pipeline.history.database import literal
from pipeline.history.snapshot import Run, Snapshot

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_IS_MASKED = "is_secret AND {}_type NOT IN ('object', 'array')"
_LEAVES = ", ".join(
    [
        *(
            f"if({_IS_MASKED.format(side)}, '{MASK}', {side}_value) AS {side}_value"
            for side in SIDES
        ),
        *(f"if(is_secret, NULL, {name}) AS {name}" for name in ("delta", "allowed")),
        f"if(is_secret AND expected NOT IN ('present', 'absent'), '{MASK}', expected) AS expected",
    ]
)


def newest_date_that_holds(secrets: Secrets, report: Location, before: date) -> date | None:
    """What cannot be read is passed over here, as the commands that need it will say so."""
    with suppress(UsageError):
        for run in reversed(Snapshot.of(report).runs):
            with suppress(DamagedDateError):
                if run.run_date < before and any(_open_paths(run, secrets)):
                    return run.run_date
    return None


def masked(
    db: "DuckDBPyConnection", snapshot: Snapshot, tables: Mapping[str, str]
) -> dict[str, str]:
    """Takes and returns a query for each table. Dates with nothing to hide cost nothing."""
    queries, numbers = dict(tables), _Numbers()
    hidden = [row for run in snapshot.runs for row in _hidden(run, snapshot.secrets, numbers)]
    if hidden:
        names = ("run_date", "path", "shown", "is_secret")
        columns = dict(zip(names, map(list, zip(*hidden, strict=True)), strict=True))
        db.from_arrow(pa.table(columns)).create("secret_paths")
        for table, changes in {"leaves": f"{_LEAVES}, ", "paths": ""}.items():
            queries[table] = (
                f"SELECT found.* REPLACE ({changes}coalesce(shown, found.path) AS path)"
                f" FROM ({tables[table]}) found LEFT JOIN secret_paths USING (run_date, path)"
            )
    if conditions := list(_secret_labels(snapshot, {row[0] for row in hidden})):
        value = f"if({' OR '.join(conditions)}, '{MASK}', label.value)"
        labels = f"map_from_entries([(label.key, {value}) FOR label IN map_entries(labels)])"
        queries["documents"] = f"SELECT * REPLACE ({labels} AS labels) FROM ({tables['documents']})"
    return queries


def _secret_labels(snapshot: Snapshot, with_secret_rows: set[date]) -> Iterator[str]:
    """Yields conditions on a `label`. Not knowing a record's layout, they err towards hiding."""
    for run in snapshot.runs:
        patterns = _open_patterns(run, snapshot.secrets)
        pointers = run.manifest.layout.labels if run.manifest and patterns.patterns else {}
        for name, pointer in pointers.items():
            if name in snapshot.secrets.labels or any(map(patterns.covering, _tails(pointer))):
                yield f"(run_date = '{run.run_date}' AND label.key = {literal(name)})"
        if pointers and run.run_date in with_secret_rows:
            yield f"(run_date = '{run.run_date}' AND label.value[1] IN ('{{', '['))"


def _tails(pointer: str) -> Iterator[str]:
    """Yields each path that a pointer may end in, also without the platforms' wrappers."""
    for spelling in (pointer, re.sub(r"/(value|properties|desiredProperties)(?=/)", "", pointer)):
        yield from (spelling[place:] for place, char in enumerate(spelling) if char == "/")


class _Numbers(dict[str, dict[str, int]]):
    """For each array, a number for each name. They hold for all dates, so history still joins."""

    def of(self, element: str) -> int:
        names = self.setdefault(element.rpartition("/")[0], {})
        return names.setdefault(element, len(names) + 1)


def _hidden(run: Run, secrets: Secrets, numbers: _Numbers) -> Iterator[tuple[date, str, str, bool]]:
    """Yields the date, a path, the path to show in its place, and whether its value is secret."""
    patterns = _open_patterns(run, secrets)
    if run.manifest is None or not patterns.patterns:
        return
    keys = _keys(run.manifest)
    arrays = PatternSet(keys, subtrees=False)

    def has_secret_name(element: str) -> bool:
        found = arrays.matching(element.rpartition("/")[0])
        return any(patterns.covering(element + key) for pattern in found for key in keys[pattern])

    for path in _paths(run, None if keys else patterns):
        shown = ""
        for step in reversed([path, *ancestors(path)]):
            name = f"~#{numbers.of(step)}" if has_secret_name(step) else step.rpartition("/")[2]
            shown += f"/{name}"
        if (is_secret := bool(patterns.covering(path))) or shown != path:
            yield run.run_date, path, shown, is_secret


def _keys(manifest: Manifest) -> dict[str, list[str]]:
    """For each pattern of `arrays`: the paths, from an element, of the values that name it."""
    keys: dict[str, list[str]] = {}
    for rules in manifest.rules.layers:
        for naming in rules.arrays:
            members = naming.members
            keys.setdefault(naming.field, []).extend([f"/{escape(one)}" for one in members] or [""])
    return keys


def _open_patterns(run: Run, secrets: Secrets) -> PatternSet:
    return PatternSet(secrets.fields_open_in(run.manifest.secrets) if run.manifest else ())


def _open_paths(run: Run, secrets: Secrets) -> Iterator[str]:
    patterns = _open_patterns(run, secrets)
    return filter(patterns.covering, _paths(run, patterns) if patterns.patterns else ())


def _paths(run: Run, patterns: PatternSet | None) -> Iterator[str]:
    """Yields the paths of a date; with `patterns`, only those that they may cover."""
    for name in run.files_of("paths"):
        try:
            with (run.folder / name).open() as stream:
                for rows in pq.ParquetFile(stream).iter_batches(columns=["path"]):
                    paths = rows["path"]
                    yield from (
                        paths.filter(patterns.may_cover(paths)) if patterns else paths
                    ).to_pylist()
        except (OSError, pa.ArrowException):
            raise run.damage(name) from None
