r"""Reshapes one parsed document in place, from the top down.

Each line is what one option makes of the line before:

    {"iam:policy": "{\"allow\": \"get\", \"deny\": null}"}
    {"policy": "{\"allow\": \"get\", \"deny\": null}"}    rewrites, with keys: true
    {"policy": {"allow": "get", "deny": null}}            json_strings: [/policy]
    {"policy": {"allow": "get"}}                          null_is_absent: true
    {"policy": {"allow": ["get"]}}                        {field: /policy/allow, lone: true}

Pairs the objects and arrays in `unordered` arrays, which have no names and go by their numbers.

The observed ones move to the places of their partners. A gap keeps the number of a target's element
that has no partner:

    target     [{"p": 80}, {"p": 443}, {"p": 22}]
    observed   [{"p": 22}, {"p": 80}]
    becomes    [{"p": 80}, ?, {"p": 22}]
"""

from collections import Counter, defaultdict
from itertools import count, repeat
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.rules.path_rules import PathRules
from pipeline.rules.spellings import NewKeys
from pipeline.support.errors import RecordError
from pipeline.syntax import regexes
from pipeline.syntax.json_text import parsed, validated
from pipeline.syntax.values import canonical_string, exact_number, plain_decimal


class SameKeysError(Exception):
    """Rewrites have made two keys of one object the same."""


class _Wrapper(list[Any]):
    """The array around a lone value, which is not wrapped again."""


CONTAINERS = frozenset({dict, list, _Wrapper})


def reshape_contents(container: Any, at: PathRules, opened: Counter[str]) -> None:
    """Counts in `opened` the strings that each pattern of `json_strings` opens."""
    inert_types = at.inert_types
    if type(container) is not dict:
        if not inert_types.issuperset(map(type, container)):
            _reshape_elements(container, at, opened)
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
                container[key] = value = _converted(child, below, opened)
            if below.changes_below and type(value) in CONTAINERS:
                reshape_contents(value, below, opened)


def _rewrite_keys(members: dict[str, Any], new_keys: NewKeys) -> None:
    written = members.copy()
    members.clear()
    for key, value in written.items():
        members[new_keys[key]] = value
    if len(members) < len(written):
        raise SameKeysError


def _reshape_elements(array: list[Any], at: PathRules, opened: Counter[str]) -> None:
    """A name cannot depend on itself, so what makes it goes by an element that has no name."""
    unnamed, may_wrap = at.element(), type(array) is not _Wrapper
    if at.converts_below:
        each = zip(array, repeat(unnamed) if at.naming else at.elements(array), strict=False)
        array[:] = [
            _converted(one, below, opened, may_wrap=may_wrap) if below.converts else one
            for one, below in each
        ]
    named = map(unnamed.members_that_count, array) if at.naming else array
    for element, below in zip(array, at.elements(named), strict=False):
        if below.changes_below and type(element) in CONTAINERS:
            reshape_contents(element, below, opened)


def _converted(value: Any, at: PathRules, opened: Counter[str], *, may_wrap: bool = True) -> Any:
    may_be_json = at.openers and type(value) is str and ("{" in value or "[" in value)
    if may_be_json and (inner := _container_in(value)) is not None:
        value = inner
        for pattern in at.openers:
            opened[pattern] += 1
    is_lone = at.is_lone and may_wrap and value is not None and type(value) is not list
    return _Wrapper([value]) if is_lone else value


def _container_in(string: str) -> Any:
    """Returns the JSON object or array that a string holds, if it holds one."""
    if not string.lstrip().startswith(("{", "[")):
        return None
    try:
        validated(text := string.encode(), "the string")
    except RecordError as error:
        if error.reason == "too_large":
            raise RecursionError from None
        return None
    return parsed(text)


GAP_ELEMENT = object()

_SORTED = msgspec.json.Encoder(order="sorted")
_MAY_HAVE_ANOTHER_SPELLING = r"\.[0-9]*0[,\]}]|[0-9][eE]|-0|[^\x00-\x7f]"
"""JSON with no match has only plain numbers and ASCII, and so is canonical as it stands."""


class Partners:
    """A container of a target, ready to meet that of any number of observed documents."""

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
            segment: Partners(child, below)
            for segment, child, below in (at.children(target) if at.is_unordered_below else ())
            if (below.is_unordered or below.is_unordered_below) and type(child) in CONTAINERS
        }

    def pair_with(self, observed: Any) -> None:
        """Takes the observed value at the same path, and moves the elements in it."""
        if self._numbers and isinstance(observed, list):
            observed[:] = self._in_order(observed)
        if self._below and type(observed) in CONTAINERS:
            for segment, child in self._at.segments(observed):
                if segment in self._below:
                    self._below[segment].pair_with(child)

    def _in_order(self, observed: list[Any]) -> list[Any]:
        """Each element meets an equal one, the rest meet in their order, and scalars stay put."""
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
        return _SORTED.encode(_canonical(element, folds_case))
    return text


def _canonical(value: Any, folds_case: bool) -> Any:
    if type(value) is str:
        return canonical_string(value, folds_case)
    if type(value) is Raw:
        text = bytes(value).decode()
        return value if exact_number(text) is None else Raw(plain_decimal(text))
    if type(value) is dict:
        return {key: _canonical(child, folds_case) for key, child in value.items()}
    if isinstance(value, list):
        return [_canonical(child, folds_case) for child in value]
    return value
