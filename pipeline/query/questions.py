"""The queries behind `summary`, `problems`, `show` and the page, each about one date."""

from dataclasses import dataclass, fields
from datetime import date

from pipeline.history.standing import Standing
from pipeline.history.tables import DAYS_TO_REOPEN, DRIFT, EPISODES
from pipeline.history.titles import SOURCE_COLUMNS, describe_target_source
from pipeline.query.connection import QueryResult
from pipeline.query.date_reader import DateReader, Row, Where
from pipeline.query.views import last_of_each_month
from pipeline.report.format import WAIVER_NOTICE_DAYS
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_count
from pipeline.support.sql import literal

_LEAF_COLUMNS = (
    "path, status, target_type, target_value, observed_type, observed_value,"
    " delta, allowed, unit, expected, severity,"
    " target_source, peers, agreeing, last_agreed"
)


@dataclass(frozen=True)
class WaiverUse:
    """A waiver, with how many leaves and devices it covers on a date."""

    reason: str
    until: date | None
    place: str
    """The waiver's origin in the rules, as `overrides[2].waivers[0]`. The JSON has this name."""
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
    """Compared devices whose deviations are all in rollouts."""

    # These count leaves.
    new: int
    persisting: int
    fixed: int
    fixed_by_target: int
    """Fixed leaves whose target moved to meet the device."""
    excused: int
    unknown: int
    waived: int

    rejects: int
    """Rejected records. Under `where`, only those that may be of a chosen device."""
    rejects_without_label: int
    """The `rejects` that lack a label of `where`, and so may be of any device."""
    moved_paths: list[str]
    """The paths at which most of a group of peers changed at once, most devices first."""
    open_problems: int
    new_problems: int
    reopened_problems: int
    closed_problems: int
    problems: list[Row]
    waivers: list[WaiverUse]
    """Only the waivers that end soon."""
    warnings: list[str]


def read_digest(reader: DateReader, top: int, *, with_paths: bool = False) -> Digest:
    """Returns the digest with the `top` problems. Their `paths` may be many, so are optional."""
    totals, documents = reader.load_overview(), reader.filter_devices("documents")
    (counts,) = reader.fetch_rows(
        f"""FROM (
            SELECT count(*) AS rejects, count(*) FILTER (lacks_a_label) AS rejects_without_label
            FROM rejects
        ),
        (SELECT coalesce(sum(waived), 0)::BIGINT AS waived FROM {documents}),
        (SELECT
            count(*) FILTER (devices > 0) AS open_problems,
            count(*) FILTER (devices > 0 AND state = 'opened') AS new_problems,
            count(*) FILTER (devices > 0 AND state = 'reopened') AS reopened_problems,
            count(*) FILTER (devices = 0) AS closed_problems
        FROM problems)"""
    )
    problems = reader.fetch_rows(
        f"""SELECT problems.* {"" if with_paths else "EXCLUDE (paths)"}, title_parts
        FROM problems JOIN (FROM _history.all_problems WHERE urgency <= $top) USING (urgency)
        WHERE problems.urgency <= $top ORDER BY urgency""",
        top=top,
    )
    moves = reader.fetch_rows(f"{reader.moved_paths_sql()} ORDER BY devices DESC, path")
    stored = {field.name: totals[field.name] for field in fields(Digest) if field.name in totals}
    stored["only_deviations"] = reader.may_miss_moved_targets(days=1)
    return Digest(
        **(stored | counts),
        where=reader.where,
        damaged_date=reader.damaged_date,
        numbered_ids=bool(reader.manifest.numbered_ids),
        problems=problems,
        waivers=[waiver for waiver in list_waivers(reader) if waiver.ends_soon],
        warnings=_warnings(reader),
        moved_paths=[row["path"] for row in moves],
    )


def read_json_digest(reader: DateReader, top: int) -> Digest:
    digest = read_digest(reader, top, with_paths=True)
    for problem in digest.problems:
        del problem["title_parts"]
    return digest


def list_waivers(reader: DateReader) -> list[WaiverUse]:
    """Returns the waivers that cover a leaf and, without `where`, also unused ones that end soon.

    Waivers that end soon come first, and then those with the most devices.
    """
    if not (in_rules := reader.manifest.waivers()):
        return []
    counts = {
        (row.pop("origin"), row.pop("reason")): row
        for row in reader.fetch_rows(
            """SELECT waiver_place AS origin, waiver AS reason,
                count(*) AS leaves, count(DISTINCT doc_id) AS devices
            FROM (FROM _history.latest_drift WHERE waiver IS NOT NULL)
            SEMI JOIN (FROM _history.latest_devices WHERE presence = 'compared') USING (doc_id)
            GROUP BY ALL"""
        )
    }
    waivers = []
    for origin, waiver, _ in in_rules:
        days_left = ((waiver.until or date.max) - reader.run_date).days
        ends_soon = days_left <= WAIVER_NOTICE_DAYS
        # On a date from before `waiver_place`, the waivers with one reason share their count.
        found = counts.get((origin, waiver.reason)) or counts.get((None, waiver.reason))
        if days_left >= 0 and (found or (ends_soon and not reader.where)):
            waivers.append(WaiverUse(waiver.reason, waiver.until, origin, ends_soon, **found or {}))
    return sorted(
        waivers,
        key=lambda one: (not one.ends_soon, -one.devices, one.until or date.max, one.reason),
    )


def _warnings(reader: DateReader) -> list[str]:
    """Returns the run's warnings. They may name any device, so under `where` only their count."""
    if not ((warnings := reader.manifest.warnings) and reader.where):
        return warnings
    count = format_count(len(warnings), "warning")
    return [f"the run gave {count} about the whole fleet, shown only without --where"]


def list_closed_problems(reader: DateReader, limit: int, max_ids: int) -> list[Row]:
    """Returns the problems that lost their last device in the past week, the latest first.

    Each has the date on which it `closed`, and its title and the `ids` of its devices on that date.
    """
    found: dict[str, Row] = {}
    for step in reversed(reader.steps):
        if (reader.run_date - step.run_date).days >= DAYS_TO_REOPEN or len(found) >= limit:
            break
        closed = reader.fetch_rows(
            f"""SELECT problem_id, title_parts, $day AS closed, recovered
            FROM ({reader.problems_sql(step)}) WHERE devices = 0
                AND problem_id NOT IN (SELECT problem_id FROM problems WHERE devices > 0)
                AND problem_id NOT IN (SELECT unnest($found::VARCHAR[]))
            ORDER BY urgency LIMIT {limit - len(found)}""",
            day=step.run_date,
            found=list(found),
        )
        if not closed:
            continue
        found |= {row["problem_id"]: row for row in closed}
        last_devices = f"""SELECT problem_id, min(doc_id, {max_ids}) AS ids FROM (
            SELECT DISTINCT previous_problem_id AS problem_id, doc_id
            FROM {reader.filter_devices(f"({reader.scan_states(DRIFT, [step])})")}
            WHERE ending IS NOT NULL AND previous_problem_id IN (SELECT unnest($ids))
        ) GROUP BY ALL"""
        for row in reader.fetch_rows(last_devices, ids=[row["problem_id"] for row in closed]):
            found[row["problem_id"]] |= row
    return list(found.values())


def list_problems(reader: DateReader, columns: str) -> QueryResult:
    reader.load_overview()
    return reader.materialize(f"SELECT {columns} FROM problems ORDER BY urgency")


def require_problem(reader: DateReader, *problem_ids: str) -> None:
    """Raises unless each id is of a problem that is open, or closed within the last week."""
    query = "SELECT problem_id FROM _history.all_problems WHERE problem_id IN (SELECT unnest($ids))"
    known = {row["problem_id"] for row in reader.fetch_rows(query, ids=list(problem_ids))}
    if unknown := [one for one in problem_ids if one not in known]:
        raise UsageError(
            f"no problem has the id {unknown[0]} on {reader.run_date};"
            " for one that closed long before, give its --run-date"
        )


def list_deviations(
    reader: DateReader, columns: str, problem_id: str, *, with_source: bool
) -> QueryResult:
    require_problem(reader, problem_id)
    rows = f"FROM open_drift WHERE problem_id = {literal(problem_id)} ORDER BY doc_id, path"
    if not with_source:
        return reader.materialize(f"SELECT {columns} {rows}")
    names, found = reader.materialize(
        f"SELECT {columns}, struct_pack({', '.join(SOURCE_COLUMNS)}) {rows}"
    )
    return [*names[:-1], "source"], (
        (*row, describe_target_source(leaf, reader.run_date)) for *row, leaf in found
    )


@dataclass(frozen=True)
class DeviceDetails:
    """One device, as it stood on a date."""

    doc_id: str
    run_date: date
    history_start: date
    damaged_date: date | None
    presence: str
    """The device's presence on `run_date`, as in `sightings`."""
    labels: dict[str, str]
    last_seen: date | None
    deviations: list[Row]
    """The deviations that the device had when it was last seen."""
    waived: list[Row]
    episodes: list[Row]
    """Only the closed episodes, the latest first."""
    rejects: list[Row]


def read_device(reader: DateReader, doc_id: str) -> DeviceDetails:
    def rows(columns: str, source: str, condition: str = "true", order: str = "ALL") -> list[Row]:
        query = f"SELECT {columns} FROM {source} WHERE doc_id = $id AND {condition}"
        return reader.fetch_rows(f"{query} ORDER BY {order}", id=doc_id)

    def leaves(columns: str, condition: str) -> list[Row]:
        found = rows(f"{_LEAF_COLUMNS}, {columns}", "_history.latest_drift", condition)
        return [leaf | {"source": describe_target_source(leaf, reader.run_date)} for leaf in found]

    start, pruned = reader.totals["history_start"], reader.history.pruned
    presence = "if(presence = 'gone', 'absent', presence) AS presence"
    if not (found := rows(f"{presence}, labels, last_seen", "_history.latest_devices")):
        raise UsageError(f"no date from {start} on has a device with the id {doc_id}")
    episodes = rows(
        "path, since AS opened, closed, runs, may_be_older, problem_id",
        f"({reader.scan_states(EPISODES, last_of_each_month(reader.steps))})",
        f"closed > '{pruned.run_date if pruned else date.min}'",
        "closed DESC, path",
    )
    history_columns = "since, runs, may_be_older, problem_id, opened_by AS cause, last_deviated"
    return DeviceDetails(
        doc_id=doc_id,
        run_date=reader.run_date,
        history_start=start,
        damaged_date=reader.damaged_date,
        **found[0],
        deviations=leaves(history_columns, "deviates"),
        waived=leaves("waiver", "waiver IS NOT NULL"),
        episodes=episodes,
        rejects=rows("source, record, reason, message", "rejects"),
    )
