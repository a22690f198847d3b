"""The types from which options are built: exact numbers, patterns and label values."""

import math
import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from pipeline.base.canonical import EXACT


class NoLeadingSlashError(ValueError):
    """A pattern that is probably written with dots, as `pump.rpm`."""


def _exact(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError("expected a number")
    number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if not number.is_finite() or (number and abs(float(number)) in (0, math.inf)):
        raise ValueError("expected a finite number within the range of a double")
    return Decimal(f"{EXACT.normalize(number):f}") if number else Decimal(0)


def whole_number(value: object) -> int:
    number = _exact(value)
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def _pattern(text: str) -> str:
    if not text.startswith("/"):
        raise NoLeadingSlashError(
            "a pattern starts with / and has slashes for dots, as in /pump/rpm"
        )
    if re.search(r"~(?![012#])", text):
        raise ValueError("in a pattern, write ~0 for ~, ~1 for / and ~2 for a literal *")
    return text


def _allowance(value: object) -> object:
    if not isinstance(value, bool) and value != "members":
        raise ValueError("expected true, false or members")
    return value


def _label_values(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(one, str | int | float | Decimal) for one in values):
        raise ValueError("expected a string, number or boolean, or a list of them")
    return [str(one).lower() if isinstance(one, bool) else str(one) for one in values]


_NUMBER = {"type": "number", "minimum": 0}
_SCALAR = {"type": ["string", "number", "boolean"]}

Amount = Annotated[Decimal, Field(ge=0), BeforeValidator(_exact), WithJsonSchema(_NUMBER)]
Ratio = Annotated[
    Decimal, Field(ge=0, le=1), BeforeValidator(_exact), WithJsonSchema(_NUMBER | {"maximum": 1})
]
Pattern = Annotated[
    str,
    Field(min_length=1, max_length=400, json_schema_extra={"pattern": "^/"}),
    AfterValidator(_pattern),
]
Unexpected = Annotated[bool | Literal["members"], BeforeValidator(_allowance)]
LabelValues = Annotated[
    list[str],
    BeforeValidator(_label_values),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR, "minItems": 1}]}),
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Entry(Strict):
    """What every entry of `tolerances` has, whatever its kind of check."""

    field: Pattern = Field(description="A path, in which * is any key and a final /* all below.")
    unit: str | None = Field(default=None, max_length=32, description="Shown in the report.")
