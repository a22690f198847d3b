"""A run's rules, ready to answer for any document and path."""

from collections.abc import Sequence
from functools import lru_cache

from pipeline.base.patterns import PatternSet
from pipeline.rules.options import Options, Rules
from pipeline.rules.ruleset import Layer, Ruleset
from pipeline.rules.validation import record_options

Labels = tuple[tuple[str, str], ...]

_REMEMBERED = 1 << 14
_LONGEST_REMEMBERED_PATH = 256


class Matcher:
    """The patterns of some sets of options, matched all at once."""

    def __init__(self, options: Sequence[Options]) -> None:
        self.rows = PatternSet(pattern for one in options for pattern in one.path_patterns())
        self.arrays = PatternSet(
            (naming.field for one in options for naming in one.arrays), subtrees=False
        )


class Rulebook:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.layers = [Layer(one, level) for level, one in enumerate([rules, *rules.overrides])]
        self.record_level = len(self.layers)
        """A record's own options lie on top of all that the file has."""
        self.matcher = Matcher([layer.options for layer in self.layers])
        self.namings = {one for layer in self.layers for one in layer.options.arrays}
        # An override is listed under its first label, so that few have to be tried.
        self._overrides_by_label: dict[tuple[str, str], list[int]] = {}
        for index, override in enumerate(rules.overrides):
            name, values = next(iter(override.when.items()))
            for value in values:
                self._overrides_by_label.setdefault((name, value), []).append(index)
        self._remembered = lru_cache(_REMEMBERED)(self.matcher.rows.matching)

    def ruleset(self, layers: tuple[Layer, ...], own_options: bytes | None = None) -> Ruleset:
        """`own_options` are a record's, in JSON."""
        if own_options is not None:
            layers += (Layer(record_options(own_options), self.record_level),)
        return Ruleset(layers)

    def matching(self, path: str) -> tuple[str, ...]:
        """The file's patterns that match a row's path."""
        if len(path) > _LONGEST_REMEMBERED_PATH:
            return self.matcher.rows.matching(path)
        return self._remembered(path)

    def layers_for(self, labels: Labels) -> tuple[Layer, ...]:
        """The file's own options, then the overrides for these labels."""
        listed = {index for label in labels for index in self._overrides_by_label.get(label, ())}
        applying = (i for i in sorted(listed) if self.rules.overrides[i].applies_to(dict(labels)))
        return self.layers[0], *(self.layers[index + 1] for index in applying)
