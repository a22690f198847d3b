"""Finds the patterns that match a path. Only regular expressions take longer the more there are.

>>> patterns = PatternSet(["/pump/*", "/*/rpm", "**/rpm", "^/pu", "/pump"])
>>> sorted(patterns.matching("/pump/rpm"))
['**/rpm', '/*/rpm', '/pump/*', '^/pu']
>>> sorted(patterns.matching_above("/pump/rpm"))
['/pump', '^/pu']
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from pipeline.syntax import regexes
from pipeline.syntax.pointers import ancestors, from_dots
from pipeline.syntax.values import canonical_string

if TYPE_CHECKING:
    import pyarrow as pa

Patterns = tuple[str, ...]

ANY_DEPTH = "**"
ANY_PARENT = f"{ANY_DEPTH}/*"
REGEX_PREFIX = "^"
MAX_PATTERN_LENGTH = 400
_MAX_SPELLINGS = 256
"""The limit on a path's spellings, which multiply where named arrays are nested."""
_REPEAT_NUMBER = re.compile(r"(?<=[^/])~#[0-9]+(?=/|$)")


class Place(NamedTuple):
    """A path, and which of its segments are names of elements.

    `names` and `folded` are bit masks, with bit 0 for the first segment. With `/env` keyed by a
    name whose case is folded, `/env/db_host/value` has 0b010 for both.
    """

    path: str
    names: int = 0
    folded: int = 0
    """The names whose case was folded, and which a pattern therefore matches in any case."""
    also: tuple[str, ...] = ()
    """The same path with other spellings of its names, where rules respell them."""

    def below(self, segment: str) -> "Place":
        also = tuple(f"{path}/{segment}" for path in self.also)
        return Place(f"{self.path}/{segment}", self.names, self.folded, also)

    def element(self, name: str, is_folded: bool, also: Iterable[str] = ()) -> "Place":
        """Returns the place of this array's element `name`. `also` has its other spellings."""
        bit, segments = 1 << self.path.count("/"), dict.fromkeys([name, *also])
        paths = (f"{path}/{segment}" for path in (self.path, *self.also) for segment in segments)
        path, *others = islice(paths, _MAX_SPELLINGS)
        return Place(path, self.names | bit, self.folded | bit * is_folded, tuple(others))

    @classmethod
    def assuming_names(cls, path: str) -> "Place":
        """Treats every segment that could be a folded name as one, so that no secret is missed."""
        segments = enumerate(path.split("/")[1:])
        names = sum(1 << depth for depth, segment in segments if depth and not segment.isdigit())
        return cls(path, names, names)

    def is_element(self, depth: int, segment: str) -> bool:
        return bool(self.names >> depth & 1) or (
            depth > 0 and (segment.isdigit() or segment.startswith("~#"))
        )


def strip_repeats(path: str) -> str:
    """Removes the `~#2` that marks a repeated name, giving the path in its first element.

    >>> strip_repeats("/users/root~#2/keys/~#2")
    '/users/root/keys/~#2'
    """
    return _REPEAT_NUMBER.sub("", path) if "~#" in path else path


class TrieBranch:
    """A node of a trie of patterns, one level for each segment."""

    def __init__(self) -> None:
        self.literal: dict[str, TrieBranch] = {}
        self.any: TrieBranch | None = None
        self.here: Patterns = ()  # The patterns that end at this node.
        self.below: Patterns = ()  # The patterns that end in `/*` after this node.

    def add_child(self, segment: str) -> "TrieBranch":
        if segment == "*":
            self.any = self.any or TrieBranch()
            return self.any
        key = segment.replace("~2", "*")
        if key not in self.literal:
            self.literal[key] = TrieBranch()
        return self.literal[key]

    def children(self, segment: str, *, in_any_case: bool) -> Sequence["TrieBranch"]:
        if in_any_case:
            return self.by_folded_key.get(canonical_string(segment, fold_case=True), ())
        return (self.literal[segment],) if segment in self.literal else ()

    @cached_property
    def deeper(self) -> Patterns:
        """The patterns that go on below this branch."""
        via_star = self.any.here + self.any.deeper if self.any else ()
        return self.below + via_star + self.deeper_by_a_key

    @cached_property
    def deeper_by_a_key(self) -> Patterns:
        """The patterns that go on below this branch with a literal key."""
        children = self.literal.values()
        return tuple(pattern for child in children for pattern in child.here + child.deeper)

    @cached_property
    def keys_on_the_way(self) -> list["TrieBranch"]:
        """The children that are no index, and below which a pattern spells out another key."""
        children = self.literal.items()
        return [child for key, child in children if child._has_a_key_below and not key.isdigit()]

    @property
    def _has_a_key_below(self) -> bool:
        return bool(self.literal or (self.any and self.any._has_a_key_below))

    @cached_property
    def by_folded_key(self) -> dict[str, list["TrieBranch"]]:
        children = defaultdict(list)
        for key, child in self.literal.items():
            children[canonical_string(key, fold_case=True)].append(child)
        return children


class PatternSet:
    """Patterns in two tries: one for those that start at the top, and one for those with `**`.

    A final `/*` matches every path below its prefix, unless `subtrees` is off: the patterns
    that select arrays take it for one segment, like any other star.
    """

    def __init__(self, patterns: Iterable[str], *, subtrees: bool = True) -> None:
        self.patterns = frozenset(patterns)
        self.top, self._anywhere = TrieBranch(), TrieBranch()
        self._regexes = []
        for pattern in sorted(self.patterns):
            if pattern.startswith(REGEX_PREFIX):
                self._regexes.append((pattern, regexes.matcher(regexes.anchor_start(pattern))))
                continue
            is_prefix = subtrees and pattern.endswith("/*")
            branch = self._anywhere if pattern.startswith(ANY_DEPTH) else self.top
            for segment in pattern.split("/")[1 : -1 if is_prefix else None]:
                branch = branch.add_child(segment)
            if is_prefix:
                branch.below += (pattern,)
            else:
                branch.here += (pattern,)
        any_depth = [pattern for pattern in self.patterns if pattern.startswith(ANY_DEPTH)]
        self._keys_anywhere = list({key for pattern in any_depth for key in literal_keys(pattern)})
        self.any_depth_roots = [self._anywhere] if any_depth else []

    def matching(self, path: str, folded: int = 0) -> Patterns:
        """Returns the matches. If `folded` (see `Place`) is set, regexes ignore all case."""
        found, branches = self._walk(path, folded)
        for branch in branches:
            found += branch.here
        if self._regexes:
            found += tuple(
                pattern
                for pattern, matches in self._regexes
                if matches(path) or (folded and self._caseless[pattern](path))
            )
        return tuple(dict.fromkeys(found)) if self.any_depth_roots else found

    def matching_at(self, place: Place) -> Patterns:
        found = (self.matching(path, place.folded) for path in (place.path, *place.also))
        return tuple(dict.fromkeys(chain.from_iterable(found)))

    def matching_above(self, path: str, folded: int = 0) -> Patterns:
        """Returns the patterns that match a container in which the path lies."""
        above = ancestors(path) if self.patterns else ()
        found = (pattern for container in above for pattern in self.matching(container, folded))
        return tuple(dict.fromkeys(found))

    def covering(self, path: str) -> Patterns:
        """Returns the patterns that match the path, or a container in which it lies."""
        return self.matching(path) + self.matching_above(path)

    def may_match_below(self, place: Place) -> bool:
        """Whether a pattern could match in a container, whatever that holds.

        >>> [PatternSet(["/a/*/c"]).may_match_below(Place(path)) for path in ("/a/b", "/b")]
        [True, False]
        """
        walks = (self._walk(path, place.folded) for path in (place.path, *place.also))
        return bool(self._regexes or self.any_depth_roots) or any(
            found or any(branch.deeper for branch in branches) for found, branches in walks
        )

    def keys_below(self, place: Place) -> list[Container[str]] | None:
        """Returns the folded keys that patterns name right below a place. None if any may match."""
        if self._regexes:
            return None
        walks = (self._walk(path, place.folded)[1] for path in (place.path, *place.also))
        return [one.by_folded_key for one in chain(self.any_depth_roots, *walks) if one.literal]

    def may_cover(self, paths: "pa.Array") -> "pa.Array":
        """Returns false for each path whose keys alone show that no pattern covers it.

        Where keys never repeat, this spares Python most paths. It ignores folded names, so callers
        must keep the paths that have one.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        if self._regexes or any(root.any or root.below for root in (self.top, self._anywhere)):
            return pa.repeat(True, len(paths))
        keys = pc.split_pattern(paths, "/", max_splits=None if self.any_depth_roots else 2)
        found = pc.is_in(pc.list_element(keys, 1), pa.array(self.top.literal, paths.type))
        if self.any_depth_roots:
            is_wanted = pc.is_in(keys.flatten(), pa.array(self._keys_anywhere, paths.type))
            rows = keys.value_parent_indices().filter(is_wanted)
            found = pc.or_(found, pc.is_in(pa.arange(0, len(paths)), rows))
            found = pc.or_(found, pc.match_substring(paths, "~#"))
        return found

    @cached_property
    def _caseless(self) -> dict[str, regexes.Matcher]:
        return {
            pattern: regexes.matcher(f"(?i){regexes.anchor_start(pattern)}")
            for pattern, _ in self._regexes
        }

    def _walk(self, path: str, folded: int) -> tuple[Patterns, list[TrieBranch]]:
        """Returns the patterns whose final `/*` covers a path, and the branches that it reaches."""
        found: Patterns = ()
        branches = [self.top]
        for segment in path.split("/")[1:]:
            deeper: list[TrieBranch] = []
            for branch in branches + self.any_depth_roots:
                found += branch.below
                if folded & 1:
                    deeper += branch.children(segment, in_any_case=True)
                elif segment in branch.literal:
                    deeper.append(branch.literal[segment])
                if branch.any:
                    deeper.append(branch.any)
            if not deeper and not self.any_depth_roots:
                return found, deeper
            branches, folded = deeper, folded >> 1
        return found, branches


def literal_keys(pattern: str) -> list[str]:
    return [segment.replace("~2", "*") for segment in pattern.split("/")[1:] if segment != "*"]


@lru_cache(maxsize=1 << 14)
def specificity(pattern: str) -> tuple[int, bool]:
    """Ranks a pattern. The greater wins: more literal segments, then not ending in `/*`."""
    if pattern.startswith(REGEX_PREFIX):
        return 0, True
    segments = pattern.split("/")[1:]
    return len(segments) - segments.count("*"), segments[-1] != "*"


def parent_and_key(pattern: str) -> tuple[str, str] | None:
    """Splits a pattern whose last segment is literal. A final star in the parent is one segment.

    >>> [parent_and_key(pattern) for pattern in ("/disks/*/serial", "**/id", "/disks/*", "^/a")]
    [('/disks/*', 'serial'), ('**/*', 'id'), None, None]
    """
    parent, _, key = pattern.rpartition("/")
    if pattern.startswith(REGEX_PREFIX) or key == "*":
        return None
    return ANY_PARENT if parent == ANY_DEPTH else parent, key.replace("~2", "*")


def guess_corrections(pattern: str, ends: Sequence[str]) -> list[str]:
    """Returns what a pattern that matches nothing may have been meant to be.

    >>> [guess_corrections(pattern, ends=[""]) for pattern in ("/pump.rpm", "/**/etag")]
    [['/pump/rpm'], ['**/etag']]
    """
    if pattern.startswith(REGEX_PREFIX):
        return []
    stripped = pattern.strip().removesuffix("*").removesuffix("/")
    stems = [stripped]
    if stripped.startswith(f"/{ANY_DEPTH}/"):
        stems.append(stripped.removeprefix("/"))
    elif stripped:
        anywhere = ANY_DEPTH if stripped.startswith(ANY_DEPTH) else ""
        stems.append(anywhere + from_dots(stripped.removeprefix(ANY_DEPTH)))
    guesses = dict.fromkeys(stem + end for stem in stems for end in ends if stem != ANY_DEPTH)
    return [guess for guess in guesses if guess and guess != pattern]


def literal_path(pattern: str) -> str | None:
    """Returns the one path that a pattern with no wildcard matches."""
    if not pattern.startswith("/") or "*" in pattern.split("/"):
        return None
    return pattern.replace("~2", "*")
