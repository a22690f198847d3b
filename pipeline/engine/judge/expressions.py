"""The verdict on a row, as Polars expressions, in sieves that each see fewer rows.

`by_types` needs no values, so it runs once for all the pairs of a group. `by_text` passes the
rows whose sides are written alike. `by_values` judges the rest in floating point. Each marks as
`doubtful` the rows that it leaves to the next.
"""

import polars as pl

from pipeline.base.vocabulary import JsonType, Status
from pipeline.engine.judge.timestamps import nanoseconds

_ROUNDING = 1e-14
"""Far more than the relative error of reading two doubles, subtracting and multiplying."""
_UNDERFLOW = 1e-300
_CANCELLATION = 1e-10
"""Below this share of the numbers, a difference of doubles has few right digits."""

_TARGET, _OBSERVED = pl.col("target_value"), pl.col("observed_value")
_IS_NUMBERS, _IS_COMPARED = pl.col("is_numbers"), pl.col("status") == Status.IN_TOLERANCE


def by_types(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Leaves of one type get `in_tolerance` for now."""
    target, observed = pl.col("target_type"), pl.col("observed_type")

    def both_are(type_: JsonType) -> pl.Expr:
        return target.eq_missing(type_) & observed.eq_missing(type_)

    status = (
        pl.when(observed.is_null())
        .then(_status(Status.MISSING_IN_OBSERVED))
        .when(target.is_null())
        .then(_status(Status.UNEXPECTED_IN_OBSERVED))
        .when(target != observed)
        .then(_status(Status.TYPE_MISMATCH))
        .otherwise(_status(Status.IN_TOLERANCE))
    )
    return rows.with_columns(
        status=status,
        is_excused=target.is_null() & pl.col("allow_unexpected"),
        is_numbers=both_are(JsonType.NUMBER),
        may_be_times=both_are(JsonType.STRING) & pl.col("has_seconds"),
        field=pl.when(both_are(JsonType.NUMBER)).then("field"),
    ).drop("allow_unexpected", "has_seconds")


def by_text(rows: pl.LazyFrame) -> pl.LazyFrame:
    target = pl.col("target")
    is_odd_number = _IS_NUMBERS & (
        target.is_infinite() | target.is_nan() | _may_have_underflowed("target")
    )
    return rows.with_columns(target=_number(_TARGET)).with_columns(
        agrees=pl.lit(True),
        delta=target - target,
        allowed=_allowed(target.abs()),
        doubtful=_IS_COMPARED & ((_TARGET != _OBSERVED) | is_odd_number | pl.col("may_be_times")),
    )


def by_values(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Strings that differ can only be equal through case folding or Unicode composition."""
    is_ascii = pl.all_horizontal(
        side.str.len_chars() == side.str.len_bytes() for side in (_TARGET, _OBSERVED)
    )
    is_within = pl.col("delta").abs() <= pl.col("allowed")
    return _differences(rows).with_columns(
        agrees=pl.when(_IS_NUMBERS).then(is_within).otherwise(_TARGET == _OBSERVED),
        doubtful=pl.when(_IS_NUMBERS)
        .then(_is_close_call())
        .otherwise(pl.col("fold_case") | ~is_ascii),
    )


def as_timestamps(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Only the rows in which both sides are timestamps, judged exactly."""
    elapsed = pl.col("elapsed")
    return (
        rows.filter("may_be_times")
        .with_columns(elapsed=nanoseconds("observed_value") - nanoseconds("target_value"))
        .drop_nulls("elapsed")
        .with_columns(
            agrees=elapsed.abs() <= pl.col("nanoseconds"),
            delta=pl.format("{}e-9", elapsed).cast(pl.Float64),
            allowed="seconds",
            field="seconds_field",
        )
    )


def verdict(rows: pl.LazyFrame) -> pl.LazyFrame:
    """The final `status`, and whether the row `deviates`."""
    status = pl.when("agrees").then("status").otherwise(_status(Status.OUT_OF_TOLERANCE))
    return rows.with_columns(status=status).with_columns(
        deviates=~_IS_COMPARED & ~pl.col("is_excused")
    )


def _status(status: Status) -> pl.Expr:
    return pl.lit(status.value, pl.UInt8)


def _number(text: pl.Expr) -> pl.Expr:
    return pl.when(_IS_NUMBERS).then(text.cast(pl.Float64, strict=False))


def _allowed(larger: pl.Expr) -> pl.Expr:
    return (pl.col("ratio") * larger).clip(lower_bound="floor")


def _differences(rows: pl.LazyFrame) -> pl.LazyFrame:
    """A double tells apart all numbers of 15 digits. Scaled to whole numbers, such short ones
    subtract exactly, so that 4.15 - 4 is 0.15 and not 0.15000000000000036.
    """
    target, observed, larger, scale = map(pl.col, ("target", "observed", "larger", "scale"))
    whole_target, whole_observed = pl.col("whole_target"), pl.col("whole_observed")
    is_short = (
        (whole_target / scale == target)
        & (whole_observed / scale == observed)
        & (pl.max_horizontal(_TARGET.str.len_bytes(), _OBSERVED.str.len_bytes()) <= 16)
        & (larger < 1e15)
    )
    exact = (whole_observed - whole_target) / scale
    return (
        rows.with_columns(observed=_number(_OBSERVED))
        .with_columns(larger=pl.max_horizontal(target.abs(), observed.abs()))
        .with_columns(
            scale=pl.when(larger < 1e6).then(1e9).when(larger < 1e12).then(1e3).otherwise(1.0)
        )
        .with_columns(
            whole_target=(target * scale).round(), whole_observed=(observed * scale).round()
        )
        .with_columns(is_short=is_short)
        .with_columns(
            delta=pl.when("is_short").then(exact).otherwise(observed - target),
            allowed=_allowed(larger),
        )
    )


def _is_close_call() -> pl.Expr:
    distance, allowed, larger = pl.col("delta").abs(), pl.col("allowed"), pl.col("larger")
    is_short = pl.col("is_short")
    is_on_the_line = (distance - allowed).abs() <= _ROUNDING * (larger + allowed) + _UNDERFLOW
    is_surely_equal = is_short & (distance == 0)
    has_cancelled = ~is_short & (distance <= _CANCELLATION * larger)
    return (
        ~distance.is_finite()
        | _may_have_underflowed("target")
        | _may_have_underflowed("observed")
        | (is_on_the_line & ~is_surely_equal)
        | has_cancelled
    )


def _may_have_underflowed(side: str) -> pl.Expr:
    return (pl.col(side) == 0) & (pl.col(f"{side}_value").str.len_bytes() >= len("1e-400"))
