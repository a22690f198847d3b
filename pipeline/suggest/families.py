"""Proposes entries for a family of paths: one for all, or where its paths differ, one for each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat

import polars as pl

from pipeline.base.figures import counted
from pipeline.base.patterns import PatternSet
from pipeline.suggest.demands import Demands
from pipeline.suggest.proposals import (
    FEWEST_DEVICES,
    MAY_BE_DRIFT,
    MOST,
    NEARLY_ALL,
    Proposal,
    about,
)
from pipeline.suggest.spellings import spellings
from pipeline.suggest.survey import Group, Survey, devices_in
from pipeline.suggest.values import by_values

_ROWS_OF_A_MEMBER = 40
_MANY_PATHS = 20
_LONGEST_PATTERN = 400


def entries_for(family: Group, survey: Survey, demands: Demands) -> Iterator[Proposal]:
    """The entries' values are families or paths. `as_written` makes patterns of them."""
    can_split = family.counts.paths > 1 and not demands.may_have_secret_names(family.pattern)
    members = survey.members(family, _ROWS_OF_A_MEMBER) if can_split else []
    if demands.guards(family.pattern):
        for member in members:
            if not demands.guards(member.pattern):
                yield from _entries(member, [], survey)
    elif not demands.closed.matching(family.pattern) and (churn := _churn(family, survey)):
        yield churn
    else:
        yield from list(_entries(family, members, survey)) or _undecided(family, survey)


def _entries(group: Group, members: Sequence[Group], survey: Survey) -> Iterator[Proposal]:
    spelled = list(spellings(group, survey))
    quoted = any(one.option == "numeric_strings" and not one.doubt for one in spelled)
    whole = by_values(group, survey, takes_quoted=quoted)
    each = [by_values(member, survey, takes_quoted=quoted) for member in members]
    yield from spelled
    yield from filter(None, [whole] if all(map(_fits, repeat(whole), each, members)) else each)


def _fits(whole: Proposal | None, own: Proposal | None, member: Group) -> bool:
    """Whether the entry for a whole family is as good for one of its paths as the path's own."""
    if own is None:
        # The sample may hold too little of a path's noise to judge by, or the path may have none.
        is_noisy = 20 * member.counts.deviations >= member.counts.on_both_sides
        return whole is None or (is_noisy and len(member.deviating) < FEWEST_DEVICES)
    if whole is None or bool(whole.doubt) != bool(own.doubt):
        return False
    if whole.allows_any_value or own.allows_any_value:
        return whole.allows_any_value == own.allows_any_value
    size = member.rows.select(pl.col("target_number").abs().median()).item() or 0
    narrow, wide = sorted(max(one.floor, one.ratio * size) for one in (whole, own))
    return bool(wide <= 1.5 * narrow)


def _undecided(family: Group, survey: Survey) -> Iterator[Proposal]:
    """What most devices lack, or have with another type, may be a stale target or real drift."""
    rows = family.deviating.filter(pl.col("status").is_in(["missing_in_observed", "type_mismatch"]))
    if (devices := len(devices_in(rows))) > max(MOST * survey.sampled, FEWEST_DEVICES):
        evidence = (
            f"{about(devices / survey.sampled)} of the devices lack it, or have another type."
        )
        yield Proposal("ignore_fields", family.pattern, evidence, doubt=MAY_BE_DRIFT)


def _churn(family: Group, survey: Survey) -> Proposal | None:
    """Finds keys and elements that come and go on nearly every device, as peers and logs do."""
    counts = family.counts
    one_sided = family.deviating.filter(pl.any_horizontal(pl.col("^.*_type$").is_null()))
    devices = len(devices_in(one_sided))
    is_everywhere = devices >= max(NEARLY_ALL * survey.sampled, FEWEST_DEVICES)
    is_varied = max(counts.paths, one_sided["observed_value"].n_unique()) >= _MANY_PATHS
    comes_and_goes = counts.unexpected > counts.on_both_sides / 2 and (
        counts.missing > counts.unexpected / 10 or survey.folds.lies_in_an_array(family.pattern)
    )
    if not ("*" in family.pattern.split("/") and is_everywhere and is_varied and comes_and_goes):
        return None
    evidence = (
        f"On {about(devices / survey.sampled)} of the devices, entries come or go here, at"
        f" {counted(counts.paths, 'path')}. Hides any value here."
    )
    return Proposal("ignore_fields", family.pattern, evidence)


def as_written(entry: Proposal, survey: Survey, demands: Demands) -> Proposal | None:
    """Gives an entry a pattern that matches its own paths alone, or a doubt if there is none."""
    family = pattern = entry.value
    keys = family.split("/")
    own = survey.families.get(family)
    is_everywhere = own is not None and own.on_both_sides + own.missing >= survey.fleet
    # A plain path under `expect` would be demanded of every device.
    needs_regex = entry.option == "expect" and "*" not in keys and not is_everywhere
    if needs_regex or (family.endswith("/*") and _reaches_others(family, family, survey)):
        pattern = "^" + "/".join("[^/]*" if key == "*" else _escaped(key) for key in keys) + "$"
    if len(pattern) > _LONGEST_PATTERN:
        return None
    doubt = entry.doubt
    if "*" in keys and (_reaches_others(pattern, family, survey) or demands.is_reached_by(pattern)):
        doubt = doubt or "its pattern also matches paths of another kind"
    if entry.option == "tolerances" and (rival := demands.tolerance_that_beats(pattern, family)):
        doubt = doubt or f"the tolerance for {rival} would still win"
    return replace(entry, value=pattern, doubt=doubt)


def _escaped(key: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", key.replace("~2", "*"))


def _reaches_others(pattern: str, family: str, survey: Survey) -> bool:
    patterns, start = PatternSet([pattern]), family.partition("/*")[0]
    others = (one for one in survey.families if one != family and one.startswith(start))
    return any(map(patterns.matching, others))
