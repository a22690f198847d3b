"""Lays documents over one another as JSON Merge Patches (RFC 7396), and remembers who set what.

>>> base = patched(EMPTY, b'{"ntp": {"on": true, "port": 123}, "dns": [1, 2]}', source=0)
>>> site = patched(base, b'{"ntp": {"on": null}, "dns": [3]}', source=1)
>>> flattened(site)  # a source for the root, ntp, port, dns and its element
(b'{"ntp":{"port":123},"dns":[3]}', [1, 1, 0, 1, 1], ['/ntp/on'])

`$patch` is as in Kubernetes' strategic merge: `delete` removes what has it, and `replace` keeps
nothing of what lay below.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from pipeline.rules.book import Naming
from pipeline.rules.path_rules import PathRules
from pipeline.syntax.json_text import WHOLE
from pipeline.syntax.pointers import escape
from pipeline.syntax.values import MAX_DEPTH

_DIRECTIVE = "$patch"
_REPLACE = {_DIRECTIVE: "replace"}
"""As an element by itself, it replaces a merged array."""
_REMOVED = object()
_SCALARS = frozenset({str, Raw, bool})


class PatchError(Exception):
    """A layer has a `$patch` that cannot be followed."""


class Node(NamedTuple):
    """It is never changed, so targets share all that their last layers leave alone."""

    source: int
    """The last layer that had anything at this path."""
    value: Any
    """`Members`, `Elements`, `_REMOVED`, or what that layer alone gave: a scalar or a list."""


class Members(dict[str, Node]):
    """An object."""


class Elements(dict[str, Node]):
    """An array that is merged. Its elements go by their segments in a path."""


EMPTY = Node(0, Members())


def patched(below: Node, patch: bytes, source: int, at: PathRules | None = None) -> Node:
    """`patch` is an object in valid JSON that is not too deep. `at` is needed to merge arrays."""
    node = _patched(below.value, WHOLE.decode(patch.decode()), source, at)
    if node.value is _REMOVED:
        raise PatchError(f"{_DIRECTIVE}: delete cannot remove a whole target")
    return node


def flattened(target: Node) -> tuple[bytes, list[int], list[str]]:
    """Returns the JSON, the source of each node in the order of that text, and what was removed."""
    sources: list[int] = []
    removed: list[str] = []

    def plain(source: int, value: Any, path: str) -> Any:
        sources.append(source)
        if type(value) is not Members and type(value) is not Elements:
            for child in _children(value):
                plain(source, child, path)
            return value
        kept = {}
        for key, (layer, child) in value.items():
            if type(child) in _SCALARS:
                sources.append(layer)
                kept[key] = child
                continue
            below = f"{path}/{escape(key) if type(value) is Members else key}"
            if child is _REMOVED:
                removed.append(below)
            else:
                kept[key] = plain(layer, child, below)
        return kept if type(value) is Members else list(kept.values())

    return msgspec.json.encode(plain(target.source, target.value, "")), sources, removed


def sources_as_reshaped(old: Any, new: Any, sources: Iterator[int]) -> Iterator[int]:
    """Takes the source of each node of a value, and yields those of the value as it is reshaped.

    >>> list(sources_as_reshaped({"a": None, "b": "[1]"}, {"b": [1]}, iter([0, 1, 2])))
    [0, 2, 2]
    """
    yield (source := next(sources))
    if type(old) not in (dict, list):
        for child in _children(new):
            yield from sources_as_reshaped(old, child, repeat(source))
    elif type(old) is not type(new):  # a lone object, in its array
        yield from sources_as_reshaped(old, new[0], chain([source], sources))
    else:
        kept = iter(_children(new))
        for child in _children(old):
            if child is None and len(new) < len(old):
                next(sources)
            else:
                yield from sources_as_reshaped(child, next(kept), sources)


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


def _patched(
    below: Any, patch: Any, source: int, at: PathRules | None, *, may_wrap: bool = True
) -> Node:
    if at and at.naming and at.naming.entry.merge:
        if type(patch) is list:
            return Node(source, _merged(below, patch, source, at, at.naming, was_lone=False))
        if at.is_lone and may_wrap and patch is not None:
            return Node(source, _merged(below, [patch], source, at, at.naming, was_lone=True))
    if type(patch) is list:
        _require_no_directive(patch)
    if type(patch) is not dict:
        return Node(source, patch)
    if (directive := patch.pop(_DIRECTIVE, "merge")) == "delete":
        return Node(source, _REMOVED)
    if directive not in ("merge", "replace"):
        raise PatchError(f"{_DIRECTIVE} is delete or replace")
    members = Members(below if type(below) is Members else ())
    if directive == "replace":
        members = Members(dict.fromkeys(members, Node(source, _REMOVED)))
    for key, value in patch.items():
        earlier = members[key].value if key in members else None
        node = _patched(earlier, value, source, at and at.member(at.new_key(key)))
        members[key] = Node(source, _REMOVED) if value is None else node
    return Node(source, members)


def _merged(
    below: Any, patch: list[Any], source: int, at: PathRules, naming: Naming, *, was_lone: bool
) -> Elements:
    """A name's second use meets its second use below. An element with no name is always new."""
    elements, uses = Elements(below if type(below) is Elements else ()), Counter[str | None]()
    uses[None] = sum(segment.startswith("~#") for segment in elements)
    if _REPLACE in patch:
        elements = Elements(dict.fromkeys(elements, Node(source, _REMOVED)))
    for element in (element for element in patch if element != _REPLACE):
        name = _name_of(element, naming, at.element())
        if name is None and type(element) is dict and element.get(_DIRECTIVE) == "delete":
            raise PatchError(f"an element with {_DIRECTIVE}: delete lacks the key of its array")
        uses[name] += 1
        segment = escape(name or "") + (f"~#{uses[name]}" if name is None or uses[name] > 1 else "")
        earlier = elements[segment].value if segment in elements else None
        elements[segment] = _patched(
            earlier, element, source, at.element(segment), may_wrap=not was_lone
        )
    return elements


def _require_no_directive(value: Any) -> None:
    if type(value) is dict and _DIRECTIVE in value:
        raise PatchError(
            f"it has {_DIRECTIVE} in an array that is replaced whole; to merge that, give it a key"
            " and merge: true under arrays in the rules"
        )
    for child in _children(value):
        _require_no_directive(child)


def _name_of(element: Any, naming: Naming, unnamed: PathRules) -> str | None:
    """A key that is null is removed, as any member is, and so names nothing."""
    if type(element) is dict:
        element = {key: value for key, value in element.items() if value is not None}
    return naming.name_of_element(unnamed.members_that_count(element))
