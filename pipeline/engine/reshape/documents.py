r"""Reshapes one parsed document in place, from the top down.

Each line is what one option makes of the line before:

    {"iam:policy": "{\"allow\": \"get\", \"deny\": null}"}
    {"policy": "{\"allow\": \"get\", \"deny\": null}"}    rewrites, with keys: true
    {"policy": {"allow": "get", "deny": null}}            json_strings: [/policy]
    {"policy": {"allow": "get"}}                          null_is_absent: true
    {"policy": {"allow": ["get"]}}                        {field: /policy/allow, lone: true}
"""

from collections import Counter
from itertools import repeat
from typing import Any

from pipeline.base.errors import RecordError
from pipeline.base.json_text import parsed, validated
from pipeline.rules.path_rules import PathRules
from pipeline.rules.spellings import NewKeys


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
