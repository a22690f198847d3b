"""Says in words which rule a path gets, and why."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.options import RulesSource
from pipeline.base.patterns import Place
from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules
from pipeline.rules.layers import Match
from pipeline.rules.options import Expectation, Tolerance
from pipeline.rules.ruleset import Found, Rule, Ruleset
from pipeline.rules.selectors import members
from pipeline.rules.values import Listed, meets

_IDS_SHOWN = 5


def explain(rules: RulesSource, path: str, labels: Mapping[str, str]) -> list[tuple[str, str]]:
    """Headings with what stands under each."""
    if not path.startswith("/"):
        raise UsageError(f"a path starts with /; did you mean {pointers.from_dots(path)}?")
    book = Rulebook(load_rules(rules, None))
    ruleset = book.ruleset(book.overrides_for(tuple(labels.items())))
    place = book.place(ruleset, path)
    found = book.find(place)
    rule = ruleset.rule(found)
    ignoring = ", ".join(_listings(Listed.IGNORED, found, ruleset))
    expectations = [] if rule.ignored else ruleset.expectations(found)
    return [
        ("path", path),
        *(("override", f"overrides[{layer.level - 1}] applies") for layer in ruleset.layers[1:]),
        *_arrays_above(place, book, ruleset),
        ("ignored", f"yes, by {ignoring}; it gets no row" if ignoring else "no"),
        *(
            ("listed", listing)
            for name in Listed
            if name != Listed.IGNORED
            for listing in _listings(name, found, ruleset)
        ),
        *_contest(expectations),
        *_tolerances(ruleset.tolerances(found.here), rule),
        *([] if rule.ignored else [*_effect(rule), *_waivers(book, found, labels)]),
    ]


def _listings(name: Listed, found: Found, ruleset: Ruleset) -> Iterator[str]:
    patterns = dict.fromkeys(one for listed, one in ruleset.listings(found) if listed == name)
    if name == Listed.SECRET:
        patterns = dict.fromkeys(found.secrets.any_value)
    for layer in ruleset.layers:
        listed = (pattern for pattern in patterns if name in layer.lists.get(pattern, ()))
        yield from (f"{_layer(layer.level)}{name} {pattern}" for pattern in listed)


def _arrays_above(place: Place, book: Rulebook, ruleset: Ruleset) -> Iterator[tuple[str, str]]:
    segments = place.path.split("/")
    for length in range(2, len(segments) + 1):
        prefix = "/".join(segments[:length])
        if naming := ruleset.naming(book.matcher.arrays.matching(prefix, place.folded)):
            name = f"member {' and '.join(naming.members)}" if naming.members else "own value"
            merged = ", and merged by it in layers" if naming.merge else ""
            yield "array", f"the elements of {prefix} are named by their {name}{merged}"


def _tolerances(ranked: Sequence[Match[Tolerance]], rule: Rule) -> Iterator[tuple[str, str]]:
    if rule.ignored or (rule.otherwise or rule).condition:
        winner = "ignoring beats everything" if rule.ignored else "the expectation takes its place"
        yield from (("loses", f"{_entry(match)}: {winner}") for match in ranked)
    else:
        yield from _contest(ranked)
    if not ranked and not rule.condition:
        yield "wins", "no entry of tolerances matches"


def _contest(ranked: Sequence[Match[Any]]) -> Iterator[tuple[str, str]]:
    for match in ranked:
        if match is ranked[0]:
            yield "wins", _entry(match)
        else:
            yield "loses", f"{_entry(match)}: {_why_it_lost(match, ranked[0])}"


def _entry(match: Match[Any]) -> str:
    """An expectation's members are left out, as the winner's are said in words below."""
    place = f"{_layer(match.layer)}{{}}[{match.position}] "
    if isinstance(match.entry, Expectation):
        return f"{place.format('expect')}{match.entry.field}"
    options = match.entry.model_dump(exclude={"field"}, exclude_none=True)
    unit_last = sorted(options, key=lambda name: name == "unit")
    settings = ", ".join(f"{name} {options[name]}" for name in unit_last)
    return f"{place.format('tolerances')}{match.entry.field} ({settings})"


def _why_it_lost(loser: Match[Any], winner: Match[Any]) -> str:
    if loser.specificity[0] < winner.specificity[0]:
        return "it has fewer literal segments"
    return "it ends in /*" if loser.specificity < winner.specificity else "it comes earlier"


def _effect(rule: Rule) -> Iterator[tuple[str, str]]:
    if rule.condition:
        yield "expected", rule.expected or ""
    if rule.condition and rule.otherwise:
        instead = rule.otherwise.expected or "the values are compared:"
        yield "otherwise", f"if {rule.condition.needs}, {instead}"
    if not (rule.otherwise or rule).condition:
        yield from (check.explain() for check in (rule.otherwise or rule).checks)
    yield "unit", rule.unit or "none"
    if rule.severity != "major":
        yield "severity", rule.severity


def _waivers(book: Rulebook, found: Found, labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for number in members(book.waivers.of_path(found.here)):
        place, waiver, whens = book.waivers.placed[number]
        if all(meets(labels, when) for when in whens):
            ids = waiver.ids or []
            whom = f" for {', '.join(ids[:_IDS_SHOWN])}{' and more' * (len(ids) > _IDS_SHOWN)}"
            start = f" from {waiver.start}" if waiver.start else ""
            yield (
                "waiver",
                f"{place}{whom * bool(ids)}{start} until {waiver.until}: {waiver.reason}",
            )


def _layer(level: int) -> str:
    return f"overrides[{level - 1}]." if level else ""
