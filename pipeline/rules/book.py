"""A run's rules, ready to answer for any document and path.

Loads rules from files and mappings, and passes them on to manifests and workers.
"""

import hashlib
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple, cast

import msgspec
from msgspec import Raw

from pipeline.report.format import Secrets
from pipeline.rules import RulesSource
from pipeline.rules.checks.strings import folds_case
from pipeline.rules.layers import Layer, Match, PolicyLayer
from pipeline.rules.options import ArrayNaming, Options, Rules
from pipeline.rules.ruleset import Found, Ruleset
from pipeline.rules.spellings import AS_WRITTEN, Rewrite, Spelling, name_of
from pipeline.rules.validation import (
    file_rules,
    join_expectations,
    parse_file,
    record_options,
    require_labels,
)
from pipeline.rules.values import MEMBERS, Labels
from pipeline.rules.waivers import Selectors, Waivers, members
from pipeline.secrets.secrecy import Secrecy
from pipeline.support.storage import Location
from pipeline.syntax.json_text import encode
from pipeline.syntax.patterns import REGEX, Patterns, PatternSet, Place, first_use, keys_of
from pipeline.syntax.pointers import escape, unescape

_REMEMBERED = 1 << 14
_LONGEST_REMEMBERED_PATH = 256
_NAMINGS_REMEMBERED = 256
TYPE_OF_SCALAR = {str: "string", int: "number", Raw: "number", bool: "boolean", NoneType: "null"}

ANY_OTHER = "~"
"""Stands for every segment that no pattern spells out. It is in no real path."""
UNNAMED = "~#1"
"""The segment of an array's first element that has no name."""

Overrides = int
"""Those that apply to a document: a set as `selectors` has them."""


class Part(NamedTuple):
    """How one of the values that go into an element's name is spelled there."""

    spelling: Spelling
    folds: bool


class Naming(NamedTuple):
    entry: ArrayNaming
    parts: tuple[Part, ...]

    @property
    def folds(self) -> bool:
        return any(part.folds for part in self.parts)

    @property
    def respells(self) -> bool:
        return any(part.spelling != AS_WRITTEN for part in self.parts)

    def name_of(self, scalars: Iterable[tuple[str, str]]) -> str:
        """Takes the text and the type of each part."""
        parts = zip(scalars, self.parts, strict=False)
        return ",".join(name_of(*scalar, *part) for scalar, part in parts)

    def as_written(self) -> "Naming":
        return self._replace(parts=tuple(Part(AS_WRITTEN, part.folds) for part in self.parts))

    def name_of_element(self, element: Any) -> str | None:
        """Takes an element of a parsed array."""
        parts = [element]
        if members := self.entry.members:
            parts = [element.get(key, ()) if type(element) is dict else () for key in members]
        if not all(type(part) in TYPE_OF_SCALAR for part in parts):
            return None
        texts = (part if type(part) is str else bytes(encode(part)).decode() for part in parts)
        return self.name_of(zip(texts, (TYPE_OF_SCALAR[type(p)] for p in parts), strict=True))

    def segments(self, array: list[Any]) -> Iterator[str]:
        """Yields what the explode will call each element of a parsed array."""
        names, uses = list(map(self.name_of_element, array)), Counter[str | None]()
        # A second "" would be `~#2`, as the second element with no name is.
        taken = max(names.count(None) - 1, 0)
        for name in names:
            uses[name] += 1
            number = uses[name] + (taken if name == "" else 0)
            yield escape(name or "") + (f"~#{number}" if name is None or uses[name] > 1 else "")

    def respelled(self, segment: str) -> str:
        """Returns the segment of the element that a user means by this one."""
        name, mark, number = segment.partition("~#")
        texts = unescape(name).split(",", len(self.parts) - 1)
        if mark and not name:
            return segment
        return escape(self.name_of((text, "string") for text in texts)) + mark + number


class Matcher:
    """The patterns of some sets of options, matched all at once."""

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
        return self._of_arrays(lambda _: True)

    @cached_property
    def lone(self) -> PatternSet:
        return self._of_arrays(lambda entry: entry.lone)

    @cached_property
    def unordered(self) -> PatternSet:
        return self._of_arrays(lambda entry: entry.unordered)

    def _of_arrays(self, is_wanted: Callable[[ArrayNaming], bool]) -> PatternSet:
        entries = filter(is_wanted, chain(*(policy.arrays for policy in self._options)))
        return PatternSet((entry.field for entry in entries), subtrees=False)


class Rulebook:
    def __init__(self, rules: Rules, secrets: Secrets | None = None) -> None:
        """`secrets` are those of the rules, unless a report remembers more."""
        self.rules = rules
        self._policies = policies = [policy for _, policy in rules.policies()]
        self.secrets = secrets or rules.secrets()
        self.secrecy = Secrecy(msgspec.structs.replace(self.secrets, key_rewrites=[]))
        """For the engine's paths, whose keys are rewritten already."""
        self.layers = [
            PolicyLayer(policy, level, self.secrecy) for level, policy in enumerate(policies)
        ]
        self.matcher = Matcher(policies)
        self.patterns = self.matcher.rows.patterns
        self.namings = {naming for policy in policies for naming in policy.arrays}
        self.merges_arrays = any(naming.merge for naming in self.namings)
        self.waivers = Waivers(list(rules.all_waivers()))
        self.treats_silence_apart = any(
            policy.expect or policy.empty_equals_absent or policy.defaults for policy in policies
        )
        self.respells = any(policy.respells_values for policy in policies)
        self.json_strings = PatternSet(chain(*(policy.json_strings for policy in policies)))
        self.key_rewrites = PatternSet(chain(*(layer.key_rewrites for layer in self.layers)))
        self._keys_by_name = lru_cache(_NAMINGS_REMEMBERED)(self._keys_by_name_under)
        self.parents = PatternSet(
            (parent for layer in self.layers for parent in layer.required_members), subtrees=False
        )
        self._overrides = Selectors([[override.when] for override in rules.overrides])
        self._remembered = lru_cache(_REMEMBERED)(self._find)

    @cached_property
    def on_names(self) -> PatternSet:
        """The patterns by which two spellings of a value give an element one name."""
        indexes = ((*layer.rewrites, *layer.readings) for layer in self.layers)
        return PatternSet(chain(*indexes, *(one.case_insensitive_fields for one in self._policies)))

    @cached_property
    def guarding(self) -> PatternSet:
        """The patterns of `expect`, `critical_fields` and `forbid_unexpected`."""
        policies = self._policies
        expected = (entry.field for policy in policies for entry in policy.expect)
        strict = ((*policy.critical_fields, *policy.forbid_unexpected) for policy in policies)
        return PatternSet(chain(expected, *strict))

    def rewrites_of_keys(self, ruleset: Ruleset, place: Place) -> list[Match[Rewrite]]:
        """Returns those for an object's keys. `/a/*` is for those of `/a` too."""
        member, patterns = place.below(ANY_OTHER), self.key_rewrites
        above = (patterns.matching_above(one, place.folded) for one in (member.path, *member.also))
        return ruleset.rewrites(
            tuple({*patterns.matching_at(member), *chain(*above)}), of_keys=True
        )

    def own_layer(self, options: bytes) -> Layer:
        """Takes a record's options, in JSON. They lie on top of all that the file has."""
        return Layer(record_options(options), len(self.layers))

    def overrides_for(self, labels: Labels) -> Overrides:
        return self._overrides.matching(dict(labels))

    def ruleset(self, overrides: Overrides, *, is_silent: bool = False) -> Ruleset:
        """Returns the file's own options, with some overrides over them."""
        applying = (self.layers[number + 1] for number in members(overrides))
        return Ruleset((self.layers[0], *applying), is_silent=is_silent)

    def find(self, place: Place) -> Found:
        """Returns the file's patterns that bear on a row's place."""
        is_long = len(place.path) > _LONGEST_REMEMBERED_PATH
        return self._find(place) if is_long else self._remembered(place)

    def _find(self, place: Place) -> Found:
        if place.also:
            spellings = (place._replace(path=path, also=()) for path in (place.path, *place.also))
            return reduce(Found.joined, map(self.find, spellings))
        path, folded = place.path, place.folded
        rows, containers = self.matcher.rows, self.matcher.containers
        found = Found(
            here=rows.matching(path, folded),
            above=containers.matching_above(path, folded),
            as_parent=self.parents.matching(path, folded) if self.parents.patterns else (),
            secrets=self.secrecy.cover(place),
        )
        if (first := first_use(path)) != path:
            found = found._replace(
                as_first=tuple(p for p in rows.matching(first, folded) if p not in found.here),
                above_as_first=containers.matching_above(first, folded),
                as_parent=found.as_parent + self.parents.matching(first, folded),
            )
        array = place._replace(path=path.rpartition("/")[0])
        if self.matcher.lone.patterns and self.matcher.lone.matching_at(array):
            # A string that is secret where an array should be stays so as that array's element.
            return found.joined(Found(secrets=self.secrecy.cover(array)))
        return found

    def naming(self, ruleset: Ruleset, array: Place, patterns: Patterns) -> Naming | None:
        """Takes the patterns that match an array. Returns how it is named; None for by index."""
        if not (entry := ruleset.array_entry(patterns)) or not entry.gives_names:
            return None
        # A name cannot depend on itself, so the rules are asked about an element that has none.
        element = array.below(UNNAMED)
        sources = [element.below(escape(member)) for member in entry.members] or [element]
        parts = (
            Part(ruleset.spelling(found.here), folds_case(ruleset, ruleset.lists(found)))
            for found in map(self.find, sources)
        )
        return Naming(entry, tuple(parts))

    def element(
        self, array: Place, naming: Naming, segment: str, written: Iterable[str] = ()
    ) -> Place:
        """Returns the place of a named element, whose name the documents have `written` so.

        If `Gi0` is rewritten, a pattern with `Gi0` has to match `GigabitEthernet0`. So each key
        of a pattern that means the same counts as another spelling.
        """
        if not naming.respells:
            return array.element(segment, naming.folds)
        name, mark, number = segment.partition("~#")
        others = (*written, *self._keys_by_name(naming).get(name, ()))
        return array.element(
            segment, naming.folds, (spelling + mark + number for spelling in others)
        )

    def _keys_by_name_under(self, naming: Naming) -> dict[str, list[str]]:
        patterns = (
            pattern
            for pattern in self.patterns | self.matcher.arrays.patterns | self.secrecy.patterns
            if pattern[0] != REGEX
        )
        keys = defaultdict(list)
        for key in sorted({first_use(key) for pattern in patterns for key in keys_of(pattern)}):
            keys[naming.respelled(key)].append(key)
        return keys

    def place(self, ruleset: Ruleset, path: str) -> Place:
        """Returns where a path as users write it lies, if all that `arrays` names are arrays."""
        if not self.namings:
            return Place(path)
        place = Place("")
        for segment in path.split("/")[1:]:
            patterns = self.matcher.arrays.matching_at(place) if place.path else ()
            if naming := self.naming(ruleset, place, patterns):
                written = [first_use(segment)]
                place = self.element(place, naming, naming.respelled(segment), written)
            else:
                place = place.below(segment)
        return place


_OneSource = str | os.PathLike[str] | Mapping[str, Any]

_CANONICAL = msgspec.json.Encoder(decimal_format="number", order="sorted")


def load_rules(source: RulesSource, labels: Collection[str] | None) -> Rules:
    """Rules from files or mappings. Overrides and waivers may use only `labels`."""
    return laid_over([_one(given, labels) for given in _listed(source)])


def laid_over(each: Sequence[Rules]) -> Rules:
    """Each lies over those before it."""
    if len(each) == 1:
        return each[0]
    options: dict[str, Any] = {}
    for rules in each:
        # Waivers may be thousands. As models, they are not checked again.
        waivers = {"waivers": rules.waivers} if rules.waivers else {}
        for name, value in (_given(rules, exclude=set(waivers)) | waivers).items():
            options[name] = _laid_over(options.get(name), value)
    return file_rules(options, "the sum of the rules files")


def rules_files(source: RulesSource) -> list[Location]:
    return [Location.of(given) for given in _listed(source) if not isinstance(given, Mapping)]


def rules_in_force(rules: Rules) -> dict[str, Any]:
    """Every option with its value. In an override only those given, as a default counts there.

    The paths and values that waivers are pinned to are left out, as any of them may be secret.
    """
    pins = {"waivers": {"__all__": {"observed", "absent"}}}
    return Rules().model_dump() | _given(rules, exclude=pins | {"overrides": {"__all__": pins}})


def rules_hash(rules: Rules) -> str:
    """One for all rules that judge alike. Options that are added later will not change it."""
    defaults = Rules().model_dump()
    # `not_secret` changes what is shown, and no verdict.
    given = _given(rules, exclude={"not_secret"})
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    return hashlib.sha256(_CANONICAL.encode(changed)).hexdigest()


def pack_rules(rules: Rules, secrets: Secrets | None = None) -> bytes:
    """For a task. By these bytes a worker knows the rules that it has built already."""
    return pickle.dumps((rules, secrets))


@lru_cache(maxsize=1)
def rulebook_of(packed: bytes) -> Rulebook:
    return Rulebook(*pickle.loads(packed))


def _laid_over(earlier: Any, later: Any) -> Any:
    """A list is appended, and a scalar replaces. `allow_unexpected` may be either, or both:

    >>> [_laid_over(earlier, ["/a"]) for earlier in (False, ["/b"], "members", True)]
    [['/a'], ['/b', '/a'], ['members', '/a'], True]
    """
    if not (earlier and isinstance(later, list)) or MEMBERS in later:
        return later
    if earlier is True or not later:
        return earlier
    return [earlier, *later] if earlier == MEMBERS else earlier + later


def _given(rules: Rules, exclude: Any = None) -> dict[str, Any]:
    return rules.model_dump(exclude_unset=True, exclude_none=True, by_alias=True, exclude=exclude)


def _listed(source: RulesSource) -> Sequence[_OneSource]:
    return [source] if isinstance(source, str | os.PathLike | Mapping) else source or []


def _one(source: _OneSource, labels: Collection[str] | None) -> Rules:
    if isinstance(source, Mapping):
        data, origin = cast(object, dict(source)), "the set of rules"
    else:
        file = Location.of(source)
        data, origin = parse_file(file, "rules file"), f"the rules file {file}"
    rules = join_expectations(file_rules(data, origin), origin)
    if labels is not None:
        require_labels(rules, labels, origin)
    return rules
