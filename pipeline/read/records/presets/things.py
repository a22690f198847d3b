"""Takes a platform's record apart into its documents, with any preset."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pipeline.base.errors import RecordError
from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import Members, elements_of, members_of


class Found(NamedTuple):
    thing: Members
    """What the user's pointers lead into."""
    doc_id: str | None
    twin: Twin | RecordError


def twins_in(
    record: Members, preset: Preset, own_id: Callable[[Members], str | None], file_stem: str | None
) -> Iterator[Found]:
    """One bad thing on a page does not spoil the others."""
    if preset.page is None or preset.page not in record:
        yield from _of_thing(record, preset, own_id, file_stem if preset.named_after_file else None)
        return
    try:
        things = elements_of(record[preset.page], preset.page)
    except RecordError as fault:
        yield Found(record, None, fault)
        return
    for thing in things:
        try:
            yield from _of_thing(members_of(thing, "a thing"), preset, own_id, None)
        except RecordError as fault:
            yield Found({}, None, fault)


def _of_thing(
    thing: Members, preset: Preset, own_id: Callable[[Members], str | None], fallback: str | None
) -> list[Found]:
    if preset.secret:
        thing.pop(preset.secret, None)
    name = None
    try:
        if thing.keys().isdisjoint(preset.fields):
            raise RecordError("invalid_record", f"the record has no {' or '.join(preset.fields)}")
        name = own_id(thing) or preset.name_of(thing) or fallback
        twins = preset.twins_of(thing)
        if name is None and any(twin.suffix for twin in twins):
            raise RecordError("invalid_record", "the record has several documents but no id")
    except RecordError as fault:
        return [Found(thing, name, fault)]
    return [Found(thing, name and name + twin.suffix, twin) for twin in twins]
