"""Tells noise, clocks and counters from values that may be wrong."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import polars as pl

from pipeline.suggest.differing import Values, values_of
from pipeline.suggest.entries import (
    MAY_BE_DRIFT,
    MOST,
    Entry,
    about,
)
from pipeline.suggest.ignoring import ignoring
from pipeline.suggest.names import first_secret_name, is_running_name
from pipeline.suggest.spread import Floats
from pipeline.suggest.survey import Group, Survey
from pipeline.suggest.tolerating import tolerating

_LONGEST_SKEW = 900
"""Times that are more seconds apart than this are a clock that runs, not one that is off."""
_FLOAT32_RATIO = Decimal("0.00000012")
_SECONDS_SINCE_1970 = 1e9
_TIME_OF_DAY = "[0-9]:[0-5][0-9]"
_VERSION = r"^v?[0-9]+(\.[0-9]+){1,2}([-+].*)?$"


def by_values(group: Group, survey: Survey, *, takes_quoted: bool) -> Entry | None:
    values = values_of(group, takes_quoted=takes_quoted)
    if values is None:
        return None
    entry = None
    if not (first_secret_name(group.pattern) and values.kind != "strings"):
        entry = {"numbers": _numbers, "times": _times, "strings": _strings}[values.kind](
            values, survey
        )
    if entry is None and group.share(values.rows.filter("deviates")) > MOST:
        return replace(ignoring(values), doubt=MAY_BE_DRIFT)
    return entry


def _strings(values: Values, survey: Survey) -> Entry | None:
    """Versions are many too, and so are names that other devices have for their target."""
    observed = pl.col("observed_value")
    are_versions = values.mostly(observed.str.contains(_VERSION))
    are_names = values.mostly(
        observed.is_in(pl.col("target_value").implode()) & ~observed.str.contains(_TIME_OF_DAY)
    )
    are_decimals = values.mostly(pl.col("observed_number").is_not_null())
    are_settings = (are_versions and not are_decimals) or are_names
    is_running = not are_settings or is_running_name(values.group.pattern)
    return ignoring(values) if values.always_change and is_running else None


def _times(values: Values, survey: Survey) -> Entry | None:
    follows_the_target = values.spread.is_two_sided or values.rows["target_value"].n_unique() > 1
    if values.spread.floor <= _LONGEST_SKEW and follows_the_target:
        return tolerating(values, survey)
    return ignoring(values) if values.always_change else None


def _numbers(values: Values, survey: Survey) -> Entry | None:
    distance, target = values.numbers("distance"), values.numbers("target_number")
    is_named_so = is_running_name(values.group.pattern)
    is_whole = bool((distance == distance.round()).all())
    typical = float(np.median(abs(target)))
    allowed = float(np.median(values.spread.allowed(values.size)))
    if not (is_whole or values.are_many or is_named_so) and np.median(
        abs(distance) / values.size
    ) < float(_FLOAT32_RATIO):
        evidence = f"{about(values.share)} differ from their target only as a 32-bit float would."
        return Entry(
            "tolerances", values.group.pattern, evidence, {"tolerance_ratio": _FLOAT32_RATIO}
        )
    if values.spread.is_two_sided:
        # A few values, far apart, are settings and no readings.
        are_settings = not values.are_many and abs(distance).min() > 1
        is_narrow = allowed <= typical / (10 if are_settings else 2)
        if is_narrow or (values.are_many and allowed > 10 * _range(target)):
            return tolerating(values, survey)
        # Such a tolerance could not tell one target from another.
        if values.always_change and (is_named_so or is_whole):
            return ignoring(values)
        return tolerating(values, survey, doubt="the differences are as large as the values")
    if not values.always_change:
        return None
    if is_named_so or np.median(values.numbers("observed_number")) >= _SECONDS_SINCE_1970:
        return ignoring(values)
    middle = float(np.median(abs(distance)))
    if _range(distance) < middle / 4:
        return None
    if is_whole and (abs(distance) <= values.spread.allowed(values.size)).all():
        return ignoring(values)
    is_level = is_whole or middle > typical / 4
    return tolerating(values, survey, doubt=None if is_level else "all are off to one side")


def _range(numbers: Floats) -> float:
    """The interquartile range."""
    return float(np.ptp(np.quantile(numbers, [0.25, 0.75])))
