"""A run's rules, ready to answer for any document and path."""

from collections.abc import Sequence
from functools import lru_cache

from pipeline.base.patterns import PatternSet
from pipeline.rules.layers import Layer, PolicyLayer
from pipeline.rules.options import Options, Rules
from pipeline.rules.ruleset import Found
from pipeline.rules.validation import record_options
from pipeline.rules.values import Labels, meets
from pipeline.rules.waivers import Waivers

_REMEMBERED = 1 << 14
_LONGEST_REMEMBERED_PATH = 256


class Matcher:
    """The patterns of some sets of options, matched all at once."""

    def __init__(self, options: Sequence[Options]) -> None:
        self.rows = PatternSet(pattern for policy in options for pattern in policy.path_patterns())
        self.arrays = PatternSet(
            (naming.field for policy in options for naming in policy.arrays), subtrees=False
        )


class Rulebook:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.layers = [PolicyLayer(one, level) for level, (_, one) in enumerate(rules.policies())]
        self.matcher = Matcher([layer.options for layer in self.layers])
        self.patterns = self.matcher.rows.patterns
        self.namings = {array for layer in self.layers for array in layer.options.arrays}
        self.waivers = Waivers(list(rules.all_waivers()))
        self._secrets = PatternSet(
            pattern for _, policy in rules.policies() for pattern in policy.secret_fields
        )
        self.has_secrets = bool(self._secrets.patterns)
        self.treats_silence_apart = any(
            policy.expect or policy.empty_equals_absent for _, policy in rules.policies()
        )
        self._containers = PatternSet(one for layer in self.layers for one in layer.expecting_below)
        # An override is listed under its first label, so that few have to be tried.
        self._overrides_by_label: dict[tuple[str, str], list[int]] = {}
        for index, override in enumerate(rules.overrides):
            name, values = next(iter(override.when.items()))
            for value in values:
                self._overrides_by_label.setdefault((name, value), []).append(index)
        self._remembered = lru_cache(_REMEMBERED)(self._find)

    def own_layer(self, options: bytes) -> Layer:
        """Takes a record's options, in JSON. They lie on top of all that the file has."""
        return Layer(record_options(options), len(self.layers))

    def find(self, path: str) -> Found:
        """The file's patterns that bear on a row's path."""
        return self._find(path) if len(path) > _LONGEST_REMEMBERED_PATH else self._remembered(path)

    def _find(self, path: str) -> Found:
        here, above = self.matcher.rows.matching(path), self._containers.matching_above(path)
        above += tuple(one for one in self._secrets.covering(path) if one not in here)
        return Found(here, above)

    def layers_for(self, labels: Labels) -> tuple[Layer, ...]:
        """The file's own options, then the overrides for these labels."""
        listed = {index for label in labels for index in self._overrides_by_label.get(label, ())}
        applying = (i for i in sorted(listed) if meets(dict(labels), self.rules.overrides[i].when))
        return self.layers[0], *(self.layers[index + 1] for index in applying)
