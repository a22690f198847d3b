"""Which of many patterns match a path. Only regular expressions cost more as they grow in number.

>>> patterns = PatternSet(["/pump/*", "/*/rpm", "**/rpm", "^/pu", "/pump"])
>>> sorted(patterns.matching("/pump/rpm"))
['**/rpm', '/*/rpm', '/pump/*', '^/pu']
>>> sorted(patterns.matching_above("/pump/rpm"))
['/pump', '^/pu']
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from pipeline.base import regexes
from pipeline.base.pointers import ancestors

if TYPE_CHECKING:
    import pyarrow as pa

Patterns = tuple[str, ...]

ANY_DEPTH = "**"
REGEX = "^"
_LATER_USE = re.compile(r"(?<!/)~#[0-9]+(?=/|$)")


class _Branch:
    __slots__ = ("any", "below", "here", "literal")

    def __init__(self) -> None:
        self.literal: dict[str, _Branch] = {}
        self.any: _Branch | None = None
        self.here: Patterns = ()
        self.below: Patterns = ()

    def grow(self, segment: str) -> "_Branch":
        if segment == "*":
            self.any = self.any or _Branch()
            return self.any
        key = segment.replace("~2", "*")
        if key not in self.literal:
            self.literal[key] = _Branch()
        return self.literal[key]


class PatternSet:
    """Two tries of patterns, one level a segment: those from the top, and those at any depth.

    A final `/*` matches every path below its prefix, unless `subtrees` is off: the patterns
    that select arrays take it for one segment, like any other star.
    """

    def __init__(self, patterns: Iterable[str], *, subtrees: bool = True) -> None:
        self.patterns = frozenset(patterns)
        self._top, self._anywhere = _Branch(), _Branch()
        self._regexes = []
        for pattern in sorted(self.patterns):
            if pattern.startswith(REGEX):
                self._regexes.append((pattern, regexes.matcher(regexes.at_start(pattern))))
                continue
            is_prefix = subtrees and pattern.endswith("/*")
            branch = self._anywhere if pattern.startswith(ANY_DEPTH) else self._top
            for segment in pattern.split("/")[1 : -1 if is_prefix else None]:
                branch = branch.grow(segment)
            if is_prefix:
                branch.below += (pattern,)
            else:
                branch.here += (pattern,)
        has_any_depth = any(pattern.startswith(ANY_DEPTH) for pattern in self.patterns)
        self._starts_again = [self._anywhere] if has_any_depth else []

    def matching(self, path: str) -> Patterns:
        found = self._in_tries(path)
        if self._regexes:
            found += tuple(pattern for pattern, matches in self._regexes if matches(path))
        return tuple(dict.fromkeys(found)) if self._starts_again else found

    def matching_above(self, path: str) -> Patterns:
        """Returns the patterns that match a container in which the path lies."""
        above = ancestors(path) if self.patterns else ()
        return tuple(
            dict.fromkeys(pattern for container in above for pattern in self.matching(container))
        )

    def covering(self, path: str) -> Patterns:
        """Returns the patterns that make a path secret: those that match it, or a container.

        A second element of one name, `/keys/wifi~#2`, is as secret as the first.
        """
        spellings = dict.fromkeys([path, _LATER_USE.sub("", path)] if self.patterns else [])
        found = (self.matching(spelling) + self.matching_above(spelling) for spelling in spellings)
        return tuple(dict.fromkeys(chain.from_iterable(found)))

    def may_cover(self, paths: "pa.Array") -> "pa.Array":
        """Rules out paths by single keys. Where keys never repeat, this spares Python most."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if self._regexes or any(root.any or root.below for root in (self._top, self._anywhere)):
            return pa.repeat(True, len(paths))
        keys = pc.split_pattern(paths, "/", max_splits=None if self._starts_again else 2)
        found = pc.is_in(pc.list_element(keys, 1), pa.array(self._top.literal, paths.type))
        if self._starts_again:
            is_wanted = pc.is_in(keys.flatten(), pa.array(self._anywhere.literal, paths.type))
            rows = keys.value_parent_indices().filter(is_wanted)
            found = pc.or_(found, pc.is_in(pa.arange(0, len(paths)), rows))
            found = pc.or_(found, pc.match_substring(paths, "~#"))
        return found

    def _in_tries(self, path: str) -> Patterns:
        found: Patterns = ()
        branches = [self._top]
        for segment in path.split("/")[1:]:
            deeper = []
            for branch in branches + self._starts_again:
                found += branch.below
                if segment in branch.literal:
                    deeper.append(branch.literal[segment])
                if branch.any:
                    deeper.append(branch.any)
            if not deeper and not self._starts_again:
                return found
            branches = deeper
        for branch in branches:
            found += branch.here
        return found


@lru_cache(maxsize=1 << 14)
def specificity(pattern: str) -> tuple[int, bool]:
    """Greater wins: more literal segments, then not ending in `/*`."""
    if pattern.startswith(REGEX):
        return 0, True
    segments = pattern.split("/")[1:]
    return len(segments) - segments.count("*"), segments[-1] != "*"


def literal_path(pattern: str) -> str | None:
    """Returns the one path that a pattern with no wildcard matches."""
    if not pattern.startswith("/") or "*" in pattern.split("/"):
        return None
    return pattern.replace("~2", "*")
