"""Proposes entries for noise, clocks and counters, and tells these from values that may be wrong.

One date cannot tell a counter from a setting that is wrong on each device in its own way. The date
before can: the counter has moved, and the setting has not.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import NamedTuple

import numpy as np
import polars as pl

from pipeline.advise.suggest.proposals import NEEDS_TWO_DATES, Proposal, first_doubt, percent
from pipeline.advise.suggest.survey import (
    A_FEW,
    A_THIRD,
    MIN_DEVICES,
    MOST,
    NEARLY_ALL,
    Flags,
    Floats,
    PathGroup,
    Records,
    Survey,
    count_distinct,
    has_few_devices,
)
from pipeline.support.formatting import format_count, format_number

_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)
_MIN_SIDE_SHARE = 0.2  # At least this share of noise lies on each side of the target.
_MAX_SIDE_RATIO = 1.3  # A side that reaches further than this times the other holds a fault.
_START_MEDIANS, _P90_FACTOR, _P995_FACTOR = 7, 2.3, 1.5  # Multiples of a side's quantiles.
_MIN_SIZE_RATIO = 1.5  # Among numbers closer in size, a ratio says no more than an amount does.


class _Tolerance(NamedTuple):
    amount: Decimal
    ratio: Decimal
    is_two_sided: bool

    @property
    def members(self) -> dict[str, Decimal]:
        return {"tolerance_ratio": self.ratio} if self.ratio else {"tolerance_abs": self.amount}

    def allowed(self, size: Floats) -> Floats:
        """Returns the allowed distance at each size. Either `amount` or `ratio` is 0."""
        return size * float(self.ratio) + float(self.amount)


def _fit_tolerance(distance: Floats, size: Floats) -> _Tolerance:
    """Fits a tolerance that takes in the noise of a reading, and leaves its outliers out.

    No `distance` is 0, and `size` is the larger magnitude of the two numbers compared. Noise falls
    on both sides of the target, and a site's or a model's fault on one. So each side is measured
    by itself, and the quieter one counts. Here a third of the devices are far too high:

    >>> noise = np.random.default_rng(1).normal(0, 0.1, 3000)
    >>> _fit_tolerance(noise + np.tile([0, 0, 1], 1000), size=np.full(3000, 50.0)).members
    {'tolerance_abs': Decimal('0.36')}
    """
    limit, is_two_sided = _noise_limit(distance)
    is_whole = (distance == distance.round()).all()
    amount = _round_up(np.floor(limit) if is_whole else limit)
    absolute = _Tolerance(amount, Decimal(0), is_two_sided)
    small, large = _quantiles(size, 0.1, 0.9)
    if not (is_two_sided and size.all() and large > _MIN_SIZE_RATIO * small):
        return absolute
    relative = _Tolerance(Decimal(0), _round_up(_noise_limit(distance / size)[0]), True)
    if relative.ratio >= 1:
        return absolute

    def passing(tolerance: _Tolerance) -> float:
        passes = np.abs(distance) <= tolerance.allowed(size)
        return float(max(passes[distance < 0].mean(), passes[distance > 0].mean()))

    # The ratio wins if it passes more of the noise, or passes as much and is tighter on the whole.
    gain = passing(relative) - passing(absolute)
    is_tighter = np.log(relative.allowed(size) / float(absolute.amount)).mean() < -0.05
    return relative if gain > 0.01 or (is_tighter and gain > -0.01) else absolute


def _noise_limit(distance: Floats) -> tuple[float, bool]:
    """Returns how far the noise reaches, and whether it does so on both sides."""
    sides = [side for side in (distance[distance > 0], -distance[distance < 0]) if len(side) >= 3]
    if len(sides) == 2:
        near, far = sorted(map(_side_limit, sides))
        limit = far if far <= _MAX_SIDE_RATIO * near else near
        within = [int((side <= limit).sum()) for side in sides]
        if min(within) >= _MIN_SIDE_SHARE * sum(within) and sum(within) >= len(distance) / 4:
            return limit, True
    return _side_limit(np.abs(distance)), False


def _side_limit(side: Floats) -> float:
    """Returns how far one side's noise reaches without its outliers: 3.8 sigma, if it is normal."""
    limit = _START_MEDIANS * _quantiles(side, 0.5)[0]
    for _ in range(3):
        p90, p995 = _quantiles(side[side <= limit], 0.9, 0.995)
        limit = min(_P90_FACTOR * p90, _P995_FACTOR * p995)
    return limit


def _round_up(limit: float) -> Decimal:
    return _TWO_DIGITS_UP.create_decimal(f"{limit:.9g}").normalize()


_NEW_DEVIATION = "most devices were right here on the date before"
_STILL_REQUIRED = "A device that lacks it still deviates"
_SLIGHT_SHARE = 0.15  # A tolerance within this share of the target cannot confuse two settings.
_MAX_SKEW_SECONDS = 900  # Times further apart come from a running clock, not from a skewed one.
_FLOAT32_RATIO = Decimal("0.00000012")
_USABLE_RANGE = 1e-150, 1e150  # Fitting a tolerance to distances beyond these could overflow.
_OUTLIER_IQRS = 5  # An outlier lies this many interquartile ranges outside the quartiles.
_MAX_BIAS, _BIAS_SIGMAS = 0.2, 3.5
"""A label is off to one side if its mean distance exceeds this share of the tolerance by this many
standard errors. The mean of a few rows wanders, and there may be many labels to try."""
_DAY = 86_400
_MAX_DAYS = 999_999  # An offset from the run date has up to six digits.


def add_noise_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the columns that `propose_for_noise` reads. `value` and `offset` are hashes."""
    number, target = pl.col("observed_number"), pl.col("target_number")
    offset = pl.coalesce(pl.col("distance").cast(pl.String), "observed_value")
    return rows.with_columns(
        size=pl.max_horizontal(target.abs(), number.abs()).fill_null(0),
        is_rounded=number.cast(pl.Float32) == target.cast(pl.Float32),
        differs=pl.col("deviates") | (pl.col("distance") != 0),
        value=pl.col("observed_value").hash(),
        offset=pl.struct("path", offset).hash(),
        has_history=pl.col("has_moved").is_not_null(),
        has_risen=number.sum().over("device", "family") > pl.col("total_before"),
    )


def propose_for_noise(group: PathGroup, survey: Survey) -> Proposal | None:
    rows = group.rows[group.rows["differs"] & ~group.rows["is_masked"]]
    if has_few_devices(rows[rows["deviates"]]):
        return None
    # A reading may be as large as a double can be, and then what is worked out from it is infinite.
    with np.errstate(all="ignore"):
        return _NoiseProposer(group, rows, survey).propose()


class _NoiseProposer:
    """Proposes an entry for those rows of a group that differ in the commonest way."""

    def __init__(self, group: PathGroup, rows: Records, survey: Survey) -> None:
        self._group, self._survey = group, survey
        counts = Counter(rows[["is_extra", "observed_type", "observed_kind"]].tolist())
        self._is_extra, self._type, self._kind = max(counts, key=lambda way: (counts[way], way))
        self._rows = rows = rows[self._is_alike(rows)]
        # The share of an extra, which no target has, is measured against the whole fleet.
        devices = count_distinct(rows["device"])
        self._share = devices / survey.sample_size if self._is_extra else group.share(rows)
        self._has_history = _share(rows["has_history"]) > MOST
        self._moved_share = _share(rows["has_moved"])
        self._is_new = self._has_history and _share(rows["was_off"]) < MOST * self._share
        self._are_rising = count_distinct(rows["device"][rows["has_risen"]]) > NEARLY_ALL * devices

    def propose(self) -> Proposal | None:
        rows = self._rows[_is_between(abs(self._rows["distance"]), *_USABLE_RANGE)]
        if has_few_devices(rows) or len(rows) < MOST * len(self._rows) or self._are_rising:
            return self._propose_any_value()
        distance, tolerance = rows["distance"], _fit_tolerance(rows["distance"], rows["size"])
        if self._kind == "time":
            if tolerance.amount <= _MAX_SKEW_SECONDS:
                return self._propose_tolerance(rows, tolerance)
            return self._propose_any_value()
        are_whole = not (distance % 1).any()
        if not are_whole and _share(rows["is_rounded"]) > NEARLY_ALL:
            evidence = f"{percent(self._share)} differ from their target as a 32-bit float would."
            members = {"tolerance_ratio": _FLOAT32_RATIO}
            return Proposal.of(self._group, "tolerances", evidence, members, doubt=None)
        if tolerance.is_two_sided:
            return self._propose_tolerance(rows, tolerance)
        first, third = _quantiles(distance, 0.25, 0.75)
        if third - first < _quantiles(abs(distance), 0.5)[0] / 4:
            # Readings that are all off by the same amount are not noise, even if they move.
            return self._propose_any_value(are_off_alike=True)
        is_a_count = are_whole and (abs(distance) <= float(tolerance.amount)).all()
        return self._propose_any_value() if is_a_count else self._propose_tolerance(rows, tolerance)

    def _is_alike(self, rows: Records) -> Flags:
        # Strings of any kind are alike, as one hash among many may look like a number.
        is_alike: Flags = (rows["observed_kind"] == self._kind) | (self._kind == "string")
        is_alike &= (rows["is_extra"] == self._is_extra) & (rows["observed_type"] == self._type)
        return is_alike

    def _propose_tolerance(self, rows: Records, tolerance: _Tolerance) -> Proposal | None:
        group, survey, note = self._group, self._survey, ""
        # One tolerance for a noisy site and a quiet one would hide the quiet one's outliers.
        if (noisier := self._noisier_label(rows, tolerance)) is not None:
            has_label = (survey.labels.by_device[rows["device"]] == noisier).any(axis=1)
            tolerance = _fit_tolerance(rows["distance"][~has_label], rows["size"][~has_label])
            label = survey.labels.names[noisier]
            note = f" The devices with {label} differ more, and were not measured."
        distance, allowed = rows["distance"], tolerance.allowed(rows["size"])
        quieted = rows[rows["deviates"] & (abs(distance) <= allowed)]
        # So few deviations are just the tail that any tolerance leaves.
        if has_few_devices(quieted) or group.share(quieted) < A_FEW:
            return None
        are_times = self._kind == "time"
        is_quoted = not are_times and bool(np.isnan(quieted["delta"]).any())
        is_slight = _share(allowed > _SLIGHT_SHARE * abs(rows["target_number"])) < MOST
        # Whole or quoted numbers may be no readings, but ports, VLANs or versions.
        are_readings = are_times or ((distance % 1).any() and not is_quoted)
        is_plain_noise = tolerance.is_two_sided and is_slight and are_readings
        confining = self._share < NEARLY_ALL and survey.confining_label(
            rows["device"], group.rows["device"]
        )
        shifted = self._shifted_label(rows, tolerance)
        is_static = self._has_history and self._moved_share <= MOST
        is_sparse = not is_slight and count_distinct(distance) < MIN_DEVICES
        doubt = first_doubt(
            (confining, f"only some devices differ, such as those with {confining}"),
            (shifted, f"the devices with {shifted} are off to one side"),
            (self._is_new, _NEW_DEVIATION),
            (self._share < A_THIRD, "only a minority differs"),
            (is_static, "each device is off as it was before"),
            (not (self._has_history or is_plain_noise), NEEDS_TWO_DATES),
            (is_sparse, "it has few values, far apart"),
        )
        members: dict[str, object] = (
            {"tolerance_seconds": tolerance.amount} if are_times else {**tolerance.members}
        )
        if unit := survey.rows["unit"].gather(rows["row"]).drop_nulls().first():
            members["unit"] = unit
        median = format_number(float(f"{_quantiles(abs(distance), 0.5)[0]:.2g}"))
        evidence = (
            f"{percent(self._share)} differ from their target, half of them by {median} or less"
            f"{', on both sides' if tolerance.is_two_sided else ''}.{note}"
            " Hides any difference within this."
        )
        entry = Proposal.of(group, "tolerances", evidence, members, doubt)
        return replace(entry, is_quoted=is_quoted)

    def _noisier_label(self, rows: Records, tolerance: _Tolerance) -> int | None:
        """Returns the index of a minority's label that uses twice as much tolerance as the rest."""
        labels, min_rows = self._survey.labels, 4 * MIN_DEVICES
        if not (labels.names and tolerance.is_two_sided and MOST * len(rows) >= min_rows):
            return None
        used = abs(rows["distance"] / tolerance.allowed(rows["size"])).clip(max=1)
        count, total = labels.sums(rows["device"]), labels.sums(rows["device"], used)
        is_noisier = total * (len(rows) - count) >= 2 * (used.sum() - total) * count
        found = np.flatnonzero(is_noisier & _is_between(count, min_rows, MOST * len(rows)))
        return int(found[0]) if len(found) else None

    def _shifted_label(self, rows: Records, tolerance: _Tolerance) -> str | None:
        """Names a label whose devices are within the tolerance, but on one side of the target."""
        labels = self._survey.labels
        if not (labels.names and tolerance.is_two_sided):
            return None
        used = rows["distance"] / tolerance.allowed(rows["size"])
        devices, used = rows["device"][abs(used) <= 1], used[abs(used) <= 1]
        count = labels.sums(devices)
        pass_often = (count >= MIN_DEVICES) & (count > A_FEW * labels.sums(rows["device"]))
        mean, square = (labels.sums(devices, power) / count.clip(1) for power in (used, used**2))
        error = np.sqrt((square - mean**2).clip(0) / (count - 1).clip(1))
        found = np.flatnonzero(pass_often & (abs(mean) > _MAX_BIAS + _BIAS_SIGMAS * error))
        return labels.names[found[0]] if len(found) else None

    def _propose_any_value(self, *, are_off_alike: bool = False) -> Proposal | None:
        """Ignores a moving value, unless that would hide outliers or devices that lack it."""
        group, rows, distinct = self._group, self._rows, count_distinct(self._rows["value"])
        if self._share <= MOST:
            return None
        moved = rows[rows["has_moved"]]
        counts = Counter(moved["offset"].tolist()).values()
        chance = sum(count * (count - 1) for count in counts) / max(len(moved), 1) ** 2
        is_static = self._moved_share * self._share <= MOST if self._has_history else distinct == 1
        if is_static and self._is_extra:
            return None
        is_rollout = chance > A_FEW and self._kind != "time" and not self._are_rising
        is_forbidden = self._is_extra and self._survey.forbidden.covering(group.pattern)
        doubt = first_doubt(
            (not (self._has_history or is_static), NEEDS_TWO_DATES),
            (are_off_alike or is_static, "most of the fleet may be wrong here"),
            (self._is_new, _NEW_DEVIATION),
            (is_rollout, "most devices changed in one way, as in a rollout"),
            (is_forbidden, "extras are forbidden"),
        )
        bounds = None if doubt else self._usual_bounds(moved)
        is_outside = self._outlier_test(bounds)

        def is_outlier(rows: Records) -> Flags:
            is_masked: Flags = rows["is_masked"]
            return ~self._is_alike(rows) | is_outside(rows) | is_masked

        option, members, hides = "ignore_fields", dict[str, object](), "any value here"
        # `ignore_fields` would also hide an element that is added or lost tomorrow.
        has_elements = "*" in group.family.split("/") and not self._is_extra
        if not doubt and (has_elements or (group.rows["deviates"] & is_outlier(group.rows)).any()):
            has_outliers = bool(is_outside(rows).any())
            option, members, hides = self._narrower_option(bounds, has_outliers=has_outliers)
        differ = f"differ from their target, with {format_count(distinct, 'value')} in the sample"
        since = f", and {percent(self._moved_share)} of those have moved since the date before"
        evidence = f"{percent(self._share)} {differ if self._type else 'lack it'}"
        evidence += f"{since if self._has_history else ''}. Hides {hides}."
        is_quoted = bool(members) and (self._kind, self._type) == ("number", "string")
        entry = Proposal.of(group, option, evidence, members, doubt)
        return replace(entry, is_outlier=is_outlier, chance=chance, is_quoted=is_quoted)

    def _usual_bounds(self, moved: Records) -> tuple[float, float] | None:
        """Returns the usual range. Clocks lie close, give or take two days; counters start at 0."""
        numbers = moved["observed_number"]
        usable = numbers[abs(numbers) < _USABLE_RANGE[1]]
        if self._kind not in ("number", "time") or not len(usable):
            return None
        first, third = _quantiles(usable, 0.25, 0.75)
        margin = max(_OUTLIER_IQRS * (third - first), 2 * _DAY if self._kind == "time" else 0)
        if 0 <= first < margin:
            return 0, math.inf if self._are_rising else third + margin
        return first - margin, third + margin

    def _outlier_test(self, bounds: tuple[float, float] | None) -> Callable[[Records], Flags]:
        """Returns a test for values beyond the bounds or, with no bounds, in an odd format."""
        if bounds:
            return lambda rows: ~_is_between(rows["observed_number"], *bounds)
        formats = Counter(self._rows["format"].tolist())
        usual = [one for one, count in formats.items() if count > A_FEW * len(self._rows)]
        has_format = sum(formats[one] for one in usual) > NEARLY_ALL * len(self._rows)
        return lambda rows: ~np.isin(rows["format"], np.array(usual, np.uint64)) & has_format

    def _narrower_option(
        self, bounds: tuple[float, float] | None, *, has_outliers: bool
    ) -> tuple[str, dict[str, object], str]:
        """Returns an option that allows only usual values, its members, and what it hides."""
        if not bounds:
            return "expect", {"matches": "(?s).+"}, f"any text. {_STILL_REQUIRED}"
        if self._kind == "time":
            today = (self._survey.run_date - date(1970, 1, 1)).days
            days = np.clip(np.round(np.divide(bounds, _DAY)) - today, -_MAX_DAYS, _MAX_DAYS)
            after, before = (f"{day:+.0f}d" for day in days)
            return "expect", {"after": after, "before": before}, "any time so near the run date"
        if has_outliers or self._is_extra:
            least = Context(prec=6, rounding=ROUND_FLOOR).create_decimal(bounds[0])
            return "expect", {"min": least}, "any number from there up"
        return "tolerances", {"tolerance_ratio": 1}, f"any number. {_STILL_REQUIRED}"


def _quantiles(values: Floats, *shares: float) -> list[float]:
    """Does what `np.quantile` does, which takes ten times as long over a few dozen values."""
    positions = np.multiply(shares, len(values) - 1)
    return list(np.interp(positions, np.arange(len(values)), np.sort(values)).tolist())


def _share(flags: Flags) -> float:
    return int(np.count_nonzero(flags)) / len(flags)


def _is_between(numbers: Floats, low: float, high: float) -> Flags:
    return (low <= numbers) & (numbers <= high)
