"""The types from which options are built: exact numbers, patterns and label values."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from enum import StrEnum
from functools import cache
from typing import Annotated, Any, Final, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    WrapValidator,
)

from pipeline.syntax import regexes
from pipeline.syntax.patterns import ANY_DEPTH, MAX_PATTERN_LENGTH, REGEX_PREFIX
from pipeline.syntax.values import EXACT

Scalar = str | bool | Decimal | None
Unexpected = bool | Literal["members"]

MEMBERS: Final = "members"
MAX_RECORD_ENTRIES = 200
MAX_FILE_ENTRIES = 10_000
_MAX_KEY_MEMBERS = 16


class PatternList(StrEnum):
    """The options that are lists of patterns. A path is on a list if any of its patterns match."""

    IGNORED = "ignore_fields"
    NUMERIC = "numeric_strings"
    ANY_CASE = "case_insensitive_fields"
    MAY_BE_EMPTY = "empty_equals_absent"
    ALLOWED = "allow_unexpected"
    FORBIDDEN = "forbid_unexpected"
    CRITICAL = "critical_fields"
    MINOR = "minor_fields"
    SECRET = "secret_fields"
    JSON = "json_strings"


SUBTREE_LISTS = frozenset(
    {PatternList.ALLOWED, PatternList.FORBIDDEN, PatternList.CRITICAL, PatternList.MINOR}
)
"""The lists whose patterns also cover everything below a container. Secrets are handled apart."""


class WrittenInt(int):
    """A YAML integer that keeps its spelling, such as `007`, for options that are text."""

    text: str


def as_written(value: object) -> str:
    return value.text if isinstance(value, WrittenInt) else str(value)


class NoLeadingSlashError(ValueError):
    """A pattern that is probably written with dots, as `pump.rpm`."""


def exact_decimal(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError("expected a number")
    number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if not number.is_finite() or (number and abs(float(number)) in (0, math.inf)):
        raise ValueError("expected a finite number within the range of a double")
    return Decimal(f"{EXACT.normalize(number):f}") if number else Decimal(0)


def _check_scalar(value: object) -> Scalar:
    if isinstance(value, str | bool | None):
        return value
    if not isinstance(value, int | float | Decimal):
        raise ValueError("expected a string, a number, true, false or null")
    return exact_decimal(value)


def as_json(value: Scalar) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def as_leaf(value: Scalar) -> tuple[str, str]:
    """Returns a scalar's type and text, in the form that a document's leaf has."""
    if isinstance(value, str):
        return "string", value
    type_ = "number" if isinstance(value, Decimal) else "null" if value is None else "boolean"
    return type_, as_json(value)


def _whole_number(value: object) -> int:
    number = exact_decimal(value)
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def not_null(value: object) -> object:
    """Refuses null. A YAML list with all its lines commented out must not mean "everything"."""
    if value is None:
        raise ValueError("this is empty; fill it in, or remove the whole entry")
    return value


def _check_pattern(text: str) -> str:
    if text.startswith(REGEX_PREFIX):
        return regexes.validate_regex(text)
    if not text.startswith(("/", f"{ANY_DEPTH}/")):
        raise NoLeadingSlashError(
            "a pattern starts with /, **/ or ^, and has slashes for dots, as in /pump/rpm"
        )
    if re.search(r"~(?![012#])", text):
        raise ValueError("in a pattern, write ~0 for ~, ~1 for / and ~2 for a literal *")
    return text


def unexpected_validator(limit: int) -> BeforeValidator:
    """Validates `allow_unexpected`. A plain union would report an error once for each form."""

    def validate(value: object) -> object:
        if isinstance(value, list):
            is_valid = set(_allowed_patterns(limit).validate_python(value)) != {MEMBERS}
        else:
            is_valid = isinstance(value, bool) or value == MEMBERS
        if not is_valid:
            raise ValueError("expected true, false or members, or a list of patterns")
        return value

    return BeforeValidator(validate)


@cache
def _allowed_patterns(limit: int) -> TypeAdapter[list[str]]:
    or_members = WrapValidator(lambda item, validate: item if item == MEMBERS else validate(item))
    items = Annotated[list[Annotated[Pattern, or_members]], Field(max_length=limit)]
    return TypeAdapter(items, config=ConfigDict(strict=True))


def _parse_key(value: object) -> object:
    members = value if isinstance(value, list | tuple) else [value]
    if not 0 < len(members) <= _MAX_KEY_MEMBERS or not all(isinstance(one, str) for one in members):
        raise ValueError(f"expected a member's name, or a list of up to {_MAX_KEY_MEMBERS}")
    return tuple(members) if len(members) > 1 else members[0]


def _parse_day(value: object) -> date:
    if type(value) is date:
        return value
    if isinstance(value, str) and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", value):
        with suppress(ValueError):
            return date.fromisoformat(value)
    raise ValueError("expected a date as YYYY-MM-DD")


def _parse_label_values(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(value, str | int | float | Decimal) for value in values):
        raise ValueError("expected a string, number or boolean, or a list of them")
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


_PATTERN_START = r"^(/|\*\*/|\^)"
_NUMBER = {"type": "number", "minimum": 0}
_SCALAR = {"type": ["string", "number", "boolean"]}

_TO_DECIMAL = BeforeValidator(exact_decimal)
Amount = Annotated[Decimal, Field(ge=0), _TO_DECIMAL, WithJsonSchema(_NUMBER)]
Ratio = Annotated[Decimal, Field(ge=0, le=1), _TO_DECIMAL, WithJsonSchema(_NUMBER | {"maximum": 1})]
WHOLE_NUMBER = BeforeValidator(_whole_number)
"""Annotate each `int` with this. Options are parsed exactly, so a plain one would refuse `3`."""
Pattern = Annotated[
    str,
    Field(
        min_length=1, max_length=MAX_PATTERN_LENGTH, json_schema_extra={"pattern": _PATTERN_START}
    ),
    AfterValidator(_check_pattern),
]
AnyScalar = Annotated[
    Any,
    BeforeValidator(_check_scalar),
    WithJsonSchema({"type": ["string", "number", "boolean", "null"]}),
]
Allowed = Annotated[str, Field(json_schema_extra={"pattern": f"{_PATTERN_START}|^{MEMBERS}$"})]
Day = Annotated[date, BeforeValidator(_parse_day)]
Key = Annotated[str | tuple[str, ...], BeforeValidator(_parse_key)]
_OneOrMore = Annotated[
    list[str],
    BeforeValidator(_parse_label_values),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR, "minItems": 1}]}),
]
When = Annotated[dict[str, _OneOrMore], Field(min_length=1, description="Every label must match.")]
Labels = tuple[tuple[str, str], ...]
"""A document's labels: names with their values."""


def labels_match(labels: Mapping[str, str], when: Mapping[str, list[str]]) -> bool:
    return all(labels.get(name) in values for name, values in when.items())


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Entry(Strict):
    """What every entry of `tolerances` and `expect` has, whatever its kind."""

    field: Pattern = Field(description="A path, in which * is any key and a final /* all below.")
    unit: str | None = Field(default=None, max_length=32, description="Shown in the report.")
