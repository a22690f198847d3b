"""Names the parts of a rules file that did nothing, with the likely fix."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

from pipeline.base import pointers
from pipeline.base.patterns import PatternSet
from pipeline.rules.checks import CHECKS
from pipeline.rules.options import ArrayNaming, Options, Rules
from pipeline.rules.usage import EntryCheck, Usage

Thing = TypeVar("Thing")

_MEMBERS_SHOWN = 8


def idle_rules(
    rules: Rules,
    usage: Usage,
    sample_paths: Callable[[], Iterable[str]],
    *,
    of_a_fleet: bool = True,
) -> list[str]:
    """`sample_paths` gives some of the report's paths, among which to look for a likely fix.

    Unless `usage` is that of a whole fleet, an override for other labels is no mistake.
    """
    if not of_a_fleet:
        rules = rules.model_copy(update={"overrides": []})
    layers: list[Options] = [rules, *rules.overrides]
    paths = cache(lambda: list(sample_paths()))
    namings = _distinct(naming for one in layers for naming in one.arrays)
    for_paths = _distinct(pattern for one in layers for pattern in one.path_patterns())
    for_arrays = _distinct(naming.field for naming in namings)
    return [
        *_unmatched([one for one in for_paths if one not in usage.path_patterns], "path", paths),
        *_unmatched([one for one in for_arrays if one not in usage.array_patterns], "array", paths),
        *_idle_tolerances(rules, usage),
        *(
            _idle_naming(naming, paths())
            for naming in namings
            if naming in usage.namings_tried and naming not in usage.namings_applied
        ),
        *(
            f"overrides[{index}] of the rules applied to no document"
            for index in range(len(rules.overrides))
            if index not in usage.overrides
        ),
    ]


def _unmatched(idle: list[str], what: str, paths: Callable[[], list[str]]) -> Iterator[str]:
    if not idle:
        return
    # An array has no row of its own, so a guess at one is tried on the rows below it.
    below = "/*" if what == "array" else ""
    guesses = {pattern: _guesses(pattern, is_array=bool(below)) for pattern in idle}
    candidates = PatternSet(guess + below for found in guesses.values() for guess in found)
    hits = {hit for path in paths() for hit in candidates.matching(path)}
    spellings = {path.casefold(): path for path in paths()}
    for pattern, found in guesses.items():
        fix = next((guess for guess in found if guess + below in hits), None)
        fix = fix or (None if below else spellings.get(pattern.casefold()))
        hint = f"; did you mean {fix}?" if fix and fix != pattern else ""
        yield f"the pattern {pattern} of the rules matched no {what}{hint}"


def _guesses(pattern: str, *, is_array: bool) -> list[str]:
    bare = pattern.strip().removesuffix("*").removesuffix("/")
    stems = [bare, pointers.from_dots(bare)]
    guesses = stems if is_array else [f"{stem}{end}" for stem in stems for end in ("", "/*")]
    return [guess for guess in _distinct(guesses) if guess and guess != pattern]


def _idle_tolerances(rules: Rules, usage: Usage) -> Iterator[str]:
    """An entry whose paths were all on one side only is not idle: the rows tell of that."""
    types_met: defaultdict[EntryCheck, list[str]] = defaultdict(list)
    for entry, target, observed in usage.types_met:
        types_met[entry].append(target if target == observed else f"{target} against {observed}")
    in_file = _entry_checks(rules)
    for entry in _distinct([*in_file, *(one for o in rules.overrides for one in _entry_checks(o))]):
        if entry in usage.checks_applied or entry.field not in usage.path_patterns:
            continue
        idle = f"the tolerance for {entry.field} never applied"
        if types := types_met.get(entry):
            yield f"{idle}: its values are {', '.join(sorted(types))}, and {entry.kind.needs}"
        elif entry not in usage.checks_chosen and entry in in_file:
            yield f"{idle}: its paths are ignored, or won by other entries; see twindiff explain"


def _entry_checks(options: Options) -> dict[EntryCheck, None]:
    checks = (kind.chosen([entry], options) for entry in options.tolerances for kind in CHECKS)
    return {EntryCheck(type(check), check.field): None for check in checks if check and check.field}


def _idle_naming(naming: ArrayNaming, paths: Sequence[str]) -> str:
    members = PatternSet([f"{naming.field}/*/*"], subtrees=False)
    found = Counter(pointers.parse(path)[-1] for path in paths if members.matching(path))
    keys = ", ".join(name for name, _ in found.most_common(_MEMBERS_SHOWN))
    if naming.key is None:
        idle = f"unordered never applied at {naming.field}, as no element is a scalar"
        return f"{idle}; give a key instead" + (f", one of: {keys}" if keys else "")
    idle = f"no element of {naming.field} has a scalar at its key {naming.key!r}"
    return f"{idle}; " + (f"its members are {keys}" if keys else "for scalars, use unordered: true")


def _distinct(things: Iterable[Thing]) -> list[Thing]:
    return list(dict.fromkeys(things))
