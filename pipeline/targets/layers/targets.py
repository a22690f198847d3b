"""Picks each device's layers, and makes one target of each distinct set of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Ints, encode_objects, encode_together, starts_of
from pipeline.engine.batch_rules import overrides_of
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.table import Demands
from pipeline.engine.frames import words
from pipeline.engine.judge.verdicts import REMOVED
from pipeline.read.files.units import BATCH_BYTES
from pipeline.read.files.walk import ID, Template
from pipeline.read.pairing.batch import SpillFile, read_batches
from pipeline.read.records import raw
from pipeline.rules.book import Overrides, Rulebook
from pipeline.rules.path_rules import PathRules
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import WHOLE, validated
from pipeline.targets.layers.files import Listing
from pipeline.targets.layers.merging import (
    EMPTY,
    Node,
    PatchError,
    flattened,
    is_too_deep,
    patched,
    sources_as_reshaped,
)
from pipeline.targets.source import TargetSource, TargetTally

FEED = "target"
"""The `target_source` of what a device's own target record sets."""

_NO_RECORD = b"{}"
_REMEMBERED_BYTES = 16 << 20
"""Of targets, as text. What is kept beside that takes several times as much."""

Files = tuple[int, ...]
"""Some layers in their order, by their rows in the stored table."""


class Recipe(NamedTuple):
    """All that a target is made of."""

    files: Files
    overrides: Overrides
    """They may say which arrays are merged, and which keys are rewritten."""
    record: bytes


class Target(NamedTuple):
    json: bytes
    sources: Ints
    """For each node: the row of the file that set it, or the one after the last for the feed."""
    removed: list[str]
    """The paths that a layer took away."""


@dataclass(frozen=True)
class LayeredTargets(TargetSource):
    templates: tuple[Template, ...]
    stored: Location
    """What `read_layers` wrote."""
    own_stems: frozenset[str]
    """Those of the files that are a device's own, though they lie in another's folder."""

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        layers = _opened(self)
        files = layers.files_of(batch, tally)
        needs_rules = book.merges_arrays or bool(book.key_rewrites.patterns)
        overrides = overrides_of(batch, book) if needs_rules else [0] * len(batch)
        records = batch["target"].cast(pa.large_binary()).to_pylist()
        of_pair, recipes = encode_objects(map(Recipe, files, overrides, records))
        root = cache(lambda overrides: PathRules.of_root(book, book.ruleset(overrides)))
        # Targets may be far larger than the devices' records, so only some are made at a time.
        first, targets, size = 0, [], 0
        for stop, recipe in enumerate(recipes, start=1):
            targets.append(layers.target(recipe, root(recipe.overrides) if needs_rules else None))
            if (size := size + len(targets[-1].json)) >= BATCH_BYTES or stop == len(recipes):
                is_wanted = (first <= of_pair) & (of_pair < stop)
                pairs = batch if is_wanted.all() else batch.filter(is_wanted)
                pairs = _with_targets(pairs, of_pair[is_wanted] - first, targets)
                for comparison in compare(pairs, book, run_date, Demands(node_numbers=True)):
                    yield _with_sources(comparison, targets, layers.sources)
                first, targets, size = stop, [], 0

    def note_unseen(self, devices: pa.Table, tally: TargetTally) -> None:
        """A file is not unused just because its device did not report."""
        if len(devices):
            _opened(self).files_of(devices, unseen := TargetTally())
            tally.files_used |= unseen.files_used


def stems_of_devices(listings: Sequence[Listing], files: Sequence[SpillFile]) -> frozenset[str]:
    """`pump/radio.yaml` is a file in the folder of `pump`, unless `pump/radio` is a device too."""
    stem_of_id = [
        ((template.values_in(file.stem) or {})[ID], file.stem)
        for template, layer_files, _ in listings
        for file in layer_files
        if file.stem and file.folders
    ]
    wanted, ids = [doc_id for doc_id, _ in stem_of_id], set[str]()
    for file in set(files) if wanted else ():
        known = pl.Series(file.keys()["doc_id"])
        ids.update(known.filter(known.is_in(wanted)))
    return frozenset(stem for doc_id, stem in stem_of_id if doc_id in ids)


class _Layers:
    def __init__(self, layered: LayeredTargets, stored: pa.Table) -> None:
        self._templates = layered.templates
        self._json, self._faults = stored["json"], stored["fault"]
        self._rows = defaultdict[tuple[int, str], list[int]](list)
        places = (stored[name].to_pylist() for name in ("template", "stem", "folders"))
        for row, (template, stem, folders) in enumerate(zip(*places, strict=True)):
            names = [stem] if stem in layered.own_stems else [stem, *folders]
            for name in (name for name in names if name is not None):
                self._rows[template, name].append(row)
        self.sources = [*stored["shown"].to_pylist(), FEED]
        self._merged: dict[tuple[Files, Overrides], Node] = {}
        self._targets: dict[Recipe, Target] = {}
        self._size = 0

    def files_of(self, devices: pa.Table, tally: TargetTally) -> list[Files]:
        labels = (tuple(labels or ()) for labels in devices["labels"].to_pylist())
        code_of_device, distinct = encode_objects(labels)
        codes, ids = code_of_device.tolist(), devices["doc_id"].to_pylist()
        values = [{name: _elements(text) for name, text in labels} for labels in distinct]
        counts = Counter(codes)
        for label in {label for template in self._templates for label in template.labels}:
            for code, count in counts.items():
                tally.lacking[label] += count * (label not in values[code])
                tally.unfit[label] += count * ("/" in "".join(values[code].get(label, ())))
        columns = []
        for number, template in enumerate(self._templates):
            if ID in template.names:
                own = (values[code] | {ID: [one]} for code, one in zip(codes, ids, strict=True))
                files = [self._files(number, wanted) for wanted in own]
            else:
                by_code = [self._files(number, wanted) for wanted in values]
                files = list(map(by_code.__getitem__, codes))
            columns.append(files)
            tally.files_used.update(*set(files))
        return [sum(files, ()) for files in zip(*columns, strict=True)]

    def _files(self, number: int, values: Mapping[str, list[str]]) -> Files:
        template = self._templates[number]
        choices: list[dict[str, str]] = [{}]
        for name in dict.fromkeys(template.names):
            choices = [choice | {name: one} for choice in choices for one in values.get(name, ())]
        files: list[int] = []
        for choice in choices:
            files += self._rows.get((number, template.stem_for(choice)), ())
        return tuple(files)

    def target(self, recipe: Recipe, at: PathRules | None) -> Target:
        if self._size > _REMEMBERED_BYTES:
            self._merged, self._targets, self._size = {}, {}, 0
        if target := self._targets.get(recipe):
            return target
        if is_too_deep(recipe.record):
            # The engine rejects it, as it does any such target.
            return Target(recipe.record, np.empty(0, np.int32), [])
        node = EMPTY
        for count, row in enumerate(recipe.files, start=1):
            if (key := (recipe.files[:count], recipe.overrides)) not in self._merged:
                if fault := self._faults[row].as_py():
                    raise UsageError(fault)
                layer = self._json[row].as_py()
                self._merged[key] = self._patched(node, layer, row, at)
                self._size += len(layer)
            node = self._merged[key]
        node = self._patched(node, recipe.record, len(self.sources) - 1, at)
        text, sources, removed = flattened(node)
        target = Target(
            text, np.array(sources, np.int32), list(map(at.new_path, removed)) if at else removed
        )
        if recipe.record == _NO_RECORD:
            self._targets[recipe] = target
            self._size += len(text)
        return target

    def _patched(self, below: Node, layer: bytes, row: int, at: PathRules | None) -> Node:
        try:
            return patched(below, layer, row, at)
        except PatchError as error:
            raise UsageError(f"cannot use the layer {self.sources[row]}: {error}") from None


def _elements(label: str) -> list[str]:
    """A label keeps a list as its JSON.

    >>> _elements('["http", 443, null]'), _elements("[old] web")
    (['http', '443'], ['[old] web'])
    """
    if label.startswith("["):
        with suppress(RecordError):
            elements = raw.elements_of(validated(label.encode(), ""), "")
            return [raw.scalar_text(one) for one in elements if not raw.is_absent(one)]
    return [label]


@lru_cache(maxsize=1)
def _opened(layered: LayeredTargets) -> _Layers:
    """A worker keeps the targets that it has made for its next shard."""
    return _Layers(layered, pa.Table.from_batches(read_batches(layered.stored)))


def _with_targets(pairs: pa.Table, position: Ints, targets: list[Target]) -> pa.Table:
    texts = pa.array([target.json for target in targets], pa.large_binary())
    shared = pa.DictionaryArray.from_arrays(position, texts)
    if any(target.removed for target in targets):
        removed = pa.array([target.removed for target in targets], pa.large_list(pa.large_string()))
        pairs = pairs.append_column(REMOVED, pa.DictionaryArray.from_arrays(position, removed))
    return pairs.drop_columns("target").append_column("target", shared)


def _sources_in(reshaped: bytes, target: Target) -> Ints:
    """Returns the source of each node of what the rules have made of a target."""
    # A reject's target is empty, and has no rows.
    if reshaped in (target.json, b"{}") or is_too_deep(reshaped):
        return target.sources
    old, new = (WHOLE.decode(text.decode()) for text in (target.json, reshaped))
    return np.fromiter(sources_as_reshaped(old, new, iter(target.sources.tolist())), np.int32)


def _with_sources(
    comparison: ComparedBatch, targets: list[Target], names: list[str]
) -> ComparedBatch:
    rows, reshaped = comparison.rows, comparison.reshaped
    of_pair = comparison.pairs["target"].combine_chunks().indices.to_numpy()
    of_targets = [target.sources for target in targets]
    if reshaped.has_changed:
        of_pair, old, new = encode_together(of_pair, reshaped.target.indices.to_numpy())
        texts = reshaped.target.dictionary.take(new).to_pylist()
        of_targets = list(map(_sources_in, texts, map(targets.__getitem__, old.tolist())))
    used, of_node = np.unique(np.concatenate(of_targets), return_inverse=True)
    first_of_pair = starts_of(np.array(list(map(len, of_targets)))).take(of_pair)
    node = rows["target_node"] + pl.Series(first_of_pair.take(rows["pair"].to_numpy()))
    node = rows.select(pl.when(pl.col("target_value").is_not_null()).then(node)).to_series()
    sources = words([names[row] for row in used])[of_node]
    return replace(comparison, rows=rows.with_columns(target_source=sources.gather(node)))
