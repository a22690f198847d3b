r"""Reshapes one parsed document, from the top down. The document itself is left as it is.

{"policy": "{\"allow\": \"get\", \"deny\": null}"}
{"policy": {"allow": "get", "deny": null}}            by json_strings: [/policy]
{"policy": {"allow": "get"}}                          by null_is_absent: true
{"policy": {"allow": ["get"]}}                        by {field: /policy/allow, lone: true}
"""

from collections import Counter
from typing import Any

from pipeline.base.errors import RecordError
from pipeline.base.json_text import WHOLE, validated
from pipeline.rules.path_rules import PathRules


class _Wrapper(list[Any]):
    """The array around a lone value, which is not wrapped again."""


CONTAINERS = frozenset({dict, list, _Wrapper})


def reshaped(value: Any, at: PathRules, opened: Counter[str]) -> Any:
    """Counts in `opened` the strings that each pattern of `json_strings` opens."""
    if at.converts:
        value = _converted(value, at, opened)
    return _with_contents_reshaped(value, at, opened)


def _converted(value: Any, at: PathRules, opened: Counter[str], *, may_wrap: bool = True) -> Any:
    if at.openers and type(value) is str and (inner := _container_in(value)) is not None:
        value = inner
        for pattern in at.openers:
            opened[pattern] += 1
    is_lone = at.is_lone and may_wrap and value is not None and type(value) is not list
    return _Wrapper([value]) if is_lone else value


def _with_contents_reshaped(value: Any, at: PathRules, opened: Counter[str]) -> Any:
    if not at.changes_below or type(value) not in CONTAINERS:
        return value
    if type(value) is not dict:
        return _elements(value, at, opened)
    members = _members(value, at)
    return members | {
        key: reshaped(child, below, opened)
        for key, child in members.items()
        if (at.converts_below or type(child) in CONTAINERS) and (below := at.member(key)).changes
    }


def _members(members: dict[str, Any], at: PathRules) -> dict[str, Any]:
    if at.ruleset.null_is_absent and None in members.values():
        members = {key: value for key, value in members.items() if value is not None}
    return members


def _elements(array: list[Any], at: PathRules, opened: Counter[str]) -> list[Any]:
    """A name cannot depend on itself, so what makes it goes by an element that has no name."""
    unnamed, may_wrap = at.element(), type(array) is not _Wrapper
    if at.converts_below:
        each = [unnamed] * len(array) if at.naming else at.elements(array)
        array = [
            _converted(element, below, opened, may_wrap=may_wrap)
            for element, below in zip(array, each, strict=True)
        ]
    named = array
    if at.naming and at.tells_elements_apart:
        named = [_members(one, unnamed) if type(one) is dict else one for one in array]
    return [
        _with_contents_reshaped(element, below, opened) if type(element) in CONTAINERS else element
        for element, below in zip(array, at.elements(named), strict=True)
    ]


def _container_in(text: str) -> Any:
    """Returns the JSON object or array that a string holds, if it holds one."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        validated(text.encode(), "the string")
    except RecordError as error:
        if error.reason == "too_large":
            raise RecursionError from None
        return None
    return WHOLE.decode(text)
