"""Says in words which rule a path gets, and why."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.report.tables import MASK
from pipeline.rules import RulesSource
from pipeline.rules.book import Rulebook, load_rules
from pipeline.rules.conditions.one_of import OneOf
from pipeline.rules.layers import Layer, Match
from pipeline.rules.meanings import KINDS
from pipeline.rules.options import ArrayNaming, Expectation, Tolerance
from pipeline.rules.ruleset import Found, Rule, Ruleset
from pipeline.rules.spellings import Rewrite
from pipeline.rules.values import MEMBERS, Listed, as_json, meets
from pipeline.rules.waivers import members
from pipeline.secrets.secrecy import Secrecy
from pipeline.support.errors import UsageError
from pipeline.support.formatting import some_of
from pipeline.syntax import pointers
from pipeline.syntax.patterns import Place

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
    expectations = [] if rule.ignored else ruleset.expectations(found)
    return [
        ("path", path),
        *(("override", f"overrides[{layer.level - 1}] applies") for layer in ruleset.layers[1:]),
        *_arrays_above(path, book, ruleset),
        *(
            ("key", _about_a_rewrite(match, book.secrecy))
            for match in book.rewrites_of_keys(
                ruleset, book.place(ruleset, path.rpartition("/")[0])
            )
        ),
        ("ignored", _ignored(found, ruleset)),
        *(
            ("listed", listing)
            for name in Listed
            if name not in (Listed.IGNORED, Listed.SECRET)
            for listing in _listings(name, found, ruleset)
        ),
        *(("secret", why) for why in _why_secret(place, found, book)),
        *([] if rule.ignored else _spellings(found, ruleset, rule, book.secrecy)),
        *_contest(expectations),
        *_tolerances(ruleset.tolerances(found.here), rule),
        *([] if rule.ignored else [*_effect(rule), *_waivers(book, path, found, labels)]),
    ]


def _ignored(found: Found, ruleset: Ruleset) -> str:
    if holding := ruleset.ignoring(found):
        return (
            f"yes, by {', '.join(_placed(Listed.IGNORED, holding, ruleset.layers))}; it gets no row"
        )
    if yielding := ", ".join(_listings(Listed.IGNORED, found, ruleset)):
        return f"no: {yielding} yields to a more literal expectation or critical field"
    return "no"


def _listings(name: Listed, found: Found, ruleset: Ruleset) -> Iterator[str]:
    patterns = [listing for listed, listing in ruleset.listings(found) if listed == name]
    return _placed(name, patterns, ruleset.layers)


def _why_secret(place: Place, found: Found, book: Rulebook) -> Iterator[str]:
    written = book.rules.secret_fields_among(found.secrets.any_value)
    yield from _placed(Listed.SECRET, list(written), book.layers)
    for key in found.secrets.names:
        yield f"{key} is named like a secret; to show its values, list the path in not_secret"
    if book.secrecy.shows(place.path) and not found.secrets.any_value:
        yield "no, by not_secret"


def _placed(name: Listed, listed: Sequence[str], layers: Sequence[Layer]) -> Iterator[str]:
    patterns = dict.fromkeys(listed)
    for layer in layers:
        in_layer = (pattern for pattern in patterns if name in layer.lists.get(pattern, ()))
        yield from (f"{_layer(layer.level)}{name} {pattern}" for pattern in in_layer)


def _arrays_above(path: str, book: Rulebook, ruleset: Ruleset) -> Iterator[tuple[str, str]]:
    segments = path.split("/")
    for length in range(2, len(segments) + 1):
        array = book.place(ruleset, "/".join(segments[:length]))
        if entry := ruleset.array_entry(book.matcher.arrays.matching_at(array)):
            yield from (("array", line) for line in _about_an_array(array.path, entry))


def _about_an_array(path: str, entry: ArrayNaming) -> Iterator[str]:
    if entry.lone:
        yield f"a value at {path} that is no array is an array of one"
    if entry.gives_names:
        name = f"member {' and '.join(entry.members)}" if entry.members else "own value"
        merged = ", and merged by it in layers" if entry.merge else ""
        yield f"the elements of {path} are named by their {name}{merged}"
    if entry.unordered:
        yield "objects and arrays in it meet an equal one, or else the next in order"
    if entry.ordered:
        yield f"another order is a deviation at {path}"


def _about_a_rewrite(match: Match[Rewrite], secrecy: Secrecy, *, is_secret: bool = False) -> str:
    entry = match.entry
    is_secret = is_secret or secrecy.tells(entry.field, [entry.match, entry.to])
    how = f"{entry.match} becomes {entry.to}" if entry.to else f"{entry.match} is taken out"
    return f"{_place('rewrites', match)}: {MASK if is_secret else how}"


def _spellings(
    found: Found, ruleset: Ruleset, rule: Rule, secrecy: Secrecy
) -> Iterator[tuple[str, str]]:
    """Says nothing of what may tell a secret."""
    spelling = ruleset.spelling(found.here)
    if rule.condition and not (rule.otherwise or isinstance(rule.condition, OneOf)):
        spelling = rule.spelling
    for match in ruleset.rewrites(found.here) if spelling.rewrites else ():
        yield "rewrite", _about_a_rewrite(match, secrecy, is_secret=bool(rule.hides))
    for best in ruleset.readings(found.here)[:1] if spelling.reading else ():
        example = KINDS[best.entry.kind].example
        yield "read as", f"{best.entry.kind} ({example}), by {_place('compare_as', best)}"
    for default in ruleset.defaults(found.here)[:1] if (rule.otherwise or rule).default else ():
        is_secret = rule.hides or secrecy.tells(default.entry.field, [str(default.entry.value)])
        value = MASK if is_secret else as_json(default.entry.value)
        yield "default", f"{value} for a side that lacks it, by {_place('defaults', default)}"


def _place(option: str, match: Match[Any]) -> str:
    return f"{_layer(match.layer)}{option}[{match.position}] {match.entry.field}"


def _tolerances(ranked: Sequence[Match[Tolerance]], rule: Rule) -> Iterator[tuple[str, str]]:
    if rule.ignored or (rule.otherwise or rule).condition:
        winner = "the path is ignored" if rule.ignored else "the expectation takes its place"
        yield from (("loses", f"{_entry(match)}: {winner}") for match in ranked)
    else:
        yield from _contest(ranked)
    if not ranked and not rule.condition:
        yield "wins", "no entry of tolerances matches"


def _contest(ranked: Sequence[Match[Any]]) -> Iterator[tuple[str, str]]:
    for match in ranked:
        # One file's expectations with the same field have been made alike.
        is_joined = isinstance(match.entry, Expectation) and match.entry == ranked[0].entry
        if match is ranked[0] or is_joined:
            yield "wins", _entry(match)
        else:
            yield "loses", f"{_entry(match)}: {_why_it_lost(match, ranked[0])}"


def _entry(match: Match[Any]) -> str:
    """An expectation's members are left out, as the winner's are said in words below."""
    if isinstance(match.entry, Expectation):
        return _place("expect", match)
    options = match.entry.model_dump(exclude={"field"}, exclude_none=True)
    unit_last = sorted(options, key=lambda name: name == "unit")
    settings = ", ".join(f"{name} {options[name]}" for name in unit_last)
    return f"{_place('tolerances', match)} ({settings})"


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
    if rule.allow_unexpected:
        but = ", unless it is in an extra element" if rule.allow_unexpected == MEMBERS else ""
        yield "unexpected", f"no deviation{but}"
    if rule.severity != "major":
        yield "severity", rule.severity


def _waivers(
    book: Rulebook, path: str, found: Found, labels: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    for number in members(book.waivers.of_path(found.here) | book.waivers.pinned_at(path)):
        place, waiver, whens = book.waivers.placed[number]
        if all(meets(labels, when) for when in whens):
            terms = {
                "for": some_of(waiver.ids or (), _IDS_SHOWN),
                "from": waiver.start,
                "until": waiver.until,
                "while it is": "as pinned" if waiver.is_pinned else None,
            }
            given = "".join(f" {word} {term}" for word, term in terms.items() if term)
            yield "waiver", f"{place}{given}: {waiver.reason}"


def _layer(level: int) -> str:
    return f"overrides[{level - 1}]." if level else ""
