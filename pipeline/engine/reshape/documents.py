r"""Reshapes one parsed document, in place, from the top down.

{"policy": "{\"allow\": \"get\", \"deny\": null}"}
{"policy": {"allow": "get", "deny": null}}            by json_strings: [/policy]
{"policy": {"allow": "get"}}                          by null_is_absent: true
{"policy": {"allow": ["get"]}}                        by {field: /policy/allow, lone: true}
"""

from collections import Counter
from typing import Any

from pipeline.base.errors import RecordError
from pipeline.base.json_text import parsed, validated
from pipeline.rules.path_rules import PathRules


class _Wrapper(list[Any]):
    """The array around a lone value, which is not wrapped again."""


CONTAINERS = frozenset({dict, list, _Wrapper})


def reshape_contents(container: Any, at: PathRules, opened: Counter[str]) -> None:
    """Counts in `opened` the strings that each pattern of `json_strings` opens."""
    if type(container) is not dict:
        _reshape_elements(container, at, opened)
        return
    _reshape_members(container, at)
    for key, child in container.items():
        if type(child) not in at.inert_types:
            below = at.member(key)
            if below.converts:
                container[key] = _converted(child, below, opened)
            if below.changes_below and type(container[key]) in CONTAINERS:
                reshape_contents(container[key], below, opened)


def _reshape_members(members: dict[str, Any], at: PathRules) -> None:
    if at.drops_nulls and None in members.values():
        for key in [key for key, value in members.items() if value is None]:
            del members[key]


def _reshape_elements(array: list[Any], at: PathRules, opened: Counter[str]) -> None:
    """A name cannot depend on itself, so what makes it goes by an element that has no name."""
    unnamed, may_wrap = at.element(), type(array) is not _Wrapper
    if at.inert_types.issuperset(map(type, array)):
        return
    for index, below in enumerate([unnamed] * len(array) if at.naming else at.elements(array)):
        if below.converts:
            array[index] = _converted(array[index], below, opened, may_wrap=may_wrap)
    named = array
    if at.naming and at.tells_elements_apart:
        named = [one.copy() if type(one) is dict else one for one in array]
        for members in (one for one in named if type(one) is dict):
            _reshape_members(members, unnamed)
    for element, below in zip(array, at.elements(named), strict=True):
        if below.changes_below and type(element) in CONTAINERS:
            reshape_contents(element, below, opened)


def _converted(value: Any, at: PathRules, opened: Counter[str], *, may_wrap: bool = True) -> Any:
    may_be_json = at.openers and type(value) is str and value.lstrip().startswith(("{", "["))
    if may_be_json and (inner := _container_in(value.encode())) is not None:
        value = inner
        for pattern in at.openers:
            opened[pattern] += 1
    is_lone = at.is_lone and may_wrap and value is not None and type(value) is not list
    return _Wrapper([value]) if is_lone else value


def _container_in(text: bytes) -> Any:
    """Takes text that starts with a bracket. Returns None if it is no JSON."""
    try:
        validated(text, "the string")
    except RecordError as error:
        if error.reason == "too_large":
            raise RecursionError from None
        return None
    return parsed(text)
