"""Proposes keys for the arrays whose elements vote by position.

A group's agreed elements show which members tell them apart. So one device that lacks an element
is evidence enough, where against targets it takes many.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from pipeline.base.figures import counted
from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors
from pipeline.base.sql_text import sql_file
from pipeline.secrets.defaults import is_secret_name
from pipeline.suggest.arrays import (
    Matching,
    array_entry,
    containers_of,
    matchings,
    with_moved_values,
)
from pipeline.suggest.proposals import Proposal, first_that_holds
from pipeline.suggest.survey import Survey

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
