"""Gives the untyped cells of CSV files the types that the other side or the rules suggest.

>>> [_convert_cell(cell, "number", ".,") for cell in ("4,10", "+007", ".5", "1.234,5")]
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
from pipeline.syntax.json_text import LOSSLESS_DECODER
from pipeline.syntax.patterns import Place
from pipeline.syntax.pointers import escape

_NUMBER = re.compile(r"(?:\+|(-))?(?=[.,]?[0-9])0*([0-9]*)(?:([.,])([0-9]*))?([eE][+-]?[0-9]+)?")
_TYPES = {Raw: ("number",), bool: ("boolean",)}
_CACHE_SIZE = 1 << 14


class _CellTypes(NamedTuple):
    """What the rules say of the cells at one path."""

    path: str
    by_condition: Collection[str] | None
    """The types that a condition takes. Under a condition, the other side does not count."""
    by_rules: Collection[str]
    """The types to try where the other side has no type either."""


def with_typed_cells(pairs: pa.Table, rules: BatchRules) -> list[pa.ChunkedArray]:
    """Returns the targets and the observed documents, with their cells typed."""
    sides, columns = [pairs[side] for side in SIDES], [pairs[f"{side}_cells"] for side in SIDES]
    if all(column.null_count == len(pairs) for column in columns):
        return sides

    @cache
    def types_at(number: int, above: str, key: str) -> _CellTypes:
        path, ruleset = f"{above}/{escape(key)}", rules.rulesets[number]
        rule = ruleset.rule(found := rules.find(Place(path)))
        types = ["number"] if ruleset.tolerances(found.here) else []
        types += [as_leaf(rule.default.value)[0]] if rule.default else []
        return _CellTypes(path, rule.condition.cell_types if rule.condition else None, types)

    texts = [side.to_pylist() for side in sides]
    rules_give_types = [
        any(layer.tolerances or layer.expectations or layer.defaults for layer in ruleset.layers)
        for ruleset in rules.rulesets
    ]
    parse_cached = lru_cache(maxsize=64)(_parse)
    both_marks = zip(*(column.to_pylist() for column in columns), strict=True)
    for pair, (number, marks) in enumerate(zip(rules.of_pair.tolist(), both_marks, strict=True)):
        has_typed_side = not all(marks) and texts[0][pair] != b"{}"
        if not (any(marks) and (has_typed_side or rules_give_types[number])):
            continue
        documents = [(_parse if marks[n] else parse_cached)(texts[n][pair]) for n in (0, 1)]
        key_rules = rules.key_rules_of(number)
        for own, other in ((0, 1), (1, 0)):
            typer = _CellTyper(types_at, number, marks[own], is_other_typed=not marks[other])
            if marks[own] and typer.retype(documents[own], documents[other], "", key_rules):
                texts[own][pair] = msgspec.json.encode(documents[own])
    return [
        side if column.null_count == len(pairs) else pa.chunked_array([text], pa.large_binary())
        for side, column, text in zip(sides, columns, texts, strict=True)
    ]


def _parse(text: bytes) -> Any:
    try:
        return LOSSLESS_DECODER.decode(text.decode())
    except RecursionError:
        # The explode rejects it.
        return {}


class _CellTyper(NamedTuple):
    types_at: Callable[[int, str, str], _CellTypes]
    ruleset: int
    decimal_marks: str
    is_other_typed: bool

    def retype(self, cells: dict[str, Any], other: Any, path: str, at: PathRules | None) -> bool:
        """Types the cells in place, and returns whether any changed. `at` rewrites the keys."""
        types_at, ruleset, decimal_marks, is_other_typed = self
        others, has_changed = other if type(other) is dict else {}, False
        if at:
            others = {at.new_key(key): value for key, value in others.items()}
        for written, cell in cells.items():
            key = at.new_key(written) if at else written
            below, types, by_rules = types_at(ruleset, path, key)
            if type(cell) is dict:
                has_changed |= self.retype(cell, others.get(key), below, at and at.member(key))
            elif type(cell) is str:
                if types is None:
                    kind = type(others.get(key))
                    types = () if kind is str and is_other_typed else _TYPES.get(kind, by_rules)
                for type_ in types:
                    if (typed := _convert_cell(cell, type_, decimal_marks)) is not None:
                        cells[written], has_changed = Raw(typed), True
        return has_changed


@lru_cache(_CACHE_SIZE)
def _convert_cell(cell: str, type_: str, decimal_marks: str) -> bytes | None:
    """Returns the cell as JSON of that type, if it can be read as one."""
    if type_ == "boolean" and cell.lower() in ("true", "false"):
        return cell.lower().encode()
    if type_ == "number" and (parts := _NUMBER.fullmatch(cell)):
        sign, whole, mark, fraction, exponent = parts.groups("")
        if mark in decimal_marks:
            return f"{sign}{whole or 0}{fraction and '.'}{fraction}{exponent}".encode()
    return None
