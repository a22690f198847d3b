"""The heart of a step: says of each joined row what changed, and why."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import polars as pl

from pipeline.history.devices import IS_COMPARED
from pipeline.history.frames import first_that_holds, no_rows, schema_of, word
from pipeline.history.leaves import (
    KEY,
    join_with_earlier,
    left_join,
    renumber_secret_elements,
    with_elements,
    with_peer_targets,
)
from pipeline.history.proof import Policy, without_proof
from pipeline.history.snapshot import Run
from pipeline.history.tables import DRIFT
from pipeline.report.format import Manifest
from pipeline.report.tables import MASK

_TONIGHT, _BEFORE = "", "previous_"
_COLUMNS = ["device", *schema_of(DRIFT).names()[1:], "previous_size", "has_target_moved"]
_LARGEST_SIZE = 1e300


class Night(NamedTuple):
    run: Run
    manifest: Manifest
    policy: Policy
    dates_with_every_leaf: Sequence[date]
    """Those of the earlier dates that were looked back at."""
    last_pruned: date | None


class Inputs(NamedTuple):
    """One partition of each. In place of an id, the rows have the number of their `device`."""

    leaves: pl.DataFrame
    met: pl.DataFrame
    carried: pl.DataFrame
    """The rows that deviated or were waived after the date before."""
    looked_back: pl.DataFrame
    causes: pl.DataFrame


def _is_secret(when: str) -> pl.Expr:
    return pl.any_horizontal(
        pl.col(f"{when}target_value", f"{when}observed_value").eq_missing(MASK)
    )


def _lacks_what_most_have(when: str) -> pl.Expr:
    """Only peers ask for a path without giving it a value or a condition."""
    asks_no_value = pl.col(f"{when}target_type").is_null() & pl.col(f"{when}expected").is_null()
    return pl.col(f"{when}status").eq_missing("missing_in_observed") & asks_no_value


def _is_reordered(when: str) -> pl.Expr:
    """The row of an `ordered` array has no values, so it does not tell which side has moved."""
    are_arrays = pl.col(f"{when}target_type", f"{when}observed_type").eq_missing("array")
    has_nothing = pl.col(f"{when}target_value", f"{when}expected").is_null()
    return pl.all_horizontal(are_arrays, has_nothing)


def _is_no_empty_container(when: str) -> pl.Expr:
    target = pl.col(f"{when}target_value")
    return target.ne_missing("{}") & target.ne_missing("[]")


_DEVIATES, _DEVIATED = (pl.col(f"{when}deviates").eq_missing(True) for when in (_TONIGHT, _BEFORE))
_HAS_NO_ROW, _HAD_NO_ROW = (pl.col(f"{when}status").is_null() for when in (_TONIGHT, _BEFORE))
_IS_NEW = pl.col("change").eq_missing("new")
_IS_UNASKED = pl.col("previous_expected").is_null() & (
    pl.col("asks_nothing") | (pl.col("asks_presence") & ~_lacks_what_most_have(_BEFORE))
)
"""Whether peers ask nothing of a path that could tell if the earlier deviation was repaired."""


def _distance() -> pl.Expr:
    """A number within the bounds of an expectation has no delta."""
    are_numbers = (pl.col("target_type") == "number") & (pl.col("observed_type") == "number")
    is_needed = are_numbers & pl.col("delta").is_null() & pl.col("previous_allowed").is_not_null()
    target, observed = (
        pl.when(is_needed).then(name).cast(pl.Decimal(37, 20), strict=False)
        for name in ("target_value", "observed_value")
    )
    return pl.coalesce("delta", (observed - target).cast(pl.Float64)).abs()


_IS_EQUAL = pl.col("has_same_sides") & pl.col("target_value").is_not_null() & ~_is_secret(_TONIGHT)
_HAS_GAINED_A_DELTA = pl.col("delta").is_not_null() & pl.col("previous_delta").is_null()
_IS_ONLY_READ_ANEW = _HAS_GAINED_A_DELTA & pl.col("has_same_target") & pl.col("has_same_observed")
"""`1h` and `60m` have no distance once a rule reads them, though nothing was repaired."""
_IS_AS_NEAR_AS_WAS_ASKED = (pl.col("delta") == 0) | (_distance() <= pl.col("previous_allowed"))
_MEETS_THE_SAME_CONDITION = (pl.col("expected") == pl.col("previous_expected")) & (
    pl.col("expected") != MASK
)
_HAS_OUTLIVED_ITS_EXPECTATION = (
    pl.col("has_same_observed")
    & pl.col("previous_expected").is_not_null()
    & pl.col("expected").ne_missing(pl.col("previous_expected"))
)
"""Such a value may well equal its target, as it did while it deviated."""
_SHOWS_IT_RIGHT = (
    (pl.col("status") == "in_tolerance")
    & pl.col("has_same_target")
    & pl.when(pl.col("previous_expected").is_null())
    .then(_IS_EQUAL | (_IS_AS_NEAR_AS_WAS_ASKED & ~_IS_ONLY_READ_ANEW))
    .otherwise(_MEETS_THE_SAME_CONDITION)
).fill_null(False)
"""Whether the value would have passed as the deviation was judged, whatever holds tonight."""

_CHANGE_RULES: list[tuple[pl.Expr, str | None]] = [
    (_DEVIATES & _DEVIATED, "persisting"),
    (_DEVIATES, "new"),
    (~_DEVIATED, None),
    (pl.col("outcome") == "silence", "unknown"),
    (pl.col("outcome") == "excused", "excused"),
    ((pl.col("status") != "in_tolerance") | pl.col("accepted").is_not_null(), "excused"),
    (_HAS_NO_ROW & _IS_UNASKED, "unknown"),
    # While a deviation was out of sight, the rules may have changed.
    (
        pl.col("has_same_rules") & (pl.col("previous_last_deviated").is_null() | _HAS_NO_ROW),
        "fixed",
    ),
    (_HAS_NO_ROW, "unknown"),
    (_HAS_OUTLIVED_ITS_EXPECTATION, "excused"),
    (_IS_EQUAL, "fixed"),
    (_IS_ONLY_READ_ANEW, "excused"),
    (_IS_AS_NEAR_AS_WAS_ASKED | _MEETS_THE_SAME_CONDITION, "fixed"),
    (pl.lit(True), "excused"),
]

_HAS_DEVICE_CHANGED = ~pl.col("has_same_observed") | (
    # Where peers ask only that a path is there, no row says that it is.
    pl.col("asks_presence").eq_missing(True)
    & (_HAS_NO_ROW | (_HAD_NO_ROW & pl.col("target_change").is_null()))
)


IS_A_NUMERIC_SETTING = pl.col("rule").is_null() & pl.all_horizontal(
    pl.col("target_value", "observed_value").str.contains("^-?[0-9]+$")
)
"""QoS 0 for 1 is wrong, not far off: both are whole numbers, with no tolerance of their own."""


def _size() -> pl.Expr:
    """How far off a reading is, in allowances. What is no reading has no size.

    A bound has no allowance, so a twentieth of it stands in: 9.5 against at most 4.5 has the size
    1 + 5 / 0.225.
    """
    delta, has_a_bound = pl.col("delta").fill_nan(None), pl.col("expected").is_not_null()
    observed = pl.when(has_a_bound).then("observed_value").cast(pl.Float64, strict=False)
    twentieth = (observed - delta).abs() / 20
    beyond_a_bound = 1 + delta.abs() / pl.when(twentieth > 0).then(twentieth).otherwise(1)
    in_allowances = delta.abs() / pl.col("allowed")
    has_an_allowance = (pl.col("allowed") > 0) & ~IS_A_NUMERIC_SETTING
    size = pl.when(has_an_allowance).then(in_allowances).when(has_a_bound).then(beyond_a_bound)
    return size.fill_nan(_LARGEST_SIZE).clip(1, _LARGEST_SIZE)


_CHANGE, _SIZE = first_that_holds(_CHANGE_RULES), pl.when(_DEVIATES).then(_size())


def changes_of(devices: pl.DataFrame, inputs: Inputs, night: Night) -> pl.DataFrame:
    """Returns the rows of `DRIFT`, as yet with the `problem_id` that each had before."""
    is_compared = devices.select(IS_COMPARED).to_series()
    leaves = inputs.leaves.filter(is_compared[inputs.leaves["device"]])
    carried = renumber_secret_elements(inputs.carried, leaves)
    carried = carried.with_columns(problem_id=pl.when("deviates").then("problem_id"))
    is_in_sight = is_compared[carried["device"]]
    paired = join_with_earlier(leaves, carried.filter(is_in_sight), inputs.looked_back, devices)
    paired = with_elements(with_peer_targets(paired, devices, night.run), leaves, inputs.met)

    unproven = without_proof(paired, devices, inputs.met, _SHOWS_IT_RIGHT, night.policy)
    paired = left_join(paired, unproven)
    # A date from before 0.11 has no verdict where the peers had lost their majority.
    is_undecided = pl.col("held_nothing") & _DEVIATED & _HAS_NO_ROW & _IS_UNASKED
    has_no_verdict = (pl.col("outcome").eq_missing("open") | is_undecided).fill_null(False)
    stays_open = paired.select(has_no_verdict).to_series()
    parts = [_judged(paired.filter(~stays_open), inputs.causes, night)]
    if not is_in_sight.all():
        parts.append(_as_they_were(carried.filter(~is_in_sight), devices))
    if stays_open.any():
        notes = paired[*KEY, "last_deviated", "label_names"].filter(stays_open)
        left_open = carried.drop("last_deviated", "label_names").join(notes, KEY)
        parts.append(_as_they_were(left_open, devices))
    return pl.concat(parts, rechunk=len(parts) > 1)


def _are_values_known(night: Night) -> pl.Expr:
    """A path with no row was on neither side, unless it was left out, ignored or a container."""
    had_every_leaf = pl.col("seen_before").is_in(list(night.dates_with_every_leaf))
    return (
        pl.when(_is_secret(_TONIGHT) | _is_secret(_BEFORE))
        .then(False)
        .when(_is_reordered(_TONIGHT) | _is_reordered(_BEFORE))
        .then(False)
        .when(_HAS_NO_ROW)
        .then(_is_no_empty_container(_BEFORE) & (not night.manifest.only_deviations))
        .when(~_HAD_NO_ROW)
        .then(True)
        .when(pl.col("target_change") == "new")
        .then(False)
        .when(_lacks_what_most_have(_TONIGHT))
        .then(True)
        .otherwise(pl.col("has_same_rules") & had_every_leaf & _is_no_empty_container(_TONIGHT))
    )


def _cause(night: Night, has_waived_rows: bool) -> pl.Expr:
    has_peers, are_known = night.manifest.peers is not None, pl.col("are_values_known")
    was_waived = _IS_NEW & pl.col("previous_waiver").is_not_null()
    reasons = night.policy.reasons if has_waived_rows else []
    is_unchanged = are_known & pl.col("has_same_target") & ~_HAS_DEVICE_CHANGED
    has_presence_moved = _lacks_what_most_have(_TONIGHT) != _lacks_what_most_have(_BEFORE)
    return first_that_holds(
        [
            (~(_IS_NEW | pl.col("change").eq_missing("fixed")), None),
            (was_waived & (is_unchanged | ~pl.col("previous_waiver").is_in(reasons)), "waiver"),
            (~are_known, None),
            (_HAS_DEVICE_CHANGED & has_peers, "device"),
            ((has_presence_moved & has_peers) | ~pl.col("has_same_target"), "target"),
            (_IS_NEW & ~_HAD_NO_ROW & is_unchanged, "rules"),
            (pl.lit(True), "device"),
        ]
    )


def _judged(paired: pl.DataFrame, causes: pl.DataFrame, night: Night) -> pl.DataFrame:
    rows = paired.with_columns(change=_CHANGE, are_values_known=_are_values_known(night))
    rows = rows.with_columns(cause=_cause(night, rows["previous_waiver"].count() > 0))
    if len(causes):
        rows = _with_kept_causes(rows, causes, night.last_pruned)

    def of_the_episode(if_new: pl.Expr, name: str) -> pl.Expr:
        return pl.when(_IS_NEW).then(if_new).otherwise(f"previous_{name}")

    change = pl.col("change")
    is_held_to_peers = pl.col("expected").is_null() & (pl.col("status") != "in_tolerance")
    return rows.with_columns(
        pl.when(is_held_to_peers).then(pl.col("peers", "agreeing", "last_agreed")),
        accepted=pl.when(change == "excused").then(pl.coalesce("waiver", "accepted", "covered_by")),
        since=of_the_episode(pl.lit(night.run.run_date), "since"),
        runs=pl.when(_IS_NEW).then(1).otherwise(pl.col("previous_runs") + _DEVIATES),
        may_be_older=of_the_episode(pl.col("seen_before").is_null(), "may_be_older"),
        opened_by=of_the_episode(pl.col("cause"), "opened_by"),
        size=_SIZE,
        part_depth=pl.when(_DEVIATES).then("part_depth").otherwise("previous_part_depth"),
        problem_id="previous_problem_id",
        previous_problem_id=pl.when(~pl.col("was_gone")).then("previous_problem_id"),
        previous_status=pl.when(_DEVIATED).then("previous_status"),
        has_target_moved=(change == "persisting")
        & pl.col("are_values_known")
        & ~pl.col("has_same_target"),
        ending=first_that_holds(
            [
                (_DEVIATES | ~_DEVIATED, None),
                (pl.col("outcome") == "silence", "silence"),
                (change == "excused", "rules"),
                (pl.col("cause") == "device", "device"),
                (pl.col("cause") == "target", "target"),
                (pl.lit(True), "unknown"),
            ]
        ),
        last_deviated=pl.lit(None, pl.Date),
        label_names=pl.lit(None, pl.List(pl.String)),
    )[_COLUMNS]


def _with_kept_causes(
    rows: pl.DataFrame, causes: pl.DataFrame, last_pruned: date | None
) -> pl.DataFrame:
    """A date that is run again gets what it once read from a date that has been pruned since."""
    kept = ("cause", "previous_target_value", "previous_observed_value")
    causes = causes.rename({name: f"kept_{name}" for name in kept}).unique(KEY, keep="first")
    rows = left_join(rows, causes, [*KEY, "target_value", "observed_value"])
    applies = _IS_NEW & _HAD_NO_ROW & (pl.col("seen_before") <= last_pruned)
    # The value may have become a secret since.
    rows = rows.with_columns(pl.when(~_is_secret(_TONIGHT)).then("kept_cause"))
    return rows.with_columns(
        pl.when(applies).then(pl.coalesce(f"kept_{name}", name)).otherwise(name).alias(name)
        for name in kept
    )


def _as_they_were(carried: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """A date says nothing of these rows. They go on, unless their device has left the fleet."""
    rows = carried.hstack(devices["presence", "was_gone", "has_left"][carried["device"]])
    is_gone, has_left = pl.col("presence") == "gone", pl.col("has_left")
    rows = rows.with_columns(
        deviates=_DEVIATES & ~has_left,
        waiver=pl.when(~has_left).then("waiver"),
        change=pl.when(_DEVIATES & ~is_gone).then(word("unknown")),
        ending=pl.when(_DEVIATES & is_gone).then(word("silence")),
        previous_status=pl.when(_DEVIATES).then("status"),
        previous_severity="severity",
        previous_target_value="target_value",
        previous_observed_value="observed_value",
        previous_size="size",
        previous_problem_id=pl.when(~pl.col("was_gone")).then("problem_id"),
        has_target_moved=False,
    )
    return pl.concat([rows, no_rows(DRIFT)], how="diagonal")[_COLUMNS]
