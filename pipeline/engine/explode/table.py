"""Builds the long table of a batch of pairs.

Pairs of one shape share a template, and the frames hold each template's rows once. In place of a
value, a row has the slot at which every pair of the template keeps its own.

>>> side = pa.array([b'{"rpm": 900}', b'{"rpm": 880}'], pa.large_binary())
>>> table = explode(side, side, BatchRules.from_options({}, pairs=2))
>>> table.target.rows(named=True)
[{'template': 0, 'path': '/rpm', 'type': 'number', 'slot': 0}]
>>> table.with_values("target", pl.Series(["a", "b"])).rows()
[('a', '/rpm', '900', 'number'), ('b', '/rpm', '880', 'number')]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import (
    Bools,
    Ints,
    bytes_and_offsets,
    encode,
    encode_arrow,
    encode_together,
)
from pipeline.engine.batch_rules import NAME_BITS, WRITTEN, BatchRules, merge_name_bits
from pipeline.engine.columns import TEXT, concat
from pipeline.engine.explode.cutting import cut_documents
from pipeline.engine.explode.documents import (
    EMPTY_ARRAY,
    EMPTY_OBJECT,
    NO_VALUE,
    Documents,
    Templates,
)
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import build_nodes, enforce_limits, long_path_errors
from pipeline.engine.frames import TYPE, BatchTooLargeError, errors_by_pair, repeat_for_pairs
from pipeline.rules.effects import Effect
from pipeline.support.errors import RecordError
from pipeline.syntax.values import MAX_PATH_BYTES, JsonType

BATCH_PATH_BYTES = 16 << 20
PAIR_PATH_BYTES = 128 << 20
_TOO_MANY_PATH_BYTES = RecordError(
    "too_large", f"the pair's paths add up to more than {PAIR_PATH_BYTES >> 20} MiB"
)
_TOO_LONG = -1
_AS_TYPES = pl.col("type").cat.to(TYPE)


@dataclass(frozen=True)
class LongTable:
    target: pl.DataFrame
    """A row for each leaf and container of each `template`: its `path`, `type` and `slot`.

    Any further column goes with the judged rows, where the target has their path.
    """
    observed: pl.DataFrame
    """The rows of the observed documents, with the same four columns."""
    paths: pa.Array
    """The categories of the enum `path`."""
    names: pl.DataFrame | None
    """The `path` of each named element, and each `source` of its name."""
    name_bits: pl.DataFrame | None
    """The `NAME_BITS` of each `template` and `path` with a name in it, if they matter."""
    ordered_elements: pl.DataFrame | None
    """The elements of `ordered` arrays, in order: `template`, `is_observed`, `array`, `path`."""
    template_of_pair: Ints
    documents: Documents
    """The values, by pair and slot."""
    errors: dict[int, RecordError]
    """The pairs that are rejects. Their templates have no rows."""
    effects: Sequence[Effect]
    known_secret_elements: pl.DataFrame | None = None
    """Each `template` and `path` of a target's element whose name is known to be secret."""

    def per_template(self, number_of_pair: Ints) -> Ints:
        """Returns for each template the number of one of its pairs."""
        numbers = np.zeros(self.template_of_pair.max() + 1, np.int32)
        numbers[self.template_of_pair] = number_of_pair
        return numbers

    def with_paths(self, more: pl.Series) -> "LongTable":
        """Adds categories to the enum `path`, for rows that no document has."""
        paths = pc.unique(pa.concat_arrays([self.paths, more.to_arrow().cast(TEXT)]))
        if len(paths) == len(self.paths):
            return self
        path = cast_paths(pl.Enum(pl.Series(paths)))
        name_bits, ordered = self.name_bits, self.ordered_elements
        return replace(
            self,
            target=self.target.with_columns(path),
            observed=self.observed.with_columns(path),
            name_bits=None if name_bits is None else name_bits.with_columns(path),
            ordered_elements=None if ordered is None else ordered.with_columns(path),
            paths=paths,
        )

    def with_name_bits(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds the `NAME_BITS` of each row's `template` and `path`. Rows may have some already."""
        if self.name_bits is not None:
            lacking = (item for item in self.name_bits.schema.items() if item[0] not in rows)
            rows = rows.with_columns(pl.lit(None, type_).alias(name) for name, type_ in lacking)
            rows = rows.update(self.name_bits, on=["template", "path"], maintain_order="left")
        name_bits = [rows[name].fill_null(0) for name in (*NAME_BITS, WRITTEN) if name in rows]
        return rows.with_columns(name_bits) if name_bits else rows

    def with_values(self, side: str, doc_ids: pl.Series) -> pl.DataFrame:
        """Returns `(doc_id, path, value, type)` for every leaf on one side of every pair."""
        rows = getattr(self, side).filter(pl.col("slot") != NO_VALUE)
        rows = repeat_for_pairs(rows, "template", self.template_of_pair)
        rows = rows.sort("pair", maintain_order=True)
        values = self.documents.values_of(side, rows["pair"].to_numpy(), rows["slot"].to_numpy())
        return rows.select(
            doc_ids[rows["pair"]].alias("doc_id"), "path", values.alias("value"), "type"
        )


def cast_paths(longer: pl.DataType) -> pl.Expr:
    """Casts the path columns to an enum that has more categories at its end, and so equal codes."""
    return pl.col("^(path|array)$").to_physical().cast(pl.UInt32).cat.to(longer)


class ExplodeOptions(NamedTuple):
    """What targets from layers or peers need of the long table."""

    node_numbers: bool = False
    """Whether each row of the target has its `target_node`: its number within its document."""
    template_key: Ints | None = None
    """Pairs share a template only if they have the same code here."""


DEFAULT_OPTIONS = ExplodeOptions()


def explode(
    target: pa.Array,
    observed: pa.Array,
    rules: BatchRules,
    options: ExplodeOptions = DEFAULT_OPTIONS,
) -> LongTable:
    """Builds the long table. Raises `BatchTooLargeError` if the batch has to be split."""
    max_fields = np.take([ruleset.max_fields for ruleset in rules.rulesets], rules.of_pair)
    key, _, _ = encode_together(rules.naming_of_ruleset.take(rules.of_pair), max_fields)
    if options.template_key is not None:
        key, _, _ = encode_together(key, options.template_key)
    templates = Templates.by_shape(cut_documents(target, observed), key)
    nodes, over_a_limit = enforce_limits(
        build_nodes(templates.shapes()), max_fields[templates.pair_of_document[: templates.count]]
    )
    errors = errors_by_pair(over_a_limit, templates.of_pair)
    namer, is_one_pair = ElementNamer(nodes, templates, rules), len(max_fields) == 1
    try:
        paths = _number_paths(namer, PAIR_PATH_BYTES if is_one_pair else BATCH_PATH_BYTES)
    except BatchTooLargeError:
        if not is_one_pair:
            raise
        empty = pa.array([b"{}"], pa.large_binary())
        return replace(explode(empty, empty, rules, options), errors={0: _TOO_MANY_PATH_BYTES})
    table = _build_table(namer, paths, rules, options)
    return replace(table, errors=errors | table.errors)


@dataclass(frozen=True)
class _Paths:
    of_node: Ints
    """A position in `text`, or `_TOO_LONG`."""
    text: pa.Array


def _number_paths(namer: ElementNamer, max_bytes: int) -> _Paths:
    """Numbers the distinct paths of the namer's nodes, level by level, and spells each once.

    The namer may split templates on the way. All the paths together may take `max_bytes`.

    >>> sides = pa.array([b'{"a/b": [1]}', b'{"a/b": {"0": 1}}'], pa.large_binary())
    >>> templates = Templates(cut_documents(sides[:1], sides[1:]), codes=np.array([0]))
    >>> rules = BatchRules.from_options({}, pairs=1)
    >>> namer = ElementNamer(build_nodes(templates.shapes()), templates, rules)
    >>> paths = _number_paths(namer, max_bytes=100)
    >>> paths.of_node.tolist(), paths.text.to_pylist()
    ([0, 1, 2, 0, 1, 2], ['', '/a~1b', '/a~1b/0'])
    """
    keys = _escape_keys(namer.nodes.keys)
    # Within the loop, a path's number counts from the start of its level. A null is too long.
    by_level = [pa.array([""], TEXT)]
    for depth in range(1, len(namer.nodes.levels)):
        named = namer.name_level(depth, paths_above=by_level[-1])
        nodes, of_node, level = namer.nodes, namer.path, namer.nodes.levels[depth]
        segment, segments = _encode_segments(nodes.step.take(level), keys)
        if named:
            segment[named.rows] = len(segments) + named.codes
            names = concat(_escape_keys(named.names), named.suffixes)
            segments = pa.concat_arrays([segments, names])
        path, above, segment = encode_together(of_node.take(nodes.parent.take(level)), segment)
        head_sizes = _byte_lengths(by_level[-1]).take(above)
        sizes = head_sizes + len("/") + _byte_lengths(segments).take(segment)
        is_too_long = sizes > MAX_PATH_BYTES
        max_bytes -= int(sizes[~is_too_long].sum())
        if max_bytes < 0:
            raise BatchTooLargeError
        head = by_level[-1].take(pa.array(above, mask=is_too_long))
        tail = segments.take(pa.array(segment, mask=is_too_long))
        # The key "0" and the index 0 are different steps to one path.
        same, distinct = encode_arrow(concat(head, "/", tail))
        of_node[level] = same.take(path)
        by_level.append(distinct)
    first_of_level = np.cumsum([0, *map(len, by_level)], dtype=np.int32)
    of_node = namer.path + first_of_level.take(namer.nodes.depth)
    return _drop_long_paths(of_node, pa.concat_arrays(by_level))


def _encode_segments(step: Ints, keys: pa.Array) -> tuple[Ints, pa.Array]:
    """Returns a code for each step, and the text of the distinct keys and indexes."""
    shift = max(-int(step.min()), 0)
    codes, shifted = encode(step + shift)
    distinct = shifted - shift
    is_index = distinct < 0
    indexes = pa.array(-1 - distinct, mask=~is_index).cast(TEXT)
    return np.array(codes), pc.coalesce(indexes, keys.take(pa.array(distinct, mask=is_index)))


def _drop_long_paths(of_node: Ints, text: pa.Array) -> _Paths:
    if not text.null_count:
        return _Paths(of_node, text)
    fits = text.is_valid().to_numpy(zero_copy_only=False)
    renumbered = np.where(fits, np.cumsum(fits, dtype=np.int32) - 1, _TOO_LONG)
    return _Paths(renumbered.take(of_node), text.drop_null())


def _byte_lengths(texts: pa.Array) -> Ints:
    sizes: Ints = np.diff(bytes_and_offsets(texts)[1])
    return np.where(texts.is_null(), MAX_PATH_BYTES, sizes) if texts.null_count else sizes


def _escape_keys(keys: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(keys, "~", "~0"), "/", "~1")


def _build_table(
    namer: ElementNamer, paths: _Paths, rules: BatchRules, options: ExplodeOptions
) -> LongTable:
    nodes, templates = namer.nodes, namer.templates
    has_row = (nodes.depth > 0) & ~nodes.is_gap
    if too_long := long_path_errors(nodes, paths.of_node == _TOO_LONG, templates.count):
        has_row &= ~np.isin(nodes.document % templates.count, list(too_long))
    path_enum = pl.Enum(pl.Series(paths.text))
    target, observed = _rows_by_side(namer, paths, has_row, path_enum, options)
    names = _named_elements(namer, paths) if namer.has_names else None
    needs_name_bits = bool(namer.folded.any() or namer.written.any())
    if names is not None and not needs_name_bits:
        named_paths = pl.Series(paths.text)[names["path"].unique()]
        needs_name_bits = rules.book.secrecy.depends_on_names(named_paths)
    ordered = _list_ordered(namer, paths, has_row, path_enum) if namer.is_in_order.any() else None
    return LongTable(
        target=target,
        observed=observed,
        paths=paths.text,
        names=names,
        name_bits=_name_bits(namer, paths, path_enum) if needs_name_bits else None,
        ordered_elements=ordered,
        template_of_pair=templates.of_pair,
        documents=templates.documents,
        errors=errors_by_pair(too_long, templates.of_pair),
        effects=namer.effects,
    )


def _rows_by_side(
    namer: ElementNamer, paths: _Paths, has_row: Bools, path_enum: pl.Enum, options: ExplodeOptions
) -> tuple[pl.DataFrame, pl.DataFrame]:
    nodes, template_count = namer.nodes, namer.templates.count
    slot = nodes.slot.copy()
    containers = np.flatnonzero(nodes.is_container)
    if_empty = np.where(nodes.type[containers] == JsonType.OBJECT.value, EMPTY_OBJECT, EMPTY_ARRAY)
    slot[containers] = np.where(nodes.is_leaf[containers], if_empty, NO_VALUE)
    columns = {"path": paths.of_node.view(np.uint32), "type": nodes.type, "slot": slot}
    numbers = {"target_node": nodes.numbers()} if options.node_numbers else {}
    node = np.flatnonzero(has_row)
    rows = pl.DataFrame(
        [pl.Series(name, column.take(node)) for name, column in (columns | numbers).items()]
    )
    rows = rows.with_columns_seq(pl.col("path").cat.to(path_enum), _AS_TYPES)
    # A target's number is its template's, and the observed documents are numbered after them.
    document = nodes.document.take(node)
    targets = int(document.searchsorted(template_count))
    rows.insert_column(0, pl.Series("template", document % template_count))
    return rows[:targets], rows[targets:, ["template", *columns]]


def _named_elements(namer: ElementNamer, paths: _Paths) -> pl.DataFrame:
    """Returns `LongTable.names`, by `template` and then in document order, the target's first."""
    nodes, templates = namer.nodes, namer.templates
    source = np.flatnonzero(namer.is_source & (paths.of_node != _TOO_LONG))
    # A source is a member of its element, unless the element names itself.
    element = np.where(nodes.step[source] < 0, source, nodes.parent[source])
    sources = namer.places(source, paths.of_node[source]).rename({"path": "source"})
    return sources.with_columns(
        template=nodes.document[element] % templates.count,
        element=element,
        path=paths.of_node[element],
        type=pl.Series(nodes.type[source]).cat.to(TYPE),
        value=pl.Series(templates.values(nodes.document[source], nodes.slot[source])),
    ).sort("template", "element")


def _name_bits(namer: ElementNamer, paths: _Paths, path_enum: pl.Enum) -> pl.DataFrame:
    """Returns `LongTable.name_bits`. A segment counts as a name if it is one on either side."""
    node = np.flatnonzero((namer.names != 0) & (paths.of_node != _TOO_LONG))
    places = namer.places(node, paths.of_node[node]).with_columns(
        pl.col("path").cast(pl.UInt32).cat.to(path_enum),
        template=namer.nodes.document[node] % namer.templates.count,
    )
    return merge_name_bits(places)


def _list_ordered(
    namer: ElementNamer, paths: _Paths, has_row: Bools, path_enum: pl.Enum
) -> pl.DataFrame:
    element = np.flatnonzero(namer.is_in_order & has_row)
    side, template = np.divmod(namer.nodes.document[element], namer.templates.count)
    array, path = (
        pl.Series(paths.of_node[node], dtype=pl.UInt32).cat.to(path_enum)
        for node in (namer.nodes.parent[element], element)
    )
    return pl.DataFrame(
        {"template": template, "is_observed": side > 0, "array": array, "path": path}
    )
