"""The rules of a batch of pairs, worked out once for each distinct case."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.base.arrays.codes import Ints, factorize, factorize_pairs
from pipeline.base.errors import RecordError
from pipeline.rules.book import Labels, Matcher, Rulebook
from pipeline.rules.options import ArrayNaming
from pipeline.rules.ruleset import Rule

Thing = TypeVar("Thing", bound=Hashable)
Patterns = tuple[str, ...]


class BatchRules:
    """`labels` and `own_options` have an item for each pair."""

    def __init__(
        self, book: Rulebook, labels: Sequence[Labels], own_options: Sequence[bytes | None]
    ) -> None:
        self._book = book
        described, descriptions = _number(zip(labels, own_options, strict=True))
        case, cases = _number((book.layers_for(labels), own) for labels, own in descriptions)
        self.of_pair = case.take(described)
        self.rulesets = []
        self.faults: dict[int, RecordError] = {}
        """The rulesets whose own options are not valid."""
        for number, (layers, options) in enumerate(cases):
            try:
                self.rulesets.append(book.ruleset(layers, options))
            except RecordError as error:
                self.rulesets.append(book.ruleset(layers))
                self.faults[number] = error
        tops = (ruleset.layers[-1] for ruleset in self.rulesets)
        self._own = Matcher([layer.options for layer in tops if layer.level == len(book.layers)])
        self.names_elements = bool(book.matcher.arrays.patterns or self._own.arrays.patterns)
        self.used: set[tuple[str, str | int]] = {
            ("override", layer.level - 1) for layers, _ in cases for layer in layers[1:]
        }
        """Which overrides applied, which patterns matched, and which keys of arrays exist."""

    def setting(self, option: str) -> NDArray[Any]:
        """The value of a scalar option in each ruleset."""
        return np.array([getattr(ruleset, option) for ruleset in self.rulesets])

    def layout_of_pair(self) -> Ints:
        """One number for the pairs whose rules give equal documents the same paths."""
        return _number(ruleset.layout() for ruleset in self.rulesets)[0].take(self.of_pair)

    def naming(self, ruleset: int, path: str) -> ArrayNaming | None:
        shared = self._book.matcher.arrays.matching(path)
        self.used.update(("array", pattern) for pattern in shared)
        return self.rulesets[ruleset].naming(shared + self._own.arrays.matching(path))

    def assign(self, ruleset: Ints, path: Ints, paths: pa.Array) -> tuple[Ints, list[Rule]]:
        """For rows given by their ruleset and path, a position in a list of distinct rules."""
        path, used = factorize(path)
        matches_of_path, matches = self._matches(paths.take(used))
        self.used.update(("row", pattern) for patterns, _ in matches for pattern in patterns)
        case, ruleset, match = factorize_pairs(ruleset, matches_of_path.take(path))
        patterns = [shared + own for shared, own in matches]
        rule, rules = _number(
            self.rulesets[one].rule(patterns[other])
            for one, other in zip(ruleset.tolist(), match.tolist(), strict=True)
        )
        return rule.take(case), rules

    def _matches(self, paths: pa.Array) -> tuple[Ints, list[tuple[Patterns, Patterns]]]:
        """A code for each path, and the distinct sets of the file's and the records' patterns."""
        shared_starts, own_starts = (
            one.rows.first_segments() for one in (self._book.matcher, self._own)
        )
        candidates: Ints = np.arange(len(paths))
        # Where keys never repeat, this spares Python a look at most of the paths.
        if shared_starts is not None and own_starts is not None:
            first = pc.list_element(pc.split_pattern(paths, "/", max_splits=2), 1)
            starts = pa.array([*shared_starts, *own_starts], first.type)
            candidates = np.flatnonzero(pc.is_in(first, starts))
        texts = paths.take(candidates).to_pylist()
        found = zip(
            map(self._book.matching, texts), map(self._own.rows.matching, texts), strict=True
        )
        codes, matches = _number([((), ()), *found])
        of_path = np.zeros(len(paths), np.int32)
        of_path[candidates] = codes[1:]
        return of_path, matches


def _number(things: Iterable[Thing]) -> tuple[Ints, list[Thing]]:
    distinct: dict[Thing, int] = {}
    codes = [distinct.setdefault(thing, len(distinct)) for thing in things]
    return np.array(codes, np.int32), list(distinct)
