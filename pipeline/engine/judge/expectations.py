"""Adds the rows that expectations require, and sets the status that their types alone decide.

A pattern with no wildcard mostly requires just its own path. But where case folding names the
elements of `/services`, `/services/Telnet` requires `/services/telnet`, unless a pair has an object
there, whose keys stay exact. And `/users/root/ssh` also requires `/users/root~#2/ssh` of a pair
with a second root. So a requirement may depend on what a pair has at another path, its `anchor`.

`present: true` at `/disks/*/serial` requires `serial` in each observed container at `/disks/*`.

Only `resolve_fallbacks` looks at values. All else works on groups of pairs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow.compute as pc

from pipeline.engine.arrays import Ints, encode_arrow, encode_objects, encode_rows
from pipeline.engine.batch_rules import NAME_BITS, BatchRules
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import (
    MAX_BATCH_ROWS,
    STATUS,
    check_size,
    copy_groups,
    count_by_rule,
    flag_by_rule,
)
from pipeline.engine.judge.respelling import respell_side
from pipeline.report.tables import SIDES
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.effects import Effect, OptionEntry, Outcome
from pipeline.rules.ruleset import Rule, Ruleset
from pipeline.syntax.patterns import Place, strip_repeats
from pipeline.syntax.pointers import ancestors
from pipeline.syntax.values import TYPE_NAMES

_Repeats = Mapping[str, Sequence[str]]
"""The paths with a repeated name, by the path of its first use: `/u/root` has `/u/root~#2`."""
_SCHEMA = {
    "code": pl.Int32,
    "path": pl.String,
    "names": pl.UInt64,
    "folded": pl.UInt64,
    "anchor": pl.String,
    "anchor_is": pl.String,
    "unless": pl.String,
}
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


class _Requirement(NamedTuple):
    place: Place
    anchor: str = ""
    anchor_is: Literal["anything", "there", "object", "no object"] = "anything"
    unless: str = ""
    """The requirement does not hold for a pair that has this path."""


class RequiredPaths(NamedTuple):
    group: Ints
    code: Ints
    """For each entry of `group`, the code of a list of requirements. A group may have several."""
    requirements: pl.DataFrame
    """The requirements of all the lists, sorted by `code`."""


class _RequirementLists(NamedTuple):
    """Like `RequiredPaths`, with the requirements still in Python lists."""

    group: Ints
    code: Ints
    requirements: list[list[_Requirement]]


def find_required_paths(table: LongTable, rules: BatchRules) -> RequiredPaths | None:
    if not (rules.book.parents.patterns or rules.count_required_rows()):
        return None
    repeats = defaultdict[str, list[str]](list)
    for element in table.paths.filter(pc.match_substring(table.paths, "~#")).to_pylist():
        if strip_repeats(element) != element:
            repeats[strip_repeats(element)].append(element)
    members = _required_members(table, rules, repeats)
    literal = _required_literals(table, rules, repeats)
    code = np.concatenate([members.code, literal.code + len(members.requirements)])
    lists = members.requirements + literal.requirements
    check_size(np.take(list(map(len, lists)), code).sum(), MAX_BATCH_ROWS, len(rules.of_pair))
    rows = [
        (number, *item.place[:3], *item[1:])
        for number, requirements in enumerate(lists)
        for item in requirements
    ]
    group = np.concatenate([members.group, literal.group])
    return RequiredPaths(group, code, pl.DataFrame(rows, _SCHEMA, orient="row")) if rows else None


def _required_members(table: LongTable, rules: BatchRules, repeats: _Repeats) -> _RequirementLists:
    """Returns a list of requirements for each distinct observed container that needs members."""
    empty = _RequirementLists(np.empty(0, np.int32), np.empty(0, np.int32), [])
    if not rules.book.parents.patterns:
        return empty
    _, template, ruleset = rules.group_pairs(table.template_of_pair)
    parents = table.observed.filter(pl.col("type").is_in(["object", "array"]))
    parents = parents.select("template", "path", is_array=pl.col("type") == "array")
    parents = table.with_name_bits(parents).with_columns(pl.col("path").to_physical())
    group, parents = copy_groups(parents, "template", template)
    if parents.is_empty():
        return empty
    ruleset = ruleset.take(group)
    answer, keys = rules.look_up(Ruleset.required_keys, ruleset, parents, table.paths)
    row = np.flatnonzero(np.array(list(map(bool, keys))).take(answer))
    if not len(row):
        return empty
    columns = (encode_arrow(column.to_arrow())[0] for column in parents[row])
    code, example = encode_rows(ruleset[row], *columns)
    example = row.take(example)
    numbers, parents = ruleset[example].tolist(), parents[example]
    places = rules.places_of(numbers, parents, table.paths)
    cases = zip(numbers, places, parents["is_array"], answer[example], strict=True)
    requirements = [
        [
            item
            for key in keys[code_of_keys]
            for item in _require_member(rules, number, place, is_array, key, repeats)
        ]
        for number, place, is_array, code_of_keys in cases
    ]
    return _RequirementLists(group.take(row), code, requirements)


def _require_member(
    rules: BatchRules, ruleset: int, parent: Place, is_array: bool, key: str, repeats: _Repeats
) -> Iterator[_Requirement]:
    written = parent.below(key)
    if not (is_array and (naming := rules.naming(rules.rulesets[ruleset].file_ruleset, parent))):
        yield _Requirement(written)
        return
    element = parent.element(naming.respelled(key), naming.folds)
    for repeat in repeats.get(strip_repeats(element.path), ()):
        if repeat.startswith(f"{element.path}~#"):
            yield _Requirement(element._replace(path=repeat), repeat, "there")
    if element.path == written.path:
        yield _Requirement(element)
    else:
        yield _Requirement(element, unless=written.path)
        yield _Requirement(element._replace(path=written.path), written.path, "there")


def _required_literals(table: LongTable, rules: BatchRules, repeats: _Repeats) -> _RequirementLists:
    """Returns a list of requirements for each distinct ruleset: its paths with no wildcard."""
    rulesets = [ruleset.file_ruleset for ruleset in rules.rulesets]
    keys = [(ruleset.required_paths, ruleset.naming_options()) for ruleset in rulesets]
    code_of_ruleset, distinct = encode_objects(keys)
    examples = dict(zip(keys, rulesets, strict=True))
    requirements = [
        [
            item
            for path in sorted(examples[key].required_paths)
            for item in _require_path(path, rules.book.place(examples[key], path), repeats)
        ]
        for key in distinct
    ]
    _, _, ruleset = rules.group_pairs(table.template_of_pair)
    group = np.arange(len(ruleset), dtype=np.int32)
    return _RequirementLists(group, code_of_ruleset.take(ruleset), requirements)


def _require_path(written: str, place: Place, repeats: _Repeats) -> Iterator[_Requirement]:
    if place.path == written:
        yield _Requirement(place)
    else:
        array = next(above for above in ancestors(place.path) if written.startswith(f"{above}/"))
        # A rewrite may change a name that it has made, so the pattern may be right as it stands.
        element = "/".join(written.split("/")[: array.count("/") + 2])
        yield _Requirement(place, array, "no object", unless=element)
        yield _Requirement(place._replace(path=written), element, "there")
        yield _Requirement(Place(written), array, "object")
    for first in (place.path, *ancestors(place.path)) if repeats else ():
        for element in repeats.get(first, ()):
            path = element + place.path.removeprefix(first)
            yield _Requirement(place._replace(path=path), element, "there")


def with_required_rows(
    rows: pl.DataFrame, required: RequiredPaths, table: LongTable, template: Ints
) -> pl.DataFrame:
    """Adds the paths that an expectation names and the join left out: absent ones, and containers.

    `template` has the template of each `group`.
    """
    path_enum = rows["path"].dtype
    lacking = required.requirements.with_columns(
        pl.col("path", "anchor", "unless").cast(path_enum, strict=False)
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
    name_bits = NAME_BITS if (lacking["names"] != 0).any() else []
    return _append_rows(rows, lacking.select(*rows.columns, *name_bits).cast(rows.schema))


def _with_types(rows: pl.DataFrame, table: LongTable, path: str) -> pl.DataFrame:
    """Adds each side's type at the paths of one column."""
    for side in SIDES:
        types = getattr(table, side).select("template", **{path: "path", f"{side}_type": "type"})
        rows = rows.join(types, ["template", path], "left", maintain_order="left")
    return rows


def with_fallback_rows(rows: pl.DataFrame, rules: list[Rule]) -> tuple[pl.DataFrame, list[Rule]]:
    """Doubles each row whose condition takes a bound from the target, the copy under `otherwise`.

    Whether a target gives a bound depends on its value, which a group does not share. So
    `resolve_fallbacks` later drops one of the two rows. The rules are doubled as well: the
    fallbacks are the second half.
    """
    if not any(rule.otherwise for rule in rules):
        return rows, rules
    doubles = rows.filter(flag_by_rule((rule.otherwise for rule in rules), rows))
    rows = _append_rows(rows, doubles.with_columns(pl.col("rule_id") + len(rules)))
    return rows, rules + [rule.otherwise or rule for rule in rules]


def status_under_conditions(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Returns the status that the observed type alone decides; null for a row with no condition."""
    table = pl.Series(
        [rule.condition and rule.condition.status(t) for rule in rules for t in _TYPES_OR_ABSENT],
        dtype=pl.UInt8,
    )
    type_ = rows["observed_type"].to_physical().fill_null(_TYPES_OR_ABSENT.index(None))
    return table.cat.to(STATUS)[rows["rule_id"] * len(_TYPES_OR_ABSENT) + type_]


def resolve_fallbacks(
    rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable
) -> tuple[pl.DataFrame, list[Effect]]:
    """Keeps one of each two doubled rows: the condition's, if the pair's target gives a bound."""
    half = len(rules) // 2
    conditions = [rule.condition if rule.otherwise else None for rule in rules[:half]] * 2
    is_kept, effects = np.ones(len(rows), np.bool_), []
    for kind in {type(condition) for condition in conditions if condition}:
        row = np.flatnonzero(
            flag_by_rule((type(condition) is kind for condition in conditions), rows)
        )
        doubled = rows.select("pair", "rule_id", "target_type", "target_slot")[row]
        pair, slot = doubled["pair"].to_numpy(), doubled["target_slot"].to_numpy()
        doubled = doubled.with_columns(target_value=table.documents.values_of("target", pair, slot))
        doubled = respell_side(doubled, "target", [*rules[:half]] * 2)
        fits = doubled.select(kind.target_fits.fill_null(False)).to_series()
        is_original = doubled["rule_id"] < half
        is_kept[row] = fits == is_original
        is_misread = ~fits & doubled["target_type"].eq_missing("string")
        for outcome, is_counted in ((Outcome.APPLIED, fits), (Outcome.DOUBTED, is_misread)):
            counts = count_by_rule(doubled, rules, (is_original & is_counted).to_numpy())
            effects += _condition_effects(conditions, outcome, counts)
    return rows if is_kept.all() else rows.filter(is_kept), effects


def count_conditions(rules: Sequence[Rule], counts: Sequence[int]) -> list[Effect]:
    """Counts the conditions. `resolve_fallbacks` counts where those with a fallback applied."""
    without_fallback = [None if rule.otherwise else rule.condition for rule in rules]
    return [
        *_condition_effects([rule.condition for rule in rules], Outcome.CHOSEN, counts),
        *_condition_effects(without_fallback, Outcome.APPLIED, counts),
    ]


def _condition_effects(
    conditions: Sequence[Condition | None], outcome: Outcome, counts: Sequence[int]
) -> list[Effect]:
    return [
        Effect(OptionEntry("expect", condition.field), outcome, count)
        for condition, count in zip(conditions, counts, strict=True)
        if condition and condition.field
    ]


def _append_rows(rows: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([rows, more], how="diagonal").sort("group", maintain_order=True)
