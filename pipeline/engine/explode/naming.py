"""Names array elements by a member or by their own value, where the rules ask for it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, factorize_arrow, factorize_pairs
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.canonical import canonical_string, plain_decimal
from pipeline.base.vocabulary import JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.nodes import Nodes

_BY_INDEX, _BY_VALUE, _KEY_NOT_SEEN = -1, -2, -3


class Named(NamedTuple):
    """Some nodes of a level, and for each a code into names and their suffixes, as `~#2`."""

    rows: Ints
    codes: Ints
    names: pa.Array
    suffixes: pa.Array


class ElementNamer:
    """`source` says which of `documents` each document of `nodes` is."""

    def __init__(self, nodes: Nodes, documents: Documents, source: Ints, rules: BatchRules) -> None:
        self._nodes, self._documents, self._source, self._rules = nodes, documents, source, rules
        self._ruleset = rules.of_pair.take(source % documents.pairs)
        self._key_codes: dict[str, int] = {}
        self.consulted: list[Ints] = []
        """The nodes whose values went into a name."""

    def names(self, depth: int, path_of_node: Ints, paths_above: pa.Array) -> Named | None:
        if not self._rules.names_elements:
            return None
        nodes, level = self._nodes, self._nodes.levels[depth]
        naming = self._namings(nodes.levels[depth - 1], path_of_node, paths_above)
        rows = np.flatnonzero(naming.take(nodes.parent.take(level)) != _BY_INDEX)
        if not len(rows):
            return None
        elements = level.take(rows)
        name, names = self._spell(elements, self._givers(depth, elements, naming))
        return _numbered(rows, nodes.parent.take(elements), name, names)

    def _namings(self, above: Ints, path_of_node: Ints, paths: pa.Array) -> Ints:
        """For every node, the code of the key that names its elements, or one of the marks."""
        nodes = self._nodes
        arrays = above[nodes.type.take(above) == JsonType.ARRAY.value]
        case, ruleset, path = factorize_pairs(
            self._ruleset.take(nodes.document.take(arrays)), path_of_node.take(arrays)
        )
        marks = map(self._mark, ruleset.tolist(), paths.take(path).fill_null("").to_pylist())
        naming = np.full(len(nodes.type), _BY_INDEX, np.int32)
        naming[arrays] = np.fromiter(marks, np.int32, len(path)).take(case)
        return naming

    def _mark(self, ruleset: int, path: str) -> int:
        naming = self._rules.naming(ruleset, path)
        if naming is None:
            return _BY_INDEX
        if naming.key is None:
            return _BY_VALUE
        if naming.key not in self._key_codes:
            code = self._nodes.keys.index(naming.key).as_py()
            self._key_codes[naming.key] = _KEY_NOT_SEEN if code < 0 else code
            self._rules.used.add(("key sought" if code < 0 else "key found", naming.key))
        return self._key_codes[naming.key]

    def _givers(self, depth: int, elements: Ints, naming: Ints) -> Ints:
        """The scalar node whose value names each element, or -1."""
        nodes = self._nodes
        giver = np.full(len(nodes.type), -1, np.int32)
        by_value = elements[naming.take(nodes.parent.take(elements)) == _BY_VALUE]
        giver[by_value] = by_value
        for below in nodes.levels[depth + 1 : depth + 2]:
            step, element = nodes.step.take(below), nodes.parent.take(below)
            is_key = (step >= 0) & (step == naming.take(nodes.parent.take(element)))
            giver[element[is_key]] = below[is_key]
        found = giver.take(elements)
        return np.where(nodes.type.take(found) < JsonType.OBJECT.value, found, -1)

    def _spell(self, elements: Ints, givers: Ints) -> tuple[Ints, pa.Array]:
        """A code for each element's name, and the names: null for having none."""
        nodes = self._nodes
        has_name = givers >= 0
        givers = givers[has_name]
        self.consulted.append(givers)
        document = nodes.document.take(givers)
        text, texts = factorize_arrow(
            self._documents.values(self._source.take(document), nodes.slot.take(givers))
        )
        folds = self._rules.setting("case_insensitive_strings").take(self._ruleset.take(document))
        case, text, manner = factorize_pairs(text, nodes.type.take(givers) * 2 + folds)
        spelled = map(_name, texts.take(text).to_pylist(), manner // 2, manner % 2 == 1)
        same, names = factorize_arrow(pa.array([None, *spelled], TEXT))
        name = np.full(len(elements), same[0], np.int32)
        name[has_name] = same[1:].take(case)
        return name, names


def _name(text: str, type_: int, fold_case: bool) -> str:
    if type_ == JsonType.STRING:
        return canonical_string(text, fold_case)
    return plain_decimal(text) if type_ == JsonType.NUMBER else text


def _numbered(rows: Ints, array: Ints, name: Ints, names: pa.Array) -> Named:
    """Counts the uses of each name within one array."""
    places = array * np.int64(len(names)) + name
    order = np.argsort(places, kind="stable")
    position = np.arange(len(order))
    is_first = np.diff(places.take(order), prepend=-1) != 0
    earlier_uses = np.empty(len(order), np.int64)
    earlier_uses[order] = position - np.maximum.accumulate(np.where(is_first, position, 0))
    # The empty name's second use would be `~#2`, so it is numbered after the elements with none.
    is_empty_again = (name == names.index("").as_py()) & (earlier_uses > 0)
    if is_empty_again.any():
        has_no_name = names.is_null().to_numpy(zero_copy_only=False).take(name)
        nameless = np.bincount(array[has_no_name], minlength=array.max() + 1)
        earlier_uses[is_empty_again] += np.maximum(nameless[array[is_empty_again]] - 1, 0)
    codes, name, use = factorize_pairs(name, earlier_uses + 1)
    names = names.take(name)
    needs_number = pc.or_(use > 1, names.is_null())
    suffixes = pc.if_else(needs_number, concat("~#", pa.array(use).cast(TEXT)), "")
    return Named(rows, codes, names.fill_null(""), suffixes)
