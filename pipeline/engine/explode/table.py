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
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, encode_together
from pipeline.base.arrays.columns import TEXT
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import JsonType
from pipeline.engine.batch_rules import BatchRules, merged_marks
from pipeline.engine.explode.documents import (
    EMPTY_ARRAY,
    EMPTY_OBJECT,
    NO_VALUE,
    REORDERED,
    Documents,
    Mark,
)
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes
from pipeline.engine.explode.opening import opened
from pipeline.engine.explode.order import paired, reordered
from pipeline.engine.explode.passes import Limits, Numbered, settled
from pipeline.engine.explode.paths import TOO_LONG, Paths
from pipeline.engine.explode.required import Required, required_paths
from pipeline.engine.explode.templates import Templates
from pipeline.engine.frames import TYPE, altered, faults_by_pair, for_every_pair

_AS_TYPES = pl.col("type").cat.to(TYPE)


@dataclass(frozen=True)
class LongTable:
    target: pl.DataFrame
    """A row for each leaf and container of each `template`: its `path`, `type` and `slot`.

    Any further column goes with the judged rows, where the target has their path.
    """
    observed: pl.DataFrame
    """The same for the other side."""
    paths: pa.Array
    """The words of the enum `path`: those of the documents, and those that expectations demand."""
    names: pl.DataFrame | None
    """The `path` of each element with a name, and each `source` of it."""
    marks: pl.DataFrame | None
    """If they can matter: the `MARKS` of each `template` and `path` that has a name in it."""
    required: Required | None
    template_of_pair: Ints
    documents: Documents
    """The values, by pair and slot."""
    faults: dict[int, RecordError]
    """The pairs that are over a limit. Their templates have no rows."""
    secret_elements: pl.DataFrame | None = None
    """Each `template` and `path` of a target's element whose name is known to be secret."""

    def of_templates(self, of_pair: Ints) -> Ints:
        """Takes a number for each pair, and returns that of some pair of each template."""
        found = np.zeros(self.template_of_pair.max() + 1, np.int32)
        found[self.template_of_pair] = of_pair
        return found

    def with_values(self, side: str, doc_ids: pl.Series) -> pl.DataFrame:
        """Returns `(doc_id, path, value, type)` for every leaf on one side of every pair."""
        rows = getattr(self, side).filter(pl.col("slot") != NO_VALUE)
        rows = for_every_pair(rows, "template", self.template_of_pair)
        rows = rows.sort("pair", maintain_order=True)
        values = self.documents.values_of(side, rows["pair"].to_numpy(), rows["slot"].to_numpy())
        return rows.select(
            doc_ids[rows["pair"]].alias("doc_id"), "path", values.alias("value"), "type"
        )


class Demands(NamedTuple):
    """What targets that are put together from layers or peers need of the long table."""

    node_numbers: bool = False
    """Whether each row of the target has its `target_node`: its number within its document."""
    kept_apart: Ints | None = None
    """Pairs share a template only if they have the same code here."""
    more_paths: pl.Series | None = None


NO_DEMANDS = Demands()


def explode(documents: Documents, rules: BatchRules, demands: Demands = NO_DEMANDS) -> LongTable:
    """Raises `NoRoomError` for a batch of several pairs that has to be split."""
    options = rules.path_options_of_pair()
    if demands.kept_apart is not None:
        options, _, _ = encode_together(options, demands.kept_apart)
    templates, limits, numbered = _reshaped(documents, options, rules)
    nodes, paths, namer = numbered
    if demands.more_paths is not None:
        paths = _with_more(paths, demands.more_paths)
    if required := required_paths(rules, numbered._replace(paths=paths), templates):
        paths = _with_more(paths, required.demands["path"])
    target, observed = _frames(numbered._replace(paths=paths), templates.count, limits, demands)
    names = _names(nodes, paths, namer, templates) if len(namer.elements) else None
    has_marks = bool(namer.folded.any() or namer.written.any())
    if names is not None and not has_marks:
        has_marks = rules.book.secrecy.goes_by_names(pl.Series(paths.text)[names["path"].unique()])
    return LongTable(
        target=target,
        observed=observed,
        paths=paths.text,
        names=names,
        marks=_marks(nodes, paths, namer, templates, target["path"].dtype) if has_marks else None,
        required=required,
        template_of_pair=templates.of_pair,
        documents=templates.documents,
        faults=faults_by_pair(limits.faults, templates.of_pair),
    )


def _reshaped(
    documents: Documents, options: Ints, rules: BatchRules
) -> tuple[Templates, Limits, Numbered]:
    """Explodes the documents again for as long as the rules change their shapes. Few rules do."""
    depth = 0
    while True:
        templates, limits, (*first, last) = settled(documents, options, rules)
        # The file's options go first, as its guards may lie in what they open.
        guarding = rules.option("guards_against_own_paths")
        changed = opened(first[0], templates, rules, guarding) if first else None
        changed = changed or opened(last, templates, rules)
        # From the top down, as an inner array has no partner before its element has one.
        deeper = [level for level in last.namer.to_pair if level > depth]
        while not changed and deeper:
            changed = paired(last, templates, depth := deeper.pop(0))
        if not changed:
            return templates, limits, last
        documents = changed


def _with_more(paths: Paths, more: pl.Series) -> Paths:
    text = pc.unique(pa.concat_arrays([paths.text, more.to_arrow().cast(TEXT)]))
    return Paths(paths.of_node, text)


def _names(nodes: Nodes, paths: Paths, namer: ElementNamer, templates: Templates) -> pl.DataFrame:
    """Sorted by `template`, and within it as the elements come, the target's first."""
    element, source = namer.elements, namer.sources
    sources = namer.places(source, paths.of_node[source]).rename({"path": "source"})
    names = sources.with_columns(
        template=nodes.document[element] % templates.count,
        element=element,
        path=paths.of_node[element],
        type=pl.Series(nodes.type[source]).cat.to(TYPE),
        value=pl.Series(templates.values(nodes.document[source], nodes.slot[source])),
    )
    return names.filter(pl.col("source") != TOO_LONG).sort("template", "element")


def _marks(
    nodes: Nodes, paths: Paths, namer: ElementNamer, templates: Templates, words: pl.DataType
) -> pl.DataFrame:
    """A segment counts as a name if it is one on either side."""
    node = np.flatnonzero((namer.names != 0) & (paths.of_node != TOO_LONG))
    places = namer.places(node, paths.of_node[node]).with_columns(
        pl.col("path").cast(pl.UInt32).cat.to(words),
        template=nodes.document[node] % templates.count,
    )
    return merged_marks(places)


def _frames(
    numbered: Numbered, template_count: int, limits: Limits, demands: Demands
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the target side and the observed side."""
    nodes, paths, _ = numbered
    slot = nodes.slot.copy()
    containers = np.flatnonzero(nodes.is_container)
    if_empty = np.where(nodes.type[containers] == JsonType.OBJECT.value, EMPTY_OBJECT, EMPTY_ARRAY)
    slot[containers] = np.where(nodes.is_leaf[containers], if_empty, NO_VALUE)
    slot[reordered(numbered, template_count)] = REORDERED
    is_wanted = (nodes.depth > 0) & ~nodes.are_marked(Mark.GAP)
    if limits.faults:
        is_wanted &= ~np.isin(nodes.document % template_count, list(limits.faults))
    columns = {"path": paths.of_node.view(np.uint32), "type": nodes.type, "slot": slot}
    numbers = {"target_node": nodes.numbers()} if demands.node_numbers else {}
    node = np.flatnonzero(is_wanted)
    rows = pl.DataFrame(
        [pl.Series(name, column.take(node)) for name, column in (columns | numbers).items()]
    )
    rows = rows.with_columns_seq(pl.col("path").cat.to(pl.Enum(pl.Series(paths.text))), _AS_TYPES)
    # A target's number is its template's, and the observed documents are numbered after them.
    document = nodes.document.take(node)
    targets = int(document.searchsorted(template_count))
    rows.insert_column(0, pl.Series("template", document % template_count))
    return rows[:targets], altered(rows[targets:], without=numbers)
