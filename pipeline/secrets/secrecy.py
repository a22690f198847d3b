"""What is secret. The engine, the labels, the manifest and the history all ask here.

A secret holds also where a document is not shaped as its pattern expects:

>>> secrecy = Secrecy(["/wifi/psk"])
>>> [secrecy.hides(Place(path)) for path in ("/wifi/psk/0", "/wifi/0/psk", "/wifi/0/ssid")]
[True, True, False]
>>> secrecy.hides(Place("/wifi"), "psk=hunter2"), secrecy.hides(Place("/wifi/ssid"), "plant")
(True, False)
>>> Secrecy(["**/password"]).hides(Place("/applied"), '{"db": {"password": "hunter2"}}')
True
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from pipeline.base.patterns import REGEX, Branch, Patterns, PatternSet, Place, first_use
from pipeline.base.pointers import escape
from pipeline.base.vocabulary import MAX_DEPTH

MAY_BE_JSON = r'^\s*[\[{"]'
"""Only a string that starts like this can have a secret within it."""

_WORD = re.compile(r"""[^\s"'\\:=,{}\[\]]+""")
_REMEMBERED = 1 << 12
_DEEPEST = 3 * MAX_DEPTH
"""JSON text that goes deeper than this is taken for a secret, unread."""


class Cover(NamedTuple):
    """The patterns that make the value at one place secret."""

    any_value: Patterns = ()
    strings: Patterns = ()
    """Those that spell out the place on their way down. A string there may hold their secret."""


class _Via(Enum):
    """How a path has come to a branch of the patterns."""

    KEY = auto()
    """Its last segment is the one that they spell out."""
    ELEMENT = auto()
    """The same, and then it has gone into an element for which they have no segment."""
    STAR = auto()
    GUESS = auto()
    """It has an index where they have a name. That counts once a later key bears it out."""


_Reached = tuple[Branch, _Via]


class Secrecy:
    """Answers with patterns, as each may hold for only some devices."""

    def __init__(self, patterns: Iterable[str], named_elsewhere: Iterable[str] = ()) -> None:
        """`named_elsewhere` are patterns of `arrays` that go by index here, and by name on another
        date or device. Such an element could have any name.
        """
        self.patterns = PatternSet(patterns)
        self._regexes = PatternSet(
            pattern for pattern in self.patterns.patterns if pattern.startswith(REGEX)
        )
        self._named_elsewhere = PatternSet(named_elsewhere, subtrees=False)
        self.has_arrays = bool(self._named_elsewhere.patterns)
        self._by_last_key = defaultdict[str, list[str]](list)
        for pattern in self.patterns.patterns:
            self._by_last_key[pattern.rstrip("/*$").rpartition("/")[2]].append(pattern)
        self._telltales = _telltales(self.patterns.patterns)
        self._followed = lru_cache(_REMEMBERED)(self._follow)
        self._covered = lru_cache(_REMEMBERED)(self._cover)

    def __bool__(self) -> bool:
        return bool(self.patterns.patterns)

    def hides(self, place: Place, string: str | None = None) -> bool:
        """Whether any of the patterns hides the value at a place; if it is one, this `string`."""
        cover = self.cover(place)
        if string is None:
            return bool(cover.any_value)
        return any(cover) or bool(self.within(place.path, string))

    def cover(self, place: Place) -> Cover:
        return self._covered(place) if self else Cover()

    def _cover(self, place: Place) -> Cover:
        reached, found = self._followed(place)
        strings = set[str]().union(
            *(branch.deeper for branch, via in reached if via == _Via.KEY),
            *(branch.deeper_by_a_key for branch, via in reached if via == _Via.ELEMENT),
        )
        return Cover(tuple(sorted(found)), tuple(sorted(strings)))

    def within(self, path: str, string: str) -> set[str]:
        """Returns the patterns that would match in a string's JSON text, if it were opened."""
        found: set[str] = set()
        keys = None if "\\u" in string else self._telltales
        if keys is not None and keys.isdisjoint(_WORD.findall(string)):
            return found
        waiting: list[tuple[Place, object]] = [(Place.of_any_shape(path), string)]
        while waiting:
            place, value = waiting.pop()
            if not self._could_match_below(place):
                continue
            if isinstance(value, str) and re.match(MAY_BE_JSON, value):
                try:
                    waiting.append((place, _opened(value)))
                except (ValueError, RecursionError):
                    # Text that is cut short has no paths, but still has the keys.
                    found.update(
                        *(self._by_last_key.get(word, ()) for word in _WORD.findall(value))
                    )
            for key, child in _children(value):
                below = Place(f"{place.path}/{key}", place.names, place.folded)
                cover = self.cover(below)
                found.update(cover.any_value, cover.strings if isinstance(child, str) else ())
                waiting += [(below, child)] if isinstance(child, str | list) else []
        return found

    def _could_match_below(self, place: Place) -> bool:
        anywhere = self.patterns.starts_again or self._regexes.patterns
        return place.path.count("/") <= _DEEPEST and bool(anywhere or self._followed(place)[0])

    def _follow(self, place: Place) -> tuple[frozenset[_Reached], frozenset[str]]:
        """Follows all patterns down a path at once. Returns where they stand, and the matches."""
        if not place.path:
            return frozenset({(self.patterns.top, _Via.KEY)}), frozenset()
        if place.path.count("/") > _DEEPEST:
            return frozenset(), self.patterns.patterns
        above, found = self._followed(place._replace(path=place.path.rpartition("/")[0]))
        above |= {(branch, _Via.STAR) for branch in self.patterns.starts_again}
        reached = frozenset(self._step(above, place))
        return reached, found.union(
            self._by_regexes(place),
            *(branch.below for branch, via in above if via != _Via.GUESS),
            *(branch.here for branch, via in reached if via != _Via.GUESS),
        )

    def _step(self, reached: Iterable[_Reached], place: Place) -> Iterator[_Reached]:
        """Takes the last segment of a path."""
        above, _, segment = place.path.rpartition("/")
        depth = above.count("/")
        is_element = place.is_element(depth, segment)
        is_index = is_element and segment.isdigit() and not place.names >> depth & 1
        has_any_name = is_index and self._named_elsewhere.matching(above, place.folded)
        for branch, via in reached:
            for spelling in {segment, first_use(segment)}:
                children = branch.children(spelling, in_any_case=bool(place.folded >> depth & 1))
                yield from ((child, _Via.KEY) for child in children)
            if branch.any:
                yield branch.any, _Via.GUESS if via == _Via.GUESS else _Via.STAR
            if is_element:
                # `/wifi/psk` covers `/wifi/0/psk`.
                yield branch, _Via.ELEMENT if via == _Via.KEY else via
            if has_any_name:
                yield from ((child, _Via.STAR) for child in branch.literal.values())
            elif is_index:
                # So does `/wifi/main/psk`.
                yield from ((child, _Via.GUESS) for child in branch.keys_on_the_way)

    def _by_regexes(self, place: Place) -> Iterator[str]:
        if not self._regexes.patterns:
            return
        steps = enumerate(place.path.split("/")[1:])
        keys_alone = "".join(
            f"/{step}" for depth, step in steps if not place.is_element(depth, step)
        )
        for path in {place.path, first_use(place.path), keys_alone}:
            yield from self._regexes.matching(path, place.folded)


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
        found.update(keys)
    return found


class _Members(list[tuple[str, object]]):
    """An object with all its members, a repeated key's too."""


def _opened(text: str) -> object:
    return json.loads(text, object_pairs_hook=_Members, parse_int=float, strict=False)


def _children(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, _Members):
        return ((escape(key), child) for key, child in value)
    return ((str(n), child) for n, child in enumerate(value)) if isinstance(value, list) else ()
