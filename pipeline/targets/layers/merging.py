"""Merges layers as JSON Merge Patches (RFC 7396), and tracks which layer set each value.

>>> base = apply_patch(EMPTY, b'{"ntp": {"on": true, "port": 123}, "dns": [1, 2]}', source=0)
>>> site = apply_patch(base, b'{"ntp": {"on": null}, "dns": [3]}', source=1)
>>> serialize_target(site)  # a source for the root, ntp, port, dns and its element
(b'{"ntp":{"port":123},"dns":[3]}', [1, 1, 0, 1, 1], ['/ntp/on'])

`$patch` is as in Kubernetes' strategic merge: `delete` removes the object that holds it, and
`replace` discards what earlier layers put there.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from pipeline.rules.book import ElementNaming
from pipeline.rules.path_rules import PathRules
from pipeline.syntax.json_text import LOSSLESS_DECODER
from pipeline.syntax.pointers import escape
from pipeline.syntax.values import MAX_DEPTH

_DIRECTIVE = "$patch"
_REPLACE = {_DIRECTIVE: "replace"}
"""An array with this element replaces the earlier array, and is not merged with it."""
_REMOVED = object()
_SCALARS = frozenset({str, Raw, bool})


class PatchError(Exception):
    """A layer has a `$patch` that cannot be applied."""


class MergedNode(NamedTuple):
    """A value and its layer. Nodes never change, so targets share the subtrees they have alike."""

    source: int
    """The last layer that had anything at this path."""
    value: Any
    """`_MergedObject`, `_MergedArray`, `_REMOVED`, or a scalar or list from that layer alone."""


class _MergedObject(dict[str, MergedNode]):
    """An object's members, by key."""


class _MergedArray(dict[str, MergedNode]):
    """The elements of an array with `merge: true`, by their path segments."""


EMPTY = MergedNode(0, _MergedObject())


def apply_patch(
    base: MergedNode, patch: bytes, source: int, rules: PathRules | None = None
) -> MergedNode:
    """Merges a valid JSON object that is not too deep onto `base`. Merging arrays needs `rules`."""
    node = _merge_value(base.value, LOSSLESS_DECODER.decode(patch.decode()), source, rules)
    if node.value is _REMOVED:
        raise PatchError(f"{_DIRECTIVE}: delete cannot remove a whole target")
    return node


def _merge_value(
    base: Any, patch: Any, source: int, rules: PathRules | None, *, may_wrap: bool = True
) -> MergedNode:
    if rules and rules.naming and rules.naming.entry.merge:
        if type(patch) is list:
            return _merge_array(base, patch, source, rules, rules.naming, was_lone=False)
        if rules.is_lone and may_wrap and patch is not None:
            return _merge_array(base, [patch], source, rules, rules.naming, was_lone=True)
    if type(patch) is list:
        _require_no_directive(patch)
    if type(patch) is not dict:
        return MergedNode(source, patch)
    if (directive := patch.pop(_DIRECTIVE, "merge")) == "delete":
        return MergedNode(source, _REMOVED)
    if directive not in ("merge", "replace"):
        raise PatchError(f"{_DIRECTIVE} is delete or replace")
    members = _MergedObject(base if type(base) is _MergedObject else ())
    if directive == "replace":
        members = _MergedObject(dict.fromkeys(members, MergedNode(source, _REMOVED)))
    for key, value in patch.items():
        earlier = members[key].value if key in members else None
        node = _merge_value(earlier, value, source, rules and rules.member(rules.new_key(key)))
        members[key] = MergedNode(source, _REMOVED) if value is None else node
    return MergedNode(source, members)


def _merge_array(
    base: Any,
    patch: list[Any],
    source: int,
    rules: PathRules,
    naming: ElementNaming,
    *,
    was_lone: bool,
) -> MergedNode:
    """Merges elements by name, the nth duplicate with the nth. Unnamed elements are appended."""
    elements, uses = _MergedArray(base if type(base) is _MergedArray else ()), Counter[str | None]()
    uses[None] = sum(segment.startswith("~#") for segment in elements)
    if _REPLACE in patch:
        elements = _MergedArray(dict.fromkeys(elements, MergedNode(source, _REMOVED)))
    for element in (element for element in patch if element != _REPLACE):
        name = _element_name(element, naming, rules.element())
        if name is None and type(element) is dict and element.get(_DIRECTIVE) == "delete":
            raise PatchError(f"an element with {_DIRECTIVE}: delete lacks the key of its array")
        uses[name] += 1
        segment = escape(name or "") + (f"~#{uses[name]}" if name is None or uses[name] > 1 else "")
        earlier = elements[segment].value if segment in elements else None
        inner = rules.element(segment)
        elements[segment] = _merge_value(earlier, element, source, inner, may_wrap=not was_lone)
    return MergedNode(source, elements)


def _require_no_directive(value: Any) -> None:
    if type(value) is dict and _DIRECTIVE in value:
        raise PatchError(
            f"it has {_DIRECTIVE} in an array that is replaced whole; to merge that, give it a key"
            " and merge: true under arrays in the rules"
        )
    for child in _children(value):
        _require_no_directive(child)


def _element_name(element: Any, naming: ElementNaming, unnamed: PathRules) -> str | None:
    # A patch removes members that are null, so a null key names nothing.
    if type(element) is dict:
        element = {key: value for key, value in element.items() if value is not None}
    return naming.name_of_element(unnamed.normalise_members(element))


def serialize_target(target: MergedNode) -> tuple[bytes, list[int], list[str]]:
    """Returns the JSON, each node's source in document order, and the paths that were removed."""
    sources: list[int] = []
    removed: list[str] = []

    def to_plain(source: int, value: Any, path: str) -> Any:
        sources.append(source)
        if type(value) is not _MergedObject and type(value) is not _MergedArray:
            for child in _children(value):
                to_plain(source, child, path)
            return value
        kept = {}
        for key, (layer, child) in value.items():
            if type(child) in _SCALARS:
                sources.append(layer)
                kept[key] = child
                continue
            child_path = f"{path}/{escape(key) if type(value) is _MergedObject else key}"
            if child is _REMOVED:
                removed.append(child_path)
            else:
                kept[key] = to_plain(layer, child, child_path)
        return kept if type(value) is _MergedObject else list(kept.values())

    return msgspec.json.encode(to_plain(target.source, target.value, "")), sources, removed


def trace_sources(old: Any, new: Any, sources: Iterator[int]) -> Iterator[int]:
    """Yields the source of each node of the reshaped value `new`, given the `sources` of `old`.

    >>> list(trace_sources({"a": None, "b": "[1]"}, {"b": [1]}, iter([0, 1, 2])))
    [0, 2, 2]
    """
    yield (source := next(sources))
    if type(old) not in (dict, list):
        for child in _children(new):
            yield from trace_sources(old, child, repeat(source))
    elif type(old) is not type(new):  # `lone` has wrapped the object in an array
        yield from trace_sources(old, new[0], chain([source], sources))
    else:
        kept = iter(_children(new))
        for child in _children(old):
            if child is None and len(new) < len(old):
                next(sources)
            else:
                yield from trace_sources(child, next(kept), sources)


def is_too_deep(document: bytes) -> bool:
    if document.count(b"{") + document.count(b"[") <= MAX_DEPTH:
        return False
    try:
        level = [LOSSLESS_DECODER.decode(document.decode())]
    except RecursionError:
        return True
    for _ in range(MAX_DEPTH):
        level = [child for value in level for child in _children(value)]
    return any(isinstance(value, dict | list) for value in level)


def _children(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) is list else ()
