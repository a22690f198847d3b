"""Defines a `Preset`, the adapter for a platform's export, and takes records apart with one."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.read.layout import Envelope
from pipeline.read.records.raw import Members, Value, elements_of, members_of, require_short
from pipeline.support.errors import RecordError

_ERROR_MEMBERS = frozenset({"code", "error", "errors", "errorcode", "message", "__type"})

Refusals = tuple[tuple[str, int], ...]
"""The paths at which a device says that it refused the desired value, each with its code."""


class Twin(NamedTuple):
    """The sides of one document. One that is absent or null counts as `{}`."""

    target: Value | None
    observed: Value | None
    suffix: str = ""
    """Added to the thing's name, where a thing has several documents."""
    refusals: Refusals = ()


@dataclass(frozen=True, kw_only=True)
class Preset:
    name_of: Callable[[Members], str | None]
    twins_of: Callable[[Members], list[Twin]]
    bodies: tuple[str, ...]
    """The members that hold a thing's sides."""
    ids: tuple[str, ...]
    details: tuple[str, ...]
    """The platform's other members, which set a thing with no body apart from an error message."""
    page: str | None = None
    """The member that lists the things, in a page of search results."""
    next_page: tuple[str, ...] = ()
    """The members that every page but the last has one of."""
    secret: str | None = None
    """A member that is dropped before any pointer can reach it."""
    named_after_file: bool = False
    envelope: Envelope | None = None
    """The alternative to `page` for a platform where one list may hold the whole fleet."""
    yaml: str | None = None
    has_manifests: bool = False
    """Whether a record is one side, and only the live objects that have a manifest count."""


class _ThingDocument(NamedTuple):
    thing: Members
    """The record or the element of a page, into which the user's pointers lead."""
    doc_id: str | None
    twin: Twin | RecordError


def split_into_twins(
    record: Members, preset: Preset, own_id: Callable[[Members], str | None], file_stem: str | None
) -> Iterator[_ThingDocument]:
    """Yields the documents of a record or a page. One bad thing does not spoil the others."""
    if preset.page is None or preset.page not in record:
        yield from _documents_of(
            record, preset, own_id, file_stem if preset.named_after_file else None
        )
        return
    try:
        things = elements_of(record[preset.page], preset.page)
    except RecordError as error:
        yield _ThingDocument(record, None, error)
        return
    for thing in things:
        try:
            yield from _documents_of(members_of(thing, "a thing"), preset, own_id, None)
        except RecordError as error:
            yield _ThingDocument({}, None, error)


def refuse_error_body(members: Members, bodies: Collection[str]) -> None:
    """Rejects a platform's error message, which a script may have saved in place of an answer."""
    if members.keys().isdisjoint(bodies) and not _ERROR_MEMBERS.isdisjoint(map(str.lower, members)):
        raise RecordError("invalid_record", "the record is an error message in place of a document")


def _documents_of(
    thing: Members, preset: Preset, own_id: Callable[[Members], str | None], fallback: str | None
) -> list[_ThingDocument]:
    is_a_thing = _is_a_thing(thing, preset)
    if preset.secret:
        thing.pop(preset.secret, None)
    name = None
    try:
        name = own_id(thing) or preset.name_of(thing) or fallback
        refuse_error_body(thing, preset.bodies)
        if not is_a_thing:
            raise RecordError("invalid_record", f"the record has no {' or '.join(preset.bodies)}")
        twins = preset.twins_of(thing)
        if name is None and any(twin.suffix for twin in twins):
            raise RecordError("invalid_record", "the record has several documents but no id")
        ids = (name and require_short(name + twin.suffix, "the id") for twin in twins)
        return [
            _ThingDocument(thing, doc_id, twin) for doc_id, twin in zip(ids, twins, strict=True)
        ]
    except RecordError as error:
        return [_ThingDocument(thing, name, error)]


def _is_a_thing(record: Members, preset: Preset) -> bool:
    """Whether a record is a device. One that never had a twin has just its id, or some details."""
    fields = record.keys()
    if not fields.isdisjoint(preset.bodies):
        return True
    has_id = not fields.isdisjoint(preset.ids)
    return has_id and (fields <= set(preset.ids) or not fields.isdisjoint(preset.details))
