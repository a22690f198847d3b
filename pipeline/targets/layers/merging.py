"""Lays documents over one another as JSON Merge Patches (RFC 7396), and remembers who set what.

>>> base = patched(EMPTY, b'{"ntp": {"on": true, "port": 123}, "dns": [1, 2]}', source=0)
>>> site = patched(base, b'{"ntp": {"on": null}, "dns": [3]}', source=1)
>>> flattened(site)  # a source for the root, ntp, port, dns and its element
(b'{"ntp":{"port":123},"dns":[3]}', [1, 1, 0, 1, 1])
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from pipeline.base.json_text import WHOLE
from pipeline.base.patterns import Place
from pipeline.base.pointers import escape
from pipeline.base.vocabulary import MAX_DEPTH
from pipeline.rules.book import Naming, Rulebook
from pipeline.rules.ruleset import Ruleset


class Node(NamedTuple):
    """It is never changed, so targets share all that their last layers leave alone."""

    source: int
    """The last layer that had anything at this path."""
    value: Any
    """`Members`, `Elements`, or what that layer alone gave: a scalar or a list."""


class Members(dict[Hashable, Node]):
    """An object."""


class Elements(dict[Hashable, Node]):
    """An array that is merged. Its elements go by their names."""


class Merges(NamedTuple):
    """A device's rules, if they merge any array, and how far a patch has come."""

    book: Rulebook
    ruleset: Ruleset
    place: Place = Place("")
    was_lone: bool = False
    """Whether this is the one element of what was no array, which is not wrapped again."""

    def naming(self, value: Any) -> Naming | None:
        """Returns that of the array which a patch has here, if it is merged."""
        may_be_lone = self.book.matcher.lone.patterns and self.place.path and not self.was_lone
        if type(value) is not list and (value is None or not may_be_lone):
            return None
        patterns = self.book.matcher.arrays.matching_at(self.place)
        naming = self.book.naming(self.ruleset, self.place, patterns)
        is_merged = naming and naming.entry.merge and (type(value) is list or naming.entry.lone)
        return naming if is_merged else None

    def member(self, key: str) -> "Merges":
        return Merges(self.book, self.ruleset, self.place.below(escape(key)))

    def element(self, name: str | None, use: int, naming: Naming) -> "Merges":
        if name is None:
            return self._replace(place=self.place.below(f"~#{use}"))
        segment = escape(name) + (f"~#{use}" if use > 1 else "")
        return self._replace(place=self.book.element(self.place, naming, segment))


EMPTY = Node(0, Members())


def patched(below: Node, patch: bytes, source: int, merges: Merges | None = None) -> Node:
    """`patch` is an object in valid JSON that is not too deep."""
    return _patched(below.value, WHOLE.decode(patch.decode()), source, merges)


def flattened(target: Node) -> tuple[bytes, list[int]]:
    """Returns the JSON, and the source of each scalar and container in the order of that text."""
    sources: list[int] = []

    def plain(source: int, value: Any) -> Any:
        sources.append(source)
        if type(value) is Members:
            return {key: plain(*node) for key, node in value.items()}
        if type(value) is Elements:
            return [plain(*node) for node in value.values()]
        for child in _children(value):
            plain(source, child)
        return value

    return msgspec.json.encode(plain(*target)), sources


def is_too_deep(document: bytes) -> bool:
    if document.count(b"{") + document.count(b"[") <= MAX_DEPTH:
        return False
    try:
        level = [WHOLE.decode(document.decode())]
    except RecursionError:
        return True
    for _ in range(MAX_DEPTH):
        level = [child for value in level for child in _children(value)]
    return any(isinstance(value, dict | list) for value in level)


def _children(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) is list else ()


def _patched(below: Any, patch: Any, source: int, merges: Merges | None) -> Node:
    if merges and (naming := merges.naming(patch)):
        elements = patch if type(patch) is list else [patch]
        inside = merges._replace(was_lone=elements is not patch)
        return Node(source, _merged(below, elements, source, inside, naming))
    if type(patch) is dict:
        members = Members(below if type(below) is Members else ())
        for key, value in patch.items():
            if value is None:
                members.pop(key, None)
            else:
                earlier = members[key].value if key in members else None
                members[key] = _patched(earlier, value, source, merges and merges.member(key))
        return Node(source, members)
    return Node(source, patch)


def _merged(below: Any, patch: list[Any], source: int, merges: Merges, naming: Naming) -> Elements:
    """A name's second use meets its second use below. An element with no name is always new."""
    elements, uses = Elements(below if type(below) is Elements else ()), Counter[str | None]()
    for element in patch:
        name = _name_of(element, naming)
        uses[name] += 1
        key = len(elements) if name is None else (name, uses[name])
        earlier = elements[key].value if key in elements else None
        elements[key] = _patched(earlier, element, source, merges.element(name, uses[name], naming))
    return elements


def _name_of(element: Any, naming: Naming) -> str | None:
    """A key that is null is removed, as any member is, and so names nothing."""
    parts = [element]
    if members := naming.entry.members:
        parts = [element.get(member) if type(element) is dict else None for member in members]
    if any(isinstance(part, dict | list) or (members and part is None) for part in parts):
        return None
    return naming.name_of(map(_text_and_type, parts))


def _text_and_type(scalar: Any) -> tuple[str, str]:
    if type(scalar) is str:
        return scalar, "string"
    type_ = "number" if type(scalar) is Raw else "null" if scalar is None else "boolean"
    return msgspec.json.encode(scalar).decode(), type_
