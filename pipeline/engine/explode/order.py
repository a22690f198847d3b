"""The order of elements: where it must not count, and where it must.

In an `unordered` array, objects and arrays have no names, and are numbered. So the observed ones
are moved to the places of their partners, and pairs that came in any order share a template again.
A gap keeps the number of a target's element that has no partner:

    target     [{"p": 80}, {"p": 443}, {"p": 22}]
    observed   [{"p": 22}, {"p": 80}]
    becomes    [{"p": 80}, gap, {"p": 22}]
"""

import numpy as np
import polars as pl

from pipeline.base.arrays.codes import (
    Flags,
    Ints,
    earlier_uses,
    encode_arrow,
    encode_rows,
    encode_runs,
    encode_together,
    spread,
)
from pipeline.engine.batch_size import MOST_ROWS, require_room
from pipeline.engine.explode.documents import NO_VALUE, Documents, Mark
from pipeline.engine.explode.nodes import Nodes
from pipeline.engine.explode.passes import Numbered
from pipeline.engine.explode.templates import Templates
from pipeline.engine.frames import TYPE
from pipeline.rules.checks.check import OBSERVED
from pipeline.rules.checks.numbers import Numbers
from pipeline.rules.checks.strings import Strings

_NONE = -1


def paired(numbered: Numbered, templates: Templates, depth: int) -> Documents | None:
    """Pairs the elements at one depth. Returns None if all stand where they should."""
    nodes, paths, namer = numbered
    elements, folds = namer.to_pair[depth]
    side, template = np.divmod(nodes.document.take(elements), templates.count)
    array, _, _ = encode_together(template, paths.of_node.take(nodes.parent.take(elements)) + 1)
    in_target, in_observed = (np.bincount(array, side == number).take(array) for number in (0, 1))
    has_a_choice = in_target * in_observed > 1
    if not has_a_choice.any():
        return None
    elements, folds, array = elements[has_a_choice], folds[has_a_choice], array[has_a_choice]

    # From here on, a row is an element of a real document.
    document, which = templates.for_every_document(nodes.document.take(elements))
    side, pair = np.divmod(document, templates.documents.pairs)
    array, _, _ = encode_together(pair, array.take(which))
    content = _contents(nodes, elements, folds, templates.documents, document, which)
    number = partners(array, content, is_target=side == 0)

    row = np.flatnonzero(side)
    place, mover = (
        row[np.argsort(array[row], kind="stable")],
        row[np.lexsort((number[row], array[row]))],
    )
    is_first = np.diff(array[mover], prepend=_NONE) != 0
    gaps = np.where(is_first, number[mover], np.diff(number[mover], prepend=0) - 1)
    changes = (place != mover) | (gaps > 0)
    if not changes.any():
        return None
    place, mover, node = place[changes], mover[changes], nodes.positions[elements[which]]
    splicer, gap = templates.splicer(), bytes([Mark.GAP]) + b"{}"
    splicer.put(document[place], node[place], node[mover], before=gap, times=gaps[changes])
    return splicer.spliced()


def partners(array: Ints, content: Ints, is_target: Flags) -> Ints:
    """Numbers elements from 0, so that each meets an equal one, and the rest meet in their order.

    >>> content, is_target = np.array([80, 443, 22, 443, 23, 80, 25]), np.arange(7) < 3
    >>> partners(np.zeros(7, int), content, is_target).tolist()
    [0, 1, 2, 1, 2, 0, 3]
    """
    number = np.where(is_target, earlier_uses(2 * array + is_target), _NONE)
    row = np.arange(len(array))
    for kind in (encode_together(array, content)[0], array):
        # The second of a kind on one side meets the second on the other.
        couple, _, _ = encode_together(kind[row], earlier_uses(2 * kind[row] + is_target[row]))
        of_couple = np.full(len(row), _NONE)
        of_couple[couple[is_target[row]]] = number[row[is_target[row]]]
        number[row] = of_couple.take(couple)
        row = row[np.bincount(couple).take(couple) == 1]
    extra = row[~is_target[row]]
    in_target = np.bincount(array, is_target).astype(np.int64)
    number[extra] = in_target.take(array[extra]) + earlier_uses(array[extra])
    return number


def _contents(
    nodes: Nodes, elements: Ints, folds: Flags, documents: Documents, document: Ints, which: Ints
) -> Ints:
    """Returns equal codes for equal elements: those with equal leaves at the same inner paths."""
    owner, inner_path = np.full(len(nodes.type), _NONE), np.zeros(len(nodes.type), np.int64)
    owner[elements] = np.arange(len(elements))
    for level in nodes.levels[nodes.depth[elements[0]] + 1 :]:
        if len(below := level[owner.take(nodes.parent.take(level)) != _NONE]):
            parent, step = nodes.parent.take(below), nodes.step.take(below)
            owner[below] = owner.take(parent)
            codes, _, _ = encode_together(inner_path.take(parent), step - step.min())
            inner_path[below] = codes + inner_path.max() + 1
    leaves = np.flatnonzero((owner != _NONE) & nodes.is_leaf)
    leaves = leaves[np.lexsort((inner_path[leaves], owner[leaves]))]
    sizes = np.bincount(owner[leaves])
    require_room(sizes.take(which).sum(), 4 * MOST_ROWS, documents.pairs)

    row, leaf = spread(sizes, which)
    slot = np.where(nodes.is_container[leaves], NO_VALUE, nodes.slot[leaves])
    text, texts = encode_arrow(documents.values(document.take(row), slot.take(leaf)))
    kind, example = encode_rows(inner_path[leaves], nodes.type[leaves])
    case, kind_of_case, text_of_case = encode_together(kind.take(leaf), text)
    leaf_of_case = leaves[example[kind_of_case]]
    cases = pl.DataFrame(
        {
            "observed_type": pl.Series(nodes.type[leaf_of_case]).cat.to(TYPE),
            "observed_value": texts.take(text_of_case),
        }
    )

    def equal_leaves(fold_case: bool) -> Ints:
        typed = cases.with_columns(fold_case=fold_case)
        meaning = typed.select(
            pl.coalesce(Numbers.meanings(typed), Strings.meanings(typed), OBSERVED)
        )
        codes = encode_arrow(meaning.to_series().to_arrow())[0]
        return encode_together(kind_of_case, codes)[0].take(case)

    codes = equal_leaves(fold_case=False)
    if folds.any():
        codes = np.where(folds.take(which).take(row), equal_leaves(fold_case=True), codes)
    return encode_runs(codes, sizes.take(which))


def reordered(numbered: Numbered, template_count: int) -> Ints:
    """Returns the `ordered` arrays, of both sides, whose shared elements stand in another order."""
    nodes, paths, namer = numbered
    if not len(element := namer.in_order):
        return element
    side, template = np.divmod(nodes.document.take(element), template_count)
    columns = {"template": template, "path": paths.of_node.take(element), "element": element}
    elements = pl.DataFrame(columns | {"array": nodes.parent.take(element)})
    target, observed = (elements.filter(side == number) for number in (0, 1))
    shared = target.join(observed, ["template", "path"], maintain_order="left")
    goes_back = (pl.col("element_right").diff() < 0) & (pl.col("array").diff() == 0)
    return shared.filter(goes_back).select("array", "array_right").to_numpy().ravel()
