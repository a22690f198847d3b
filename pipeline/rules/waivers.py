"""Which of many overrides or waivers are for a device, at a cost that hardly grows with them.

A set of them is an integer, with a bit for each. A label's value then rules out thousands at once.

>>> selectors = Selectors([[{"site": ["Oslo"]}], [{"site": ["Oslo"]}, {"model": ["AP"]}], []])
>>> members(selectors.matching({"site": "Oslo"}))
[0, 2]

Waivers: deviations that are accepted for a reason, until a date or while a value stays.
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
    FILE_ENTRIES,
    Day,
    Labels,
    Pattern,
    Strict,
    When,
    as_leaf,
    as_written,
    exact,
    not_null,
)
from pipeline.syntax import pointers

LabelSelector = Mapping[str, Sequence[str]]

_VALUES_REMEMBERED = 1 << 14


def as_set(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def members(bits: int) -> list[int]:
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found[::-1]


class Selectors:
    def __init__(self, selectors: Sequence[Sequence[LabelSelector]]) -> None:
        """Each selector has any number of `when`s, which all have to match."""
        self._all = (1 << len(selectors)) - 1
        naming = defaultdict[str, list[int]](list)
        self._by_value = defaultdict[tuple[str, str], list[int]](list)
        for number, whens in enumerate(selectors):
            for name in {name for when in whens for name in when}:
                naming[name].append(number)
                for value in set.intersection(*(set(when[name]) for when in whens if name in when)):
                    self._by_value[name, value].append(number)
        self._indifferent = {name: self._all ^ as_set(found) for name, found in naming.items()}
        self._accepting = lru_cache(_VALUES_REMEMBERED)(self._accept)

    @property
    def need_labels(self) -> bool:
        return bool(self._indifferent)

    def matching(self, labels: Mapping[str, str]) -> int:
        found = self._all
        for name, indifferent in self._indifferent.items():
            found &= self._accepting(name, labels[name]) if name in labels else indifferent
        return found

    def _accept(self, name: str, value: str) -> int:
        return self._indifferent[name] | as_set(self._by_value.get((name, value), ()))


Leaf = tuple[str | None, str | None]
"""A type and a value, as one side of a row has them. A path that is absent has neither."""

MOST_IDS = 100_000
_PATHS_REMEMBERED = 1 << 12
_CONTAINERS: list[tuple[object, Leaf]] = [
    ({}, ("object", "{}")),
    ([], ("array", "[]")),
    ({"...": None}, ("object", None)),
    (["..."], ("array", None)),
]
"""YAML writes the last two `{...}` and `[...]`. Their content has rows, and pins, of its own."""


def _id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected a string or an integer; put the id in quotes")
    return as_written(value)


def _reason(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("say why the deviation is accepted")
    return as_written(value) if type(value) is not bool and isinstance(value, int) else value


def _path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"a path starts with /; did you mean {pointers.from_dots(text)}?")
    return text


def _pinned(value: object) -> object:
    """NaN and the infinities are kept as text, since the rules' hash is taken of JSON."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return exact(value) if Decimal(value).is_finite() else Raw(str(Decimal(value)))
    if isinstance(value, str | bool | Raw | None) or any(value == one for one, _ in _CONTAINERS):
        return value
    raise ValueError("expected one value; give what lies in an object or array by its own path")


def _as_leaf(pinned: Any) -> Leaf:
    if isinstance(pinned, dict | list):
        return next(leaf for container, leaf in _CONTAINERS if pinned == container)
    return ("number", bytes(pinned).decode()) if isinstance(pinned, Raw) else as_leaf(pinned)


_Id = Annotated[str, BeforeValidator(_id), WithJsonSchema({"type": ["string", "integer"]})]
_Reason = Annotated[
    str,
    Field(max_length=1000),
    BeforeValidator(_reason),
    WithJsonSchema({"type": ["string", "integer"], "minLength": 1, "maxLength": 1000}),
]
_Path = Annotated[str, AfterValidator(_path)]


class Waiver(Strict):
    """Rows that would deviate do not, if all that is given here matches."""

    fields: list[Pattern] | None = Field(default=None, min_length=1, max_length=FILE_ENTRIES)
    observed: dict[_Path, Annotated[Any, BeforeValidator(_pinned)]] | None = Field(
        default=None, min_length=1, description="Paths that are waived while they have this value."
    )
    absent: list[_Path] | None = Field(
        default=None, min_length=1, description="Paths that are waived while they are missing."
    )
    when: When | None = None
    ids: list[_Id] | None = Field(default=None, min_length=1, max_length=MOST_IDS)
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

    def pins(self) -> Iterator[tuple[str, Leaf]]:
        """Yields each path with what is accepted there."""
        yield from ((path, _as_leaf(value)) for path, value in (self.observed or {}).items())
        yield from ((path, (None, None)) for path in self.absent or ())


class PlacedWaiver(NamedTuple):
    place: str
    """As `overrides[2].waivers[0]`."""
    waiver: Waiver
    whens: tuple[Mapping[str, list[str]], ...]
    """Its own, and that of the override in which it stands."""


class Waivers:
    """All the waivers of a run, by their number. Sets of them are integers, as in `selectors`."""

    def __init__(self, placed: Sequence[PlacedWaiver]) -> None:
        self.placed = placed
        self._selectors = Selectors([entry.whens for entry in placed])
        self.need_labels = self._selectors.need_labels
        self._by_id, self._by_field = defaultdict[str, list[int]](list), defaultdict[str, int](int)
        self.pinned: dict[str, dict[int, list[Leaf]]] = {}
        """What is accepted at each path, by the number of the waiver."""
        for number, (_, waiver, _) in enumerate(placed):
            for doc_id in waiver.ids or ():
                self._by_id[doc_id].append(number)
            for pattern in waiver.fields or ():
                self._by_field[pattern] |= 1 << number
            for path, leaf in waiver.pins():
                self.pinned.setdefault(path, {}).setdefault(number, []).append(leaf)
        self.with_no_end = [place for place, waiver, _ in placed if not waiver.until]
        """Their places. Only these can move a target, as that would outlast any other."""
        self._for_any_id = self._those(lambda waiver: not waiver.ids)
        self._for_any_field = self._those(lambda waiver: not (waiver.fields or waiver.is_pinned))
        self.in_force = cache(lambda day: self._those(lambda waiver: waiver.is_in_force(day)))
        self.pinned_at = lru_cache(_PATHS_REMEMBERED)(lambda at: as_set(self.pinned.get(at, ())))

    def lists(self, doc_id: str) -> bool:
        return doc_id in self._by_id

    def of_document(self, doc_id: str | None, labels: Labels) -> int:
        """Those that match a document, whatever the date. None is for any id that none lists."""
        by_id = 0 if doc_id is None else as_set(self._by_id.get(doc_id, ()))
        return (self._for_any_id | by_id) & self._selectors.matching(dict(labels))

    def of_path(self, patterns: Iterable[str]) -> int:
        """Those that cover any value at a path which these patterns match."""
        return reduce(
            or_, (self._by_field.get(pattern, 0) for pattern in patterns), self._for_any_field
        )

    def pins_at(self, path: str, among: int) -> Iterator[tuple[int, Leaf]]:
        """Yields what some waivers accept at a path, each with the number of its waiver."""
        for number in members(among & self.pinned_at(path)):
            yield from ((number, leaf) for leaf in self.pinned[path][number])

    def _those(self, test: Callable[[Waiver], bool]) -> int:
        return as_set(number for number, entry in enumerate(self.placed) if test(entry.waiver))
