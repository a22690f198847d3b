"""Waivers: deviations that are accepted for a reason, until a date."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from pipeline.rules.values import (
    FILE_ENTRIES,
    Day,
    Labels,
    Pattern,
    Strict,
    When,
    as_written,
    meets,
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

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if not (self.fields or self.when or self.ids):
            raise ValueError("give at least one of fields, when and ids")
        if self.start and self.start > self.until:
            raise ValueError("from is later than until")
        return self

    def is_in_force(self, run_date: date) -> bool:
        return (self.start or run_date) <= run_date <= self.until

    def covers(self, patterns: frozenset[str]) -> bool:
        """Takes the patterns that match a path."""
        return not self.fields or not patterns.isdisjoint(self.fields)


class PlacedWaiver(NamedTuple):
    place: str
    """As `overrides[2].waivers[0]`."""
    waiver: Waiver
    whens: tuple[Mapping[str, list[str]], ...]
    """Its own, and that of the override in which it stands."""


class Waivers:
    """All the waivers of a run, by their number. They are indexed, so that few have to be tried."""

    def __init__(self, placed: Sequence[PlacedWaiver]) -> None:
        self.placed = placed
        self._by_id: defaultdict[str, list[int]] = defaultdict(list)
        self._by_label: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._for_all: list[int] = []
        for number, (_, waiver, whens) in enumerate(placed):
            if waiver.ids:
                for doc_id in waiver.ids:
                    self._by_id[doc_id].append(number)
            elif whens:
                name, values = next(iter(whens[0].items()))
                for value in values:
                    self._by_label[name, value].append(number)
            else:
                self._for_all.append(number)
        self.need_labels = any(waiver.whens for waiver in placed)

    def lists(self, doc_id: str) -> bool:
        return doc_id in self._by_id

    def of_document(self, doc_id: str | None, labels: Labels) -> tuple[int, ...]:
        """Those that match a document, whatever the date. None is for any id that none lists."""
        found = {*self._for_all, *(n for label in labels for n in self._by_label.get(label, ()))}
        found.update(() if doc_id is None else self._by_id.get(doc_id, ()))
        by_name = dict(labels)
        return tuple(
            number
            for number in sorted(found)
            if all(meets(by_name, when) for when in self.placed[number].whens)
        )

    def reason(
        self, numbers: Sequence[int], patterns: frozenset[str], run_date: date
    ) -> str | None:
        """That of the last of these waivers that covers a path which `patterns` match."""
        for number in reversed(numbers):
            waiver = self.placed[number].waiver
            if waiver.is_in_force(run_date) and waiver.covers(patterns):
                return waiver.reason
        return None
