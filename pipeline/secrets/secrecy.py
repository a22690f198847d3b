"""Whether the value at a place is secret, by a pattern or by default.

A pattern holds in any case, and also where a document is not shaped as it expects:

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
from pipeline.secrets.defaults import MAY_BE_NAMED, is_secret_name, is_secret_text
from pipeline.syntax import regexes
from pipeline.syntax.patterns import (
    ANY_DEPTH,
    REGEX,
    Branch,
    Patterns,
    PatternSet,
    Place,
    first_use,
    keys_of,
    likely_mends,
)
from pipeline.syntax.pointers import ancestors, escape, unescape
from pipeline.syntax.values import MAX_DEPTH

if TYPE_CHECKING:
    import polars as pl

MAY_BE_JSON = r'^\s*[\[{"]'
"""Only in a string that starts like this can a pattern match."""

_WORD = re.compile(r"""[^\s"'\\:=,{}\[\]]+""")
_REMEMBERED = 1 << 12
_DEEPEST = 3 * MAX_DEPTH
"""JSON text that goes deeper than this is taken for a secret, unread."""
_ANY_CASE = -1
"""As `Place.folded`: every segment."""


class Hides(IntEnum):
    """What is secret at a path. At any, so is a string whose own text holds a secret."""

    NOTHING = 0
    STRINGS = 1
    STRINGS_AND_NUMBERS = 2
    ALL = 3


class Cover(NamedTuple):
    """What makes the value at one place secret."""

    any_value: Patterns = ()
    """The patterns that match at or above it."""
    strings: Patterns = ()
    """Those that spell out the place on their way down. A string there may hold their secret."""
    names: tuple[str, ...] = ()
    """The keys in its path that are named like secrets."""

    @property
    def hides(self) -> Hides:
        if self.any_value:
            return Hides.ALL
        if self.names:
            return Hides.STRINGS_AND_NUMBERS
        return Hides.STRINGS if self.strings else Hides.NOTHING


class _Via(Enum):
    """How a path has come to a branch of the patterns."""

    KEY = auto()
    """Its last segment is the one that they spell out."""
    ELEMENT = auto()
    """The same, and then it has gone into an element for which they have no segment."""
    STAR = auto()
    NO_SEGMENT = auto()
    """A star has stood for none, as where a converter has made a list of one an object."""
    GUESS = auto()
    """It has an index where they have a name. That counts once a later key bears it out."""


_Reached = tuple[Branch, _Via]


class Secrecy:
    def __init__(self, secrets: Secrets) -> None:
        self.patterns = frozenset(secrets.fields)
        self.mends = {
            mend: pattern
            for pattern in sorted(self.patterns)
            # A final `/*` makes no difference to a secret.
            for mend in likely_mends(pattern.removesuffix("/*"), ends=[""])
            if mend not in self.patterns
        }
        """What a pattern such as `/lock.door` was probably meant to be. That is hidden too."""
        self._all = PatternSet([*self.patterns, *self.mends])
        self._regexes = PatternSet(pattern for pattern in self.patterns if pattern[0] == REGEX)
        self._not_secret = PatternSet(secrets.not_secret or ())
        self._named_arrays = PatternSet(secrets.arrays or (), subtrees=False)
        self._last_keys = {
            pattern.rstrip("/*$").rpartition("/")[2].casefold() for pattern in self._all.patterns
        }
        self._key_rewrites = secrets.key_rewrites
        self._new_key = lru_cache(_REMEMBERED)(_new_key)
        self._followed = lru_cache(_REMEMBERED)(self._follow)
        self.cover = lru_cache(_REMEMBERED)(self._cover)

    def hides(self, place: Place, string: str | None = None) -> bool:
        """Whether the value at a place is secret: this `string`, or else a number."""
        hides = self.cover(place).hides
        if string is None:
            return hides >= Hides.STRINGS_AND_NUMBERS
        if hides or (is_secret_text(string) and not self.shows(place.path)):
            return True
        return self.is_within(place.path, string)

    def spellings(self, path: str) -> list[str]:
        """Returns a path as it is, and with its keys rewritten: by all rules, and by each alone.

        >>> Secrecy(Secrets(key_rewrites=[("^oc:", "")])).spellings("/oc:lock/0/oc:pin")
        ['/oc:lock/0/oc:pin', '/lock/0/pin']
        """
        if not self._key_rewrites:
            return [path]
        found, segments = [path], path.split("/")[1:]
        for rewrites in (tuple(self._key_rewrites), *zip(self._key_rewrites)):
            found.append("".join(f"/{self._new_key(one, rewrites)}" for one in segments))
        return list(dict.fromkeys(found))

    def shows(self, path: str) -> bool:
        """Whether `not_secret` takes a path out of what is secret by default."""
        patterns = self._not_secret
        spellings = self.spellings(path) if patterns.patterns else ()
        paths = (one for spelling in spellings for one in (spelling, *ancestors(spelling)))
        return any(patterns.matching(one, _ANY_CASE) for one in paths)

    def tells(self, pattern: str, strings: Iterable[str]) -> bool:
        """Whether an entry of the rules gives a secret away, going by its pattern and its text."""
        path = pattern.removeprefix(ANY_DEPTH).strip(f"{REGEX}$").replace("/*", "/0")
        is_covered = bool(self.cover(Place.of_any_shape(path)).any_value)
        return is_covered or any(self.hides(Place(path), text) for text in ("", *strings))

    def may_hide(self, paths: "pl.Series") -> "pl.Series":
        """Rules out most paths at once, so that Python need not ask about each."""
        found = paths.str.contains(MAY_BE_NAMED)
        if not (self.patterns or self._key_rewrites):
            return found
        if self._keys is None:
            return found | True
        # Other scripts have their own ways to fold case.
        has_a_key = paths.str.contains_any(self._keys, ascii_case_insensitive=True)
        return found | has_a_key | paths.str.contains(r"[^\x00-\x7f]")

    def goes_by_names(self, elements: "pl.Series") -> bool:
        """Takes the paths of named elements. Says if it can matter that their names are no keys."""
        names = elements.str.extract("([^/]*)$")
        return bool(self.patterns) or names.str.contains(MAY_BE_NAMED).any()

    def may_be_within(self, string: str) -> bool:
        """Whether a string has the words that a pattern needs to match in it."""
        if self._telltales is None or (self.patterns and "\\u" in string):
            return True
        return not self._telltales.isdisjoint(_WORD.findall(string.casefold()))

    def is_within(self, path: str, string: str) -> bool:
        """Whether a pattern would match in a string's JSON text, if that were opened."""
        waiting: list[tuple[Place, object]] = []
        if self.patterns and self.may_be_within(string):
            waiting.append((Place.of_any_shape(path), string))
        while waiting:
            place, value = waiting.pop()
            if not self.could_match_below(place):
                continue
            if isinstance(value, str) and re.match(MAY_BE_JSON, value):
                try:
                    waiting.append((place, _opened(value)))
                except (ValueError, RecursionError):
                    # Text that is cut short has no paths, but still has the keys.
                    if not self._last_keys.isdisjoint(_WORD.findall(value.casefold())):
                        return True
            for key, child in _children(value):
                below = Place(f"{place.path}/{key}", place.names)
                cover = self.cover(below)
                if cover.any_value or (cover.strings and isinstance(child, str)):
                    return True
                waiting += [(below, child)] if isinstance(child, str | list) else []
        return False

    @cached_property
    def _keys(self) -> list[str] | None:
        """A path that a pattern bears on has one of these in it. None if there is no telling."""
        keys = [keys_of(pattern) for pattern in self._all.patterns]
        if self._regexes.patterns or self._key_rewrites or not all(keys):
            return None
        return list({f"/{key.casefold()}" for some in keys for key in some})

    @cached_property
    def _telltales(self) -> set[str] | None:
        return None if self.patterns and self._key_rewrites else _telltales(self._all.patterns)

    def _cover(self, place: Place) -> Cover:
        covers = [self._cover_of_a_spelling(one) for one in self._spelled(place)]
        return Cover(*(tuple(dict.fromkeys(chain(*part))) for part in zip(*covers, strict=True)))

    def _spelled(self, place: Place) -> Iterator[Place]:
        return (place._replace(path=path) for path in self.spellings(place.path))

    def _cover_of_a_spelling(self, place: Place) -> Cover:
        names = () if self.shows(place.path) else tuple(_secret_keys(place))
        if not self.patterns:
            return Cover(names=names)
        reached, found = self._followed(place)
        strings = self.patterns & set[str]().union(
            *(branch.deeper for branch, via in reached if via == _Via.KEY),
            *(branch.deeper_by_a_key for branch, via in reached if via == _Via.ELEMENT),
        )
        return Cover(tuple(sorted(found)), tuple(sorted(strings)), names)

    def could_match_below(self, place: Place) -> bool:
        anywhere = self._all.starts_again or self._regexes.patterns
        return place.path.count("/") <= _DEEPEST and bool(
            anywhere or any(self._followed(one)[0] for one in self._spelled(place))
        )

    def _follow(self, place: Place) -> tuple[frozenset[_Reached], frozenset[str]]:
        """Follows all patterns down a path at once. Returns where they stand, and the matches."""
        if place.path.count("/") > _DEEPEST:
            return frozenset(), self.patterns
        if place.path:
            above, found = self._followed(place._replace(path=place.path.rpartition("/")[0]))
            anew = _with_empty_stars((branch, _Via.NO_SEGMENT) for branch in self._all.starts_again)
            reached = _with_empty_stars(self._step(above | anew, place))
            found = found.union(self._by_regexes(place), *(branch.below for branch, _ in anew))
        else:
            reached, found = _with_empty_stars([(self._all.top, _Via.KEY)]), frozenset()
        matches = (branch.here + branch.below for branch, via in reached if via != _Via.GUESS)
        return reached, found.union(*matches)

    def _step(self, reached: Iterable[_Reached], place: Place) -> Iterator[_Reached]:
        """Takes the last segment of a path."""
        array, _, segment = place.path.rpartition("/")
        depth = array.count("/")
        is_element = place.is_element(depth, segment)
        is_index = is_element and segment.isdigit() and not place.names >> depth & 1
        has_any_name = is_index and self._named_arrays.matching(array, place.folded)
        for branch, via in reached:
            for spelling in {segment, first_use(segment)}:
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

    def _by_regexes(self, place: Place) -> Iterator[str]:
        if not self._regexes.patterns:
            return
        steps = enumerate(place.path.split("/")[1:])
        keys_alone = "".join(
            f"/{step}" for depth, step in steps if not place.is_element(depth, step)
        )
        for path in {place.path, first_use(place.path), keys_alone}:
            yield from self._regexes.matching(path, _ANY_CASE)


def _new_key(segment: str, rewrites: tuple[tuple[str, str], ...]) -> str:
    key = unescape(segment)
    for expression, to in () if segment.isdigit() else rewrites:
        key = regexes.replaced_in(key, expression, to)
    return segment if key == unescape(segment) else escape(key)


def _with_empty_stars(reached: Iterable[_Reached]) -> frozenset[_Reached]:
    found = set(reached)
    for branch, via in list(found):
        while branch.any:
            branch = branch.any
            found.add((branch, _Via.GUESS if via == _Via.GUESS else _Via.NO_SEGMENT))
    return frozenset(found)


def _secret_keys(place: Place) -> Iterator[str]:
    """An element's name is no key, but `/env/DB_PASSWORD/value` is the value beside that name."""
    segments = first_use(place.path).split("/")[1:]
    for depth, (segment, below) in enumerate(zip_longest(segments, segments[1:], fillvalue="")):
        is_key = not place.names >> depth & 1
        if is_secret_name(segment) and (is_key or below.lower() in ("value", "values")):
            yield segment


def _telltales(patterns: Iterable[str]) -> set[str] | None:
    """Returns keys of which JSON text needs one to hold a secret, so that most is never opened.

    None if a pattern could match in text that has none of its keys as a word.

    >>> sorted(_telltales(["**/db/password", "/vault/*"])), _telltales(["/a/*/*"])
    (['db', 'password', 'vault'], None)
    """
    found: set[str] = set()
    for pattern in patterns:
        keys = pattern.removesuffix("/*").split("/")[1:]
        ends_in_a_key = keys and keys[-1] != "*" and not keys[-1].isdigit()
        are_words = "~" not in pattern and all(map(_WORD.fullmatch, keys))
        if pattern.startswith(REGEX) or not (ends_in_a_key and are_words):
            return None
        found.update(map(str.casefold, keys))
    return found


class _Members(list[tuple[str, object]]):
    """An object with all its members, a repeated key's too."""


def _opened(text: str) -> object:
    return json.loads(text, object_pairs_hook=_Members, parse_int=float, strict=False)


def _children(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, _Members):
        return ((escape(key), child) for key, child in value)
    return ((str(n), child) for n, child in enumerate(value)) if isinstance(value, list) else ()
