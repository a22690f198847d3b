"""Picks each device's layers, and makes one target of each distinct set of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints, encode_objects, starts_of
from pipeline.base.scratch_db import read_batches
from pipeline.base.storage import Location
from pipeline.engine.batch_rules import overrides_of
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.table import Demands
from pipeline.engine.frames import words
from pipeline.read.files.units import BATCH_BYTES
from pipeline.rules.book import Overrides, Rulebook
from pipeline.targets.layers.merging import EMPTY, Merges, Node, flattened, is_too_deep, patched
from pipeline.targets.layers.templates import ID, Template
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
    """They may say which arrays are merged."""
    record: bytes


class Target(NamedTuple):
    json: bytes
    sources: Ints
    """For each node: the row of the file that set it, or the one after the last for the feed."""


@dataclass(frozen=True)
class LayeredTargets(TargetSource):
    templates: tuple[Template, ...]
    stored: Location
    """What `read_layers` wrote."""

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        layers = _opened(self)
        files = layers.files_of(batch, tally)
        overrides = overrides_of(batch, book) if book.merges_arrays else [0] * len(batch)
        records = batch["target"].cast(pa.large_binary()).to_pylist()
        of_pair, recipes = encode_objects(map(Recipe, files, overrides, records))
        # Targets may be far larger than the devices' records, so only some are made at a time.
        first, targets, size = 0, [], 0
        for stop, recipe in enumerate(recipes, start=1):
            targets.append(layers.target(recipe, book))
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


class _Layers:
    def __init__(self, templates: tuple[Template, ...], stored: pa.Table) -> None:
        self._templates, self._json = templates, stored["json"]
        keys = zip(stored["template"].to_pylist(), stored["name"].to_pylist(), strict=True)
        self._rows = {key: row for row, key in enumerate(keys)}
        self.sources = [*stored["shown"].to_pylist(), FEED]
        self._merged: dict[tuple[Files, Overrides], Node] = {}
        self._targets: dict[Recipe, Target] = {}
        self._size = 0

    def files_of(self, devices: pa.Table, tally: TargetTally) -> list[Files]:
        labels = (tuple(labels or ()) for labels in devices["labels"].to_pylist())
        code_of_device, distinct = encode_objects(labels)
        codes, ids = code_of_device.tolist(), devices["doc_id"].to_pylist()
        values = list(map(dict, distinct))
        counts = Counter(codes)
        for label in {label for template in self._templates for label in template.labels}:
            tally.lacking[label] += sum(
                n for code, n in counts.items() if label not in values[code]
            )
            tally.unfit[label] += sum(
                n for code, n in counts.items() if "/" in values[code].get(label, "")
            )
        columns = []
        for number, template in enumerate(self._templates):
            if ID in template.names:
                own = (values[code] | {ID: doc_id} for code, doc_id in zip(codes, ids, strict=True))
                rows = [self._row(number, template, wanted) for wanted in own]
            else:
                by_code = [self._row(number, template, wanted) for wanted in values]
                rows = list(map(by_code.__getitem__, codes))
            columns.append(rows)
            tally.files_used.update(row for row in set(rows) if row is not None)
        return [
            tuple(row for row in rows if row is not None) for rows in zip(*columns, strict=True)
        ]

    def _row(self, number: int, template: Template, values: Mapping[str, str]) -> int | None:
        if None in map(values.get, template.names):
            return None
        return self._rows.get((number, template.name_for(values)))

    def target(self, recipe: Recipe, book: Rulebook) -> Target:
        if self._size > _REMEMBERED_BYTES:
            self._merged, self._targets, self._size = {}, {}, 0
        if target := self._targets.get(recipe):
            return target
        if is_too_deep(recipe.record):
            # The engine rejects it, as it does any such target.
            return Target(recipe.record, np.empty(0, np.int32))
        merges = Merges(book, book.ruleset(recipe.overrides)) if book.merges_arrays else None
        node = EMPTY
        for count, row in enumerate(recipe.files, start=1):
            if (key := (recipe.files[:count], recipe.overrides)) not in self._merged:
                layer = self._json[row].as_py()
                self._merged[key] = patched(node, layer, row, merges)
                self._size += len(layer)
            node = self._merged[key]
        text, sources = flattened(patched(node, recipe.record, len(self.sources) - 1, merges))
        target = Target(text, np.array(sources, np.int32))
        if recipe.record == _NO_RECORD:
            self._targets[recipe] = target
            self._size += len(text)
        return target


@lru_cache(maxsize=1)
def _opened(layered: LayeredTargets) -> _Layers:
    """A worker keeps the targets that it has made for its next shard."""
    return _Layers(layered.templates, pa.Table.from_batches(read_batches(layered.stored)))


def _with_targets(pairs: pa.Table, position: Ints, targets: list[Target]) -> pa.Table:
    texts = pa.array([target.json for target in targets], pa.large_binary())
    shared = pa.DictionaryArray.from_arrays(position, texts)
    return pairs.drop_columns("target").append_column("target", shared)


def _with_sources(
    comparison: ComparedBatch, targets: list[Target], names: list[str]
) -> ComparedBatch:
    rows = comparison.rows
    used, of_node = np.unique(
        np.concatenate([target.sources for target in targets]), return_inverse=True
    )
    first_node = starts_of(np.array([len(target.sources) for target in targets]))
    first_of_pair = first_node.take(comparison.pairs["target"].combine_chunks().indices)
    node = rows["target_node"] + pl.Series(first_of_pair.take(rows["pair"].to_numpy()))
    node = rows.select(pl.when(pl.col("target_value").is_not_null()).then(node)).to_series()
    sources = words([names[row] for row in used])[of_node]
    return replace(comparison, rows=rows.with_columns(target_source=sources.gather(node)))
