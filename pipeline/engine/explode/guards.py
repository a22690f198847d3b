"""Keeps a record's own `arrays` and `null_is_absent` away from the paths that the file guards.

With `critical_fields: [/valves/0/open]`, a record that keyed `/valves` by `id` would have no such
path. So the paths are first numbered under the file's options alone. An array that is guarded
there, or has a guarded path below it on either side, keeps the file's naming.
"""

from dataclasses import replace

import numpy as np

from pipeline.base.arrays.codes import Flags, Ints, encode_together
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.nodes import Nodes
from pipeline.engine.explode.paths import TOO_LONG, Paths
from pipeline.engine.explode.templates import Templates
from pipeline.rules.ruleset import Ruleset

_ROOT = 0


def all_guarded(nodes: Nodes) -> Nodes:
    return replace(nodes, is_guarded=np.ones(len(nodes.type), np.bool_))


def with_guards(
    nodes: Nodes, paths: Paths, sources: Ints, templates: Templates, rules: BatchRules
) -> Nodes:
    """`paths` and the `sources` of names are those under the file's options. Drops absent nulls."""
    ruleset = rules.of_pair.take(templates.pair_of_document).take(nodes.document)
    path = np.where(paths.of_node == TOO_LONG, _ROOT, paths.of_node)
    is_guarded = path != _ROOT
    is_guarded[is_guarded] = rules.flags(
        Ruleset.guards, ruleset[is_guarded], path[is_guarded], paths.text
    )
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
