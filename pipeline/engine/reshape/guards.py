"""Finds the records whose own options move a path that the rules file guards.

With `critical_fields: [/valves/0/open]`, a record that keyed `/valves` by `id` would have no such
path. So each of its documents is laid beside the one that the file's options alone would give.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from pipeline.base.canonical import canonical_string
from pipeline.base.errors import RecordError
from pipeline.base.json_text import encode
from pipeline.base.patterns import REGEX, first_use, keys_of
from pipeline.base.vocabulary import MAX_DEPTH
from pipeline.engine.reshape.documents import CONTAINERS
from pipeline.engine.reshape.pairing import GAP_ELEMENT
from pipeline.rules.book import Rulebook
from pipeline.rules.path_rules import PathRules
from pipeline.rules.ruleset import Ruleset

MOVES_A_GUARDED_PATH = RecordError(
    "invalid_rules",
    "the record's own arrays, null_is_absent or case_insensitive_strings would move a path that"
    " expect, critical_fields, forbid_unexpected or secret_fields matches; set that option in the"
    " rules file",
)


class _Guards(NamedTuple):
    """The patterns that guard one path, by what it holds."""

    of_a_container: set[str]
    of_a_string: set[str]
    of_another_scalar: set[str]
    may_have_more_below: bool
    is_required: bool


class _Guarded(NamedTuple):
    outline: object
    """All that the row at its path could depend on."""
    patterns: set[str]
    is_required: bool


@dataclass(frozen=True)
class _Segments:
    """The folded segments on which a guard may depend: its own keys, indexes and numbers."""

    keys: set[str]

    def __contains__(self, segment: Any) -> bool:
        is_a_number = segment.isdigit() or segment.startswith("~#")
        return is_a_number or segment in self.keys or first_use(segment) in self.keys


class GuardedPaths:
    def __init__(self, book: Rulebook, ruleset: Ruleset) -> None:
        rulesets = ruleset, ruleset.of_the_file
        self.roots = [PathRules.of_root(book, one, _segments(book)) for one in rulesets]
        self._guards_at = cache(_guards_at)

    def are_moved(self, by_the_record: Any, by_the_file: Any) -> bool:
        """Takes a document in the two shapes. To fill a required path is a way round it, too."""
        after = dict(self._in(by_the_record, self.roots[0], ""))
        for path, old in self._in(by_the_file, self.roots[1], ""):
            new = after.pop(path, None)
            if not new or new.outline != old.outline or not new.patterns >= old.patterns:
                return True
        return any(new.is_required for new in after.values())

    def _in(self, container: Any, at: PathRules, path: str) -> Iterator[tuple[str, _Guarded]]:
        for segment, child, below in at.children(container):
            guards = self._guards_at(below)
            if type(child) in CONTAINERS:
                if patterns := guards.of_a_container:
                    is_ordered = bool(below.entry and below.entry.ordered)
                    outline = "object" if type(child) is dict else ("array", is_ordered)
                    yield f"{path}/{segment}", _Guarded(outline, patterns, guards.is_required)
                if patterns or guards.may_have_more_below:
                    yield from self._in(child, below, f"{path}/{segment}")
                continue
            patterns = guards.of_a_string if type(child) is str else guards.of_another_scalar
            if patterns and child is not GAP_ELEMENT:
                yield f"{path}/{segment}", _Guarded(encode(child), patterns, guards.is_required)


@lru_cache(maxsize=1)
def _segments(book: Rulebook) -> Container[str] | None:
    patterns = {*book.guarding.patterns, *book.secrecy.patterns, *book.secrecy.mends}
    if any(pattern.startswith(REGEX) for pattern in patterns):
        return None
    return _Segments({canonical_string(key, True) for one in patterns for key in keys_of(one)})


def _guards_at(at: PathRules) -> _Guards:
    book, ruleset, place = at.book, at.ruleset.of_the_file, at.place
    found = book.find(place)
    patterns = ruleset.guards(found)
    # A required member that is absent has no path, so its parent stands in for it.
    as_a_parent = (entry.field for entry in ruleset.requiring(found.as_parent))
    spellings = (place._replace(path=path, also=()) for path in (place.path, *place.also))
    has_more = any(
        book.guarding.may_match_below(one)
        or book.guarding.may_match_below(one._replace(path=first_use(one.path)))
        or book.secrecy.could_match_below(one)
        for one in spellings
    )
    return _Guards(
        of_a_container=patterns.union(as_a_parent),
        of_a_string=patterns.union(found.secrets.strings),
        of_another_scalar=patterns,
        may_have_more_below=has_more and place.path.count("/") < MAX_DEPTH,
        is_required=ruleset.rule(found).is_required,
    )
