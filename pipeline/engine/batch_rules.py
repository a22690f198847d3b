"""The rules of a batch of pairs, worked out once for each distinct case.

Pairs with the same overrides and the same own options share a ruleset. Rows whose paths match the
same patterns, under the same ruleset, share a rule.

>>> options = {"tolerances": [{"field": "/pump/*", "unit": "bar"}]}
>>> rules = BatchRules.of_options(options, pairs=1)
>>> paths = pa.array(["/pump/in", "/name", "/pump/out"])
>>> rows = pl.DataFrame({"path": [0, 1, 2]})
>>> codes, distinct = rules.answers(Ruleset.rule, np.array([0, 0, 0]), rows, paths)
>>> [distinct[code].unit for code in codes], len(distinct)
(['bar', None, 'bar'], 2)
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import chain, repeat
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.engine.arrays import (
    Ints,
    encode_arrow,
    encode_objects,
    encode_rows,
    encode_together,
    encode_with_examples,
)
from pipeline.engine.frames import NoRoomError, codes_of, faults_by_pair, require_room
from pipeline.rules.book import Matcher, Naming, Overrides, Rulebook, load_rules
from pipeline.rules.options import Options
from pipeline.rules.path_rules import PathRules
from pipeline.rules.ruleset import Found, Rule, Ruleset
from pipeline.rules.values import RECORD_ENTRIES
from pipeline.support.errors import RecordError
from pipeline.syntax import regexes
from pipeline.syntax.patterns import REGEX, Patterns, Place

Answer = TypeVar("Answer", bound=Hashable)

_MOST_OWN_REGEXES = 4 * RECORD_ENTRIES
"""As many as the four lists of one record can hold."""

Profile = tuple[Overrides, bytes | None, bool]
"""What decides a pair's ruleset: its overrides, its own options, and whether it is silent."""

MARKS = ["names", "folded"]
"""The columns that make a `path` a `Place`. A frame may do without them if all would be 0."""
WRITTEN = "written"
"""One more, where names are respelled: a position in `BatchRules.written`."""

Written = tuple[tuple[int, tuple[str, ...]], ...]
"""The depth of each respelled name in a path, with how the two sides wrote it."""


def merged_marks(places: pl.DataFrame) -> pl.DataFrame:
    """Returns one row for each `template` and `path`."""
    written = [pl.col(WRITTEN).max().fill_null(0)] if WRITTEN in places else []
    return places.group_by("template", "path").agg(pl.col(MARKS).bitwise_or(), *written)


def overrides_of(pairs: pa.Table, book: Rulebook) -> Iterable[Overrides]:
    """They are looked up once for each distinct set of labels."""
    if not book.rules.overrides:
        return repeat(0, len(pairs))
    return map(cache(book.overrides_for), map(tuple, pairs["labels"].to_pylist()))


def count_members(sets: Sequence[int], set_of_pair: Ints) -> dict[int, int]:
    """Takes sets of overrides or waivers, as bits. Returns how many pairs each of those is for.

    >>> count_members([0b101, 0b100], set_of_pair=np.array([0, 1, 1]))
    {0: 1, 2: 3}
    """
    size = (max(sets).bit_length() + 7) // 8
    counts = np.zeros(8 * size, np.int64)
    for bits, pairs in zip(sets, np.bincount(set_of_pair), strict=True):
        octets = np.frombuffer(bits.to_bytes(size, "little"), np.uint8)
        counts += pairs * np.unpackbits(octets, bitorder="little")
    return {number: count for number, count in enumerate(counts.tolist()) if count}


def _require_room_for_regexes(owns: Sequence[Options], pairs: int) -> None:
    """A batch holds all its records' expressions at once, and has the room of one record."""
    arrays = (naming.field for options in owns for naming in options.arrays)
    patterns = chain(arrays, *(options.path_patterns() for options in owns))
    expressions = frozenset(pattern for pattern in patterns if pattern.startswith(REGEX))
    require_room(len(expressions), _MOST_OWN_REGEXES, pairs)
    if pairs > 1 and not regexes.fit_together(expressions):
        raise NoRoomError


class BatchRules:
    def __init__(self, book: Rulebook, profiles: Iterable[Profile]) -> None:
        """There is a profile for each pair."""
        self.book = book
        self.of_pair, stacks = encode_objects(profiles)
        """For each pair, a position in `rulesets`."""
        self.rulesets: list[Ruleset] = []
        faults: dict[int, RecordError] = {}
        of_the_file = cache(book.ruleset)
        for number, (overrides, own, is_silent) in enumerate(stacks):
            ruleset = of_the_file(overrides, is_silent=is_silent)
            try:
                self.rulesets.append(ruleset.under(book.own_layer(own)) if own else ruleset)
            except RecordError as error:
                self.rulesets.append(ruleset)
                faults[number] = error
        self.faults = faults_by_pair(faults, self.of_pair)
        """The pairs whose own options are not valid."""
        owns = [ruleset.layers[-1].options for ruleset in self.rulesets if ruleset.has_own_options]
        _require_room_for_regexes(owns, len(self.of_pair))
        self._own = Matcher(owns)
        """Matches the records' patterns, as the book's matcher does the file's."""
        self.names_elements = bool(book.matcher.arrays.patterns or self._own.arrays.patterns)
        self.overrides = [overrides for overrides, _, _ in stacks]
        """Those of each ruleset."""
        self.written: list[Written] = [()]
        self._code_of_written: dict[Written, int] = {}
        # A cached method would be a cycle, and keep the records' compiled expressions in memory.
        self._spellings: dict[tuple[int, Place, int], Place] = {}
        self._roots: dict[Ruleset, PathRules] = {}

    @classmethod
    def of_options(cls, options: Mapping[str, Any], pairs: int) -> Self:
        """The same options for every pair."""
        return cls.of_overrides(Rulebook(load_rules(options, ())), [0] * pairs)

    @classmethod
    def of_overrides(cls, book: Rulebook, overrides: Iterable[Overrides]) -> Self:
        """For pairs that reported, and have no options of their own."""
        return cls(book, ((of_pair, None, False) for of_pair in overrides))

    def required_rows(self) -> int:
        """Counts the rows that expectations demand, whatever the documents hold."""
        return int(
            np.take([len(ruleset.required_paths) for ruleset in self.rulesets], self.of_pair).sum()
        )

    def groups(self, template_of_pair: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the group of each pair, and the template and the ruleset of each group."""
        return encode_together(template_of_pair, self.of_pair)

    def of_keys(self, number: int) -> PathRules | None:
        """Returns what knows the keys that a ruleset rewrites, if any rule does."""
        ruleset = self.rulesets[number].of_the_file
        if self.book.key_rewrites.patterns and ruleset not in self._roots:
            self._roots[ruleset] = PathRules.of_root(self.book, ruleset)
        return self._roots.get(ruleset)

    def by_reshaping_options(self) -> tuple[Ints, list[Ruleset]]:
        """Returns a code for how each pair is reshaped, and for each code one ruleset."""
        codes, _ = encode_objects(ruleset.reshaping_options() for ruleset in self.rulesets)
        codes, examples = encode_with_examples(codes)
        return codes.take(self.of_pair), [self.rulesets[number] for number in examples.tolist()]

    @cached_property
    def naming_of_ruleset(self) -> Ints:
        """Equal codes for the rulesets that give equal documents the same paths."""
        return encode_objects(ruleset.naming_options() for ruleset in self.rulesets)[0]

    def array_patterns(self, array: Place) -> Patterns:
        return self.book.matcher.arrays.matching_at(array) + self._own.arrays.matching_at(array)

    def naming(self, ruleset: Ruleset, array: Place) -> Naming | None:
        """Returns how the elements of an array are named; None for by index."""
        return self.book.naming(ruleset, array, self.array_patterns(array))

    def with_written(self, above: int, depth: int, names: tuple[str, ...]) -> int:
        """Returns the position in `written` of another's names and these."""
        written = (*self.written[above], (depth, names))
        if written not in self._code_of_written:
            self._code_of_written[written] = len(self.written)
            self.written.append(written)
        return self._code_of_written[written]

    def places_of(
        self, ruleset: Iterable[int], places: pl.DataFrame, paths: pa.Array
    ) -> list[Place]:
        """Takes the ruleset, the `path` and any `MARKS` of each."""
        texts = paths.take(codes_of(places["path"])).fill_null("").to_pylist()
        names, folded, written = (
            places[name].to_list() if name in places else repeat(0) for name in (*MARKS, WRITTEN)
        )
        found = map(Place, texts, names, folded)
        return list(map(self._spelled, ruleset, found, written) if self.book.respells else found)

    def _spelled(self, number: int, place: Place, written: int) -> Place:
        if (case := (number, place, written)) not in self._spellings:
            self._spellings[case] = self._with_other_spellings(*case)
        return self._spellings[case]

    def _with_other_spellings(self, number: int, place: Place, written: int) -> Place:
        if not place.names:
            return place
        above, _, segment = place.path.rpartition("/")
        depth = above.count("/")
        lower = (1 << depth) - 1
        array = self._spelled(
            number, Place(above, place.names & lower, place.folded & lower), written
        )
        if place.names >> depth & 1 and (naming := self.naming(self.rulesets[number], array)):
            names = dict(self.written[written]).get(depth + 1, ())
            return place._replace(also=self.book.element(array, naming, segment, names).also)
        return place._replace(also=array.below(segment).also)

    def compared(
        self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array
    ) -> tuple[Ints, list[Rule]]:
        """Returns a code for each row's rule, expectations aside, and the rules."""
        question = partial(Ruleset.compared, policies=self.book.layers)
        return self.answers(question, ruleset, places, paths)

    def hides(self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array) -> pl.Series:
        """Returns what is secret at each place, as a `Hides`."""
        match, matches = self.match(ruleset, places, paths)
        return pl.Series(np.array([found.secrets.hides for found in matches], np.int8).take(match))

    def answers(
        self,
        question: Callable[[Ruleset, Found], Answer],
        ruleset: Ints,
        places: pl.DataFrame,
        paths: pa.Array,
    ) -> tuple[Ints, list[Answer]]:
        """Takes each row's ruleset and place. Returns a code for its answer, and the answers."""
        return self.answers_by_match(question, ruleset, *self.match(ruleset, places, paths))

    def answers_by_match(
        self,
        question: Callable[[Ruleset, Found], Answer],
        ruleset: Ints,
        match: Ints,
        matches: Sequence[Found],
    ) -> tuple[Ints, list[Answer]]:
        case_of_row, ruleset_of_case, match_of_case = encode_together(ruleset, match)
        answer_of_case, answers = encode_objects(
            question(self.rulesets[ruleset], matches[match])
            for ruleset, match in zip(ruleset_of_case.tolist(), match_of_case.tolist(), strict=True)
        )
        return answer_of_case.take(case_of_row), answers

    def match(
        self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array
    ) -> tuple[Ints, list[Found]]:
        """Returns a code for the patterns that match at each place, and the distinct sets."""
        names = [name for name in (*MARKS, WRITTEN) if name in places]
        marks = [encode_arrow(places[name].to_arrow())[0] for name in names]
        places = pl.DataFrame([places["path"].to_physical(), *map(places.get_column, names)])
        # A name that is folded, or respelled, may match a key that it does not look like.
        loose = MARKS[0] if self.book.respells else MARKS[1]
        if marks and self.book.respells:
            marks.append(self.naming_of_ruleset.take(ruleset))
        place_of_row, example = encode_rows(places["path"].to_numpy(), *marks)
        places = places[example]
        used = paths.take(places["path"].to_numpy())
        candidates = self._candidates(used, places[loose].to_numpy() != 0 if marks else False)
        places = places[candidates]
        wanted = self.places_of(ruleset[example[candidates]].tolist(), places, paths)
        find = self.find if self._own.rows.patterns else self.book.find
        # Code 0 is for no patterns at all.
        found, matches = encode_objects([Found(), *map(find, wanted)])
        match_of_place = np.zeros(len(used), np.int32)
        match_of_place[candidates] = found[1:]
        return match_of_place.take(place_of_row), matches

    def _candidates(self, paths: pa.Array, is_folded: NDArray[np.bool_] | bool) -> Ints:
        """Returns the positions of the paths that a pattern may bear on."""
        may_match = self.book.matcher.rows.may_cover(paths)
        for others in (self._own.rows, self.book.parents):
            if others.patterns:
                may_match = pc.or_(may_match, others.may_cover(paths))
        may_hide = self.book.secrecy.may_hide(pl.Series(paths)).fill_null(False).to_numpy()
        return np.flatnonzero(np.asarray(may_match) | may_hide | is_folded)

    def find(self, place: Place) -> Found:
        """Returns the patterns that bear on a place: the file's, and those of the records."""
        paths, containers = (place.path, *place.also), self._own.containers
        above = chain(*(containers.matching_above(path, place.folded) for path in paths))
        own = Found(here=self._own.rows.matching_at(place), above=tuple(above))
        return self.book.find(place).joined(own)
