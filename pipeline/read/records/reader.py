"""Picks the id, the sides, the options and the labels out of a record."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.read.layout import (
    NO_RANK,
    RANK_KINDS,
    Feed,
    Layout,
    Rank,
    id_parts,
    oldest_allowed,
    rank_of,
)
from pipeline.read.outcomes import FeedTally
from pipeline.read.records import raw
from pipeline.read.records.addresses import FeedPointers
from pipeline.read.records.flat import CsvColumns, mask_unless_a_name, nest_entries
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.presets.preset import Preset, Refusals, Twin, split_into_twins
from pipeline.read.records.raw import EMPTY_OBJECT, Entries, Members, Value
from pipeline.report.tables import SIDES
from pipeline.support.errors import RecordError
from pipeline.syntax import pointers
from pipeline.syntax.pointers import Pointer

_MAX_SAMPLE_DEPTH = 4


class Record(msgspec.Struct, gc=False):
    """One record, taken apart. A good one with no id is numbered once its position is known."""

    doc_id: str | None = None
    target: Raw = EMPTY_OBJECT
    observed: Raw = EMPTY_OBJECT
    error: RecordError | None = None
    rank: Rank = NO_RANK
    target_id: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    options: bytes | None = None
    is_silent: bool = False
    """Under a preset: the platform knows the device, and has nothing that it reported."""
    refusals: Refusals | None = None
    target_cells: str | None = None
    observed_cells: str | None = None
    """The decimal marks that a side's cells may have, if that side is made of untyped CSV cells."""


class RecordReader:
    """Reads the records of one feed. What it notices on the way goes into `tally`."""

    def __init__(
        self, layout: Layout, feed: Feed, tally: FeedTally, columns: CsvColumns | None = None
    ) -> None:
        """With the `columns` of a CSV file, the reader is for that file alone."""
        layout = columns.match_case(layout, feed) if columns else layout
        self._tally, self._at = tally, FeedPointers(layout, feed)
        self._preset = PRESETS[layout.preset] if layout.preset else None
        self._oldest, self._is_csv = oldest_allowed(layout), columns is not None
        self._decimal_marks = {
            f"{side}_cells": columns.decimal_marks
            for side, pointer in self._at.sides.items()
            if columns and not self._preset and columns.has_cells_at(pointer or (), layout.nest)
        }
        given = (*id_parts(layout), layout.target_id_at, layout.target_at, layout.observed_at)
        given_too = (layout.target_key, layout.latest_by, *layout.labels.values())
        self._given_pointers = " ".join(filter(None, given + given_too))
        self.wanted = wanted = self._at.wanted
        self._known_fields = None if wanted.others is None else wanted.others.union(wanted.sides)

    def read(
        self, entry: Members | RecordError, file_stem: str | None = None, doc_id: str | None = None
    ) -> list[Record]:
        """Returns one record, or one for each document on a platform's page.

        `file_stem` is given for a record that is the only one in its file, and `doc_id` for one
        whose id is its file's path or its key.
        """
        if isinstance(entry, RecordError):
            return [Record(doc_id, error=entry)]
        if self._preset:
            self._count_page(entry, self._preset)
            own_id = self._id_in if doc_id is None else lambda _: doc_id
            found = split_into_twins(entry, self._preset, own_id, file_stem)
            return [self._fill(Record(name), thing, twin) for thing, name, twin in found]
        self._note_fields(entry)
        return [self._fill(Record(doc_id), entry, None)]

    def read_all(
        self, entries: Entries, file_stem: str | None = None, ids: Mapping[int, str] = {}
    ) -> tuple[Sequence[int], list[Record]]:
        """Returns the records of numbered entries, and the number of each.

        `ids` has the ids that come from a path or a key, by the entries' numbers.
        """
        clashes: dict[int, RecordError] = {}
        if separator := self.wanted.nest:
            entries, clashes = nest_entries(entries, separator)
        numbers, records = self._read_entries(entries, file_stem, ids)
        for name, marks in self._decimal_marks.items():
            for record in records:
                setattr(record, name, marks)
        for number, record in zip(numbers, records, strict=True) if clashes else ():
            record.error = clashes.get(number, record.error)
        without_id = [record for record in records if record.doc_id is None]
        self._tally.with_an_id += len(records) - len(without_id)
        self._tally.without_an_id += sum(not record.error for record in without_id)
        return numbers, records

    def ids_from_keys(self, entries: Entries, keys: Mapping[int, str]) -> dict[int, str]:
        """Returns the keys as ids, but not of records that have an id where a flag points."""
        at = self._at
        return {
            number: keys[number]
            for number, entry in entries
            if number in keys
            and raw.is_short(keys[number])
            and not (at.is_id_given and isinstance(entry, dict) and at.has_id(entry))
        }

    def _read_entries(
        self, entries: Entries, file_stem: str | None, ids: Mapping[int, str]
    ) -> tuple[Sequence[int], list[Record]]:
        numbers, contents = zip(*entries, strict=True) if entries else ((), ())
        if not ids and (records := self._read_by_column(contents)) is not None:
            return numbers, records
        found = [
            (n, record)
            for n, entry in entries
            for record in self.read(entry, file_stem, ids.get(n))
        ]
        return [number for number, _ in found], [record for _, record in found]

    def _read_by_column(self, entries: Sequence[Any]) -> list[Record] | None:
        """Takes the ids and the sides a column at a time, if no record has anything unusual."""
        at = self._at
        if self._preset or not at.id or set(map(type, entries)) != {dict}:
            return None
        try:
            strings = len(at.id) == 1 and raw.short_strings(raw.at_each(entries, at.id[0]))
            ids: Sequence[str | None] = strings or [at.id_in(entry) for entry in entries]
            sides = {side: self._sides(pointer, entries) for side, pointer in at.sides.items()}
        except RecordError:
            return None
        if None in ids or not all(map(raw.are_objects, sides.values())):
            return None
        if at.removed_fields and not at.is_document:
            sides = {side: list(map(self._remove_fields, found)) for side, found in sides.items()}
        records = list(map(Record, ids, *(sides.get(side, repeat(EMPTY_OBJECT)) for side in SIDES)))
        self._tally.flags_found.add(at.id_flag)
        fields = dict.fromkeys(chain.from_iterable(entries))
        self._note_fields(fields)
        is_plain = not at.has_key_or_rank and at.options.isdisjoint(fields)
        if not (is_plain and self._set_labels(records, entries)):
            for record, members in zip(records, entries, strict=True):
                self._fill(record, members, None, has_sides=True)
        return records

    def _set_labels(self, records: list[Record], entries: Sequence[Members]) -> bool:
        """Sets the labels if every record has a string for every label. Returns whether it did."""
        columns = []
        for name, pointer in self._at.labels:
            try:
                values = raw.short_strings(raw.at_each(entries, pointer))
            except RecordError:
                return False
            if values is None:
                return False
            columns.append(zip(repeat(name), values))
        for record, labels in zip(records, zip(*columns, strict=True), strict=False):
            record.labels = labels
        return True

    def _sides(self, pointer: Pointer | None, entries: Sequence[Members]) -> list[Any]:
        if pointer is not None:
            return raw.at_each(entries, pointer)
        return [raw.without(entry, self._at.removed_fields) for entry in entries]

    def _remove_fields(self, document: Raw) -> Raw:
        members, removed = raw.members_of(document, ""), self._at.removed_fields
        return raw.without(members, removed) if any(p[0] in members for p in removed) else document

    def _note_fields(self, fields: Collection[str]) -> None:
        if self._known_fields is not None and not self._known_fields.issuperset(fields):
            others = (key for key in fields if key not in self._known_fields)
            self._tally.skipped_fields += self._mask_names(others, fields)

    def _mask_names(self, names: Iterable[str], fields: Collection[str]) -> Iterable[str]:
        """Masks names from a CSV file's first row for messages, unless that row names the id."""
        if not self._is_csv or any(part and part[0] in fields for part in self._at.id):
            return names
        return dict.fromkeys(mask_unless_a_name(name, self._given_pointers) for name in names)

    def _count_page(self, record: Members, preset: Preset) -> None:
        if preset.page in record:
            tokens = (record.get(name) for name in preset.next_page)
            is_last = all(
                raw.is_absent(token) or bytes(token or b"") in (b'""', b"-1") for token in tokens
            )
            self._tally.pages += 1
            self._tally.last_pages += is_last

    def _fill(
        self,
        record: Record,
        members: Members,
        twin: Twin | RecordError | None,
        *,
        has_sides: bool = False,
    ) -> Record:
        """Fills in a record. The labels, id and rank come first, as a reject needs them too."""
        at = self._at
        try:
            if at.labels:
                labels = list(at.labels_in(members))
                record.labels = tuple(label for label in labels if raw.is_short(label[1]))
            if twin is None and record.doc_id is None:
                record.doc_id = self._id_in(members)
            if at.latest_by is not None:
                time = raw.at(members, at.latest_by)
                self._note_flag("--latest-by", members, is_found=not raw.is_absent(time))
                record.rank = self._rank(time)
            if len(record.labels) < len(at.labels):
                self._sample_pointers(members)
                for name, value in labels:
                    raw.require_short(value, f"the label {name}")
            if isinstance(twin, RecordError):
                raise twin
            key = None if at.target_key is None else raw.at(members, at.target_key)
            if key is not None and not raw.is_absent(key):
                record.target_id = raw.id_text(key, "the target's id")
            if not at.options.isdisjoint(members):
                options = {name: value for name, value in members.items() if name in at.options}
                record.options = msgspec.json.encode(options)
            for side, pointer in () if has_sides else at.sides.items():
                setattr(record, side, self._side(side, pointer, members, twin))
            if twin is not None and "observed" in at.sides:
                record.is_silent = raw.is_empty(record.observed)
                if twin.refusals and at.sides["observed"] is None:
                    record.refusals = twin.refusals
        except RecordError as error:
            record.error = error.without_traceback()
        return record

    def _id_in(self, members: Members) -> str | None:
        doc_id = self._at.id_in(members)
        self._note_flag(self._at.id_flag, members, is_found=doc_id is not None)
        return doc_id

    def _note_flag(self, flag: str, members: Members, *, is_found: bool) -> None:
        (self._tally.flags_found if is_found else self._tally.flags_missed).add(flag)
        if not is_found:
            self._sample_pointers(members)

    def _sample_pointers(self, members: Members) -> None:
        if not self._tally.scalars:
            self._tally.scalars += self._mask_names(_scalar_pointers(members), members)

    def _side(self, side: str, pointer: Pointer | None, members: Members, twin: Twin | None) -> Raw:
        if pointer is not None:
            value = raw.at(members, pointer)
        elif twin is not None:
            value = getattr(twin, side)
        else:
            return raw.without(members, self._at.removed_fields)
        if twin is not None and raw.is_absent(value):
            return EMPTY_OBJECT
        if value is None:
            where = pointers.to_text(pointer or ())
            raise RecordError("invalid_record", f"the record has no {side} at {where}")
        document = raw.as_object(value, f"the {side} side")
        return self._remove_fields(document) if self._at.removed_fields else document

    def _rank(self, value: Value | None) -> Rank:
        if value is None or raw.is_absent(value):
            return NO_RANK
        text = raw.scalar_text(value)
        rank = rank_of(text, is_number=raw.first_byte(value) != raw.QUOTE)
        if rank is None and self._is_csv:
            rank = rank_of(text, is_number=True)
        if rank is None:
            found = "neither a number nor a timestamp"
        elif self._oldest and rank[0] != self._oldest[0]:
            found = f"a {RANK_KINDS[rank[0]]}, so --not-before must be one too"
        else:
            return rank
        raise RecordError("invalid_record", f"--latest-by finds {found}")


def _scalar_pointers(members: Members) -> Iterator[str]:
    """Yields pointers to all that is no object, level by level."""
    queue: deque[tuple[Pointer, Members]] = deque([((), members)])
    while queue:
        pointer, inner = queue.popleft()
        for name, value in inner.items():
            if not raw.is_object(value):
                yield pointers.to_text((*pointer, name))
            elif len(pointer) < _MAX_SAMPLE_DEPTH:
                with suppress(RecordError):
                    queue.append(((*pointer, name), raw.members_of(value, "")))
