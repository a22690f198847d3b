"""Reads what the report knows from before tonight: the groups' targets, and the open deviations."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from itertools import chain
from typing import Any, NamedTuple

from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import escape
from pipeline.base.report_format import (
    ArrayNames,
    DamagedDateError,
    Manifest,
    Secrets,
    published_dates,
)
from pipeline.base.sql_text import sql_file
from pipeline.base.storage import Location
from pipeline.base.tables import PEER_PATHS
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.states import History
from pipeline.history.tables import DEVICES, DRIFT
from pipeline.report.database import (
    Database,
    ReportFiles,
    explaining_failures,
    no_rows,
    run_rows,
    scan,
)

_SHAPES_A_DOCUMENT = ("observed_at", "preset", "nest")
"""The members of a layout that decide what all the paths are."""


class Tonight(NamedTuple):
    """What decides how much of an earlier date still holds."""

    report: Location
    run_date: date
    by: tuple[str, ...]
    layout: dict[str, Any]
    secrets: Secrets
    rules: dict[str, Any]
    """As a manifest has them."""


class Memory(NamedTuple):
    run_date: date | None = None
    """The date that was read."""
    reshaped: PatternSet = PatternSet(())
    """At and below these, the rules of that date gave other paths, or none."""


def remember(db: Database, tonight: Tonight) -> Memory:
    """Fills the tables `earlier_paths` and `earlier_drift`. A damaged date is passed over."""

    def read(snapshot: Snapshot) -> Memory:
        try:
            with explaining_failures(db, snapshot):
                return _read(db, snapshot, tonight)
        except DamagedDateError as error:
            if snapshot.is_outdated():
                raise
            runs = tuple(run for run in snapshot.runs if run.run_date != error.run_date)
            # If it is no run that is damaged, it is what `prune` kept.
            files = snapshot.history_files if runs != snapshot.runs else frozenset()
            return read(replace(snapshot, runs=runs, history_files=files))

    _load(db, tonight, date.min, {})
    if not (tonight.report.is_dir() and published_dates(tonight.report)):
        return Memory()
    ReportFiles(tonight.report).register_with(db)
    return read_report(tonight.report, lambda snapshot: read(snapshot.under(tonight.secrets)))


def _read(db: Database, snapshot: Snapshot, tonight: Tonight) -> Memory:
    history = History(snapshot)
    before = [run for run in snapshot.runs if run.run_date < tonight.run_date]
    run, state = (
        (before[-1], history.steps[before[-1].run_date])
        if before
        # Once the date before is pruned, what it agreed on is only in the run that is replaced.
        else (history.runs.get(tonight.run_date), history.pruned)
    )
    is_earlier = state is not None and state.run_date < tonight.run_date
    manifest = run.require_whole() if run and is_earlier else None
    if not (run and state and manifest and _has_the_same_groups(manifest, tonight)):
        _load(db, tonight, date.min, {})
        return Memory()
    found = history.state(state)
    stored = {
        table.name: scan(found.files_of(table), table.sql_types) for table in (DRIFT, DEVICES)
    }
    _load(db, tonight, state.run_date, stored | {"paths": run_rows(run, PEER_PATHS)})
    changed = set(_shaping(json.loads(bytes(manifest.rules)))) ^ set(_shaping(tonight.rules))
    return Memory(state.run_date, PatternSet(pattern for pattern, _ in changed))


def _has_the_same_groups(manifest: Manifest, tonight: Tonight) -> bool:
    layouts = [[one.layout.get(name) for name in _SHAPES_A_DOCUMENT] for one in (manifest, tonight)]
    by = manifest.peers and tuple(manifest.peers.by)
    return by == tonight.by and layouts[0] == layouts[1]


def _load(db: Database, tonight: Tonight, run_date: date, stored: dict[str, str]) -> None:
    """`stored` has a query for each of the report's tables that there is."""
    tables = {
        "paths": PEER_PATHS.sql_types,
        "drift": DRIFT.sql_types,
        "devices": DEVICES.sql_types,
    }
    for name, columns in tables.items():
        db.execute(f"CREATE OR REPLACE VIEW stored_{name} AS {stored.get(name, no_rows(columns))}")
    for table, parameter in {"earlier_paths": run_date, "earlier_drift": list(tonight.by)}.items():
        db.execute(f"CREATE OR REPLACE TABLE {table} AS {sql_file(f'peers/{table}')}", [parameter])


def _shaping(rules: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each pattern at which the rules decide what paths there are, and how they do so.

    >>> list(_shaping({"ignore_fields": ["/uptime"], "critical_fields": ["/tls"]}))
    [('/uptime', 'ignored')]
    """
    policies = [rules, *rules.get("overrides", ())]

    def patterns(*options: str) -> list[str]:
        entries = chain(*(policy.get(option, ()) for policy in policies for option in options))
        return [entry if isinstance(entry, str) else entry["field"] for entry in entries]

    ignored = PatternSet(patterns("ignore_fields"))
    yield from ((pattern, "ignored") for pattern in ignored.patterns)
    rivals = filter(ignored.matching, patterns("critical_fields", "expect"))
    yield from ((pattern, "taken out of an ignore") for pattern in rivals)
    yield from ((pattern, "opened") for pattern in patterns("json_strings"))
    if any(policy.get("null_is_absent") for policy in policies):
        yield "/*", "without nulls"
    for entry in chain(*(policy.get("rewrites", ()) for policy in policies)):
        if entry.get("keys"):
            yield entry["field"], "with its keys rewritten"
    respelled = PatternSet(patterns("case_insensitive_fields", "compare_as", "rewrites"))
    folds = any(policy.get("case_insensitive_strings") for policy in policies)
    for entry in chain(*(policy.get("arrays", ()) for policy in policies)):
        array = ArrayNames(entry["field"], entry.get("key"))
        keys = [f"/{escape(member)}" for member in array.members] or [""]
        spellings = [sorted(respelled.matching(f"{array.field}/0{key}")) for key in keys]
        yield array.field, repr((keys, entry.get("unordered"), entry.get("lone"), spellings, folds))
