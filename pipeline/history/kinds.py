"""Finds the deviations that need a problem, and gives each its kind, or its old problem back.

A kind is a hash of three things. Each is a column:

- the `topic`: a path and a status. For a move, where the target has changed, just the path.
- the `band` of a reading. The sizes 1.2, 2.5, 4 and 27 make two bands, as 27 is over 3 * 4.
- the `value`, if it is common.

A wholly missing or unexpected subtree is one deviation here. Tonight's deviations are counted with
those of the live problems, which are open or may reopen, so that both get the same kinds.
"""

from datetime import date
from typing import NamedTuple

import polars as pl

from pipeline.history.devices import days_since
from pipeline.history.frames import COUNT, ONE, Partitions, RunningTotals, category
from pipeline.history.leaves import KEY, SUBTREE_PATH, left_join
from pipeline.history.problems import IS_OPEN
from pipeline.history.tables import DAYS_TO_REOPEN, MANY_DEVICES, MILD_FACTOR
from pipeline.report.tables import MASK

DEVIATION_COLUMNS = ("row", *KEY, "status", "cause")
"""The columns that stand for a deviation. `row` is its index in its partition of the changes."""

_SIZE, _IS_MOVE, _IS_ROLLOUT = pl.col("size"), pl.col("is_move"), pl.col("is_rollout")
_IS_TONIGHTS, _IS_READING = pl.col("is_tonights"), _SIZE.is_not_null()
_SCALE = _SIZE.log(MILD_FACTOR).floor().cast(pl.Int32)
"""A size's power of three. Sizes of one scale are always in one band."""
_COMPARED = ("status", "size", "target_value", "observed_value")
_CHANGE_COLUMNS = (
    *(*KEY, "deviates", "change", "cause", "problem_id", "has_target_moved", "target_type"),
    *("part_depth", *_COMPARED, *(f"previous_{name}" for name in _COMPARED)),
)
_VALUE_KEY = ["problem_id", "path", "observed"]
_IS_IN_SUBTREE = pl.col("part_depth").is_not_null() & ~_IS_MOVE

# Masked values may differ, and mild readings are equal only by chance.
_IS_DISTINCTIVE = (pl.col("observed_value") != MASK) & (_SIZE >= MILD_FACTOR).fill_null(True)
_VALUE = pl.when(_IS_MOVE).then("target_value").when(_IS_DISTINCTIVE).then("observed_value")
_KIND_COLUMNS = {
    "topic": pl.col("path").hash(1) ^ pl.when(~_IS_MOVE).then("status").hash(2),
    "value": pl.when(_VALUE.is_not_null()).then(_VALUE.hash()),
    "observed": pl.col("observed_value").hash(),
    "size": pl.when(~_IS_MOVE).then("size"),
}


class Candidates(NamedTuple):
    """The deviations that are new, or have changed so much that they may need another problem."""

    returning: Partitions
    """The deviations that go back to their `problem_id`."""
    unassigned: Partitions
    """The others, with their `kind`. A `problem_id` is a closed problem that they may reopen."""
    subtree_leaves: Partitions
    """Each further `leaf` of a subtree, with the `row` that stands for the subtree."""
    problem_kinds: pl.DataFrame
    """Each `kind` that a live problem takes in."""


def is_most(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    """Whether `part` is at least four fifths of `whole`."""
    return 5 * part >= 4 * whole


def assign_kinds(
    changes: Partitions,
    former: Partitions,
    problems: pl.DataFrame,
    run_date: date,
    *,
    has_peers: bool,
) -> Candidates:
    """Takes the `problems` of the date before, and the `former` deviations that left them."""
    live = problems.filter(days_since("closed", run_date).fill_null(0) <= DAYS_TO_REOPEN).select(
        "problem_id",
        "opened",
        is_open=pl.col("closed").is_null(),
        is_rollout=pl.col("cause").eq_missing("target"),
        is_spreading=days_since("last_gain", run_date) <= DAYS_TO_REOPEN,
    )
    counts = RunningTotals(
        changes.scratch,
        ["topic", "scale", "value", "problem_id", "is_tonights"],
        *(COUNT.sum(), pl.col("min_size").min(), pl.col("max_size").max()),
        *(pl.col("is_number").any(), pl.col("path").first()),
    )
    candidates, subtree_leaves, lagging = changes.new_like(), changes.new_like(), changes.new_like()
    partitions = zip(changes.columns(*_CHANGE_COLUMNS), former, strict=True)
    for number, (rows, its_former) in enumerate(partitions):
        members = _list_members(rows, its_former, live)
        rows, leaves = _collapse_subtrees(_find_candidates(rows, live, has_peers))
        rows = _with_last_problem(rows.with_columns(**_KIND_COLUMNS), members, live, run_date)
        counts.add(pl.concat([_rows_to_count(members, False), _rows_to_count(rows, True)]))
        candidates.add(number, rows.drop("is_number", "target_value", "observed_value"))
        subtree_leaves.add(number, leaves)
        lagging.add(number, members.filter("is_move")[_VALUE_KEY])

    kinds = counts.result(_derive_kinds)
    kind_of = kinds.filter("is_tonights").select("topic", "scale", "shared", "kind").unique()
    returns, old_values = _decide_returns(kinds, live), _find_old_values(candidates, lagging)
    returning, unassigned = changes.new_like(), changes.new_like()
    for number, rows in enumerate(candidates.drain()):
        rows = left_join(_with_kind(rows, kind_of), returns, ["problem_id", "kind"])
        rows = left_join(rows, old_values, _VALUE_KEY)
        stays = pl.when("is_lagging").then("is_old_value").otherwise("stays").fill_null(False)
        # A returning reading counts as a gain: noise still spreads after it has hit every device.
        back = rows.filter(stays).select(*DEVIATION_COLUMNS, "problem_id", is_gain=_IS_READING)
        others = rows.filter(~stays).select(
            *(*DEVIATION_COLUMNS, "is_move", "moved_from", "kind", "size"),
            has_value=pl.col("shared").is_not_null(),
            problem_id=pl.when(~pl.col("is_open")).then("problem_id"),
        )
        returning.add(number, back)
        unassigned.add(number, others)
    return Candidates(returning, unassigned, subtree_leaves, _typical_kinds(kinds, live))


def _collapse_subtrees(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the rows with just one for each subtree, and the subtrees' other leaves.

    A leaf that had a problem before now goes with the new leaves of its subtree.
    """
    leaves = _with_subtree_paths(rows.filter(_IS_IN_SUBTREE))
    leaves = leaves.sort(pl.col("problem_id").is_not_null(), "row")
    leaves = leaves.with_columns(leaf="row", row=pl.col("row").first().over(KEY))
    is_first = pl.col("leaf") == pl.col("row")
    rows = pl.concat([rows.filter(~_IS_IN_SUBTREE), leaves.filter(is_first).drop("leaf")])
    return rows.drop("part_depth"), leaves.filter(~is_first)["row", "leaf"]


def _with_subtree_paths(leaves: pl.DataFrame) -> pl.DataFrame:
    return leaves.with_columns(
        path=SUBTREE_PATH.cast(pl.Categorical), observed_value=pl.lit(None, pl.String)
    )


def _list_members(changes: pl.DataFrame, former: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns the deviations that live problems held before tonight, or until they `left_on`."""
    held = changes.select(
        *KEY, "problem_id", "part_depth", **{name: f"previous_{name}" for name in _COMPARED}
    )
    members = pl.concat([held.drop_nulls("problem_id"), former], how="diagonal")
    members = members.join(live.select("problem_id", is_move="is_rollout"), "problem_id")
    if members["part_depth"].count():
        leaves = _with_subtree_paths(members.filter(_IS_IN_SUBTREE))
        subtrees = leaves.unique([*KEY, "problem_id", "status", "left_on"])
        members = pl.concat([members.filter(~_IS_IN_SUBTREE), subtrees])
    return members.select(
        *KEY, "problem_id", "left_on", "is_move", **_KIND_COLUMNS, is_number=_IS_READING
    )


def _find_candidates(changes: pl.DataFrame, live: pl.DataFrame, has_peers: bool) -> pl.DataFrame:
    observed, has_moved = pl.col("observed_value"), pl.col("has_target_moved")
    has_changed = (pl.col("change") == "persisting") & observed.ne_missing(MASK)
    has_changed &= observed.ne_missing(pl.col("previous_observed_value"))
    has_grown = MILD_FACTOR * pl.col("previous_size") < _SIZE
    is_candidate = pl.col("problem_id").is_null() | (
        pl.when("is_rollout")
        .then(has_moved | (pl.col("has_changed") & _SIZE.is_null()))
        .otherwise(has_grown | (pl.col("status") != pl.col("previous_status")))
    )
    # A majority that moves was not meant by anyone, so it starts no rollout.
    has_new_target = pl.col("cause").eq_missing("target")
    is_move = (has_new_target | (has_moved & _IS_ROLLOUT)).fill_null(False) & (not has_peers)
    rollouts = live.filter("is_rollout")["problem_id"].implode()
    return (
        changes.with_row_index("row")
        .with_columns(has_changed=has_changed, is_rollout=pl.col("problem_id").is_in(rollouts))
        .filter(IS_OPEN, is_candidate)
        .with_columns(is_move=is_move)
        .select(
            *("row", *KEY, "problem_id", "part_depth", "is_move", *_COMPARED),
            is_lagging=(_IS_ROLLOUT & ~_IS_MOVE).fill_null(False),
            is_number=pl.when("is_move")
            .then(pl.col("target_type") == "number")
            .otherwise(_IS_READING),
            cause=pl.when("is_move")
            .then(category("target"))
            .when("has_changed")
            .then(category("device"))
            .when(has_new_target)
            .then(category("peers"))
            .otherwise("cause"),
        )
    )


def _with_last_problem(
    rows: pl.DataFrame, members: pl.DataFrame, live: pl.DataFrame, run_date: date
) -> pl.DataFrame:
    """Gives a new deviation the `problem_id` that it left last, if it may return there.

    A setting with another value may return for 7 days. A move never returns, as a target that moves
    again is a new rollout. Its `moved_from` is the date on which the old rollout opened.
    """
    key = [*KEY, "is_move"]
    left = members.drop_nulls("left_on").sort("left_on", "problem_id").unique(key, keep="last")
    left = left.select(*key, "left_on", last_id="problem_id", last_observed="observed")
    is_another_fault = (
        (days_since("left_on", run_date) > DAYS_TO_REOPEN)
        & (pl.col("observed") != pl.col("last_observed"))
        & (_SIZE.is_null() & ~_IS_MOVE)
    )
    last_id = pl.when(~is_another_fault).then("last_id")
    rows = left_join(rows, left, key).with_columns(pl.coalesce("problem_id", last_id))
    rows = left_join(rows, live["problem_id", "opened", "is_open"], ["problem_id"])
    return rows.with_columns(
        problem_id=pl.when(~_IS_MOVE).then("problem_id"),
        moved_from=pl.when("is_move").then("opened"),
    ).drop("left_on", "last_id", "last_observed", "opened")


def _rows_to_count(rows: pl.DataFrame, is_tonights: bool) -> pl.DataFrame:
    return rows.select(
        *("topic", "value", "path", "problem_id", "is_number", ONE),
        scale=_SCALE,
        min_size="size",
        max_size="size",
        is_tonights=is_tonights,
    )


def _derive_kinds(counts: pl.DataFrame) -> pl.DataFrame:
    """Adds the `kind` to all the counts of some topics, and merges values that are not `shared`.

    A value can be common among tonight's deviations, or within one problem. Numbers are often equal
    by chance, so four fifths must share one. A problem of a few devices is known by its dominant
    value, but that value gets no kind of its own in a crowd of other deviations.
    """
    scales = counts.group_by("topic", "scale").agg(
        pl.col("min_size").min(), pl.col("max_size").max()
    )
    starts_a_band = pl.col("min_size") > MILD_FACTOR * pl.col("max_size").shift().fill_null(0)
    band = pl.col("topic") ^ starts_a_band.cum_sum().over("topic").hash(3)
    bands = scales.sort("scale").select("topic", "scale", band=band)

    group = [pl.col("band"), pl.when(~_IS_TONIGHTS).then("problem_id")]
    with_value, in_band = pl.col("with_value"), pl.col("in_band")
    has_a_tenth = 10 * with_value >= in_band
    is_frequent = pl.when("is_number").then(is_most(with_value, in_band)).otherwise(has_a_tenth)
    is_dominant = ~_IS_TONIGHTS & pl.col("max_size").is_null() & is_most(with_value, in_band)
    is_common, is_known = (
        pl.col(name).any().over("band", "value") for name in ("is_common", "is_dominant")
    )
    is_shared = is_common | pl.col("is_dominant") | (is_known & _IS_TONIGHTS & has_a_tenth)
    return (
        counts.join(bands, ["topic", "scale"], nulls_equal=True)
        .with_columns(with_value=COUNT.sum().over(*group, "value"), in_band=COUNT.sum().over(group))
        .with_columns(
            is_common=(with_value >= MANY_DEVICES) & is_frequent & pl.col("value").is_not_null(),
            is_dominant=is_dominant,
        )
        .with_columns(shared=pl.when(is_shared).then("value"))
        .group_by("path", "topic", "scale", "band", "shared", "problem_id", "is_tonights")
        .agg(COUNT.sum(), pl.col("is_common").any())
        .with_columns(kind=pl.col("band") ^ pl.col("shared").hash(4))
    )


def _with_kind(rows: pl.DataFrame, kinds: pl.DataFrame) -> pl.DataFrame:
    common = kinds.select("topic", "scale", "shared", value="shared").drop_nulls("value")
    rows = left_join(rows.with_columns(scale=_SCALE), common, ["topic", "scale", "value"])
    return left_join(rows, kinds, ["topic", "scale", "shared"])


def _decide_returns(kinds: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns for each problem and kind whether a returning deviation `stays` in the problem.

    It stays with any value, unless many devices bring a value that is new to an open problem. With
    another status or band, it stays only if the whole problem has changed alike at that path.
    """
    is_member, is_open = ~_IS_TONIGHTS, pl.col("is_open")
    has_band, at_path = pl.col("has_band"), ["problem_id", "path"]
    is_new_value = pl.col("is_common") & ~is_member.any().over("problem_id", "kind")
    changed, members = ((COUNT * flag).sum().over(at_path) for flag in (~has_band, is_member))
    stays = (
        pl.when(has_band).then(~(is_open & is_new_value)).otherwise(is_open & (changed >= members))
    )
    return (
        kinds.join(live, "problem_id")
        .with_columns(has_band=is_member.any().over("problem_id", "band"))
        .with_columns(stays=stays)
        .filter("is_tonights")
        .select("problem_id", "kind", "stays")
        .unique(["problem_id", "kind"])
    )


def _find_old_values(candidates: Partitions, lagging: Partitions) -> pl.DataFrame:
    """Returns the values from before each rollout. A device lags only while it has one of them."""
    key = _VALUE_KEY
    current = (rows.filter("is_lagging") for rows in candidates.columns(*key, "is_lagging"))
    wanted = candidates.aggregate(current, key)
    found = lagging.aggregate((rows.join(wanted, key, "semi") for rows in lagging), key)
    return found.with_columns(is_old_value=True)


def _typical_kinds(kinds: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns the kinds that are common in a problem, or half as frequent as its most frequent.

    A problem takes in devices for 7 days after its last gain. A rollout always takes in its value.
    """
    takes_in = pl.col("is_spreading") | (_IS_ROLLOUT & pl.col("shared").is_not_null())
    return (
        kinds.filter(~_IS_TONIGHTS)
        .group_by("problem_id", "topic", "shared", "kind")
        .agg(COUNT.sum(), pl.col("is_common").any())
        .filter(pl.col("is_common") | (COUNT.max().over("problem_id") <= 2 * COUNT))
        .join(live, "problem_id")
        .with_columns(paths=pl.col("topic").n_unique().over("problem_id"))
        .filter(takes_in)
        .select("kind", "problem_id", "opened", "is_rollout", "paths", "count")
    )
