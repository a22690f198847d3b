"""Indexes a run's rules as a `Rulebook`, which answers for any document and path."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from pipeline.report.format import Secrets
from pipeline.rules.checks.strings import folds_case
from pipeline.rules.layers import Layer, PolicyLayer, RankedEntry
from pipeline.rules.options import ArrayNaming, Options, Rules
from pipeline.rules.ruleset import PathMatches, Ruleset
from pipeline.rules.spellings import AS_WRITTEN, Rewrite, Spelling, scalar_name
from pipeline.rules.validation import (
    parse_record_options,
)
from pipeline.rules.values import Labels
from pipeline.rules.waivers import LabelSelectors, Waivers, from_bitset
from pipeline.secrets.secrecy import Secrecy
from pipeline.syntax.json_text import encode
from pipeline.syntax.patterns import (
    REGEX_PREFIX,
    Patterns,
    PatternSet,
    Place,
    literal_keys,
    strip_repeats,
)
from pipeline.syntax.pointers import escape, unescape

_MAX_CACHED_PLACES = 1 << 14
_MAX_CACHED_PATH_LENGTH = 256
_MAX_CACHED_NAMINGS = 256
TYPE_OF_SCALAR = {str: "string", int: "number", Raw: "number", bool: "boolean", NoneType: "null"}

OTHER_SEGMENT = "~"
"""Stands for every segment that no pattern names. It occurs in no real path."""
UNNAMED = "~#1"
"""The segment of an array's first unnamed element."""

OverrideBits = int
"""The overrides that apply to a document, with one bit for each."""


class NamePart(NamedTuple):
    """How one of the values that make up an element's name is normalised."""

    spelling: Spelling
    folds: bool


class ElementNaming(NamedTuple):
    """How the elements of one array get their names."""

    entry: ArrayNaming
    parts: tuple[NamePart, ...]

    @property
    def folds(self) -> bool:
        return any(part.folds for part in self.parts)

    @property
    def respells(self) -> bool:
        return any(part.spelling != AS_WRITTEN for part in self.parts)

    def name_of(self, scalars: Iterable[tuple[str, str]]) -> str:
        """Returns an element's name, given the text and type of each value in it."""
        parts = zip(scalars, self.parts, strict=False)
        return ",".join(scalar_name(*scalar, *part) for scalar, part in parts)

    def as_written(self) -> "ElementNaming":
        return self._replace(parts=tuple(NamePart(AS_WRITTEN, part.folds) for part in self.parts))

    def name_of_element(self, element: Any) -> str | None:
        """Returns the name of a parsed element, or None if a value for the name is no scalar."""
        parts = [element]
        if keys := self.entry.members:
            parts = [element.get(key, ()) if type(element) is dict else () for key in keys]
        if not all(type(part) in TYPE_OF_SCALAR for part in parts):
            return None
        texts = (part if type(part) is str else bytes(encode(part)).decode() for part in parts)
        return self.name_of(zip(texts, (TYPE_OF_SCALAR[type(p)] for p in parts), strict=True))

    def segments(self, array: list[Any]) -> Iterator[str]:
        """Yields the path segment that the explode will give each element of a parsed array."""
        names, uses = list(map(self.name_of_element, array)), Counter[str | None]()
        # A second element named "" would be `~#2`, and clash with the second unnamed one.
        taken = max(names.count(None) - 1, 0)
        for name in names:
            uses[name] += 1
            number = uses[name] + (taken if name == "" else 0)
            yield escape(name or "") + (f"~#{number}" if name is None or uses[name] > 1 else "")

    def respelled(self, segment: str) -> str:
        """Normalises a segment that a user wrote, in the same way as the elements' names."""
        name, mark, number = segment.partition("~#")
        texts = unescape(name).split(",", len(self.parts) - 1)
        if mark and not name:
            return segment
        return escape(self.name_of((text, "string") for text in texts)) + mark + number


class OptionMatcher:
    """The patterns of several sets of options, grouped by what they are matched against."""

    def __init__(self, options: Sequence[Options]) -> None:
        self._options = options

    @cached_property
    def rows(self) -> PatternSet:
        return PatternSet(chain(*(policy.path_patterns() for policy in self._options)))

    @cached_property
    def containers(self) -> PatternSet:
        return PatternSet(chain(*(policy.container_patterns() for policy in self._options)))

    @cached_property
    def arrays(self) -> PatternSet:
        return self._array_patterns(lambda _: True)

    @cached_property
    def lone(self) -> PatternSet:
        return self._array_patterns(lambda entry: entry.lone)

    @cached_property
    def unordered(self) -> PatternSet:
        return self._array_patterns(lambda entry: entry.unordered)

    def _array_patterns(self, is_wanted: Callable[[ArrayNaming], bool]) -> PatternSet:
        entries = filter(is_wanted, chain(*(policy.arrays for policy in self._options)))
        return PatternSet((entry.field for entry in entries), subtrees=False)


class Rulebook:
    def __init__(self, rules: Rules, secrets: Secrets | None = None) -> None:
        """`secrets` default to those of the rules. A report may have more, from earlier runs."""
        self.rules = rules
        self._policies = policies = [policy for _, policy in rules.policies()]
        self.secrets = secrets or rules.secrets()
        self.secrecy = Secrecy(msgspec.structs.replace(self.secrets, key_rewrites=[]))
        """For the engine's paths, whose keys are rewritten already."""
        self.layers = [
            PolicyLayer(policy, level, self.secrecy) for level, policy in enumerate(policies)
        ]
        self.matcher = OptionMatcher(policies)
        self.patterns = self.matcher.rows.patterns
        self.namings = {naming for policy in policies for naming in policy.arrays}
        self.merges_arrays = any(naming.merge for naming in self.namings)
        self.waivers = Waivers(list(rules.all_waivers()))
        self.depends_on_silence = any(
            policy.expect or policy.empty_equals_absent or policy.defaults for policy in policies
        )
        self.respells = any(policy.respells_values for policy in policies)
        self.json_strings = PatternSet(chain(*(policy.json_strings for policy in policies)))
        self.key_rewrites = PatternSet(chain(*(layer.key_rewrites for layer in self.layers)))
        self._cached_keys_by_name = lru_cache(_MAX_CACHED_NAMINGS)(self._pattern_keys_by_name)
        self.parents = PatternSet(
            (parent for layer in self.layers for parent in layer.required_members), subtrees=False
        )
        self._overrides = LabelSelectors([[override.when] for override in rules.overrides])
        self._cached_find = lru_cache(_MAX_CACHED_PLACES)(self._find)

    @cached_property
    def naming_patterns(self) -> PatternSet:
        """The patterns of the options that normalise the values in elements' names."""
        indexes = ((*layer.rewrites, *layer.compare_as) for layer in self.layers)
        return PatternSet(chain(*indexes, *(one.case_insensitive_fields for one in self._policies)))

    @cached_property
    def guard_patterns(self) -> PatternSet:
        """The patterns of `expect`, `critical_fields` and `forbid_unexpected`."""
        policies = self._policies
        expected = (entry.field for policy in policies for entry in policy.expect)
        strict = ((*policy.critical_fields, *policy.forbid_unexpected) for policy in policies)
        return PatternSet(chain(expected, *strict))

    def rewrites_of_keys(self, ruleset: Ruleset, place: Place) -> list[RankedEntry[Rewrite]]:
        """Returns the rewrites of an object's keys. `/a/*` covers the keys of `/a` too."""
        member, patterns = place.below(OTHER_SEGMENT), self.key_rewrites
        above = (patterns.matching_above(one, place.folded) for one in (member.path, *member.also))
        matching = {*patterns.matching_at(member), *chain(*above)}
        return ruleset.rewrites(tuple(matching), of_keys=True)

    def record_layer(self, options: bytes) -> Layer:
        """Parses a record's JSON options into a layer on top of all the file's layers."""
        return Layer(parse_record_options(options), len(self.layers))

    def overrides_for(self, labels: Labels) -> OverrideBits:
        return self._overrides.matching(dict(labels))

    def ruleset(self, overrides: OverrideBits, *, is_silent: bool = False) -> Ruleset:
        """Returns the file's top-level options, overlaid with some overrides."""
        applying = (self.layers[number + 1] for number in from_bitset(overrides))
        return Ruleset((self.layers[0], *applying), is_silent=is_silent)

    def find(self, place: Place) -> PathMatches:
        """Returns the file's patterns that affect a row's place."""
        is_long = len(place.path) > _MAX_CACHED_PATH_LENGTH
        return self._find(place) if is_long else self._cached_find(place)

    def _find(self, place: Place) -> PathMatches:
        if place.also:
            spellings = (place._replace(path=path, also=()) for path in (place.path, *place.also))
            return reduce(PathMatches.joined, map(self.find, spellings))
        path, folded = place.path, place.folded
        rows, containers = self.matcher.rows, self.matcher.containers
        matched = PathMatches(
            here=rows.matching(path, folded),
            above=containers.matching_above(path, folded),
            as_parent=self.parents.matching(path, folded) if self.parents.patterns else (),
            secrets=self.secrecy.reasons_at(place),
        )
        if (first := strip_repeats(path)) != path:
            in_first = rows.matching(first, folded)
            matched = matched._replace(
                here_in_first=tuple(pattern for pattern in in_first if pattern not in matched.here),
                above_in_first=containers.matching_above(first, folded),
                as_parent=matched.as_parent + self.parents.matching(first, folded),
            )
        array = place._replace(path=path.rpartition("/")[0])
        if self.matcher.lone.patterns and self.matcher.lone.matching_at(array):
            # A string that is secret where an array should be stays so as that array's element.
            return matched.joined(PathMatches(secrets=self.secrecy.reasons_at(array)))
        return matched

    def naming(self, ruleset: Ruleset, array: Place, patterns: Patterns) -> ElementNaming | None:
        """Returns the naming of an array that `patterns` match, or None if it goes by index."""
        if not (entry := ruleset.array_entry(patterns)) or not entry.gives_names:
            return None
        # A name cannot depend on itself, so look up the rules of an unnamed element.
        element = array.below(UNNAMED)
        sources = [element.below(escape(member)) for member in entry.members] or [element]
        parts = (
            NamePart(ruleset.spelling(matched.here), folds_case(ruleset, ruleset.lists(matched)))
            for matched in map(self.find, sources)
        )
        return ElementNaming(entry, tuple(parts))

    def element(
        self, array: Place, naming: ElementNaming, segment: str, written: Iterable[str] = ()
    ) -> Place:
        """Returns the place of a named element. `written` is its name as the documents have it.

        If `Gi0` is rewritten to `GigabitEthernet0`, a pattern with `Gi0` still has to match. So
        each key in a pattern that normalises to the same name counts as another spelling.
        """
        if not naming.respells:
            return array.element(segment, naming.folds)
        name, mark, number = segment.partition("~#")
        others = (*written, *self._cached_keys_by_name(naming).get(name, ()))
        return array.element(segment, naming.folds, (other + mark + number for other in others))

    def _pattern_keys_by_name(self, naming: ElementNaming) -> dict[str, list[str]]:
        all_patterns = self.patterns | self.matcher.arrays.patterns | self.secrecy.patterns
        patterns = (pattern for pattern in all_patterns if pattern[0] != REGEX_PREFIX)
        keys = defaultdict(list)
        for key in sorted(
            {strip_repeats(key) for pattern in patterns for key in literal_keys(pattern)}
        ):
            keys[naming.respelled(key)].append(key)
        return keys

    def place(self, ruleset: Ruleset, path: str) -> Place:
        """Returns the place of a user's path, assuming an array wherever `arrays` matches."""
        if not self.namings:
            return Place(path)
        place = Place("")
        for segment in path.split("/")[1:]:
            patterns = self.matcher.arrays.matching_at(place) if place.path else ()
            if naming := self.naming(ruleset, place, patterns):
                written = [strip_repeats(segment)]
                place = self.element(place, naming, naming.respelled(segment), written)
            else:
                place = place.below(segment)
        return place
