"""Keeps JSON values as text and opens them only as far as needed, so that no number is rounded.

The functions from `at_each` on work on many values, with no Python for each. They take only the
usual case, and otherwise the caller goes one by one. This saves a quarter of a run on small
records, of three leaves, and a twentieth on those of sixty.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from pipeline.support.errors import RecordError
from pipeline.syntax.json_text import LOSSLESS_DECODER, encode, too_deep_error, validate_json
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.values import EMPTY_DOCUMENT, MAX_NAME_BYTES


class Text(bytes):
    """The content of a string that should hold JSON, as a Parquet column has it: unquoted."""


Value = Raw | Text
Members = dict[str, Value]
Entries = Sequence[tuple[int, Members | RecordError]]
"""Records, or what is wrong with them, each with its number."""
_Decoded = TypeVar("_Decoded")

EMPTY_OBJECT = Raw(b"{}")

QUOTE, _BRACE, _BRACKET = b'"{['

_STRING = msgspec.json.Decoder(str)
_STRINGS = msgspec.json.Decoder(list[str])
_MEMBERS: msgspec.json.Decoder[Any] = msgspec.json.Decoder(dict[str, Raw])
_ARRAY = msgspec.json.Decoder(list[Raw])
_EMPTY = re.compile(EMPTY_DOCUMENT.encode())
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


def parse_record(text: bytes) -> Members:
    """Validates all of a record, and opens its top level."""
    try:
        text.decode()
        members: Members = _MEMBERS.decode(text)
    except (ValueError, RecursionError):
        if not is_object(value := validate_json(text, "the record")):
            raise RecordError("invalid_record", "the record is not a JSON object") from None
        members = _decode_level(value, _MEMBERS)
    return members


def first_byte(value: Value) -> int:
    return QUOTE if isinstance(value, Text) else memoryview(value)[0]


def is_object(value: Value | None) -> bool:
    return value is not None and first_byte(value) == _BRACE


def is_absent(value: Value | None) -> bool:
    return value is None or first_byte(value) == ord("n")


def is_empty(an_object: Raw) -> bool:
    return bool(_EMPTY.match(memoryview(an_object)))


def scalar_text(value: Value) -> str:
    """Returns a string's content, or any other value as it was written."""
    if isinstance(value, Text):
        return value.decode(errors="replace")
    return _STRING.decode(value) if memoryview(value)[0] == QUOTE else bytes(value).decode()


def label_text(value: Value) -> str:
    """Returns a value as a label. A list has one spelling, however its export was indented."""
    if first_byte(value) == _BRACKET:
        with suppress(ValueError, RecursionError):
            return msgspec.json.format(bytes(value), indent=-1).decode()
    return scalar_text(value)


def id_text(value: Value | None, what: str) -> str | None:
    if value is None:
        return None
    if first_byte(value) != QUOTE and not bytes(value).removeprefix(b"-").isdigit():
        raise RecordError("invalid_record", f"{what} is neither a string nor an integer")
    return require_short(scalar_text(value), what)


def is_short(name: str) -> bool:
    """Whether a text is short enough for an id or a label."""
    return len(name.encode()) <= MAX_NAME_BYTES


def require_short(name: str, what: str) -> str:
    if not is_short(name):
        raise RecordError("too_large", f"{what} is longer than {MAX_NAME_BYTES >> 10} KiB")
    return name


def as_object(value: Value, what: str) -> Raw:
    """Returns an object as it is, or the object that a string holds. `what` names it in errors."""
    if isinstance(value, Text):
        value = validate_json(value, what)
    elif (first := memoryview(value)[0]) == _BRACE:
        return value
    elif first == QUOTE:
        value = validate_json(_STRING.decode(value).encode(), what)
    if not is_object(value):
        raise RecordError("invalid_record", f"{what} is not a JSON object")
    return value


def members_of(value: Value | None, what: str) -> Members:
    """Opens the top level of an object. Returns `{}` for an absent value or a null."""
    if value is None or is_absent(value):
        return {}
    members: Members = _decode_level(as_object(value, what), _MEMBERS)
    return members


def elements_of(value: Value, what: str) -> list[Raw]:
    if isinstance(value, Text) or first_byte(value) != _BRACKET:
        raise RecordError("invalid_record", f"{what} is not a JSON array")
    return _decode_level(value, _ARRAY)


def at(members: Members, pointer: Pointer) -> Value | None:
    """Returns the value at a pointer, which also leads through strings that hold an object."""
    if not pointer:
        return encode(members)
    value = members.get(pointer[0])
    if len(pointer) == 1:
        return value
    for key in pointer[1:]:
        if value is None:
            break
        if first_byte(value) == _BRACKET:
            elements = elements_of(value, "")
            is_there = _INDEX.fullmatch(key) and int(key) < len(elements)
            value = elements[int(key)] if is_there else None
        else:
            try:
                value = members_of(value, "").get(key)
            except RecordError:
                return None
    return value


def without(members: Members, pointers: Sequence[Pointer]) -> Raw:
    document = dict(members)
    for pointer in pointers:
        remove(document, pointer)
    return encode(document)


def remove(members: Members, pointer: Pointer) -> None:
    """Takes out a member, and with it any object that held nothing else."""
    key, deeper = pointer[0], pointer[1:]
    if not deeper:
        members.pop(key, None)
    elif is_object(members.get(key)) and (inner := members_of(members[key], "")):
        remove(inner, deeper)
        members[key] = encode(inner)
        if not inner:
            del members[key]


def _decode_level(value: Raw, decoder: msgspec.json.Decoder[_Decoded]) -> _Decoded:
    """Decodes one level of a valid container, which may hold a NaN."""
    try:
        with suppress(msgspec.DecodeError):
            return decoder.decode(value)
        tree = LOSSLESS_DECODER.decode(bytes(value).decode())
        if isinstance(tree, dict):
            return cast(_Decoded, {key: encode(child) for key, child in tree.items()})
        return cast(_Decoded, list(map(encode, tree)))
    except RecursionError:
        raise too_deep_error("the record") from None


def at_each(records: Sequence[Members], pointer: Pointer) -> list[Value | None]:
    if pointer:
        values: list[Any] = list(map(dict.get, records, repeat(pointer[0])))
        if len(pointer) == 1:
            return values
        if set(map(type, values)) == {Raw}:
            with suppress(ValueError, RecursionError):
                decoder, member = _pointer_decoder(pointer[1:])
                return list(map(member, map(decoder.decode, values)))
    return [at(members, pointer) for members in records]


@cache
def _pointer_decoder(pointer: Pointer) -> tuple[msgspec.json.Decoder[Any], Callable[[Any], Any]]:
    """Returns a decoder that builds only the objects along a pointer, and the value's getter."""
    field: tuple[Any, ...] = ("member", Raw, None)
    for key in reversed(pointer):
        field = ("member", msgspec.defstruct("Step", [field], rename={"member": key}, gc=False))
    return msgspec.json.Decoder(field[1]), attrgetter(".".join(["member"] * len(pointer)))


def short_strings(values: list[Any]) -> list[str] | None:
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
