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

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints
from pipeline.base.arrays.columns import TEXT
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import EMPTY_ARRAY, EMPTY_OBJECT, NO_VALUE, Documents
from pipeline.engine.explode.guards import all_guarded, with_guards
from pipeline.engine.explode.limits import Limits
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes, nodes_of
from pipeline.engine.explode.paths import TOO_LONG, Paths, number_paths
from pipeline.engine.explode.templates import Templates
from pipeline.engine.frames import TYPE, faults_by_pair, for_every_pair
from pipeline.engine.room import NoRoomError

_BATCH_PATH_BYTES = 16 << 20
_PAIR_PATH_BYTES = 128 << 20


@dataclass(frozen=True)
class LongTable:
    target: pl.DataFrame
    """A row for each leaf and container of each `template`: its `path`, `type` and `slot`."""
    observed: pl.DataFrame
    """The same for the other side."""
    paths: pa.Array
    """The words of the enum `path`: those of the documents, and those that expectations demand."""
    names: pl.DataFrame | None
    """If there are secrets: the `path` of each element with a name, and of each `source`."""
    template_of_pair: Ints
    documents: Documents
    """The values, by pair and slot."""
    faults: dict[int, RecordError]
    """The pairs that are over a limit. Their templates have no rows."""

    def with_values(self, side: str, doc_ids: pl.Series) -> pl.DataFrame:
        """Returns `(doc_id, path, value, type)` for every leaf on one side of every pair."""
        rows = getattr(self, side).filter(pl.col("slot") != NO_VALUE)
        rows = for_every_pair(rows, "template", self.template_of_pair)
        rows = rows.sort("pair", maintain_order=True)
        values = self.documents.values_of(side, rows["pair"].to_numpy(), rows["slot"].to_numpy())
        return rows.select(
            doc_ids[rows["pair"]].alias("doc_id"), "path", values.alias("value"), "type"
        )


class _Numbered(NamedTuple):
    nodes: Nodes
    paths: Paths
    namer: ElementNamer


def explode(documents: Documents, rules: BatchRules) -> LongTable:
    """Raises `NoRoomError` for a batch of several pairs that has to be split."""
    templates = Templates.by_shape(documents, rules.path_options_of_pair())
    while True:
        limits = Limits(templates.count)
        passes = list(_passes(templates, rules, limits))
        # The values that name elements are part of paths, so a template's pairs must agree on them.
        finer = templates.split_by_values(
            np.concatenate([one.nodes.document[one.namer.sources] for one in passes]),
            np.concatenate([one.nodes.slot[one.namer.sources] for one in passes]),
        )
        if finer.count == templates.count:
            break
        templates = finer
    nodes, paths, namer = passes[-1]
    paths = _with_required(paths, rules)
    target, observed = _frames(nodes, paths, templates.count, limits)
    names = _names(nodes, paths, namer, templates.count) if rules.book.has_secrets else None
    faults = faults_by_pair(limits.faults, templates.of_pair)
    return LongTable(target, observed, paths.text, names, templates.of_pair, documents, faults)


def _passes(templates: Templates, rules: BatchRules, limits: Limits) -> Iterator[_Numbered]:
    """Numbers the paths of the nodes that count. Any pass before the last is for `guards`."""
    ruleset = rules.of_pair.take(templates.pair_of_document)
    nodes = nodes_of(templates.shapes())
    limits.check_depth(nodes)
    nodes = limits.within(nodes).without_repeated_keys()
    if rules.option("guards_against_own_paths").any():
        yield (first := _paths(all_guarded(nodes), templates, rules, limits))
        nodes = with_guards(first.nodes, first.paths, first.namer.sources, templates, rules)
    elif (null_is_absent := rules.option("null_is_absent").take(ruleset)).any():
        nodes = nodes.without_null_members(null_is_absent.take(nodes.document))
    limits.check_leaves(nodes, rules.option("max_fields").take(ruleset[: templates.count]))
    yield _paths(limits.within(nodes), templates, rules, limits)


def _paths(nodes: Nodes, templates: Templates, rules: BatchRules, limits: Limits) -> _Numbered:
    is_one_pair = len(templates.of_pair) == 1
    namer = ElementNamer(nodes, templates, rules)
    try:
        paths = number_paths(
            nodes, namer.name_level, _PAIR_PATH_BYTES if is_one_pair else _BATCH_PATH_BYTES
        )
    except NoRoomError:
        if not is_one_pair:
            raise
        fault = f"the pair's paths add up to more than {_PAIR_PATH_BYTES >> 20} MiB"
        limits.faults[0] = RecordError("too_large", fault)
        return _paths(limits.within(nodes), templates, rules, limits)
    limits.check_paths(nodes, paths.of_node == TOO_LONG)
    return _Numbered(nodes, paths, namer)


def _with_required(paths: Paths, rules: BatchRules) -> Paths:
    if not (required := set().union(*{one.required_paths for one in rules.rulesets})):
        return paths
    return Paths(
        paths.of_node, pc.unique(pa.concat_arrays([paths.text, pa.array(sorted(required), TEXT)]))
    )


def _names(nodes: Nodes, paths: Paths, namer: ElementNamer, template_count: int) -> pl.DataFrame:
    """Sorted by `template`, and within it as the elements come, the target's first."""
    element, source = namer.elements, namer.sources
    columns = {
        "template": nodes.document[element] % template_count,
        "element": element,
        "path": paths.of_node[element],
        "source": paths.of_node[source],
    }
    return pl.DataFrame(columns).filter(pl.col("source") != TOO_LONG).sort("template", "element")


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
