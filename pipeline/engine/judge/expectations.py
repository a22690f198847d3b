"""The paths at which an expectation demands a row, as the documents spell them.

With no wildcard, that is mostly the pattern itself. But where case folding names the elements of
`/services`, `/services/Telnet` demands `/services/telnet`, unless a pair has an object there, whose
keys stay exact. And `/users/root/ssh` demands `/users/root~#2/ssh` too, of a pair that has a second
root. So a demand may depend on what a pair has at another path, its `anchor`.

`present: true` at `/disks/*/serial` demands `serial` in each observed container at `/disks/*`.

What expectations change about the rows: which there are, and their status by types.

All but the last step here work on groups of pairs, before any value is looked at.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow.compute as pc

from pipeline.engine.arrays import Ints, encode_arrow, encode_objects, encode_rows
from pipeline.engine.batch_rules import MARKS, BatchRules
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import (
    MOST_ROWS,
    STATUS,
    by_rule,
    copy_groups,
    count_by_rule,
    require_room,
)
from pipeline.engine.judge.respelling import respelled_side
from pipeline.report.tables import SIDES
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.effects import Effect, EntryOf, Outcome
from pipeline.rules.ruleset import Rule, Ruleset
from pipeline.syntax.patterns import Place, first_use
from pipeline.syntax.pointers import ancestors
from pipeline.syntax.values import TYPE_NAMES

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


_TYPES_OR_ABSENT = (*TYPE_NAMES, None)
_TYPES, _ANCHOR_IS = pl.col("target_type", "observed_type"), pl.col("anchor_is")
_IS_OBJECT = pl.any_horizontal(_TYPES.eq_missing("object"))
_IS_ARRAY = pl.any_horizontal(_TYPES.eq_missing("array"))
_ANCHOR_FITS = (
    (_ANCHOR_IS == "anything")
    | ((_ANCHOR_IS == "there") & pl.any_horizontal(_TYPES.is_not_null()))
    | ((_ANCHOR_IS == "object") & _IS_OBJECT)
    | ((_ANCHOR_IS == "no object") & (_IS_ARRAY | ~_IS_OBJECT))
)


def with_required_rows(
    rows: pl.DataFrame, required: Required, table: LongTable, template: Ints
) -> pl.DataFrame:
    """Adds the paths that an expectation names and the join left out: absent ones, and containers.

    `template` is that of each `group`.
    """
    words = rows["path"].dtype
    lacking = required.demands.with_columns(
        pl.col("path", "anchor", "unless").cast(words, strict=False)
    )
    position, lacking = copy_groups(lacking, "code", required.code)
    group = required.group.take(position)
    lacking = lacking.with_columns(group=group, template=template.astype(np.int32).take(group))
    lacking = lacking.join(rows, ["group", "path"], "anti", maintain_order="left")
    if (lacking["anchor_is"] != "anything").any():
        lacking = _with_types(lacking, table, "anchor").filter(_ANCHOR_FITS).select(lacking.columns)
        is_spared = pl.any_horizontal(_TYPES.is_not_null())
        lacking = _with_types(lacking, table, "unless").filter(~is_spared).select(lacking.columns)
    lacking = lacking.unique(["group", "path"], keep="first", maintain_order=True)
    if lacking.is_empty():
        return rows
    lacking = _with_types(lacking, table, "path")
    lacking = lacking.with_columns(target_slot=NO_VALUE, observed_slot=NO_VALUE)
    marks = MARKS if (lacking["names"] != 0).any() else []
    return _added(rows, lacking.select(*rows.columns, *marks).cast(rows.schema))


def _with_types(rows: pl.DataFrame, table: LongTable, path: str) -> pl.DataFrame:
    """Adds each side's type at the paths of one column."""
    for side in SIDES:
        types = getattr(table, side).select("template", **{path: "path", f"{side}_type": "type"})
        rows = rows.join(types, ["template", path], "left", maintain_order="left")
    return rows


def with_fallback_rows(rows: pl.DataFrame, rules: list[Rule]) -> tuple[pl.DataFrame, list[Rule]]:
    """Whether a target can give a bound depends on its value, which a group does not share.

    So such a row is doubled, under the rule that holds `otherwise`, and `without_unfit_rows` drops
    one of the two. The rules are doubled as well: the fallbacks are the second half.
    """
    if not any(rule.otherwise for rule in rules):
        return rows, rules
    doubles = rows.filter(by_rule((rule.otherwise for rule in rules), rows))
    rows = _added(rows, doubles.with_columns(pl.col("rule_id") + len(rules)))
    return rows, rules + [rule.otherwise or rule for rule in rules]


def status_under_conditions(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Returns what the observed type alone says; null for a row with no condition."""
    table = pl.Series(
        [rule.condition and rule.condition.status(t) for rule in rules for t in _TYPES_OR_ABSENT],
        dtype=pl.UInt8,
    )
    type_ = rows["observed_type"].to_physical().fill_null(_TYPES_OR_ABSENT.index(None))
    return table.cat.to(STATUS)[rows["rule_id"] * len(_TYPES_OR_ABSENT) + type_]


def without_unfit_rows(
    rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable
) -> tuple[pl.DataFrame, list[Effect]]:
    """Takes the rows of every pair. Keeps a condition where the target gives it its bound."""
    half = len(rules) // 2
    conditions = [rule.condition if rule.otherwise else None for rule in rules[:half]] * 2
    is_kept, effects = np.ones(len(rows), np.bool_), []
    for kind in {type(condition) for condition in conditions if condition}:
        row = np.flatnonzero(by_rule((type(condition) is kind for condition in conditions), rows))
        doubled = rows.select("pair", "rule_id", "target_type", "target_slot")[row]
        value = table.documents.values_of(
            "target", doubled["pair"].to_numpy(), doubled["target_slot"].to_numpy()
        )
        doubled = doubled.with_columns(target_value=value)
        doubled = respelled_side(doubled, "target", [*rules[:half]] * 2)
        fits = doubled.select(kind.target_fits.fill_null(False)).to_series()
        is_kept[row] = fits == (doubled["rule_id"] < half)
        first = doubled["rule_id"] < half
        is_misread = ~fits & doubled["target_type"].eq_missing("string")
        for outcome, is_counted in ((Outcome.APPLIED, fits), (Outcome.DOUBTED, is_misread)):
            counts = count_by_rule(doubled, rules, (first & is_counted).to_numpy())
            effects += _effects(conditions, outcome, counts)
    return rows if is_kept.all() else rows.filter(is_kept), effects


def effects_of(rules: Sequence[Rule], counts: Sequence[int]) -> list[Effect]:
    """A condition that needs the target has applied only once `without_unfit_rows` keeps it."""
    sure = [None if rule.otherwise else rule.condition for rule in rules]
    return [
        *_effects([rule.condition for rule in rules], Outcome.CHOSEN, counts),
        *_effects(sure, Outcome.APPLIED, counts),
    ]


def _effects(
    conditions: Sequence[Condition | None], outcome: Outcome, counts: Sequence[int]
) -> list[Effect]:
    return [
        Effect(EntryOf("expect", condition.field), outcome, count)
        for condition, count in zip(conditions, counts, strict=True)
        if condition and condition.field
    ]


def _added(rows: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([rows, more], how="diagonal").sort("group", maintain_order=True)
