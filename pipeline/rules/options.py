"""The options that a rules file or a record may hold, with their limits."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from pipeline.base.canonical import EXACT

RECORD_ENTRIES = 200
RECORD_FIELDS = 2000
FILE_ENTRIES = 10_000
FILE_FIELDS = 1_000_000


def _exact(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError("expected a number")
    number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
    if not number.is_finite() or (number and abs(float(number)) in (0, math.inf)):
        raise ValueError("expected a finite number within the range of a double")
    return Decimal(f"{EXACT.normalize(number):f}") if number else Decimal(0)


def _whole(value: object) -> int:
    number = _exact(value)
    if number != number.to_integral_value():
        raise ValueError("expected a whole number")
    return int(number)


def _pattern(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("a pattern starts with / and has slashes for dots, as in /pump/rpm")
    if re.search(r"~(?![012#])", text):
        raise ValueError("in a pattern, write ~0 for ~, ~1 for / and ~2 for a literal *")
    return text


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
LabelValues = Annotated[
    list[str],
    BeforeValidator(_label_values),
    WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR, "minItems": 1}]}),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Tolerance(_Strict):
    """How far the values at some paths may differ, and their unit."""

    field: Pattern = Field(description="A path, in which * is any key and a final /* all below.")
    tolerance_abs: Amount | None = Field(
        default=None, description="The greatest difference allowed."
    )
    tolerance_ratio: Ratio | None = Field(default=None, description="A share of the larger number.")
    min_abs: Amount | None = Field(
        default=None, description="What tolerance_ratio allows at least."
    )
    tolerance_seconds: Amount | None = Field(default=None, description="For RFC 3339 timestamps.")
    unit: str | None = Field(default=None, max_length=32, description="Shown in the report.")

    @model_validator(mode="after")
    def _one_tolerance(self) -> Self:
        if (self.tolerance_abs, self.tolerance_ratio, self.tolerance_seconds).count(None) < 2:
            raise ValueError(
                "give at most one of tolerance_abs, tolerance_ratio and tolerance_seconds"
            )
        if self.min_abs is not None and self.tolerance_ratio is None:
            raise ValueError("min_abs needs a tolerance_ratio beside it")
        return self


class ArrayNaming(_Strict):
    """Arrays whose elements are matched by name instead of by position."""

    field: Pattern = Field(description="The array's own path; each * is one segment.")
    key: str | None = Field(default=None, description="The member that names each element.")
    unordered: bool = Field(default=False, description="Scalar elements are named by their value.")

    @model_validator(mode="after")
    def _one_naming(self) -> Self:
        if (self.key is not None) == self.unordered:
            raise ValueError("give either key or unordered: true, and not both")
        return self


def _entries(limit: int, description: str) -> Any:
    return Field(default_factory=list, max_length=limit, description=description)


class Options(_Strict):
    """What a rules file, an override and a record have in common, at a file's limits."""

    tolerances: list[Tolerance] = _entries(FILE_ENTRIES, "The most specific entry wins.")
    ignore_fields: list[Pattern] = _entries(FILE_ENTRIES, "Matching paths get no row.")
    arrays: list[ArrayNaming] = _entries(FILE_ENTRIES, "Arrays not compared by position.")
    default_tolerance_ratio: Ratio = Field(
        default=Decimal(0), description="Where no entry gives one."
    )
    case_insensitive_strings: bool = Field(
        default=False, description="Fold the case of string values."
    )
    null_is_absent: bool = Field(default=False, description="A null member counts as not there.")
    allow_unexpected: bool = Field(
        default=False, description="Unexpected leaves are no deviations."
    )
    max_fields: Annotated[int, Field(ge=1, le=FILE_FIELDS), BeforeValidator(_whole)] = Field(
        default=RECORD_FIELDS, description="A pair with more leaves than this is rejected."
    )

    def path_patterns(self) -> Iterator[str]:
        """The patterns that are matched against rows, unlike those of `arrays`."""
        yield from (entry.field for entry in self.tolerances)
        yield from self.ignore_fields


class RecordOptions(Options):
    """Options inside a record, whose limits are lower."""

    tolerances: list[Tolerance] = _entries(RECORD_ENTRIES, "")
    ignore_fields: list[Pattern] = _entries(RECORD_ENTRIES, "")
    arrays: list[ArrayNaming] = _entries(RECORD_ENTRIES, "")
    max_fields: Annotated[int, Field(ge=1, le=RECORD_FIELDS), BeforeValidator(_whole)] = (
        RECORD_FIELDS
    )


class Override(Options):
    """Options for the documents that have certain labels."""

    when: dict[str, LabelValues] = Field(min_length=1, description="Every label must match.")

    def applies_to(self, labels: dict[str, str]) -> bool:
        return all(labels.get(name) in values for name, values in self.when.items())


class Rules(Options):
    """A twindiff rules file."""

    overrides: list[Override] = _entries(FILE_ENTRIES, "Laid over the file's options, in order.")
    json_schema: str | None = Field(
        default=None, alias="$schema", exclude=True, description="For editors."
    )
