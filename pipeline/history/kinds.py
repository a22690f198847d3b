"""Finds the deviations that need a problem, gives each its kind, and sends back those that return.

A kind is a hash of three things. Each is a column:

- the `topic`: a path and a status. That of a move, where the target has changed, is its path.
- the `band` of a reading. The sizes 1.2, 2.5, 4 and 27 make two, as 27 is over three times 4.
- the `value`, if it is common.

An object that is all missing or unexpected is one deviation here, whatever leaves it has.

Tonight's deviations and those of the live problems are counted together, so their kinds compare.
"""

from datetime import date
from typing import NamedTuple

import polars as pl

from pipeline.history.devices import days_since
from pipeline.history.frames import COUNT, ONE, Partitions, Totals, word
from pipeline.history.leaves import KEY, PART, left_join
from pipeline.history.problems import IS_OPEN
from pipeline.history.tables import DAYS_TO_RETURN, MANY, MILD
from pipeline.report.tables import MASK

DEVIATION = ("row", *KEY, "status", "cause")
"""The `row` is its number in its partition of the changes."""

_SIZE, _IS_MOVE, _IS_ROLLOUT = pl.col("size"), pl.col("is_move"), pl.col("is_rollout")
_IS_TONIGHTS = pl.col("is_tonights")
_SCALE = _SIZE.log(MILD).floor().cast(pl.Int32)
"""Sizes of one scale are within a factor of three, so they are in one band."""
_BEFORE = ("status", "size", "target_value", "observed_value")
_CHANGES = (
    *(*KEY, "deviates", "change", "cause", "problem_id", "has_target_moved", "target_type"),
    *("part_depth", *_BEFORE, *(f"previous_{name}" for name in _BEFORE)),
)
_VALUE_IN_A_PROBLEM = ["problem_id", "path", "observed"]
_IS_IN_A_PART = pl.col("part_depth").is_not_null() & ~_IS_MOVE

# Secrets are not known to be equal, and mild readings are so by chance.
_IS_TELLING = (pl.col("observed_value") != MASK) & (_SIZE >= MILD).fill_null(True)
_VALUE = pl.when(_IS_MOVE).then("target_value").when(_IS_TELLING).then("observed_value")
_TRAITS = {
    "topic": pl.col("path").hash(1) ^ pl.when(~_IS_MOVE).then("status").hash(2),
    "value": pl.when(_VALUE.is_not_null()).then(_VALUE.hash()),
    "observed": pl.col("observed_value").hash(),
    "size": pl.when(~_IS_MOVE).then("size"),
}


class Unsettled(NamedTuple):
    """The deviations that are new, or so changed that they may belong elsewhere."""

    returned: Partitions
    """Each deviation that goes back to its `problem_id`."""
    loose: Partitions
    """The others, with their `kind`. Their `problem_id` is a closed one that they may reopen."""
    leaves_of_parts: Partitions
    """Each further `leaf` of an object, which goes with the `row` that stands for the object."""
    typical: pl.DataFrame
    """Each `kind` that a live problem takes in."""


def is_most(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    return 5 * part >= 4 * whole


def sort_into_kinds(
    changes: Partitions,
    former: Partitions,
    problems: pl.DataFrame,
    run_date: date,
    *,
    has_peers: bool,
) -> Unsettled:
    """`problems` are those of the date before, and `former` the deviations that left them."""
    live = problems.filter(days_since("closed", run_date).fill_null(0) <= DAYS_TO_RETURN).select(
        "problem_id",
        "opened",
        is_open=pl.col("closed").is_null(),
        is_rollout=pl.col("cause").eq_missing("target"),
        is_spreading=days_since("last_gain", run_date) <= DAYS_TO_RETURN,
    )
    counts = Totals(
        changes.scratch,
        ["topic", "scale", "value", "problem_id", "is_tonights"],
        *(COUNT.sum(), pl.col("mildest").min(), pl.col("worst").max()),
        *(pl.col("is_number").any(), pl.col("path").first()),
    )
    unsettled, leaves_of_parts, lagging = changes.like(), changes.like(), changes.like()
    for number, (rows, left) in enumerate(zip(changes.columns(*_CHANGES), former, strict=True)):
        members = _members(rows, left, live)
        rows, leaves = _one_row_a_part(_unsettled(rows, live, has_peers))
        rows = _with_last_problem(rows.with_columns(**_TRAITS), members, live, run_date)
        counts.add(pl.concat([_to_count(members, False), _to_count(rows, True)]))
        unsettled.add(number, rows.drop("is_number", "target_value", "observed_value"))
        leaves_of_parts.add(number, leaves)
        lagging.add(number, members.filter("is_move")[_VALUE_IN_A_PROBLEM])

    kinds = counts.result(_with_kinds)
    kind_of = kinds.filter("is_tonights").select("topic", "scale", "shared", "kind").unique()
    returns, old_values = _returns(kinds, live), _old_values(unsettled, lagging)
    returned, loose = changes.like(), changes.like()
    for number, rows in enumerate(unsettled.drain()):
        rows = left_join(_with_kind(rows, kind_of), returns, ["problem_id", "kind"])
        rows = left_join(rows, old_values, _VALUE_IN_A_PROBLEM)
        stays = pl.when("is_lagging").then("is_old_value").otherwise("stays").fill_null(False)
        # Noise goes on spreading after it has been on every device, so a reading is always a gain.
        back = rows.filter(stays).select(*DEVIATION, "problem_id", is_gain=_SIZE.is_not_null())
        others = rows.filter(~stays).select(
            *(*DEVIATION, "is_move", "moved_from", "kind", "size"),
            has_value=pl.col("shared").is_not_null(),
            problem_id=pl.when(~pl.col("is_open")).then("problem_id"),
        )
        returned.add(number, back)
        loose.add(number, others)
    return Unsettled(returned, loose, leaves_of_parts, _typical(kinds, live))


def _one_row_a_part(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the rows with just one for all the leaves of an object, and the other leaves.

    If one of them had a problem before, it now goes with the new ones.
    """
    leaves = _as_parts(rows.filter(_IS_IN_A_PART)).sort(pl.col("problem_id").is_not_null(), "row")
    leaves = leaves.with_columns(leaf="row", row=pl.col("row").first().over(KEY))
    is_first = pl.col("leaf") == pl.col("row")
    rows = pl.concat([rows.filter(~_IS_IN_A_PART), leaves.filter(is_first).drop("leaf")])
    return rows.drop("part_depth"), leaves.filter(~is_first)["row", "leaf"]


def _as_parts(leaves: pl.DataFrame) -> pl.DataFrame:
    return leaves.with_columns(
        path=PART.cast(pl.Categorical), observed_value=pl.lit(None, pl.String)
    )


def _members(changes: pl.DataFrame, former: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns the deviations that live problems held before tonight, or until they `left_on`."""
    held = changes.select(
        *KEY, "problem_id", "part_depth", **{name: f"previous_{name}" for name in _BEFORE}
    )
    members = pl.concat([held.drop_nulls("problem_id"), former], how="diagonal")
    members = members.join(live.select("problem_id", is_move="is_rollout"), "problem_id")
    if members["part_depth"].count():
        parts = _as_parts(members.filter(_IS_IN_A_PART)).unique(
            [*KEY, "problem_id", "status", "left_on"]
        )
        members = pl.concat([members.filter(~_IS_IN_A_PART), parts])
    return members.select(
        *KEY, "problem_id", "left_on", "is_move", **_TRAITS, is_number=_SIZE.is_not_null()
    )


def _unsettled(changes: pl.DataFrame, live: pl.DataFrame, has_peers: bool) -> pl.DataFrame:
    observed, has_moved = pl.col("observed_value"), pl.col("has_target_moved")
    has_changed = (pl.col("change") == "persisting") & observed.ne_missing(MASK)
    has_changed &= observed.ne_missing(pl.col("previous_observed_value"))
    has_grown = MILD * pl.col("previous_size") < _SIZE
    is_unsettled = pl.col("problem_id").is_null() | (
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
        .filter(IS_OPEN, is_unsettled)
        .with_columns(is_move=is_move)
        .select(
            *("row", *KEY, "problem_id", "part_depth", "is_move", *_BEFORE),
            is_lagging=(_IS_ROLLOUT & ~_IS_MOVE).fill_null(False),
            is_number=pl.when("is_move")
            .then(pl.col("target_type") == "number")
            .otherwise(_SIZE.is_not_null()),
            cause=pl.when("is_move")
            .then(word("target"))
            .when("has_changed")
            .then(word("device"))
            .when(has_new_target)
            .then(word("peers"))
            .otherwise("cause"),
        )
    )


def _with_last_problem(
    rows: pl.DataFrame, members: pl.DataFrame, live: pl.DataFrame, run_date: date
) -> pl.DataFrame:
    """Gives a new deviation the `problem_id` that it left last, if it may return there.

    A setting with another value may do so for 7 days. A move never does: a target that moves again
    is another rollout, so it only notes when the one that it `moved_from` had opened.
    """
    key = [*KEY, "is_move"]
    left = members.drop_nulls("left_on").sort("left_on", "problem_id").unique(key, keep="last")
    left = left.select(*key, "left_on", last_id="problem_id", last_observed="observed")
    is_another_fault = (
        (days_since("left_on", run_date) > DAYS_TO_RETURN)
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


def _to_count(rows: pl.DataFrame, is_tonights: bool) -> pl.DataFrame:
    return rows.select(
        *("topic", "value", "path", "problem_id", "is_number", ONE),
        scale=_SCALE,
        mildest="size",
        worst="size",
        is_tonights=is_tonights,
    )


def _with_kinds(counts: pl.DataFrame) -> pl.DataFrame:
    """Takes all the counts of some topics, and adds up those whose value is not `shared`.

    A value is common among tonight's deviations, or among those of one problem. Numbers often meet
    by chance, so most of them must. A problem of a few devices is known by the one value that they
    have, but that value does not split a crowd of others.
    """
    scales = counts.group_by("topic", "scale").agg(pl.col("mildest").min(), pl.col("worst").max())
    starts_a_band = pl.col("mildest") > MILD * pl.col("worst").shift().fill_null(0)
    band = pl.col("topic") ^ starts_a_band.cum_sum().over("topic").hash(3)
    bands = scales.sort("scale").select("topic", "scale", band=band)

    among = [pl.col("band"), pl.when(~_IS_TONIGHTS).then("problem_id")]
    with_it, in_all = pl.col("with_it"), pl.col("in_all")
    has_a_tenth = 10 * with_it >= in_all
    has_a_share = pl.when("is_number").then(is_most(with_it, in_all)).otherwise(has_a_tenth)
    is_the_one = ~_IS_TONIGHTS & pl.col("worst").is_null() & is_most(with_it, in_all)
    is_common, is_known = (
        pl.col(name).any().over("band", "value") for name in ("is_common", "is_the_one")
    )
    is_shared = is_common | pl.col("is_the_one") | (is_known & _IS_TONIGHTS & has_a_tenth)
    return (
        counts.join(bands, ["topic", "scale"], nulls_equal=True)
        .with_columns(with_it=COUNT.sum().over(*among, "value"), in_all=COUNT.sum().over(among))
        .with_columns(
            is_common=(with_it >= MANY) & has_a_share & pl.col("value").is_not_null(),
            is_the_one=is_the_one,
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


def _returns(kinds: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns for each problem and kind whether a deviation that comes back as such `stays`.

    It does with any value, unless many bring one that an open problem does not know. With another
    status or band it does only if all of the problem has changed so at that path.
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


def _old_values(unsettled: Partitions, lagging: Partitions) -> pl.DataFrame:
    """A device lags behind a rollout only while it has a value that some device had before it."""
    key = _VALUE_IN_A_PROBLEM
    taken = (rows.filter("is_lagging") for rows in unsettled.columns(*key, "is_lagging"))
    wanted = unsettled.totals(taken, key)
    found = lagging.totals((rows.join(wanted, key, "semi") for rows in lagging), key)
    return found.with_columns(is_old_value=True)


def _typical(kinds: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns the kinds that are common in a problem, or half as frequent as its most frequent.

    It takes in new devices for 7 days after its last, and a rollout its own value for all its life.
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
