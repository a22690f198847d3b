"""The options that a rules file or a record may hold, with their limits.

Each kind of check and of condition defines its own options, which are combined here.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from pipeline.report.format import Secrets
from pipeline.rules.checks import CHECKS
from pipeline.rules.conditions import CONDITIONS
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import (
    MAX_FILE_ENTRIES,
    MAX_RECORD_ENTRIES,
    MEMBERS,
    SUBTREE_LISTS,
    WHOLE_NUMBER,
    Allowed,
    Entry,
    Key,
    Pattern,
    PatternList,
    Strict,
    Unexpected,
    When,
    not_null,
    unexpected_validator,
)
from pipeline.rules.waivers import Waiver, WaiverEntry
from pipeline.support.errors import UsageError
from pipeline.syntax.patterns import REGEX_PREFIX, literal_path, parent_and_key
from pipeline.syntax.pointers import escape, unescape

MAX_RECORD_FIELDS = 2000
MAX_FILE_FIELDS = 1_000_000
_MAX_SPELLINGS = 1024
_AllowUnexpected = Unexpected | list[Allowed]


def _combine_models(models: list[type[Strict] | None]) -> Any:
    """Returns one model with the fields of all. Pydantic lists the last base's fields first."""
    return create_model("Combined", __base__=tuple(dict.fromkeys(filter(None, reversed(models)))))


if TYPE_CHECKING:
    _CheckMembers = Entry
    _ConditionMembers = Entry
    _CheckOptions = Strict
else:
    _CheckMembers = _combine_models([kind.members for kind in CHECKS])
    _ConditionMembers = _combine_models([kind.members for kind in CONDITIONS])
    _CheckOptions = _combine_models([kind.options for kind in CHECKS])

_TOLERANCE_MEMBERS = list(dict.fromkeys(name for kind in CHECKS for name in kind.set_by))


class Tolerance(_CheckMembers):
    """How far the values at some paths may differ, and their unit."""

    @model_validator(mode="after")
    def _one_tolerance(self) -> Self:
        if len([name for name in _TOLERANCE_MEMBERS if getattr(self, name) is not None]) > 1:
            *others, last = _TOLERANCE_MEMBERS
            raise ValueError(f"give at most one of {', '.join(others)} and {last}")
        return self


class Expectation(_ConditionMembers):
    """A condition that the observed values at some paths have to meet, whatever the target."""

    @model_validator(mode="after")
    def _one_condition(self) -> Self:
        if len(self._kinds()) != 1:
            kinds = "; ".join(" and ".join(kind.set_by) for kind in CONDITIONS)
            raise ValueError(f"give one kind of condition, of: {kinds}")
        return self

    @property
    def kind(self) -> type[Condition]:
        return self._kinds()[0]

    @property
    def wants_presence(self) -> bool:
        return bool(vars(self)["present"])

    @property
    def is_required(self) -> bool:
        """Whether the entry's paths get a row even if they are absent or hold containers."""
        return bool(literal_path(self.field) or self.required_member)

    @property
    def required_member(self) -> tuple[str, str] | None:
        """For `present: true` under a wildcard: the parents' pattern, and the key in each."""
        is_wanted = self.wants_presence and not literal_path(self.field)
        return parent_and_key(self.field) if is_wanted else None

    def strings(self) -> Iterator[str]:
        """Yields the strings in the entry's condition."""
        for value in (getattr(self, name) for name in self.kind.set_by):
            values = value if isinstance(value, list) else [value]
            yield from (item for item in values if isinstance(item, str))

    def _kinds(self) -> list[type[Condition]]:
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return [kind for kind in CONDITIONS if given.intersection(kind.set_by)]


class ArrayNaming(Strict):
    """Arrays whose elements are not simply matched by position."""

    field: Pattern = Field(description="The array's own path; each * is one segment.")
    key: Key | None = Field(default=None, description="The member, or members, that name each one.")
    unordered: bool = Field(default=False, description="Each element meets one that equals it.")
    ordered: bool = Field(default=False, description="Beside key: another order is a deviation.")
    lone: bool = Field(default=False, description="A value that is no array is an array of one.")
    merge: bool = Field(default=False, description="Layers merge it by its elements' names.")

    @model_validator(mode="after")
    def _one_naming(self) -> Self:
        if self.key is not None and self.unordered:
            raise ValueError("give either key or unordered: true, and not both")
        if self.ordered and self.key is None:
            raise ValueError("ordered: true needs a key beside it")
        if not self.gives_names and (self.merge or not self.lone):
            raise ValueError("give either key or unordered: true")
        return self

    @property
    def gives_names(self) -> bool:
        return self.key is not None or self.unordered

    @property
    def members(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else self.key or ()


def _list_field(description: str = "", limit: int = MAX_FILE_ENTRIES) -> Any:
    return Field(default_factory=list, max_length=limit, description=description)


class Options(_CheckOptions):
    """What a rules file, an override and a record have in common, at a file's limits."""

    tolerances: list[Tolerance] = _list_field("The most specific entry wins.")
    ignore_fields: list[Pattern] = _list_field("Matching paths get no row.")
    arrays: list[ArrayNaming] = _list_field("Arrays not compared by position.")
    null_is_absent: bool = Field(default=False, description="A null member counts as not there.")
    allow_unexpected: Annotated[_AllowUnexpected, unexpected_validator(MAX_FILE_ENTRIES)] = Field(
        default=False,
        description="Unexpected leaves that are no deviations: all, all but extra elements"
        " (members), or those at and below some patterns.",
    )
    max_fields: Annotated[int, Field(ge=1, le=MAX_FILE_FIELDS), WHOLE_NUMBER] = Field(
        default=MAX_RECORD_FIELDS, description="A pair with more leaves than this is rejected."
    )

    def scalars(self) -> dict[str, Any]:
        """Returns the scalar options that are set. A list that has `members` counts as one."""
        given = {name: getattr(self, name) for name in self.model_fields_set & SCALARS.keys()}
        if isinstance(self.allow_unexpected, list):
            del given[PatternList.ALLOWED]
            given |= {PatternList.ALLOWED: MEMBERS} if MEMBERS in self.allow_unexpected else {}
        return given

    def pattern_lists(self) -> Mapping[PatternList, list[str]]:
        options = vars(self)
        lists = {name: options[name] for name in PatternList if name in options}
        allowed = self.allow_unexpected if isinstance(self.allow_unexpected, list) else []
        return lists | {PatternList.ALLOWED: [pattern for pattern in allowed if pattern != MEMBERS]}

    def container_patterns(self) -> Iterator[str]:
        """Yields the patterns that also affect what is inside a container that they match."""
        for name, patterns in self.pattern_lists().items():
            yield from patterns if name in SUBTREE_LISTS else ()

    def path_patterns(self) -> Iterator[str]:
        """Yields the patterns that are matched against rows, unlike those of `arrays`."""
        yield from (entry.field for entry in self.tolerances)
        for patterns in self.pattern_lists().values():
            yield from patterns


SCALARS = {
    name: option.default
    for name, option in Options.model_fields.items()
    if option.default_factory is not list
}
"""The options whose value replaces an earlier layer's, with their defaults."""


class RecordOptions(Options):
    """Options inside a record, whose limits are lower."""

    tolerances: list[Tolerance] = _list_field(limit=MAX_RECORD_ENTRIES)
    ignore_fields: list[Pattern] = _list_field(limit=MAX_RECORD_ENTRIES)
    arrays: list[ArrayNaming] = _list_field(limit=MAX_RECORD_ENTRIES)
    allow_unexpected: Annotated[_AllowUnexpected, unexpected_validator(MAX_RECORD_ENTRIES)] = False
    max_fields: Annotated[int, Field(ge=1, le=MAX_RECORD_FIELDS), WHOLE_NUMBER] = MAX_RECORD_FIELDS


class Policy(Options):
    """What a rules file and an override may hold. A record may not, or it could excuse itself."""

    expect: list[Expectation] = _list_field("The most specific entry wins.")
    waivers: list[Waiver] = _list_field("Deviations that are accepted, with a reason.")
    numeric_strings: list[Pattern] = _list_field("Numbers in quotes are numbers.")
    case_insensitive_fields: list[Pattern] = _list_field("Their case is folded.")
    empty_equals_absent: list[Pattern] = _list_field('Absent, null, "", [], {} agree.')
    forbid_unexpected: list[Pattern] = _list_field("Unexpected leaves deviate.")
    critical_fields: list[Pattern] = _list_field("Their severity is critical.")
    minor_fields: list[Pattern] = _list_field("Their severity is minor.")
    secret_fields: list[Pattern] = _list_field("No value at or below them is shown.")
    rewrites: list[Rewrite] = _list_field("Every entry that matches applies, in turn.")
    compare_as: list[CompareAs] = _list_field("The most specific entry wins.")
    defaults: list[Default] = _list_field("The most specific entry wins.")
    json_strings: list[Pattern] = _list_field("JSON in a string is opened.")

    @property
    def key_rewrites(self) -> list[Rewrite]:
        return [entry for entry in self.rewrites if entry.of_keys]

    @property
    def respells_values(self) -> bool:
        return bool(self.compare_as) or any(not entry.of_keys for entry in self.rewrites)

    def container_patterns(self) -> Iterator[str]:
        yield from super().container_patterns()
        yield from (entry.field for entry in self.expect if not entry.is_required)
        yield from (entry.field for entry in self.key_rewrites)

    def path_patterns(self) -> Iterator[str]:
        yield from super().path_patterns()
        for entries in (self.expect, self.rewrites, self.compare_as, self.defaults):
            yield from (entry.field for entry in entries)
        yield from (pattern for waiver in self.waivers for pattern in waiver.fields or ())


def _segment_spellings(segment: str, rewrites: list[Rewrite]) -> set[str]:
    found = {segment}
    for rewrite in rewrites if segment != "*" else ():
        for key in [unescape(one.replace("~2", "*")) for one in found]:
            if (new := rewrite.rewrite_key(key)) != key:
                found.add(escape(new).replace("*", "~2"))
    return found


class Override(Policy):
    """Options for the documents that have certain labels."""

    when: Annotated[When, BeforeValidator(not_null)]


class Rules(Policy):
    """A twindiff rules file."""

    overrides: list[Override] = _list_field("Laid over the file's options, in order.")
    not_secret: list[Pattern] = _list_field("Shown, though secret by default.")
    json_schema: str | None = Field(
        default=None, alias="$schema", exclude=True, description="For editors."
    )

    def policies(self) -> Iterator[tuple[str, Policy]]:
        """Yields the top-level options and then each override, with a prefix for its origin."""
        yield "", self
        yield from (
            (f"overrides[{index}].", override) for index, override in enumerate(self.overrides)
        )

    def secrets(self) -> Secrets:
        """Returns the secrets, which apply to the whole fleet even if an override names them."""
        policies = [policy for _, policy in self.policies()]
        fields = (pattern for policy in policies for pattern in policy.secret_fields)
        named = (entry.field for policy in policies for entry in policy.arrays if entry.gives_names)
        rewrites = ((one.match, one.to) for policy in policies for one in policy.key_rewrites)
        return Secrets.of(self.with_rewritten_keys(fields), self.not_secret, named, rewrites)

    def secret_fields_among(self, matched: Collection[str]) -> Iterator[str]:
        """Yields the `secret_fields`, as written, of which some spelling has matched."""
        for _, policy in self.policies():
            for pattern in policy.secret_fields:
                if any(one in matched for one in self.with_rewritten_keys([pattern])):
                    yield pattern

    def with_rewritten_keys(self, patterns: Iterable[str]) -> Iterator[str]:
        """Yields secret patterns in every spelling that `rewrites` could give their keys.

        >>> rewrite = {"field": "/*", "keys": True, "match": "^oc:", "to": ""}
        >>> sorted(Rules.model_validate({"rewrites": [rewrite]}).with_rewritten_keys(["/oc:a/pin"]))
        ['/a/pin', '/oc:a/pin']
        """
        rewrites = [entry for _, policy in self.policies() for entry in policy.key_rewrites]
        for pattern in patterns:
            start, *segments = [pattern] if pattern.startswith(REGEX_PREFIX) else pattern.split("/")
            each = [_segment_spellings(segment, rewrites) for segment in segments]
            if math.prod(map(len, each)) > _MAX_SPELLINGS:
                raise UsageError(
                    f"rewrites could spell the keys of the secret {pattern} in over"
                    f" {_MAX_SPELLINGS:,} ways; write them as the report does"
                )
            yield from map("/".join, product([start], *each))

    def all_waivers(self) -> Iterator[WaiverEntry]:
        for prefix, policy in self.policies():
            inherited = policy.when if isinstance(policy, Override) else None
            for index, waiver in enumerate(policy.waivers):
                whens = tuple(when for when in (waiver.when, inherited) if when)
                yield WaiverEntry(f"{prefix}waivers[{index}]", waiver, whens)
