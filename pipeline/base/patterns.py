"""Which of many patterns match a path, at a cost that does not grow with their number."""

from collections.abc import Collection, Iterable
from functools import lru_cache


class _Branch:
    __slots__ = ("any", "below", "here", "literal")

    def __init__(self) -> None:
        self.literal: dict[str, _Branch] = {}
        self.any: _Branch | None = None
        self.here: tuple[str, ...] = ()
        self.below: tuple[str, ...] = ()

    def grow(self, segment: str) -> "_Branch":
        if segment == "*":
            self.any = self.any or _Branch()
            return self.any
        key = segment.replace("~2", "*")
        if key not in self.literal:
            self.literal[key] = _Branch()
        return self.literal[key]


class PatternSet:
    """A trie of patterns, one level a segment.

    A final `/*` matches every path below its prefix, unless `subtrees` is off: the patterns
    that select arrays take it for one segment, like any other star.
    """

    def __init__(self, patterns: Iterable[str], *, subtrees: bool = True) -> None:
        self._root = _Branch()
        self.patterns = frozenset(patterns)
        for pattern in self.patterns:
            is_prefix = subtrees and pattern.endswith("/*")
            branch = self._root
            for segment in pattern.split("/")[1 : -1 if is_prefix else None]:
                branch = branch.grow(segment)
            if is_prefix:
                branch.below += (pattern,)
            else:
                branch.here += (pattern,)

    def first_segments(self) -> Collection[str] | None:
        """Those that a matching path can start with; None if it can start with any."""
        return None if self._root.any or self._root.below else self._root.literal.keys()

    def matching(self, path: str) -> tuple[str, ...]:
        found: tuple[str, ...] = ()
        branches = [self._root]
        for segment in path.split("/")[1:]:
            deeper = []
            for branch in branches:
                found += branch.below
                if segment in branch.literal:
                    deeper.append(branch.literal[segment])
                if branch.any:
                    deeper.append(branch.any)
            if not deeper:
                return found
            branches = deeper
        for branch in branches:
            found += branch.here
        return found


@lru_cache(maxsize=1 << 14)
def specificity(pattern: str) -> tuple[int, bool]:
    """Greater wins: more literal segments, then not ending in `/*`."""
    segments = pattern.split("/")[1:]
    return len(segments) - segments.count("*"), segments[-1] != "*"
