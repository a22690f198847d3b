"""The verdict on a row, as Polars expressions.

`by_types` needs no values, so it runs once for all the pairs of a group. `by_values` judges in
floating point and marks as `doubtful` every row on which that might be wrong.
"""

import polars as pl

from pipeline.judge.timestamps import nanoseconds
from pipeline.vocabulary import JsonType, Status

_ROUNDING = 1e-14
"""Far more than the relative error of reading two doubles, subtracting and multiplying."""
_UNDERFLOW = 1e-300
_CANCELLATION = 1e-10
"""Below this share of the numbers, a difference of doubles has few right digits."""

_TARGET, _OBSERVED = pl.col("target_value"), pl.col("observed_value")
_IS_NUMBERS, _SAME_TEXT = pl.col("is_numbers"), pl.col("same_text")


def _status(status: Status) -> pl.Expr:
    return pl.lit(status.value, pl.UInt8)


def by_types(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Leaves of one type get `in_tolerance` for now."""
    target, observed = pl.col("target_type"), pl.col("observed_type")
    return rows.with_columns(
        status=pl.when(observed.is_null())
        .then(_status(Status.MISSING_IN_OBSERVED))
        .when(target.is_null())
        .then(_status(Status.UNEXPECTED_IN_OBSERVED))
        .when(target != observed)
        .then(_status(Status.TYPE_MISMATCH))
        .otherwise(_status(Status.IN_TOLERANCE)),
        is_numbers=target.eq_missing(JsonType.NUMBER) & observed.eq_missing(JsonType.NUMBER),
        is_strings=target.eq_missing(JsonType.STRING) & observed.eq_missing(JsonType.STRING),
    )


def by_values(rows: pl.LazyFrame, *, has_time_rules: bool) -> pl.LazyFrame:
    """Adds `agrees`, `doubtful`, `delta`, `allowed` and `field`."""
    rows = _numbers(rows.with_columns(same_text=_TARGET.eq_missing(_OBSERVED)))
    rows = rows.with_columns(
        agrees=pl.when(_IS_NUMBERS)
        .then(pl.col("delta").abs() <= pl.col("allowed"))
        .otherwise(_SAME_TEXT),
        doubtful=(_IS_NUMBERS & _is_close_call()) | (pl.col("is_strings") & _may_be_respelled()),
        field=pl.when(_IS_NUMBERS).then("number_field"),
    )
    return _timestamps(rows) if has_time_rules else rows


def verdict(rows: pl.LazyFrame) -> pl.LazyFrame:
    """The final `status`, and whether the row `deviates`."""
    status = pl.col("status")
    disagrees = (status == Status.IN_TOLERANCE) & ~pl.col("agrees")
    is_excused = (status == Status.UNEXPECTED_IN_OBSERVED) & pl.col("allow_unexpected")
    return rows.with_columns(
        status=pl.when(disagrees).then(_status(Status.OUT_OF_TOLERANCE)).otherwise(status)
    ).with_columns(deviates=(status != Status.IN_TOLERANCE) & ~is_excused)


def _numbers(rows: pl.LazyFrame) -> pl.LazyFrame:
    target, observed, larger = pl.col("target"), pl.col("observed"), pl.col("larger")
    scale, is_short = pl.col("scale"), pl.col("is_short")
    whole_target, whole_observed = pl.col("whole_target"), pl.col("whole_observed")
    return (
        rows.with_columns(
            target=pl.when(_IS_NUMBERS).then(_TARGET).cast(pl.Float64),
            observed=pl.when(_IS_NUMBERS & ~_SAME_TEXT).then(_OBSERVED).cast(pl.Float64),
        )
        .with_columns(observed=pl.when(_SAME_TEXT).then(target).otherwise(observed))
        .with_columns(larger=pl.max_horizontal(target.abs(), observed.abs()))
        # A double tells apart all numbers of 15 digits. Scaled to whole numbers they subtract
        # exactly, so that 4.15 - 4 is 0.15 and not 0.15000000000000036.
        .with_columns(
            scale=pl.when(larger < 1e6).then(1e9).when(larger < 1e12).then(1e3).otherwise(1.0)
        )
        .with_columns(
            whole_target=(target * scale).round(), whole_observed=(observed * scale).round()
        )
        .with_columns(
            is_short=(whole_target / scale == target)
            & (whole_observed / scale == observed)
            & (pl.max_horizontal(_TARGET.str.len_bytes(), _OBSERVED.str.len_bytes()) <= 16)
            & (larger < 1e15)
        )
        .with_columns(
            delta=pl.when(is_short)
            .then((whole_observed - whole_target) / scale)
            .otherwise(observed - target),
            allowed=pl.when(_IS_NUMBERS).then(pl.max_horizontal("floor", pl.col("ratio") * larger)),
        )
    )


def _is_close_call() -> pl.Expr:
    distance, allowed, larger = pl.col("delta").abs(), pl.col("allowed"), pl.col("larger")
    is_short = pl.col("is_short")
    is_surely_equal = _SAME_TEXT | (is_short & (distance == 0))
    is_on_the_line = (distance - allowed).abs() <= _ROUNDING * (larger + allowed) + _UNDERFLOW
    has_cancelled = ~is_short & (distance <= _CANCELLATION * larger)
    may_have_underflowed = _may_have_underflowed("target") | _may_have_underflowed("observed")
    return (
        ~distance.is_finite()
        | may_have_underflowed
        | (~is_surely_equal & (is_on_the_line | has_cancelled))
    )


def _may_have_underflowed(side: str) -> pl.Expr:
    return (pl.col(side) == 0) & (pl.col(f"{side}_value").str.len_bytes() >= len("1e-400"))


def _may_be_respelled() -> pl.Expr:
    """Strings that differ can only be equal through case folding or Unicode composition."""
    differ = pl.col("is_strings") & ~_SAME_TEXT
    texts = [pl.when(differ).then(side) for side in (_TARGET, _OBSERVED)]
    is_ascii = pl.all_horizontal(text.str.len_chars() == text.str.len_bytes() for text in texts)
    return differ & (pl.col("fold_case") | ~is_ascii)


def _timestamps(rows: pl.LazyFrame) -> pl.LazyFrame:
    has_rule = pl.col("is_strings") & pl.col("seconds").is_not_null()
    elapsed = pl.col("elapsed")

    def for_times(column: str, value: pl.Expr) -> pl.Expr:
        return pl.when(elapsed.is_not_null()).then(value).otherwise(column).alias(column)

    seconds = pl.format("{}e-9", elapsed).cast(pl.Float64)
    return (
        rows.with_columns(
            target_time=pl.when(has_rule).then(_TARGET),
            observed_time=pl.when(has_rule).then(_OBSERVED),
        )
        .with_columns(elapsed=nanoseconds("observed_time") - nanoseconds("target_time"))
        .with_columns(
            for_times("agrees", elapsed.abs() <= pl.col("nanoseconds")),
            for_times("doubtful", pl.lit(False)),
            for_times("delta", seconds),
            for_times("allowed", pl.col("seconds")),
            for_times("field", pl.col("seconds_field")),
        )
    )
