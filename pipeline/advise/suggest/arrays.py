"""Finds the arrays whose order is noise, and what tells their elements apart.

Proposes keys for the arrays whose elements vote by position.

A group's agreed elements show which members tell them apart. So one device that lacks an element
is evidence enough, where against targets it takes many.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import polars as pl

from pipeline.advise.suggest.proposals import Proposal, about, first_that_holds
from pipeline.advise.suggest.survey import A_FEW, A_THIRD, FEWEST_DEVICES, MOST, NEARLY_ALL, Survey
from pipeline.report.tables import SIDES
from pipeline.secrets.defaults import is_secret_name
from pipeline.support.formatting import counted
from pipeline.support.sql import sql_file
from pipeline.syntax.patterns import PatternSet
from pipeline.syntax.pointers import ancestors, unescape

_MEMBERS_TRIED, _MEMBERS_COMBINED = 12, 5
_ARRAY = ["device", "array"]
_ELEMENT = [*_ARRAY, "index"]
_INNER = pl.col("inner")
_VALUES = [pl.coalesce(pl.col(f"{side}_number").cast(pl.String), f"{side}_value") for side in SIDES]


class Matching:
    """Pairs the elements of an array by the members of a `key` or, with none, by their content.

    One row of `target` or `observed` is the `value` at a path `inner` of an element.
    """

    def __init__(self, key: tuple[str, ...], target: pl.DataFrame, observed: pl.DataFrame) -> None:
        self.key, self.target, self._observed = key, target, observed
        name = pl.format("{}={}", "inner", "value").sort().str.join()
        sources = (side.filter(_INNER.is_in(key)) if key else side for side in (target, observed))
        self.wanted, self._found = (side.group_by(_ELEMENT).agg(name=name) for side in sources)

    @property
    def is_distinct(self) -> bool:
        return self.wanted.select(*_ARRAY, "name").is_duplicated().sum() <= A_FEW * len(self.wanted)

    @property
    def has_scalars_only(self) -> bool:
        return (self.target["inner"] == "").all()

    @cached_property
    def moves(self) -> pl.DataFrame:
        """The `index` of each element of the target that stands at another, `index_right`."""
        displaced = self.wanted.join(self._found, [*_ELEMENT, "name"], "anti")
        return displaced.join(self._found.group_by(*_ARRAY, "name").min(), [*_ARRAY, "name"])

    @property
    def finds_most(self) -> bool:
        """Whether most of the elements that have another in their place are found elsewhere."""
        both = self.wanted.join(self._found, _ELEMENT)
        return len(self.moves) >= MOST * len(both.filter(pl.col("name") != pl.col("name_right")))

    @cached_property
    def gain(self) -> int:
        """How many more leaves agree than by position."""
        by_position = self.target.join(self.moves, _ELEMENT)
        now, then = (
            len(elements.join(self._observed, self._observed.columns, "semi"))
            for elements in (by_position, by_position.with_columns(index="index_right"))
        )
        return then - now

    def uneven_devices(self) -> int:
        """Counts the devices that have elements, but more or fewer than their target."""
        wanted, found = (side.group_by(_ARRAY).len() for side in (self.wanted, self._found))
        both = wanted.join(found, _ARRAY)
        return both.filter(pl.col("len") != pl.col("len_right"))["device"].n_unique()

    def reordered_devices(self) -> int:
        """Counts those on which two elements have changed places, and have not just moved up."""
        index = pl.col("index").cast(pl.Int64, strict=False)
        wanted, found = (
            side.group_by(*_ARRAY, "name").agg(index.min()) for side in (self.wanted, self._found)
        )
        both = wanted.join(found, [*_ARRAY, "name"]).sort("index")
        return both.filter(pl.col("index_right").diff().over(_ARRAY) < 0)["device"].n_unique()


def namings(survey: Survey) -> Iterator[Proposal]:
    """Outer arrays come first. Those within one that gets a key wait for the next draft."""
    renamed: set[str] = set()
    for array in sorted(survey.arrays & with_moved_values(survey.rows)):
        if not survey.named.matching(array) and renamed.isdisjoint(ancestors(array)):
            rows = survey.rows.filter(pl.col("family").str.starts_with(f"{array}/"))
            if not _are_too_few(rows.filter("deviates")) and (best := _best(rows, array)):
                yield (entry := _entry(array, best, rows, survey))
                renamed.update([] if entry.doubt else [array])


def containers_of(families: Iterable[str]) -> set[str]:
    return {above for family in families for above in ancestors(family)}


def with_moved_values(rows: pl.DataFrame) -> set[str]:
    """Returns the containers in which a device has a value that its target has elsewhere."""
    target, observed = (rows.select("device", "family", "path", value=value) for value in _VALUES)
    differing = observed.join(target, target.columns, "anti")
    moved = differing.join(target, ["device", "family", "value"], "semi")
    return containers_of(moved["family"].unique())


def _are_too_few(rows: pl.DataFrame) -> bool:
    return rows["device"].n_unique() < FEWEST_DEVICES


def matchings(rows: pl.DataFrame, array: str) -> Iterator[list[Matching]]:
    """Yields those that tell the elements apart: by single members, by pairs, and by content."""
    steps = f"(?s)^(?<array>(?:/[^/]*){{{array.count('/')}}})/(?<index>[^/]*)(?<inner>.*)"
    rows = rows.with_columns(pl.col("path").str.extract_groups(steps).struct.unnest())
    rows = rows.filter(~pl.col("is_masked").any().over(_INNER))
    sides = [rows.select(*_ELEMENT, _INNER, value=value).drop_nulls() for value in _VALUES]
    members = sides[0].filter(_INNER.str.count_matches("/") == 1).group_by(_INNER)
    common = members.agg(pl.len(), pl.col("value").n_unique())
    common = common.filter(pl.col("len") >= MOST * pl.col("len").max()).sort("value", "inner")
    names = common["inner"].reverse()[:_MEMBERS_TRIED].to_list()
    for keys in (combinations(names, 1), combinations(sorted(names[:_MEMBERS_COMBINED]), 2), [()]):
        yield [one for key in keys if (one := Matching(key, *sides)).is_distinct]


def _best(rows: pl.DataFrame, array: str) -> Matching | None:
    for alike in matchings(rows, array):
        likely = (one for one in alike if one.finds_most and not _are_too_few(one.moves))
        if found := [one for one in likely if one.gain > 0]:
            return max(
                found, key=lambda one: (one.gain, one.key == ("/id",), one.key == ("/name",))
            )
    return None


def _entry(array: str, matching: Matching, rows: pl.DataFrame, survey: Survey) -> Proposal:
    among = survey.sampled if survey.only_deviations else rows["device"].n_unique()
    share = matching.moves["device"].n_unique() / among
    label = share < NEARLY_ALL and survey.confining(
        matching.moves["device"].to_numpy(), rows["device"].to_numpy()
    )
    doubt = first_that_holds(
        (label, f"only some devices differ, such as those with {label}"),
        (share < A_THIRD, "only a minority differs"),
    )
    evidence = (
        f"On {about(share)} of the devices the elements come in another order than in the target."
    )
    return array_entry(array, matching.key, evidence, doubt, rows, survey)


def array_entry(
    array: str,
    key: tuple[str, ...],
    evidence: str,
    doubt: str | None,
    rows: pl.DataFrame,
    survey: Survey,
) -> Proposal:
    """Adds the doubts and the words that hold for any entry of `arrays`."""
    positional = next(_counting_on_positions(array, survey), None)
    by_the_rules = first_that_holds(
        (rows["is_guarded"].any(), "it has fields that are critical or have an expectation"),
        (positional, f"the rules' pattern {positional} counts on positions"),
    )
    names = [unescape(member[1:]) for member in key]
    evidence += (
        f" This matches them by {' and '.join(names) or 'value'}, and so hides any change of order."
        " An element with no partner will deviate as a whole."
    )
    members: dict[str, object] = {"unordered": True}
    if names:
        members = {"key": names[0] if len(names) == 1 else names}
    # This entry replaces one in force, so it has to repeat what that one says.
    for entry in survey.policies[0].arrays:
        if PatternSet([entry.field], subtrees=False).matching(array):
            members |= {name: True for name in ("lone", "merge") if getattr(entry, name)}
    below = survey.paths.filter(pl.col("family").str.starts_with(f"{array}/"))
    removes = int(below["deviations"].sum())
    return Proposal("arrays", array, evidence, members, by_the_rules or doubt, removes)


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


_NAMES = (
    *("slot", "name", "device", "id", "locator", "bay", "port", "interface", "path", "mountpoint"),
    *("address", "label", "key", "uid", "channel", "index", "number"),
)
"""What the member that names an element is usually called. Earlier ones are preferred."""
_BETWEEN_WORDS = re.compile("[^A-Za-z]+|(?<=[a-z])(?=[A-Z])")
_WAIVED = "SELECT DISTINCT family FROM leaves JOIN folded USING (path) WHERE waiver IS NOT NULL"


class _Votes(NamedTuple):
    """Whether this holds of a family in any group. `sql/suggest/peer_votes.sql` has the terms."""

    is_per_device: bool = False
    has_no_majority: bool = False
    has_repeats: bool = False
    is_held: bool = False


def peer_namings(survey: Survey, by: list[str]) -> Iterator[Proposal]:
    """Outer arrays come first. Those within one that gets a key wait for the next draft."""
    found = survey.db.sql(sql_file("suggest/peer_votes")).fetchall()
    votes = defaultdict(_Votes, {family: _Votes(*flags) for family, *flags in found})
    held = containers_of(family for family in votes if votes[family].is_held)
    waived = containers_of(survey.frame(_WAIVED)["family"])
    likely_keys = _in_any_order(votes, survey)
    rows = survey.described(
        survey.frame(sql_file("suggest/peer_rows"), by=by, count=survey.sampled)
    )
    is_uneven = pl.col("target_value").is_null() != pl.col("observed_value").is_null()
    uneven = containers_of(rows.filter(is_uneven)["family"].unique())
    renamed: set[str] = set()
    for array in sorted(survey.arrays & {*with_moved_values(rows), *uneven, *likely_keys}):
        if survey.named.matching(array) or not renamed.isdisjoint(ancestors(array)):
            continue
        own = rows.filter(pl.col("family").str.starts_with(f"{array}/"))
        own = own.filter(pl.col("deviates").any().over("device"))
        if best := _best_by_peers(own, array, votes):
            reordered = best.reordered_devices()
            doubt = first_that_holds(
                (_is_per_device(best, array, votes), "some peers each have their own values here"),
                (reordered, f"it would hide the changed order on {counted(reordered, 'device')}"),
                (array in held, "its peers would vote afresh; settle its open problems first"),
                (array in waived, "a waiver here may count on positions"),
                (_may_be_chance(best), "this key may tell the elements apart only by chance"),
            )
            entry = array_entry(array, best.key, _evidence(best), doubt, own, survey)
            renamed.update([] if entry.doubt else [array])
            yield entry
        elif array in likely_keys:
            evidence = "The peers agree on no order, so a fault in an element may go unreported."
            doubt = "the report lacks the values that would confirm this key"
            yield array_entry(array, (likely_keys[array],), evidence, doubt, own, survey)


def _in_any_order(votes: dict[str, _Votes], survey: Survey) -> dict[str, str]:
    """Returns the arrays that peers seem to list in any order, each with its likely key."""
    secrets, found = PatternSet(survey.manifest.secrets.fields), dict[str, str]()
    for family in sorted(votes, key=_likeness_to_a_name):
        array, _, member = family.rpartition("/*")
        is_likely = votes[family].has_no_majority and not votes[family].is_per_device
        is_secret = secrets.covering(family) or any(map(is_secret_name, family.split("/")))
        if is_likely and member[1:].lower() in _NAMES and not is_secret:
            found[array] = member
    return found


def _likeness_to_a_name(member: str) -> int:
    """Is 0 for no name. A word alone counts for more than one that ends `model_name`.

    >>> sorted(["/slot", "/gb", "/id", "/ifName", "/slot_size"], key=_likeness_to_a_name)
    ['/gb', '/slot_size', '/ifName', '/id', '/slot']
    """
    *others, last = _BETWEEN_WORDS.split(member.rpartition("/")[2])
    if last.lower() not in _NAMES:
        return 0
    return len(_NAMES) * (1 if others else 2) - _NAMES.index(last.lower())


def _best_by_peers(rows: pl.DataFrame, array: str, votes: dict[str, _Votes]) -> Matching | None:
    """Takes a pair of members only if no single one is a name."""

    def is_sound(matching: Matching) -> bool:
        return not (_is_per_device(matching, array, votes) or _may_be_chance(matching))

    def merit(matching: Matching) -> tuple[int, ...]:
        likeness = min(map(_likeness_to_a_name, matching.key), default=0)
        has_repeats = any(votes[f"{array}/*{member}"].has_repeats for member in matching.key)
        return (
            # A member that did not move with the others, such as an index, names nothing.
            matching.gain > 0,
            is_sound(matching),
            likeness > 0,
            not has_repeats,
            matching.gain,
            len(matching.wanted),
            likeness,
        )

    found: list[Matching] = []
    for alike in matchings(rows, array):
        found += filter(_is_of_use, alike)
        if found and is_sound(max(found, key=merit)):
            break
    return max(found, key=merit, default=None)


def _is_of_use(matching: Matching) -> bool:
    """A name is of use even if only the last element is missing. Any other key has to gain."""
    # An object may have numbers for keys too, but they seldom start at 0.
    if "0" not in matching.wanted["index"]:
        return False
    if not matching.key and not matching.has_scalars_only:
        # Peers would still compare such elements by position.
        return False
    if matching.key and all(map(_likeness_to_a_name, matching.key)):
        return matching.gain > 0 or (matching.gain == 0 and matching.uneven_devices() > 0)
    return matching.finds_most and matching.gain > 0


def _may_be_chance(matching: Matching) -> bool:
    """Sizes and readings differ from element to element too, but name none."""
    others = [member for member in matching.key if not _likeness_to_a_name(member)]
    values = matching.target.filter(pl.col("inner").is_in(others))["value"]
    return values.str.contains("^(-?[0-9]|(true|false|null)$)").any()


def _is_per_device(matching: Matching, array: str, votes: dict[str, _Votes]) -> bool:
    """An element that a device's own value names would be an extra on every device."""
    return any(votes[f"{array}/*{member}"].is_per_device for member in matching.key or [""])


def _evidence(matching: Matching) -> str:
    if shifted := matching.moves["device"].n_unique():
        return (
            f"On {counted(shifted, 'device')}, elements are at other positions than on the peers."
        )
    return f"On {counted(matching.uneven_devices(), 'device')}, an element is missing or extra."
