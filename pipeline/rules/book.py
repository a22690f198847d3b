"""A run's rules, ready to answer for any document and path."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pipeline.base.canonical import canonical_string
from pipeline.base.patterns import Patterns, PatternSet, Place, first_use
from pipeline.base.pointers import escape
from pipeline.base.secrecy import Secrecy
from pipeline.rules.checks.strings import folds_case
from pipeline.rules.layers import Layer, PolicyLayer
from pipeline.rules.options import ArrayNaming, Options, Rules
from pipeline.rules.ruleset import Found, Ruleset
from pipeline.rules.selectors import Selectors, as_set, members
from pipeline.rules.validation import record_options
from pipeline.rules.values import Labels
from pipeline.rules.waivers import Waivers

_REMEMBERED = 1 << 14
_LONGEST_REMEMBERED_PATH = 256


class Overrides(NamedTuple):
    """Two sets of them, as `selectors` has sets."""

    applying: int = 0
    possible: int = 0
    """Those that bear on secrets, and would apply but for labels that the device lacks."""

    def with_secrets_of(self, group: "Overrides") -> "Overrides":
        return Overrides(self.applying, (self.possible | group.possible) & ~self.applying)


class Naming(NamedTuple):
    entry: ArrayNaming
    folds: tuple[bool, ...]
    """For each value that goes into a name: whether its case is folded."""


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
        policies = [policy for _, policy in rules.policies()]
        secrets = [pattern for policy in policies for pattern in policy.secret_fields]
        self.secrecy = Secrecy(secrets)
        named_for_some = [naming.field for one in rules.overrides for naming in one.arrays]
        self.secrecy_if_named = Secrecy(secrets if named_for_some else (), named_for_some)
        """For a device that may have missed the override which names an array's elements."""
        self.layers = [PolicyLayer(one, level, self.secrecy) for level, one in enumerate(policies)]
        self.matcher = Matcher(policies)
        self.patterns = self.matcher.rows.patterns
        self.namings = {naming for policy in policies for naming in policy.arrays}
        self.merges_arrays = any(naming.merge for naming in self.namings)
        self.waivers = Waivers(list(rules.all_waivers()))
        self.treats_silence_apart = any(one.expect or one.empty_equals_absent for one in policies)
        self._containers = PatternSet(one for layer in self.layers for one in layer.expecting_below)
        self._overrides = Selectors([[override.when] for override in rules.overrides])
        self._bearing_on_secrets = as_set(
            number
            for number, override in enumerate(rules.overrides)
            if override.secret_fields or (secrets and override.arrays)
        )
        self._remembered = lru_cache(_REMEMBERED)(self._find)

    def own_layer(self, options: bytes) -> Layer:
        """Takes a record's options, in JSON. They lie on top of all that the file has."""
        return Layer(record_options(options), len(self.layers))

    def overrides_for(self, labels: Labels) -> Overrides:
        by_name = dict(labels)
        applying = self._overrides.matching(by_name)
        if not self._bearing_on_secrets:
            return Overrides(applying)
        possible = self._overrides.possible(by_name) & self._bearing_on_secrets
        return Overrides(applying, possible & ~applying)

    def common_to(self, one: Overrides, other: Overrides) -> Overrides:
        """Returns those of a group: what applies to all its devices, and the secrets of any."""
        applying = one.applying & other.applying
        of_any = one.applying | one.possible | other.applying | other.possible
        return Overrides(applying, of_any & self._bearing_on_secrets & ~applying)

    def ruleset(self, overrides: Overrides, *, is_silent: bool = False) -> Ruleset:
        """Returns the file's own options, with some overrides over them."""
        applying, possible = ([self.layers[n + 1] for n in members(bits)] for bits in overrides)
        return Ruleset((self.layers[0], *applying), possible, is_silent=is_silent)

    def find(self, place: Place) -> Found:
        """Returns the file's patterns that bear on a row's place."""
        is_long = len(place.path) > _LONGEST_REMEMBERED_PATH
        return self._find(place) if is_long else self._remembered(place)

    def _find(self, place: Place) -> Found:
        path, _, folded = place
        here = self.matcher.rows.matching(path, folded)
        above = self._containers.matching_above(path, folded)
        as_first: Patterns = ()
        if (first := first_use(path)) != path:
            as_first = tuple(p for p in self.matcher.rows.matching(first, folded) if p not in here)
            above += self._containers.matching_above(first, folded)
        secrets = self.secrecy.cover(place), self.secrecy_if_named.cover(place)
        return Found(here, as_first, above, *secrets)

    def naming(self, ruleset: Ruleset, array: Place, patterns: Patterns) -> Naming | None:
        """Takes the patterns that match an array. Returns how it is named; None for by index."""
        if not (entry := ruleset.naming(patterns)):
            return None
        # A name cannot depend on itself, so the lists are asked about an element that has none.
        element = f"{array.path}/~#1"
        sources = [f"{element}/{escape(member)}" for member in entry.members] or [element]
        found = (self.find(array._replace(path=source)) for source in sources)
        return Naming(entry, tuple(folds_case(ruleset, ruleset.lists(one)) for one in found))

    def place(self, ruleset: Ruleset, path: str) -> Place:
        """Returns where a path as users write it lies, if all that `arrays` names are arrays."""
        if not self.namings:
            return Place(path)
        place = Place("")
        for depth, segment in enumerate(path.split("/")[1:]):
            _, names, folded = place
            patterns = self.matcher.arrays.matching(place.path, folded) if depth else ()
            if naming := self.naming(ruleset, place, patterns):
                names, folded = names | 1 << depth, folded | any(naming.folds) << depth
                parts = segment.split(",", len(naming.folds) - 1)
                segment = ",".join(map(canonical_string, parts, naming.folds))
            place = Place(f"{place.path}/{segment}", names, folded)
        return place
