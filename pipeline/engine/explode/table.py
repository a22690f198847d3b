"""Builds the long table of a batch of pairs.

Pairs of one shape share a template, and the frames hold each template's rows once. In place of a
value, a row has the slot at which every pair of the template keeps its own.

>>> from pipeline.engine.explode.cutting import cut_documents
>>> side = pa.array([b'{"rpm": 900}', b'{"rpm": 880}'], pa.large_binary())
>>> table = explode(cut_documents(side, side), BatchRules.of_options({}, pairs=2))
>>> table.target.rows(named=True)
[{'template': 0, 'path': '/rpm', 'type': 'number', 'slot': 0}]
>>> table.with_values("target", pl.Series(["a", "b"])).rows()
[('a', '/rpm', '900', 'number'), ('b', '/rpm', '880', 'number')]
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import EMPTY_ARRAY, EMPTY_OBJECT, NO_VALUE, Documents
from pipeline.engine.explode.limits import Limits
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes, nodes_of
from pipeline.engine.explode.paths import TOO_LONG, Paths, PathsTooLargeError, number_paths
from pipeline.engine.explode.templates import Templates
from pipeline.engine.frames import TYPE, faults_by_pair, for_every_pair

_BATCH_PATH_BYTES = 16 << 20
_PAIR_PATH_BYTES = 128 << 20


@dataclass(frozen=True)
class LongTable:
    target: pl.DataFrame
    """A row for each leaf and container of each `template`: its `path`, `type` and `slot`."""
    observed: pl.DataFrame
    """The same for the other side."""
    paths: pa.Array
    """The words of the enum `path`."""
    template_of_pair: Ints
    documents: Documents
    """The values, by pair and slot."""
    faults: dict[int, RecordError]
    """The pairs that are over a limit. Their templates have no rows."""

    def with_values(self, side: str, doc_ids: pl.Series) -> pl.DataFrame:
        """Returns `(doc_id, path, value, type)` for every leaf on one side of every pair."""
        rows = getattr(self, side).filter(pl.col("slot") != NO_VALUE)
        rows = for_every_pair(rows, "template", self.template_of_pair)
        values = self.documents.values_of(side, rows["pair"].to_numpy(), rows["slot"].to_numpy())
        return rows.select(
            doc_ids[rows["pair"]].alias("doc_id"), "path", values.alias("value"), "type"
        )


def explode(documents: Documents, rules: BatchRules) -> LongTable:
    """Raises `PathsTooLargeError` for a batch of several pairs that has to be split."""
    templates = Templates.by_shape(documents, rules.path_options_of_pair())
    while True:
        limits = Limits(templates.count)
        nodes = _nodes(templates, rules, limits)
        nodes, paths, name_sources = _paths(nodes, templates, rules, limits)
        # The values that name elements are part of paths, so a template's pairs must agree on them.
        finer = templates.split_by_values(nodes.document[name_sources], nodes.slot[name_sources])
        if finer.count == templates.count:
            break
        templates = finer
    target, observed = _frames(nodes, paths, templates.count, limits)
    faults = faults_by_pair(limits.faults, templates.of_pair)
    return LongTable(target, observed, paths.text, templates.of_pair, documents, faults)


def _nodes(templates: Templates, rules: BatchRules, limits: Limits) -> Nodes:
    """Returns the nodes that count, of the templates that are neither too deep nor too wide."""
    ruleset = rules.of_pair.take(templates.pair_of_document)
    nodes = nodes_of(templates.shapes())
    limits.check_depth(nodes)
    nodes = limits.within(nodes).without_repeated_keys()
    nodes = nodes.without_null_members(rules.option("null_is_absent").take(ruleset))
    limits.check_leaves(nodes, rules.option("max_fields").take(ruleset[: templates.count]))
    return limits.within(nodes)


def _paths(
    nodes: Nodes, templates: Templates, rules: BatchRules, limits: Limits
) -> tuple[Nodes, Paths, Ints]:
    """Returns the nodes that are left, their paths, and the nodes that named an element."""
    is_one_pair = len(templates.of_pair) == 1
    namer = ElementNamer(nodes, templates, rules)
    try:
        paths = number_paths(
            nodes, namer.name_level, _PAIR_PATH_BYTES if is_one_pair else _BATCH_PATH_BYTES
        )
    except PathsTooLargeError:
        if not is_one_pair:
            raise
        fault = f"the pair's paths add up to more than {_PAIR_PATH_BYTES >> 20} MiB"
        limits.faults[0] = RecordError("too_large", fault)
        return _paths(limits.within(nodes), templates, rules, limits)
    limits.check_paths(nodes, paths.of_node == TOO_LONG)
    return nodes, paths, namer.sources


def _frames(
    nodes: Nodes, paths: Paths, template_count: int, limits: Limits
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the target side and the observed side."""
    slot = nodes.slot.copy()
    containers = np.flatnonzero(nodes.is_container)
    if_empty = np.where(nodes.type[containers] == JsonType.OBJECT.value, EMPTY_OBJECT, EMPTY_ARRAY)
    slot[containers] = np.where(nodes.is_leaf[containers], if_empty, NO_VALUE)
    is_wanted = nodes.depth > 0
    if limits.faults:
        is_wanted &= ~np.isin(nodes.document % template_count, list(limits.faults))
    columns = {"document": nodes.document, "path": paths.of_node, "type": nodes.type, "slot": slot}
    rows = pl.DataFrame(columns).filter(is_wanted)
    rows = rows.with_columns(
        pl.col("path").cast(pl.UInt32).cat.to(pl.Enum(pl.Series(paths.text))),
        pl.col("type").cat.to(TYPE),
    )
    # A target's number is its template's, and the observed documents are numbered after them.
    rows, document = rows.drop("document"), rows["document"].alias("template")
    targets = document.search_sorted(template_count)
    return (
        rows[:targets].insert_column(0, document[:targets]),
        rows[targets:].insert_column(0, document[targets:] - template_count),
    )
