"""The tables of a state of the history. `docs/design.md` follows one device through them."""

from pipeline.report.tables import LEAVES, Column, ColumnType, Table, columns_of

VERSION = 6
"""Raise this when a step gives other results than before, so that stored states are rebuilt."""

MAX_DAYS_MISSED = 30
"""How long the drift of a device or a value that is no longer reported stays open."""
MAX_DAYS_GONE = 365
"""How long a device that has gone is kept, in case it returns."""
DAYS_TO_REOPEN = 7
"""How long a closed problem can reopen, and an open one takes in more devices."""
MANY_DEVICES = 10
"""From this many devices on, sharing a value or a set of paths is not chance."""
MILD_FACTOR = 3
"""Noise seldom reaches three times its allowance, and sizes within this factor count as alike."""

DEVICES = Table(
    "devices",
    "One row is a device that this date or an earlier one knew, with its last sighting.",
    (
        Column("doc_id", ColumnType.TEXT),
        *columns_of(ColumnType.CATEGORY, "presence", "rules_hash"),
        *columns_of(ColumnType.FLAG, "seen", "conforms", "own_rules"),
        *columns_of(ColumnType.LABELS, "labels", "silent_labels", "seen_labels", "known_labels"),
        # A device is `named` by any record, `reported` unless silent or rejected, `seen` if judged.
        *columns_of(ColumnType.DAY, "last_named", "last_reported", "last_seen", "seen_before"),
        Column("deviations", ColumnType.COUNT),
    ),
)

_EPISODE = (
    Column("since", ColumnType.DAY),
    Column("runs", ColumnType.COUNT),
    Column("may_be_older", ColumnType.FLAG),
    Column("problem_id", ColumnType.CATEGORY),
)
CARRIED_DRIFT = Table(
    "drift",
    "The columns with which a row that deviates, or is waived, goes on to the next date.",
    (
        *LEAVES.columns,
        *_EPISODE,
        Column("opened_by", ColumnType.CATEGORY),
        Column("size", ColumnType.DOUBLE),
        # The depth of the wholly missing or unexpected subtree that the leaf lies in, if any.
        Column("part_depth", ColumnType.COUNT),
        *columns_of(ColumnType.COUNT, "peers", "agreeing"),
        Column("last_agreed", ColumnType.DAY),
        # Under an expectation in a secret array: how many elements reported the value.
        Column("elements", ColumnType.COUNT),
        # For a deviation that is open for lack of proof: the date and labels of its last sighting.
        Column("last_deviated", ColumnType.DAY),
        Column("label_names", ColumnType.TEXTS),
    ),
)
DRIFT = Table(
    "drift",
    "One row is a leaf that deviates or is waived, or that deviated until this date.",
    (
        *CARRIED_DRIFT.columns,
        *columns_of(ColumnType.CATEGORY, "change", "cause", "ending", "accepted"),
        *columns_of(
            ColumnType.CATEGORY, "previous_status", "previous_severity", "previous_problem_id"
        ),
        *columns_of(ColumnType.VALUE, "previous_target_value", "previous_observed_value"),
    ),
)
EPISODES = Table(
    "episodes",
    "One row is an episode that closed in this date's month, whose last date so has them all.",
    (
        Column("doc_id", ColumnType.TEXT),
        Column("path", ColumnType.CATEGORY),
        Column("closed", ColumnType.DAY),
        *_EPISODE,
    ),
)

ENDINGS = ("by_device", "by_target", "by_rules", "by_silence")
LIFECYCLES = Table(
    "problems",
    "The columns with which a problem goes on to the next date.",
    (
        *columns_of(ColumnType.CATEGORY, "problem_id", "state", "cause"),
        *columns_of(ColumnType.DAY, "opened", "closed", "last_gain"),
        *columns_of(ColumnType.COUNT, "reopenings", "endings", *ENDINGS),
    ),
)
PROBLEMS = Table(
    "problems",
    "One row is a problem that may go on. It has an `urgency` if it is open or has just closed.",
    (
        *LIFECYCLES.columns,
        *columns_of(
            ColumnType.COUNT, "urgency", "devices", "joined", "recovered", "missed", "followed"
        ),
        *columns_of(ColumnType.COUNT, "critical", "major", "minor"),
        *columns_of(ColumnType.CATEGORY, "severity", "ended_by", "label"),
        *columns_of(ColumnType.TEXTS, "paths", "label_values", "title_parts"),
    ),
)
FORMER = Table(
    "former",
    "One row is a deviation that has left a problem, by which the problem knows it if it is back.",
    (
        Column("doc_id", ColumnType.TEXT),
        *columns_of(ColumnType.CATEGORY, "problem_id", "path", "status"),
        *columns_of(ColumnType.VALUE, "target_value", "observed_value"),
        Column("size", ColumnType.DOUBLE),
        Column("part_depth", ColumnType.COUNT),
        Column("left_on", ColumnType.DAY),
    ),
)
FOLLOWERS = Table(
    "followers",
    "One row is a rollout and a device that has followed it.",
    (Column("doc_id", ColumnType.TEXT), Column("problem_id", ColumnType.CATEGORY)),
)

_LEAF_COUNTS = ("new", "persisting", "fixed", "fixed_by_target", "excused", "unknown")
_DEVICE_COUNTS = ("missed_with_drift", "awaiting_rollouts")
TOTALS = Table(
    "totals",
    "The one row has a date's counts, and what the next step has to know of its run.",
    (
        *columns_of(ColumnType.COUNT, "conforming", "drifting", "judged", "not_judged", "seen"),
        *columns_of(ColumnType.COUNT, "silent", "absent", "rejected", "untargeted", "documents"),
        Column("seen_conforming_share", ColumnType.DOUBLE),
        *columns_of(ColumnType.COUNT, *_LEAF_COUNTS, *_DEVICE_COUNTS),
        *columns_of(ColumnType.DAY, "history_start", "previous_run_date"),
        Column("rules_hash", ColumnType.TEXT),
        Column("rules_changed", ColumnType.FLAG),
        Column("arrays", ColumnType.TEXTS),
        Column("only_deviations", ColumnType.FLAG),
        # The last date that kept only deviations or came after one, and may have missed a move.
        Column("last_thinned", ColumnType.DAY),
    ),
)
CAUSES = Table(
    "causes",
    "Only `prune` writes it. One row is a new deviation that looked back at a pruned date.",
    (
        Column("doc_id", ColumnType.TEXT),
        *columns_of(ColumnType.CATEGORY, "path", "cause"),
        *columns_of(ColumnType.VALUE, "target_value", "observed_value"),
        *columns_of(ColumnType.VALUE, "previous_target_value", "previous_observed_value"),
    ),
)

STATE_TABLES = (DEVICES, DRIFT, EPISODES, PROBLEMS, FORMER, FOLLOWERS, TOTALS)
