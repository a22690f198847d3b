"""The entry for noise, and the reasons to leave it to the owner."""

import numpy as np
import polars as pl

from pipeline.base.figures import figure
from pipeline.suggest.differing import Values
from pipeline.suggest.proposals import (
    A_FEW,
    FEWEST_DEVICES,
    MOST,
    NEARLY_ALL,
    Proposal,
    about,
)
from pipeline.suggest.spread import Spread
from pipeline.suggest.survey import Survey, devices_in

_WORTH_AN_ENTRY = 0.002
"""A smaller share of a path's rows is the tail that any tolerance leaves."""


def tolerating(values: Values, survey: Survey, doubt: str | None = None) -> Proposal | None:
    group, spread, aside = values.group, values.spread, ""
    # One tolerance for a noisy model and a quiet one would hide the quiet one's outliers.
    if spread.is_two_sided and (noisier := survey.labels.noisier(_use_of(spread, values))):
        others = values.rows.filter(~pl.col("doc").is_in(noisier.devices))
        spread = Values(group, values.kind, others).spread
        aside = f" The devices with {noisier.label} differ more, and were not measured for it."
    used = _use_of(spread, values)
    quieted = values.rows.filter(pl.col("deviates") & (used["used"].abs() <= 1))
    # What lies within an allowance is left out by --only-deviations, and so is the spread.
    is_cut = survey.only_deviations and (values.rows["allowed"] > 0).any()
    is_idle = group.share(quieted) < _WORTH_AN_ENTRY or len(devices_in(quieted)) < FEWEST_DEVICES
    if is_cut or is_idle:
        return None
    members: dict[str, object] = dict(spread.members)
    if values.kind == "times":
        members = {"tolerance_seconds": spread.floor}
    if unit := values.rows["unit"].drop_nulls().first():
        members["unit"] = unit
    middle = figure(float(f"{np.median(abs(values.numbers('distance'))):.2g}"))
    evidence = (
        f"{about(values.share)} differ from their target, half of them by {middle} or less"
        f"{', on both sides' * spread.is_two_sided}.{aside} Hides any difference within this."
    )
    if not doubt and spread.is_two_sided and (label := survey.labels.shifted(used)):
        doubt = f"the devices with {label} are off to one side, and many would pass"
    doubt = doubt or _doubt(values, quieted, survey)
    return Proposal("tolerances", group.pattern, evidence, members, doubt)


def _use_of(spread: Spread, values: Values) -> pl.DataFrame:
    used = values.numbers("distance") / spread.allowed(values.size)
    return values.rows.select("doc", used=pl.Series(used))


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
    return None
