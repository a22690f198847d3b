"""Follows the rules down a parsed document, for the code that reshapes or merges one.

>>> from pipeline.rules.files import load_rules
>>> options = {"arrays": [{"field": "/env", "key": "name"}], "json_strings": ["/env/CFG/value"]}
>>> book = Rulebook(load_rules(options, labels=()))
>>> env = PathRules.of_root(book, book.ruleset(overrides=0)).member("env")
>>> variables = [{"name": "CFG"}, {"name": "TZ"}]
>>> [at.member("value").openers for _, _, at in env.children(variables)]
[('/env/CFG/value',), ()]
"""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

from pipeline.rules.book import OTHER_SEGMENT, TYPE_OF_SCALAR, UNNAMED, OptionMatcher, Rulebook
from pipeline.rules.ruleset import PathMatches, Ruleset
from pipeline.rules.spellings import Rewrite, RewrittenKeys
from pipeline.syntax.patterns import Place
from pipeline.syntax.pointers import escape, unescape
from pipeline.syntax.values import MAX_DEPTH, canonical_string

_SCALAR_TYPES: frozenset[type] = frozenset(TYPE_OF_SCALAR)


class _SharedRules(NamedTuple):
    """What all the paths of one document share."""

    book: Rulebook
    ruleset: Ruleset
    matchers: list[OptionMatcher]
    """One for the rules file, and one for the record's own options if it has any."""
    also_spelled: Container[str] | None
    new_keys: dict[tuple[Rewrite, ...], RewrittenKeys]


class PathRules:
    """What the rules do to the value at one path. A child's rules are built on first use.

    Keys, indexes and names that no pattern mentions share one instance. So a fleet whose keys never
    repeat costs little more than another.
    """

    def __init__(self, rules: _SharedRules, place: Place) -> None:
        book, ruleset, matchers, _, new_keys = self._rules = rules
        self.book, self.ruleset, self.place = book, ruleset, place
        arrays = tuple(chain(*(one.arrays.matching_at(place) for one in matchers)))
        self.entry = ruleset.array_entry(arrays) if place.path else None
        self.naming = book.naming(ruleset, place, arrays) if self.entry else None
        self.is_lone = bool(self.entry and self.entry.lone)
        self.is_unordered = bool(self.entry and self.entry.unordered)
        self.openers = ruleset.openers(PathMatches(here=book.json_strings.matching_at(place)))
        """The patterns of `json_strings` that match."""
        self.converts = bool(self.openers or self.is_lone)
        """Whether a value here may change type: a string to an object, or anything to an array."""

        # The explode rejects what lies deeper, so no walk has to go there.
        is_in_reach = place.path.count("/") < MAX_DEPTH
        wraps = any(one.lone.may_match_below(place) for one in matchers)
        parses_json = book.json_strings.may_match_below(place)
        rewrites = tuple(match.entry for match in book.rewrites_of_keys(ruleset, place))
        self.new_keys = new_keys.setdefault(rewrites, RewrittenKeys(rewrites)) if rewrites else None
        renames = bool(rewrites) or book.key_rewrites.may_match_below(place)
        self.drops_nulls = ruleset.null_is_absent
        self.converts_below = wraps or parses_json
        self.changes_below = is_in_reach and (self.converts_below or renames or self.drops_nulls)
        unparsed = _SCALAR_TYPES - {str} if parses_json else _SCALAR_TYPES
        self.inert_types = frozenset() if wraps else unparsed
        """The types of the members and elements that no rule can change."""
        self.is_unordered_below = is_in_reach and any(
            one.unordered.may_match_below(place) for one in matchers
        )
        self._mentioned = self._mentioned_segments()
        self._members: dict[str, PathRules] = {}
        self._elements: dict[tuple[str, str | None], PathRules] = {}
        self._by_place: dict[Place, PathRules] = {}

    @classmethod
    def of_root(
        cls, book: Rulebook, ruleset: Ruleset, also_spelled: Container[str] | None = ()
    ) -> Self:
        """Builds the root. Places keep the segments in `also_spelled` (folded), or all if None."""
        own = [OptionMatcher([ruleset.layers[-1].options])] if ruleset.has_record_options else []
        return cls(_SharedRules(book, ruleset, [book.matcher, *own], also_spelled, {}), Place(""))

    @property
    def all_new_keys(self) -> Iterable[RewrittenKeys]:
        """The rewritten keys of every path visited so far."""
        return self._rules.new_keys.values()

    def new_key(self, key: str) -> str:
        return key if self.new_keys is None else self.new_keys[key]

    def new_path(self, path: str) -> str:
        """Rewrites the keys of a path that starts here. Elements' names stay as they are."""
        at, new = self, ""
        for segment in path.split("/")[1:]:
            if at.naming:
                at, new = at.element(segment), f"{new}/{segment}"
            else:
                key = at.new_key(unescape(segment))
                at, new = at.member(key), f"{new}/{escape(key)}"
        return new

    def member(self, key: str) -> "PathRules":
        if key not in self._members:
            self._members[key] = self._rules_at(self.place.below(self._generalise(escape(key))))
        return self._members[key]

    def element(self, segment: str = UNNAMED, written: str | None = None) -> "PathRules":
        """Returns an element's rules by index or name. `written` is the name in the document."""
        if (segment, written) not in self._elements:
            place = self.place.below(self._generalise(segment))
            if self.naming and not segment.startswith("~#"):
                kept = segment if self.naming.respells else self._generalise(segment)
                others = [] if written is None else [escape(written)]
                place = self.book.element(self.place, self.naming, kept, others)
            self._elements[segment, written] = self._rules_at(place)
        return self._elements[segment, written]

    def elements(self, array: Iterable[Any]) -> Iterable["PathRules"]:
        """Yields each element's rules, or repeats one instance endlessly if all are alike."""
        if self._mentioned == []:
            return repeat(self.element())
        return (at for _, _, at in self.children(list(array)))

    def normalise_members(self, value: Any) -> Any:
        """Rewrites an object's keys and drops ignored nulls. Other values stay as they are."""
        if type(value) is not dict:
            return value
        kept = (item for item in value.items() if item[1] is not None or not self.drops_nulls)
        return {self.new_key(key): member for key, member in kept}

    def segments(self, container: Any) -> Iterable[tuple[str, Any]]:
        """Returns the path segment and the value of each member or element."""
        if type(container) is dict:
            return zip(map(escape, container), container.values(), strict=True)
        names = self.naming.segments(container) if self.naming else map(str, range(len(container)))
        return zip(names, container, strict=True)

    def children(self, container: Any) -> Iterator[tuple[str, Any, "PathRules"]]:
        """Yields the path segment, the value and the rules of each member or element."""
        if type(container) is dict:
            return ((escape(key), child, self.member(key)) for key, child in container.items())
        plain = self.naming.as_written() if self.naming and self.naming.respells else None
        return (
            (segment, child, self.element(segment, plain.name_of_element(child) if plain else None))
            for segment, child in self.segments(container)
        )

    def _mentioned_segments(self) -> list[Container[str]] | None:
        """Returns the segments that patterns mention right below this path, or None for all."""
        book, _, matchers, also_spelled, _ = self._rules
        if also_spelled is None:
            return None
        on_arrays = [one.arrays for one in matchers if one.arrays.patterns]
        mentioned = [also_spelled] if also_spelled else []
        for_names = [book.naming_patterns] if on_arrays else []
        for patterns in (book.json_strings, book.key_rewrites, *on_arrays, *for_names):
            if (keys := patterns.keys_below(self.place)) is None:
                return None
            mentioned += keys
        return mentioned

    def _generalise(self, segment: str) -> str:
        folded = canonical_string(segment, fold_case=True)
        is_mentioned = self._mentioned is None or any(folded in keys for keys in self._mentioned)
        return segment if is_mentioned else OTHER_SEGMENT

    def _rules_at(self, place: Place) -> "PathRules":
        if place not in self._by_place:
            self._by_place[place] = PathRules(self._rules, place)
        return self._by_place[place]
