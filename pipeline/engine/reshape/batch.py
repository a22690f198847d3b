"""Reshapes the pairs of a batch to which a rule may apply, and leaves the text of the others."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Bools, encode_objects
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.columns import side_to_json
from pipeline.engine.frames import GAP, check_size
from pipeline.engine.reshape.cells import with_typed_cells
from pipeline.engine.reshape.documents import (
    CONTAINERS,
    GAP_ELEMENT,
    ElementPairer,
    KeyCollisionError,
    reshape_contents,
)
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, OptionEntry, Outcome, chosen_and_applied
from pipeline.rules.path_rules import PathRules
from pipeline.rules.ruleset import Ruleset
from pipeline.rules.values import PatternList
from pipeline.support.errors import RecordError
from pipeline.syntax.json_text import encode, parse_lossless, too_deep_error
from pipeline.syntax.patterns import REGEX_PREFIX, literal_keys, strip_repeats
from pipeline.syntax.values import MAX_DEPTH, canonical_string

_WITH_GAPS = msgspec.json.Encoder(enc_hook=lambda _: msgspec.Raw(GAP))
_PLAIN_KEY = re.compile(r"(?!\d+$)[\w.:-]+", re.ASCII)
_MAX_TRIGGERS = 100
_MAX_BYTES = 64 << 20
_MOVES_A_GUARDED_PATH = RecordError(
    "invalid_rules",
    "the record's own arrays, null_is_absent or case_insensitive_strings would move a path that"
    " expect, critical_fields, forbid_unexpected or secret_fields matches; set that option in the"
    " rules file",
)


@dataclass(frozen=True)
class ReshapedBatch:
    target: pa.Array
    observed: pa.Array
    has_changed: bool = False
    """If true, the targets are a dictionary of text, and the observed documents are text."""
    errors: dict[int, RecordError] = field(default_factory=dict)
    """The pairs that are rejects. Both their sides are empty."""
    emptied: Sequence[int] = ()
    """The pairs whose observed documents had members, but only nulls that count as absent."""
    effects: Sequence[Effect] = ()


def reshape(pairs: pa.Table, rules: BatchRules) -> ReshapedBatch:
    target, observed = with_typed_cells(pairs, rules)
    unchanged = ReshapedBatch(_single_chunk(target), _single_chunk(observed))
    options, examples = rules.by_reshaping_options()
    triggers = [set(_trigger_regexes(ruleset)) for ruleset in examples]
    if not any(triggers):
        return unchanged
    if pa.types.is_dictionary(target.type):
        targets, target_id = unchanged.target.dictionary, unchanged.target.indices.to_numpy()
    else:
        targets, target_id = side_to_json(target), np.arange(len(pairs))
    observed, all_triggers = side_to_json(observed), set[str]().union(*triggers)
    in_target = _match_triggers(all_triggers, targets).take(target_id)
    is_triggered = in_target | _match_triggers(all_triggers, observed)
    wanted = np.flatnonzero(is_triggered & np.take(list(map(bool, triggers)), options))
    if not len(wanted):
        return unchanged
    # Pairs with the same options and the same target are adjacent, so that target is reshaped once.
    keys = options[wanted], target_id[wanted], wanted
    work = sorted(zip(*(key.tolist() for key in keys), strict=True))
    texts = targets.to_pylist()
    target_texts = [texts[n] for n in target_id.tolist()]
    return _reshape_pairs(work, examples, rules.book, target_texts, observed.to_pylist())


def _single_chunk(side: pa.ChunkedArray) -> pa.Array:
    return side.chunk(0) if side.num_chunks == 1 else side.combine_chunks()


def _trigger_regexes(ruleset: Ruleset) -> Iterator[str]:
    """Yields regular expressions, one of which a pair's text must match for a rule to change it."""
    file = ruleset.file_ruleset if ruleset.may_evade_guards else ruleset
    if ruleset.naming_options() != file.naming_options():
        yield r"\["  # an array, whose guarded paths the record could move
    if ruleset.null_is_absent or file.null_is_absent:
        yield r":\s*null"
    if any(layer.key_rewrites for layer in ruleset.layers):
        yield ":"
    if any(layer.has_json_strings for layer in ruleset.layers):
        yield r'"(?: |\\[nrt])*[\[{]'  # a string that starts with a bracket
    for entry in (entry for layer in ruleset.layers for entry in layer.options.arrays):
        if entry.lone:
            yield _before_value(entry.field) + r"[^\s\[\]n]"  # neither an array nor null
        if entry.unordered:
            scalars = r'(?:"(?:[^"\\]|\\.)*"|[^"\[\]{])*'
            yield _before_value(entry.field) + rf"\[{scalars}[\[{{]"  # a container in an array


def _before_value(pattern: str) -> str:
    key = pattern.rpartition("/")[2]
    is_a_key = _PLAIN_KEY.fullmatch(key) and not pattern.startswith(REGEX_PREFIX)
    return rf'"{key}"\s*:\s*' if is_a_key else r"[:,\[]\s*"


def _match_triggers(triggers: set[str], texts: pa.Array) -> Bools:
    """Returns which texts match a trigger, or could hide one by writing ASCII as an escape."""
    any_of_them = "|".join([*triggers, r"\\u00[0-7]"]) if len(triggers) <= _MAX_TRIGGERS else ""
    return pl.Series(texts.view(pa.large_string())).str.contains(any_of_them).to_numpy()


def _reshape_pairs(
    work: list[tuple[int, int, int]],
    rulesets: list[Ruleset],
    book: Rulebook,
    targets: list[bytes],
    observed: list[bytes],
) -> ReshapedBatch:
    """Reshapes the pairs in `work`, which has the numbers of a ruleset, a target and a pair."""
    errors: dict[int, RecordError] = {}
    emptied, effects, size = [], list[Effect](), 0
    for number, of_ruleset in groupby(work, itemgetter(0)):
        reshaper = _Reshaper(book, rulesets[number])
        for _, of_target in groupby(of_ruleset, itemgetter(1)):
            pairs = [pair for _, _, pair in of_target]
            try:
                target, pairers = reshaper.reshape_target(targets[pairs[0]])
            except RecordError as error:
                errors |= dict.fromkeys(pairs, error.without_traceback())
                continue
            size += len(target)
            for pair in pairs:
                try:
                    text = reshaper.reshape_observed(observed[pair], pairers)
                except RecordError as error:
                    errors[pair] = error.without_traceback()
                    continue
                if text == b"{}" and b":" in observed[pair]:
                    emptied.append(pair)
                targets[pair], observed[pair] = target, text
                check_size(size := size + len(text), _MAX_BYTES, len(observed))
        effects += reshaper.effects()
    for pair in errors:
        targets[pair] = observed[pair] = b"{}"
    target_id, distinct = encode_objects(targets)
    return ReshapedBatch(
        target=pa.DictionaryArray.from_arrays(target_id, pa.array(distinct, pa.large_binary())),
        observed=pa.array(observed, pa.large_binary()),
        has_changed=True,
        errors=errors,
        emptied=emptied,
        effects=effects,
    )


class _Reshaper:
    """Reshapes documents from text to text, under one ruleset. Raises `RecordError` for a reject.

    Where a record's own options could move a guarded path, it makes a second version of each
    document, by the file's options alone, and compares the two.
    """

    def __init__(self, book: Rulebook, ruleset: Ruleset) -> None:
        self._guarded = _GuardedPaths(book, ruleset) if ruleset.may_evade_guards else None
        self._roots = self._guarded.roots if self._guarded else [PathRules.of_root(book, ruleset)]
        self._parse_counts = [Counter[str]() for _ in self._roots]

    def effects(self) -> Iterator[Effect]:
        for pattern, count in self._parse_counts[0].items():
            yield Effect(OptionEntry(PatternList.JSON, pattern), Outcome.APPLIED, count)
        for keys in self._roots[0].all_new_keys:
            for rewrite, changed in keys.changed_by.items():
                yield from chosen_and_applied(rewrite, len(keys), changed)

    def reshape_target(self, text: bytes) -> tuple[bytes, list[ElementPairer]]:
        with _errors_as_rejects("the target document"):
            versions = self._make_versions(text)
            return self._encode(versions), list(map(ElementPairer, versions, self._roots))

    def reshape_observed(self, text: bytes, pairers: list[ElementPairer]) -> bytes:
        with _errors_as_rejects("the observed document"):
            versions = self._make_versions(text)
            for pairer, document in zip(pairers, versions, strict=True):
                pairer.pair_with(document)
            return self._encode(versions)

    def _make_versions(self, text: bytes) -> list[Any]:
        versions = []
        for root, parse_counts in zip(self._roots, self._parse_counts, strict=True):
            versions.append(document := parse_lossless(text))
            if root.changes_below:
                reshape_contents(document, root, parse_counts)
        return versions

    def _encode(self, versions: list[Any]) -> bytes:
        if self._guarded and self._guarded.are_moved(*versions):
            raise _MOVES_A_GUARDED_PATH.without_traceback()
        return _WITH_GAPS.encode(versions[0])


@contextmanager
def _errors_as_rejects(document: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise too_deep_error(document) from None
    except KeyCollisionError:
        cause = f"rewrites make two keys of one object the same in {document}"
        raise RecordError("invalid_record", cause) from None


class _Guards(NamedTuple):
    """The patterns that guard one path, by the type of value there."""

    of_a_container: set[str]
    of_a_string: set[str]
    of_another_scalar: set[str]
    may_have_more_below: bool
    is_required: bool


class _Guarded(NamedTuple):
    outline: object
    """Everything that the row at the value's path could depend on."""
    patterns: set[str]
    is_required: bool


@dataclass(frozen=True)
class _SegmentSet:
    """The case-folded segments on which a guard may depend: its own keys, indexes and numbers."""

    keys: set[str]

    def __contains__(self, segment: Any) -> bool:
        is_a_number = segment.isdigit() or segment.startswith("~#")
        return is_a_number or segment in self.keys or strip_repeats(segment) in self.keys


class _GuardedPaths:
    """Finds the records whose own options move a path that the rules file guards.

    With `critical_fields: [/valves/0/open]`, a record that keyed `/valves` by `id` would have no
    such path.
    """

    def __init__(self, book: Rulebook, ruleset: Ruleset) -> None:
        rulesets = ruleset, ruleset.file_ruleset
        self.roots = [PathRules.of_root(book, one, _guarded_segments(book)) for one in rulesets]
        self._guards_at = cache(_guards_at)

    def are_moved(self, by_the_record: Any, by_the_file: Any) -> bool:
        """Compares a document's two versions. Filling a required path also counts as a move."""
        after = dict(self._walk(by_the_record, self.roots[0], ""))
        for path, old in self._walk(by_the_file, self.roots[1], ""):
            new = after.pop(path, None)
            if not new or new.outline != old.outline or not new.patterns >= old.patterns:
                return True
        return any(new.is_required for new in after.values())

    def _walk(self, container: Any, at: PathRules, path: str) -> Iterator[tuple[str, _Guarded]]:
        for segment, child, below in at.children(container):
            guards = self._guards_at(below)
            if type(child) in CONTAINERS:
                if patterns := guards.of_a_container:
                    is_ordered = bool(below.entry and below.entry.ordered)
                    outline = "object" if type(child) is dict else ("array", is_ordered)
                    yield f"{path}/{segment}", _Guarded(outline, patterns, guards.is_required)
                if patterns or guards.may_have_more_below:
                    yield from self._walk(child, below, f"{path}/{segment}")
                continue
            patterns = guards.of_a_string if type(child) is str else guards.of_another_scalar
            if patterns and child is not GAP_ELEMENT:
                yield f"{path}/{segment}", _Guarded(encode(child), patterns, guards.is_required)


@lru_cache(maxsize=1)
def _guarded_segments(book: Rulebook) -> Container[str] | None:
    patterns = {*book.guard_patterns.patterns, *book.secrecy.patterns, *book.secrecy.corrections}
    if any(pattern.startswith(REGEX_PREFIX) for pattern in patterns):
        return None
    return _SegmentSet(
        {canonical_string(key, True) for one in patterns for key in literal_keys(one)}
    )


def _guards_at(at: PathRules) -> _Guards:
    book, ruleset, place = at.book, at.ruleset.file_ruleset, at.place
    found = book.find(place)
    patterns = ruleset.guards(found)
    # A required member that is absent has no path, so its parent stands in for it.
    as_a_parent = (entry.field for entry in ruleset.member_expectations(found.as_parent))
    spellings = (place._replace(path=path, also=()) for path in (place.path, *place.also))
    has_more = any(
        book.guard_patterns.may_match_below(one)
        or book.guard_patterns.may_match_below(one._replace(path=strip_repeats(one.path)))
        or book.secrecy.could_match_below(one)
        for one in spellings
    )
    return _Guards(
        of_a_container=patterns.union(as_a_parent),
        of_a_string=patterns.union(found.secrets.strings),
        of_another_scalar=patterns,
        may_have_more_below=has_more and place.path.count("/") < MAX_DEPTH,
        is_required=ruleset.rule(found).is_required,
    )
