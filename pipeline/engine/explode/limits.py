"""Holds templates to the limits on depth, leaves and paths. Those over a limit become rejects."""

import numpy as np

from pipeline.base.arrays.codes import Flags, Ints
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_DEPTH, MAX_PATH_BYTES, SIDES
from pipeline.engine.explode.nodes import Nodes
from pipeline.rules.options import FILE_FIELDS


class Limits:
    def __init__(self, templates: int) -> None:
        self._templates = templates
        self.faults: dict[int, RecordError] = {}
        """The templates that are over a limit."""

    def check_depth(self, nodes: Nodes) -> None:
        is_too_deep = (nodes.depth >= MAX_DEPTH) & nodes.is_container
        self._refuse(nodes.document[is_too_deep], f"is nested deeper than {MAX_DEPTH}")

    def check_leaves(self, nodes: Nodes, max_fields: Ints) -> None:
        """`max_fields` has a limit for each template."""
        in_document = np.zeros(2 * self._templates, np.int64)
        roots = nodes.levels[0]
        in_document[nodes.document[roots]] = np.add.reduceat(nodes.is_leaf, roots, dtype=np.int64)
        in_target, in_observed = np.split(in_document, 2)
        leaves = in_target + in_observed
        for template in np.flatnonzero(leaves > max_fields).tolist():
            self.faults[template] = RecordError(
                "too_many_fields",
                f"more leaves than max_fields, which a rules file can raise to {FILE_FIELDS}",
                f"the pair has {leaves[template]}, the limit is {max_fields[template]}",
            )

    def check_paths(self, nodes: Nodes, is_too_long: Flags) -> None:
        self._refuse(nodes.document[is_too_long], f"has a path over {MAX_PATH_BYTES >> 10} KiB")

    def within(self, nodes: Nodes) -> Nodes:
        """Drops both documents of each template that is over a limit."""
        if not self.faults:
            return nodes
        return nodes.keep(~np.isin(nodes.document % self._templates, list(self.faults)))

    def _refuse(self, documents: Ints, fault: str) -> None:
        for document in np.unique(documents).tolist():
            side, template = divmod(document, self._templates)
            error = RecordError("too_large", f"the {SIDES[side]} document {fault}")
            self.faults.setdefault(template, error)
