"""Names array elements by a member or by their own value, where the rules ask for it.

With `{"field": "/sensors", "key": "id"}`, the first element below is `/sensors/inlet`. The scalar
that gives the name is called its source; a key of several members has a source for each. A name's
later uses in one array are numbered, and so are the elements that lack a source:

    {"sensors": [{"id": "inlet"}, {"id": "inlet"}, {}]}

>>> array, name = np.array([0, 0, 0]), np.array([0, 0, 1])
>>> codes, names, suffixes = _numbered(array, name, pa.array(["inlet", None], TEXT))
>>> concat(names, suffixes).take(codes).to_pylist()
['inlet', 'inlet~#2', '~#1']
"""

from functools import cache, reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import (
    Ints,
    encode_arrow,
    encode_objects,
    encode_rows,
    encode_together,
)
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.canonical import element_name
from pipeline.base.patterns import Place
from pipeline.base.vocabulary import JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.nodes import Nodes
from pipeline.engine.explode.templates import Templates
from pipeline.rules.book import Naming
from pipeline.rules.options import ArrayNaming

_NO_SOURCE = -1
_NO_KEY = -1

Spelled = tuple[Ints, pa.Array]
"""A code for each element's name, and the distinct names. Null is no name."""


class Named(NamedTuple):
    """The elements of one level that go by name."""

    rows: Ints
    """Their positions within the level."""
    codes: Ints
    """For each, a position in `names` and `suffixes`."""
    names: pa.Array
    suffixes: pa.Array
    """Empty, or a number such as `~#2`. Unlike a name, a suffix is not escaped in a path."""


class ElementNamer:
    def __init__(self, nodes: Nodes, templates: Templates, rules: BatchRules) -> None:
        self._nodes, self._templates, self._rules = nodes, templates, rules
        self._ruleset_of_document = rules.of_pair.take(templates.pair_of_document)
        self._key_code = cache(lambda key: nodes.keys.index(key).as_py())
        self.elements: Ints = np.empty(0, np.intp)
        """The elements that got a name, once for each of their `sources`."""
        self.sources: Ints = np.empty(0, np.intp)
        """The nodes whose values have gone into those names."""
        self.names, self.folded = np.zeros((2, len(nodes.type) * rules.names_elements), np.uint64)
        """For each node, as in a `Place`. Empty if the rules name no elements."""

    def name_level(self, depth: int, path_of_node: Ints, paths_above: pa.Array) -> Named | None:
        """Which arrays are named depends on their paths, so the level above has to be done."""
        if not self._rules.names_elements:
            return None
        nodes, level = self._nodes, self._nodes.levels[depth]
        for marks in (self.names, self.folded) if len(self.elements) else ():
            marks[level] = marks.take(nodes.parent.take(level))
        naming_of_node, namings = self._namings(depth - 1, path_of_node, paths_above)
        rows = np.flatnonzero(naming_of_node.take(nodes.parent.take(level)))
        if not len(rows):
            return None
        elements = level.take(rows)
        array = nodes.parent.take(elements)
        naming = naming_of_node.take(array)
        parts = np.take([len(naming.folds) if naming else 0 for naming in namings], naming)
        sources = np.stack(
            [self._sources(depth, elements, naming_of_node, namings, n) for n in range(parts.max())]
        )
        sources[:, (sources != _NO_SOURCE).sum(axis=0) < parts] = _NO_SOURCE
        self._note(elements, sources, naming, namings)
        has_name, bit = sources[0] != _NO_SOURCE, np.uint64(1 << depth - 1)
        is_folded = np.take([bool(naming and any(naming.folds)) for naming in namings], naming)
        self.names[elements[has_name]] |= bit
        self.folded[elements[has_name & is_folded]] |= bit
        spelled = (
            self._spell(source, np.take([_folds(naming, part) for naming in namings], naming))
            for part, source in enumerate(sources)
        )
        return Named(rows, *_numbered(array, *reduce(_joined, spelled)))

    def places(self, node: Ints, path: Ints) -> pl.DataFrame:
        """Takes some nodes with their paths, and adds the `MARKS` if any element has a name."""
        marks = {"names": self.names, "folded": self.folded} if len(self.elements) else {}
        return pl.DataFrame({"path": path} | {name: one.take(node) for name, one in marks.items()})

    def _namings(
        self, depth: int, path_of_node: Ints, paths: pa.Array
    ) -> tuple[Ints, list[Naming | None]]:
        """Returns for every node a position in a list of namings. The first is None: by index."""
        nodes, level = self._nodes, self._nodes.levels[depth]
        arrays = level[nodes.type.take(level) == JsonType.ARRAY.value]
        ruleset = self._ruleset_of_document.take(nodes.document.take(arrays))
        path = path_of_node.take(arrays)
        is_guarded = np.zeros_like(path) if nodes.is_guarded is None else nodes.is_guarded[arrays]
        folded = self.folded.take(arrays)
        folding, _ = encode_arrow(pa.array(folded))
        case, example = encode_rows(ruleset, path, is_guarded.astype(np.int8), folding)
        texts = paths.take(path[example]).fill_null("").tolist()
        found = map(
            self._rules.naming,
            ruleset[example].tolist(),
            map(Place, texts, repeat(0), folded[example].tolist()),
            is_guarded[example].tolist(),
        )
        naming_of_case, namings = encode_objects([None, *found])
        naming_of_node = np.zeros(len(nodes.type), np.int32)
        naming_of_node[arrays] = naming_of_case[1:].take(case)
        return naming_of_node, namings

    def _sources(
        self,
        depth: int,
        elements: Ints,
        naming_of_node: Ints,
        namings: list[Naming | None],
        part: int,
    ) -> Ints:
        """Returns the node whose value is this part of each element's name, or `_NO_SOURCE`."""
        nodes = self._nodes
        is_unordered = np.array(
            [bool(naming and naming.entry.unordered and not part) for naming in namings]
        )
        members = (naming.entry.members[part:] if naming else () for naming in namings)
        key = np.array([self._key_code(rest[0]) if rest else _NO_KEY for rest in members])

        def naming_of(element: Ints) -> Ints:
            return naming_of_node.take(nodes.parent.take(element))

        source_of_node = np.full(len(nodes.type), _NO_SOURCE, np.int32)
        unordered = elements[is_unordered.take(naming_of(elements))]
        source_of_node[unordered] = unordered
        if depth + 1 < len(nodes.levels):
            below = nodes.levels[depth + 1]
            step, element = nodes.step.take(below), nodes.parent.take(below)
            is_the_key = (step >= 0) & (step == key.take(naming_of(element)))
            source_of_node[element[is_the_key]] = below[is_the_key]
        source = source_of_node.take(elements)
        return np.where(nodes.is_container.take(source), _NO_SOURCE, source)

    def _spell(self, source: Ints, folds: Ints) -> Spelled:
        nodes, has_name = self._nodes, source != _NO_SOURCE
        source, folds = source[has_name], folds[has_name]
        code_of_text, texts = encode_arrow(
            self._templates.values(nodes.document.take(source), nodes.slot.take(source))
        )
        # Python spells a name once for each distinct input: a text, its type, and whether it folds.
        input_of_source, example = encode_rows(code_of_text, nodes.type.take(source), folds)
        spelled = map(
            element_name,
            texts.take(code_of_text[example]).to_pylist(),
            nodes.type[source[example]],
            folds[example],
        )
        codes, names = encode_arrow(pa.array([None, *spelled], TEXT))
        no_name, name_of_input = codes[0], codes[1:]
        name = np.full(len(has_name), no_name, np.int32)
        name[has_name] = name_of_input.take(input_of_source)
        return name, names

    def _note(
        self, elements: Ints, sources: Ints, naming: Ints, namings: list[Naming | None]
    ) -> None:
        def among(codes: Ints) -> set[ArrayNaming]:
            return {one.entry for n in np.flatnonzero(np.bincount(codes)) if (one := namings[n])}

        for source in sources:
            self.elements = np.concatenate([self.elements, elements[source != _NO_SOURCE]])
            self.sources = np.concatenate([self.sources, source[source != _NO_SOURCE]])
        self._rules.note_namings(among(naming), among(naming[sources[0] != _NO_SOURCE]))


def _folds(naming: Naming | None, part: int) -> bool:
    return bool(naming and any(naming.folds[part : part + 1]))


def _joined(first: Spelled, second: Spelled) -> Spelled:
    """Adds a part to the names, after a comma, of the elements that have one."""
    codes, head, tail = encode_together(first[0], second[0])
    heads = first[1].take(head)
    same, names = encode_arrow(pc.coalesce(concat(heads, ",", second[1].take(tail)), heads))
    return same.take(codes), names


def _numbered(array: Ints, name: Ints, names: pa.Array) -> tuple[Ints, pa.Array, pa.Array]:
    """Takes each element's array and name. Returns codes into the names and their suffixes."""
    earlier_uses = _earlier_uses(array * np.int64(len(names)) + name)
    # In `["", "", {}, {}]` the second "" would be `~#2`, as the second `{}` is. So it is `~#3`.
    is_empty_again = (name == names.index("").as_py()) & (earlier_uses > 0)
    if is_empty_again.any():
        has_no_name = names.is_null().to_numpy(zero_copy_only=False).take(name)
        nameless_in_array = np.bincount(array[has_no_name], minlength=array.max() + 1)
        numbers_taken = np.maximum(nameless_in_array - 1, 0)
        earlier_uses[is_empty_again] += numbers_taken[array[is_empty_again]]
    codes, name_of_code, use = encode_together(name, earlier_uses + 1)
    names = names.take(name_of_code)
    needs_number = pc.or_(use > 1, names.is_null())
    suffixes = pc.if_else(needs_number, concat("~#", pa.array(use).cast(TEXT)), "")
    return codes, names.fill_null(""), suffixes


def _earlier_uses(numbers: Ints) -> Ints:
    """Counts how often each number has occurred before.

    >>> _earlier_uses(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = np.argsort(numbers, kind="stable")
    position = np.arange(len(order))
    starts_run = np.diff(numbers.take(order), prepend=-1) != 0
    uses = np.empty(len(order), np.int64)
    uses[order] = position - np.maximum.accumulate(np.where(starts_run, position, 0))
    return uses
