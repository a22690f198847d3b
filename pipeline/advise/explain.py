"""`twindiff explain`: says in words which rule a path gets, and why."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.report.tables import MASK
from pipeline.rules import RulesSource
from pipeline.rules.book import Rulebook
from pipeline.rules.conditions.one_of import OneOf
from pipeline.rules.files import load_rules
from pipeline.rules.layers import Layer, RankedEntry
from pipeline.rules.meanings import VALUE_KINDS
from pipeline.rules.options import ArrayNaming, Expectation, Tolerance
from pipeline.rules.ruleset import PathMatches, Rule, Ruleset
from pipeline.rules.spellings import Rewrite
from pipeline.rules.values import MEMBERS, PatternList, as_json, labels_match
from pipeline.rules.waivers import from_bitset
from pipeline.secrets.secrecy import Secrecy
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_list
from pipeline.syntax import pointers
from pipeline.syntax.patterns import Place

_Line = tuple[str, str]  # A heading and its text.
_MAX_IDS_SHOWN = 5


def explain(rules: RulesSource, path: str, labels: Mapping[str, str]) -> list[_Line]:
    if not path.startswith("/"):
        raise UsageError(f"a path starts with /; did you mean {pointers.from_dots(path)}?")
    book = Rulebook(load_rules(rules, None))
    ruleset = book.ruleset(book.overrides_for(tuple(labels.items())))
    place = book.place(ruleset, path)
    found = book.find(place)
    rule = ruleset.rule(found)
    expectations = [] if rule.ignored else ruleset.expectations(found)
    key_rewrites = book.rewrites_of_keys(ruleset, book.place(ruleset, path.rpartition("/")[0]))
    lists = [name for name in PatternList if name not in (PatternList.IGNORED, PatternList.SECRET)]
    return [
        ("path", path),
        *(("override", f"overrides[{layer.level - 1}] applies") for layer in ruleset.layers[1:]),
        *_describe_arrays(path, book, ruleset),
        *(("key", _describe_rewrite(match, book.secrecy)) for match in key_rewrites),
        ("ignored", _describe_ignored(found, ruleset)),
        *(("listed", item) for name in lists for item in _list_matches(name, found, ruleset)),
        *(("secret", why) for why in _why_secret(place, found, book)),
        *([] if rule.ignored else _describe_spellings(found, ruleset, rule, book.secrecy)),
        *_describe_ranking(expectations),
        *_describe_tolerances(ruleset.tolerances(found.here), rule),
        *([] if rule.ignored else _describe_effect(rule)),
        *([] if rule.ignored else _describe_waivers(book, path, found, labels)),
    ]


def _describe_ignored(found: PathMatches, ruleset: Ruleset) -> str:
    if patterns := ruleset.ignore_patterns(found):
        origins = ", ".join(_with_origins(PatternList.IGNORED, patterns, ruleset.layers))
        return f"yes, by {origins}; it gets no row"
    if overruled := ", ".join(_list_matches(PatternList.IGNORED, found, ruleset)):
        return f"no: {overruled} yields to a more literal expectation or critical field"
    return "no"


def _list_matches(name: PatternList, found: PathMatches, ruleset: Ruleset) -> Iterator[str]:
    patterns = [listing for listed, listing in ruleset.list_matches(found) if listed == name]
    return _with_origins(name, patterns, ruleset.layers)


def _why_secret(place: Place, found: PathMatches, book: Rulebook) -> Iterator[str]:
    written = book.rules.secret_fields_among(found.secrets.any_value)
    yield from _with_origins(PatternList.SECRET, list(written), book.layers)
    for key in found.secrets.names:
        yield f"{key} is named like a secret; to show its values, list the path in not_secret"
    if book.secrecy.is_exempt(place.path) and not found.secrets.any_value:
        yield "no, by not_secret"


def _with_origins(
    name: PatternList, listed: Sequence[str], layers: Sequence[Layer]
) -> Iterator[str]:
    patterns = dict.fromkeys(listed)
    for layer in layers:
        in_layer = (pattern for pattern in patterns if name in layer.lists.get(pattern, ()))
        yield from (f"{_layer_prefix(layer.level)}{name} {pattern}" for pattern in in_layer)


def _describe_arrays(path: str, book: Rulebook, ruleset: Ruleset) -> Iterator[_Line]:
    segments = path.split("/")
    for length in range(2, len(segments) + 1):
        array = book.place(ruleset, "/".join(segments[:length]))
        if entry := ruleset.array_entry(book.matcher.arrays.matching_at(array)):
            yield from (("array", line) for line in _describe_array(array.path, entry))


def _describe_array(path: str, entry: ArrayNaming) -> Iterator[str]:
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


def _describe_rewrite(
    match: RankedEntry[Rewrite], secrecy: Secrecy, *, is_secret: bool = False
) -> str:
    entry = match.entry
    is_secret = is_secret or secrecy.reveals_secret(entry.field, [entry.match, entry.to])
    how = f"{entry.match} becomes {entry.to}" if entry.to else f"{entry.match} is taken out"
    return f"{_origin('rewrites', match)}: {MASK if is_secret else how}"


def _describe_spellings(
    found: PathMatches, ruleset: Ruleset, rule: Rule, secrecy: Secrecy
) -> Iterator[_Line]:
    """Describes the rewrites, `compare_as` and default of a path, with any secret masked."""
    spelling = ruleset.spelling(found.here)
    if rule.condition and not (rule.otherwise or isinstance(rule.condition, OneOf)):
        spelling = rule.spelling
    for match in ruleset.rewrites(found.here) if spelling.rewrites else ():
        yield "rewrite", _describe_rewrite(match, secrecy, is_secret=bool(rule.hides))
    for best in ruleset.readings(found.here)[:1] if spelling.compare_as else ():
        example = VALUE_KINDS[best.entry.kind].example
        yield "read as", f"{best.entry.kind} ({example}), by {_origin('compare_as', best)}"
    for default in ruleset.defaults(found.here)[:1] if (rule.otherwise or rule).default else ():
        is_secret = rule.hides or secrecy.reveals_secret(
            default.entry.field, [str(default.entry.value)]
        )
        value = MASK if is_secret else as_json(default.entry.value)
        yield "default", f"{value} for a side that lacks it, by {_origin('defaults', default)}"


def _describe_tolerances(ranked: Sequence[RankedEntry[Tolerance]], rule: Rule) -> Iterator[_Line]:
    if rule.ignored or (rule.otherwise or rule).condition:
        winner = "the path is ignored" if rule.ignored else "the expectation takes its place"
        yield from (("loses", f"{_describe_entry(match)}: {winner}") for match in ranked)
    else:
        yield from _describe_ranking(ranked)
    if not ranked and not rule.condition:
        yield "wins", "no entry of tolerances matches"


def _describe_ranking(ranked: Sequence[RankedEntry[Any]]) -> Iterator[_Line]:
    for match in ranked:
        # A file's expectations for one field were merged into equal entries, so all of them win.
        is_merged = isinstance(match.entry, Expectation) and match.entry == ranked[0].entry
        if match is ranked[0] or is_merged:
            yield "wins", _describe_entry(match)
        else:
            yield "loses", f"{_describe_entry(match)}: {_why_it_lost(match, ranked[0])}"


def _describe_entry(match: RankedEntry[Any]) -> str:
    """Names an entry with its settings. `_describe_effect` gives those of an expectation."""
    if isinstance(match.entry, Expectation):
        return _origin("expect", match)
    options = match.entry.model_dump(exclude={"field"}, exclude_none=True)
    unit_last = sorted(options, key=lambda name: name == "unit")
    settings = ", ".join(f"{name} {options[name]}" for name in unit_last)
    return f"{_origin('tolerances', match)} ({settings})"


def _why_it_lost(loser: RankedEntry[Any], winner: RankedEntry[Any]) -> str:
    if loser.specificity[0] < winner.specificity[0]:
        return "it has fewer literal segments"
    return "it ends in /*" if loser.specificity < winner.specificity else "it comes earlier"


def _describe_effect(rule: Rule) -> Iterator[_Line]:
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


def _describe_waivers(
    book: Rulebook, path: str, found: PathMatches, labels: Mapping[str, str]
) -> Iterator[_Line]:
    for index in from_bitset(book.waivers.matching_path(found.here) | book.waivers.pinned_at(path)):
        origin, waiver, whens = book.waivers.entries[index]
        if all(labels_match(labels, when) for when in whens):
            terms = {
                "for": format_list(waiver.ids or (), _MAX_IDS_SHOWN),
                "from": waiver.start,
                "until": waiver.until,
                "while it is": "as pinned" if waiver.is_pinned else None,
            }
            given = "".join(f" {word} {term}" for word, term in terms.items() if term)
            yield "waiver", f"{origin}{given}: {waiver.reason}"


def _origin(option: str, match: RankedEntry[Any]) -> str:
    """Says where an entry stands in the rules, as in `overrides[0].tolerances[1] /bar`."""
    return f"{_layer_prefix(match.layer)}{option}[{match.position}] {match.entry.field}"


def _layer_prefix(level: int) -> str:
    return f"overrides[{level - 1}]." if level else ""
