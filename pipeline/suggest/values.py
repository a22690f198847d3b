"""Tells noise, clocks and counters from values that may be wrong."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import polars as pl

from pipeline.suggest.differing import Values, values_of
from pipeline.suggest.ignoring import ignoring
from pipeline.suggest.names import first_secret_name, is_running_name
from pipeline.suggest.proposals import (
    MAY_BE_DRIFT,
    MOST,
    Proposal,
    about,
)
from pipeline.suggest.spread import Floats
from pipeline.suggest.survey import Group, Survey
from pipeline.suggest.tolerating import tolerating

_LONGEST_SKEW = 900
"""Times that are more seconds apart than this are a clock that runs, not one that is off."""
_FLOAT32_RATIO = Decimal("0.00000012")
_SECONDS_SINCE_1970 = 1e9
_TIME_OF_DAY = "[0-9]:[0-5][0-9]"
_VERSION = r"^v?[0-9]+(\.[0-9]+){1,2}([-+].*)?$"


def by_values(group: Group, survey: Survey, *, takes_quoted: bool) -> Proposal | None:
    values = values_of(group, takes_quoted=takes_quoted)
    if values is None:
        return None
    decide = {"numbers": _numbers, "times": _times, "strings": _strings}[values.kind]
    # A tolerance would tell something of a secret number.
    would_tell = first_secret_name(group.pattern) and values.kind != "strings"
    entry = None if would_tell else decide(values, survey)
    if entry is None and group.share(values.rows.filter("deviates")) > MOST:
        return replace(ignoring(values), doubt=MAY_BE_DRIFT)
    return entry


def _strings(values: Values, survey: Survey) -> Proposal | None:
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


def _times(values: Values, survey: Survey) -> Proposal | None:
    follows_the_target = values.spread.is_two_sided or values.rows["target_value"].n_unique() > 1
    if values.spread.floor <= _LONGEST_SKEW and follows_the_target:
        return tolerating(values, survey)
    return ignoring(values) if values.always_change else None


def _numbers(values: Values, survey: Survey) -> Proposal | None:
    is_tiny = np.median(abs(values.numbers("distance")) / values.size) < float(_FLOAT32_RATIO)
    if is_tiny and not (values.are_whole or values.are_many):
        evidence = f"{about(values.share)} differ from their target only as a 32-bit float would."
        members = {"tolerance_ratio": _FLOAT32_RATIO}
        return Proposal("tolerances", values.group.pattern, evidence, members)
    if values.spread.is_two_sided:
        return _on_both_sides(values, survey)
    return _on_one_side(values, survey) if values.always_change else None


def _on_both_sides(values: Values, survey: Survey) -> Proposal | None:
    target = values.numbers("target_number")
    allowed = np.median(values.spread.allowed(values.size))
    # A few values, far apart, are settings and no readings.
    are_settings = not values.are_many and abs(values.numbers("distance")).min() > 1
    is_narrow = allowed <= np.median(abs(target)) / (10 if are_settings else 2)
    has_one_setpoint = values.are_many and allowed > 10 * _range(target)
    if is_narrow or has_one_setpoint:
        return tolerating(values, survey)
    # Such a tolerance could not tell one target from another.
    if values.always_change and (values.are_whole or is_running_name(values.group.pattern)):
        return ignoring(values)
    return tolerating(values, survey, doubt="the differences are as large as the values")


def _on_one_side(values: Values, survey: Survey) -> Proposal | None:
    """A counter is scattered, and a reading that is off on every device is not."""
    is_a_clock = np.median(values.numbers("observed_number")) >= _SECONDS_SINCE_1970
    if is_a_clock or is_running_name(values.group.pattern):
        return ignoring(values)
    distance = abs(values.numbers("distance"))
    if _range(distance) < np.median(distance) / 4:
        return None
    has_outliers = (distance > values.spread.allowed(values.size)).any()
    if values.are_whole and not has_outliers:
        return ignoring(values)
    is_far = np.median(distance) > np.median(abs(values.numbers("target_number"))) / 4
    doubt = None if values.are_whole or is_far else "all are off to one side"
    return tolerating(values, survey, doubt)


def _range(numbers: Floats) -> float:
    """The interquartile range."""
    return float(np.ptp(np.quantile(numbers, [0.25, 0.75])))
