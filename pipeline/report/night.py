"""Narrows a history to the rows that the views need for its last date, and to one owner's devices.

A date's history goes only by each device's last sighting. So the views in `sql/` give the same
answers for that date from a small part of the tables, however many dates the report has.
"""

from collections.abc import Mapping, Sequence

from pipeline.base.errors import UsageError
from pipeline.history.database import list_literal, literal
from pipeline.report.history import History

Where = Mapping[str, Sequence[str]]
"""A device is chosen if each of these labels has one of its values."""

_VALUES_SHOWN = 10
_ROWS_AT_ONCE = 1_500_000
_OLD_DEVICES_WITH_VALUES = 50
"""Each device that was last seen before the previous run costs a row group of an older date."""
_SEEN = "presence IS DISTINCT FROM 'silent'"
_WITHOUT_VALUES = "* REPLACE ({})".format(
    ", ".join(
        f"NULL AS {name}"
        for name in (
            "target_type",
            "observed_type",
            "target_value",
            "observed_value",
            "delta",
            "unit",
            "rule",
        )
    )
)


def narrow_to_devices(history: History, where: Where) -> None:
    """Leaves the table `devices`: the date's `sightings` of those that are chosen."""
    before = _run_before(history)
    history.db.execute("ALTER VIEW documents RENAME TO all_documents")
    history.keep("recent", f"FROM all_documents WHERE run_date >= {before}")
    # Nearly all devices were seen in the run before, so few are looked for in older ones.
    history.keep(
        "long_ago",
        f"""SELECT doc_id, max(run_date) AS run_date FROM all_documents
        ANTI JOIN (FROM recent WHERE run_date < $date AND {_SEEN}) USING (doc_id)
        WHERE run_date < {before} AND {_SEEN} GROUP BY doc_id""",
    )
    older = _by_date(history, "long_ago", "* FROM all_documents WHERE true")
    history.narrow("documents", " UNION ALL ".join(["FROM recent", *older]))
    history.narrow("rejects", "FROM rejects WHERE run_date = $date")
    history.use("runs", "previous_runs", "sightings")
    history.keep("devices", "FROM sightings WHERE run_date = $date")
    if where:
        _choose(history, where)
    history.db.execute("CREATE OR REPLACE VIEW sightings AS FROM devices")


def narrow_to_drift(history: History) -> None:
    """Follows `narrow_to_devices`. Leaves the date's `changes` and its `causes`, or findings.

    Values are most of a report's bytes, so those of earlier dates are read only for the devices
    that are missed. That is enough to tell what changed, but not why.
    """
    _keep_earlier_drift(history)
    has_other_rules = history.rows(
        """FROM (FROM drifted JOIN manifests USING (run_date) WHERE seen) AS earlier
        JOIN (FROM documents JOIN manifests USING (run_date) WHERE run_date = $date) AS tonight
            USING (doc_id)
        SELECT doc_id
        WHERE tonight.rules_hash <> earlier.rules_hash OR tonight.labels <> earlier.labels
            OR tonight.own_rules OR earlier.own_rules
        LIMIT 1"""
    )
    # Under the same rules, a deviation whose row is in tolerance was fixed, whatever its values.
    matters = "true" if has_other_rules else "status <> 'in_tolerance'"
    history.narrow(
        "leaves",
        f"""FROM earlier_drift UNION ALL FROM (
            FROM leaves WHERE run_date = $date AND {matters} AND (
                deviates OR waiver IS NOT NULL
                OR (doc_id, path) IN (SELECT doc_id, path FROM earlier_drift)
            )
        ) SEMI JOIN (FROM devices WHERE seen) USING (doc_id)""",
    )
    history.use("drift_changes", "findings")
    _keep_changes(history)
    history.keep("causes", "FROM findings")


def _keep_changes(history: History) -> None:
    """Takes a share of the devices at a time, as the view's many joins spill badly together."""
    db, query = history.db, "SELECT doc_id, path, change, last_seen FROM drift_changes"
    shares = len(db.table("some_leaves")) // _ROWS_AT_ONCE + 1
    if shares == 1:
        history.keep("changes", query)
        return

    def show_devices(condition: str) -> None:
        for view, table in {"leaves": "some_leaves", "sightings": "devices"}.items():
            db.execute(f"CREATE OR REPLACE VIEW {view} AS FROM {table} WHERE {condition}")

    history.keep("changes", f"{query} LIMIT 0")
    for share in range(shares):
        show_devices(f"hash(doc_id) % {shares} = {share}")
        db.execute(f"INSERT INTO changes {query}")
    show_devices("true")


def _keep_earlier_drift(history: History) -> None:
    history.keep(
        "drifted",
        f"""SELECT earlier.*, seen, NOT seen AND (
            last_seen = {_run_before(history)}
            OR row_number() OVER (
                PARTITION BY seen, last_seen = {_run_before(history)}
                ORDER BY last_seen DESC, devices.doc_id
            ) <= {_OLD_DEVICES_WITH_VALUES}
        ) AS has_values
        FROM devices JOIN documents AS earlier
            ON earlier.run_date = last_seen AND earlier.doc_id = devices.doc_id
        WHERE deviations > 0""",
    )
    queries = [
        "FROM leaves WHERE false",
        *_by_date(history, "(FROM drifted WHERE has_values)", "* FROM leaves WHERE deviates"),
        *_by_date(
            history,
            "(FROM drifted WHERE NOT has_values)",
            f"{_WITHOUT_VALUES} FROM leaves WHERE deviates",
        ),
    ]
    history.keep("earlier_drift", " UNION ALL ".join(queries))


def _by_date(history: History, wanted: str, rows: str) -> list[str]:
    """Returns a query for each date of `wanted`, so that no other date's files are opened."""
    return [
        f"""SELECT {rows} AND run_date = '{row["run_date"]}'
        AND doc_id IN (SELECT doc_id FROM {wanted} WHERE run_date = '{row["run_date"]}')"""
        for row in history.rows(f"SELECT DISTINCT run_date FROM {wanted}")
    ]


def _run_before(history: History) -> str:
    """The date itself, if it is the first."""
    return f"DATE '{history.snapshot.last(2).runs[0].run_date}'"


def _choose(history: History, where: Where) -> None:
    is_chosen = " AND ".join(
        f"list_has_any({list_literal(values)}, map_extract(labels, {literal(name)}))"
        for name, values in where.items()
    )
    if not history.db.execute(f"FROM devices WHERE {is_chosen} LIMIT 1").fetchall():
        known = _known_labels(history, where)
        raise UsageError(f"no device of {history.run_date} matches --where; {known}")
    history.db.execute(f"DELETE FROM devices WHERE ({is_chosen}) IS NOT TRUE")
    history.db.execute(
        "DELETE FROM some_documents WHERE doc_id NOT IN (SELECT doc_id FROM devices)"
    )


def _known_labels(history: History, where: Where) -> str:
    history.use("label_summary")
    known = history.rows(
        f"""SELECT label, list(DISTINCT value ORDER BY value)[:{_VALUES_SHOWN}] AS found
        FROM label_summary GROUP BY label ORDER BY label"""
    )
    values = {row["label"]: row["found"] for row in known}
    if not values.keys() >= where.keys():
        return f"its labels are {', '.join(values)}" if values else "the run had no --label"
    return "; ".join(f"{name} has values such as {', '.join(values[name])}" for name in where)
