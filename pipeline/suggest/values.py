"""Tells noise, clocks and counters from values that may be wrong."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from pipeline.base.vocabulary import MASK
from pipeline.report.figures import counted, figure, spelled, typed
from pipeline.suggest.entries import (
    A_FEW,
    FEWEST_DEVICES,
    MAY_BE_DRIFT,
    MOST,
    NEARLY_ALL,
    Entry,
    about,
)
from pipeline.suggest.names import first_secret_name, is_running_name
from pipeline.suggest.spread import Floats, Spread, spread_of
from pipeline.suggest.survey import Group, Survey, devices_in

_MANY_NUMBERS, _MANY_STRINGS = 30, 50
_LONGEST_SKEW = 900
"""Times that are more seconds apart than this are a clock that runs, not one that is off."""
_CENTURY = 100 * 365 * 86_400
_SECONDS_SINCE_1970 = 1e9
_TIME_OF_DAY = "[0-9]:[0-5][0-9]"
_VERSION = r"^v?[0-9]+(\.[0-9]+){1,2}([-+].*)?$"


@dataclass(frozen=True)
class Values:
    """The rows of a group in which both sides have a value of one kind, and the two differ."""

    group: Group
    kind: str
    rows: pl.DataFrame

    @cached_property
    def share(self) -> float:
        return self.group.share(self.rows)

    @cached_property
    def distinct(self) -> int:
        return self.rows["observed_value"].n_unique()

    @property
    def are_many(self) -> bool:
        many = _MANY_STRINGS if self.kind == "strings" else _MANY_NUMBERS
        commonest = max(self.rows["observed_value"].unique_counts())
        rows = len(self.rows)
        return self.distinct >= min(many, 0.9 * rows) and bool(commonest < MOST * rows)

    def mostly(self, condition: pl.Expr) -> bool:
        return len(self.rows.filter(condition)) > MOST * len(self.rows)

    @property
    def always_change(self) -> bool:
        deviating = self.group.share(self.rows.filter("deviates"))
        return self.share >= NEARLY_ALL and deviating > MOST and self.are_many

    def numbers(self, column: str) -> Floats:
        return self.rows[column].fill_null(0).to_numpy()

    @cached_property
    def size(self) -> Floats:
        return np.maximum(abs(self.numbers("target_number")), abs(self.numbers("observed_number")))

    @cached_property
    def spread(self) -> Spread:
        return spread_of(self.numbers("distance"), self.size)

    @cached_property
    def used(self) -> Floats:
        """The signed share of that spread which each row uses."""
        return self.numbers("distance") / self.spread.allowed(self.size)


def by_values(group: Group, survey: Survey, *, takes_quoted: bool) -> Entry | None:
    values = _values(group, takes_quoted)
    if values is None:
        return None
    entry = None
    if not (first_secret_name(group.pattern) and values.kind != "strings"):
        entry = {"numbers": _numbers, "times": _times, "strings": _strings}[values.kind](
            values, survey
        )
    if entry is None and group.share(values.rows.filter("deviates")) > MOST:
        return replace(_ignoring(values), doubt=MAY_BE_DRIFT)
    return entry


def _values(group: Group, takes_quoted: bool) -> Values | None:
    as_numbers = pl.col("kind").replace({"quoted": "numbers" if takes_quoted else "strings"})
    differ = pl.coalesce(pl.col("distance") != 0, pl.col("deviates") & pl.col("spelling").is_null())
    rows = group.rows.with_columns(kind=as_numbers).drop_nulls("kind").filter(differ)
    if not takes_quoted:
        rows = rows.filter(pl.col("status") != "type_mismatch")
    if len(devices_in(rows.filter("deviates"))) < FEWEST_DEVICES:
        return None
    kind = rows["kind"].mode().sort()[0]
    rows = rows.filter(kind=kind)
    rows = rows if kind == "strings" else rows.filter(pl.col("distance").is_finite())
    return Values(group, kind, rows) if len(rows) >= FEWEST_DEVICES else None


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
    return _ignoring(values) if values.always_change and is_running else None


def _times(values: Values, survey: Survey) -> Entry | None:
    follows_the_target = values.spread.is_two_sided or values.rows["target_value"].n_unique() > 1
    if values.spread.floor <= _LONGEST_SKEW and follows_the_target:
        return _tolerating(values, survey)
    return _ignoring(values) if values.always_change else None


def _numbers(values: Values, survey: Survey) -> Entry | None:
    distance, target = values.numbers("distance"), values.numbers("target_number")
    is_named_so = is_running_name(values.group.pattern)
    is_whole = bool((distance == distance.round()).all())
    typical = float(np.median(abs(target)))
    allowed = float(np.median(values.spread.allowed(values.size)))
    if values.spread.is_two_sided:
        # A few values, far apart, are settings and no readings.
        are_settings = not values.are_many and abs(distance).min() > 1
        is_narrow = allowed <= typical / (10 if are_settings else 2)
        if is_narrow or (values.are_many and allowed > 10 * _range(target)):
            return _tolerating(values, survey)
        # Such a tolerance could not tell one target from another.
        if values.always_change and (is_named_so or is_whole):
            return _ignoring(values)
        return _tolerating(values, survey, doubt="the differences are as large as the values")
    if not values.always_change:
        return None
    if is_named_so or np.median(values.numbers("observed_number")) >= _SECONDS_SINCE_1970:
        return _ignoring(values)
    middle = float(np.median(abs(distance)))
    if _range(distance) < middle / 4:
        return None
    if is_whole and (abs(values.used) <= 1).all():
        return _ignoring(values)
    is_level = is_whole or middle > typical / 4
    return _tolerating(values, survey, doubt=None if is_level else "all are off to one side")


def _range(numbers: Floats) -> float:
    """The interquartile range."""
    return float(np.ptp(np.quantile(numbers, [0.25, 0.75])))


def _ignoring(values: Values) -> Entry:
    """Ignoring would also hide a device that lacks the value. If one does, any value is allowed."""
    group, counts = values.group, values.group.counts
    evidence = f"{about(values.share)} differ from their target, with {_seen(values)} in the sample"
    evidence += ". Hides any value here"
    if values.always_change and (counts.missing or counts.unexpected or counts.mismatched):
        evidence += ", but not one that is missing or of another type"
        option, members = _any_of_its_type(values)
    else:
        option, members = "ignore_fields", {}
    return Entry(option, group.pattern, f"{evidence}.", members, allows_any_value=True)


def _any_of_its_type(values: Values) -> tuple[str, dict[str, object]]:
    if values.kind == "strings":
        return "expect", {"matches": "(?s).*"}
    if values.kind == "times":
        return "tolerances", {"tolerance_seconds": _CENTURY}
    # A ratio of 1 allows any two numbers of one sign.
    if (np.sign(values.numbers("target_number")) * values.numbers("observed_number") < 0).any():
        return "tolerances", {"tolerance_ratio": 1, "min_abs": 2 * int(values.size.max()) + 2}
    return "tolerances", {"tolerance_ratio": 1}


def _seen(values: Values) -> str:
    example = values.rows.row(0, named=True)
    if (
        values.distinct > 1
        or first_secret_name(example["path"])
        or example["observed_value"] == MASK
    ):
        return counted(values.distinct, "value")
    return f"the one value {typed(example['observed_type'], spelled(example['observed_value']))}"


def _tolerating(values: Values, survey: Survey, doubt: str | None = None) -> Entry | None:
    group, spread = values.group, values.spread
    quieted = values.rows.filter(pl.col("deviates") & pl.Series(abs(values.used) <= 1))
    # What lies within an allowance is not in a thinned report, and so neither is the spread.
    is_cut = survey.is_thinned and (values.rows["allowed"] > 0).any()
    if is_cut or group.share(quieted) < 0.002 or len(devices_in(quieted)) < FEWEST_DEVICES:
        return None
    members: dict[str, object] = dict(spread.members)
    if values.kind == "times":
        members = {"tolerance_seconds": spread.floor}
    if unit := values.rows["unit"].drop_nulls().first():
        members["unit"] = unit
    middle = figure(float(f"{np.median(abs(values.numbers('distance'))):.2g}"))
    evidence = (
        f"{about(values.share)} differ from their target, half of them by {middle} or less"
        f"{', on both sides' * spread.is_two_sided}. Hides any difference within this."
    )
    return Entry(
        "tolerances", group.pattern, evidence, members, doubt or _doubt(values, quieted, survey)
    )


def _doubt(values: Values, quieted: pl.DataFrame, survey: Survey) -> str | None:
    group = values.group
    if quieted["rule"].count() and group.share(quieted) < A_FEW:
        return "the rules have a tolerance here that few devices exceed"
    if values.share < NEARLY_ALL and (
        label := survey.labels.confining(devices_in(values.rows), survey.devices_with(group))
    ):
        return f"only some devices differ, such as those with {label}"
    is_slight = np.median(abs(values.numbers("distance")) - 0.05 * values.size) <= 0
    if values.share <= MOST and not (values.share >= 2 * A_FEW and (is_slight or values.are_many)):
        return "only a minority differs"
    if values.spread.is_two_sided and (
        label := survey.labels.shifted(values.rows.select("doc", used=pl.Series(values.used)))
    ):
        return f"the devices with {label} are off to one side, and many would pass"
    return None
