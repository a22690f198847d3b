"""Options laid over one another, and the rule that they give a path."""

from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from pipeline.report.tables import MASK, Severity
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import Check
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.layers import Layer, Match, best_first, in_force, winner
from pipeline.rules.options import SCALARS, ArrayNaming, Expectation, Tolerance
from pipeline.rules.spellings import AS_WRITTEN, CompareAs, Default, Rewrite, Spelling
from pipeline.rules.values import COVERING, Listed, Unexpected
from pipeline.secrets.secrecy import Cover, Hides
from pipeline.syntax.patterns import ANY_DEPTH, ANY_PARENT, Patterns, literal_path, specificity

_ALL_LISTS = frozenset(Listed)
_GUARDING = frozenset({Listed.CRITICAL, Listed.CLOSED})
"""The lists that make a verdict stricter. Neither a record's own options escape them, nor a second
element of one name."""


class Found(NamedTuple):
    """The patterns that bear on a path."""

    here: Patterns = ()
    as_first: Patterns = ()
    """If it lies in `NAME~#2`: the others that match the same path in `NAME`."""
    above: Patterns = ()
    """Those that match a container in which it lies, if they can bear on what is in one."""
    above_as_first: Patterns = ()
    """If it lies in `NAME~#2`: the same for `NAME`."""
    as_parent: Patterns = ()
    """The patterns of parents in which `present: true` requires a member."""
    secrets: Cover = Cover()

    @property
    def at(self) -> Patterns:
        """Those that match the path, in this element or in the first of its name."""
        return self.here + self.as_first

    @property
    def around(self) -> Patterns:
        """The same for the containers in which it lies."""
        return self.above + self.above_as_first

    def joined(self, other: "Found") -> "Found":
        """Returns those that bear on either of two spellings of a path."""
        return Found(
            _united(self.here, other.here),
            _united(self.as_first, other.as_first),
            _united(self.above, other.above),
            _united(self.above_as_first, other.above_as_first),
            _united(self.as_parent, other.as_parent),
            Cover(*map(_united, self.secrets, other.secrets)),
        )


def _united(one: Patterns, other: Patterns) -> Patterns:
    return tuple(dict.fromkeys(one + other))


class Rule(NamedTuple):
    """Everything that the rules say of one path."""

    ignored: bool
    unit: str | None
    allow_unexpected: Unexpected
    checks: tuple[Check, ...]
    """Those that apply: at most one of each kind, or just the condition."""
    severity: Severity
    hides: Hides
    waived_by: frozenset[str]
    """Which of the waivers' patterns match."""
    spelling: Spelling
    default: Default | None
    condition: Condition | None = None
    expected: str | None = None
    """The condition in words, unless those would tell a secret."""
    is_required: bool = False
    """Whether the path has a row even where the comparison would give it none."""
    otherwise: "Rule | None" = None
    """The rule for the rows whose target cannot give the condition its bound."""
    compared: "Rule | None" = None
    """Beside a condition: the rule that the path would have without it."""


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
        self._allowing_from = max(
            (layer.level for layer in layers if Listed.ALLOWED in layer.scalars), default=0
        )
        """A scalar `allow_unexpected` also replaces the lists of the layers below this level."""
        self._guarding = [layer for layer in layers if layer.has_guards]
        self._expecting = [] if is_silent else self._guarding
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
        """Those of the expectations with no wildcard, and the members that the root needs."""
        each = [layer.required for layer in self._expecting]
        # `**/id` also requires `/id`, as the root is always there.
        fields = (entry.field for entry in self.requiring((ANY_PARENT,)))
        paths = (literal_path(field.removeprefix(ANY_DEPTH)) for field in fields)
        if in_root := frozenset(filter(None, paths)):
            each.append(in_root)
        return each[0] if len(each) == 1 else frozenset().union(*each)

    def required_keys(self, found: Found) -> tuple[str, ...]:
        """Returns those that `present: true` under a wildcard requires in a container."""
        members = (entry.required_member for entry in self.requiring(found.as_parent))
        return tuple(key for _, key in filter(None, members))

    def requiring(self, parents: Patterns) -> Iterator[Expectation]:
        fields = (
            field
            for layer in self._expecting
            for parent in parents
            for field in layer.required_members.get(parent, ())
        )
        return (entry for entry in in_force(self._expecting, fields) if entry.required_member)

    @cached_property
    def guards_against_own_paths(self) -> bool:
        """Whether the record's own options could move or drop a path that the file guards."""
        file, has_guards = self.of_the_file, self._guarding or self.layers[0].has_secret_fields
        return bool(has_guards) and (
            self.null_is_absent != file.null_is_absent
            or self.naming_options() != file.naming_options()
        )

    def reshaping_options(self) -> Hashable:
        """The options that decide what the reshape makes of a document."""
        guards = self.of_the_file if self.guards_against_own_paths else None
        layers = tuple(layer for layer in self.layers if layer.opens_strings or layer.key_rewrites)
        return self.naming_options(), self.null_is_absent, layers, guards

    def naming_options(self) -> Hashable:
        """The options that decide what an array's elements are called, if any."""
        namings = tuple(naming for layer in self.layers for naming in layer.options.arrays)
        if not namings:
            return None
        spelling = tuple(layer for layer in self.layers if layer.bears_on_names)
        return namings, self.case_insensitive_strings, spelling

    def guards(self, found: Found) -> set[str]:
        """Returns the patterns that shield a path from a record's own options."""
        strict = (pattern for name, pattern in self.listings(found) if name in _GUARDING)
        return {*found.secrets.any_value, *strict, *_expected(found, self._guarding)}

    def lists(self, found: Found) -> set[Listed]:
        """Returns the lists of patterns that a path is on."""
        lists = {name for name, _ in self.listings(found)}
        if self.is_silent:
            lists.discard(Listed.MAY_BE_EMPTY)
        return lists

    def listings(self, found: Found) -> Iterator[tuple[Listed, str]]:
        """Yields each such list with each of its patterns that match."""
        reaches: list[tuple[Patterns, Container[Listed]]] = [
            (found.here, _ALL_LISTS),
            (found.above, COVERING),
            (found.as_first + found.above_as_first, _GUARDING),
        ]
        for layer in self.layers:
            is_replaced = layer.level < self._allowing_from
            for patterns, lists in reaches:
                for pattern in patterns:
                    for name in layer.lists.get(pattern, ()):
                        if name in lists and not (is_replaced and name == Listed.ALLOWED):
                            yield name, pattern

    def ignoring(self, found: Found, also_under: Layer | None = None) -> list[str]:
        """Returns the patterns of `ignore_fields` that hold at a path.

        One that ends in `/*` yields to an expectation or a critical field with more literal
        segments, as `/meta/*` does to `/meta/c`. Those of the layer `also_under` count too.
        """
        ignores = [pattern for name, pattern in self.listings(found) if name == Listed.IGNORED]
        if not ignores:
            return []
        more = [also_under] if also_under else []
        critical = (
            pattern
            for layer in self._guarding + more
            for pattern in found.at + found.around
            if Listed.CRITICAL in layer.lists.get(pattern, ())
        )
        rivals = (*critical, *_expected(found, self._expecting), *_expected(found, more))
        literals = max((specificity(pattern)[0] for pattern in rivals), default=0)
        return [pattern for pattern in ignores if not _yields(pattern, literals)]

    def tolerances(self, patterns: Patterns) -> list[Match[Tolerance]]:
        return best_first([layer.tolerances for layer in self.layers], patterns)

    def expectations(self, found: Found) -> list[Match[Expectation]]:
        return best_first([layer.expectations for layer in self._expecting], found.at)

    def rewrites(self, patterns: Patterns, *, of_keys: bool = False) -> list[Match[Rewrite]]:
        """In the order in which they apply."""
        indexes = [layer.key_rewrites if of_keys else layer.rewrites for layer in self.layers]
        matches = best_first(indexes, patterns)
        return sorted(matches, key=lambda match: (match.layer, match.position))

    def readings(self, patterns: Patterns) -> list[Match[CompareAs]]:
        return best_first([layer.readings for layer in self.layers], patterns)

    def defaults(self, patterns: Patterns) -> list[Match[Default]]:
        layers = () if self.is_silent else self.layers
        return best_first([layer.defaults for layer in layers], patterns)

    def spelling(self, patterns: Patterns) -> Spelling:
        if not any(layer.bears_on_names for layer in self.layers):
            return AS_WRITTEN
        rewrites = tuple(match.entry for match in self.rewrites(patterns))
        return Spelling(rewrites, winner(self.readings(patterns)))

    def openers(self, found: Found) -> Patterns:
        """Returns the patterns of `json_strings` that match."""
        return tuple(pattern for name, pattern in self.listings(found) if name == Listed.JSON)

    def array_entry(self, patterns: Patterns) -> ArrayNaming | None:
        return winner(best_first([layer.arrays for layer in self.layers], patterns))

    def rule(self, found: Found) -> Rule:
        """Records with options of their own share the file's rules for all the other paths."""
        if self.has_own_options:
            is_own = self.layers[-1].bears_on(found.here + found.above) and not self.guards(found)
            return self._rule(found) if is_own else self.of_the_file.rule(found)
        if found not in self._rules:
            self._rules[found] = self._rule(found)
        return self._rules[found]

    def compared(self, found: Found, policies: Sequence[Layer]) -> Rule:
        """Returns the rule by which peers vote: that of the comparison, without expectations.

        A path that any of the `policies` could take out of an ignore needs its target too.
        """
        rule = self._compared(found, self.lists(found))
        is_ignored = rule.ignored and all(self.ignoring(found, layer) for layer in policies)
        return rule._replace(ignored=is_ignored)

    def _rule(self, found: Found) -> Rule:
        lists = self.lists(found)
        compared = self._compared(found, lists)
        if not self._guarding or not (matches := self.expectations(found)):
            return compared
        entry = matches[0].entry
        is_secret = compared.hides or any(
            entry.field in layer.secret_conditions for layer in self._guarding
        )

        def under(condition: Condition) -> Rule:
            return compared._replace(
                unit=entry.unit,
                allow_unexpected=False,
                checks=(condition,),
                spelling=condition.respelled_by(compared.spelling),
                default=None,
                condition=condition,
                compared=compared,
                expected=MASK if is_secret and condition.tells_values else condition.words,
                is_required=any(one.is_required for one in in_force(self._expecting, found.at)),
            )

        condition = entry.kind.of(entry, self, lists, compared.spelling)
        if not condition.uses_target:
            return under(condition)
        fixed = condition.without_target()
        return under(condition)._replace(otherwise=under(fixed) if fixed else compared)

    def _compared(self, found: Found, lists: set[Listed]) -> Rule:
        """The rule of a path whose value is compared with the target's."""
        entries = [match.entry for match in self.tolerances(found.here)]
        is_closed = Listed.CLOSED in lists or any(_expected_around(found, self._guarding))
        if {Listed.CLOSED, Listed.MAY_BE_EMPTY} <= lists and self._may_be_empty_wins(found):
            lists = lists - {Listed.CLOSED}
        return Rule(
            ignored=bool(self.ignoring(found)),
            unit=entries[0].unit if entries else None,
            allow_unexpected=not is_closed and (Listed.ALLOWED in lists or self.allow_unexpected),
            checks=tuple(filter(None, [kind.chosen(entries, self, lists) for kind in CHECKS])),
            severity=_severity(lists),
            hides=found.secrets.hides,
            waived_by=frozenset(
                [
                    pattern
                    for layer in self.layers
                    for pattern in found.here
                    if pattern in layer.waiving
                ]
            ),
            spelling=self.spelling(found.here),
            default=winner(self.defaults(found.here)),
        )

    def _may_be_empty_wins(self, found: Found) -> bool:
        """Whether `empty_equals_absent` has a better pattern here than `forbid_unexpected`."""
        may_be_empty, closed = (
            max(specificity(pattern) for name, pattern in self.listings(found) if name == wanted)
            for wanted in (Listed.MAY_BE_EMPTY, Listed.CLOSED)
        )
        return may_be_empty > closed


def _expected(found: Found, layers: Sequence[Layer]) -> Iterator[str]:
    """Yields the patterns of the expectations that bear on a path."""
    yield from (entry.field for entry in in_force(layers, found.at))
    yield from _expected_around(found, layers)


def _expected_around(found: Found, layers: Sequence[Layer]) -> Iterator[str]:
    """Yields those that match a container above it. That has no row, so its leaves stand for it."""
    return (entry.field for entry in in_force(layers, found.around) if not entry.is_required)


def _yields(ignore: str, to_literals: int) -> bool:
    literals, is_exact = specificity(ignore)
    return not is_exact and literals < to_literals


def _severity(lists: set[Listed]) -> Severity:
    if Listed.CRITICAL in lists:
        return "critical"
    return "minor" if Listed.MINOR in lists else "major"
