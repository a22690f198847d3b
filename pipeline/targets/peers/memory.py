"""Reads what the report knows from before tonight: the groups' targets, and the open deviations.

Decides where a group keeps its earlier target, and where the target follows tonight's vote.

Say that 20 devices had TLS on. Tonight it is off on

    5     there is no majority, so `true` is held
    20    and was an open deviation on 2: `true` is held, until `false` is accepted for good
    20    and was on everywhere the night before: the group has moved, and `false` is the target
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from typing import Any, NamedTuple

import polars as pl

from pipeline.engine.arrays import encode_arrow
from pipeline.engine.batch_rules import MARKS, BatchRules
from pipeline.engine.judge.checking import are_alike
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.states import History
from pipeline.history.tables import DEVICES, DRIFT
from pipeline.query.database import (
    Database,
    ReportFiles,
    explaining_failures,
    no_rows,
    run_rows,
    scan,
)
from pipeline.report.format import ArrayNames, DamagedDateError, Manifest, Secrets, published_dates
from pipeline.report.tables import MASK, PEER_PATHS
from pipeline.rules.book import Overrides, Rulebook
from pipeline.support.sql import sql_file
from pipeline.support.storage import Location
from pipeline.syntax.patterns import PatternSet
from pipeline.syntax.pointers import escape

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


PLACE = ["group_id", "path"]

_VOTE, _EARLIER = pl.col("agreed"), pl.col("earlier_agreed")
_OBSERVED_TYPE, _OBSERVED_VALUE = pl.col("observed_type"), pl.col("observed_value")
_IS_A_FIRST_MAJORITY = (_EARLIER == "nothing") | (
    (_EARLIER == "present") & _VOTE.is_in(["value", "container"])
)
_HAS_NO_MAJORITY = (_VOTE == "nothing") | ((_VOTE == "present") & (_EARLIER != "absent"))
_OUTCOME = (
    pl.when(pl.col("is_reshaped") | _IS_A_FIRST_MAJORITY)
    .then(pl.lit("new"))
    .when(_HAS_NO_MAJORITY)
    .then(pl.lit("held"))
    .when("is_unchanged")
    .then(None)
    .when(pl.col("was_deviating") | pl.col("has_collapsed"))
    .then(pl.lit("held"))
    # The paths within a container tell how it has moved.
    .when((_VOTE == "container") | (_EARLIER == "container"))
    .then(pl.lit("new"))
    .otherwise(pl.lit("moved"))
)


@dataclass(frozen=True)
class Holding:
    """Compares values as the groups' votes did."""

    book: Rulebook
    overrides: Sequence[Overrides]
    """By the number of the group."""
    reshaped: PatternSet
    """Where the earlier targets no longer count."""

    def outcomes(self, contested: pl.DataFrame) -> pl.DataFrame:
        """Takes rows of `sql/peers/contested.sql`, and gives each its `outcome`.

        That is null where the vote only spells the target otherwise, or is within its tolerance.
        """
        rows = self._with_marks(contested).with_row_index("row")
        voted = rows.filter(~_HAS_NO_MAJORITY)
        earlier = voted.with_columns(observed_type="earlier_type", observed_value="earlier_value")
        unchanged = self._at_the_vote(earlier.filter(_EARLIER != "present"))["row"]
        others = voted.filter(~pl.col("row").is_in(unchanged.implode())).drop_nulls("deviating")
        deviating = self._at_the_vote(others.explode("deviating").unnest("deviating"))["row"]
        paths = filter(self.reshaped.covering, rows["path"].unique())
        rows = rows.with_columns(
            is_reshaped=pl.col("path").is_in(list(paths) if self.reshaped.patterns else []),
            is_unchanged=pl.col("row").is_in(unchanged.implode()),
            was_deviating=pl.col("row").is_in(deviating.implode()),
        )
        return rows.select(
            *contested.drop("deviating").columns,
            outcome=_OUTCOME,
            is_outvoted=_OUTCOME.eq_missing("held") & ~_HAS_NO_MAJORITY,
            waiver=pl.lit(None, pl.String),
        )

    def accepted(self, outvoted: pl.DataFrame, waived: pl.DataFrame) -> pl.DataFrame:
        """Returns each place where `most` devices are waived at the value that they voted for.

        `waived` counts the `devices` by place, observed value and `waiver`. The commonest is kept.
        """
        rows = self._at_the_vote(outvoted.drop("waiver").join(waived, PLACE))
        rows = rows.filter(pl.col("devices").sum().over(PLACE) >= pl.col("most"))
        by_reason = rows.group_by(*PLACE, "waiver").agg(pl.col("devices").sum())
        return by_reason.sort("devices", "waiver").unique(PLACE, keep="last").drop("devices")

    def _at_the_vote(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keeps the rows whose observed side is what the group voted for. A secret may be any."""
        batch = BatchRules.of_overrides(self.book, self.overrides)
        path, paths = encode_arrow(rows["path"].to_arrow())
        ruleset = batch.of_pair.take(rows["group_id"].to_numpy())
        rule_id, rules = batch.compared(ruleset, rows[MARKS].with_columns(path=path), paths)
        is_secret = _OBSERVED_VALUE.eq_missing(MASK)
        sides = rows.with_columns(
            target_type="type",
            target_value="value",
            observed_type=pl.when(is_secret).then(pl.lit("string")).otherwise(_OBSERVED_TYPE),
            rule_id=rule_id,
        )
        is_alike = (is_secret & (_VOTE == "value")) | are_alike(sides, rules)
        return rows.filter(
            pl.when(_VOTE == "present").then(_OBSERVED_TYPE.is_not_null()).otherwise(is_alike)
        )

    def _with_marks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of a path that no device has any more, only the rules tell which segments are names."""
        row = rows["names"].is_null().arg_true()
        places = [
            self.book.place(self.book.ruleset(self.overrides[group]), path)
            for group, path in (rows[PLACE][row].iter_rows() if self.book.namings else ())
        ]
        marks = (rows[name].fill_null(0) for name in MARKS)
        return rows.with_columns(
            mark.scatter(row[: len(places)], [getattr(place, mark.name) for place in places])
            for mark in marks
        )
