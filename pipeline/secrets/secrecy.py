"""Decides whether the value at a place is secret, by a pattern or by default.

A pattern ignores case, and applies even where a document has another shape than it expects:

>>> secrecy = Secrecy(Secrets.of(["/lock/door"], not_secret=["/bgp/community"]))
>>> [secrecy.hides(Place(path)) for path in ("/lock/Door/0", "/lock/0/door", "/lock/0/colour")]
[True, True, False]
>>> secrecy.hides(Place("/lock"), "door 4711"), secrecy.hides(Place("/lock/colour"), "red")
(True, False)
>>> secrecy.hides(Place("/snmp/community")), secrecy.hides(Place("/bgp/community"))
(True, False)
>>> Secrecy(Secrets.of(["**/door"], [])).hides(Place("/applied"), '{"lock": {"door": 4711}}')
True
"""

import json
import re
from collections.abc import Iterable, Iterator
from enum import Enum, IntEnum, auto
from functools import cached_property, lru_cache
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, NamedTuple

from pipeline.report.format import Secrets
from pipeline.secrets import defaults
from pipeline.syntax import regexes
from pipeline.syntax.patterns import (
    ANY_DEPTH,
    REGEX_PREFIX,
    Patterns,
    PatternSet,
    Place,
    TrieBranch,
    guess_corrections,
    literal_keys,
    strip_repeats,
)
from pipeline.syntax.pointers import ancestors, escape, unescape
from pipeline.syntax.values import MAX_DEPTH

if TYPE_CHECKING:
    import polars as pl

MAY_BE_JSON = r'^\s*[\[{"]'
"""The start of a string that may hold JSON. Patterns look inside no other strings."""

_WORD = re.compile(r"""[^\s"'\\:=,{}\[\]]+""")
_CACHE_SIZE = 1 << 12
_MAX_JSON_DEPTH = 3 * MAX_DEPTH
"""JSON text that is nested deeper than this counts as secret without being read."""
_ANY_CASE = -1
"""A value for `Place.folded` that makes every segment case-insensitive."""


class MaskLevel(IntEnum):
    """Which values are masked at a path. At every level, so is text that holds a secret."""

    NOTHING = 0
    STRINGS = 1
    STRINGS_AND_NUMBERS = 2
    ALL = 3


class SecretReasons(NamedTuple):
    """The reasons why the value at one place is secret."""

    any_value: Patterns = ()
    """The patterns that match at or above the place."""
    strings: Patterns = ()
    """The patterns that name the place and go on below it. A string there may hold the secret."""
    names: tuple[str, ...] = ()
    """The keys in the path that have secret names."""

    @property
    def hides(self) -> MaskLevel:
        if self.any_value:
            return MaskLevel.ALL
        if self.names:
            return MaskLevel.STRINGS_AND_NUMBERS
        return MaskLevel.STRINGS if self.strings else MaskLevel.NOTHING


class _Via(Enum):
    """How a path reached a branch of the pattern trie."""

    KEY = auto()
    """The path's last segment is the pattern's literal key."""
    ELEMENT = auto()
    """As `KEY`, and then the path entered an element for which the pattern has no segment."""
    STAR = auto()
    NO_SEGMENT = auto()
    """A star matched no segment, as where a converter turned a list of one into an object."""
    GUESS = auto()
    """The path has an index where the pattern has a name. It counts once a later key matches."""


_Reached = tuple[TrieBranch, _Via]


class Secrecy:
    def __init__(self, secrets: Secrets) -> None:
        self.patterns = frozenset(secrets.fields)
        self.corrections = {
            correction: pattern
            for pattern in sorted(self.patterns)
            # A final `/*` makes no difference to a secret.
            for correction in guess_corrections(pattern.removesuffix("/*"), ends=[""])
            if correction not in self.patterns
        }
        """Maps likely corrections to their pattern, as `/lock/door` to `/lock.door`. Both hide."""
        self._all = PatternSet([*self.patterns, *self.corrections])
        self._regexes = PatternSet(
            pattern for pattern in self.patterns if pattern[0] == REGEX_PREFIX
        )
        self._not_secret = PatternSet(secrets.not_secret or ())
        self._named_arrays = PatternSet(secrets.arrays or (), subtrees=False)
        self._last_keys = {
            pattern.rstrip("/*$").rpartition("/")[2].casefold() for pattern in self._all.patterns
        }
        self._key_rewrites = secrets.key_rewrites
        self._rewrite_key = lru_cache(_CACHE_SIZE)(_rewrite_key)
        self._cached_follow = lru_cache(_CACHE_SIZE)(self._follow)
        self.reasons_at = lru_cache(_CACHE_SIZE)(self._find_reasons)

    def hides(self, place: Place, string: str | None = None) -> bool:
        """Whether `string` is secret at a place. With no string: whether a number is."""
        hides = self.reasons_at(place).hides
        if string is None:
            return hides >= MaskLevel.STRINGS_AND_NUMBERS
        if hides or (defaults.is_secret_text(string) and not self.is_exempt(place.path)):
            return True
        return self.matches_in_json(place.path, string)

    def spellings(self, path: str) -> list[str]:
        """Returns a path as it is, with all key rewrites applied, and with each one alone.

        >>> Secrecy(Secrets(key_rewrites=[("^oc:", "")])).spellings("/oc:lock/0/oc:pin")
        ['/oc:lock/0/oc:pin', '/lock/0/pin']
        """
        if not self._key_rewrites:
            return [path]
        found, segments = [path], path.split("/")[1:]
        for rewrites in (tuple(self._key_rewrites), *zip(self._key_rewrites)):
            found.append("".join(f"/{self._rewrite_key(one, rewrites)}" for one in segments))
        return list(dict.fromkeys(found))

    def is_exempt(self, path: str) -> bool:
        """Whether `not_secret` exempts a path from what is secret by default."""
        patterns = self._not_secret
        spellings = self.spellings(path) if patterns.patterns else ()
        paths = (one for spelling in spellings for one in (spelling, *ancestors(spelling)))
        return any(patterns.matching(one, _ANY_CASE) for one in paths)

    def reveals_secret(self, pattern: str, strings: Iterable[str]) -> bool:
        """Whether an entry of the rules reveals a secret, judged by its pattern and strings."""
        path = pattern.removeprefix(ANY_DEPTH).strip(f"{REGEX_PREFIX}$").replace("/*", "/0")
        is_matched = bool(self.reasons_at(Place.assuming_names(path)).any_value)
        return is_matched or any(self.hides(Place(path), text) for text in ("", *strings))

    def may_hide(self, paths: "pl.Series") -> "pl.Series":
        """Returns which paths may be secret. It rules out most, so Python checks only a few."""
        found = paths.str.contains(defaults.MAY_BE_SECRET_NAME)
        if not (self.patterns or self._key_rewrites):
            return found
        if self._required_keys is None:
            return found | True
        # Other scripts have their own ways to fold case.
        has_a_key = paths.str.contains_any(self._required_keys, ascii_case_insensitive=True)
        return found | has_a_key | paths.str.contains(r"[^\x00-\x7f]")

    def depends_on_names(self, elements: "pl.Series") -> bool:
        """Whether it can matter that these paths end in element names rather than keys."""
        names = elements.str.extract("([^/]*)$")
        return bool(self.patterns) or names.str.contains(defaults.MAY_BE_SECRET_NAME).any()

    def may_match_in_json(self, string: str) -> bool:
        """Whether a string has a word that a pattern needs in order to match inside it."""
        if self._required_words is None or (self.patterns and "\\u" in string):
            return True
        return not self._required_words.isdisjoint(_WORD.findall(string.casefold()))

    def matches_in_json(self, path: str, string: str) -> bool:
        """Whether a pattern would match inside a string, if it were parsed as JSON."""
        stack: list[tuple[Place, object]] = []
        if self.patterns and self.may_match_in_json(string):
            stack.append((Place.assuming_names(path), string))
        while stack:
            place, value = stack.pop()
            if not self.could_match_below(place):
                continue
            if isinstance(value, str) and re.match(MAY_BE_JSON, value):
                try:
                    stack.append((place, _parse_json(value)))
                except (ValueError, RecursionError):
                    # Truncated JSON has no paths, but still has the keys.
                    if not self._last_keys.isdisjoint(_WORD.findall(value.casefold())):
                        return True
            for key, child in _children(value):
                below = Place(f"{place.path}/{key}", place.names)
                reasons = self.reasons_at(below)
                if reasons.any_value or (reasons.strings and isinstance(child, str)):
                    return True
                stack += [(below, child)] if isinstance(child, str | list) else []
        return False

    @cached_property
    def _required_keys(self) -> list[str] | None:
        """Keys of which a path needs one for a pattern to affect it. None if any path may do."""
        keys = [literal_keys(pattern) for pattern in self._all.patterns]
        if self._regexes.patterns or self._key_rewrites or not all(keys):
            return None
        return list({f"/{key.casefold()}" for some in keys for key in some})

    @cached_property
    def _required_words(self) -> set[str] | None:
        return None if self.patterns and self._key_rewrites else _required_words(self._all.patterns)

    def _find_reasons(self, place: Place) -> SecretReasons:
        each = [self._reasons_for_spelling(one) for one in self._spelled_places(place)]
        fields = zip(*each, strict=True)
        return SecretReasons(*(tuple(dict.fromkeys(chain(*field))) for field in fields))

    def _spelled_places(self, place: Place) -> Iterator[Place]:
        return (place._replace(path=path) for path in self.spellings(place.path))

    def _reasons_for_spelling(self, place: Place) -> SecretReasons:
        names = () if self.is_exempt(place.path) else tuple(_secret_keys(place))
        if not self.patterns:
            return SecretReasons(names=names)
        reached, found = self._cached_follow(place)
        strings = self.patterns & set[str]().union(
            *(branch.deeper for branch, via in reached if via == _Via.KEY),
            *(branch.deeper_by_a_key for branch, via in reached if via == _Via.ELEMENT),
        )
        return SecretReasons(tuple(sorted(found)), tuple(sorted(strings)), names)

    def could_match_below(self, place: Place) -> bool:
        anywhere = self._all.any_depth_roots or self._regexes.patterns
        return place.path.count("/") <= _MAX_JSON_DEPTH and bool(
            anywhere or any(self._cached_follow(one)[0] for one in self._spelled_places(place))
        )

    def _follow(self, place: Place) -> tuple[frozenset[_Reached], frozenset[str]]:
        """Walks all patterns down a path. Returns the branches reached, and the matches."""
        if place.path.count("/") > _MAX_JSON_DEPTH:
            return frozenset(), self.patterns
        if place.path:
            above, found = self._cached_follow(place._replace(path=place.path.rpartition("/")[0]))
            anew = _skip_stars((branch, _Via.NO_SEGMENT) for branch in self._all.any_depth_roots)
            reached = _skip_stars(self._step(above | anew, place))
            found = found.union(self._regex_matches(place), *(branch.below for branch, _ in anew))
        else:
            reached, found = _skip_stars([(self._all.top, _Via.KEY)]), frozenset()
        matches = (branch.here + branch.below for branch, via in reached if via != _Via.GUESS)
        return reached, found.union(*matches)

    def _step(self, reached: Iterable[_Reached], place: Place) -> Iterator[_Reached]:
        """Yields the branches that the last segment of a path leads to."""
        array, _, segment = place.path.rpartition("/")
        depth = array.count("/")
        is_element = place.is_element(depth, segment)
        is_index = is_element and segment.isdigit() and not place.names >> depth & 1
        has_any_name = is_index and self._named_arrays.matching(array, place.folded)
        for branch, via in reached:
            for spelling in {segment, strip_repeats(segment)}:
                children = branch.children(spelling, in_any_case=True)
                yield from ((child, _Via.KEY) for child in children)
            if branch.any:
                yield branch.any, _Via.GUESS if via == _Via.GUESS else _Via.STAR
            if is_element:
                # `/wifi/psk` covers `/wifi/0/psk`.
                yield branch, _Via.ELEMENT if via == _Via.KEY else via
            if has_any_name and via != _Via.NO_SEGMENT:
                # Another device or date has names here, so this element could have any.
                yield from ((child, _Via.STAR) for child in branch.literal.values())
            elif is_index:
                # `/wifi/main/psk` covers `/wifi/0/psk` too.
                yield from ((child, _Via.GUESS) for child in branch.keys_on_the_way)

    def _regex_matches(self, place: Place) -> Iterator[str]:
        if not self._regexes.patterns:
            return
        segments = enumerate(place.path.split("/")[1:])
        keys = "".join(f"/{key}" for depth, key in segments if not place.is_element(depth, key))
        for path in {place.path, strip_repeats(place.path), keys}:
            yield from self._regexes.matching(path, _ANY_CASE)


def _rewrite_key(segment: str, rewrites: tuple[tuple[str, str], ...]) -> str:
    key = unescape(segment)
    for expression, to in () if segment.isdigit() else rewrites:
        key = regexes.replace_first_in_text(key, expression, to)
    return segment if key == unescape(segment) else escape(key)


def _skip_stars(reached: Iterable[_Reached]) -> frozenset[_Reached]:
    found = set(reached)
    for branch, via in list(found):
        while branch.any:
            branch = branch.any
            found.add((branch, _Via.GUESS if via == _Via.GUESS else _Via.NO_SEGMENT))
    return frozenset(found)


def _secret_keys(place: Place) -> Iterator[str]:
    """Yields a path's secret keys. An element's name counts only as in `/env/PASSWORD/value`."""
    segments = strip_repeats(place.path).split("/")[1:]
    for depth, (segment, below) in enumerate(zip_longest(segments, segments[1:], fillvalue="")):
        is_key = not place.names >> depth & 1
        if defaults.is_secret_name(segment) and (is_key or below.lower() in defaults.VALUE_MEMBERS):
            yield segment


def _required_words(patterns: Iterable[str]) -> set[str] | None:
    """Returns words of which JSON text needs one to hold a secret, so most is never parsed.

    None if a pattern could match in text that has none of its keys as a word.

    >>> sorted(_required_words(["**/db/password", "/vault/*"])), _required_words(["/a/*/*"])
    (['db', 'password', 'vault'], None)
    """
    found: set[str] = set()
    for pattern in patterns:
        keys = pattern.removesuffix("/*").split("/")[1:]
        ends_in_a_key = keys and keys[-1] != "*" and not keys[-1].isdigit()
        are_words = "~" not in pattern and all(map(_WORD.fullmatch, keys))
        if pattern.startswith(REGEX_PREFIX) or not (ends_in_a_key and are_words):
            return None
        found.update(map(str.casefold, keys))
    return found


class _JsonObject(list[tuple[str, object]]):
    """A JSON object as a list of members, so that a repeated key keeps all its values."""


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_JsonObject, parse_int=float, strict=False)


def _children(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, _JsonObject):
        return ((escape(key), child) for key, child in value)
    return ((str(n), child) for n, child in enumerate(value)) if isinstance(value, list) else ()
