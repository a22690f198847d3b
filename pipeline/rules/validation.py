"""Turns parsed options into validated ones, or into a message that names every offender."""

import difflib
import json
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.base import pointers
from pipeline.base.errors import RecordError, UsageError
from pipeline.rules.options import (
    ArrayNaming,
    Expectation,
    Override,
    RecordOptions,
    Rules,
    Tolerance,
)
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import NoLeadingSlashError
from pipeline.rules.waivers import Waiver

_OFFENDERS_SHOWN = 20
_ENTRIES: dict[str, type[BaseModel]] = {
    "overrides": Override,
    "tolerances": Tolerance,
    "expect": Expectation,
    "arrays": ArrayNaming,
    "waivers": Waiver,
    "compare_as": CompareAs,
    "rewrites": Rewrite,
    "defaults": Default,
}
_MODELS: list[type[BaseModel]] = [Rules, *_ENTRIES.values()]
_NAMES_IN = {
    model: {field.alias or name for name, field in model.model_fields.items()} for model in _MODELS
}
_NAMES = set[str]().union(*_NAMES_IN.values())
_EXACT_JSON = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)


def file_rules(data: object, origin: str) -> Rules:
    try:
        return Rules.model_validate(data)
    except ValidationError as error:
        faults = [fault_in_words(detail) + _offender(detail, data) for detail in error.errors()]
        raise refusal(origin, faults) from None


def record_options(text: bytes) -> RecordOptions:
    try:
        return RecordOptions.model_validate(_EXACT_JSON.decode(text.decode()))
    except ValidationError as error:
        faults = [fault_in_words(detail) for detail in error.errors()[:_OFFENDERS_SHOWN]]
        raise RecordError("invalid_rules", "; ".join(faults)) from None
    except (ArithmeticError, RecursionError):
        raise RecordError("invalid_rules", "an option's value is far out of range") from None


def require_labels(rules: Rules, defined: Collection[str], origin: str) -> None:
    """An override or a waiver on a label that no document can have would silently never apply."""
    whens = {f"overrides[{index}]": override.when for index, override in enumerate(rules.overrides)}
    whens |= {place: waiver.when or {} for place, waiver, _ in rules.all_waivers()}
    faults = [
        f"{place}.when.{name}: no such label; define it with --label {name}=POINTER,"
        " or as a column of --inventory"
        for place, when in whens.items()
        for name in when
        if name not in defined
    ]
    if faults:
        raise refusal(origin, faults)


def refusal(origin: str, faults: list[str]) -> UsageError:
    if len(faults) > _OFFENDERS_SHOWN:
        faults[_OFFENDERS_SHOWN:] = [f"and {len(faults) - _OFFENDERS_SHOWN} more"]
    return UsageError("\n  ".join([f"{origin} is not valid:", *faults]))


def fault_in_words(detail: Mapping[str, Any], names: Collection[str] = _NAMES) -> str:
    """Takes one of Pydantic's errors, and the names among which to look for a misspelt one."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in detail["loc"])
    place = "".join(steps).removeprefix(".") or "the top level"
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        if name in names:
            return f"{place}: this option is not allowed here"
        # In `tolerances[0]`, only the members of a tolerance would help.
        models = [_ENTRIES[step] for step in detail["loc"][:-1] if step in _ENTRIES]
        allowed = _NAMES_IN[models[-1]] if models else names
        likely = difflib.get_close_matches(name[:64], allowed, n=1)
        return f"{place}: unknown option" + "".join(f"; did you mean {name}?" for name in likely)
    if detail["type"] == "missing":
        return f"{place}: this is required"
    if detail["type"] == "model_type":
        return f"{place}: expected an object"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return f"{place}: {message[0].lower()}{message[1:]}"


def _offender(detail: Mapping[str, Any], data: Any) -> str:
    """A file's messages may quote it, which helps to find one entry among thousands."""
    given = detail["input"]
    if isinstance(detail.get("ctx", {}).get("error"), NoLeadingSlashError) and "*" not in given:
        return f" (for {given!r}, did you mean {pointers.from_dots(given)!r}?)"
    for step in detail["loc"]:
        if isinstance(data, list) or (isinstance(data, dict) and step in data):
            data = data[step]
        if isinstance(data, dict) and isinstance(data.get("field"), str):
            return f" (the entry for {data['field'][:400]})"
    return ""
