"""What an owner asks about one date: how the fleet stands, its problems, and one device."""

from dataclasses import dataclass
from datetime import date

from pipeline.base.errors import UsageError
from pipeline.base.figures import counted
from pipeline.base.report_format import DAYS_OF_NOTICE
from pipeline.base.sql_text import literal
from pipeline.history.standing import Standing
from pipeline.report.connection import Table
from pipeline.report.date_reader import DateReader, Row, Where

_MOST_FINDINGS = 1000
_PROBLEM = "problem_id, opened_by AS cause"
_LEAF = (
    "path, status, target_type, target_value, observed_type, observed_value,"
    " delta, allowed, unit, expected, coalesce(severity, 'major') AS severity,"
    " target_source, peers, agreeing, last_agreed, _history.source_of(leaf) AS source"
)


@dataclass(frozen=True)
class Waiver:
    reason: str
    until: date | None
    place: str
    """Where it stands in the rules, as `overrides[2].waivers[0]`."""
    ends_soon: bool
    leaves: int = 0
    devices: int = 0


@dataclass(frozen=True, kw_only=True)
class Digest(Standing):
    """The facts of one date that an owner reads first, in `summary` and on the page."""

    run_date: date
    where: Where
    history_start: date
    damaged_date: date | None
    numbered_ids: bool
    previous_run_date: date | None
    rules_changed: bool
    only_deviations: bool
    """Whether this date or the one before left out leaves, so that a moved target may go unseen."""

    # These count devices.
    missed_with_drift: int
    awaiting_rollouts: int
    """Those that were compared, and whose deviations are all in rollouts."""

    # These count leaves.
    new: int
    persisting: int
    fixed: int
    fixed_by_target: int
    """Of the fixed, those where the target moved to meet the device."""
    excused: int
    unknown: int
    waived: int

    rejects: int
    """Records. Under `where`, those that may be of the chosen devices."""
    moved_paths: list[str]
    """Where most of a group of peers has moved at once. Those of the most devices come first."""
    open_problems: int
    new_problems: int
    reopened_problems: int
    closed_problems: int
    problems: list[Row]
    waivers: list[Waiver]
    """Those that end soon."""
    warnings: list[str]


def digest_of(reader: DateReader, top: int, *, with_paths: bool = False) -> Digest:
    """It has the `top` problems. Their `paths` may be many, and are left out unless asked for."""
    start, drift = reader.notes.start, "_history.latest_drift"
    (counts,) = reader.rows(
        f"""FROM (SELECT * EXCLUDE (run_date) FROM previous_runs WHERE run_date = tonight()),
        (SELECT count(*) AS rejects FROM rejects),
        (SELECT coalesce(sum(waived), 0)::BIGINT AS waived FROM {reader.chosen("documents")}
        WHERE run_date = tonight()),
        (SELECT count(*) AS missed_with_drift FROM _history.latest_devices
        WHERE NOT seen AND deviations > 0 AND presence <> 'gone'),
        (SELECT
            {_count_each("change", "new", "persisting", "fixed", "excused", "unknown")},
            count(*) FILTER (change = 'fixed' AND cause = 'target') AS fixed_by_target
        FROM {drift}),
        (SELECT count(*) AS awaiting_rollouts FROM (
            SELECT doc_id FROM {drift} AS drift JOIN _history.all_problems USING (problem_id)
            WHERE change IN ('new', 'persisting') GROUP BY doc_id
            HAVING bool_and(all_problems.cause IS NOT DISTINCT FROM 'target')
        ))"""
    )
    tally = {
        "open_problems": "devices > 0",
        "new_problems": "devices > 0 AND state = 'opened'",
        "reopened_problems": "devices > 0 AND state = 'reopened'",
        "closed_problems": "devices = 0",
    }
    windows = (f"count(*) FILTER ({which}) OVER () AS {name}" for name, which in tally.items())
    problems = reader.rows(
        f"""SELECT * {"" if with_paths else "EXCLUDE (paths)"}, {", ".join(windows)}
        FROM _history.problem_titles ORDER BY urgency LIMIT {top + 1}"""
    )
    for name in tally:
        counts[name] = max((problem.pop(name) for problem in problems), default=0)
    moves = reader.rows(f"{reader.moves()} ORDER BY devices DESC, path")
    return Digest(
        run_date=reader.run_date,
        where=reader.where,
        history_start=start,
        damaged_date=reader.damaged_date,
        numbered_ids=bool(reader.manifest.numbered_ids),
        only_deviations=reader.may_miss_moved_targets(days=1),
        problems=problems[:top],
        waivers=[waiver for waiver in waivers_of(reader) if waiver.ends_soon],
        warnings=_warnings(reader),
        moved_paths=[row["path"] for row in moves],
        **vars(reader.standing),
        **counts,
    )


def digest_with_findings(reader: DateReader, top: int) -> Row:
    """Returns what `summary` gives programs."""
    digest = digest_of(reader, top, with_paths=True)
    for problem in digest.problems:
        del problem["wording"], problem["terms"]
    findings = reader.rows(
        f"SELECT *, count(*) OVER () AS total FROM findings ORDER BY urgency LIMIT {_MOST_FINDINGS}"
    )
    total = max((finding.pop("total") for finding in findings), default=0)
    return vars(digest) | {"all_findings": total, "findings": findings}


def waivers_of(reader: DateReader) -> list[Waiver]:
    """Returns those that excuse a leaf and, unless under `where`, those that end soon."""
    if not (in_rules := reader.manifest.waivers()):
        return []
    counts = {
        (row.pop("place"), row.pop("reason")): row
        for row in reader.rows(
            """SELECT waiver_place AS place, waiver AS reason,
                count(*) AS leaves, count(DISTINCT doc_id) AS devices
            FROM (FROM _history.latest_drift WHERE waiver IS NOT NULL)
            SEMI JOIN (FROM _history.latest_devices WHERE presence = 'compared') USING (doc_id)
            GROUP BY ALL"""
        )
    }
    waivers = []
    for place, terms in in_rules:
        days_left = ((terms.until or date.max) - reader.run_date).days
        ends_soon = days_left <= DAYS_OF_NOTICE
        # On a date from before `waiver_place`, the waivers with one reason share their count.
        found = counts.get((place, terms.reason)) or counts.get((None, terms.reason))
        if days_left >= 0 and (found or (ends_soon and not reader.where)):
            waivers.append(Waiver(terms.reason, terms.until, place, ends_soon, **found or {}))
    return sorted(waivers, key=lambda waiver: (waiver.until or date.max, waiver.reason))


def _warnings(reader: DateReader) -> list[str]:
    """A run's warnings may name any device, so `where` shows only that there are some."""
    if not ((warnings := reader.manifest.warnings) and reader.where):
        return warnings
    count = counted(len(warnings), "warning")
    return [f"the run gave {count} about the whole fleet, shown only without --where"]


def _count_each(column: str, *values: str) -> str:
    return ", ".join(f"count(*) FILTER ({column} = '{value}') AS \"{value}\"" for value in values)


def problems_of(reader: DateReader, columns: str) -> Table:
    return reader.table(f"SELECT {columns} FROM problems ORDER BY urgency")


def require_problem(reader: DateReader, *problem_ids: str) -> None:
    """A problem that has closed within the last week is still known."""
    known = {
        row["problem_id"] for row in reader.rows("SELECT problem_id FROM _history.all_problems")
    }
    for problem_id in (one for one in problem_ids if one not in known):
        raise UsageError(
            f"no problem has the id {problem_id} on {reader.run_date};"
            " for one that closed long before, give its --run-date"
        )


def deviations_of(reader: DateReader, columns: str, problem_id: str) -> Table:
    require_problem(reader, problem_id)
    rows = f"FROM open_drift AS leaf WHERE problem_id = {literal(problem_id)} ORDER BY doc_id, path"
    return reader.table(f"SELECT {columns} {rows}")


@dataclass(frozen=True)
class Device:
    """One device, as it stood on a date."""

    doc_id: str
    run_date: date
    history_start: date
    damaged_date: date | None
    presence: str
    """On that date, as in `sightings`."""
    labels: dict[str, str]
    last_seen: date | None
    deviations: list[Row]
    """Those that it had when last seen, each `since` some date."""
    waived: list[Row]
    episodes: list[Row]
    """Those that have closed, the latest first."""
    rejects: list[Row]


def device_of(reader: DateReader, doc_id: str) -> Device:
    def rows(columns: str, source: str, condition: str = "true", order: str = "ALL") -> list[Row]:
        query = f"SELECT {columns} FROM {source} WHERE doc_id = $id AND {condition}"
        return reader.rows(f"{query} ORDER BY {order}", id=doc_id)

    notes, drift = reader.notes, "_history.latest_drift AS leaf"
    presence = "if(presence = 'gone', 'absent', presence) AS presence"
    if not (found := rows(f"{presence}, labels, last_seen", "_history.latest_devices")):
        raise UsageError(f"no date from {notes.start} on has a device with the id {doc_id}")
    return Device(
        doc_id=doc_id,
        run_date=reader.run_date,
        history_start=notes.start,
        damaged_date=reader.damaged_date,
        **found[0],
        deviations=rows(f"{_LEAF}, since, runs, may_be_older, {_PROBLEM}", drift, "deviates"),
        waived=rows(f"{_LEAF}, waiver", drift, "waiver IS NOT NULL"),
        episodes=rows("* EXCLUDE (doc_id)", "episodes", "closed IS NOT NULL", "closed DESC, path"),
        rejects=rows("source, record, reason, message", "rejects"),
    )
