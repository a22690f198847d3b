"""Proposes keys for the arrays whose order is noise, so that their elements are matched by name.

Against targets, that takes many devices as evidence. Among peers, one device that lacks an element
is enough, as the group's agreed elements show which members tell the elements apart.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import polars as pl

from pipeline.advise.suggest.proposals import Proposal, first_doubt, percent
from pipeline.advise.suggest.survey import A_FEW, A_THIRD, MIN_DEVICES, MOST, NEARLY_ALL, Survey
from pipeline.report.tables import SIDES
from pipeline.secrets.defaults import is_secret_name
from pipeline.support.formatting import format_count
from pipeline.support.sql import sql_file
from pipeline.syntax.patterns import PatternSet
from pipeline.syntax.pointers import ancestors, unescape

_MAX_MEMBERS_TRIED, _MAX_MEMBERS_PAIRED = 12, 5
_TIE_BREAKERS: dict[tuple[str, ...], int] = {("/id",): 2, ("/name",): 1}
_ARRAY = ["device", "array"]
_ELEMENT = [*_ARRAY, "index"]
_INNER = pl.col("inner")
_VALUES = [pl.coalesce(pl.col(f"{side}_number").cast(pl.String), f"{side}_value") for side in SIDES]


class _Matching:
    """Pairs the elements of an array by the members of a `key` or, with no key, by their content.

    A row of `target` or `observed` is the `value` at the path `inner` within an element.
    """

    def __init__(self, key: tuple[str, ...], target: pl.DataFrame, observed: pl.DataFrame) -> None:
        self.key, self.target, self._observed = key, target, observed
        name = pl.format("{}={}", "inner", "value").sort().str.join()
        sources = (side.filter(_INNER.is_in(key)) if key else side for side in (target, observed))
        self._names = [side.group_by(_ELEMENT).agg(name=name) for side in sources]
        self.target_names, self._observed_names = self._names

    @property
    def is_distinct(self) -> bool:
        names = self.target_names.select(*_ARRAY, "name")
        return names.is_duplicated().sum() <= A_FEW * len(names)

    @property
    def has_scalars_only(self) -> bool:
        return (self.target["inner"] == "").all()

    @cached_property
    def moves(self) -> pl.DataFrame:
        """The target's elements that were observed elsewhere: at `index_right`, not `index`."""
        displaced = self.target_names.join(self._observed_names, [*_ELEMENT, "name"], "anti")
        first_of_name = self._observed_names.group_by(*_ARRAY, "name").min()
        return displaced.join(first_of_name, [*_ARRAY, "name"])

    @property
    def finds_most(self) -> bool:
        """Whether most elements whose position is taken by another element are found elsewhere."""
        both = self.target_names.join(self._observed_names, _ELEMENT)
        return len(self.moves) >= MOST * len(both.filter(pl.col("name") != pl.col("name_right")))

    @cached_property
    def gain(self) -> int:
        """How many more leaves agree under this matching than by position."""
        by_position = self.target.join(self.moves, _ELEMENT)
        before, after = (
            len(elements.join(self._observed, self._observed.columns, "semi"))
            for elements in (by_position, by_position.with_columns(index="index_right"))
        )
        return after - before

    def uneven_devices(self) -> int:
        """Counts the devices that have elements, but more or fewer than their target."""
        target, observed = (side.group_by(_ARRAY).len() for side in self._names)
        both = target.join(observed, _ARRAY)
        return both.filter(pl.col("len") != pl.col("len_right"))["device"].n_unique()

    def reordered_devices(self) -> int:
        """Counts the devices on which two elements have swapped order, and not just shifted."""
        index = pl.col("index").cast(pl.Int64, strict=False)
        target, observed = (side.group_by(*_ARRAY, "name").agg(index.min()) for side in self._names)
        both = target.join(observed, [*_ARRAY, "name"]).sort("index")
        return both.filter(pl.col("index_right").diff().over(_ARRAY) < 0)["device"].n_unique()


def propose_keys(survey: Survey) -> Iterator[Proposal]:
    """Proposes keys against targets. An array within a newly keyed one waits for the next draft."""
    keyed: set[str] = set()
    for array in sorted(survey.arrays & _with_moved_values(survey.rows)):
        if not survey.named_arrays.matching(array) and keyed.isdisjoint(ancestors(array)):
            rows = survey.rows.filter(pl.col("family").str.starts_with(f"{array}/"))
            has_evidence = not _has_few_devices(rows.filter("deviates"))
            if has_evidence and (best := _best_for_targets(rows, array)):
                yield (entry := _entry_for_targets(array, best, rows, survey))
                keyed.update([] if entry.doubt else [array])


def containers_of(families: Iterable[str]) -> set[str]:
    return {above for family in families for above in ancestors(family)}


def _with_moved_values(rows: pl.DataFrame) -> set[str]:
    """Returns the containers in which a device has a value that its target has at another path."""
    target, observed = (rows.select("device", "family", "path", value=value) for value in _VALUES)
    differing = observed.join(target, target.columns, "anti")
    moved = differing.join(target, ["device", "family", "value"], "semi")
    return containers_of(moved["family"].unique())


def _has_few_devices(rows: pl.DataFrame) -> bool:
    return rows["device"].n_unique() < MIN_DEVICES


def _find_matchings(rows: pl.DataFrame, array: str) -> Iterator[list[_Matching]]:
    """Yields the matchings that tell elements apart: by one member, by two, then by content."""
    segments = f"(?s)^(?<array>(?:/[^/]*){{{array.count('/')}}})/(?<index>[^/]*)(?<inner>.*)"
    rows = rows.with_columns(pl.col("path").str.extract_groups(segments).struct.unnest())
    rows = rows.filter(~pl.col("is_masked").any().over(_INNER))
    sides = [rows.select(*_ELEMENT, _INNER, value=value).drop_nulls() for value in _VALUES]
    members = sides[0].filter(_INNER.str.count_matches("/") == 1).group_by(_INNER)
    common = members.agg(pl.len(), pl.col("value").n_unique())
    common = common.filter(pl.col("len") >= MOST * pl.col("len").max()).sort("value", "inner")
    names = common["inner"].reverse()[:_MAX_MEMBERS_TRIED].to_list()
    pairs = combinations(sorted(names[:_MAX_MEMBERS_PAIRED]), 2)
    for keys in (combinations(names, 1), pairs, [()]):
        yield [one for key in keys if (one := _Matching(key, *sides)).is_distinct]


def _best_for_targets(rows: pl.DataFrame, array: str) -> _Matching | None:
    for candidates in _find_matchings(rows, array):
        likely = (one for one in candidates if one.finds_most and not _has_few_devices(one.moves))
        if found := [one for one in likely if one.gain > 0]:
            return max(found, key=lambda one: (one.gain, _TIE_BREAKERS.get(one.key, 0)))
    return None


def _entry_for_targets(
    array: str, matching: _Matching, rows: pl.DataFrame, survey: Survey
) -> Proposal:
    among = survey.sample_size if survey.only_deviations else rows["device"].n_unique()
    moved, devices = matching.moves["device"], rows["device"]
    share = moved.n_unique() / among
    label = share < NEARLY_ALL and survey.confining_label(moved.to_numpy(), devices.to_numpy())
    doubt = first_doubt(
        (label, f"only some devices differ, such as those with {label}"),
        (share < A_THIRD, "only a minority differs"),
    )
    evidence = (
        f"On {percent(share)} of the devices the elements come in another order than in the target."
    )
    return _array_entry(array, matching.key, evidence, doubt, rows, survey)


def _array_entry(
    array: str,
    key: tuple[str, ...],
    evidence: str,
    doubt: str | None,
    rows: pl.DataFrame,
    survey: Survey,
) -> Proposal:
    """Builds an entry of `arrays`, with the doubts and the evidence that hold for any of them."""
    positional = next(_positional_patterns(array, survey), None)
    conflict = first_doubt(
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
    # This entry replaces one in force, so it has to repeat that entry's flags.
    for entry in survey.policies[0].arrays:
        if PatternSet([entry.field], subtrees=False).matching(array):
            members |= {name: True for name in ("lone", "merge") if getattr(entry, name)}
    below = survey.paths.filter(pl.col("family").str.starts_with(f"{array}/"))
    removes = int(below["deviations"].sum())
    return Proposal("arrays", array, evidence, members, conflict or doubt, removes)


def _positional_patterns(array: str, survey: Survey) -> Iterator[str]:
    """Yields the patterns in force with an index that may be a position in this array."""
    patterns = {pattern for policy in survey.policies for pattern in policy.path_patterns()}
    patterns.update(survey.guards.patterns, survey.named_arrays.patterns)
    for pattern in sorted(patterns):
        for index in re.finditer(r"/[0-9]+\b", pattern):
            above = pattern[: index.start()]
            ways = [(array, above), (above, array)]
            matches = (PatternSet([a], subtrees=False).matching(b) for a, b in ways)
            if above[:1] != "/" or any(matches):
                yield pattern


_KEY_NAMES = (
    *("slot", "name", "device", "id", "locator", "bay", "port", "interface", "path", "mountpoint"),
    *("address", "label", "key", "uid", "channel", "index", "number"),
)
"""The usual names of the member that identifies an element, the preferred ones first."""
_BETWEEN_WORDS = re.compile("[^A-Za-z]+|(?<=[a-z])(?=[A-Z])")
_WAIVED = "SELECT DISTINCT family FROM leaves JOIN folded USING (path) WHERE waiver IS NOT NULL"


class _Votes(NamedTuple):
    """How the peers voted on a family, in any group. See `sql/suggest/peer_votes.sql`."""

    is_per_device: bool = False
    has_no_majority: bool = False
    has_repeats: bool = False
    is_held: bool = False


def propose_peer_keys(survey: Survey, by: list[str]) -> Iterator[Proposal]:
    """Proposes keys among peers. An array within a newly keyed one waits for the next draft."""
    found = survey.db.sql(sql_file("suggest/peer_votes")).fetchall()
    votes = defaultdict(_Votes, {family: _Votes(*flags) for family, *flags in found})
    held = containers_of(family for family in votes if votes[family].is_held)
    waived = containers_of(survey.query(_WAIVED)["family"])
    likely_keys = _find_unordered(votes, survey)
    rows = survey.query(sql_file("suggest/peer_rows"), by=by, count=survey.sample_size)
    rows = survey.add_distances(rows)
    is_uneven = pl.col("target_value").is_null() != pl.col("observed_value").is_null()
    uneven = containers_of(rows.filter(is_uneven)["family"].unique())
    keyed: set[str] = set()
    for array in sorted(survey.arrays & {*_with_moved_values(rows), *uneven, *likely_keys}):
        if survey.named_arrays.matching(array) or not keyed.isdisjoint(ancestors(array)):
            continue
        own = rows.filter(pl.col("family").str.starts_with(f"{array}/"))
        own = own.filter(pl.col("deviates").any().over("device"))
        if best := _best_for_peers(own, array, votes):
            reordered = best.reordered_devices()
            doubt = first_doubt(
                (_is_per_device(best, array, votes), "some peers each have their own values here"),
                (
                    reordered,
                    f"it would hide the changed order on {format_count(reordered, 'device')}",
                ),
                (array in held, "its peers would vote afresh; settle its open problems first"),
                (array in waived, "a waiver here may count on positions"),
                (_may_be_chance(best), "this key may tell the elements apart only by chance"),
            )
            entry = _array_entry(array, best.key, _peer_evidence(best), doubt, own, survey)
            keyed.update([] if entry.doubt else [array])
            yield entry
        elif array in likely_keys:
            evidence = "The peers agree on no order, so a fault in an element may go unreported."
            doubt = "the report lacks the values that would confirm this key"
            yield _array_entry(array, (likely_keys[array],), evidence, doubt, own, survey)


def _find_unordered(votes: dict[str, _Votes], survey: Survey) -> dict[str, str]:
    """Returns the arrays that peers seem to list in any order, each with its likely key."""
    secrets, found = PatternSet(survey.manifest.secrets.fields), dict[str, str]()
    for family in sorted(votes, key=_key_score):
        array, _, member = family.rpartition("/*")
        is_likely = votes[family].has_no_majority and not votes[family].is_per_device
        is_secret = secrets.covering(family) or any(map(is_secret_name, family.split("/")))
        if is_likely and member[1:].lower() in _KEY_NAMES and not is_secret:
            found[array] = member
    return found


def _key_score(member: str) -> int:
    """Scores how much a member is named like a key, from 0. `name` beats `model_name`.

    >>> sorted(["/slot", "/gb", "/id", "/ifName", "/slot_size"], key=_key_score)
    ['/gb', '/slot_size', '/ifName', '/id', '/slot']
    """
    *others, last = _BETWEEN_WORDS.split(member.rpartition("/")[2])
    if last.lower() not in _KEY_NAMES:
        return 0
    return len(_KEY_NAMES) * (1 if others else 2) - _KEY_NAMES.index(last.lower())


def _best_for_peers(rows: pl.DataFrame, array: str, votes: dict[str, _Votes]) -> _Matching | None:
    """Returns the best matching. Two members are tried only if no single one is a sound key."""

    def is_sound(matching: _Matching) -> bool:
        return not (_is_per_device(matching, array, votes) or _may_be_chance(matching))

    def rank(matching: _Matching) -> tuple[int, ...]:
        score = min(map(_key_score, matching.key), default=0)
        has_repeats = any(votes[f"{array}/*{member}"].has_repeats for member in matching.key)
        return (
            # A member that did not move with the others, such as an index, is no key.
            matching.gain > 0,
            is_sound(matching),
            score > 0,
            not has_repeats,
            matching.gain,
            len(matching.target_names),
            score,
        )

    found: list[_Matching] = []
    for candidates in _find_matchings(rows, array):
        found += filter(_is_useful, candidates)
        if found and is_sound(max(found, key=rank)):
            break
    return max(found, key=rank, default=None)


def _is_useful(matching: _Matching) -> bool:
    """Whether a key helps. It needs a gain or, if named like a key, a missing or extra element."""
    # An object may have numbers for keys too, but they seldom start at 0.
    if "0" not in matching.target_names["index"]:
        return False
    if not matching.key and not matching.has_scalars_only:
        # Without a key, peers would still compare objects and arrays by position.
        return False
    if matching.key and all(map(_key_score, matching.key)):
        return matching.gain > 0 or (matching.gain == 0 and matching.uneven_devices() > 0)
    return matching.finds_most and matching.gain > 0


def _may_be_chance(matching: _Matching) -> bool:
    """Whether the key may be a size or a reading, which differs by element but names none."""
    others = [member for member in matching.key if not _key_score(member)]
    values = matching.target.filter(pl.col("inner").is_in(others))["value"]
    return values.str.contains("^(-?[0-9]|(true|false|null)$)").any()


def _is_per_device(matching: _Matching, array: str, votes: dict[str, _Votes]) -> bool:
    """Whether each device has its own values of the key, which would make every element extra."""
    return any(votes[f"{array}/*{member}"].is_per_device for member in matching.key or [""])


def _peer_evidence(matching: _Matching) -> str:
    if moved := matching.moves["device"].n_unique():
        devices = format_count(moved, "device")
        return f"On {devices}, elements are at other positions than on the peers."
    return (
        f"On {format_count(matching.uneven_devices(), 'device')}, an element is missing or extra."
    )
