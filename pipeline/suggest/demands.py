"""What the rules in force demand, which a draft may not undo."""

import re

from pipeline.base.patterns import ANY_DEPTH, REGEX, PatternSet, specificity
from pipeline.base.pointers import ancestors
from pipeline.suggest.names import first_secret_name, is_secret_name
from pipeline.suggest.survey import Survey

_PATHS_AT_ONCE = 65_536


class Demands:
    def __init__(self, survey: Survey) -> None:
        layers = survey.manifest.rule_layers()
        self.critical = [pattern for rules in layers for pattern in rules.critical_fields]
        expected = (entry.field for rules in layers for entry in rules.expect)
        self._guarding = PatternSet([*self.critical, *expected])
        self.closed = PatternSet(pattern for rules in layers for pattern in rules.forbid_unexpected)
        self._tolerances = PatternSet(entry.field for rules in layers for entry in rules.tolerances)
        namings = [array for rules in layers for array in rules.arrays]
        self._secretly_named = PatternSet(
            (naming.field for naming in namings if any(map(is_secret_name, naming.members))),
            subtrees=False,
        )
        self._patterns = [
            *self._guarding.patterns,
            *self.closed.patterns,
            *self._tolerances.patterns,
            *survey.manifest.secrets.fields,
            *(pattern for rules in layers for pattern in rules.ignore_fields),
            *(naming.field for naming in namings),
        ]
        self._critical = PatternSet(self.critical)
        self._guarded: set[str] = set()
        self._above_critical: set[str] = set()
        if self._guarding.patterns:
            self._find_guarded(survey)

    def guards(self, pattern: str) -> bool:
        """Takes a family or a path. Whether it has a path that is critical or expected."""
        return pattern in self._guarded

    def is_reached_by(self, pattern: str) -> bool:
        """Whether a pattern matches a guarded path, which no device need have yet."""
        return any(map(PatternSet([pattern]).matching, self._guarding.patterns))

    def doubt_about_naming(self, array: str) -> str | None:
        """Naming an array's elements changes the paths below it."""
        if array in self._above_critical:
            return "it has critical fields"
        arrays = PatternSet([array], subtrees=False)
        for pattern in self._patterns:
            if pattern.startswith((REGEX, ANY_DEPTH)) and re.search(r"/[0-9]+\b", pattern):
                return f"the rules' pattern {pattern} may count on positions"
            for element in (pattern, *ancestors(pattern)):
                parent, _, key = element.rpartition("/")
                if key.isdigit() and arrays.matching(parent):
                    return f"the rules' pattern {pattern} counts on positions"
        return None

    def tolerance_that_beats(self, pattern: str, family: str) -> str | None:
        rivals = self._tolerances.matching(family)
        return next((one for one in rivals if specificity(one) > specificity(pattern)), None)

    def may_have_secret_names(self, family: str) -> bool:
        """Whether what its wildcards stand for may be secret, and so has to stay unspelled."""
        return bool(first_secret_name(family) or self._secretly_named.matching_above(family))

    def _find_guarded(self, survey: Survey) -> None:
        found = survey.db.sql("SELECT path, pattern, family FROM families")
        for batch in found.to_arrow_reader(_PATHS_AT_ONCE):
            for row in batch.filter(self._guarding.may_cover(batch["path"])).to_pylist():
                if self._guarding.matching(row["path"]):
                    self._guarded.add(row["family"])
                    self._guarded.update({row["pattern"]} & survey.paths.keys())
                if self._critical.matching(row["path"]):
                    self._above_critical.update(ancestors(row["family"]))
