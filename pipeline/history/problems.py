"""What lasts of a problem from date to date: its state, its former deviations, its followers."""

from collections.abc import Iterable
from datetime import date

import polars as pl

from pipeline.history.devices import days_since
from pipeline.history.frames import RunningTotals, Scratch, case_when, cast_to_table, category
from pipeline.history.leaves import KEY, left_join
from pipeline.history.tables import DAYS_TO_REOPEN, ENDINGS, EPISODES, LIFECYCLES

IS_OPEN = pl.col("deviates") & pl.col("change").is_not_null()
"""Whether a deviation is open. Those of a device that has gone are kept, but have no `change`."""

_FOLLOWER = ["problem_id", "device"]


def with_problems(
    changes: pl.DataFrame, assigned: pl.DataFrame, opened: pl.DataFrame
) -> pl.DataFrame:
    """Returns the rows with tonight's `problem_id`, and the `ending` in their previous problem."""
    new_ids = opened.select("bundle", new_id="problem_id").drop_nulls()
    given = left_join(assigned, new_ids, ["bundle"]).select(
        "row", "is_gain", pl.coalesce("problem_id", "new_id")
    )
    nulls = pl.repeat(None, len(changes), dtype=pl.Boolean, eager=True)
    rows = changes.with_columns(
        problem_id=changes["problem_id"].clone().scatter(given["row"], given["problem_id"]),
        is_gain=nulls.scatter(given["row"], given["is_gain"]),
    )
    has_left = pl.col("problem_id") != pl.col("previous_problem_id")
    return rows.with_columns(
        ending=pl.when(pl.col("previous_problem_id").is_null())
        .then(category(None))
        .when(has_left & pl.col("has_target_moved"))
        .then(category("target"))
        .when(has_left)
        .then(category("unknown"))
        .otherwise("ending")
    )


class Lifecycles:
    """Takes the drift a partition at a time, and moves each problem on by one date."""

    def __init__(self, scratch: Scratch) -> None:
        flags = pl.col("is_open", "is_gain").any()
        self._members = RunningTotals(scratch, ["problem_id"], flags)
        self._ended = RunningTotals(scratch, ["problem_id"], pl.col("endings", *ENDINGS).sum())

    def add(self, drift: pl.DataFrame) -> None:
        members = drift.select("problem_id", "deviates", "is_gain", is_open=IS_OPEN)
        self._members.add(members.filter("deviates"))
        ended = drift["previous_problem_id", "ending"].drop_nulls("ending")
        flags = {name: pl.col("ending") == name.removeprefix("by_") for name in ENDINGS}
        self._ended.add(ended.select(problem_id="previous_problem_id", endings=True, **flags))

    def advance(self, earlier: pl.DataFrame, new: pl.DataFrame, run_date: date) -> pl.DataFrame:
        """Returns the problems that are open, closed within 7 days, or whose device may return.

        `state` is null if a problem closed on an earlier date. Endings count since it last opened.
        """
        rows = pl.concat([earlier, new.with_columns(opened=run_date)], how="diagonal")
        rows = rows.join(self._members.result(), "problem_id", "left")
        rows = rows.join(self._ended.result(), "problem_id", "left", suffix="_tonight")
        is_open, was_open = pl.col("is_open"), pl.col("closed").is_null()
        state = case_when(
            [
                (pl.col("reopenings").is_null(), "opened"),
                (is_open & was_open, "ongoing"),
                (is_open, "reopened"),
                (was_open, "closed"),
            ]
        )
        starts_again = pl.col("state").is_in(["opened", "reopened"]).fill_null(False)
        endings = {
            name: pl.when(starts_again)
            .then(0)
            .otherwise(pl.sum_horizontal(name, f"{name}_tonight"))
            for name in ("endings", *ENDINGS)
        }
        is_kept = is_open.is_not_null() | pl.col("state").is_not_null() | may_reopen(run_date)
        rows = (
            rows.with_columns(state=state)
            .filter(is_kept)
            .with_columns(
                closed=pl.when(is_open.ne_missing(True)).then(pl.col("closed").fill_null(run_date)),
                last_gain=pl.when("is_gain").then(run_date).otherwise("last_gain"),
                reopenings=(pl.col("reopenings") + starts_again).fill_null(0),
                **endings,
            )
        )
        return cast_to_table(rows, LIFECYCLES)


def may_reopen(run_date: date) -> pl.Expr:
    """Whether a problem is open, or can still reopen on the next date."""
    return days_since("closed", run_date).fill_null(0) < DAYS_TO_REOPEN


def update_former(earlier: pl.DataFrame, drift: pl.DataFrame, run_date: date) -> pl.DataFrame:
    """Drops the former deviations that are back, and adds those that left a problem tonight."""
    assignments = drift["problem_id", *KEY].filter(drift["is_gain"].is_not_null())
    columns = "status", "target_value", "observed_value", "size", "problem_id"
    left = drift.select(
        *KEY, "ending", "change", "part_depth", **{name: f"previous_{name}" for name in columns}
    )
    left = left.drop_nulls(["ending", "change"]).with_columns(left_on=run_date)
    stay = earlier.join(assignments, assignments.columns, "anti", maintain_order="left")
    return pl.concat([stay, left[earlier.columns]])


def expire_former(former: pl.DataFrame, problems: pl.DataFrame, run_date: date) -> pl.DataFrame:
    """Drops a former deviation once its problem gains a device 7 days later, or noise piles up."""
    live = problems.filter(may_reopen(run_date))["problem_id", "last_gain"]
    days = (pl.col("last_gain") - pl.col("left_on")).dt.total_days()
    return former.join(live, "problem_id", maintain_order="left").filter(days < DAYS_TO_REOPEN)


def closed_episodes(drift: pl.DataFrame, run_date: date) -> pl.DataFrame:
    has_closed = drift["previous_status"].is_not_null() & drift["deviates"].ne_missing(True)
    return cast_to_table(drift.with_columns(closed=run_date), EPISODES).filter(has_closed)


def rollout_progress(drift: pl.DataFrame, rollouts: pl.Series) -> pl.DataFrame:
    """Returns each rollout and `device` that is behind, or that `has_followed` tonight."""
    behind = drift["problem_id", "device"].filter(drift["deviates"])
    left = drift.select("device", "ending", problem_id="previous_problem_id").drop_nulls("ending")
    both = [
        behind.with_columns(has_followed=False),
        left.select(*_FOLLOWER, has_followed=pl.col("ending") == "device"),
    ]
    return pl.concat(both).filter(pl.col("problem_id").is_in(rollouts.implode()))


def find_followers(
    progress: pl.DataFrame, known_followers: Iterable[pl.DataFrame], rollouts: pl.Series
) -> pl.DataFrame:
    """Returns the devices that have followed a rollout, and no longer lag at any of its paths."""
    others = (rows.select(*_FOLLOWER, has_followed=True) for rows in known_followers)
    rows = pl.concat([progress, *others]).filter(pl.col("problem_id").is_in(rollouts.implode()))
    rows = rows.group_by(_FOLLOWER).agg(pl.col("has_followed").all())
    return rows.filter("has_followed").sort("device", "problem_id")
