"""The tolerance that takes in a reading's noise, and leaves its outliers out.

Noise falls on both sides of the target, and a site's or a model's fault on one. So each side is
measured by itself, and the quieter one counts. Below, a third of the devices are far too high:

>>> noise = np.random.default_rng(1).normal(0, 0.1, 3000)
>>> spread_of(noise + np.tile([0, 0, 1], 1000), size=np.full(3000, 50.0)).members
{'tolerance_abs': Decimal('0.36')}

Tells noise, clocks and counters from values that may be wrong.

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

from pipeline.advise.suggest.proposals import NEEDS_TWO_DATES, Proposal, about, first_that_holds
from pipeline.advise.suggest.survey import (
    A_FEW,
    A_THIRD,
    FEWEST_DEVICES,
    MOST,
    NEARLY_ALL,
    Flags,
    Floats,
    Group,
    Records,
    Survey,
    are_too_few,
    count_distinct,
)
from pipeline.support.formatting import counted, figure

_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)
_LESSER_SIDE = 0.2
"""Of noise, at least this share lies on each side."""


class Spread(NamedTuple):
    floor: Decimal
    ratio: Decimal
    is_two_sided: bool

    @property
    def members(self) -> dict[str, Decimal]:
        return {"tolerance_ratio": self.ratio} if self.ratio else {"tolerance_abs": self.floor}

    def allowed(self, size: Floats) -> Floats:
        """It has a floor or a ratio, and never both."""
        return size * float(self.ratio) + float(self.floor)


def spread_of(distance: Floats, size: Floats) -> Spread:
    """Takes distances that are not 0, and the larger magnitude of the two numbers of each."""
    limit, is_two_sided = _limit(distance)
    is_whole = (distance == distance.round()).all()
    absolute = Spread(_rounded(np.floor(limit) if is_whole else limit), Decimal(0), is_two_sided)
    small, large = quantiles(size, 0.1, 0.9)
    # Among numbers of one size, a ratio says nothing that an amount does not.
    if not (is_two_sided and size.all() and large > 1.5 * small):
        return absolute
    relative = Spread(Decimal(0), _rounded(_limit(distance / size)[0]), True)
    if relative.ratio >= 1:
        return absolute

    def passing(spread: Spread) -> float:
        passes = np.abs(distance) <= spread.allowed(size)
        return float(max(passes[distance < 0].mean(), passes[distance > 0].mean()))

    # The form that fits is the tighter on the whole, unless it lets less of the noise through.
    gain = passing(relative) - passing(absolute)
    is_tighter = np.log(relative.allowed(size) / float(absolute.floor)).mean() < -0.05
    return relative if gain > 0.01 or (is_tighter and gain > -0.01) else absolute


def quantiles(values: Floats, *shares: float) -> list[float]:
    """As `np.quantile`, which takes ten times as long over a few dozen values."""
    positions = np.multiply(shares, len(values) - 1)
    return list(np.interp(positions, np.arange(len(values)), np.sort(values)).tolist())


def _limit(distance: Floats) -> tuple[float, bool]:
    """Returns how far the noise reaches, and whether it does so on both sides."""
    sides = [side for side in (distance[distance > 0], -distance[distance < 0]) if len(side) >= 3]
    if len(sides) == 2:
        near, far = sorted(map(_reach, sides))
        limit = far if far <= 1.3 * near else near
        within = [int((side <= limit).sum()) for side in sides]
        if min(within) >= _LESSER_SIDE * sum(within) and sum(within) >= len(distance) / 4:
            return limit, True
    return _reach(np.abs(distance)), False


def _reach(side: Floats) -> float:
    """Clips the outliers, and goes some way beyond what is left: 3.8 sigma of normal noise."""
    limit = 7 * quantiles(side, 0.5)[0]
    for _ in range(3):
        most, nearly_all = quantiles(side[side <= limit], 0.9, 0.995)
        limit = min(2.3 * most, 1.5 * nearly_all)
    return limit


def _rounded(limit: float) -> Decimal:
    return _TWO_DIGITS_UP.create_decimal(f"{limit:.9g}").normalize()


_IS_NEW = "most devices were right here on the date before"
_STILL_REQUIRED = "A device that lacks it still deviates"
_SLIGHT = 0.15
"""A tolerance of up to this share of the target cannot take one setting for another."""
_LONGEST_SKEW = 900
"""Times that are more seconds apart than this are a clock that runs, not one that is off."""
_FLOAT32_RATIO = Decimal("0.00000012")
_USABLE = 1e-150, 1e150
"""With distances beyond these, the arithmetic of a spread could overflow."""
_FAR = 5
"""A value stands apart if it is so many interquartile ranges outside the quartiles."""
_DAY = 86_400
_MOST_DAYS = 999_999
"""An offset from the run date has up to six digits."""


def with_value_facts(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds what `by_values` reads of a row. `value` and `step` are hashes, to be counted."""
    number, target = pl.col("observed_number"), pl.col("target_number")
    step = pl.coalesce(pl.col("distance").cast(pl.String), "observed_value")
    return rows.with_columns(
        size=pl.max_horizontal(target.abs(), number.abs()).fill_null(0),
        is_rounded=number.cast(pl.Float32) == target.cast(pl.Float32),
        differs=pl.col("deviates") | (pl.col("distance") != 0),
        value=pl.col("observed_value").hash(),
        step=pl.struct("path", step).hash(),
        has_a_past=pl.col("has_moved").is_not_null(),
        has_risen=number.sum().over("device", "family") > pl.col("total_before"),
    )


class Values:
    """The rows of a group that differ from their targets in its commonest way."""

    def __init__(self, group: Group, rows: Records, survey: Survey) -> None:
        self._group, self._survey = group, survey
        ways = Counter(rows[["is_extra", "observed_type", "observed_kind"]].tolist())
        self._is_extra, self._type, self._kind = max(ways, key=lambda way: (ways[way], way))
        self._rows = rows = rows[self._is_alike(rows)]
        # What no target has is measured against the whole fleet.
        devices = count_distinct(rows["device"])
        self._share = devices / survey.sampled if self._is_extra else group.share(rows)
        self._has_a_past = _share(rows["has_a_past"]) > MOST
        self._moving = _share(rows["has_moved"])
        self._is_new = self._has_a_past and _share(rows["was_off"]) < MOST * self._share
        self._are_rising = count_distinct(rows["device"][rows["has_risen"]]) > NEARLY_ALL * devices

    def entry(self) -> Proposal | None:
        rows = self._rows[_is_between(abs(self._rows["distance"]), *_USABLE)]
        if are_too_few(rows) or len(rows) < MOST * len(self._rows) or self._are_rising:
            return self._any_value()
        distance, spread = rows["distance"], _spread(rows)
        if self._kind == "time":
            is_skew = spread.floor <= _LONGEST_SKEW
            return self._tolerance(rows, spread) if is_skew else self._any_value()
        are_whole = not (distance % 1).any()
        if not are_whole and _share(rows["is_rounded"]) > NEARLY_ALL:
            evidence = f"{about(self._share)} differ from their target as a 32-bit float would."
            return Proposal.of(
                self._group, "tolerances", evidence, {"tolerance_ratio": _FLOAT32_RATIO}
            )
        if spread.is_two_sided:
            return self._tolerance(rows, spread)
        first, third = quantiles(distance, 0.25, 0.75)
        if third - first < quantiles(abs(distance), 0.5)[0] / 4:
            # Readings that are all off by as much are no noise, though they move.
            return self._any_value(are_off_alike=True)
        is_a_count = are_whole and (abs(distance) <= float(spread.floor)).all()
        return self._any_value() if is_a_count else self._tolerance(rows, spread)

    def _is_alike(self, rows: Records) -> Flags:
        # Among hashes, one may look like a number.
        is_alike: Flags = (rows["observed_kind"] == self._kind) | (self._kind == "string")
        is_alike &= (rows["is_extra"] == self._is_extra) & (rows["observed_type"] == self._type)
        return is_alike

    def _tolerance(self, rows: Records, spread: Spread) -> Proposal | None:
        group, survey, aside = self._group, self._survey, ""
        # One tolerance for a noisy site and a quiet one would hide the quiet one's outliers.
        if (noisier := self._noisier_label(rows, spread)) is not None:
            has_it = (survey.labels.of_devices[rows["device"]] == noisier).any(axis=1)
            spread = _spread(rows[~has_it])
            label = survey.labels.names[noisier]
            aside = f" The devices with {label} differ more, and were not measured."
        distance, allowed = rows["distance"], spread.allowed(rows["size"])
        quieted = rows[rows["deviates"] & (abs(distance) <= allowed)]
        # Fewer are the tail that any tolerance leaves.
        if are_too_few(quieted) or group.share(quieted) < A_FEW:
            return None
        are_times = self._kind == "time"
        is_quoted = not are_times and bool(np.isnan(quieted["delta"]).any())
        is_slight = _share(allowed > _SLIGHT * abs(rows["target_number"])) < MOST
        # Ports, VLANs and versions are numbers too.
        are_readings = are_times or ((distance % 1).any() and not is_quoted)
        is_plain_noise = spread.is_two_sided and is_slight and are_readings
        confining = self._share < NEARLY_ALL and survey.confining(
            rows["device"], group.rows["device"]
        )
        shifted = self._shifted_label(rows, spread)
        doubt = first_that_holds(
            (confining, f"only some devices differ, such as those with {confining}"),
            (shifted, f"the devices with {shifted} are off to one side"),
            (self._is_new, _IS_NEW),
            (self._share < A_THIRD, "only a minority differs"),
            (self._has_a_past and self._moving <= MOST, "each device is off as it was before"),
            (not (self._has_a_past or is_plain_noise), NEEDS_TWO_DATES),
            (
                not is_slight and count_distinct(distance) < FEWEST_DEVICES,
                "it has few values, far apart",
            ),
        )
        members: dict[str, object] = (
            {"tolerance_seconds": spread.floor} if are_times else {**spread.members}
        )
        if unit := survey.rows["unit"].gather(rows["row"]).drop_nulls().first():
            members["unit"] = unit
        middle = figure(float(f"{quantiles(abs(distance), 0.5)[0]:.2g}"))
        evidence = (
            f"{about(self._share)} differ from their target, half of them by {middle} or less"
            f"{', on both sides' if spread.is_two_sided else ''}.{aside}"
            " Hides any difference within this."
        )
        return replace(
            Proposal.of(group, "tolerances", evidence, members, doubt), is_quoted=is_quoted
        )

    def _noisier_label(self, rows: Records, spread: Spread) -> int | None:
        """Returns a label of a minority that uses twice as much of the tolerance as the rest."""
        labels, fewest = self._survey.labels, 4 * FEWEST_DEVICES
        if not (labels.names and spread.is_two_sided and MOST * len(rows) >= fewest):
            return None
        used = abs(rows["distance"] / spread.allowed(rows["size"])).clip(max=1)
        count, total = labels.sums(rows["device"]), labels.sums(rows["device"], used)
        is_noisier = total * (len(rows) - count) >= 2 * (used.sum() - total) * count
        found = np.flatnonzero(is_noisier & _is_between(count, fewest, MOST * len(rows)))
        return int(found[0]) if len(found) else None

    def _shifted_label(self, rows: Records, spread: Spread) -> str | None:
        """Names a label whose devices pass the tolerance on one side of the target."""
        labels = self._survey.labels
        if not (labels.names and spread.is_two_sided):
            return None
        used = rows["distance"] / spread.allowed(rows["size"])
        devices, used = rows["device"][abs(used) <= 1], used[abs(used) <= 1]
        count = labels.sums(devices)
        pass_often = (count >= FEWEST_DEVICES) & (count > A_FEW * labels.sums(rows["device"]))
        mean, square = (labels.sums(devices, power) / count.clip(1) for power in (used, used**2))
        # The mean of a few rows wanders, and there may be many labels to try.
        error = np.sqrt((square - mean**2).clip(0) / (count - 1).clip(1))
        found = np.flatnonzero(pass_often & (abs(mean) > 0.2 + 3.5 * error))
        return labels.names[found[0]] if len(found) else None

    def _any_value(self, *, are_off_alike: bool = False) -> Proposal | None:
        """Ignores what moves, unless that would hide the devices that lack it or stand apart."""
        group, rows, distinct = self._group, self._rows, count_distinct(self._rows["value"])
        if self._share <= MOST:
            return None
        moved = rows[rows["has_moved"]]
        uses = Counter(moved["step"].tolist()).values()
        chance = sum(count * (count - 1) for count in uses) / max(len(moved), 1) ** 2
        stand_still = self._moving * self._share <= MOST if self._has_a_past else distinct == 1
        if stand_still and self._is_extra:
            return None
        is_a_step = chance > A_FEW and self._kind != "time" and not self._are_rising
        doubt = first_that_holds(
            (not (self._has_a_past or stand_still), NEEDS_TWO_DATES),
            (are_off_alike or stand_still, "most of the fleet may be wrong here"),
            (self._is_new, _IS_NEW),
            (is_a_step, "most devices changed in one way, as in a rollout"),
            (
                self._is_extra and self._survey.closed.covering(group.pattern),
                "extras are forbidden",
            ),
        )
        bounds = None if doubt or self._kind not in ("number", "time") else self._bounds(moved)
        is_outside = self._outside(bounds)

        def is_apart(rows: Records) -> Flags:
            is_masked: Flags = rows["is_masked"]
            return ~self._is_alike(rows) | is_outside(rows) | is_masked

        option, members, hides = "ignore_fields", dict[str, object](), "any value here"
        # An element that comes or goes tomorrow is not to be hidden either.
        has_elements = "*" in group.family.split("/") and not self._is_extra
        if not doubt and (has_elements or (group.rows["deviates"] & is_apart(group.rows)).any()):
            option, members, hides = self._narrower(
                bounds, has_outliers=bool(is_outside(rows).any())
            )
        differ = f"differ from their target, with {counted(distinct, 'value')} in the sample"
        since = f", and {about(self._moving)} of those have moved since the date before"
        evidence = f"{about(self._share)} {differ if self._type else 'lack it'}"
        evidence += f"{since if self._has_a_past else ''}. Hides {hides}."
        is_quoted = bool(members) and (self._kind, self._type) == ("number", "string")
        entry = Proposal.of(group, option, evidence, members, doubt)
        return replace(entry, is_apart=is_apart, chance=chance, is_quoted=is_quoted)

    def _bounds(self, moved: Records) -> tuple[float, float] | None:
        """Clocks lie close together, give or take two days. Counters lie anywhere above 0."""
        numbers = moved["observed_number"]
        if not len(usable := numbers[abs(numbers) < _USABLE[1]]):
            return None
        first, third = quantiles(usable, 0.25, 0.75)
        margin = max(_FAR * (third - first), 2 * _DAY if self._kind == "time" else 0)
        if 0 <= first < margin:
            return 0, math.inf if self._are_rising else third + margin
        return first - margin, third + margin

    def _outside(self, bounds: tuple[float, float] | None) -> Callable[[Records], Flags]:
        """Returns what finds the values beyond the bounds or, with none, those of an odd form."""
        if bounds:
            return lambda rows: ~_is_between(rows["observed_number"], *bounds)
        forms = Counter(self._rows["form"].tolist())
        usual = [form for form, count in forms.items() if count > A_FEW * len(self._rows)]
        has_a_form = sum(forms[form] for form in usual) > NEARLY_ALL * len(self._rows)
        return lambda rows: ~np.isin(rows["form"], np.array(usual, np.uint64)) & has_a_form

    def _narrower(
        self, bounds: tuple[float, float] | None, *, has_outliers: bool
    ) -> tuple[str, dict[str, object], str]:
        """Returns an option, its members and what it hides, for any value like the usual ones."""
        if not bounds:
            return "expect", {"matches": "(?s).+"}, f"any text. {_STILL_REQUIRED}"
        if self._kind == "time":
            today = (self._survey.run_date - date(1970, 1, 1)).days
            days = np.clip(np.round(np.divide(bounds, _DAY)) - today, -_MOST_DAYS, _MOST_DAYS)
            after, before = (f"{day:+.0f}d" for day in days)
            return "expect", {"after": after, "before": before}, "any time so near the run date"
        if has_outliers or self._is_extra:
            least = Context(prec=6, rounding=ROUND_FLOOR).create_decimal(bounds[0])
            return "expect", {"min": least}, "any number from there up"
        return "tolerances", {"tolerance_ratio": 1}, f"any number. {_STILL_REQUIRED}"


def by_values(group: Group, survey: Survey) -> Proposal | None:
    rows = group.rows[group.rows["differs"] & ~group.rows["is_masked"]]
    if are_too_few(rows[rows["deviates"]]):
        return None
    # A reading may be as large as a double can be, and then what is worked out from it is infinite.
    with np.errstate(all="ignore"):
        return Values(group, rows, survey).entry()


def _spread(rows: Records) -> Spread:
    return spread_of(rows["distance"], rows["size"])


def _share(flags: Flags) -> float:
    return int(np.count_nonzero(flags)) / len(flags)


def _is_between(numbers: Floats, least: float, most: float) -> Flags:
    return (least <= numbers) & (numbers <= most)
