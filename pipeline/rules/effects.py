"""Counts what each rule did, and warns of the rules that did nothing, with the likely fix.

>>> batch = Effects([Effect("/pump/*", Outcome.MATCHED_PATH, 3)])
>>> list(batch + batch)
[Effect(rule='/pump/*', outcome=<Outcome.MATCHED_PATH: 'matched_path'>, count=6)]
>>> batch.rules(Outcome.MATCHED_PATH), batch.rules(Outcome.APPLIED)
({'/pump/*'}, set())
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from enum import StrEnum, auto
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import msgspec

from pipeline.report.format import WAIVER_NOTICE_DAYS
from pipeline.rules.checks import CHECKS
from pipeline.rules.conditions.presence import Presence
from pipeline.rules.meanings import VALUE_KINDS
from pipeline.rules.options import ArrayNaming, Options, Rules
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import PatternList, as_leaf
from pipeline.rules.waivers import Waiver
from pipeline.secrets.secrecy import Secrecy
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_count
from pipeline.syntax import pointers
from pipeline.syntax.patterns import PatternSet, Place, guess_corrections

_Item = TypeVar("_Item")
_MAX_MEMBERS_SHOWN = 8


class Outcome(StrEnum):
    MATCHED_DOCUMENT = auto()
    """The rule is the origin of an override or a waiver, such as `overrides[2]`."""
    MATCHED_PATH = auto()
    """For this outcome and the next three, the rule is a pattern of any option."""
    MATCHED_CONTAINER = auto()
    """The pattern affected a path through a container above the path, or as a secret."""
    MATCHED_SECRET = auto()
    MATCHED_ARRAY = auto()
    CHOSEN = auto()
    """The entry won a path that is not ignored. From here on, the rule is an entry."""
    APPLIED = auto()
    """The entry judged, named, parsed, read or changed a value."""
    DOUBTED = auto()
    """An expectation met a value that it could not read."""
    PAIRED = auto()
    """An `unordered` array had an object or an array to pair."""


class TypesMet(NamedTuple):
    """The types that a tolerance met in a batch in which it judged nothing."""

    target: str
    observed: str


class ToleranceEntry(NamedTuple):
    """Identifies an entry of `tolerances` by its pattern and what its kind of check needs."""

    field: str
    needs: str


class OptionEntry(NamedTuple):
    """Identifies an entry of `expect` or of `json_strings`."""

    option: str
    field: str


class Effect(msgspec.Struct, frozen=True):
    rule: str | ToleranceEntry | OptionEntry | ArrayNaming | Rewrite | CompareAs | Default
    outcome: Outcome | TypesMet
    count: int


def chosen_and_applied(
    entry: Rewrite | CompareAs | Default, chosen: int, applied: int
) -> list[Effect]:
    return [Effect(entry, Outcome.CHOSEN, chosen), Effect(entry, Outcome.APPLIED, applied)]


class Effects:
    """An immutable table with a count for each rule and outcome that occurred."""

    def __init__(self, rows: Iterable[Effect] = ()) -> None:
        self._counts = Counter[tuple[Any, Outcome | TypesMet]]()
        for row in rows:
            if row.count:
                self._counts[row.rule, row.outcome] += int(row.count)

    def __iter__(self) -> Iterator[Effect]:
        return (Effect(*key, count) for key, count in self._counts.items())

    def __add__(self, other: "Effects") -> "Effects":
        return Effects(chain(self, other))

    def has(self, rule: object, *outcomes: Outcome) -> bool:
        """Whether a rule had any of these outcomes."""
        return any((rule, outcome) in self._counts for outcome in outcomes)

    def rules(self, wanted: Outcome) -> set[Any]:
        return {rule for rule, outcome in self._counts if outcome == wanted}


def rule_warnings(
    rules: Rules,
    effects: Effects,
    sample_paths: Callable[[], Iterable[str]],
    run_date: date,
    *,
    of_a_fleet: bool = True,
) -> list[str]:
    """Returns warnings about the rules that did nothing, and about waivers that end.

    `sample_paths` gives some of the report's paths, in which to look for a likely fix. An override
    or a waiver that matched no document is a mistake only in the effects `of_a_fleet`.
    """
    waiver_warnings = list(_waiver_warnings(rules, effects, run_date, of_a_fleet=of_a_fleet))
    if not of_a_fleet:
        rules = rules.model_copy(update={"overrides": []})
    layers: list[Options] = [rules, *rules.overrides]
    paths = cache(lambda: list(sample_paths()))
    namings = _distinct(naming for layer in layers for naming in layer.arrays)
    path_patterns = Counter(pattern for layer in layers for pattern in layer.path_patterns())
    # A string that is parsed as JSON has no row, so its pattern matches nothing in another list.
    json_patterns = (pattern for _, policy in rules.policies() for pattern in policy.json_strings)
    path_patterns -= Counter(one for one in json_patterns if _was_parsed(one, effects))
    on_containers = effects.rules(Outcome.MATCHED_CONTAINER)
    for_containers = chain(*(layer.container_patterns() for layer in layers))
    path_patterns -= Counter(pattern for pattern in for_containers if pattern in on_containers)
    path_patterns -= Counter(rules.secret_fields_among(on_containers))
    array_patterns = _distinct(naming.field for naming in namings)
    without_path = [one for one in path_patterns if not effects.has(one, Outcome.MATCHED_PATH)]
    without_array = [one for one in array_patterns if not effects.has(one, Outcome.MATCHED_ARRAY)]
    return [
        *_pattern_warnings(without_path, "path", paths),
        *_pattern_warnings(without_array, "array", paths),
        *_tolerance_warnings(rules, effects),
        *_distinct(_expectation_warnings(rules, effects)),
        *(
            _naming_warning(naming, paths())
            for naming in namings
            if naming.key is not None and _is_unused(naming, effects)
        ),
        *_distinct(_spelling_warnings(rules, effects)),
        *(
            f"overrides[{index}] of the rules applied to no document"
            for index in range(len(rules.overrides))
            if not effects.has(f"overrides[{index}]", Outcome.MATCHED_DOCUMENT)
        ),
        *waiver_warnings,
    ]


def require_secrets_found(rules: Rules, effects: Effects) -> None:
    """Refuses a misspelt secret pattern. A warning would come after the secret was shown."""
    matched = effects.rules(Outcome.MATCHED_CONTAINER)
    for fix, pattern in Secrecy(rules.secrets()).corrections.items():
        if fix in matched and pattern not in matched:
            raise UsageError(
                f"the pattern {pattern} of secret_fields matches no path; did you mean {fix}?"
            )


def _pattern_warnings(idle: list[str], what: str, paths: Callable[[], list[str]]) -> Iterator[str]:
    if not idle:
        return
    # An array has no row of its own, so a guess at one is tried on the rows below it.
    below = "/*" if what == "array" else ""
    guesses = {
        pattern: guess_corrections(pattern, [""] if below else ["", "/*"]) for pattern in idle
    }
    candidates = PatternSet(guess + below for found in guesses.values() for guess in found)
    hits = {hit for path in paths() for hit in candidates.matching(path)}
    spellings = {path.casefold(): path for path in paths()}
    for pattern, found in guesses.items():
        fix = next((guess for guess in found if guess + below in hits), None)
        fix = fix or (None if below else spellings.get(pattern.casefold()))
        hint = f"; did you mean {fix}?" if fix and fix != pattern else ""
        yield f"the pattern {pattern} of the rules matched no {what}{hint}"


def _tolerance_warnings(rules: Rules, effects: Effects) -> Iterator[str]:
    """Warns of unused tolerances, but not where one side lacks the paths: the rows show that."""
    types_met: defaultdict[object, list[str]] = defaultdict(list)
    for row in effects:
        if isinstance(row.outcome, TypesMet):
            types_met[row.rule].append(" against ".join(_distinct(row.outcome)))
    in_file = _tolerance_entries(rules)
    for entry in _distinct(chain(in_file, *map(_tolerance_entries, rules.overrides))):
        has_matched = effects.has(entry.field, Outcome.MATCHED_PATH)
        if effects.has(entry, Outcome.APPLIED) or not has_matched:
            continue
        unused = f"the tolerance for {entry.field} never applied"
        if types := types_met.get(entry):
            yield f"{unused}: its values are {', '.join(sorted(types))}, and {entry.needs}"
        elif not effects.has(entry, Outcome.CHOSEN) and entry in in_file:
            yield f"{unused}: its paths are ignored, or won by other entries; see twindiff explain"


def _tolerance_entries(options: Options) -> dict[ToleranceEntry, None]:
    checks = (kind.chosen([entry], options, ()) for entry in options.tolerances for kind in CHECKS)
    return {
        ToleranceEntry(check.field, check.needs): None for check in checks if check and check.field
    }


def _expectation_warnings(rules: Rules, effects: Effects) -> Iterator[str]:
    for prefix, policy in rules.policies():
        for field, entry in {entry.field: entry for entry in policy.expect}.items():
            rule = OptionEntry("expect", field)
            unused = f"the expectation for {field} never applied"
            if effects.has(rule, Outcome.DOUBTED) and (warning := entry.kind.doubt_warning(entry)):
                yield warning
            if entry.wants_presence and not entry.is_required:
                yield (
                    f"present: true at {field} cannot see a path that both sides lack;"
                    " end the pattern in the key to require, as in /disks/*/serial"
                )
            # `present` also acts on what lies in a container, which has no row in `effects`.
            acts_below = entry.kind is Presence and not entry.is_required
            has_matched = effects.has(field, Outcome.MATCHED_PATH, Outcome.MATCHED_CONTAINER)
            if acts_below or effects.has(rule, Outcome.APPLIED) or not has_matched:
                continue
            if effects.has(rule, Outcome.CHOSEN):
                yield f"{unused}: {entry.kind.needs}"
            elif not prefix:
                yield (
                    f"{unused}: its paths hold containers, are ignored, or are won by other"
                    " entries; see twindiff explain"
                )


def _waiver_warnings(
    rules: Rules, effects: Effects, run_date: date, *, of_a_fleet: bool
) -> Iterator[str]:
    """Warns of waivers. Alike ones share a warning, as `accept` may write thousands."""
    origins = defaultdict[str, list[str]](list)
    secrecy = Secrecy(rules.secrets())
    for origin, waiver, _ in rules.all_waivers():
        has_matched = not of_a_fleet or effects.has(origin, Outcome.MATCHED_DOCUMENT)
        for remark in _remarks(waiver, secrecy, run_date, has_matched):
            origins[f"({waiver.reason}) {remark}"].append(origin)
    for text, (first, *others) in origins.items():
        yield f"{first} {text}" + (f", like {format_count(len(others), 'other')}" if others else "")


def _remarks(waiver: Waiver, secrecy: Secrecy, run_date: date, has_matched: bool) -> Iterator[str]:
    days_left = ((waiver.until or date.max) - run_date).days
    if days_left < 0:
        yield f"ended on {waiver.until}"
        return
    if days_left <= WAIVER_NOTICE_DAYS:
        yield f"ends on {waiver.until}"
    if not has_matched:
        yield "matched no document"
    for path, (type_, text) in waiver.pins():
        string = text if type_ == "string" else None
        if type_ in ("string", "number") and secrecy.hides(Place(path), string):
            yield "cannot be pinned to a secret; for that, write a waiver with fields and until"
            return


def _naming_warning(naming: ArrayNaming, paths: Sequence[str]) -> str:
    arrays = PatternSet([naming.field], subtrees=False)
    in_elements = (path for path in paths if arrays.matching(path.rsplit("/", 2)[0]))
    found = Counter(pointers.parse(path)[-1] for path in in_elements)
    most_common = found.most_common(_MAX_MEMBERS_SHOWN)
    keys = ", ".join(name for name, _ in most_common if not name.isdigit())
    key = " and ".join(map(repr, naming.members))
    unused = f"no element of {naming.field} has a scalar at its key {key}"
    if not paths:
        return unused
    return f"{unused}; " + (
        f"its members are {keys}" if keys else "for arrays as for scalars, use unordered: true"
    )


def _spelling_warnings(rules: Rules, effects: Effects) -> Iterator[str]:
    is_unused = partial(_is_unused, effects=effects)
    for prefix, policy in rules.policies():
        for index, rewrite in enumerate(policy.rewrites):
            if is_unused(rewrite):
                what = "key" if rewrite.of_keys else "string"
                yield f"{prefix}rewrites[{index}] changed no {what} at {rewrite.field}"
        for entry in filter(is_unused, policy.compare_as):
            yield (
                f"compare_as could read no value at {entry.field} as {entry.kind}, which is written"
                f" like {VALUE_KINDS[entry.kind].example}; rewrites can bring values to that form"
            )
        for default in filter(is_unused, policy.defaults):
            yield (
                f"the default for {default.field} never applied, as it is a"
                f" {as_leaf(default.value)[0]} and the values there are not"
            )
        is_in_force = not prefix or effects.has(prefix.rstrip("."), Outcome.MATCHED_DOCUMENT)
        for pattern in policy.json_strings if is_in_force else ():
            if effects.has(pattern, Outcome.MATCHED_PATH) and not _was_parsed(pattern, effects):
                yield f"no string at {pattern} of json_strings holds a JSON object or array"


def _is_unused(entry: object, effects: Effects) -> bool:
    return effects.has(entry, Outcome.CHOSEN) and not effects.has(entry, Outcome.APPLIED)


def _was_parsed(pattern: str, effects: Effects) -> bool:
    return effects.has(OptionEntry(PatternList.JSON, pattern), Outcome.APPLIED)


def _distinct(items: Iterable[_Item]) -> list[_Item]:
    return list(dict.fromkeys(items))
