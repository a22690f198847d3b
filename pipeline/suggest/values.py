"""Tells noise, clocks and counters from values that may be wrong.

One date cannot tell a counter from a setting that is wrong on each device in its own way. The date
before can: the counter has moved, and the setting has not.
"""

import math
from dataclasses import replace
from datetime import date
from decimal import ROUND_FLOOR, Context, Decimal

import numpy as np
import polars as pl

from pipeline.base.figures import counted, figure
from pipeline.suggest.proposals import (
    A_FEW,
    A_THIRD,
    FEWEST_DEVICES,
    MOST,
    NEARLY_ALL,
    NEEDS_TWO_DATES,
    Group,
    Proposal,
    about,
    are_too_few,
    first_that_holds,
)
from pipeline.suggest.spread import Spread, spread_of
from pipeline.suggest.survey import Survey

_IS_NEW = "most devices were right here on the date before"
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

_NUMBER, _DISTANCE, _USED = pl.col("observed_number"), pl.col("distance"), pl.col("used")
_SIZE = pl.max_horizontal(pl.col("target_number").abs(), _NUMBER.abs()).fill_null(0)
_IS_EXTRA = pl.col("target_type").is_null()


class Values:
    """The rows of a group that differ from their targets in its commonest way."""

    def __init__(self, group: Group, rows: pl.DataFrame, survey: Survey) -> None:
        self._group, self._survey = group, survey
        ways = rows.group_by(_IS_EXTRA, "observed_type", "observed_kind").len()
        self._is_extra, self._type, self._kind, _ = ways.sort("len", *ways.columns[:3]).row(-1)
        self._is_alike = (self._is_extra == _IS_EXTRA) & pl.col("observed_type").eq_missing(
            self._type
        )
        if self._kind != "string":
            # Among hashes, one may look like a number.
            self._is_alike &= pl.col("observed_kind").eq_missing(self._kind)
        self._rows = rows = rows.filter(self._is_alike)
        # What no target has is measured against the whole fleet.
        devices = rows["doc_id"].n_unique()
        self._share = devices / survey.sampled if self._is_extra else group.share(rows)
        self._has_a_past = rows["has_moved"].count() > MOST * len(rows)
        self._moving = float(rows["has_moved"].sum()) / len(rows)
        were_off = float(rows["was_off"].sum()) / len(rows)
        self._is_new = self._has_a_past and were_off < MOST * self._share
        rose = rows.unique("doc_id").filter(pl.col("total") > pl.col("total_before"))
        self._are_rising = len(rose) > NEARLY_ALL * devices

    def entry(self) -> Proposal | None:
        rows = self._rows.filter(_DISTANCE.abs().is_between(*_USABLE))
        if are_too_few(rows) or len(rows) < MOST * len(self._rows) or self._are_rising:
            return self._any_value()
        distance, spread = rows["distance"].to_numpy(), _spread(rows)
        if self._kind == "time":
            return (
                self._tolerance(rows, spread)
                if spread.floor <= _LONGEST_SKEW
                else self._any_value()
            )
        are_whole = not (distance % 1).any()
        is_rounded = _NUMBER.cast(pl.Float32) == pl.col("target_number").cast(pl.Float32)
        if not are_whole and len(rows.filter(is_rounded)) > NEARLY_ALL * len(rows):
            evidence = f"{about(self._share)} differ from their target as a 32-bit float would."
            return self._group.proposal("tolerances", evidence, {"tolerance_ratio": _FLOAT32_RATIO})
        if spread.is_two_sided:
            return self._tolerance(rows, spread)
        if np.ptp(np.quantile(distance, [0.25, 0.75])) < np.median(abs(distance)) / 4:
            # Readings that are all off by as much are no noise, though they move.
            return self._any_value(are_off_alike=True)
        is_a_count = are_whole and (abs(distance) <= float(spread.floor)).all()
        return self._any_value() if is_a_count else self._tolerance(rows, spread)

    def _tolerance(self, rows: pl.DataFrame, spread: Spread) -> Proposal | None:
        group, survey, aside = self._group, self._survey, ""
        # One tolerance for a noisy site and a quiet one would hide the quiet one's outliers.
        if spread.is_two_sided and len(
            noisier := self._by_label(rows, spread).filter("is_noisier")
        ):
            spread = _spread(rows.filter(~pl.col("doc_id").is_in(noisier["doc_id"][0].implode())))
            aside = f" The devices with {noisier['label'][0]} differ more, and were not measured."
        quieted = rows.filter("deviates", _DISTANCE.abs() <= spread.allowed(_SIZE))
        # Fewer are the tail that any tolerance leaves.
        if are_too_few(quieted) or group.share(quieted) < A_FEW:
            return None
        are_times = self._kind == "time"
        is_quoted = not are_times and quieted["delta"].has_nulls()
        too_wide = rows.filter(spread.allowed(_SIZE) > _SLIGHT * pl.col("target_number").abs())
        is_slight = len(too_wide) < MOST * len(rows)
        # Ports, VLANs and versions are numbers too.
        are_readings = are_times or ((rows["distance"] % 1 != 0).any() and not is_quoted)
        is_plain_noise = spread.is_two_sided and is_slight and are_readings
        confining = self._share < NEARLY_ALL and survey.confining(rows, group.rows)
        shifted = self._by_label(rows, spread).filter("is_shifted", spread.is_two_sided)["label"]
        doubt = first_that_holds(
            (confining, f"only some devices differ, such as those with {confining}"),
            (len(shifted), f"the devices with {' or '.join(shifted[:1])} are off to one side"),
            (self._is_new, _IS_NEW),
            (self._share < A_THIRD, "only a minority differs"),
            (self._has_a_past and self._moving <= MOST, "each device is off as it was before"),
            (not (self._has_a_past or is_plain_noise), NEEDS_TWO_DATES),
            (
                not is_slight and rows["distance"].n_unique() < FEWEST_DEVICES,
                "it has few values, far apart",
            ),
        )
        members: dict[str, object] = (
            {"tolerance_seconds": spread.floor} if are_times else {**spread.members}
        )
        if unit := rows["unit"].drop_nulls().first():
            members["unit"] = unit
        middle = figure(float(f"{np.median(rows['distance'].abs()):.2g}"))
        evidence = (
            f"{about(self._share)} differ from their target, half of them by {middle} or less"
            f"{', on both sides' if spread.is_two_sided else ''}.{aside}"
            " Hides any difference within this."
        )
        return replace(group.proposal("tolerances", evidence, members, doubt), is_quoted=is_quoted)

    def _by_label(self, rows: pl.DataFrame, spread: Spread) -> pl.DataFrame:
        """Says of each `label` how its devices use the tolerance: from -1 to 1 where they pass."""
        rows = rows.select("doc_id", used=_DISTANCE / spread.allowed(_SIZE))
        passing, size = _USED.filter(_USED.abs() <= 1), _USED.abs().clip(upper_bound=1)
        of_the_others = (rows.select(size.sum()).item() - size.sum()) / (len(rows) - pl.len())
        # The mean of a few rows wanders, and there may be many labels to try.
        is_off = passing.mean().abs() > 0.2 + 3.5 * passing.std() / passing.len().sqrt()
        pass_often = (passing.len() >= FEWEST_DEVICES) & (passing.len() > A_FEW * pl.len())
        is_a_minority = pl.len().is_between(4 * FEWEST_DEVICES, MOST * len(rows))
        is_noisier = is_a_minority & (size.mean() >= 2 * of_the_others)
        labels = rows.join(self._survey.labels, "doc_id").group_by("label")
        return labels.agg("doc_id", is_shifted=is_off & pass_often, is_noisier=is_noisier).sort(
            "label"
        )

    def _any_value(self, *, are_off_alike: bool = False) -> Proposal | None:
        """Ignores what moves, unless that would hide the devices that lack it or stand apart."""
        group, rows, distinct = self._group, self._rows, self._rows["observed_value"].n_unique()
        if self._share <= MOST:
            return None
        moved = rows.filter("has_moved")
        uses = moved.group_by(
            "path", pl.coalesce(_DISTANCE.cast(pl.String), "observed_value")
        ).len()
        chance = sum(count * (count - 1) for count in uses["len"]) / max(len(moved), 1) ** 2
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
        is_outside = ~_NUMBER.is_between(*bounds) if bounds else self._has_an_odd_form()
        is_apart = ~self._is_alike | is_outside | pl.col("is_masked")
        option, members, hides = "ignore_fields", dict[str, object](), "any value here"
        # An element that comes or goes tomorrow is not to be hidden either.
        has_elements = "*" in rows["family"][0].split("/") and not self._is_extra
        if not doubt and (has_elements or len(group.rows.filter("deviates", is_apart))):
            option, members, hides = self._narrower(
                bounds, has_outliers=len(rows.filter(is_outside)) > 0
            )
        differ = f"differ from their target, with {counted(distinct, 'value')} in the sample"
        since = f", and {about(self._moving)} of those have moved since the date before"
        evidence = f"{about(self._share)} {differ if self._type else 'lack it'}"
        evidence += f"{since if self._has_a_past else ''}. Hides {hides}."
        is_quoted = bool(members) and (self._kind, self._type) == ("number", "string")
        entry = group.proposal(option, evidence, members, doubt)
        return replace(entry, is_apart=is_apart, chance=chance, is_quoted=is_quoted)

    def _bounds(self, moved: pl.DataFrame) -> tuple[float, float] | None:
        """Clocks lie close together, give or take two days. Counters lie anywhere above 0."""
        if not len(usable := moved.filter(_NUMBER.abs() < _USABLE[1])["observed_number"]):
            return None
        first, third = np.quantile(usable, [0.25, 0.75])
        margin = max(_FAR * (third - first), 2 * _DAY if self._kind == "time" else 0)
        if 0 <= first < margin:
            return 0, math.inf if self._are_rising else third + margin
        return first - margin, third + margin

    def _has_an_odd_form(self) -> pl.Expr:
        """`ERROR: no session` is not written like `4f9a`, nor a time of 1970 like one of today."""
        text = pl.col("observed_value")
        year = text.str.extract("^([0-9]{4}-)[0-9]{2}-").fill_null("")
        form = year + text.str.replace_all(r"[\w+/=.-]+", "x")
        forms = self._rows.group_by(form=form).len().filter(pl.col("len") > A_FEW * len(self._rows))
        has_a_form = forms["len"].sum() > NEARLY_ALL * len(self._rows)
        return ~form.is_in(forms["form"].implode()) & has_a_form

    def _narrower(
        self, bounds: tuple[float, float] | None, *, has_outliers: bool
    ) -> tuple[str, dict[str, object], str]:
        """Returns an option, its members and what it hides, for any value like the usual ones."""
        if not bounds:
            return (
                "expect",
                {"matches": "(?s).+"},
                "any text. A device that lacks it still deviates",
            )
        if self._kind == "time":
            today = (self._survey.run_date - date(1970, 1, 1)).days
            days = np.clip(np.round(np.divide(bounds, _DAY)) - today, -_MOST_DAYS, _MOST_DAYS)
            after, before = (f"{day:+.0f}d" for day in days)
            return "expect", {"after": after, "before": before}, "any time so near the run date"
        if has_outliers or self._is_extra:
            least = Context(prec=6, rounding=ROUND_FLOOR).create_decimal(bounds[0])
            return "expect", {"min": least}, "any number from there up"
        return (
            "tolerances",
            {"tolerance_ratio": 1},
            "any number. A device that lacks it still deviates",
        )


def by_values(group: Group, survey: Survey) -> Proposal | None:
    rows = group.rows.filter(pl.col("deviates") | (_DISTANCE != 0), ~pl.col("is_masked"))
    return None if are_too_few(rows.filter("deviates")) else Values(group, rows, survey).entry()


def _spread(rows: pl.DataFrame) -> Spread:
    return spread_of(rows["distance"].to_numpy(), rows.select(_SIZE).to_series().to_numpy())
