"""Reshapes the pairs of a batch to which a rule may apply, and leaves the text of the others."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Flags, encode_objects
from pipeline.base.arrays.json_columns import as_json
from pipeline.base.errors import RecordError
from pipeline.base.json_text import parsed, too_deep
from pipeline.base.patterns import REGEX
from pipeline.base.vocabulary import GAP
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.batch_size import require_room
from pipeline.engine.reshape.cells import with_typed_cells
from pipeline.engine.reshape.documents import SameKeysError, reshape_contents
from pipeline.engine.reshape.guards import MOVES_A_GUARDED_PATH, GuardedPaths
from pipeline.engine.reshape.pairing import Partners
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effect, EntryOf, Outcome, chosen_and_applied
from pipeline.rules.path_rules import PathRules
from pipeline.rules.ruleset import Ruleset
from pipeline.rules.values import Listed

_WITH_GAPS = msgspec.json.Encoder(enc_hook=lambda _: msgspec.Raw(GAP))
_PLAIN_KEY = re.compile(r"(?!\d+$)[\w.:-]+", re.ASCII)
_MOST_SIGNS = 100
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Reshaped:
    target: pa.Array
    observed: pa.Array
    has_changed: bool = False
    """If so, the targets are a dictionary of text, and the observed documents are text."""
    faults: dict[int, RecordError] = field(default_factory=dict)
    """The pairs that are rejects. Both their sides are empty."""
    emptied: Sequence[int] = ()
    """The pairs whose observed documents had members, but only nulls that count as absent."""
    effects: Sequence[Effect] = ()


def reshape(pairs: pa.Table, rules: BatchRules) -> Reshaped:
    target, observed = with_typed_cells(pairs, rules)
    as_they_are = Reshaped(_in_one_piece(target), _in_one_piece(observed))
    options, examples = rules.by_reshaping_options()
    signs = [set(_signs(ruleset)) for ruleset in examples]
    if not any(signs):
        return as_they_are
    if pa.types.is_dictionary(target.type):
        targets, of_pair = as_they_are.target.dictionary, as_they_are.target.indices.to_numpy()
    else:
        targets, of_pair = as_json(target), np.arange(len(pairs))
    observed, any_sign = as_json(observed), set[str]().union(*signs)
    has_a_sign = _show(any_sign, targets).take(of_pair) | _show(any_sign, observed)
    wanted = np.flatnonzero(has_a_sign & np.take(list(map(bool, signs)), options))
    if not len(wanted):
        return as_they_are
    # Pairs with the same options and the same target come in a row, so each is worked out once.
    work = sorted(
        zip(*(one.tolist() for one in (options[wanted], of_pair[wanted], wanted)), strict=True)
    )
    texts = targets.to_pylist()
    return _reshape(
        work, examples, rules.book, [texts[n] for n in of_pair.tolist()], observed.to_pylist()
    )


def _in_one_piece(side: pa.ChunkedArray) -> pa.Array:
    return side.chunk(0) if side.num_chunks == 1 else side.combine_chunks()


def _signs(ruleset: Ruleset) -> Iterator[str]:
    """Yields regular expressions. Unless a pair's text matches one, no rule can change it."""
    file = ruleset.of_the_file if ruleset.guards_against_own_paths else ruleset
    if ruleset.naming_options() != file.naming_options():
        yield r"\["  # an array, whose guarded paths the record could move
    if ruleset.null_is_absent or file.null_is_absent:
        yield r":\s*null"
    if any(layer.key_rewrites for layer in ruleset.layers):
        yield ":"
    if any(layer.opens_strings for layer in ruleset.layers):
        yield r'"(?: |\\[nrt])*[\[{]'  # a string that starts with a bracket
    for entry in (entry for layer in ruleset.layers for entry in layer.options.arrays):
        if entry.lone:
            yield _before_the_value(entry.field) + r"[^\s\[\]n]"  # neither an array nor null
        if entry.unordered:
            scalars = r'(?:"(?:[^"\\]|\\.)*"|[^"\[\]{])*'
            yield _before_the_value(entry.field) + rf"\[{scalars}[\[{{]"  # a container in an array


def _before_the_value(pattern: str) -> str:
    key = pattern.rpartition("/")[2]
    is_a_key = _PLAIN_KEY.fullmatch(key) and not pattern.startswith(REGEX)
    return rf'"{key}"\s*:\s*' if is_a_key else r"[:,\[]\s*"


def _show(signs: set[str], texts: pa.Array) -> Flags:
    """Returns which texts match a sign, or could hide one by writing ASCII as an escape."""
    any_of_them = "|".join([*signs, r"\\u00[0-7]"]) if len(signs) <= _MOST_SIGNS else ""
    return pl.Series(texts.view(pa.large_string())).str.contains(any_of_them).to_numpy()


def _reshape(
    work: list[tuple[int, int, int]],
    rulesets: list[Ruleset],
    book: Rulebook,
    targets: list[bytes],
    observed: list[bytes],
) -> Reshaped:
    """`work` has the ruleset and the target of each pair to reshape, and then the pair."""
    faults: dict[int, RecordError] = {}
    emptied, effects, size = [], list[Effect](), 0
    for number, of_ruleset in groupby(work, itemgetter(0)):
        reshaper = _Reshaper(book, rulesets[number])
        for _, of_target in groupby(of_ruleset, itemgetter(1)):
            pairs = [pair for _, _, pair in of_target]
            try:
                target, partners = reshaper.target(targets[pairs[0]])
            except RecordError as fault:
                faults |= dict.fromkeys(pairs, fault.bare())
                continue
            size += len(target)
            for pair in pairs:
                try:
                    text = reshaper.observed(observed[pair], partners)
                except RecordError as fault:
                    faults[pair] = fault.bare()
                    continue
                if text == b"{}" and b":" in observed[pair]:
                    emptied.append(pair)
                targets[pair], observed[pair] = target, text
                require_room(size := size + len(text), _MOST_BYTES, len(observed))
        effects += reshaper.effects()
    for pair in faults:
        targets[pair] = observed[pair] = b"{}"
    of_pair, distinct = encode_objects(targets)
    return Reshaped(
        target=pa.DictionaryArray.from_arrays(of_pair, pa.array(distinct, pa.large_binary())),
        observed=pa.array(observed, pa.large_binary()),
        has_changed=True,
        faults=faults,
        emptied=emptied,
        effects=effects,
    )


class _Reshaper:
    """Takes documents from text to text, under one ruleset. Raises `RecordError` for a reject.

    Where a record's own options could move a guarded path, it makes a second version of each
    document, by the file's options alone, to lay beside the first.
    """

    def __init__(self, book: Rulebook, ruleset: Ruleset) -> None:
        self._guarded = GuardedPaths(book, ruleset) if ruleset.guards_against_own_paths else None
        self._roots = self._guarded.roots if self._guarded else [PathRules.of_root(book, ruleset)]
        self._opened = [Counter[str]() for _ in self._roots]

    def effects(self) -> Iterator[Effect]:
        for pattern, count in self._opened[0].items():
            yield Effect(EntryOf(Listed.JSON, pattern), Outcome.APPLIED, count)
        for keys in self._roots[0].all_new_keys:
            for rewrite, changed in keys.changed_by.items():
                yield from chosen_and_applied(rewrite, len(keys), changed)

    def target(self, text: bytes) -> tuple[bytes, list[Partners]]:
        with _faults_of("the target document"):
            versions = self._versions(text)
            return self._text(versions), list(map(Partners, versions, self._roots))

    def observed(self, text: bytes, partners: list[Partners]) -> bytes:
        with _faults_of("the observed document"):
            versions = self._versions(text)
            for target, document in zip(partners, versions, strict=True):
                target.pair_with(document)
            return self._text(versions)

    def _versions(self, text: bytes) -> list[Any]:
        versions = []
        for root, opened in zip(self._roots, self._opened, strict=True):
            versions.append(document := parsed(text))
            if root.changes_below:
                reshape_contents(document, root, opened)
        return versions

    def _text(self, versions: list[Any]) -> bytes:
        if self._guarded and self._guarded.are_moved(*versions):
            raise MOVES_A_GUARDED_PATH.bare()
        return _WITH_GAPS.encode(versions[0])


@contextmanager
def _faults_of(document: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise too_deep(document) from None
    except SameKeysError:
        cause = f"rewrites make two keys of one object the same in {document}"
        raise RecordError("invalid_record", cause) from None
