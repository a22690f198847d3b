"""What `raw` does to one value, done to many with no Python for each.

Each function takes only the usual case. If any value is unusual, the caller goes one by one.
This saves a quarter of a run on small records, of three leaves, and a twentieth on those of sixty.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, cast

import msgspec
from msgspec import Raw

from pipeline.base.pointers import Pointer
from pipeline.base.vocabulary import MAX_NAME_BYTES
from pipeline.read.records.raw import Members, Value, at

_STRINGS = msgspec.json.Decoder(list[str])


def at_each(records: Sequence[Members], pointer: Pointer) -> list[Value | None]:
    if pointer:
        values: list[Any] = list(map(dict.get, records, repeat(pointer[0])))
        if len(pointer) == 1:
            return values
        if set(map(type, values)) == {Raw}:
            with suppress(ValueError, RecursionError):
                decoder, member = _following(pointer[1:])
                return list(map(member, map(decoder.decode, values)))
    return [at(members, pointer) for members in records]


@cache
def _following(pointer: Pointer) -> tuple[msgspec.json.Decoder[Any], Callable[[Any], Any]]:
    """Returns a decoder that builds only the objects on the way, and what takes the last member."""
    field: tuple[Any, ...] = ("member", Raw, None)
    for key in reversed(pointer):
        field = ("member", msgspec.defstruct("Step", [field], rename={"member": key}, gc=False))
    return msgspec.json.Decoder(field[1]), attrgetter(".".join(["member"] * len(pointer)))


def all_names(values: list[Any]) -> list[str] | None:
    """Returns the content of each value, if all are strings in JSON that fit an id or a label."""
    try:
        if max(map(len, values)) > MAX_NAME_BYTES:
            return None
        return _STRINGS.decode(b"[%b]" % b",".join(values))
    except (TypeError, ValueError):
        return None


def are_objects(values: list[Any]) -> bool:
    are_raw = set(map(type, values)) == {Raw}
    views: Iterator[Any] = map(cast(Any, memoryview), values)
    return are_raw and set(map(itemgetter(0), views)) == {ord("{")}
