"""Hides a later date's secrets in older rows: those carried forward, and those shown."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import count
from typing import TYPE_CHECKING, Self
from uuid import uuid4

import msgspec

from pipeline.base.errors import TwindiffError, UsageError
from pipeline.base.patterns import PatternSet, Place, first_use
from pipeline.base.pointers import ancestors, escape, unescape
from pipeline.base.report_format import Manifest, Secrets
from pipeline.base.sql_text import list_literal, literal
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS, LEAVES, PATHS, PEER_PATHS
from pipeline.base.vocabulary import MASK, SIDES
from pipeline.history.database import (
    Database,
    ReportFiles,
    explaining_failures,
    open_database,
    run_rows,
)
from pipeline.history.snapshot import Run, Snapshot
from pipeline.secrets.secrecy import MAY_BE_JSON, Secrecy

if TYPE_CHECKING:
    import pyarrow as pa

_VALUES = [f"{when}{side}_value" for side in SIDES for when in ("", "previous_")]
_OF_A_SECRET_ROW = {
    **{name: f"if({name} NOT IN ('{{}}', '[]'), '{MASK}', {name})" for name in _VALUES},
    **dict.fromkeys(("delta", "allowed", "size", "previous_size"), "NULL"),
    "expected": f"if(expected NOT IN ('present', 'absent'), '{MASK}', expected)",
}
_ROWS_AT_ONCE = 1 << 16
_MEMORY = "384MiB"


class Exposure(msgspec.Struct, frozen=True):
    """What some rows may hold in clear, going by the runs that wrote them."""

    hidden: Secrets = Secrets()
    keys: dict[str, set[str]] = {}
    """For each pattern of `arrays`: the paths, from an element, of the values that name it."""
    labels: dict[str, set[str]] = {}
    """For each label: the pointers at which it was read."""
    has_unknown_names: bool = False
    """Whether records brought options of their own, and their run did not list the arrays."""

    def then(self, db: Database, run: Run, manifest: Manifest) -> Self:
        """Returns that of the same rows, masked by a later run and joined by its own."""
        keys, labels = dict(self.keys), dict(self.labels)
        for naming in manifest.named_arrays():
            members = {f"/{escape(member)}" for member in naming.members} or {""}
            keys[naming.field] = keys.get(naming.field, set()) | members
        for name, pointer in manifest.layout.get("labels", {}).items():
            labels[name] = labels.get(name, set()) | {pointer}
        own = f"{run_rows(run, DOCUMENTS)} WHERE own_rules LIMIT 1"
        is_unknown = manifest.own_arrays is None and bool(db.execute(own).fetchall())
        return type(self)(manifest.secrets, keys, labels, self.has_unknown_names or is_unknown)

    def in_clear(self) -> Self:
        """Returns that of rows which none of the secrets may have hidden."""
        return msgspec.structs.replace(self, hidden=Secrets(arrays=self.hidden.arrays))


class Gap:
    """What `secrets` hide, and rows with some exposure may still show."""

    def __init__(self, exposure: Exposure, secrets: Secrets) -> None:
        hidden, self._exposure = exposure.hidden, exposure
        self.new_patterns = secrets.fields_open_in(hidden)
        had_names = exposure.keys if hidden.arrays is None else hidden.arrays
        newly_named = set(secrets.arrays or ()).difference(had_names)
        self.hid_plain_matches_only = hidden.arrays is None
        is_wide = self.hid_plain_matches_only or newly_named
        self._now = Secrecy(secrets.fields if is_wide else self.new_patterns, newly_named)
        self._then = Secrecy(secrets.fields.keys() - self.new_patterns if self._now else ())
        self._arrays = PatternSet(exposure.keys if self._now else (), subtrees=False)
        self._spelled_out = {key for pattern in secrets.fields for key in pattern.split("/")}

    def __bool__(self) -> bool:
        return bool(self._now)

    def shows(self, path: str, string: str | None = None) -> bool:
        """Whether the value at a path is in the gap; if it is one, this `string`."""
        place = self._place(path)
        return self._now.hides(place, string) and not self._was_hidden(place, string)

    def shows_name(self, element: str) -> bool:
        """Whether the last segment of a path is a name that was made of a value in the gap."""
        array, _, name = element.rpartition("/")
        patterns = self._arrays.matching(array, Place.of_any_shape(array).folded)
        members = {member for pattern in patterns for member in self._exposure.keys[pattern]}
        if self._exposure.has_unknown_names and array and name not in self._spelled_out:
            members.add("")
        text = unescape(first_use(name))
        return not name.startswith("~#") and any(self.shows(element + m, text) for m in members)

    def candidates(self, paths: "pa.Array") -> list[str]:
        """Leaves out some of the paths that cannot be in the gap, whatever their value."""
        is_plain = not (self._exposure.keys or self._now.has_arrays)
        some = paths.filter(self._now.patterns.may_cover(paths)) if is_plain else paths
        return list(some.tolist())

    def _place(self, path: str) -> Place:
        """Any name may have been folded, and any number may be an index from before a key."""
        segments, names = path.split("/"), 0
        for depth in range(1, len(segments) - 1) if self._arrays.patterns else ():
            is_named = self._arrays.matching("/".join(segments[: depth + 1]), names)
            names |= bool(is_named and not segments[depth + 1].isdigit()) << depth
        return Place(path, names, names)

    def _was_hidden(self, place: Place, string: str | None) -> bool:
        if not self.hid_plain_matches_only:
            return self._then.hides(place, string)
        patterns, paths = self._then.patterns, {place.path, first_use(place.path)}
        return any(patterns.matching(path) or patterns.matching_above(path) for path in paths)


def masked(db: Database, rows: str, exposure: Exposure, secrets: Secrets, paths: str = "") -> str:
    """Rewrites a query so that it hides `secrets`. It costs nothing if they are hidden already.

    Queries that are given the same `paths`, a query with all of theirs, rename them alike.
    """
    if not (gap := Gap(exposure, secrets)):
        return rows
    columns, table = db.sql(rows).columns, f"secret_paths_{uuid4().hex}"
    names = list_literal(
        name
        for name, pointers in exposure.labels.items()
        if name in secrets.labels or any(gap.shows(path, "") for path in _tails(pointers))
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
        found = list(_secret_paths(db, paths or rows, gap, set(_with_secret_text(db, rows, gap))))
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
    db: Database, paths: str, gap: Gap, with_secret_text: set[str]
) -> Iterator[tuple[str, str, bool]]:
    """Yields a path, the path to show in its place, and whether its values are secret."""
    distinct = f"SELECT DISTINCT path FROM ({paths})"
    # New numbers start after those in use, so that no two paths become one.
    in_use = "regexp_extract_all(path, '/~#([0-9]+)', 1)::BIGINT[]"
    ((last_number,),) = db.sql(f"SELECT max(list_max({in_use})) FROM ({distinct})").fetchall()
    numbers = defaultdict[str, int](count((last_number or 0) + 1).__next__)

    def name_of(element: str) -> str:
        return f"~#{numbers[element]}" if gap.shows_name(element) else element.rpartition("/")[2]

    waiting = set(with_secret_text)
    for batch in db.sql(f"{distinct} ORDER BY path").to_arrow_reader(_ROWS_AT_ONCE):
        for path in gap.candidates(batch["path"]):
            shown = "".join(f"/{name_of(step)}" for step in [path, *ancestors(path)][::-1])
            if (is_secret := path in waiting or gap.shows(path, "")) or shown != path:
                waiting.discard(path)
                yield path, shown, is_secret
    yield from ((path, path, True) for path in waiting)


def _with_secret_text(db: Database, rows: str, gap: Gap) -> Iterator[str]:
    """Yields the paths at which some string has a secret in its JSON text."""
    if not (values := [name for name in db.sql(rows).columns if name in _VALUES]):
        return
    is_json = (f"regexp_matches({name}, {literal(MAY_BE_JSON)})" for name in values)
    texts = f"""SELECT DISTINCT path, unnest([{", ".join(values)}]) AS text FROM ({rows})
        WHERE {" OR ".join(is_json)}"""
    for batch in db.sql(texts).to_arrow_reader(_ROWS_AT_ONCE):
        for path, text in zip(batch["path"].tolist(), batch["text"].tolist(), strict=True):
            if text not in (None, "{}", "[]") and gap.shows(path, text):
                yield path


def _tails(pointers: Iterable[str]) -> Iterator[str]:
    """Yields each path that a pointer may end in, also without the platforms' wrappers."""
    for pointer in pointers:
        for text in (pointer, re.sub(r"/(value|properties|desiredProperties)(?=/)", "", pointer)):
            yield from (text[place:] for place, char in enumerate(text) if char == "/")


def newest_date_that_holds(secrets: Secrets, report: Location, before: date) -> date | None:
    """Looks at the values of the newest date that hid less, and at the paths of the older ones.

    What cannot be read is passed over here, as the commands that need it will say so.
    """
    with suppress(UsageError), open_database(ReportFiles(report), _MEMORY) as db:
        snapshot, is_newest = Snapshot.of(report), True
        for run in reversed(snapshot.runs):
            if run.run_date >= before or not (manifest := run.manifest):
                continue
            gap = Gap(Exposure(manifest.secrets), secrets)
            if gap and (is_newest or gap.new_patterns):
                with suppress(TwindiffError), explaining_failures(db, snapshot):
                    gap = Gap(Exposure().then(db, run, manifest), secrets)
                    if _holds(db, run, gap, by_values=is_newest):
                        return run.run_date
                is_newest = False
    return None


def _holds(db: Database, run: Run, gap: Gap, *, by_values: bool) -> bool:
    of_peers = f"SELECT DISTINCT path FROM ({run_rows(run, PEER_PATHS)})"
    query = f"SELECT path {run_rows(run, PATHS)} UNION ALL {of_peers}"
    batches = db.sql(query).to_arrow_reader(_ROWS_AT_ONCE)
    paths = (path for batch in batches for path in gap.candidates(batch["path"]))
    if_strings = [path for path in paths if gap.shows(path, "")]
    if any(map(gap.shows, if_strings)):
        return True
    strings = f"{run_rows(run, LEAVES)} WHERE 'string' IN (target_type, observed_type)"
    above = f"{strings} AND path IN {list_literal(if_strings)} LIMIT 1"
    return by_values and bool(
        (if_strings and db.execute(above).fetchall()) or any(_with_secret_text(db, strings, gap))
    )
