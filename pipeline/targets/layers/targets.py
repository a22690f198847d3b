"""Picks each device's layers, and builds one target for each distinct list of layers."""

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

from pipeline.engine.arrays import Ints, encode_objects, encode_together, offsets_of
from pipeline.engine.batch_rules import overrides_of
from pipeline.engine.compare import ComparedBatch, compare
from pipeline.engine.explode.table import ExplodeOptions
from pipeline.engine.frames import to_categories
from pipeline.engine.judge.verdicts import REMOVED_PATHS
from pipeline.read.files.units import BATCH_BYTES
from pipeline.read.files.walk import ID_NAME, Template
from pipeline.read.pairing.batch import SpillFile, read_batches
from pipeline.read.records import raw
from pipeline.rules.book import OverrideBits, Rulebook
from pipeline.rules.path_rules import PathRules
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import LOSSLESS_DECODER, validate_json
from pipeline.targets.layers.files import LayerListing
from pipeline.targets.layers.merging import (
    EMPTY,
    MergedNode,
    PatchError,
    apply_patch,
    is_too_deep,
    serialize_target,
    trace_sources,
)
from pipeline.targets.source import TargetSource, TargetTally

_FEED_SOURCE = "target"
"""The `target_source` of what a device's own target record sets."""

_NO_RECORD = b"{}"
_MAX_CACHED_BYTES = 16 << 20
"""The JSON text of the cached targets. Their merged trees take several times as much."""

_FileRows = tuple[int, ...]
"""Layer files in merge order, as row numbers in the table that `read_layers` stored."""


class _TargetInputs(NamedTuple):
    """Everything that decides a target, and so its key in the cache."""

    files: _FileRows
    overrides: OverrideBits
    """Overrides may say which arrays are merged, and which keys are rewritten."""
    record: bytes


class _MergedTarget(NamedTuple):
    json: bytes
    sources: Ints
    """For each node: the row of the file that set it. The row after the last is the target feed."""
    removed: list[str]
    """The paths that a layer removed."""


@dataclass(frozen=True)
class LayeredTargets(TargetSource):
    templates: tuple[Template, ...]
    stored: Location
    """The file that `read_layers` wrote."""
    device_stems: frozenset[str]
    """The stems of files that belong to one device, though they lie in another device's folder."""

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        builder = _cached_builder(self)
        files = builder.pick_files(batch, tally)
        needs_rules = book.merges_arrays or bool(book.key_rewrites.patterns)
        overrides = overrides_of(batch, book) if needs_rules else [0] * len(batch)
        records = batch["target"].cast(pa.large_binary()).to_pylist()
        of_pair, distinct = encode_objects(map(_TargetInputs, files, overrides, records))
        root = cache(lambda overrides: PathRules.of_root(book, book.ruleset(overrides)))
        # Targets may be far larger than the devices' records, so only some are built at a time.
        first, targets, size = 0, [], 0
        for stop, inputs in enumerate(distinct, start=1):
            targets.append(builder.build(inputs, root(inputs.overrides) if needs_rules else None))
            if (size := size + len(targets[-1].json)) >= BATCH_BYTES or stop == len(distinct):
                is_wanted = (first <= of_pair) & (of_pair < stop)
                pairs = batch if is_wanted.all() else batch.filter(is_wanted)
                pairs = _with_targets(pairs, of_pair[is_wanted] - first, targets)
                for comparison in compare(pairs, book, run_date, ExplodeOptions(node_numbers=True)):
                    yield _with_sources(comparison, targets, builder.sources)
                first, targets, size = stop, [], 0

    def note_uncompared(self, devices: pa.Table, tally: TargetTally) -> None:
        """Counts the devices' files as used, so that a silent device's file causes no warning."""
        if len(devices):
            _cached_builder(self).pick_files(devices, unseen := TargetTally())
            tally.files_used |= unseen.files_used


def find_device_stems(
    listings: Sequence[LayerListing], files: Sequence[SpillFile]
) -> frozenset[str]:
    """Returns the stems of the files in a device's folder that name another device.

    `pump/radio.yaml` is a layer of `pump`, unless `pump/radio` is a device too.
    """
    stem_of_id = [
        ((template.values_in(file.stem) or {})[ID_NAME], file.stem)
        for template, layer_files, _ in listings
        for file in layer_files
        if file.stem and file.folders
    ]
    wanted, ids = [doc_id for doc_id, _ in stem_of_id], set[str]()
    for file in set(files) if wanted else ():
        known = pl.Series(file.keys()["doc_id"])
        ids.update(known.filter(known.is_in(wanted)))
    return frozenset(stem for doc_id, stem in stem_of_id if doc_id in ids)


class _TargetBuilder:
    def __init__(self, layered: LayeredTargets, stored: pa.Table) -> None:
        self._templates = layered.templates
        self._json, self._errors = stored["json"], stored["error"]
        self._rows = defaultdict[tuple[int, str], list[int]](list)
        keys = (stored[name].to_pylist() for name in ("template", "stem", "folders"))
        for row, (template, stem, folders) in enumerate(zip(*keys, strict=True)):
            names = [stem] if stem in layered.device_stems else [stem, *folders]
            for name in (name for name in names if name is not None):
                self._rows[template, name].append(row)
        self.sources = [*stored["shown"].to_pylist(), _FEED_SOURCE]
        self._merged: dict[tuple[_FileRows, OverrideBits], MergedNode] = {}
        self._targets: dict[_TargetInputs, _MergedTarget] = {}
        self._size = 0

    def pick_files(self, devices: pa.Table, tally: TargetTally) -> list[_FileRows]:
        labels = (tuple(labels or ()) for labels in devices["labels"].to_pylist())
        code_of_device, distinct = encode_objects(labels)
        codes, ids = code_of_device.tolist(), devices["doc_id"].to_pylist()
        values = [{name: _split_label(text) for name, text in labels} for labels in distinct]
        counts = Counter(codes)
        for label in {label for template in self._templates for label in template.labels}:
            for code, count in counts.items():
                tally.missing_label[label] += count * (label not in values[code])
                tally.slash_in_label[label] += count * ("/" in "".join(values[code].get(label, ())))
        columns = []
        for number, template in enumerate(self._templates):
            if ID_NAME in template.names:
                own = (
                    values[code] | {ID_NAME: [one]} for code, one in zip(codes, ids, strict=True)
                )
                files = [self._matching_files(number, wanted) for wanted in own]
            else:
                by_code = [self._matching_files(number, wanted) for wanted in values]
                files = list(map(by_code.__getitem__, codes))
            columns.append(files)
            tally.files_used.update(*set(files))
        return [sum(files, ()) for files in zip(*columns, strict=True)]

    def _matching_files(self, number: int, values: Mapping[str, list[str]]) -> _FileRows:
        template = self._templates[number]
        choices: list[dict[str, str]] = [{}]
        for name in dict.fromkeys(template.names):
            choices = [choice | {name: one} for choice in choices for one in values.get(name, ())]
        files: list[int] = []
        for choice in choices:
            files += self._rows.get((number, template.stem_for(choice)), ())
        return tuple(files)

    def build(self, inputs: _TargetInputs, rules: PathRules | None) -> _MergedTarget:
        if self._size > _MAX_CACHED_BYTES:
            self._merged, self._targets, self._size = {}, {}, 0
        if target := self._targets.get(inputs):
            return target
        if is_too_deep(inputs.record):
            # The engine will reject the record, as it does any target that is too deep.
            return _MergedTarget(inputs.record, np.empty(0, np.int32), [])
        node = EMPTY
        for count, row in enumerate(inputs.files, start=1):
            if (key := (inputs.files[:count], inputs.overrides)) not in self._merged:
                if error := self._errors[row].as_py():
                    raise UsageError(error)
                layer = self._json[row].as_py()
                self._merged[key] = self._merge(node, layer, row, rules)
                self._size += len(layer)
            node = self._merged[key]
        node = self._merge(node, inputs.record, len(self.sources) - 1, rules)
        text, sources, removed = serialize_target(node)
        removed = list(map(rules.new_path, removed)) if rules else removed
        target = _MergedTarget(text, np.array(sources, np.int32), removed)
        if inputs.record == _NO_RECORD:
            self._targets[inputs] = target
            self._size += len(text)
        return target

    def _merge(
        self, base: MergedNode, layer: bytes, row: int, rules: PathRules | None
    ) -> MergedNode:
        try:
            return apply_patch(base, layer, row, rules)
        except PatchError as error:
            raise UsageError(f"cannot use the layer {self.sources[row]}: {error}") from None


def _split_label(label: str) -> list[str]:
    """Returns the elements of a label that is a JSON array, or else the label alone.

    >>> _split_label('["http", 443, null]'), _split_label("[old] web")
    (['http', '443'], ['[old] web'])
    """
    if label.startswith("["):
        with suppress(RecordError):
            elements = raw.elements_of(validate_json(label.encode(), ""), "")
            return [raw.scalar_text(one) for one in elements if not raw.is_absent(one)]
    return [label]


@lru_cache(maxsize=1)
def _cached_builder(layered: LayeredTargets) -> _TargetBuilder:
    # Cached so that a worker can reuse its targets for its next shard.
    return _TargetBuilder(layered, pa.Table.from_batches(read_batches(layered.stored)))


def _with_targets(pairs: pa.Table, position: Ints, targets: list[_MergedTarget]) -> pa.Table:
    texts = pa.array([target.json for target in targets], pa.large_binary())
    shared = pa.DictionaryArray.from_arrays(position, texts)
    if any(target.removed for target in targets):
        removed = pa.array([target.removed for target in targets], pa.large_list(pa.large_string()))
        pairs = pairs.append_column(
            REMOVED_PATHS, pa.DictionaryArray.from_arrays(position, removed)
        )
    return pairs.drop_columns("target").append_column("target", shared)


def _reshaped_sources(reshaped: bytes, target: _MergedTarget) -> Ints:
    """Returns the source of each node of a target after the reshape."""
    # A reject's target is empty, and has no rows.
    if reshaped in (target.json, b"{}") or is_too_deep(reshaped):
        return target.sources
    old, new = (LOSSLESS_DECODER.decode(text.decode()) for text in (target.json, reshaped))
    return np.fromiter(trace_sources(old, new, iter(target.sources.tolist())), np.int32)


def _with_sources(
    comparison: ComparedBatch, targets: list[_MergedTarget], names: list[str]
) -> ComparedBatch:
    rows, reshaped = comparison.rows, comparison.reshaped
    of_pair = comparison.pairs["target"].combine_chunks().indices.to_numpy()
    of_targets = [target.sources for target in targets]
    if reshaped.has_changed:
        of_pair, old, new = encode_together(of_pair, reshaped.target.indices.to_numpy())
        texts = reshaped.target.dictionary.take(new).to_pylist()
        of_targets = list(map(_reshaped_sources, texts, map(targets.__getitem__, old.tolist())))
    used, of_node = np.unique(np.concatenate(of_targets), return_inverse=True)
    first_of_pair = offsets_of(np.array(list(map(len, of_targets)))).take(of_pair)
    node = rows["target_node"] + pl.Series(first_of_pair.take(rows["pair"].to_numpy()))
    node = rows.select(pl.when(pl.col("target_value").is_not_null()).then(node)).to_series()
    sources = to_categories([names[row] for row in used])[of_node]
    return replace(comparison, rows=rows.with_columns(target_source=sources.gather(node)))
