"""Options laid over one another, and the rule that they give a path."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from pipeline.base.patterns import specificity
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import Check
from pipeline.rules.options import ArrayNaming, Options, Tolerance
from pipeline.rules.values import Unexpected

Entry = TypeVar("Entry", Tolerance, ArrayNaming)

_SCALARS = frozenset(
    name for name, option in Options.model_fields.items() if option.default_factory is not list
)


class Rule(NamedTuple):
    """Everything that the rules say of one path."""

    ignored: bool
    unit: str | None
    allow_unexpected: Unexpected
    checks: tuple[Check | None, ...]
    """One for each kind in `CHECKS`; None where the kind does not apply."""


class Match(NamedTuple, Generic[Entry]):
    """An entry that matches a path. Of two, the greater wins."""

    specificity: tuple[int, bool]
    layer: int
    position: int
    entry: Entry


class Layer:
    """One set of options, indexed by pattern. A layer with a greater `level` lies on top."""

    def __init__(self, options: Options, level: int) -> None:
        self.options = options
        self.level = level
        self.ignored = frozenset(options.ignore_fields)
        self.tolerances = _by_pattern(options.tolerances, level)
        self.arrays = _by_pattern(options.arrays, level)
        self.scalars = {
            name: getattr(options, name) for name in options.model_fields_set & _SCALARS
        }

    @property
    def override(self) -> int:
        """Its position in the file's `overrides`, if it is one. Level 0 is the file itself."""
        return self.level - 1


def _by_pattern(entries: Sequence[Entry], level: int) -> dict[str, list[Match[Entry]]]:
    matches: dict[str, list[Match[Entry]]] = {}
    for position, entry in enumerate(entries):
        match = Match(specificity(entry.field), level, position, entry)
        matches.setdefault(entry.field, []).append(match)
    return matches


class Ruleset:
    """The options in force for a document: scalars replace lower ones, lists are appended.

    Its methods take the patterns that match a path, not the path, so that paths which match
    the same patterns share one answer. Every scalar option is an attribute, the checks' too.
    """

    case_insensitive_strings: bool
    null_is_absent: bool
    allow_unexpected: Unexpected
    max_fields: int

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        vars(self).update((name, getattr(layers[0].options, name)) for name in _SCALARS)
        for layer in layers[1:]:
            vars(self).update(layer.scalars)

    def path_options(self) -> Hashable:
        """The options that decide which paths a document has, if any."""
        namings = tuple(naming for layer in self.layers for naming in layer.options.arrays)
        folds_names = self.case_insensitive_strings and bool(namings)
        return namings, folds_names, self.null_is_absent, self.max_fields

    def ranked(self, patterns: Iterable[str]) -> list[Match[Tolerance]]:
        """The matching entries of `tolerances`, the winner first."""
        matches = [
            match
            for pattern in patterns
            for layer in self.layers
            for match in layer.tolerances.get(pattern, ())
        ]
        matches.sort(reverse=True)
        return matches

    def rule(self, patterns: Sequence[str]) -> Rule:
        entries = [match.entry for match in self.ranked(patterns)]
        return Rule(
            ignored=any(not layer.ignored.isdisjoint(patterns) for layer in self.layers),
            unit=entries[0].unit if entries else None,
            allow_unexpected=self.allow_unexpected,
            checks=tuple([kind.chosen(entries, self) for kind in CHECKS]),
        )

    def naming(self, patterns: Iterable[str]) -> ArrayNaming | None:
        matches = [
            match
            for pattern in patterns
            for layer in self.layers
            for match in layer.arrays.get(pattern, ())
        ]
        return max(matches).entry if matches else None
