"""Says in words which rule a path gets, and why."""

from collections.abc import Iterator, Mapping

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.rules.book import Rulebook
from pipeline.rules.files import RulesSource, load_rules
from pipeline.rules.options import Tolerance
from pipeline.rules.ruleset import Match, Rule, Ruleset


def explain(rules: RulesSource, path: str, labels: Mapping[str, str]) -> list[tuple[str, str]]:
    """Headings with what stands under each."""
    if not path.startswith("/"):
        raise UsageError(f"a path starts with /; did you mean {pointers.from_dots(path)}?")
    book = Rulebook(load_rules(rules, None))
    ruleset = book.ruleset(book.layers_for(tuple(labels.items())))
    patterns = book.matching(path)
    rule, ranked = ruleset.rule(patterns), ruleset.ranked(patterns)
    ignoring = [
        f"{_layer(layer.level)}ignore_fields {pattern}"
        for layer in ruleset.layers
        for pattern in patterns
        if pattern in layer.ignored
    ]
    return [
        ("path", path),
        *(("override", f"overrides[{layer.override}] applies") for layer in ruleset.layers[1:]),
        *_arrays_above(path, book, ruleset),
        ("ignored", f"yes, by {', '.join(ignoring)}; it gets no row" if ignoring else "no"),
        *_entries(ranked, rule),
        *([] if rule.ignored else _effect(rule)),
    ]


def _arrays_above(path: str, book: Rulebook, ruleset: Ruleset) -> Iterator[tuple[str, str]]:
    segments = path.split("/")
    for length in range(2, len(segments) + 1):
        prefix = "/".join(segments[:length])
        if naming := ruleset.naming(book.matcher.arrays.matching(prefix)):
            name = "own value" if naming.key is None else f"member {naming.key}"
            yield "array", f"the elements of {prefix} are named by their {name}"


def _entries(ranked: list[Match[Tolerance]], rule: Rule) -> Iterator[tuple[str, str]]:
    if not ranked:
        yield "wins", "no entry of tolerances matches"
    for match in ranked:
        options = match.entry.model_dump(exclude={"field"}, exclude_none=True)
        unit_last = sorted(options, key=lambda name: name == "unit")
        settings = ", ".join(f"{name} {options[name]}" for name in unit_last)
        entry = (
            f"{_layer(match.layer)}tolerances[{match.position}] {match.entry.field} ({settings})"
        )
        if rule.ignored:
            yield "loses", f"{entry}: ignoring beats everything"
        elif match is ranked[0]:
            yield "wins", entry
        else:
            yield "loses", f"{entry}: {_why_it_lost(match, ranked[0])}"


def _why_it_lost(loser: Match[Tolerance], winner: Match[Tolerance]) -> str:
    if loser.specificity[0] < winner.specificity[0]:
        return "it has fewer literal segments"
    return "it ends in /*" if loser.specificity < winner.specificity else "it comes earlier"


def _effect(rule: Rule) -> Iterator[tuple[str, str]]:
    yield from (check.explain() for check in rule.checks if check)
    yield "unit", rule.unit or "none"


def _layer(level: int) -> str:
    return f"overrides[{level - 1}]." if level else ""
