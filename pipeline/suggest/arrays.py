"""Finds the arrays whose order is noise, and what tells their elements apart."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import polars as pl

from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors, unescape
from pipeline.base.vocabulary import SIDES
from pipeline.suggest.groups import A_FEW, A_THIRD, FEWEST_DEVICES, MOST, NEARLY_ALL
from pipeline.suggest.proposals import Proposal, about, first_that_holds
from pipeline.suggest.survey import Survey

_MEMBERS_TRIED, _MEMBERS_COMBINED = 12, 5
_ARRAY = ["device", "array"]
_ELEMENT = [*_ARRAY, "index"]
_INNER = pl.col("inner")
_VALUES = [pl.coalesce(pl.col(f"{side}_number").cast(pl.String), f"{side}_value") for side in SIDES]


class _Trial(NamedTuple):
    gain: int
    """How many more leaves agree than by position."""
    key: tuple[str, ...]
    """The members that name an element. With none, its whole content does."""
    moves: pl.DataFrame
    """The `index` of each element of the target that stands at another, `index_right`."""


def namings(survey: Survey) -> Iterator[Proposal]:
    """Outer arrays come first. Those within one that gets a key wait for the next draft."""
    renamed: set[str] = set()
    for array in sorted(survey.arrays & _with_moved_values(survey.rows)):
        if not survey.named.matching(array) and renamed.isdisjoint(ancestors(array)):
            rows = survey.rows.filter(pl.col("family").str.starts_with(f"{array}/"))
            if not _are_too_few(rows.filter("deviates")) and (trial := _best(rows, array)):
                yield (entry := _entry(array, trial, rows, survey))
                renamed.update([] if entry.doubt else [array])


def _with_moved_values(rows: pl.DataFrame) -> set[str]:
    """Returns the containers in which a device has a value that its target has elsewhere."""
    target, observed = (rows.select("device", "family", "path", value=value) for value in _VALUES)
    differing = observed.join(target, target.columns, "anti")
    moved = differing.join(target, ["device", "family", "value"], "semi")
    return {above for family in moved["family"].unique() for above in ancestors(family)}


def _are_too_few(rows: pl.DataFrame) -> bool:
    return rows["device"].n_unique() < FEWEST_DEVICES


def _best(rows: pl.DataFrame, array: str) -> _Trial | None:
    """Tries single members, then pairs of them, then whole elements."""
    steps = f"(?s)^(?<array>(?:/[^/]*){{{array.count('/')}}})/(?<index>[^/]*)(?<inner>.*)"
    rows = rows.filter(~pl.col("is_masked"))
    rows = rows.with_columns(pl.col("path").str.extract_groups(steps).struct.unnest())
    sides = [rows.select(*_ELEMENT, _INNER, value=value).drop_nulls() for value in _VALUES]
    members = sides[0].filter(_INNER.str.count_matches("/") == 1).group_by(_INNER)
    common = members.agg(pl.len(), pl.col("value").n_unique())
    common = common.filter(pl.col("len") >= MOST * pl.col("len").max()).sort("value", "inner")
    names = common["inner"].reverse()[:_MEMBERS_TRIED].to_list()
    for keys in (combinations(names, 1), combinations(sorted(names[:_MEMBERS_COMBINED]), 2), [()]):
        if found := [trial for key in keys if (trial := _trial(key, *sides))]:
            return max(
                found, key=lambda one: (one.gain, one.key == ("/id",), one.key == ("/name",))
            )
    return None


def _trial(key: tuple[str, ...], target: pl.DataFrame, observed: pl.DataFrame) -> _Trial | None:
    """Returns None unless the names are distinct, and most that are out of place are elsewhere."""
    name = pl.format("{}={}", "inner", "value").sort().str.join()
    sources = (side.filter(_INNER.is_in(key)) if key else side for side in (target, observed))
    wanted, found = (side.group_by(_ELEMENT).agg(name=name) for side in sources)
    if wanted.select(*_ARRAY, "name").is_duplicated().sum() > A_FEW * len(wanted):
        return None
    displaced = wanted.join(found, _ELEMENT, "semi").join(found, [*_ELEMENT, "name"], "anti")
    moves = displaced.join(found.group_by(*_ARRAY, "name").min(), [*_ARRAY, "name"])
    if len(moves) < MOST * len(displaced) or _are_too_few(moves):
        return None
    by_position = target.join(moves, _ELEMENT)
    by_name = by_position.with_columns(index="index_right")
    now, then = (
        len(elements.join(observed, observed.columns, "semi"))
        for elements in (by_position, by_name)
    )
    return _Trial(then - now, key, moves) if then > now else None


def _entry(array: str, trial: _Trial, rows: pl.DataFrame, survey: Survey) -> Proposal:
    among = survey.sampled if survey.only_deviations else rows["device"].n_unique()
    share = trial.moves["device"].n_unique() / among
    label = share < NEARLY_ALL and survey.confining(
        trial.moves["device"].to_numpy(), rows["device"].to_numpy()
    )
    positional = next(_counting_on_positions(array, survey), None)
    doubt = first_that_holds(
        (rows["is_guarded"].any(), "it has fields that are critical or have an expectation"),
        (positional, f"the rules' pattern {positional} counts on positions"),
        (label, f"only some devices differ, such as those with {label}"),
        (share < A_THIRD, "only a minority differs"),
    )
    key = [unescape(member[1:]) for member in trial.key]
    evidence = (
        f"On {about(share)} of the devices the elements come in another order than in the target."
        f" This matches them by {' and '.join(key) or 'value'}, and so hides any change of order."
        " An element with no partner will deviate as a whole."
    )
    members = {"key": key[0] if len(key) == 1 else key} if key else {"unordered": True}
    below = survey.paths.filter(pl.col("family").str.starts_with(f"{array}/"))
    return Proposal("arrays", array, evidence, members, doubt, int(below["deviations"].sum()))


def _counting_on_positions(array: str, survey: Survey) -> Iterator[str]:
    """Yields the patterns in force with an index that may be one of this array."""
    patterns = {pattern for policy in survey.policies for pattern in policy.path_patterns()}
    patterns.update(survey.guards.patterns, survey.named.patterns)
    for pattern in sorted(patterns):
        for index in re.finditer(r"/[0-9]+\b", pattern):
            above = pattern[: index.start()]
            ways = [(array, above), (above, array)]
            if above[:1] != "/" or any(
                PatternSet([a], subtrees=False).matching(b) for a, b in ways
            ):
                yield pattern
