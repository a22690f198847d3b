"""The heart of a step: works out the `change` of each leaf since the last date, and its `cause`."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import polars as pl

from pipeline.history.devices import IS_COMPARED
from pipeline.history.frames import case_when, category, empty_frame, schema_of
from pipeline.history.leaves import (
    KEY,
    join_with_earlier,
    left_join,
    renumber_secret_elements,
    with_elements,
    with_peer_targets,
)
from pipeline.history.proof import ManifestRules, find_unproven
from pipeline.history.snapshot import Run
from pipeline.history.tables import DRIFT
from pipeline.report.format import Manifest
from pipeline.report.tables import MASK

_TONIGHT, _BEFORE = "", "previous_"
_COLUMNS = ["device", *schema_of(DRIFT).names()[1:], "previous_size", "has_target_moved"]
_MAX_SIZE = 1e300


class NightContext(NamedTuple):
    run: Run
    manifest: Manifest
    rules: ManifestRules
    dates_with_every_leaf: Sequence[date]
    """The earlier dates that were read for `last_values`, and that left out no leaf."""
    last_pruned: date | None


class PartitionInputs(NamedTuple):
    """One partition of each input. In place of an id, a row has the number of its `device`."""

    leaves: pl.DataFrame
    met: pl.DataFrame
    carried: pl.DataFrame
    """The rows that deviated or were waived after the date before."""
    last_values: pl.DataFrame
    causes: pl.DataFrame


def _is_secret(prefix: str) -> pl.Expr:
    values = pl.col(f"{prefix}target_value", f"{prefix}observed_value")
    return pl.any_horizontal(values.eq_missing(MASK))


def _lacks_peer_path(prefix: str) -> pl.Expr:
    """Whether a path is missing that peers have. Only peers ask for a path with no value."""
    asks_no_value = pl.col(f"{prefix}target_type").is_null() & pl.col(f"{prefix}expected").is_null()
    return pl.col(f"{prefix}status").eq_missing("missing_in_observed") & asks_no_value


def _is_reordered(prefix: str) -> pl.Expr:
    """Whether the row is that of an `ordered` array. With no values, it shows no side's change."""
    are_arrays = pl.col(f"{prefix}target_type", f"{prefix}observed_type").eq_missing("array")
    has_nothing = pl.col(f"{prefix}target_value", f"{prefix}expected").is_null()
    return pl.all_horizontal(are_arrays, has_nothing)


def _is_not_empty(prefix: str) -> pl.Expr:
    target = pl.col(f"{prefix}target_value")
    return target.ne_missing("{}") & target.ne_missing("[]")


_DEVIATES = pl.col("deviates").eq_missing(True)
_DEVIATED = pl.col("previous_deviates").eq_missing(True)
_HAS_NO_ROW, _HAD_NO_ROW = (pl.col(f"{prefix}status").is_null() for prefix in (_TONIGHT, _BEFORE))
_IS_NEW = pl.col("change").eq_missing("new")
_IS_UNASKED = pl.col("previous_expected").is_null() & (
    pl.col("asks_nothing") | (pl.col("asks_presence") & ~_lacks_peer_path(_BEFORE))
)
"""Whether peers ask too little of a path to show if the earlier deviation was repaired."""


def _distance() -> pl.Expr:
    """Returns how far a number is from its target, also if it met a bound and so has no delta."""
    are_numbers = (pl.col("target_type") == "number") & (pl.col("observed_type") == "number")
    is_needed = are_numbers & pl.col("delta").is_null() & pl.col("previous_allowed").is_not_null()
    target, observed = (
        pl.when(is_needed).then(name).cast(pl.Decimal(37, 20), strict=False)
        for name in ("target_value", "observed_value")
    )
    return pl.coalesce("delta", (observed - target).cast(pl.Float64)).abs()


_IS_EQUAL = pl.col("has_same_sides") & pl.col("target_value").is_not_null() & ~_is_secret(_TONIGHT)
_HAS_NEW_DELTA = pl.col("delta").is_not_null() & pl.col("previous_delta").is_null()
_IS_ONLY_REINTERPRETED = _HAS_NEW_DELTA & pl.col("has_same_target") & pl.col("has_same_observed")
"""Whether only a new rule made the values agree, as when `1h` and `60m` are read as durations."""
_IS_WITHIN_OLD_ALLOWANCE = (pl.col("delta") == 0) | (_distance() <= pl.col("previous_allowed"))
_MEETS_OLD_EXPECTATION = (pl.col("expected") == pl.col("previous_expected")) & (
    pl.col("expected") != MASK
)
_HAS_ONLY_EXPECTATION_CHANGED = (
    pl.col("has_same_observed")
    & pl.col("previous_expected").is_not_null()
    & pl.col("expected").ne_missing(pl.col("previous_expected"))
)
"""Equalling the target is then no repair: the value may have done so while it deviated."""
_PROVES_REPAIR = (
    (pl.col("status") == "in_tolerance")
    & pl.col("has_same_target")
    & pl.when(pl.col("previous_expected").is_null())
    .then(_IS_EQUAL | (_IS_WITHIN_OLD_ALLOWANCE & ~_IS_ONLY_REINTERPRETED))
    .otherwise(_MEETS_OLD_EXPECTATION)
).fill_null(False)
"""Whether tonight's value would have passed the rule that the deviation broke."""

_CHANGE_CASES: list[tuple[pl.Expr, str | None]] = [
    (_DEVIATES & _DEVIATED, "persisting"),
    (_DEVIATES, "new"),
    (~_DEVIATED, None),
    (pl.col("outcome") == "silence", "unknown"),
    (pl.col("outcome") == "excused", "excused"),
    ((pl.col("status") != "in_tolerance") | pl.col("accepted").is_not_null(), "excused"),
    (_HAS_NO_ROW & _IS_UNASKED, "unknown"),
    # While a deviation was open for lack of proof, the rules may have changed.
    (
        pl.col("has_same_rules") & (pl.col("previous_last_deviated").is_null() | _HAS_NO_ROW),
        "fixed",
    ),
    (_HAS_NO_ROW, "unknown"),
    (_HAS_ONLY_EXPECTATION_CHANGED, "excused"),
    (_IS_EQUAL, "fixed"),
    (_IS_ONLY_REINTERPRETED, "excused"),
    (_IS_WITHIN_OLD_ALLOWANCE | _MEETS_OLD_EXPECTATION, "fixed"),
    (pl.lit(True), "excused"),
]

_HAS_DEVICE_CHANGED = ~pl.col("has_same_observed") | (
    # Where peers ask only that a path is present, a device that has the path has no row.
    pl.col("asks_presence").eq_missing(True)
    & (_HAS_NO_ROW | (_HAD_NO_ROW & pl.col("target_change").is_null()))
)
IS_NUMERIC_SETTING = pl.col("rule").is_null() & pl.all_horizontal(
    pl.col("target_value", "observed_value").str.contains("^-?[0-9]+$")
)
"""Whether both are whole numbers with no tolerance of their own. QoS 0 for 1 is not "far off"."""


def _size() -> pl.Expr:
    """Returns how far off a reading is, in allowances. A setting has no size.

    A bound has no allowance, so a twentieth of it stands in: 9.5 against at most 4.5 has the size
    1 + 5 / 0.225.
    """
    delta, has_a_bound = pl.col("delta").fill_nan(None), pl.col("expected").is_not_null()
    observed = pl.when(has_a_bound).then("observed_value").cast(pl.Float64, strict=False)
    twentieth = (observed - delta).abs() / 20
    beyond_a_bound = 1 + delta.abs() / pl.when(twentieth > 0).then(twentieth).otherwise(1)
    in_allowances = delta.abs() / pl.col("allowed")
    has_an_allowance = (pl.col("allowed") > 0) & ~IS_NUMERIC_SETTING
    size = pl.when(has_an_allowance).then(in_allowances).when(has_a_bound).then(beyond_a_bound)
    return size.fill_nan(_MAX_SIZE).clip(1, _MAX_SIZE)


_CHANGE, _SIZE = case_when(_CHANGE_CASES), pl.when(_DEVIATES).then(_size())


def compute_changes(
    devices: pl.DataFrame, inputs: PartitionInputs, night: NightContext
) -> pl.DataFrame:
    """Returns the rows of `DRIFT`, each still with the `problem_id` that it had before."""
    is_compared = devices.select(IS_COMPARED).to_series()
    leaves = inputs.leaves.filter(is_compared[inputs.leaves["device"]])
    carried = renumber_secret_elements(inputs.carried, leaves)
    carried = carried.with_columns(problem_id=pl.when("deviates").then("problem_id"))
    is_judged = is_compared[carried["device"]]
    joined = join_with_earlier(leaves, carried.filter(is_judged), inputs.last_values, devices)
    joined = with_elements(with_peer_targets(joined, devices, night.run), leaves, inputs.met)

    unproven = find_unproven(joined, devices, inputs.met, _PROVES_REPAIR, night.rules)
    joined = left_join(joined, unproven)
    # A date from before 0.11 has no verdict where the peers had lost their majority.
    is_undecided = pl.col("held_nothing") & _DEVIATED & _HAS_NO_ROW & _IS_UNASKED
    has_no_verdict = (pl.col("outcome").eq_missing("open") | is_undecided).fill_null(False)
    stays_open = joined.select(has_no_verdict).to_series()
    frames = [_classify_changes(joined.filter(~stays_open), inputs.causes, night)]
    if not is_judged.all():
        frames.append(_carry_forward(carried.filter(~is_judged), devices))
    if stays_open.any():
        notes = joined[*KEY, "last_deviated", "label_names"].filter(stays_open)
        left_open = carried.drop("last_deviated", "label_names").join(notes, KEY)
        frames.append(_carry_forward(left_open, devices))
    return pl.concat(frames, rechunk=len(frames) > 1)


def _are_values_known(night: NightContext) -> pl.Expr:
    """Whether the values of both dates are known.

    A path with no row was on neither side, unless it was left out, ignored or a container.
    """
    had_every_leaf = pl.col("seen_before").is_in(list(night.dates_with_every_leaf))
    return (
        pl.when(_is_secret(_TONIGHT) | _is_secret(_BEFORE))
        .then(False)
        .when(_is_reordered(_TONIGHT) | _is_reordered(_BEFORE))
        .then(False)
        .when(_HAS_NO_ROW)
        .then(_is_not_empty(_BEFORE) & (not night.manifest.only_deviations))
        .when(~_HAD_NO_ROW)
        .then(True)
        .when(pl.col("target_change") == "new")
        .then(False)
        .when(_lacks_peer_path(_TONIGHT))
        .then(True)
        .otherwise(pl.col("has_same_rules") & had_every_leaf & _is_not_empty(_TONIGHT))
    )


def _cause(night: NightContext, has_waived_rows: bool) -> pl.Expr:
    has_peers, are_known = night.manifest.peers is not None, pl.col("are_values_known")
    was_waived = _IS_NEW & pl.col("previous_waiver").is_not_null()
    reasons = night.rules.waiver_reasons if has_waived_rows else []
    is_unchanged = are_known & pl.col("has_same_target") & ~_HAS_DEVICE_CHANGED
    has_presence_moved = _lacks_peer_path(_TONIGHT) != _lacks_peer_path(_BEFORE)
    return case_when(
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


def _classify_changes(
    joined: pl.DataFrame, causes: pl.DataFrame, night: NightContext
) -> pl.DataFrame:
    rows = joined.with_columns(change=_CHANGE, are_values_known=_are_values_known(night))
    rows = rows.with_columns(cause=_cause(night, rows["previous_waiver"].count() > 0))
    if len(causes):
        rows = _with_pruned_causes(rows, causes, night.last_pruned)

    def episode_column(if_new: pl.Expr, name: str) -> pl.Expr:
        return pl.when(_IS_NEW).then(if_new).otherwise(f"previous_{name}")

    change = pl.col("change")
    is_held_to_peers = pl.col("expected").is_null() & (pl.col("status") != "in_tolerance")
    return rows.with_columns(
        pl.when(is_held_to_peers).then(pl.col("peers", "agreeing", "last_agreed")),
        accepted=pl.when(change == "excused").then(pl.coalesce("waiver", "accepted", "covered_by")),
        since=episode_column(pl.lit(night.run.run_date), "since"),
        runs=pl.when(_IS_NEW).then(1).otherwise(pl.col("previous_runs") + _DEVIATES),
        may_be_older=episode_column(pl.col("seen_before").is_null(), "may_be_older"),
        opened_by=episode_column(pl.col("cause"), "opened_by"),
        size=_SIZE,
        part_depth=pl.when(_DEVIATES).then("part_depth").otherwise("previous_part_depth"),
        problem_id="previous_problem_id",
        previous_problem_id=pl.when(~pl.col("was_gone")).then("previous_problem_id"),
        previous_status=pl.when(_DEVIATED).then("previous_status"),
        has_target_moved=(change == "persisting")
        & pl.col("are_values_known")
        & ~pl.col("has_same_target"),
        ending=case_when(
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


def _with_pruned_causes(
    rows: pl.DataFrame, causes: pl.DataFrame, last_pruned: date | None
) -> pl.DataFrame:
    """Gives a date that is run again the causes that it once read from a date since pruned."""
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


def _carry_forward(carried: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """Carries on the rows that tonight says nothing of, unless their device has left the fleet."""
    rows = carried.hstack(devices["presence", "was_gone", "has_left"][carried["device"]])
    is_gone, has_left = pl.col("presence") == "gone", pl.col("has_left")
    rows = rows.with_columns(
        deviates=_DEVIATES & ~has_left,
        waiver=pl.when(~has_left).then("waiver"),
        change=pl.when(_DEVIATES & ~is_gone).then(category("unknown")),
        ending=pl.when(_DEVIATES & is_gone).then(category("silence")),
        previous_status=pl.when(_DEVIATES).then("status"),
        previous_severity="severity",
        previous_target_value="target_value",
        previous_observed_value="observed_value",
        previous_size="size",
        previous_problem_id=pl.when(~pl.col("was_gone")).then("problem_id"),
        has_target_moved=False,
    )
    return pl.concat([rows, empty_frame(DRIFT)], how="diagonal")[_COLUMNS]
