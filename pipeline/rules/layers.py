"""A layer is one set of options, indexed by pattern: a file's, an override's or a record's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from pipeline.rules.options import ArrayNaming, Expectation, Options, Policy, Tolerance
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import PatternList
from pipeline.secrets.defaults import is_secret_text
from pipeline.secrets.secrecy import Secrecy
from pipeline.syntax.patterns import Patterns, literal_path, specificity

_Entry = TypeVar("_Entry", Tolerance, Expectation, ArrayNaming, Rewrite, CompareAs, Default)


class RankedEntry(NamedTuple, Generic[_Entry]):
    """An entry that matches a path. The tuples sort by precedence: the greatest wins."""

    specificity: tuple[int, bool]
    layer: int
    position: int
    entry: _Entry


class Layer:
    """A record's own options, and the base of the file's layers. A higher `level` is on top."""

    is_from_record = True
    affects_names = False
    """Whether the layer has options that normalise the values in elements' names."""
    has_json_strings = False
    rewrites: Mapping[str, list[RankedEntry[Rewrite]]] = {}
    key_rewrites: Mapping[str, list[RankedEntry[Rewrite]]] = {}
    compare_as: Mapping[str, list[RankedEntry[CompareAs]]] = {}
    defaults: Mapping[str, list[RankedEntry[Default]]] = {}
    expectations: Mapping[str, list[RankedEntry[Expectation]]] = {}
    required_paths: frozenset[str] = frozenset()
    """The paths of the expectations with no wildcard."""
    required_members: Mapping[str, list[str]] = {}
    """The `field` of each expectation that requires a member, by the pattern of its parents."""
    waiver_patterns: frozenset[str] = frozenset()
    has_guards = False
    """Whether the layer guards paths against a record's own options, not counting secrets."""
    has_secret_fields = False
    """Whether any layer has `secret_fields`, as they apply to the whole fleet."""
    secret_conditions: frozenset[str] = frozenset()
    """The patterns of the expectations whose own text holds a secret."""

    def __init__(self, options: Options, level: int) -> None:
        self.options = options
        self.level = level
        self.tolerances = _index_by_pattern(options.tolerances, level)
        self.arrays = _index_by_pattern(options.arrays, level)
        self.scalars = options.scalars()
        self.lists: dict[str, set[PatternList]] = {}
        """For each pattern, the lists that contain it."""
        for name, patterns in options.pattern_lists().items():
            for pattern in patterns:
                self.lists.setdefault(pattern, set()).add(name)

    def affects(self, patterns: Patterns) -> bool:
        """Whether the layer could change the rule of a path that these patterns match."""
        return bool(self.scalars) or any(
            pattern in self.tolerances or pattern in self.lists for pattern in patterns
        )


class PolicyLayer(Layer):
    """The file's top-level options, at level 0, or those of an override."""

    is_from_record = False

    def __init__(self, policy: Policy, level: int, secrecy: Secrecy) -> None:
        super().__init__(policy, level)
        self.rewrites = _index_by_pattern(policy.rewrites, level, lambda entry: not entry.of_keys)
        self.key_rewrites = _index_by_pattern(policy.rewrites, level, lambda entry: entry.of_keys)
        self.compare_as = _index_by_pattern(policy.compare_as, level)
        self.defaults = _index_by_pattern(policy.defaults, level)
        self.affects_names = any((policy.case_insensitive_fields, self.rewrites, self.compare_as))
        self.has_json_strings = bool(policy.json_strings)
        self.expectations = _index_by_pattern(policy.expect, level)
        self.required_paths = frozenset(filter(None, map(literal_path, self.expectations)))
        self.required_members = by_parent = defaultdict[str, list[str]](list)
        for entry in policy.expect:
            if entry.required_member:
                by_parent[entry.required_member[0]].append(entry.field)
        self.waiver_patterns = frozenset(chain(*(waiver.fields or () for waiver in policy.waivers)))
        self.has_guards = bool(policy.expect or policy.critical_fields or policy.forbid_unexpected)
        self.has_secret_fields = bool(secrecy.patterns)
        self.secret_conditions = frozenset(
            entry.field
            for entry in policy.expect
            if any(
                is_secret_text(text) or secrecy.matches_in_json(entry.field, text)
                for text in entry.strings()
            )
        )


def rank_entries(
    indexes: Sequence[Mapping[str, list[RankedEntry[_Entry]]]], patterns: Patterns
) -> list[RankedEntry[_Entry]]:
    """Returns the entries that have these patterns in any layer's index, best first."""
    matches = [
        match for index in indexes for pattern in patterns for match in index.get(pattern, ())
    ]
    matches.sort(reverse=True)
    return matches


def expectations_in_force(layers: Sequence[Layer], fields: Iterable[str]) -> Iterator[Expectation]:
    """Yields the last expectation for each field. It replaces the earlier ones."""
    for field in fields:
        if defining := [layer for layer in layers if field in layer.expectations]:
            yield defining[-1].expectations[field][-1].entry


def best_entry(ranked: Sequence[RankedEntry[_Entry]]) -> _Entry | None:
    return ranked[0].entry if ranked else None


def _index_by_pattern(
    entries: Sequence[_Entry], level: int, is_wanted: Callable[[_Entry], bool] = bool
) -> dict[str, list[RankedEntry[_Entry]]]:
    matches: dict[str, list[RankedEntry[_Entry]]] = {}
    for position, entry in enumerate(entries):
        if is_wanted(entry):
            match = RankedEntry(specificity(entry.field), level, position, entry)
            matches.setdefault(entry.field, []).append(match)
    return matches
