"""Waivers: deviations that are accepted for a reason, until a date."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from functools import cache, reduce
from operator import or_
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from pipeline.rules.selectors import Selectors, as_set
from pipeline.rules.values import (
    FILE_ENTRIES,
    Day,
    Labels,
    Pattern,
    Strict,
    When,
    as_written,
    not_null,
)

_MOST_IDS = 100_000


def _id(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected a string or an integer; put the id in quotes")
    return as_written(value)


def _reason(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("say why the deviation is accepted")
    return as_written(value) if type(value) is not bool and isinstance(value, int) else value


_Id = Annotated[str, BeforeValidator(_id), WithJsonSchema({"type": ["string", "integer"]})]
_Reason = Annotated[
    str,
    Field(max_length=1000),
    BeforeValidator(_reason),
    WithJsonSchema({"type": ["string", "integer"], "minLength": 1, "maxLength": 1000}),
]


class Waiver(Strict):
    """Rows that would deviate do not, if all that is given here matches."""

    fields: list[Pattern] | None = Field(default=None, min_length=1, max_length=FILE_ENTRIES)
    when: When | None = None
    ids: list[_Id] | None = Field(default=None, min_length=1, max_length=_MOST_IDS)
    start: Day | None = Field(default=None, alias="from", description="Its first run date.")
    until: Day = Field(description="Its last run date.")
    reason: _Reason = Field(description="Shown in the report.")

    _is_not_null = field_validator("fields", "when", "ids", mode="before")(not_null)

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if not (self.fields or self.when or self.ids):
            raise ValueError("give at least one of fields, when and ids")
        if self.start and self.start > self.until:
            raise ValueError("from is later than until")
        return self

    def is_in_force(self, run_date: date) -> bool:
        return (self.start or run_date) <= run_date <= self.until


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
        for number, (_, waiver, _) in enumerate(placed):
            for doc_id in waiver.ids or ():
                self._by_id[doc_id].append(number)
            for pattern in waiver.fields or ():
                self._by_field[pattern] |= 1 << number
        self._for_any_id = self._those(lambda waiver: not waiver.ids)
        self._for_any_field = self._those(lambda waiver: not waiver.fields)
        self.in_force = cache(lambda day: self._those(lambda waiver: waiver.is_in_force(day)))

    def lists(self, doc_id: str) -> bool:
        return doc_id in self._by_id

    def of_document(self, doc_id: str | None, labels: Labels) -> int:
        """Those that match a document, whatever the date. None is for any id that none lists."""
        by_id = 0 if doc_id is None else as_set(self._by_id.get(doc_id, ()))
        return (self._for_any_id | by_id) & self._selectors.matching(dict(labels))

    def of_path(self, patterns: Iterable[str]) -> int:
        """Those that cover a path which these patterns match."""
        return reduce(
            or_, (self._by_field.get(pattern, 0) for pattern in patterns), self._for_any_field
        )

    def last(self, waivers: int) -> PlacedWaiver | None:
        return self.placed[waivers.bit_length() - 1] if waivers else None

    def _those(self, test: Callable[[Waiver], bool]) -> int:
        return as_set(number for number, entry in enumerate(self.placed) if test(entry.waiver))
