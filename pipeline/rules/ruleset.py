"""Overlays the layers of options that apply to a document, and gives each path its rule."""

from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from pipeline.report.tables import MASK, Severity
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import Check
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.layers import (
    Layer,
    RankedEntry,
    best_entry,
    expectations_in_force,
    rank_entries,
)
from pipeline.rules.options import SCALARS, ArrayNaming, Expectation, Tolerance
from pipeline.rules.spellings import AS_WRITTEN, CompareAs, Default, Rewrite, Spelling
from pipeline.rules.values import SUBTREE_LISTS, PatternList, Unexpected
from pipeline.secrets.secrecy import MaskLevel, SecretReasons
from pipeline.syntax.patterns import ANY_DEPTH, ANY_PARENT, Patterns, literal_path, specificity

_ALL_LISTS = frozenset(PatternList)
_GUARD_LISTS = frozenset({PatternList.CRITICAL, PatternList.FORBIDDEN})
"""The stricter lists. Neither a record's own options nor a repeated element name evades them."""


class PathMatches(NamedTuple):
    """The patterns that affect a path."""

    here: Patterns = ()
    here_in_first: Patterns = ()
    """For a path in `NAME~#2`: the other patterns that match the same path in `NAME`."""
    above: Patterns = ()
    """The patterns that match a container above the path, and affect what is inside it."""
    above_in_first: Patterns = ()
    """For a path in `NAME~#2`: what `above` is for the same path in `NAME`."""
    as_parent: Patterns = ()
    """The patterns of parents in which `present: true` requires a member."""
    secrets: SecretReasons = SecretReasons()

    @property
    def at(self) -> Patterns:
        """The patterns that match the path, in this element or in the first of its name."""
        return self.here + self.here_in_first

    @property
    def all_above(self) -> Patterns:
        """The patterns that match a container above, in this element or the first of its name."""
        return self.above + self.above_in_first

    def joined(self, other: "PathMatches") -> "PathMatches":
        """Returns the patterns that affect either of two spellings of a path."""
        return PathMatches(
            _union(self.here, other.here),
            _union(self.here_in_first, other.here_in_first),
            _union(self.above, other.above),
            _union(self.above_in_first, other.above_in_first),
            _union(self.as_parent, other.as_parent),
            SecretReasons(*map(_union, self.secrets, other.secrets)),
        )


def _union(one: Patterns, other: Patterns) -> Patterns:
    return tuple(dict.fromkeys(one + other))


class Rule(NamedTuple):
    """Everything that the rules say of one path."""

    ignored: bool
    unit: str | None
    allow_unexpected: Unexpected
    checks: tuple[Check, ...]
    """The checks that apply: at most one of each kind, or just the condition."""
    severity: Severity
    hides: MaskLevel
    waived_by: frozenset[str]
    """The patterns of waivers that match the path."""
    spelling: Spelling
    default: Default | None
    condition: Condition | None = None
    expected: str | None = None
    """The condition in words, or the mask if the words would reveal a secret."""
    is_required: bool = False
    """Whether the path has a row even where the comparison would give it none."""
    otherwise: "Rule | None" = None
    """The rule for the rows whose target cannot give the condition its bound."""
    compared: "Rule | None" = None
    """If there is a condition: the rule that the path would have without it."""


class Ruleset:
    """The options in force for a document: scalars replace lower ones, lists are appended.

    Its methods take the patterns that match a path, not the path, so that paths which match
    the same patterns share one answer. Every scalar option is an attribute, the checks' too.
    """

    case_insensitive_strings: bool
    null_is_absent: bool
    allow_unexpected: Unexpected
    max_fields: int

    def __init__(self, layers: tuple[Layer, ...], *, is_silent: bool) -> None:
        """A silent document meets no condition, is not empty, and takes no default."""
        self.layers, self.is_silent = layers, is_silent
        vars(self).update(SCALARS)
        for layer in layers:
            vars(self).update(layer.scalars)
        self._allow_level = max(
            (layer.level for layer in layers if PatternList.ALLOWED in layer.scalars), default=0
        )
        """A scalar `allow_unexpected` also replaces the lists of the layers below this level."""
        self._guard_layers = [layer for layer in layers if layer.has_guards]
        self._expect_layers = [] if is_silent else self._guard_layers
        self.has_record_options = layers[-1].is_from_record
        self.file_ruleset = self
        """This ruleset without the record's own options. It applies at guarded paths."""
        self._cached_rules: dict[PathMatches, Rule] = {}

    def under(self, own: Layer) -> "Ruleset":
        ruleset = Ruleset((*self.layers, own), is_silent=self.is_silent)
        ruleset.file_ruleset = self
        return ruleset

    @cached_property
    def required_paths(self) -> frozenset[str]:
        """The paths of expectations with no wildcard, and of the members that the root needs."""
        each = [layer.required_paths for layer in self._expect_layers]
        # `**/id` also requires `/id`, as the root is always there.
        fields = (entry.field for entry in self.member_expectations((ANY_PARENT,)))
        paths = (literal_path(field.removeprefix(ANY_DEPTH)) for field in fields)
        if in_root := frozenset(filter(None, paths)):
            each.append(in_root)
        return each[0] if len(each) == 1 else frozenset().union(*each)

    def required_keys(self, matched: PathMatches) -> tuple[str, ...]:
        """Returns the keys that `present: true` under a wildcard requires in a container."""
        members = (entry.required_member for entry in self.member_expectations(matched.as_parent))
        return tuple(key for _, key in filter(None, members))

    def member_expectations(self, parents: Patterns) -> Iterator[Expectation]:
        fields = (
            field
            for layer in self._expect_layers
            for parent in parents
            for field in layer.required_members.get(parent, ())
        )
        entries = expectations_in_force(self._expect_layers, fields)
        return (entry for entry in entries if entry.required_member)

    @cached_property
    def may_evade_guards(self) -> bool:
        """Whether the record's own options could move or drop a path that the file guards."""
        file, has_guards = self.file_ruleset, self._guard_layers or self.layers[0].has_secret_fields
        return bool(has_guards) and (
            self.null_is_absent != file.null_is_absent
            or self.naming_options() != file.naming_options()
        )

    def reshaping_options(self) -> Hashable:
        """The options that decide what the reshape makes of a document."""
        guards = self.file_ruleset if self.may_evade_guards else None
        layers = tuple(
            layer for layer in self.layers if layer.has_json_strings or layer.key_rewrites
        )
        return self.naming_options(), self.null_is_absent, layers, guards

    def naming_options(self) -> Hashable:
        """The options that decide what an array's elements are called, if any."""
        namings = tuple(naming for layer in self.layers for naming in layer.options.arrays)
        if not namings:
            return None
        spelling = tuple(layer for layer in self.layers if layer.affects_names)
        return namings, self.case_insensitive_strings, spelling

    def guards(self, matched: PathMatches) -> set[str]:
        """Returns the patterns that shield a path from a record's own options."""
        strict = (pattern for name, pattern in self.list_matches(matched) if name in _GUARD_LISTS)
        return {*matched.secrets.any_value, *strict, *_expect_patterns(matched, self._guard_layers)}

    def lists(self, matched: PathMatches) -> set[PatternList]:
        """Returns the lists of patterns that a path is on."""
        lists = {name for name, _ in self.list_matches(matched)}
        if self.is_silent:
            lists.discard(PatternList.MAY_BE_EMPTY)
        return lists

    def list_matches(self, matched: PathMatches) -> Iterator[tuple[PatternList, str]]:
        """Yields each list that a path is on, with each pattern of that list that matches."""
        reaches: list[tuple[Patterns, Container[PatternList]]] = [
            (matched.here, _ALL_LISTS),
            (matched.above, SUBTREE_LISTS),
            (matched.here_in_first + matched.above_in_first, _GUARD_LISTS),
        ]
        for layer in self.layers:
            is_replaced = layer.level < self._allow_level
            for patterns, lists in reaches:
                for pattern in patterns:
                    for name in layer.lists.get(pattern, ()):
                        if name in lists and not (is_replaced and name == PatternList.ALLOWED):
                            yield name, pattern

    def _patterns_on(self, wanted: PatternList, matched: PathMatches) -> list[str]:
        return [pattern for name, pattern in self.list_matches(matched) if name == wanted]

    def ignore_patterns(self, matched: PathMatches, also_under: Layer | None = None) -> list[str]:
        """Returns the patterns of `ignore_fields` that apply to a path.

        A pattern that ends in `/*` loses to an expectation or a critical field with more literal
        segments, as `/meta/*` does to `/meta/c`. Those of the layer `also_under` compete too.
        """
        ignores = self._patterns_on(PatternList.IGNORED, matched)
        if not ignores:
            return []
        more = [also_under] if also_under else []
        critical = (
            pattern
            for layer in self._guard_layers + more
            for pattern in matched.at + matched.all_above
            if PatternList.CRITICAL in layer.lists.get(pattern, ())
        )
        expected = (_expect_patterns(matched, layers) for layers in (self._expect_layers, more))
        literals = max((specificity(rival)[0] for rival in chain(critical, *expected)), default=0)
        ranked = zip(ignores, map(specificity, ignores), strict=True)
        return [pattern for pattern, (count, is_exact) in ranked if is_exact or count >= literals]

    def tolerances(self, patterns: Patterns) -> list[RankedEntry[Tolerance]]:
        return rank_entries([layer.tolerances for layer in self.layers], patterns)

    def expectations(self, matched: PathMatches) -> list[RankedEntry[Expectation]]:
        return rank_entries([layer.expectations for layer in self._expect_layers], matched.at)

    def rewrites(self, patterns: Patterns, *, of_keys: bool = False) -> list[RankedEntry[Rewrite]]:
        """Returns the matching rewrites in the order in which they apply."""
        indexes = [layer.key_rewrites if of_keys else layer.rewrites for layer in self.layers]
        matches = rank_entries(indexes, patterns)
        return sorted(matches, key=lambda match: (match.layer, match.position))

    def readings(self, patterns: Patterns) -> list[RankedEntry[CompareAs]]:
        return rank_entries([layer.compare_as for layer in self.layers], patterns)

    def defaults(self, patterns: Patterns) -> list[RankedEntry[Default]]:
        layers = () if self.is_silent else self.layers
        return rank_entries([layer.defaults for layer in layers], patterns)

    def spelling(self, patterns: Patterns) -> Spelling:
        if not any(layer.affects_names for layer in self.layers):
            return AS_WRITTEN
        rewrites = tuple(match.entry for match in self.rewrites(patterns))
        return Spelling(rewrites, best_entry(self.readings(patterns)))

    def openers(self, matched: PathMatches) -> Patterns:
        """Returns the patterns of `json_strings` that match."""
        return tuple(self._patterns_on(PatternList.JSON, matched))

    def array_entry(self, patterns: Patterns) -> ArrayNaming | None:
        return best_entry(rank_entries([layer.arrays for layer in self.layers], patterns))

    def rule(self, matched: PathMatches) -> Rule:
        """Returns a path's rule. Where a record's options change nothing, it is the file's."""
        if self.has_record_options:
            if self.layers[-1].affects(matched.here + matched.above) and not self.guards(matched):
                return self._build_rule(matched)
            return self.file_ruleset.rule(matched)
        if matched not in self._cached_rules:
            self._cached_rules[matched] = self._build_rule(matched)
        return self._cached_rules[matched]

    def compared(self, matched: PathMatches, policies: Sequence[Layer]) -> Rule:
        """Returns the rule by which peers vote: that of the comparison, without expectations.

        A path is ignored only if none of the `policies` could undo that, as it then needs a target.
        """
        rule = self._comparison_rule(matched, self.lists(matched))
        is_ignored = rule.ignored and all(
            self.ignore_patterns(matched, layer) for layer in policies
        )
        return rule._replace(ignored=is_ignored)

    def _build_rule(self, matched: PathMatches) -> Rule:
        lists = self.lists(matched)
        compared = self._comparison_rule(matched, lists)
        if not self._guard_layers or not (ranked := self.expectations(matched)):
            return compared
        entry = ranked[0].entry
        is_secret = compared.hides or any(
            entry.field in layer.secret_conditions for layer in self._guard_layers
        )
        in_force = list(expectations_in_force(self._expect_layers, matched.at))

        def with_condition(condition: Condition) -> Rule:
            return compared._replace(
                unit=entry.unit,
                allow_unexpected=False,
                checks=(condition,),
                spelling=condition.applicable_spelling(compared.spelling),
                default=None,
                condition=condition,
                compared=compared,
                expected=MASK if is_secret and condition.reveals_value else condition.description,
                is_required=any(one.is_required for one in in_force),
            )

        condition = entry.kind.of(entry, self, lists, compared.spelling)
        if not condition.uses_target:
            return with_condition(condition)
        fixed = condition.without_target()
        fallback = with_condition(fixed) if fixed else compared
        return with_condition(condition)._replace(otherwise=fallback)

    def _comparison_rule(self, matched: PathMatches, lists: set[PatternList]) -> Rule:
        """The rule of a path whose value is compared with the target's."""
        entries = [match.entry for match in self.tolerances(matched.here)]
        expected_above = _expect_patterns_above(matched, self._guard_layers)
        is_strict = PatternList.FORBIDDEN in lists or any(expected_above)
        is_on_both = {PatternList.FORBIDDEN, PatternList.MAY_BE_EMPTY} <= lists
        if is_on_both and self._may_be_empty_wins(matched):
            lists = lists - {PatternList.FORBIDDEN}
        waived = (layer.waiver_patterns.intersection(matched.here) for layer in self.layers)
        return Rule(
            ignored=bool(self.ignore_patterns(matched)),
            unit=entries[0].unit if entries else None,
            allow_unexpected=not is_strict
            and (PatternList.ALLOWED in lists or self.allow_unexpected),
            checks=tuple(filter(None, [kind.chosen(entries, self, lists) for kind in CHECKS])),
            severity=_severity(lists),
            hides=matched.secrets.hides,
            waived_by=frozenset(chain(*waived)),
            spelling=self.spelling(matched.here),
            default=best_entry(self.defaults(matched.here)),
        )

    def _may_be_empty_wins(self, matched: PathMatches) -> bool:
        """Whether `empty_equals_absent` has a better pattern here than `forbid_unexpected`."""
        may_be_empty, forbidden = (
            max(map(specificity, self._patterns_on(wanted, matched)))
            for wanted in (PatternList.MAY_BE_EMPTY, PatternList.FORBIDDEN)
        )
        return may_be_empty > forbidden


def _expect_patterns(matched: PathMatches, layers: Sequence[Layer]) -> Iterator[str]:
    """Yields the patterns of the expectations that affect a path."""
    yield from (entry.field for entry in expectations_in_force(layers, matched.at))
    yield from _expect_patterns_above(matched, layers)


def _expect_patterns_above(matched: PathMatches, layers: Sequence[Layer]) -> Iterator[str]:
    """Yields the patterns of expectations on a container above, whose leaves stand in for it."""
    entries = expectations_in_force(layers, matched.all_above)
    return (entry.field for entry in entries if not entry.is_required)


def _severity(lists: set[PatternList]) -> Severity:
    if PatternList.CRITICAL in lists:
        return "critical"
    return "minor" if PatternList.MINOR in lists else "major"
