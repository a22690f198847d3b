"""A layout's pointers, parsed and with their defaults, as they apply to one feed."""

from collections.abc import Iterator
from typing import NamedTuple

from pipeline.read.layout import Feed, Layout, has_ids_from_path, id_parts
from pipeline.read.records import raw
from pipeline.read.records.flat import columns_of
from pipeline.read.records.raw import Members
from pipeline.report.tables import SIDES
from pipeline.rules.options import Policy
from pipeline.syntax import pointers
from pipeline.syntax.pointers import Pointer

_OPTION_FIELDS = frozenset(Policy.model_fields) | {"overrides", "not_secret"}
"""The fields read as a record's options. One that only a rules file may have makes a reject."""

_FEEDS: tuple[Feed, ...] = ("target", "observed")


class WantedFields(NamedTuple):
    """The top-level fields, or the columns, that a run looks at."""

    sides: tuple[str, ...]
    """The fields that are a whole side."""
    others: frozenset[str] | None
    """The fields that hold an id, a label or options, or have a side within. None is all fields."""
    nest: str | None = None
    """The separator of `--nest`. The names above are those after it has been applied."""
    ids: frozenset[str] = frozenset()
    """The names that a column with the id may have."""

    def has(self, name: str) -> bool:
        top = name.partition(self.nest)[0] if self.nest else name
        return self.others is None or top in self.others or top in self.sides


class FeedPointers:
    """Where one feed's records have their id, sides and labels.

    A missing pointer means that the preset or the path decides, or that the record is the document.
    """

    def __init__(self, layout: Layout, feed: Feed) -> None:
        self.id = _id_of(layout, feed)
        """A pointer for each part of the id."""
        self.is_id_given = bool(layout.id_at or (feed == "target" and layout.target_id_at))
        self.id_flag = "--target-id-at" if feed == "target" else "--id-at"
        self._id_names = [f"the id at {pointers.to_text(part)}" for part in self.id]
        given = {"target": layout.target_at, "observed": layout.observed_at}
        is_plain_pair = feed == "pairs" and not layout.preset
        self.sides = {
            side: _parse(given[side], default=f"/{side}" if is_plain_pair else None)
            for side in (SIDES if feed == "pairs" else [feed])
        }
        self.labels = [(name, pointers.parse(at)) for name, at in sorted(layout.labels.items())]
        target_key, latest_by = _parse(layout.target_key), _parse(layout.latest_by)
        self._bookkeeping = [at for at in (*self.id, target_key, latest_by) if at]
        documents = [side for side in _FEEDS if given[side] is None]
        taken = [*(at for side in documents for at in _id_of(layout, side)), target_key, latest_by]
        has_documents = documents and feed != "pairs" and not layout.preset
        self.removed_fields = list(dict.fromkeys(filter(None, taken))) if has_documents else []
        """The fields removed from a record that is the document, and from the other feed's too."""
        self.target_key = None if feed == "target" else target_key
        self.latest_by = None if feed == "target" else latest_by
        self.has_key_or_rank = (self.target_key, self.latest_by) != (None, None)
        pointed_at = [*self.sides.values(), *self._bookkeeping, *(at for _, at in self.labels)]
        data = {at[0] for at in pointed_at if at}
        self.options = _OPTION_FIELDS - data if feed == "pairs" else frozenset()
        """The fields read as options. One that a pointer leads into, as `/defaults`, is data."""
        self.is_document = not layout.preset and None in self.sides.values()
        """Whether a record is itself the document."""
        wanted = WantedFields((), None) if layout.preset else self._wanted()
        self.wanted = wanted._replace(nest=layout.nest, ids=columns_of(self.id, layout.nest))

    def id_in(self, members: Members) -> str | None:
        """Returns a record's id. Of an id in several parts, a part that is missing is empty."""
        if len(self.id) == 1:
            return raw.id_text(raw.at(members, self.id[0]), self._id_names[0])
        values = [raw.at(members, part) for part in self.id]
        if all(map(raw.is_absent, values)):
            return None
        parts = (
            "" if raw.is_absent(value) else raw.id_text(value, name) or ""
            for value, name in zip(values, self._id_names, strict=True)
        )
        return raw.require_short("/".join(parts), "the id")

    def has_id(self, members: Members) -> bool:
        return not all(raw.is_absent(raw.at(members, part)) for part in self.id)

    def labels_in(self, members: Members) -> Iterator[tuple[str, str]]:
        for name, pointer in self.labels:
            value = raw.at(members, pointer)
            if value is not None and not raw.is_absent(value):
                yield name, raw.label_text(value)

    def _wanted(self) -> WantedFields:
        sides = [at for at in self.sides.values() if at]
        inner = [at for at in sides if len(at) > 1]
        others = [*self._bookkeeping, *(at for _, at in self.labels), *inner]
        if len(sides) < len(self.sides) or () in others:
            return WantedFields((), None)
        whole = tuple(at[0] for at in sides if len(at) == 1)
        return WantedFields(whole, frozenset(at[0] for at in others) | self.options)


def _id_of(layout: Layout, feed: Feed) -> list[Pointer]:
    if has_ids_from_path(layout, feed):
        return []
    given = [layout.target_id_at] if feed == "target" and layout.target_id_at else id_parts(layout)
    return list(map(pointers.parse, given or ([] if layout.preset else ["/doc_id"])))


def _parse(pointer: str | None, default: str | None = None) -> Pointer | None:
    chosen = default if pointer is None else pointer
    return None if chosen is None else pointers.parse(chosen)
