"""The rules of a batch of pairs, worked out once for each distinct case.

Pairs with the same overrides and the same own options share a ruleset. Rows whose paths match the
same patterns, under the same ruleset, share a rule.

>>> options = {"tolerances": [{"field": "/pump/*", "unit": "bar"}]}
>>> rules = BatchRules.of_options(options, pairs=1)
>>> paths = pa.array(["/pump/in", "/name", "/pump/out"])
>>> codes, distinct = rules.assign(np.array([0, 0, 0]), np.array([0, 1, 2]), paths)
>>> [distinct[code].unit for code in codes], len(distinct)
(['bar', None, 'bar'], 2)
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.base.arrays.codes import Flags, Ints, encode, encode_objects, encode_together
from pipeline.base.errors import RecordError
from pipeline.base.pointers import escape
from pipeline.engine.frames import faults_by_pair
from pipeline.rules.book import Matcher, Rulebook
from pipeline.rules.checks.strings import folds_case
from pipeline.rules.files import load_rules
from pipeline.rules.options import ArrayNaming
from pipeline.rules.ruleset import Found, Rule, Ruleset
from pipeline.rules.usage import Usage
from pipeline.rules.values import Labels

Answer = TypeVar("Answer", bound=Hashable)

Profile = tuple[Labels, bytes | None, bool]
"""What decides a pair's ruleset: its labels, its own options, and whether it is silent."""


class Naming(NamedTuple):
    entry: ArrayNaming
    folds: tuple[bool, ...]
    """For each value that goes into a name: whether its case is folded."""


class BatchRules:
    def __init__(self, book: Rulebook, profiles: Iterable[Profile]) -> None:
        """There is a profile for each pair."""
        self.book = book
        # Two steps, so that overrides are looked up once for each distinct set of labels.
        profile_of_pair, distinct = encode_objects(profiles)
        ruleset_of_profile, stacks = encode_objects(
            (book.layers_for(labels), own, is_silent) for labels, own, is_silent in distinct
        )
        self.of_pair = ruleset_of_profile.take(profile_of_pair)
        """For each pair, a position in `rulesets`."""
        self.rulesets: list[Ruleset] = []
        faults: dict[int, RecordError] = {}
        of_the_file = cache(Ruleset)
        for number, (layers, own, is_silent) in enumerate(stacks):
            ruleset = of_the_file(layers, is_silent=is_silent)
            try:
                self.rulesets.append(ruleset.under(book.own_layer(own)) if own else ruleset)
            except RecordError as error:
                self.rulesets.append(ruleset)
                faults[number] = error
        self.faults = faults_by_pair(faults, self.of_pair)
        """The pairs whose own options are not valid."""
        self._own = Matcher(
            [ruleset.layers[-1].options for ruleset in self.rulesets if ruleset.has_own_options]
        )
        """Matches the records' patterns, as the book's matcher does the file's."""
        self.names_elements = bool(book.matcher.arrays.patterns or self._own.arrays.patterns)
        # An override's level is one more than its position.
        self.usage = Usage(overrides={one.level - 1 for stack in stacks for one in stack[0][1:]})

    @classmethod
    def of_options(cls, options: Mapping[str, Any], pairs: int) -> Self:
        """The same options for every pair."""
        return cls(Rulebook(load_rules(options, ())), [((), None, False)] * pairs)

    def option(self, name: str, *, of_the_file: bool = False) -> NDArray[Any]:
        """Returns the value of an attribute in each ruleset."""
        rulesets = (ruleset.of_the_file if of_the_file else ruleset for ruleset in self.rulesets)
        return np.array([getattr(ruleset, name) for ruleset in rulesets])

    def required_rows(self) -> int:
        """Counts the rows that expectations demand, whatever the documents hold."""
        return int(
            np.take([len(ruleset.required_paths) for ruleset in self.rulesets], self.of_pair).sum()
        )

    def path_options_of_pair(self) -> Ints:
        """Returns equal codes for the pairs whose rules give equal documents the same paths."""
        codes, _ = encode_objects(ruleset.path_options() for ruleset in self.rulesets)
        return codes.take(self.of_pair)

    def naming(self, number: int, path: str, is_guarded: bool) -> Naming | None:
        """Returns how the elements of the array at `path` are named; None for by index."""
        in_file, ruleset = self.book.matcher.arrays.matching(path), self.rulesets[number]
        self.usage.array_patterns.update(in_file)
        if is_guarded or (ruleset.has_own_options and ruleset.requires_a_path_below(path)):
            ruleset = ruleset.of_the_file
        if not (entry := ruleset.naming(in_file + self._own.arrays.matching(path))):
            return None
        # A name cannot depend on itself, so the lists are asked about an element that has none.
        sources = [f"{path}/~#1/{escape(member)}" for member in entry.members] or [f"{path}/~#1"]
        folds = (folds_case(ruleset, ruleset.lists(self.book.find(source))) for source in sources)
        return Naming(entry, tuple(folds))

    def note_namings(self, tried: set[ArrayNaming], applied: set[ArrayNaming]) -> None:
        """Only the file's entries are kept, as the records' own may be countless."""
        self.usage.namings_tried |= tried & self.book.namings
        self.usage.namings_applied |= applied & self.book.namings

    def assign(self, ruleset: Ints, path: Ints, paths: pa.Array) -> tuple[Ints, list[Rule]]:
        """Takes each row's ruleset and path. Returns a code for its rule, and the rules."""

        def rule_of(ruleset: Ruleset, found: Found) -> Rule:
            rule = ruleset.rule(found)
            if rule.is_secret:
                self.usage.secret_patterns.update(self.book.patterns.intersection(found.here))
            return rule

        match, matches = self._match(path, paths)
        for here, above in matches:
            self.usage.path_patterns.update(self.book.patterns.intersection(here), above)
        return self._answers(rule_of, ruleset, match, matches)

    def flags(
        self, question: Callable[[Ruleset, Found], bool], ruleset: Ints, path: Ints, paths: pa.Array
    ) -> Flags:
        """Answers a question for each row, or node, from its ruleset and its path."""
        codes, answers = self._answers(question, ruleset, *self._match(path, paths))
        return np.array(answers, np.bool_).take(codes)

    def _answers(
        self,
        question: Callable[[Ruleset, Found], Answer],
        ruleset: Ints,
        match: Ints,
        matches: Sequence[Found],
    ) -> tuple[Ints, list[Answer]]:
        case_of_row, ruleset_of_case, match_of_case = encode_together(ruleset, match)
        answer_of_case, answers = encode_objects(
            question(self.rulesets[one], matches[other])
            for one, other in zip(ruleset_of_case.tolist(), match_of_case.tolist(), strict=True)
        )
        return answer_of_case.take(case_of_row), answers

    def _match(self, path: Ints, paths: pa.Array) -> tuple[Ints, list[Found]]:
        """Returns a code for the patterns that each row's path matches, and the distinct sets."""
        code_of_row, used = encode(path)
        paths = paths.take(used)
        may_match = self.book.matcher.rows.may_cover(paths)
        find = self.book.find
        if self._own.rows.patterns:
            may_match, find = pc.or_(may_match, self._own.rows.may_cover(paths)), self._with_own
        candidates = np.flatnonzero(may_match)
        # Code 0 is for no patterns at all.
        codes, matches = encode_objects([Found(), *map(find, paths.take(candidates).to_pylist())])
        match_of_path = np.zeros(len(paths), np.int32)
        match_of_path[candidates] = codes[1:]
        return match_of_path.take(code_of_row), matches

    def _with_own(self, path: str) -> Found:
        here, above = self.book.find(path)
        return Found(tuple(dict.fromkeys(here + self._own.rows.matching(path))), above)
