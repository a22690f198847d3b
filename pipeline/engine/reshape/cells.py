"""Gives the cells of CSV files, which have no types, those that the other side or the rules have.

>>> [_typed(cell, "number", ".,") for cell in ("4,10", "+007", ".5", "1.234,5")]
[b'4.10', b'7', b'0.5', None]
"""

import re
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Raw

from pipeline.engine.batch_rules import BatchRules
from pipeline.report.tables import SIDES
from pipeline.rules.path_rules import PathRules
from pipeline.rules.values import as_leaf
from pipeline.syntax.json_text import WHOLE
from pipeline.syntax.patterns import Place
from pipeline.syntax.pointers import escape

_NUMBER = re.compile(r"(?:\+|(-))?(?=[.,]?[0-9])0*([0-9]*)(?:([.,])([0-9]*))?([eE][+-]?[0-9]+)?")
_TYPES = {Raw: ("number",), bool: ("boolean",)}
_REMEMBERED = 1 << 14


class _Column(NamedTuple):
    """What the rules say of the cells at one path."""

    path: str
    by_condition: Collection[str] | None
    """A condition replaces the comparison, so under one the other side does not count."""
    by_rules: Collection[str]
    """For where the other side has no type either."""


def with_typed_cells(pairs: pa.Table, rules: BatchRules) -> list[pa.ChunkedArray]:
    """Returns the two sides."""
    sides, marks = [pairs[side] for side in SIDES], [pairs[f"{side}_cells"] for side in SIDES]
    if all(column.null_count == len(pairs) for column in marks):
        return sides

    @cache
    def column_at(number: int, above: str, key: str) -> _Column:
        path, ruleset = f"{above}/{escape(key)}", rules.rulesets[number]
        rule = ruleset.rule(found := rules.find(Place(path)))
        types = ["number"] if ruleset.tolerances(found.here) else []
        types += [as_leaf(rule.default.value)[0]] if rule.default else []
        return _Column(path, rule.condition.cell_types if rule.condition else None, types)

    texts = [side.to_pylist() for side in sides]
    rules_give_types = [
        any(layer.tolerances or layer.expectations or layer.defaults for layer in ruleset.layers)
        for ruleset in rules.rulesets
    ]
    shared = lru_cache(maxsize=64)(_parsed)
    both_marks = zip(*(column.to_pylist() for column in marks), strict=True)
    for pair, (number, of_sides) in enumerate(zip(rules.of_pair.tolist(), both_marks, strict=True)):
        has_typed_side = not all(of_sides) and texts[0][pair] != b"{}"
        if not (any(of_sides) and (has_typed_side or rules_give_types[number])):
            continue
        documents = [(_parsed if of_sides[n] else shared)(texts[n][pair]) for n in (0, 1)]
        for own, other in ((0, 1), (1, 0)):
            walk = _Walk(column_at, number, of_sides[own], is_other_typed=not of_sides[other])
            if of_sides[own] and walk.retype(
                documents[own], documents[other], "", rules.of_keys(number)
            ):
                texts[own][pair] = msgspec.json.encode(documents[own])
    return [
        side if column.null_count == len(pairs) else pa.chunked_array([text], pa.large_binary())
        for side, column, text in zip(sides, marks, texts, strict=True)
    ]


def _parsed(text: bytes) -> Any:
    try:
        return WHOLE.decode(text.decode())
    except RecursionError:
        # The explode rejects it.
        return {}


class _Walk(NamedTuple):
    column_at: Callable[[int, str, str], _Column]
    ruleset: int
    marks: str
    is_other_typed: bool

    def retype(self, cells: dict[str, Any], other: Any, path: str, at: PathRules | None) -> bool:
        """Returns whether any cell has changed. `at` is given where keys may be rewritten."""
        column_at, ruleset, marks, is_other_typed = self
        others, has_changed = other if type(other) is dict else {}, False
        if at:
            others = {at.new_key(key): value for key, value in others.items()}
        for written, cell in cells.items():
            key = at.new_key(written) if at else written
            below, types, by_rules = column_at(ruleset, path, key)
            if type(cell) is dict:
                has_changed |= self.retype(cell, others.get(key), below, at and at.member(key))
            elif type(cell) is str:
                if types is None:
                    kind = type(others.get(key))
                    types = () if kind is str and is_other_typed else _TYPES.get(kind, by_rules)
                for type_ in types:
                    if (typed := _typed(cell, type_, marks)) is not None:
                        cells[written], has_changed = Raw(typed), True
        return has_changed


@lru_cache(_REMEMBERED)
def _typed(cell: str, type_: str, decimal_marks: str) -> bytes | None:
    """Returns the cell as JSON of that type, if it can be read as one."""
    if type_ == "boolean" and cell.lower() in ("true", "false"):
        return cell.lower().encode()
    if type_ == "number" and (parts := _NUMBER.fullmatch(cell)):
        sign, whole, mark, fraction, exponent = parts.groups("")
        if mark in decimal_marks:
            return f"{sign}{whole or 0}{fraction and '.'}{fraction}{exponent}".encode()
    return None
