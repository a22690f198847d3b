"""The paths at which an expectation demands a row, as the documents spell them.

With no wildcard, that is mostly the pattern itself. But where case folding names the elements of
`/services`, `/services/Telnet` demands `/services/telnet`, unless a pair has an object there, whose
keys stay exact. And `/users/root/ssh` demands `/users/root~#2/ssh` too, of a pair that has a second
root. So a demand may depend on what a pair has at another path, its `anchor`.

`present: true` at `/disks/*/serial` demands `serial` in each observed container at `/disks/*`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, encode_arrow, encode_objects, encode_rows
from pipeline.base.patterns import Place, first_use
from pipeline.base.pointers import ancestors
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.batch_size import MOST_ROWS, require_room
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import copy_groups
from pipeline.rules.ruleset import Ruleset

_LaterUses = Mapping[str, Sequence[str]]
"""The paths with a repeated name in them, by the path that has its first use."""


class _Demand(NamedTuple):
    place: Place
    anchor: str = ""
    anchor_is: Literal["anything", "there", "object", "no object"] = "anything"
    unless: str = ""
    """A pair that has this path is spared."""


_SCHEMA = {
    "code": pl.Int32,
    "path": pl.String,
    "names": pl.UInt64,
    "folded": pl.UInt64,
    "anchor": pl.String,
    "anchor_is": pl.String,
    "unless": pl.String,
}


class Required(NamedTuple):
    group: Ints
    code: Ints
    """Beside each `group`, which may stand there several times: a list of demands on it."""
    demands: pl.DataFrame
    """Sorted by `code`."""


class _Lists(NamedTuple):
    """The same, before it is a frame."""

    group: Ints
    code: Ints
    demands: list[list[_Demand]]


def required_paths(table: LongTable, rules: BatchRules) -> Required | None:
    if not (rules.book.parents.patterns or rules.required_rows()):
        return None
    later_uses = defaultdict[str, list[str]](list)
    for element in table.paths.filter(pc.match_substring(table.paths, "~#")).to_pylist():
        if first_use(element) != element:
            later_uses[first_use(element)].append(element)
    members = _in_parents(table, rules, later_uses)
    literal = _without_wildcards(table, rules, later_uses)
    code = np.concatenate([members.code, literal.code + len(members.demands)])
    lists = members.demands + literal.demands
    require_room(np.take(list(map(len, lists)), code).sum(), MOST_ROWS, len(rules.of_pair))
    rows = [
        (number, *demand.place[:3], *demand[1:])
        for number, demands in enumerate(lists)
        for demand in demands
    ]
    group = np.concatenate([members.group, literal.group])
    return Required(group, code, pl.DataFrame(rows, _SCHEMA, orient="row")) if rows else None


def _in_parents(table: LongTable, rules: BatchRules, later_uses: _LaterUses) -> _Lists:
    """Returns a list for each distinct observed container that needs members."""
    none = _Lists(np.empty(0, np.int32), np.empty(0, np.int32), [])
    if not rules.book.parents.patterns:
        return none
    _, template, ruleset = rules.groups(table.template_of_pair)
    parents = table.observed.filter(pl.col("type").is_in(["object", "array"]))
    parents = table.with_marks(
        parents.select("template", "path", is_array=pl.col("type") == "array")
    )
    parents = parents.with_columns(pl.col("path").to_physical())
    group, parents = copy_groups(parents, "template", template)
    if parents.is_empty():
        return none
    ruleset = ruleset.take(group)
    answer, keys = rules.answers(Ruleset.required_keys, ruleset, parents, table.paths)
    row = np.flatnonzero(np.array(list(map(bool, keys))).take(answer))
    if not len(row):
        return none
    columns = (encode_arrow(column.to_arrow())[0] for column in parents[row])
    code, example = encode_rows(ruleset[row], *columns)
    example = row.take(example)
    numbers, parents = ruleset[example].tolist(), parents[example]
    places = rules.places_of(numbers, parents, table.paths)
    cases = zip(numbers, places, parents["is_array"], answer[example], strict=True)
    demands = [
        [
            demand
            for key in keys[found]
            for demand in _member(rules, number, place, is_array, key, later_uses)
        ]
        for number, place, is_array, found in cases
    ]
    return _Lists(group.take(row), code, demands)


def _member(
    rules: BatchRules, ruleset: int, parent: Place, is_array: bool, key: str, later_uses: _LaterUses
) -> Iterator[_Demand]:
    written = parent.below(key)
    if not (is_array and (naming := rules.naming(rules.rulesets[ruleset].of_the_file, parent))):
        yield _Demand(written)
        return
    element = parent.element(naming.respelled(key), naming.folds)
    for repeat in later_uses.get(first_use(element.path), ()):
        if repeat.startswith(f"{element.path}~#"):
            yield _Demand(element._replace(path=repeat), repeat, "there")
    if element.path == written.path:
        yield _Demand(element)
    else:
        yield _Demand(element, unless=written.path)
        yield _Demand(element._replace(path=written.path), written.path, "there")


def _without_wildcards(table: LongTable, rules: BatchRules, later_uses: _LaterUses) -> _Lists:
    """Returns a list for each distinct ruleset."""
    rulesets = [ruleset.of_the_file for ruleset in rules.rulesets]
    keys = [(ruleset.required_paths, ruleset.naming_options()) for ruleset in rulesets]
    code_of_ruleset, distinct = encode_objects(keys)
    examples = dict(zip(keys, rulesets, strict=True))
    demands = [
        [
            demand
            for path in sorted(examples[key].required_paths)
            for demand in _demands(path, rules.book.place(examples[key], path), later_uses)
        ]
        for key in distinct
    ]
    _, _, ruleset = rules.groups(table.template_of_pair)
    return _Lists(np.arange(len(ruleset), dtype=np.int32), code_of_ruleset.take(ruleset), demands)


def _demands(written: str, place: Place, later_uses: _LaterUses) -> Iterator[_Demand]:
    if place.path == written:
        yield _Demand(place)
    else:
        array = next(above for above in ancestors(place.path) if written.startswith(f"{above}/"))
        # A rewrite may change a name that it has made, so the pattern may be right as it stands.
        element = "/".join(written.split("/")[: array.count("/") + 2])
        yield _Demand(place, array, "no object", unless=element)
        yield _Demand(place._replace(path=written), element, "there")
        yield _Demand(Place(written), array, "object")
    for first in (place.path, *ancestors(place.path)) if later_uses else ():
        for element in later_uses.get(first, ()):
            path = element + place.path.removeprefix(first)
            yield _Demand(place._replace(path=path), element, "there")
