"""Gives the nodes of some templates their paths, within the limits and the file's guards."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.base.arrays.codes import Flags, Ints, encode_together
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import MAX_DEPTH, MAX_PATH_BYTES, SIDES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.batch_size import NoRoomError
from pipeline.engine.explode.documents import Documents, Mark
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes, nodes_of
from pipeline.engine.explode.paths import TOO_LONG, Paths, number_paths
from pipeline.engine.explode.templates import Templates
from pipeline.rules.options import FILE_FIELDS
from pipeline.rules.ruleset import Ruleset

BATCH_PATH_BYTES = 16 << 20
PAIR_PATH_BYTES = 128 << 20
_ROOT = 0


class Limits:
    """Holds templates to the limits on depth, leaves and paths. Those over one become rejects."""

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
        roots, is_leaf = nodes.levels[0], nodes.is_leaf & ~nodes.are_marked(Mark.GAP)
        in_document[nodes.document[roots]] = np.add.reduceat(is_leaf, roots, dtype=np.int64)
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


class Numbered(NamedTuple):
    nodes: Nodes
    paths: Paths
    namer: ElementNamer


def settled(
    documents: Documents, options: Ints, rules: BatchRules
) -> tuple[Templates, Limits, list[Numbered]]:
    """Returns the templates, and the passes over them. The last one has the paths that count.

    `options` is as for `Templates.by_shape`.
    """
    templates = Templates.by_shape(documents, options)
    while True:
        limits = Limits(templates.count)
        passes = list(_passes(templates, rules, limits))
        # The values that name elements are part of paths, so a template's pairs must agree on them.
        finer = templates.split_by_values(
            np.concatenate([nodes.document[namer.sources] for nodes, _, namer in passes]),
            np.concatenate([nodes.slot[namer.sources] for nodes, _, namer in passes]),
        )
        if finer.count == templates.count:
            return templates, limits, passes
        templates = finer


def _passes(templates: Templates, rules: BatchRules, limits: Limits) -> Iterator[Numbered]:
    """Numbers the paths of the nodes that count. Any pass before the last is for `_with_guards`."""
    ruleset = rules.of_pair.take(templates.pair_of_document)
    nodes = nodes_of(templates.shapes())
    limits.check_depth(nodes)
    nodes = limits.within(nodes).without_repeated_keys()
    if rules.option("guards_against_own_paths").any():
        yield (first := _paths(_all_guarded(nodes), templates, rules, limits))
        nodes = _with_guards(first, templates, rules)
    elif (null_is_absent := rules.option("null_is_absent").take(ruleset)).any():
        nodes = nodes.without_null_members(null_is_absent.take(nodes.document))
    limits.check_leaves(nodes, rules.option("max_fields").take(ruleset[: templates.count]))
    yield _paths(limits.within(nodes), templates, rules, limits)


def _paths(nodes: Nodes, templates: Templates, rules: BatchRules, limits: Limits) -> Numbered:
    is_one_pair = len(templates.of_pair) == 1
    namer = ElementNamer(nodes, templates, rules)
    try:
        paths = number_paths(
            nodes, namer.name_level, PAIR_PATH_BYTES if is_one_pair else BATCH_PATH_BYTES
        )
    except NoRoomError:
        if not is_one_pair:
            raise
        fault = f"the pair's paths add up to more than {PAIR_PATH_BYTES >> 20} MiB"
        limits.faults[0] = RecordError("too_large", fault)
        return _paths(limits.within(nodes), templates, rules, limits)
    limits.check_paths(nodes, paths.of_node == TOO_LONG)
    return Numbered(nodes, paths, namer)


def _all_guarded(nodes: Nodes) -> Nodes:
    return replace(nodes, is_guarded=np.ones(len(nodes.type), np.bool_))


def _with_guards(first: Numbered, templates: Templates, rules: BatchRules) -> Nodes:
    """Keeps a record's own `arrays` and `null_is_absent` away from the paths that the file guards.

    With `critical_fields: [/valves/0/open]`, a record that keyed `/valves` by `id` would have no
    such path. So the `first` pass goes by the file's options alone. An array that is guarded there,
    or has a guarded path below it on either side, keeps that naming.
    """
    nodes, paths, sources = first.nodes, first.paths, first.namer.sources
    ruleset = rules.of_pair.take(templates.pair_of_document).take(nodes.document)
    path = np.where(paths.of_node == TOO_LONG, _ROOT, paths.of_node)
    is_below_root, is_guarded = path != _ROOT, np.zeros(len(path), np.bool_)
    places = first.namer.places(np.flatnonzero(is_below_root), path[is_below_root])
    asked = ruleset[is_below_root], places, paths.text
    is_guarded[is_below_root] = rules.ask(Ruleset.guards, *asked)
    if rules.book.parents.patterns:
        # A required member that is absent has no node, so its parent stands in for it.
        is_parent = rules.ask(lambda ruleset, found: bool(ruleset.required_keys(found)), *asked)
        is_guarded[is_below_root] |= (is_parent != 0) & nodes.is_container[is_below_root]
    place, _, _ = encode_together(nodes.document % templates.count, path)
    is_held = np.isin(place, place[_with_containers(nodes, is_guarded)])
    # Dropping the null that names an element would rename it.
    is_guarded[sources] |= is_held[nodes.parent[nodes.parent[sources]]]
    null_is_absent = np.where(
        is_guarded,
        rules.option("null_is_absent", of_the_file=True).take(ruleset),
        rules.option("null_is_absent").take(ruleset),
    )
    return replace(nodes, is_guarded=is_held).without_null_members(null_is_absent)


def _with_containers(nodes: Nodes, flags: Flags) -> Flags:
    flags = flags.copy()
    for level in reversed(nodes.levels[1:]):
        flags[nodes.parent[level[flags[level]]]] = True
    return flags
