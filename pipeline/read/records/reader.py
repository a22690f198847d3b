"""Picks the id, the sides, the options and the labels out of a record."""

import msgspec
from msgspec import Raw

from pipeline.base import pointers
from pipeline.base.errors import RecordError
from pipeline.base.pointers import Pointer
from pipeline.read.layout import Feed, Layout, oldest_allowed
from pipeline.read.ranks import KINDS, NO_RANK, Rank, rank_of
from pipeline.read.records import raw
from pipeline.read.records.addresses import Addresses
from pipeline.read.records.presets import PRESETS
from pipeline.read.records.presets.preset import Preset, Refusals, Twin
from pipeline.read.records.presets.things import twins_in
from pipeline.read.records.raw import EMPTY_OBJECT, Members, Value
from pipeline.read.tally import FeedTally


class Record(msgspec.Struct, gc=False):
    """A good record with no id is numbered later, when its place in the file is known."""

    doc_id: str | None = None
    fault: RecordError | None = None
    rank: Rank = NO_RANK
    target_id: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    options: bytes | None = None
    target: Raw = EMPTY_OBJECT
    observed: Raw = EMPTY_OBJECT
    is_silent: bool = False
    """Under a preset: the platform knows the device, and has nothing that it reported."""
    refusals: Refusals | None = None


class RecordReader:
    """Reads the records of one feed. What it notices on the way goes into `tally`."""

    def __init__(self, layout: Layout, feed: Feed, tally: FeedTally) -> None:
        self._tally, self._at = tally, Addresses(layout, feed)
        self._preset = PRESETS[layout.preset] if layout.preset else None
        self._oldest = oldest_allowed(layout)
        self.wanted = wanted = self._at.wanted
        self._known = None if wanted.others is None else wanted.others.union(wanted.sides)

    def read(
        self, entry: Members | RecordError, file_stem: str | None = None, doc_id: str | None = None
    ) -> list[Record]:
        """One record, or one for each document on a platform's page.

        `file_stem` is given for a record that is the only one in its file, and `doc_id` for one
        that goes by its file's path.
        """
        if isinstance(entry, RecordError):
            return [Record(doc_id, entry)]
        if self._preset:
            self._count_page(entry, self._preset)
            own_id = self._at.id_in if doc_id is None else lambda _: doc_id
            found = twins_in(entry, self._preset, own_id, file_stem)
            return [self._fill(Record(name), thing, twin) for thing, name, twin in found]
        if self._known is not None and not self._known.issuperset(entry):
            self._tally.fields_passed_over += (key for key in entry if key not in self._known)
        return [self._fill(Record(doc_id), entry, None)]

    def _count_page(self, record: Members, preset: Preset) -> None:
        if preset.page in record:
            tokens = (record.get(name) for name in preset.next_page)
            is_last = all(
                raw.is_absent(one) or bytes(one or b"") in (b'""', b"-1") for one in tokens
            )
            self._tally.pages += 1
            self._tally.last_pages += is_last

    def _fill(self, record: Record, members: Members, twin: Twin | RecordError | None) -> Record:
        """The id and the rank come first, as they count for a bad record too."""
        at = self._at
        try:
            if twin is None and record.doc_id is None:
                record.doc_id = at.id_in(members)
            if at.latest_by is not None:
                record.rank = self._rank(raw.at(members, at.latest_by))
            if isinstance(twin, RecordError):
                raise twin
            if at.target_key is not None and not raw.is_absent(
                key := raw.at(members, at.target_key)
            ):
                record.target_id = raw.id_text(key, "the target's id")
            if at.labels:
                record.labels = tuple(at.labels_in(members))
            if not at.options.isdisjoint(members):
                options = {name: value for name, value in members.items() if name in at.options}
                record.options = msgspec.json.encode(options)
            for side, pointer in at.sides.items():
                setattr(record, side, self._side(side, pointer, members, twin))
            if twin is not None and "observed" in at.sides:
                record.is_silent = raw.is_empty(record.observed)
                if twin.refusals and at.sides["observed"] is None:
                    record.refusals = twin.refusals
        except RecordError as fault:
            record.fault = fault.bare()
        if record.fault or record.doc_id is None:
            self._tally.fields_found += members
        return record

    def _side(self, side: str, pointer: Pointer | None, members: Members, twin: Twin | None) -> Raw:
        if pointer is not None:
            value = raw.at(members, pointer)
        elif twin is not None:
            value = getattr(twin, side)
        else:
            document = dict(members)
            for bookkeeping in self._at.bookkeeping:
                raw.remove(document, bookkeeping)
            return raw.encode(document)
        if twin is not None and raw.is_absent(value):
            return EMPTY_OBJECT
        if value is None:
            self._tally.without_a_side += 1
            where = pointers.show(pointer or ())
            raise RecordError("invalid_record", f"the record has no {side} at {where}")
        return raw.as_object(value, f"the {side} side")

    def _rank(self, value: Value | None) -> Rank:
        if value is None or raw.is_absent(value):
            return NO_RANK
        rank = rank_of(raw.scalar_text(value), is_number=raw.first_byte(value) != raw.QUOTE)
        self._tally.with_a_rank += 1
        if rank is None:
            found = "neither a number nor a timestamp"
        elif self._oldest and rank[0] != self._oldest[0]:
            found = f"a {KINDS[rank[0]]}, so --not-before must be one too"
        else:
            return rank
        raise RecordError("invalid_record", f"--latest-by finds {found}")
