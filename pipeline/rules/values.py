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
from pipeline.syntax.patterns import ANY_DEPTH, LONGEST_PATTERN, REGEX
from pipeline.syntax.values import EXACT

Scalar = str | bool | Decimal | None
Unexpected = bool | Literal["members"]

MEMBERS: Final = "members"
RECORD_ENTRIES = 200
FILE_ENTRIES = 10_000
_KEY_MEMBERS = 16


class Listed(StrEnum):
    """The options that are lists of patterns. A path is on a list if any of its patterns match."""

    IGNORED = "ignore_fields"
    NUMERIC = "numeric_strings"
    ANY_CASE = "case_insensitive_fields"
    MAY_BE_EMPTY = "empty_equals_absent"
    ALLOWED = "allow_unexpected"
    CLOSED = "forbid_unexpected"
    CRITICAL = "critical_fields"
    MINOR = "minor_fields"
    SECRET = "secret_fields"
    JSON = "json_strings"


COVERING = frozenset({Listed.ALLOWED, Listed.CLOSED, Listed.CRITICAL, Listed.MINOR})
"""The lists in which a pattern that matches a container covers all below it, secrets aside."""


class WrittenInt(int):
    """A YAML integer that remembers its spelling, for the options that are text: `007`."""

    text: str


def as_written(value: object) -> str:
    return value.text if isinstance(value, WrittenInt) else str(value)


class NoLeadingSlashError(ValueError):
    """A pattern that is probably written with dots, as `pump.rpm`."""


def exact(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError("expected a number")
    number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if not number.is_finite() or (number and abs(float(number)) in (0, math.inf)):
        raise ValueError("expected a finite number within the range of a double")
    return Decimal(f"{EXACT.normalize(number):f}") if number else Decimal(0)


def _scalar(value: object) -> Scalar:
    if isinstance(value, str | bool | None):
        return value
    if not isinstance(value, int | float | Decimal):
        raise ValueError("expected a string, a number, true, false or null")
    return exact(value)


def as_json(value: Scalar) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def as_leaf(value: Scalar) -> tuple[str, str]:
    """Returns its type and its text, as a document's leaf has them."""
    if isinstance(value, str):
        return "string", value
    type_ = "number" if isinstance(value, Decimal) else "null" if value is None else "boolean"
    return type_, as_json(value)


def whole_number(value: object) -> int:
    number = exact(value)
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def not_null(value: object) -> object:
    """A list whose last line is commented out is null, and must not come to mean everything."""
    if value is None:
        raise ValueError("this is empty; fill it in, or remove the whole entry")
    return value


def _pattern(text: str) -> str:
    if text.startswith(REGEX):
        return regexes.checked(text)
    if not text.startswith(("/", f"{ANY_DEPTH}/")):
        raise NoLeadingSlashError(
            "a pattern starts with /, **/ or ^, and has slashes for dots, as in /pump/rpm"
        )
    if re.search(r"~(?![012#])", text):
        raise ValueError("in a pattern, write ~0 for ~, ~1 for / and ~2 for a literal *")
    return text


def allowance(limit: int) -> BeforeValidator:
    """Validates `allow_unexpected`. A plain union would tell a fault once for each of its forms."""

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


def _key(value: object) -> object:
    members = value if isinstance(value, list | tuple) else [value]
    if not 0 < len(members) <= _KEY_MEMBERS or not all(
        isinstance(member, str) for member in members
    ):
        raise ValueError(f"expected a member's name, or a list of up to {_KEY_MEMBERS}")
    return tuple(members) if len(members) > 1 else members[0]


def _day(value: object) -> date:
    if type(value) is date:
        return value
    if isinstance(value, str) and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", value):
        with suppress(ValueError):
            return date.fromisoformat(value)
    raise ValueError("expected a date as YYYY-MM-DD")


def _label_values(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(value, str | int | float | Decimal) for value in values):
        raise ValueError("expected a string, number or boolean, or a list of them")
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


_START = r"^(/|\*\*/|\^)"
_NUMBER = {"type": "number", "minimum": 0}
SCALAR = {"type": ["string", "number", "boolean"]}

Amount = Annotated[Decimal, Field(ge=0), BeforeValidator(exact), WithJsonSchema(_NUMBER)]
Ratio = Annotated[
    Decimal, Field(ge=0, le=1), BeforeValidator(exact), WithJsonSchema(_NUMBER | {"maximum": 1})
]
Pattern = Annotated[
    str,
    Field(min_length=1, max_length=LONGEST_PATTERN, json_schema_extra={"pattern": _START}),
    AfterValidator(_pattern),
]
AnyScalar = Annotated[
    Any, BeforeValidator(_scalar), WithJsonSchema({"type": ["string", "number", "boolean", "null"]})
]
Allowed = Annotated[str, Field(json_schema_extra={"pattern": f"{_START}|^{MEMBERS}$"})]
Day = Annotated[date, BeforeValidator(_day)]
Key = Annotated[str | tuple[str, ...], BeforeValidator(_key)]
LabelValues = Annotated[
    list[str],
    BeforeValidator(_label_values),
    WithJsonSchema({"anyOf": [SCALAR, {"type": "array", "items": SCALAR, "minItems": 1}]}),
]
When = Annotated[dict[str, LabelValues], Field(min_length=1, description="Every label must match.")]
Labels = tuple[tuple[str, str], ...]
"""A document's labels: names with their values."""


def meets(labels: Mapping[str, str], when: Mapping[str, list[str]]) -> bool:
    return all(labels.get(name) in values for name, values in when.items())


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Entry(Strict):
    """What every entry of `tolerances` and `expect` has, whatever its kind."""

    field: Pattern = Field(description="A path, in which * is any key and a final /* all below.")
    unit: str | None = Field(default=None, max_length=32, description="Shown in the report.")
