"""The rules of a batch of pairs, worked out once for each distinct case.

Pairs with the same overrides and the same own options share a ruleset. Rows whose paths match the
same patterns, under the same ruleset, share a rule.

>>> options = {"tolerances": [{"field": "/pump/*", "unit": "bar"}]}
>>> rules = BatchRules.from_options(options, pairs=1)
>>> paths = pa.array(["/pump/in", "/name", "/pump/out"])
>>> rows = pl.DataFrame({"path": [0, 1, 2]})
>>> codes, distinct = rules.look_up(Ruleset.rule, np.array([0, 0, 0]), rows, paths)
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

from pipeline.engine.arrays import (
    Bools,
    Ints,
    encode_arrow,
    encode_objects,
    encode_rows,
    encode_together,
    encode_with_examples,
)
from pipeline.engine.frames import BatchTooLargeError, check_size, codes_of, errors_by_pair
from pipeline.rules.book import ElementNaming, OptionMatcher, OverrideBits, Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.options import Options
from pipeline.rules.path_rules import PathRules
from pipeline.rules.ruleset import PathMatches, Rule, Ruleset
from pipeline.rules.values import MAX_RECORD_ENTRIES
from pipeline.support.errors import RecordError
from pipeline.syntax import regexes
from pipeline.syntax.patterns import REGEX_PREFIX, Patterns, Place

_Answer = TypeVar("_Answer", bound=Hashable)

_MAX_OWN_REGEXES = 4 * MAX_RECORD_ENTRIES
"""As many regular expressions as the four lists of one record can hold."""

_Profile = tuple[OverrideBits, bytes | None, bool]
"""What decides a pair's ruleset: its overrides, its own options, and whether it is silent."""

NAME_BITS = ["names", "folded"]
"""The bit sets that turn a `path` into a `Place`. A frame may omit them if all would be 0."""
WRITTEN = "written"
"""A further column where rules respell names: an index into `BatchRules.written`."""

_WrittenNames = tuple[tuple[int, tuple[str, ...]], ...]
"""The depth of each respelled name in a path, with how the two sides wrote it."""


def merge_name_bits(places: pl.DataFrame) -> pl.DataFrame:
    """Merges the `NAME_BITS` of the rows that have the same `template` and `path`."""
    written = [pl.col(WRITTEN).max().fill_null(0)] if WRITTEN in places else []
    return places.group_by("template", "path").agg(pl.col(NAME_BITS).bitwise_or(), *written)


def overrides_of(pairs: pa.Table, book: Rulebook) -> Iterable[OverrideBits]:
    """Returns the overrides of each pair, looked up once for each distinct set of labels."""
    if not book.rules.overrides:
        return repeat(0, len(pairs))
    return map(cache(book.overrides_for), map(tuple, pairs["labels"].to_pylist()))


def count_pairs_by_bit(sets: Sequence[int], set_of_pair: Ints) -> dict[int, int]:
    """Returns how many pairs each override or waiver applies to. Each set is a bit set.

    >>> count_pairs_by_bit([0b101, 0b100], set_of_pair=np.array([0, 1, 1]))
    {0: 1, 2: 3}
    """
    size = (max(sets).bit_length() + 7) // 8
    counts = np.zeros(8 * size, np.int64)
    for bits, pairs in zip(sets, np.bincount(set_of_pair), strict=True):
        octets = np.frombuffer(bits.to_bytes(size, "little"), np.uint8)
        counts += pairs * np.unpackbits(octets, bitorder="little")
    return {number: count for number, count in enumerate(counts.tolist()) if count}


def _check_regex_limit(own_options: Sequence[Options], pairs: int) -> None:
    """Holds a batch to one record's limit on regexes, as it compiles all its records' at once."""
    arrays = (naming.field for options in own_options for naming in options.arrays)
    patterns = chain(arrays, *(options.path_patterns() for options in own_options))
    expressions = frozenset(pattern for pattern in patterns if pattern.startswith(REGEX_PREFIX))
    check_size(len(expressions), _MAX_OWN_REGEXES, pairs)
    if pairs > 1 and not regexes.fit_together(expressions):
        raise BatchTooLargeError


class BatchRules:
    def __init__(self, book: Rulebook, profile_of_pair: Iterable[_Profile]) -> None:
        self.book = book
        self.of_pair, distinct_profiles = encode_objects(profile_of_pair)
        """For each pair, an index into `rulesets`."""
        self.rulesets: list[Ruleset] = []
        errors: dict[int, RecordError] = {}
        file_ruleset = cache(book.ruleset)
        for index, (overrides, own, is_silent) in enumerate(distinct_profiles):
            ruleset = file_ruleset(overrides, is_silent=is_silent)
            try:
                self.rulesets.append(ruleset.under(book.record_layer(own)) if own else ruleset)
            except RecordError as error:
                self.rulesets.append(ruleset)
                errors[index] = error
        self.errors = errors_by_pair(errors, self.of_pair)
        """The pairs whose own options are not valid."""
        own_options = [one.layers[-1].options for one in self.rulesets if one.has_record_options]
        _check_regex_limit(own_options, len(self.of_pair))
        self._own_matcher = OptionMatcher(own_options)
        """Matches the records' patterns, as the book's matcher does the file's."""
        self.has_namings = bool(book.matcher.arrays.patterns or self._own_matcher.arrays.patterns)
        self.overrides = [overrides for overrides, _, _ in distinct_profiles]
        """The overrides of each ruleset."""
        self.written: list[_WrittenNames] = [()]
        self._code_of_written: dict[_WrittenNames, int] = {}
        # A cached method would be a cycle, and keep the records' compiled expressions in memory.
        self._spellings: dict[tuple[int, Place, int], Place] = {}
        self._roots: dict[Ruleset, PathRules] = {}

    @classmethod
    def from_options(cls, options: Mapping[str, Any], pairs: int) -> Self:
        """Builds rules that give every pair the same options."""
        return cls.from_overrides(Rulebook(load_rules(options, ())), [0] * pairs)

    @classmethod
    def from_overrides(cls, book: Rulebook, overrides: Iterable[OverrideBits]) -> Self:
        """Builds the rules of pairs that are not silent, and have no options of their own."""
        return cls(book, ((bits, None, False) for bits in overrides))

    def count_required_rows(self) -> int:
        """Counts the rows that expectations require, whatever the documents hold."""
        counts = [len(ruleset.required_paths) for ruleset in self.rulesets]
        return int(np.take(counts, self.of_pair).sum())

    def group_pairs(self, template_of_pair: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the group of each pair, and the template and the ruleset of each group."""
        return encode_together(template_of_pair, self.of_pair)

    def key_rules_of(self, index: int) -> PathRules | None:
        """Returns a ruleset's rules at the root of a document, or None if no key is rewritten."""
        ruleset = self.rulesets[index].file_ruleset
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
        """A code for each ruleset. Rulesets with one code give equal documents the same paths."""
        return encode_objects(ruleset.naming_options() for ruleset in self.rulesets)[0]

    def array_patterns(self, array: Place) -> Patterns:
        in_file = self.book.matcher.arrays.matching_at(array)
        return in_file + self._own_matcher.arrays.matching_at(array)

    def naming(self, ruleset: Ruleset, array: Place) -> ElementNaming | None:
        """Returns how the elements of an array are named; None for by index."""
        return self.book.naming(ruleset, array, self.array_patterns(array))

    def add_written(self, parent: int, depth: int, names: tuple[str, ...]) -> int:
        """Adds a respelled name to its parent's entry of `written`. Returns the new index."""
        written = (*self.written[parent], (depth, names))
        if written not in self._code_of_written:
            self._code_of_written[written] = len(self.written)
            self.written.append(written)
        return self._code_of_written[written]

    def places_of(
        self, ruleset: Iterable[int], places: pl.DataFrame, paths: pa.Array
    ) -> list[Place]:
        """Returns the `Place` of each row, from its ruleset, its `path` and any `NAME_BITS`."""
        texts = paths.take(codes_of(places["path"])).fill_null("").to_pylist()
        names, folded, written = (
            places[name].to_list() if name in places else repeat(0)
            for name in (*NAME_BITS, WRITTEN)
        )
        plain_places = map(Place, texts, names, folded)
        if not self.book.respells:
            return list(plain_places)
        return list(map(self._cached_spellings, ruleset, plain_places, written))

    def _cached_spellings(self, ruleset: int, place: Place, written: int) -> Place:
        if (case := (ruleset, place, written)) not in self._spellings:
            self._spellings[case] = self._with_other_spellings(*case)
        return self._spellings[case]

    def _with_other_spellings(self, ruleset: int, place: Place, written: int) -> Place:
        if not place.names:
            return place
        parent, _, segment = place.path.rpartition("/")
        depth = parent.count("/")
        parent_bits = (1 << depth) - 1
        above = Place(parent, place.names & parent_bits, place.folded & parent_bits)
        array = self._cached_spellings(ruleset, above, written)
        if place.names >> depth & 1 and (naming := self.naming(self.rulesets[ruleset], array)):
            names = dict(self.written[written]).get(depth + 1, ())
            return place._replace(also=self.book.element(array, naming, segment, names).also)
        return place._replace(also=array.below(segment).also)

    def compared(
        self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array
    ) -> tuple[Ints, list[Rule]]:
        """Returns a code for each row's rule, expectations aside, and the rules."""
        question = partial(Ruleset.compared, policies=self.book.layers)
        return self.look_up(question, ruleset, places, paths)

    def hides(self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array) -> pl.Series:
        """Returns what is secret at each place, as a `Hides`."""
        match, matches = self.match_patterns(ruleset, places, paths)
        return pl.Series(np.array([found.secrets.hides for found in matches], np.int8).take(match))

    def look_up(
        self,
        question: Callable[[Ruleset, PathMatches], _Answer],
        ruleset: Ints,
        places: pl.DataFrame,
        paths: pa.Array,
    ) -> tuple[Ints, list[_Answer]]:
        """Asks each row's ruleset about its place. Returns a code for each row, and the answers."""
        match, matches = self.match_patterns(ruleset, places, paths)
        return self.look_up_by_match(question, ruleset, match, matches)

    def look_up_by_match(
        self,
        question: Callable[[Ruleset, PathMatches], _Answer],
        ruleset: Ints,
        match: Ints,
        matches: Sequence[PathMatches],
    ) -> tuple[Ints, list[_Answer]]:
        case_of_row, ruleset_of_case, match_of_case = encode_together(ruleset, match)
        answer_of_case, answers = encode_objects(
            question(self.rulesets[ruleset], matches[match])
            for ruleset, match in zip(ruleset_of_case.tolist(), match_of_case.tolist(), strict=True)
        )
        return answer_of_case.take(case_of_row), answers

    def match_patterns(
        self, ruleset: Ints, places: pl.DataFrame, paths: pa.Array
    ) -> tuple[Ints, list[PathMatches]]:
        """Returns a code for the patterns that match at each place, and the distinct sets."""
        names = [name for name in (*NAME_BITS, WRITTEN) if name in places]
        key_columns = [encode_arrow(places[name].to_arrow())[0] for name in names]
        places = pl.DataFrame([places["path"].to_physical(), *map(places.get_column, names)])
        # A name that is folded, or respelled, may match a key that it does not look like.
        inexact = NAME_BITS[0] if self.book.respells else NAME_BITS[1]
        if key_columns and self.book.respells:
            key_columns.append(self.naming_of_ruleset.take(ruleset))
        place_of_row, example = encode_rows(places["path"].to_numpy(), *key_columns)
        places = places[example]
        used = paths.take(places["path"].to_numpy())
        is_inexact = places[inexact].to_numpy() != 0 if key_columns else False
        candidates = self._candidates(used, is_inexact)
        places = places[candidates]
        wanted = self.places_of(ruleset[example[candidates]].tolist(), places, paths)
        find = self.find if self._own_matcher.rows.patterns else self.book.find
        # Code 0 is for no patterns at all.
        codes, matches = encode_objects([PathMatches(), *map(find, wanted)])
        match_of_place = np.zeros(len(used), np.int32)
        match_of_place[candidates] = codes[1:]
        return match_of_place.take(place_of_row), matches

    def _candidates(self, paths: pa.Array, is_inexact: Bools | bool) -> Ints:
        """Returns the indexes of the paths to which some pattern may apply."""
        may_match = self.book.matcher.rows.may_cover(paths)
        for others in (self._own_matcher.rows, self.book.parents):
            if others.patterns:
                may_match = pc.or_(may_match, others.may_cover(paths))
        may_hide = self.book.secrecy.may_hide(pl.Series(paths)).fill_null(False).to_numpy()
        return np.flatnonzero(np.asarray(may_match) | may_hide | is_inexact)

    def find(self, place: Place) -> PathMatches:
        """Returns the patterns that apply to a place, from the rules file and from the records."""
        paths, containers = (place.path, *place.also), self._own_matcher.containers
        above = chain(*(containers.matching_above(path, place.folded) for path in paths))
        own = PathMatches(here=self._own_matcher.rows.matching_at(place), above=tuple(above))
        return self.book.find(place).joined(own)
