"""Options laid over one another, and the rule that they give a path."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from pipeline.base.patterns import Patterns, literal_path
from pipeline.base.vocabulary import MASK, Severity
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import Check
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.layers import SCALARS, Layer, Match, best_first
from pipeline.rules.options import ArrayNaming, Expectation, Tolerance
from pipeline.rules.values import Listed, Unexpected


class Found(NamedTuple):
    """The patterns that bear on a path."""

    here: Patterns = ()
    above: Patterns = ()
    """Those of secrets and expectations that match a container in which it lies."""


class Rule(NamedTuple):
    """Everything that the rules say of one path."""

    ignored: bool
    unit: str | None
    allow_unexpected: Unexpected
    checks: tuple[Check, ...]
    """Those that apply: at most one of each kind, or just the condition."""
    severity: Severity
    is_secret: bool
    waived_by: frozenset[str]
    """Which of the waivers' patterns match."""
    condition: Condition | None = None
    is_required: bool = False
    """Whether the path has a row even where the comparison would give it none."""
    otherwise: "Rule | None" = None
    """The rule for the rows whose target cannot give the condition its bound."""

    @property
    def expected(self) -> str | None:
        """The condition in words, unless those would tell a secret."""
        if self.condition is None:
            return None
        return MASK if self.is_secret and self.condition.tells_values else self.condition.words


class Ruleset:
    """The options in force for a document: scalars replace lower ones, lists are appended.

    Its methods take the patterns that match a path, not the path, so that paths which match
    the same patterns share one answer. Every scalar option is an attribute, the checks' too.
    """

    case_insensitive_strings: bool
    null_is_absent: bool
    allow_unexpected: Unexpected
    max_fields: int

    def __init__(self, layers: tuple[Layer, ...], *, is_silent: bool = False) -> None:
        """Nothing was observed of a silent document, so it meets no condition and is not empty."""
        self.layers, self.is_silent = layers, is_silent
        vars(self).update((name, getattr(layers[0].options, name)) for name in SCALARS)
        for layer in layers[1:]:
            vars(self).update(layer.scalars)
        self._guarding = [layer for layer in layers if layer.guards_here]
        self.has_own_options = layers[-1].is_a_records
        self.of_the_file = self
        """The same without the record's own options: what holds at the paths that it `guards`."""
        self._rules: dict[Found, Rule] = {}

    def under(self, own: Layer) -> "Ruleset":
        ruleset = Ruleset((*self.layers, own), is_silent=self.is_silent)
        ruleset.of_the_file = self
        return ruleset

    @cached_property
    def required_paths(self) -> frozenset[str]:
        """Those of the expectations with no wildcard."""
        each = [layer.required for layer in self._guarding if not self.is_silent]
        return each[0] if len(each) == 1 else frozenset().union(*each)

    def requires_a_path_below(self, path: str) -> bool:
        return any(path in layer.above_required for layer in self._guarding)

    @property
    def guards_against_own_paths(self) -> bool:
        """Whether the record's own options could move or drop a path that the file guards."""
        return bool(self._guarding) and self._naming_options() != self.of_the_file._naming_options()

    def path_options(self) -> Hashable:
        """The options that decide which paths a document has, if any."""
        guards = self.of_the_file.layers if self.guards_against_own_paths else ()
        return self._naming_options(), guards, self.max_fields

    def _naming_options(self) -> Hashable:
        namings = tuple(naming for layer in self.layers for naming in layer.options.arrays)
        if not namings:
            return self.null_is_absent
        folding = tuple(layer for layer in self.layers if layer.folds_some_fields)
        return namings, self.case_insensitive_strings, folding, self.null_is_absent

    def guards(self, found: Found) -> bool:
        """Whether a record's own options have no effect at a path."""
        return any(
            not layer.guards_here.isdisjoint(found.here)
            or not layer.guards_below.isdisjoint(found.above)
            for layer in self._guarding
        )

    def lists(self, found: Found) -> set[Listed]:
        """The lists of patterns that a path is on. What lies in a secret is secret too."""
        lists = {
            name
            for layer in self.layers
            for pattern in found.here
            for name in layer.lists.get(pattern, ())
        }
        for pattern in found.above:
            if any(Listed.SECRET in layer.lists.get(pattern, ()) for layer in self.layers):
                lists.add(Listed.SECRET)
        if self.is_silent:
            lists.discard(Listed.MAY_BE_EMPTY)
        return lists

    def is_secret(self, found: Found) -> bool:
        return Listed.SECRET in self.lists(found)

    def tolerances(self, patterns: Patterns) -> list[Match[Tolerance]]:
        return best_first([layer.tolerances for layer in self.layers], patterns)

    def expectations(self, patterns: Patterns) -> list[Match[Expectation]]:
        layers = () if self.is_silent else self._guarding
        return best_first([layer.expectations for layer in layers], patterns)

    def naming(self, patterns: Patterns) -> ArrayNaming | None:
        matches = best_first([layer.arrays for layer in self.layers], patterns)
        return matches[0].entry if matches else None

    def rule(self, found: Found) -> Rule:
        """Records with options of their own share the file's rules for all the other paths."""
        if self.has_own_options:
            is_own = self.layers[-1].bears_on(found.here) and not self.guards(found)
            return self._rule(found) if is_own else self.of_the_file.rule(found)
        if found not in self._rules:
            self._rules[found] = self._rule(found)
        return self._rules[found]

    def _rule(self, found: Found) -> Rule:
        lists = self.lists(found)
        compared = self._compared(found, lists)
        if not self._guarding or not (matches := self.expectations(found.here)):
            return compared
        entry = matches[0].entry
        condition = entry.kind.of(entry, self, lists)
        return compared._replace(
            unit=entry.unit,
            allow_unexpected=False,
            checks=(condition,),
            condition=condition,
            is_required=any(literal_path(match.entry.field) for match in matches),
            otherwise=compared if condition.uses_target else None,
        )

    def _compared(self, found: Found, lists: set[Listed]) -> Rule:
        """The rule of a path whose value is compared with the target's."""
        entries = [match.entry for match in self.tolerances(found.here)]
        is_closed = Listed.CLOSED in lists or any(
            not layer.expecting_below.isdisjoint(found.above) for layer in self._guarding
        )
        return Rule(
            ignored=Listed.IGNORED in lists,
            unit=entries[0].unit if entries else None,
            allow_unexpected=not is_closed and self.allow_unexpected,
            checks=tuple(filter(None, [kind.chosen(entries, self, lists) for kind in CHECKS])),
            severity=_severity(lists),
            is_secret=Listed.SECRET in lists,
            waived_by=frozenset(
                [
                    pattern
                    for layer in self.layers
                    for pattern in found.here
                    if pattern in layer.waiving
                ]
            ),
        )


def _severity(lists: set[Listed]) -> Severity:
    if Listed.CRITICAL in lists:
        return "critical"
    return "minor" if Listed.MINOR in lists else "major"
