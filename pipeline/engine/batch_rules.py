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

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.base.arrays.codes import Ints, encode, encode_objects, encode_together
from pipeline.base.errors import RecordError
from pipeline.engine.frames import faults_by_pair
from pipeline.rules.book import Labels, Matcher, Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.options import ArrayNaming
from pipeline.rules.ruleset import Rule, Ruleset
from pipeline.rules.usage import Usage

Patterns = tuple[str, ...]


class BatchRules:
    def __init__(
        self, book: Rulebook, labels: Sequence[Labels], own_options: Sequence[bytes | None]
    ) -> None:
        """`labels` and `own_options` have an item for each pair."""
        self._book = book
        # Two steps, so that overrides are looked up once for each distinct set of labels.
        profile_of_pair, profiles = encode_objects(zip(labels, own_options, strict=True))
        ruleset_of_profile, stacks = encode_objects(
            (book.layers_for(its_labels), own) for its_labels, own in profiles
        )
        self.of_pair = ruleset_of_profile.take(profile_of_pair)
        """For each pair, a position in `rulesets`."""
        self.rulesets: list[Ruleset] = []
        faults: dict[int, RecordError] = {}
        for number, (layers, own) in enumerate(stacks):
            try:
                self.rulesets.append(book.ruleset(layers, own))
            except RecordError as error:
                self.rulesets.append(book.ruleset(layers))
                faults[number] = error
        self.faults = faults_by_pair(faults, self.of_pair)
        """The pairs whose own options are not valid."""
        tops = (ruleset.layers[-1] for ruleset in self.rulesets)
        self._own = Matcher([layer.options for layer in tops if layer.level == book.record_level])
        """Matches the records' patterns, as the book's matcher does the file's."""
        self.names_elements = bool(book.matcher.arrays.patterns or self._own.arrays.patterns)
        self.usage = Usage(overrides={one.override for layers, _ in stacks for one in layers[1:]})

    @classmethod
    def of_options(cls, options: Mapping[str, Any], pairs: int) -> Self:
        """The same options for every pair."""
        return cls(Rulebook(load_rules(options, ())), [()] * pairs, [None] * pairs)

    def option(self, name: str) -> NDArray[Any]:
        """Returns the value of a scalar option in each ruleset."""
        return np.array([getattr(ruleset, name) for ruleset in self.rulesets])

    def path_options_of_pair(self) -> Ints:
        """Returns equal codes for the pairs whose rules give equal documents the same paths."""
        codes, _ = encode_objects(ruleset.path_options() for ruleset in self.rulesets)
        return codes.take(self.of_pair)

    def naming(self, ruleset: int, path: str) -> ArrayNaming | None:
        """Returns how the elements of the array at `path` are named; None for by index."""
        in_file = self._book.matcher.arrays.matching(path)
        self.usage.array_patterns.update(in_file)
        return self.rulesets[ruleset].naming(in_file + self._own.arrays.matching(path))

    def note_namings(self, tried: set[ArrayNaming], applied: set[ArrayNaming]) -> None:
        """Only the file's entries are kept, as the records' own may be countless."""
        self.usage.namings_tried |= tried & self._book.namings
        self.usage.namings_applied |= applied & self._book.namings

    def assign(self, ruleset: Ints, path: Ints, paths: pa.Array) -> tuple[Ints, list[Rule]]:
        """Takes each row's ruleset and path. Returns a code for its rule, and the rules."""
        code_of_row, used_paths = encode(path)
        match_of_path, matches = self._match(paths.take(used_paths))
        match = match_of_path.take(code_of_row)
        case_of_row, ruleset_of_case, match_of_case = encode_together(ruleset, match)
        rule_of_case, rules = encode_objects(
            self.rulesets[one].rule(matches[other])
            for one, other in zip(ruleset_of_case.tolist(), match_of_case.tolist(), strict=True)
        )
        return rule_of_case.take(case_of_row), rules

    def _match(self, paths: pa.Array) -> tuple[Ints, list[Patterns]]:
        """Returns a code for the patterns that match each path, and the distinct sets of them."""
        candidates = self._may_match(paths)
        texts = paths.take(candidates).to_pylist()
        found = zip(
            map(self._book.matching, texts), map(self._own.rows.matching, texts), strict=True
        )
        # Code 0 is for no patterns at all.
        codes, matches = encode_objects([((), ()), *found])
        self.usage.path_patterns.update(pattern for in_file, _ in matches for pattern in in_file)
        match_of_path = np.zeros(len(paths), np.int32)
        match_of_path[candidates] = codes[1:]
        return match_of_path, [in_file + own for in_file, own in matches]

    def _may_match(self, paths: pa.Array) -> Ints:
        """Goes by the first segment. Where keys never repeat, this spares Python most paths."""
        in_file, own = self._book.matcher.rows.first_segments(), self._own.rows.first_segments()
        if in_file is None or own is None:
            return np.arange(len(paths))
        first = pc.list_element(pc.split_pattern(paths, "/", max_splits=2), 1)
        return np.flatnonzero(pc.is_in(first, pa.array([*in_file, *own], first.type)))
