"""JSON Pointers (RFC 6901)."""

import re
from collections.abc import Iterator

Pointer = tuple[str, ...]

_POINTER = re.compile(r"(/([^/~]|~[01])*)*")


def escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def unescape(segment: str) -> str:
    return segment.replace("~1", "/").replace("~0", "~")


def is_valid(text: str) -> bool:
    return bool(_POINTER.fullmatch(text))


def parse(text: str) -> Pointer:
    """Returns the keys of a pointer. The empty pointer, for the whole record, has none."""
    return tuple(map(unescape, text.split("/")[1:]))


def to_text(pointer: Pointer) -> str:
    return "".join(f"/{escape(key)}" for key in pointer)


def ancestors(path: str) -> Iterator[str]:
    """Yields the paths of the containers around a path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def natural_sort_key(path: str) -> list[tuple[int, str]]:
    """A key for sorting paths, with /9 before /10."""
    return [(len(key) - len(key.lstrip("0123456789")), key) for key in path.split("/")]


def from_dots(text: str) -> str:
    """Returns the pointer that `pump.sensors[0].id` or `$.pump.rpm` most likely means."""
    return "/" + re.sub(r"[.\[]", "/", text.removeprefix("$").replace("]", "")).lstrip("/")
