"""Picks the id, the sides, the options and the labels out of a record."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw

from pipeline import pointers
from pipeline.errors import RecordError
from pipeline.layout import Feed, Layout, oldest_allowed
from pipeline.pointers import Pointer
from pipeline.read import raw
from pipeline.read.presets import PRESETS
from pipeline.read.presets.preset import Preset, Twin
from pipeline.read.ranks import KINDS, NO_RANK, Rank, rank_of
from pipeline.read.raw import EMPTY_OBJECT, Members, Value
from pipeline.read.tables import Wanted
from pipeline.rules.options import Rules
from pipeline.tally import Tally
from pipeline.vocabulary import SIDES

OPTIONS = frozenset(Rules.model_fields) - {"json_schema"}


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


class RecordReader:
    """Reads the records of one feed. What it notices on the way goes into `tally`."""

    def __init__(self, layout: Layout, feed: Feed, tally: Tally) -> None:
        self._tally, self._feed = tally, feed
        self._preset = PRESETS[layout.preset] if layout.preset else None
        id_at = layout.target_id_at if feed == "target" and layout.target_id_at else layout.id_at
        self._id_at = _parse("/doc_id" if id_at is None and not self._preset else id_at)
        self._id_name = f"the id at {id_at or '/doc_id'}"
        given = {"target": layout.target_at, "observed": layout.observed_at}
        is_plain_pair = feed == "pairs" and not self._preset
        self._sides = {
            side: _parse(f"/{side}" if given[side] is None and is_plain_pair else given[side])
            for side in (SIDES if feed == "pairs" else [feed])
        }
        self._labels = label_pointers(layout)
        target_key, latest_by = _parse(layout.target_key), _parse(layout.latest_by)
        self._bookkeeping = [at for at in (self._id_at, target_key, latest_by) if at]
        self._target_key, self._latest_by = (
            (None, None) if feed == "target" else (target_key, latest_by)
        )
        self._oldest = oldest_allowed(layout)
        self._options = OPTIONS if feed == "pairs" else frozenset()
        self.wanted = self._wanted()
        self._known = (
            None if self.wanted.others is None else self.wanted.others | {*self.wanted.sides}
        )

    def read(self, entry: Members | RecordError, file_stem: str | None = None) -> list[Record]:
        """One record, or one for each document on a platform's page.

        `file_stem` is given for a record that is the only one in its file.
        """
        if isinstance(entry, RecordError):
            return [Record(fault=entry)]
        if self._preset:
            return list(self._from_platform(self._preset, entry, file_stem))
        if self._known is not None and not self._known.issuperset(entry):
            self._tally.note("passed_over", (key for key in entry if key not in self._known))
        return [self._fill(Record(), entry, None)]

    def _from_platform(self, preset: Preset, entry: Members, stem: str | None) -> Iterator[Record]:
        things: list[Members | Raw] = [entry]
        try:
            if preset.page is not None and preset.page in entry:
                things, stem = [*raw.elements_of(entry[preset.page], preset.page)], None
        except RecordError as fault:
            things = []
            yield Record(fault=fault)
        for thing in things:
            name, members = None, {}
            try:
                members = thing if isinstance(thing, dict) else raw.members_of(thing, "a thing")
                members.pop(preset.secret or "", None)
                if members.keys().isdisjoint(preset.fields):
                    raise RecordError(
                        "invalid_record", f"the record has no {' or '.join(preset.fields)}"
                    )
                name = self._id(members) or preset.name_of(members)
                name = stem if name is None and preset.named_after_file else name
                twins = preset.twins_of(members)
                if name is None and any(twin.suffix for twin in twins):
                    raise RecordError(
                        "invalid_record", "the record has several documents but no id"
                    )
            except RecordError as fault:
                self._tally.note(f"{self._feed} fields", members)
                yield Record(name, fault)
            else:
                for twin in twins:
                    yield self._fill(Record(name and name + twin.suffix), members, twin)

    def _fill(self, record: Record, members: Members, twin: Twin | None) -> Record:
        """The id and the rank come first, as they count for a bad record too."""
        try:
            if twin is None:
                record.doc_id = self._id(members)
            if self._latest_by is not None:
                record.rank = self._rank(raw.at(members, self._latest_by))
            if self._target_key is not None:
                key = raw.at(members, self._target_key)
                record.target_id = (
                    None if raw.is_absent(key) else raw.id_text(key, "the target's id")
                )
            if self._labels:
                record.labels = tuple(labels_in(members, self._labels))
            if not self._options.isdisjoint(members):
                record.options = msgspec.json.encode(
                    {k: v for k, v in members.items() if k in OPTIONS}
                )
            for side, pointer in self._sides.items():
                setattr(record, side, self._side(side, pointer, members, twin))
        except RecordError as fault:
            record.fault = fault.with_traceback(None)
        if record.fault or record.doc_id is None:
            self._tally.note(f"{self._feed} fields", members)
        return record

    def _id(self, members: Members) -> str | None:
        return (
            None
            if self._id_at is None
            else raw.id_text(raw.at(members, self._id_at), self._id_name)
        )

    def _side(self, side: str, pointer: Pointer | None, members: Members, twin: Twin | None) -> Raw:
        if pointer is not None:
            value = raw.at(members, pointer)
        elif twin is not None:
            value = getattr(twin, side)
        else:
            document = dict(members)
            for bookkeeping in self._bookkeeping:
                raw.remove(document, bookkeeping)
            return raw.encode(document)
        if twin is not None and raw.is_absent(value):
            return EMPTY_OBJECT
        if value is None:
            where = pointers.show(pointer or ())
            raise RecordError("invalid_record", f"the record has no {side} at {where}")
        return raw.as_object(value, f"the {side} side")

    def _rank(self, value: Value | None) -> Rank:
        if value is None or raw.is_absent(value):
            return NO_RANK
        rank = rank_of(raw.scalar_text(value), is_number=raw.first_byte(value) != raw.QUOTE)
        if rank is None:
            raise RecordError(
                "invalid_record", "--latest-by finds neither a number nor a timestamp"
            )
        if self._oldest and rank[0] != self._oldest[0]:
            raise RecordError(
                "invalid_record",
                f"--latest-by finds a {KINDS[rank[0]]}, so --not-before must be one too",
            )
        return rank

    def _wanted(self) -> Wanted:
        sides = [at for at in self._sides.values() if at]
        others = [
            *self._bookkeeping,
            *(at for _, at in self._labels),
            *(at for at in sides if len(at) > 1),
        ]
        if self._preset or len(sides) < len(self._sides) or () in others:
            return Wanted((), None)
        whole = tuple(at[0] for at in sides if len(at) == 1)
        return Wanted(whole, frozenset(at[0] for at in others) | self._options)


def label_pointers(layout: Layout) -> list[tuple[str, Pointer]]:
    return [(name, pointers.parse(at)) for name, at in sorted(layout.labels.items())]


def labels_in(members: Members, labels: list[tuple[str, Pointer]]) -> Iterator[tuple[str, str]]:
    for name, pointer in labels:
        value = raw.at(members, pointer)
        if value is not None and not raw.is_absent(value):
            yield name, raw.scalar_text(value)


def _parse(pointer: str | None) -> Pointer | None:
    return None if pointer is None else pointers.parse(pointer)
