"""Decides where a group holds its earlier target, and where the target follows tonight's vote.

The earlier targets and open deviations come from the report. Say that 20 devices had TLS on, and
tonight it is off on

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
from pipeline.engine.batch_rules import NAME_BITS, BatchRules
from pipeline.engine.judge.checking import sides_agree
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.states import History
from pipeline.history.tables import DEVICES, DRIFT
from pipeline.query.database import (
    Database,
    ReportFiles,
    empty_table_sql,
    scan_files,
    scan_run,
    translate_errors,
)
from pipeline.report.format import DamagedDateError, Manifest, NamedArray, Secrets, published_dates
from pipeline.report.tables import MASK, PEER_PATHS
from pipeline.rules.book import OverrideBits, Rulebook
from pipeline.support.sql import sql_file
from pipeline.support.storage import Location
from pipeline.syntax.patterns import PatternSet
from pipeline.syntax.pointers import escape

_PATH_OPTIONS = ("observed_at", "preset", "nest")
"""The layout options that affect every path. If one changes, no earlier target is held."""
GROUP_PATH = ["group_id", "path"]


class CurrentRun(NamedTuple):
    """The settings of tonight's run that decide which earlier targets still apply."""

    report: Location
    run_date: date
    by: tuple[str, ...]
    layout: dict[str, Any]
    secrets: Secrets
    rules: dict[str, Any]
    """The rules in the form that a manifest stores."""


class EarlierDate(NamedTuple):
    run_date: date | None = None
    """None if there is no earlier date to use."""
    reshaped: PatternSet = PatternSet(())
    """The patterns at and below which that date's rules gave different paths, or none."""


def load_earlier_date(db: Database, current: CurrentRun) -> EarlierDate:
    """Fills the tables `earlier_paths` and `earlier_drift`. A damaged date is skipped."""

    def read(snapshot: Snapshot) -> EarlierDate:
        try:
            with translate_errors(db, snapshot):
                return _load_from_snapshot(db, snapshot, current)
        except DamagedDateError as error:
            if snapshot.is_outdated():
                raise
            runs = tuple(run for run in snapshot.runs if run.run_date != error.run_date)
            # If the damaged date is not one of the runs, the damage is in the state `prune` kept.
            files = snapshot.history_files if runs != snapshot.runs else frozenset()
            return read(replace(snapshot, runs=runs, history_files=files))

    _create_tables(db, current, date.min, {})
    if not (current.report.is_dir() and published_dates(current.report)):
        return EarlierDate()
    ReportFiles(current.report).register_with(db)
    return read_report(current.report, lambda snapshot: read(snapshot.under(current.secrets)))


def _load_from_snapshot(db: Database, snapshot: Snapshot, current: CurrentRun) -> EarlierDate:
    history = History(snapshot)
    before = [run for run in snapshot.runs if run.run_date < current.run_date]
    run, state = (
        (before[-1], history.steps[before[-1].run_date])
        if before
        # Once the date before is pruned, its targets survive only in the run being replaced.
        else (history.runs.get(current.run_date), history.pruned)
    )
    is_earlier = state is not None and state.run_date < current.run_date
    manifest = run.require_intact() if run and is_earlier else None
    if not (run and state and manifest and _has_the_same_groups(manifest, current)):
        _create_tables(db, current, date.min, {})
        return EarlierDate()
    found = history.state(state)
    stored = {
        table.name: scan_files(found.files_of(table), table.sql_types) for table in (DRIFT, DEVICES)
    }
    _create_tables(db, current, state.run_date, stored | {"paths": scan_run(run, PEER_PATHS)})
    earlier_rules = json.loads(bytes(manifest.rules))
    changed = set(_path_deciding_rules(earlier_rules)) ^ set(_path_deciding_rules(current.rules))
    return EarlierDate(state.run_date, PatternSet(pattern for pattern, _ in changed))


def _has_the_same_groups(manifest: Manifest, current: CurrentRun) -> bool:
    layouts = [[one.layout.get(name) for name in _PATH_OPTIONS] for one in (manifest, current)]
    by = manifest.peers and tuple(manifest.peers.by)
    return by == current.by and layouts[0] == layouts[1]


def _create_tables(
    db: Database, current: CurrentRun, run_date: date, stored: dict[str, str]
) -> None:
    """Creates the `earlier_*` tables. `stored` has a query for each report table that exists."""
    tables = {
        "paths": PEER_PATHS.sql_types,
        "drift": DRIFT.sql_types,
        "devices": DEVICES.sql_types,
    }
    for name, columns in tables.items():
        db.execute(
            f"CREATE OR REPLACE VIEW stored_{name} AS {stored.get(name, empty_table_sql(columns))}"
        )
    for table, parameter in {"earlier_paths": run_date, "earlier_drift": list(current.by)}.items():
        db.execute(f"CREATE OR REPLACE TABLE {table} AS {sql_file(f'peers/{table}')}", [parameter])


def _path_deciding_rules(rules: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each pattern at which the rules decide what paths exist, and how they do so.

    >>> list(_path_deciding_rules({"ignore_fields": ["/uptime"], "critical_fields": ["/tls"]}))
    [('/uptime', 'ignored')]
    """
    policies = [rules, *rules.get("overrides", ())]

    def patterns(*options: str) -> list[str]:
        entries = chain(*(policy.get(option, ()) for policy in policies for option in options))
        return [entry if isinstance(entry, str) else entry["field"] for entry in entries]

    ignored = PatternSet(patterns("ignore_fields"))
    yield from ((pattern, "ignored") for pattern in ignored.patterns)
    exceptions = filter(ignored.matching, patterns("critical_fields", "expect"))
    yield from ((pattern, "taken out of an ignore") for pattern in exceptions)
    yield from ((pattern, "opened") for pattern in patterns("json_strings"))
    if any(policy.get("null_is_absent") for policy in policies):
        yield "/*", "without nulls"
    for entry in chain(*(policy.get("rewrites", ()) for policy in policies)):
        if entry.get("keys"):
            yield entry["field"], "with its keys rewritten"
    respelled = PatternSet(patterns("case_insensitive_fields", "compare_as", "rewrites"))
    folds = any(policy.get("case_insensitive_strings") for policy in policies)
    for entry in chain(*(policy.get("arrays", ()) for policy in policies)):
        array = NamedArray(entry["field"], entry.get("key"))
        keys = [f"/{escape(member)}" for member in array.members] or [""]
        spellings = [sorted(respelled.matching(f"{array.field}/0{key}")) for key in keys]
        yield array.field, repr((keys, entry.get("unordered"), entry.get("lone"), spellings, folds))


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
    # A container's move is reported at the paths inside it.
    .when((_VOTE == "container") | (_EARLIER == "container"))
    .then(pl.lit("new"))
    .otherwise(pl.lit("moved"))
)


@dataclass(frozen=True)
class TargetHolder:
    """Decides which earlier targets are held, comparing values by the same rules as the vote."""

    book: Rulebook
    overrides: Sequence[OverrideBits]
    """The overrides of each group, by group number."""
    reshaped: PatternSet
    """The patterns at which the earlier targets no longer apply."""

    def decide_outcomes(self, contested: pl.DataFrame) -> pl.DataFrame:
        """Gives each row of `sql/peers/contested.sql` its `outcome`: new, held or moved.

        The outcome is null if the vote only respells the target, or is within its tolerance.
        """
        rows = self._with_marks(contested).with_row_index("row")
        voted = rows.filter(~_HAS_NO_MAJORITY)
        earlier = voted.with_columns(observed_type="earlier_type", observed_value="earlier_value")
        unchanged = self._matching_the_vote(earlier.filter(_EARLIER != "present"))["row"]
        others = voted.filter(~pl.col("row").is_in(unchanged.implode())).drop_nulls("deviating")
        deviating = self._matching_the_vote(others.explode("deviating").unnest("deviating"))["row"]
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

    def find_accepted(self, outvoted: pl.DataFrame, waived: pl.DataFrame) -> pl.DataFrame:
        """Returns each group and path where a `quorum` of devices is waived at the voted value.

        `waived` is the result of `count_waived`. Of several waivers, the commonest is returned.
        """
        rows = self._matching_the_vote(outvoted.drop("waiver").join(waived, GROUP_PATH))
        rows = rows.filter(pl.col("devices").sum().over(GROUP_PATH) >= pl.col("quorum"))
        by_reason = rows.group_by(*GROUP_PATH, "waiver").agg(pl.col("devices").sum())
        return by_reason.sort("devices", "waiver").unique(GROUP_PATH, keep="last").drop("devices")

    def _matching_the_vote(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Keeps the rows whose observed side is the group's vote. A masked value matches any."""
        batch = BatchRules.from_overrides(self.book, self.overrides)
        path, paths = encode_arrow(rows["path"].to_arrow())
        ruleset = batch.of_pair.take(rows["group_id"].to_numpy())
        rule_id, rules = batch.compared(ruleset, rows[NAME_BITS].with_columns(path=path), paths)
        is_secret = _OBSERVED_VALUE.eq_missing(MASK)
        sides = rows.with_columns(
            target_type="type",
            target_value="value",
            observed_type=pl.when(is_secret).then(pl.lit("string")).otherwise(_OBSERVED_TYPE),
            rule_id=rule_id,
        )
        is_alike = (is_secret & (_VOTE == "value")) | sides_agree(sides, rules)
        return rows.filter(
            pl.when(_VOTE == "present").then(_OBSERVED_TYPE.is_not_null()).otherwise(is_alike)
        )

    def _with_marks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Fills in `NAME_BITS` from the rules, for the paths that no device has any more."""
        row = rows["names"].is_null().arg_true()
        places = [
            self.book.place(self.book.ruleset(self.overrides[group]), path)
            for group, path in (rows[GROUP_PATH][row].iter_rows() if self.book.namings else ())
        ]
        marks = (rows[name].fill_null(0) for name in NAME_BITS)
        return rows.with_columns(
            mark.scatter(row[: len(places)], [getattr(place, mark.name) for place in places])
            for mark in marks
        )
