"""A layer is one set of options, indexed by pattern: a file's, an override's or a record's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from pipeline.rules.options import ArrayNaming, Expectation, Options, Policy, Tolerance
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import Listed
from pipeline.secrets.defaults import is_secret_text
from pipeline.secrets.secrecy import Secrecy
from pipeline.syntax.patterns import Patterns, literal_path, specificity

Entry = TypeVar("Entry", Tolerance, Expectation, ArrayNaming, Rewrite, CompareAs, Default)


class Match(NamedTuple, Generic[Entry]):
    """An entry that matches a path. Of two, the greater wins."""

    specificity: tuple[int, bool]
    layer: int
    position: int
    entry: Entry


class Layer:
    """A record's own options. A layer with a greater `level` lies on top."""

    is_a_records = True
    bears_on_names = False
    """Whether it has options by which two spellings of a value give an element one name."""
    opens_strings = False
    rewrites: Mapping[str, list[Match[Rewrite]]] = {}
    key_rewrites: Mapping[str, list[Match[Rewrite]]] = {}
    readings: Mapping[str, list[Match[CompareAs]]] = {}
    defaults: Mapping[str, list[Match[Default]]] = {}
    expectations: Mapping[str, list[Match[Expectation]]] = {}
    required: frozenset[str] = frozenset()
    """The paths of the expectations with no wildcard."""
    required_members: Mapping[str, list[str]] = {}
    """The fields of the expectations that require a member, by the pattern of its parents."""
    waiving: frozenset[str] = frozenset()
    has_guards = False
    """Whether there are paths at which a record's own options have no effect, secrets aside."""
    has_secret_fields = False
    """Whether the fleet has any, whichever layer names them."""
    secret_conditions: frozenset[str] = frozenset()
    """The patterns of the expectations that have a secret within their own text."""

    def __init__(self, options: Options, level: int) -> None:
        self.options = options
        self.level = level
        self.tolerances = _by_pattern(options.tolerances, level)
        self.arrays = _by_pattern(options.arrays, level)
        self.scalars = options.scalars()
        self.lists: dict[str, set[Listed]] = {}
        """The lists in which each pattern stands."""
        for name, patterns in options.pattern_lists().items():
            for pattern in patterns:
                self.lists.setdefault(pattern, set()).add(name)

    def bears_on(self, patterns: Patterns) -> bool:
        """Whether it could change the rule of a path that these patterns match."""
        return bool(self.scalars) or any(
            pattern in self.tolerances or pattern in self.lists for pattern in patterns
        )


class PolicyLayer(Layer):
    """The options of the file itself, at level 0, or of an override."""

    is_a_records = False

    def __init__(self, policy: Policy, level: int, secrecy: Secrecy) -> None:
        super().__init__(policy, level)
        self.rewrites = _by_pattern(policy.rewrites, level, lambda entry: not entry.of_keys)
        self.key_rewrites = _by_pattern(policy.rewrites, level, lambda entry: entry.of_keys)
        self.readings = _by_pattern(policy.compare_as, level)
        self.defaults = _by_pattern(policy.defaults, level)
        self.bears_on_names = bool(policy.case_insensitive_fields or self.rewrites or self.readings)
        self.opens_strings = bool(policy.json_strings)
        self.expectations = _by_pattern(policy.expect, level)
        self.required = frozenset(filter(None, map(literal_path, self.expectations)))
        self.required_members = members = defaultdict[str, list[str]](list)
        for entry in policy.expect:
            if entry.required_member:
                members[entry.required_member[0]].append(entry.field)
        self.waiving = frozenset(
            field for waiver in policy.waivers for field in waiver.fields or ()
        )
        self.has_guards = bool(policy.expect or policy.critical_fields or policy.forbid_unexpected)
        self.has_secret_fields = bool(secrecy.patterns)
        self.secret_conditions = frozenset(
            entry.field
            for entry in policy.expect
            if any(
                is_secret_text(text) or secrecy.is_within(entry.field, text)
                for text in entry.strings()
            )
        )


def best_first(
    indexes: Sequence[Mapping[str, list[Match[Entry]]]], patterns: Patterns
) -> list[Match[Entry]]:
    """Returns the entries with these patterns, from the index of each layer."""
    matches = [
        match for index in indexes for pattern in patterns for match in index.get(pattern, ())
    ]
    matches.sort(reverse=True)
    return matches


def in_force(layers: Sequence[Layer], fields: Iterable[str]) -> Iterator[Expectation]:
    """Yields the last expectation with each of these fields, which replaces the others."""
    for field in fields:
        if having := [layer for layer in layers if field in layer.expectations]:
            yield having[-1].expectations[field][-1].entry


def winner(ranked: Sequence[Match[Entry]]) -> Entry | None:
    return ranked[0].entry if ranked else None


def _by_pattern(
    entries: Sequence[Entry], level: int, is_wanted: Callable[[Entry], bool] = bool
) -> dict[str, list[Match[Entry]]]:
    matches: dict[str, list[Match[Entry]]] = {}
    for position, entry in enumerate(entries):
        if is_wanted(entry):
            match = Match(specificity(entry.field), level, position, entry)
            matches.setdefault(entry.field, []).append(match)
    return matches
