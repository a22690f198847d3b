"""Holds pairs to the limits on depth, leaves and paths. Those over one become rejects."""

import numpy as np

from pipeline.base.arrays.codes import Flags, Ints
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_DEPTH, MAX_PATH_BYTES, SIDES
from pipeline.engine.explode.nodes import Nodes
from pipeline.rules.options import FILE_FIELDS

BATCH_PATH_BYTES = 16 << 20
PAIR_PATH_BYTES = 128 << 20
TOO_MANY_PATH_BYTES = RecordError(
    "too_large", f"the pair's paths add up to more than {PAIR_PATH_BYTES >> 20} MiB"
)

Faults = dict[int, RecordError]
"""By template."""


def within_limits(nodes: Nodes, max_fields: Ints) -> tuple[Nodes, Faults]:
    """Takes a limit for each template. Drops the documents of those that are too deep or large."""
    count = len(max_fields)
    is_too_deep = (nodes.depth >= MAX_DEPTH) & nodes.is_container
    faults = _too_large(nodes.document[is_too_deep], count, f"is nested deeper than {MAX_DEPTH}")
    nodes = _without(nodes, faults, count).without_repeated_keys()

    in_document, roots = np.zeros(2 * count, np.int64), nodes.levels[0]
    is_leaf = nodes.is_leaf & ~nodes.is_gap
    in_document[nodes.document[roots]] = np.add.reduceat(is_leaf, roots, dtype=np.int64)
    leaves = in_document[:count] + in_document[count:]
    too_many = {
        template: RecordError(
            "too_many_fields",
            f"more leaves than max_fields, which a rules file can raise to {FILE_FIELDS}",
            f"the pair has {leaves[template]}, the limit is {max_fields[template]}",
        )
        for template in np.flatnonzero(leaves > max_fields).tolist()
    }
    return _without(nodes, too_many, count), faults | too_many


def with_too_long_a_path(nodes: Nodes, is_too_long: Flags, count: int) -> Faults:
    fault = f"has a path over {MAX_PATH_BYTES >> 10} KiB"
    return _too_large(nodes.document[is_too_long], count, fault)


def _too_large(documents: Ints, count: int, fault: str) -> Faults:
    """Of two faulty sides, the target is named."""
    return {
        document % count: RecordError(
            "too_large", f"the {SIDES[document // count]} document {fault}"
        )
        for document in np.unique(documents)[::-1].tolist()
    }


def _without(nodes: Nodes, faults: Faults, count: int) -> Nodes:
    return nodes.keep(~np.isin(nodes.document % count, list(faults))) if faults else nodes
