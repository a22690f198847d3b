"""The options that a rules file or a record may hold, with their limits.

Each kind of check brings its own options, which are gathered here.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from pipeline.rules.checks import CHECKS
from pipeline.rules.values import Entry, LabelValues, Pattern, Strict, Unexpected, whole_number

RECORD_ENTRIES = 200
RECORD_FIELDS = 2000
FILE_ENTRIES = 10_000
FILE_FIELDS = 1_000_000


def _combined(models: list[type[Strict] | None]) -> Any:
    """One model with the fields of all. Pydantic lists the fields of the last base first."""
    return create_model("Combined", __base__=tuple(filter(None, reversed(models))))


if TYPE_CHECKING:
    _CheckMembers = Entry
    _CheckOptions = Strict
else:
    _CheckMembers = _combined([kind.members for kind in CHECKS])
    _CheckOptions = _combined([kind.options for kind in CHECKS])

_TOLERANCES = [name for kind in CHECKS for name in kind.set_by]


class Tolerance(_CheckMembers):
    """How far the values at some paths may differ, and their unit."""

    @model_validator(mode="after")
    def _one_tolerance(self) -> Self:
        if len([name for name in _TOLERANCES if getattr(self, name) is not None]) > 1:
            *others, last = _TOLERANCES
            raise ValueError(f"give at most one of {', '.join(others)} and {last}")
        return self


class ArrayNaming(Strict):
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


class Options(_CheckOptions):
    """What a rules file, an override and a record have in common, at a file's limits."""

    tolerances: list[Tolerance] = _entries(FILE_ENTRIES, "The most specific entry wins.")
    ignore_fields: list[Pattern] = _entries(FILE_ENTRIES, "Matching paths get no row.")
    arrays: list[ArrayNaming] = _entries(FILE_ENTRIES, "Arrays not compared by position.")
    null_is_absent: bool = Field(default=False, description="A null member counts as not there.")
    allow_unexpected: Unexpected = Field(
        default=False,
        description="Unexpected leaves are no deviations; with members, but for extra elements.",
    )
    max_fields: Annotated[int, Field(ge=1, le=FILE_FIELDS), BeforeValidator(whole_number)] = Field(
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
    max_fields: Annotated[int, Field(ge=1, le=RECORD_FIELDS), BeforeValidator(whole_number)] = (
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
