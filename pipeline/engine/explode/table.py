"""Builds the long table, for one model of each group of pairs that are laid out alike."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import (
    Flags,
    Ints,
    examples,
    factorize_arrow,
    factorize_pairs,
    factorize_runs,
    spread,
)
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_DEPTH, MAX_PATH_BYTES, SIDES, JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import EMPTY_ARRAY, EMPTY_OBJECT, NO_VALUE, Documents
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes, nodes_of
from pipeline.engine.explode.paths import Paths, PathsTooLargeError, number_paths
from pipeline.rules.options import FILE_FIELDS

_BATCH_PATH_BYTES = 16 << 20
_PAIR_PATH_BYTES = 128 << 20


@dataclass(frozen=True)
class LongTable:
    model_of_pair: Ints
    rows: pl.DataFrame
    """`model`, `path` (a position in `paths`), `type`, and the `slot` of the value."""
    target_rows: int
    """So many rows are the targets', and the rest are observed."""
    paths: pa.Array
    faults: dict[int, RecordError]
    """The models that are over a limit. They have no rows."""


def explode(documents: Documents, rules: BatchRules) -> LongTable:
    model, _, _ = factorize_pairs(*np.split(documents.shape, 2))
    model, _, _ = factorize_pairs(model, rules.layout_of_pair())
    while True:
        models = _Models(documents, rules, model)
        table, consulted = models.explode()
        # Values that name array elements are part of the layout, so they may split a group.
        model = models.split_by(*consulted)
        if model.max() + 1 == models.count:
            return table


class _Models:
    """One pair of each group: their targets, then their observed documents."""

    def __init__(self, documents: Documents, rules: BatchRules, model_of_pair: Ints) -> None:
        self._documents, self._rules, self._model_of_pair = documents, rules, model_of_pair
        _, pairs = examples(model_of_pair)
        self.count = len(pairs)
        self._source = np.concatenate([pairs, pairs + documents.pairs])
        self._ruleset = np.tile(rules.of_pair.take(pairs), 2)
        self._faults: dict[int, RecordError] = {}

    def explode(self) -> tuple[LongTable, tuple[Ints, Ints]]:
        """The table, and the document and slot of each value that went into a path."""
        nodes = nodes_of(self._documents.shapes.take(self._documents.shape[self._source]))
        is_too_deep = (nodes.depth >= MAX_DEPTH) & (nodes.type >= JsonType.OBJECT.value)
        self._refuse(nodes, is_too_deep, f"is nested deeper than {MAX_DEPTH}")
        nodes = self._without_faults(nodes).without_shadowed()
        nodes = nodes.without_null_members(self._rules.setting("null_is_absent")[self._ruleset])
        self._count_fields(nodes)
        nodes = self._without_faults(nodes)

        try:
            paths, namer = self._paths(nodes)
        except PathsTooLargeError:
            if self._documents.pairs > 1:
                raise
            fault = f"the pair's paths add up to more than {_PAIR_PATH_BYTES >> 20} MiB"
            self._faults[0] = RecordError("too_large", fault)
            nodes = self._without_faults(nodes)
            paths, namer = self._paths(nodes)
        if paths.text.null_count:
            is_too_long = paths.text.is_null().to_numpy(zero_copy_only=False).take(paths.of_node)
            self._refuse(nodes, is_too_long, f"has a path over {MAX_PATH_BYTES >> 10} KiB")
        consulted = np.concatenate([np.empty(0, np.intp), *namer.consulted])
        table = LongTable(
            self._model_of_pair, *self._rows(nodes, paths.of_node), paths.text, self._faults
        )
        return table, (nodes.document.take(consulted), nodes.slot.take(consulted))

    def split_by(self, document: Ints, slot: Ints) -> Ints:
        """Finer groups, within which the pairs also agree on the given values."""
        if not len(slot) or self.count == self._documents.pairs:
            return self._model_of_pair
        side, model = np.divmod(document, self.count)
        order = np.argsort(model, kind="stable")
        sizes = np.bincount(model, minlength=self.count)
        pair, row = spread(sizes, self._model_of_pair)
        row = order.take(row)
        values = self._documents.values(pair + side[row] * self._documents.pairs, slot[row])
        signature = factorize_runs(factorize_arrow(values)[0], sizes.take(self._model_of_pair))
        return factorize_pairs(self._model_of_pair, signature)[0]

    def _paths(self, nodes: Nodes) -> tuple[Paths, ElementNamer]:
        namer = ElementNamer(nodes, self._documents, self._source, self._rules)
        max_bytes = _BATCH_PATH_BYTES if self._documents.pairs > 1 else _PAIR_PATH_BYTES
        return number_paths(nodes, namer, max_bytes), namer

    def _refuse(self, nodes: Nodes, offends: Flags, fault: str) -> None:
        for document in np.unique(nodes.document[offends]).tolist():
            side, model = divmod(document, self.count)
            error = RecordError("too_large", f"the {SIDES[side]} document {fault}")
            self._faults.setdefault(model, error)

    def _count_fields(self, nodes: Nodes) -> None:
        by_side = np.zeros(2 * self.count, np.int64)
        roots = nodes.levels[0]
        by_side[nodes.document[roots]] = np.add.reduceat(nodes.is_leaf, roots, dtype=np.int64)
        leaves = by_side[: self.count] + by_side[self.count :]
        limits = self._rules.setting("max_fields").take(self._ruleset[: self.count])
        for model in np.flatnonzero(leaves > limits).tolist():
            self._faults[model] = RecordError(
                "too_many_fields",
                f"more leaves than max_fields, which a rules file can raise to {FILE_FIELDS}"
                f" (the pair has {leaves[model]}, the limit is {limits[model]})",
            )

    def _without_faults(self, nodes: Nodes) -> Nodes:
        if not self._faults:
            return nodes
        return nodes.keep(~np.isin(nodes.document % self.count, list(self._faults)))

    def _rows(self, nodes: Nodes, path: Ints) -> tuple[pl.DataFrame, int]:
        slot = nodes.slot.copy()
        containers = np.flatnonzero(nodes.type >= JsonType.OBJECT.value)
        empty = np.where(nodes.type[containers] == JsonType.OBJECT.value, EMPTY_OBJECT, EMPTY_ARRAY)
        slot[containers] = np.where(nodes.is_leaf[containers], empty, NO_VALUE)
        is_target = nodes.document < self.count
        model = nodes.document - ~is_target * np.int32(self.count)
        rows = pl.DataFrame({"model": model, "path": path, "type": nodes.type, "slot": slot})
        if self._faults:
            is_sound = ~np.isin(model, list(self._faults))
            rows, is_target = rows.filter(is_sound), is_target[is_sound]
        return rows, int(np.count_nonzero(is_target))
