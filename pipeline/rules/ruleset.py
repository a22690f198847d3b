"""Options laid over one another, and the rule that they give a path."""

from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

from pipeline.rules.options import ArrayNaming, Options, Tolerance
from pipeline.rules.patterns import specificity

Entry = TypeVar("Entry", Tolerance, ArrayNaming)

_ZERO = Decimal(0)
_SCALARS = frozenset(Options.model_fields) - {"tolerances", "ignore_fields", "arrays"}


class Rule(NamedTuple):
    """Everything that decides a row. Numbers may differ by `max(floor, ratio * the larger)`."""

    ignored: bool
    unit: str | None
    floor: Decimal
    ratio: Decimal
    number_field: str | None
    seconds: Decimal | None
    seconds_field: str | None
    fold_case: bool
    allow_unexpected: bool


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


def _by_pattern(entries: Sequence[Entry], level: int) -> dict[str, list[Match[Entry]]]:
    matches: dict[str, list[Match[Entry]]] = {}
    for position, entry in enumerate(entries):
        match = Match(specificity(entry.field), level, position, entry)
        matches.setdefault(entry.field, []).append(match)
    return matches


class Ruleset:
    """The options in force for a document: scalars replace lower ones, lists are appended.

    Its methods take the patterns that match a path, not the path, so that paths which match
    the same patterns share one answer.
    """

    default_tolerance_ratio: Decimal
    case_insensitive_strings: bool
    null_is_absent: bool
    allow_unexpected: bool
    max_fields: int

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        vars(self).update((name, getattr(layers[0].options, name)) for name in _SCALARS)
        for layer in layers[1:]:
            vars(self).update(layer.scalars)

    def layout(self) -> Hashable:
        """All that bears on which paths a document has."""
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
        unit = number_field = seconds = seconds_field = None
        floor, ratio = _ZERO, self.default_tolerance_ratio
        for match in reversed(self.ranked(patterns)):
            entry = match.entry
            unit = entry.unit
            if entry.tolerance_seconds is not None:
                seconds, seconds_field = entry.tolerance_seconds, entry.field
            elif entry.tolerance_abs is not None:
                floor, ratio, number_field = entry.tolerance_abs, _ZERO, entry.field
            elif entry.tolerance_ratio is not None:
                floor, ratio = entry.min_abs or _ZERO, entry.tolerance_ratio
                number_field = entry.field
        return Rule(
            ignored=any(not layer.ignored.isdisjoint(patterns) for layer in self.layers),
            unit=unit,
            floor=floor,
            ratio=ratio,
            number_field=number_field,
            seconds=seconds,
            seconds_field=seconds_field,
            fold_case=self.case_insensitive_strings,
            allow_unexpected=self.allow_unexpected,
        )

    def naming(self, patterns: Iterable[str]) -> ArrayNaming | None:
        matches = [
            match
            for pattern in patterns
            for layer in self.layers
            for match in layer.arrays.get(pattern, ())
        ]
        return max(matches).entry if matches else None
