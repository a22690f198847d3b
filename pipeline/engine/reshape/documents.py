r"""Reshapes one parsed document in place, from the top down.

Each line is what one option makes of the line before:

    {"iam:policy": "{\"allow\": \"get\", \"deny\": null}"}
    {"policy": "{\"allow\": \"get\", \"deny\": null}"}    rewrites, with keys: true
    {"policy": {"allow": "get", "deny": null}}            json_strings: [/policy]
    {"policy": {"allow": "get"}}                          null_is_absent: true
    {"policy": {"allow": ["get"]}}                        {field: /policy/allow, lone: true}
"""

from collections import Counter, defaultdict
from itertools import count, repeat
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.rules.path_rules import PathRules
from pipeline.rules.spellings import RewrittenKeys
from pipeline.support.errors import RecordError
from pipeline.syntax import regexes
from pipeline.syntax.json_text import parse_lossless, validate_json
from pipeline.syntax.values import canonical_string, exact_number, plain_decimal


class KeyCollisionError(Exception):
    """Rewrites have made two keys of one object the same."""


class _LoneArray(list[Any]):
    """The array around a lone value, which is not wrapped again."""


CONTAINERS = frozenset({dict, list, _LoneArray})
GAP_ELEMENT = object()


def reshape_contents(container: Any, at: PathRules, counts: Counter[str]) -> None:
    """Reshapes a container, and counts the strings that each pattern of `json_strings` parses."""
    inert_types = at.inert_types
    if type(container) is not dict:
        if not inert_types.issuperset(map(type, container)):
            _reshape_elements(container, at, counts)
        return
    if at.new_keys is not None and not at.new_keys.unchanged.issuperset(container):
        _rewrite_keys(container, at.new_keys)
    if at.drops_nulls and None in container.values():
        for key in [key for key, value in container.items() if value is None]:
            del container[key]
    for key, child in container.items():
        if type(child) not in inert_types:
            below, value = at.member(key), child
            if below.converts:
                container[key] = value = _convert(child, below, counts)
            if below.changes_below and type(value) in CONTAINERS:
                reshape_contents(value, below, counts)


def _rewrite_keys(members: dict[str, Any], new_keys: RewrittenKeys) -> None:
    written = members.copy()
    members.clear()
    for key, value in written.items():
        members[new_keys[key]] = value
    if len(members) < len(written):
        raise KeyCollisionError


def _reshape_elements(array: list[Any], at: PathRules, counts: Counter[str]) -> None:
    """Reshapes an array. A name cannot depend on itself, so it is made under `unnamed` rules."""
    unnamed, may_wrap = at.element(), type(array) is not _LoneArray
    if at.converts_below:
        with_rules = zip(array, repeat(unnamed) if at.naming else at.elements(array), strict=False)
        array[:] = [
            _convert(item, below, counts, may_wrap=may_wrap) if below.converts else item
            for item, below in with_rules
        ]
    named = map(unnamed.normalise_members, array) if at.naming else array
    for element, below in zip(array, at.elements(named), strict=False):
        if below.changes_below and type(element) in CONTAINERS:
            reshape_contents(element, below, counts)


def _convert(value: Any, at: PathRules, counts: Counter[str], *, may_wrap: bool = True) -> Any:
    may_be_json = at.openers and type(value) is str and ("{" in value or "[" in value)
    if may_be_json and (inner := _parse_json_string(value)) is not None:
        value = inner
        for pattern in at.openers:
            counts[pattern] += 1
    is_lone = at.is_lone and may_wrap and value is not None and type(value) is not list
    return _LoneArray([value]) if is_lone else value


def _parse_json_string(string: str) -> Any:
    """Returns the JSON object or array that a string holds, if it holds one."""
    if not string.lstrip().startswith(("{", "[")):
        return None
    try:
        validate_json(text := string.encode(), "the string")
    except RecordError as error:
        if error.reason == "too_large":
            raise RecursionError from None
        return None
    return parse_lossless(text)


_SORTED = msgspec.json.Encoder(order="sorted")
_MAY_HAVE_ANOTHER_SPELLING = r"\.[0-9]*0[,\]}]|[0-9][eE]|-0|[^\x00-\x7f]"
"""JSON with no match has only plain numbers and ASCII, and so is canonical as it stands."""


class ElementPairer:
    """Pairs the containers in a target's `unordered` arrays with those of observed documents.

    These elements have no names, and go by their numbers. So each observed element moves to the
    position of its partner, and a gap keeps the number of a target's element that has no partner:

        target     [{"p": 80}, {"p": 443}, {"p": 22}]
        observed   [{"p": 22}, {"p": 80}]
        becomes    [{"p": 80}, ?, {"p": 22}]
    """

    def __init__(self, target: Any, at: PathRules) -> None:
        self._folds_case = bool(at.naming and at.naming.folds)
        self._numbers = defaultdict[bytes, list[int]](list)
        """The numbers of the elements, by their content."""
        if at.is_unordered and isinstance(target, list):
            containers = (element for element in target if type(element) in CONTAINERS)
            for number, element in enumerate(containers):
                self._numbers[_canonical_json(element, self._folds_case)].append(number)
        self._at = at
        self._below = {
            segment: ElementPairer(child, below)
            for segment, child, below in (at.children(target) if at.is_unordered_below else ())
            if (below.is_unordered or below.is_unordered_below) and type(child) in CONTAINERS
        }

    def pair_with(self, observed: Any) -> None:
        """Moves the elements in the observed value that has the same path as this target."""
        if self._numbers and isinstance(observed, list):
            observed[:] = self._reorder(observed)
        if self._below and type(observed) in CONTAINERS:
            for segment, child in self._at.segments(observed):
                if segment in self._below:
                    self._below[segment].pair_with(child)

    def _reorder(self, observed: list[Any]) -> list[Any]:
        """Pairs equal elements first, and the rest in their order. Scalars stay where they are."""
        by_number, others, uses = {}, [], defaultdict[bytes, int](int)
        for element in observed:
            if type(element) in CONTAINERS:
                content = _canonical_json(element, self._folds_case)
                if uses[content] < len(numbers := self._numbers.get(content, ())):
                    by_number[numbers[uses[content]]] = element
                    uses[content] += 1
                else:
                    others.append(element)
        unused = (number for number in count() if number not in by_number)
        by_number |= dict(zip(unused, others, strict=False))

        ordered, numbers_in_order, last = [], iter(sorted(by_number)), -1
        for element in observed:
            if type(element) in CONTAINERS:
                number = next(numbers_in_order)
                ordered += [GAP_ELEMENT] * (number - last - 1) + [by_number[number]]
                last = number
            else:
                ordered.append(element)
        return ordered


def _canonical_json(element: Any, folds_case: bool) -> bytes:
    """Returns the same text for equal elements.

    >>> _canonical_json({"b": Raw("4.50"), "a": "Up"}, folds_case=True)
    b'{"a":"up","b":4.5}'
    """
    text = _SORTED.encode(element)
    if folds_case or regexes.matcher(_MAY_HAVE_ANOTHER_SPELLING)(text.decode()):
        return _SORTED.encode(_canonicalize(element, folds_case))
    return text


def _canonicalize(value: Any, folds_case: bool) -> Any:
    if type(value) is str:
        return canonical_string(value, folds_case)
    if type(value) is Raw:
        text = bytes(value).decode()
        return value if exact_number(text) is None else Raw(plain_decimal(text))
    if type(value) is dict:
        return {key: _canonicalize(child, folds_case) for key, child in value.items()}
    if isinstance(value, list):
        return [_canonicalize(child, folds_case) for child in value]
    return value
