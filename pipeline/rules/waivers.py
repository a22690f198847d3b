"""Waivers, which accept deviations for a reason, and the index that finds those of a device.

A set of waivers or overrides is a bitset: an integer with a bit for each. One label's value then
rules out thousands at once, so the cost hardly grows with their number.

>>> selectors = LabelSelectors([[{"site": ["Oslo"]}], [{"site": ["Oslo"]}, {"model": ["AP"]}], []])
>>> from_bitset(selectors.matching({"site": "Oslo"}))
[0, 2]
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Annotated, Any, NamedTuple, Self

from msgspec import Raw
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from pipeline.rules.values import (
    MAX_FILE_ENTRIES,
    Day,
    Labels,
    Pattern,
    Strict,
    When,
    as_leaf,
    as_written,
    exact_decimal,
    not_null,
)
from pipeline.syntax import pointers

_LabelCondition = Mapping[str, Sequence[str]]
_Leaf = tuple[str | None, str | None]
"""The type and value of one side of a row. An absent path has neither."""

MAX_WAIVER_IDS = 100_000
_MAX_CACHED_LABELS = 1 << 14
_MAX_CACHED_PATHS = 1 << 12
_CONTAINERS: list[tuple[object, _Leaf]] = [
    ({}, ("object", "{}")),
    ([], ("array", "[]")),
    ({"...": None}, ("object", None)),
    (["..."], ("array", None)),
]
"""The last two are YAML's `{...}` and `[...]`: containers whose content has its own pins."""


def to_bitset(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def from_bitset(bits: int) -> list[int]:
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found[::-1]


class LabelSelectors:
    def __init__(self, selectors: Sequence[Sequence[_LabelCondition]]) -> None:
        """Each selector has any number of `when`s, which all have to match."""
        self._all = (1 << len(selectors)) - 1
        by_label = defaultdict[str, list[int]](list)
        self._by_value = defaultdict[tuple[str, str], list[int]](list)
        for number, whens in enumerate(selectors):
            for name in {name for when in whens for name in when}:
                by_label[name].append(number)
                for value in set.intersection(*(set(when[name]) for when in whens if name in when)):
                    self._by_value[name, value].append(number)
        self._indifferent = {name: self._all ^ to_bitset(using) for name, using in by_label.items()}
        self._cached_accepting = lru_cache(_MAX_CACHED_LABELS)(self._accepting)

    @property
    def need_labels(self) -> bool:
        return bool(self._indifferent)

    def matching(self, labels: Mapping[str, str]) -> int:
        found = self._all
        for name, indifferent in self._indifferent.items():
            found &= self._cached_accepting(name, labels[name]) if name in labels else indifferent
        return found

    def _accepting(self, name: str, value: str) -> int:
        return self._indifferent[name] | to_bitset(self._by_value.get((name, value), ()))


def _parse_id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected a string or an integer; put the id in quotes")
    return as_written(value)


def _parse_reason(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("say why the deviation is accepted")
    return as_written(value) if type(value) is not bool and isinstance(value, int) else value


def _check_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"a path starts with /; did you mean {pointers.from_dots(text)}?")
    return text


def _parse_pin(value: object) -> object:
    """Validates a pinned value. NaN and infinities stay text, as the rules are hashed as JSON."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return exact_decimal(value) if Decimal(value).is_finite() else Raw(str(Decimal(value)))
    if isinstance(value, str | bool | Raw | None) or any(value == one for one, _ in _CONTAINERS):
        return value
    raise ValueError("expected one value; give what lies in an object or array by its own path")


def _pin_as_leaf(pinned: Any) -> _Leaf:
    if isinstance(pinned, dict | list):
        return next(leaf for container, leaf in _CONTAINERS if pinned == container)
    return ("number", bytes(pinned).decode()) if isinstance(pinned, Raw) else as_leaf(pinned)


_Id = Annotated[str, BeforeValidator(_parse_id), WithJsonSchema({"type": ["string", "integer"]})]
_Reason = Annotated[
    str,
    Field(max_length=1000),
    BeforeValidator(_parse_reason),
    WithJsonSchema({"type": ["string", "integer"], "minLength": 1, "maxLength": 1000}),
]
_Path = Annotated[str, AfterValidator(_check_path)]


class Waiver(Strict):
    """Rows that would deviate do not, if all that is given here matches."""

    fields: list[Pattern] | None = Field(default=None, min_length=1, max_length=MAX_FILE_ENTRIES)
    observed: dict[_Path, Annotated[Any, BeforeValidator(_parse_pin)]] | None = Field(
        default=None, min_length=1, description="Paths that are waived while they have this value."
    )
    absent: list[_Path] | None = Field(
        default=None, min_length=1, description="Paths that are waived while they are missing."
    )
    when: When | None = None
    ids: list[_Id] | None = Field(default=None, min_length=1, max_length=MAX_WAIVER_IDS)
    start: Day | None = Field(default=None, alias="from", description="Its first run date.")
    until: Day | None = Field(default=None, description="Its last run date.")
    reason: _Reason = Field(description="Shown in the report.")

    _is_not_null = field_validator(
        "fields", "observed", "absent", "when", "ids", "until", mode="before"
    )(not_null)

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.is_pinned:
            if self.fields:
                raise ValueError("observed and absent name their own paths, so give no fields")
        elif not (self.fields or self.when or self.ids):
            raise ValueError("give at least one of fields, when and ids")
        elif not self.until:
            raise ValueError("give until, or pin the waiver with observed or absent")
        if self.start and self.until and self.start > self.until:
            raise ValueError("from is later than until")
        return self

    @property
    def is_pinned(self) -> bool:
        return bool(self.observed or self.absent)

    def is_in_force(self, run_date: date) -> bool:
        return (self.start or run_date) <= run_date <= (self.until or run_date)

    def pins(self) -> Iterator[tuple[str, _Leaf]]:
        """Yields each pinned path with the leaf that is accepted there."""
        yield from ((path, _pin_as_leaf(value)) for path, value in (self.observed or {}).items())
        yield from ((path, (None, None)) for path in self.absent or ())


class WaiverEntry(NamedTuple):
    origin: str
    """The waiver's origin, such as `overrides[2].waivers[0]`."""
    waiver: Waiver
    whens: tuple[Mapping[str, list[str]], ...]
    """The waiver's own `when`, and that of the override that contains it."""


class Waivers:
    """All the waivers of a run, numbered. The methods return sets of them as bitsets."""

    def __init__(self, entries: Sequence[WaiverEntry]) -> None:
        self.entries = entries
        self._selectors = LabelSelectors([entry.whens for entry in entries])
        self.need_labels = self._selectors.need_labels
        self._by_id, self._by_field = defaultdict[str, list[int]](list), defaultdict[str, int](int)
        self.pinned: dict[str, dict[int, list[_Leaf]]] = {}
        """What is accepted at each path, by the number of the waiver."""
        for number, (_, waiver, _) in enumerate(entries):
            for doc_id in waiver.ids or ():
                self._by_id[doc_id].append(number)
            for pattern in waiver.fields or ():
                self._by_field[pattern] |= 1 << number
            for path, leaf in waiver.pins():
                self.pinned.setdefault(path, {}).setdefault(number, []).append(leaf)
        self.open_ended = [origin for origin, waiver, _ in entries if not waiver.until]
        """The origins of waivers with no `until`. Only they may move a target, as a move lasts."""
        self._for_any_id = self._where(lambda waiver: not waiver.ids)
        self._for_any_field = self._where(lambda waiver: not (waiver.fields or waiver.is_pinned))
        self.in_force = cache(lambda day: self._where(lambda waiver: waiver.is_in_force(day)))
        self.pinned_at = lru_cache(_MAX_CACHED_PATHS)(lambda at: to_bitset(self.pinned.get(at, ())))

    def lists(self, doc_id: str) -> bool:
        return doc_id in self._by_id

    def matching_document(self, doc_id: str | None, labels: Labels) -> int:
        """Returns the waivers of a document, on any date. None stands for an unlisted id."""
        by_id = 0 if doc_id is None else to_bitset(self._by_id.get(doc_id, ()))
        return (self._for_any_id | by_id) & self._selectors.matching(dict(labels))

    def matching_path(self, patterns: Iterable[str]) -> int:
        """Returns the waivers that cover any value at a path that these patterns match."""
        by_pattern = (self._by_field.get(pattern, 0) for pattern in patterns)
        return reduce(or_, by_pattern, self._for_any_field)

    def pins_at(self, path: str, among: int) -> Iterator[tuple[int, _Leaf]]:
        """Yields the number and the accepted leaf of each waiver in `among` that pins a path."""
        for number in from_bitset(among & self.pinned_at(path)):
            yield from ((number, leaf) for leaf in self.pinned[path][number])

    def _where(self, test: Callable[[Waiver], bool]) -> int:
        return to_bitset(number for number, entry in enumerate(self.entries) if test(entry.waiver))
