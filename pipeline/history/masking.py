"""Hides a later date's secrets in older rows: those carried forward, and those shown."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from itertools import count
from typing import Self
from uuid import uuid4

import msgspec

from pipeline.base.errors import UsageError
from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors, escape
from pipeline.base.report_format import Manifest, Secrets
from pipeline.base.storage import Location
from pipeline.base.vocabulary import MASK
from pipeline.history.database import Database, list_literal
from pipeline.history.snapshot import Snapshot

_OF_A_SECRET_ROW = {
    **{
        name: f"if({name} NOT IN ('{{}}', '[]'), '{MASK}', {name})"
        for side in ("target", "observed")
        for name in (f"{side}_value", f"previous_{side}_value")
    },
    "delta": "NULL",
    "allowed": "NULL",
    "expected": f"if(expected NOT IN ('present', 'absent'), '{MASK}', expected)",
}


class Exposure(msgspec.Struct, frozen=True):
    """What some rows may hold in clear, going by the runs that wrote them."""

    hidden: Secrets = Secrets()
    keys: dict[str, set[str]] = {}
    """For each pattern of `arrays`: the paths, from an element, of the values that name it."""
    labels: dict[str, set[str]] = {}
    """For each label: the pointers at which it was read."""

    def then(self, manifest: Manifest) -> Self:
        """Returns that of the same rows, masked by a later run and joined by its own."""
        keys, labels = dict(self.keys), dict(self.labels)
        for naming in (naming for rules in manifest.rule_layers() for naming in rules.arrays):
            members = {f"/{escape(member)}" for member in naming.members} or {""}
            keys[naming.field] = keys.get(naming.field, set()) | members
        for name, pointer in manifest.layout.get("labels", {}).items():
            labels[name] = labels.get(name, set()) | {pointer}
        return type(self)(manifest.secrets, keys, labels)


def masked(db: Database, rows: str, exposure: Exposure, secrets: Secrets, paths: str = "") -> str:
    """Rewrites a query so that it hides `secrets`. It costs nothing if they are hidden already.

    Queries that are given the same `paths`, a query with all of theirs, rename them alike.
    """
    patterns = PatternSet(secrets.fields_open_in(exposure.hidden))
    if not patterns.patterns:
        return rows
    columns, table = db.sql(rows).columns, f"secret_paths_{uuid4().hex}"
    names = list_literal(
        name
        for name, pointers in exposure.labels.items()
        if name in secrets.labels or any(map(patterns.covering, _tails(pointers)))
    )
    # Not knowing a record's layout, this errs towards hiding, as with any label that holds JSON.
    may_be_json = f"label.key IN {list_literal(exposure.labels)} AND label.value[1] IN ('{{', '[')"
    entry = f"(label.key, if(label.key IN {names} OR {may_be_json}, '{MASK}', label.value))"
    changes = {
        name: f"map_from_entries([{entry} FOR label IN map_entries({name})])"
        for name in columns
        if name.endswith("labels")
    }
    if "path" in columns:
        found = list(_secret_paths(db, paths or rows, patterns, exposure.keys))
        db.execute(
            f"CREATE TABLE {table} AS SELECT row[1] AS path, row[2] AS shown,"
            " row[3]::BOOLEAN AS is_secret FROM unnest(?::JSON::VARCHAR[][]) found(row)",
            [msgspec.json.encode(found).decode()],
        )
        rows = f"FROM ({rows}) LEFT JOIN {table} USING (path)"
        changes["path"] = "coalesce(shown, path)"
        changes |= {name: f"if(is_secret, {new}, {name})" for name, new in _OF_A_SECRET_ROW.items()}
    shown = ", ".join(f"{changes.get(name, name)} AS {name}" for name in columns)
    return f"SELECT {shown} FROM ({rows})"


def _secret_paths(
    db: Database, paths: str, patterns: PatternSet, keys: Mapping[str, set[str]]
) -> Iterator[tuple[str, str, bool]]:
    """Yields a path, the path to show in its place, and whether its value is secret."""
    arrays, distinct = PatternSet(keys, subtrees=False), f"SELECT DISTINCT path FROM ({paths})"
    # New numbers start after those in use, so that no two paths become one.
    in_use = "regexp_extract_all(path, '/~#([0-9]+)', 1)::BIGINT[]"
    ((last_number,),) = db.sql(f"SELECT max(list_max({in_use})) FROM ({distinct})").fetchall()
    numbers = defaultdict[str, int](count((last_number or 0) + 1).__next__)

    def name_of(element: str) -> str:
        array, _, name = element.rpartition("/")
        members = (key for pattern in arrays.matching(array) for key in keys[pattern])
        is_secret = any(patterns.covering(element + key) for key in members)
        return f"~#{numbers[element]}" if is_secret and not name.startswith("~#") else name

    for batch in db.sql(f"{distinct} ORDER BY path").to_arrow_reader(1 << 16):
        found = batch["path"]
        for path in (found if keys else found.filter(patterns.may_cover(found))).tolist():
            shown = "".join(f"/{name_of(step)}" for step in [path, *ancestors(path)][::-1])
            if (is_secret := bool(patterns.covering(path))) or shown != path:
                yield path, shown, is_secret


def _tails(pointers: Iterable[str]) -> Iterator[str]:
    """Yields each path that a pointer may end in, also without the platforms' wrappers."""
    for pointer in pointers:
        for text in (pointer, re.sub(r"/(value|properties|desiredProperties)(?=/)", "", pointer)):
            yield from (text[place:] for place, char in enumerate(text) if char == "/")


def newest_date_that_holds(secrets: Secrets, report: Location, before: date) -> date | None:
    """What cannot be read is passed over here, as the commands that need it will say so."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(UsageError):
        for run in reversed(Snapshot.of(report).runs):
            is_older = run.run_date < before and run.manifest
            patterns = PatternSet(secrets.fields_open_in(is_older.secrets) if is_older else ())
            for name in run.files_of("paths") if patterns.patterns else ():
                with suppress(OSError, pa.ArrowException), (run.folder / name).open() as stream:
                    for rows in pq.ParquetFile(stream).iter_batches(columns=["path"]):
                        paths = rows["path"].filter(patterns.may_cover(rows["path"]))
                        if any(map(patterns.covering, paths.tolist())):
                            return run.run_date
    return None
