"""Names array elements by a member or by their own value, where the rules ask for it.

With `{"field": "/sensors", "key": "id"}`, the first element below is `/sensors/inlet`. The scalar
that gives the name is called its source; a key of several members has a source for each. A name's
later uses in one array are numbered, and so are the elements that lack a source:

    {"sensors": [{"id": "inlet"}, {"id": "inlet"}, {}]}

>>> array, name = np.array([0, 0, 0]), np.array([0, 0, 1])
>>> codes, names, suffixes = _number_repeats(array, name, pa.array(["inlet", None], TEXT))
>>> concat(names, suffixes).take(codes).to_pylist()
['inlet', 'inlet~#2', '~#1']

This is the only rule that the explode knows. Most fleets use it, and here it adds under a tenth to
a run. In the reshape, parsing and writing every document would alone add two fifths.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import (
    Bools,
    Ints,
    count_earlier_uses,
    encode_arrow,
    encode_objects,
    encode_rows,
    encode_together,
)
from pipeline.engine.batch_rules import WRITTEN, BatchRules
from pipeline.engine.columns import TEXT, concat
from pipeline.engine.explode.documents import Templates
from pipeline.engine.explode.nodes import Nodes
from pipeline.rules.book import ElementNaming, NamePart
from pipeline.rules.effects import Effect, Outcome
from pipeline.rules.spellings import AS_WRITTEN
from pipeline.syntax.pointers import escape
from pipeline.syntax.values import TYPE_NAMES, JsonType

_NO_SOURCE = -1
_NO_KEY = -1

_Names = tuple[Ints, pa.Array]
"""A code for each element's name, and the distinct names. An element with no name has a null."""


class _NamedLevel(NamedTuple):
    """The named elements of one level."""

    rows: Ints
    """The elements' positions within the level."""
    codes: Ints
    """For each element, an index into `names` and `suffixes`."""
    names: pa.Array
    suffixes: pa.Array
    """Empty, or a number such as `~#2`. Unlike a name, a suffix is not escaped in a path."""


class ElementNamer:
    """Names the elements of arrays, level by level from the root.

    A name is part of a path. So where the pairs of a template differ in a name, the template is
    split, and its nodes are copied with all that is known of them.
    """

    def __init__(self, nodes: Nodes, templates: Templates, rules: BatchRules) -> None:
        self.nodes, self.templates, self._rules = nodes, templates, rules
        self._key_code = cache(lambda key: nodes.keys.index(key).as_py())
        self.path: Ints = np.zeros(len(nodes.type), np.int32)
        """For each node: the number of its path within its level. The caller sets it."""
        size = len(nodes.type) * rules.has_namings
        self.names, self.folded = np.zeros((2, size), np.uint64)
        """For each node, as in a `Place`. This and the arrays below are empty if not needed."""
        self.written = np.zeros(size * rules.book.respells, np.int32)
        """For each node, a position in `BatchRules.written`."""
        self.is_source, self.is_in_order = np.zeros((2, size), np.bool_)
        """Whether a node's value is in a name, and whether it lies right in an `ordered` array."""
        self.has_names = False
        self.effects: list[Effect] = []

    def name_level(self, depth: int, paths_above: pa.Array) -> _NamedLevel | None:
        """Names the elements at one depth. The paths one level up decide which arrays are named."""
        if not self._rules.has_namings:
            return None
        level = self.nodes.levels[depth]
        for column in (self.names, self.folded, self.written) if self.has_names else ():
            if len(column):
                column[level] = column.take(self.nodes.parent.take(level))
        naming_of_node, namings = self._find_namings(depth - 1, paths_above)
        if not any(namings):
            return None
        rows, sources = self._find_elements(depth, naming_of_node, namings)
        if (original := self._split_templates(sources[sources != _NO_SOURCE])) is not None:
            naming_of_node = naming_of_node.take(original)
            rows, sources = self._find_elements(depth, naming_of_node, namings)
        if not len(rows):
            return None
        return self._name_elements(depth, rows, sources, naming_of_node, namings)

    def places(self, node: Ints, path: Ints) -> pl.DataFrame:
        """Returns the nodes' paths as a frame, with their `NAME_BITS` if any element has a name."""
        bits: dict[str, Ints] = {"names": self.names, "folded": self.folded, WRITTEN: self.written}
        used = [name for name in bits if len(bits[name]) and self.has_names]
        return pl.DataFrame({"path": path} | {name: bits[name].take(node) for name in used})

    def _find_namings(self, depth: int, paths: pa.Array) -> tuple[Ints, list[ElementNaming | None]]:
        """Returns a code for each node's naming, and the namings. Code 0 is None: by index."""
        nodes, rules, level = self.nodes, self._rules, self.nodes.levels[depth]
        arrays = level[nodes.type.take(level) == JsonType.ARRAY.value]
        document, places = nodes.document.take(arrays), self.places(arrays, self.path.take(arrays))
        ruleset = rules.of_pair.take(self.templates.pair_of_document.take(document))
        columns = (encode_arrow(column.to_arrow())[0] for column in places)
        case, example = encode_rows(ruleset, *columns)
        numbers, chosen = ruleset[example].tolist(), list[ElementNaming | None]()
        counts = np.bincount(case, self.templates.count_pairs(document)).tolist()
        cases = zip(numbers, rules.places_of(numbers, places[example], paths), counts, strict=True)
        for number, place, count in cases:
            patterns = rules.array_patterns(place)
            chosen.append(rules.book.naming(rules.rulesets[number], place, patterns))
            in_file = rules.book.matcher.arrays.patterns.intersection(patterns)
            self.effects += [Effect(one, Outcome.MATCHED_ARRAY, count) for one in in_file]
        naming_of_case, namings = encode_objects([None, *chosen])
        naming_of_node = np.zeros(len(nodes.type), np.int32)
        naming_of_node[arrays] = naming_of_case[1:].take(case)
        return naming_of_node, namings

    def _find_elements(
        self, depth: int, naming_of_node: Ints, namings: list[ElementNaming | None]
    ) -> tuple[Ints, Ints]:
        """Returns the positions in a level of named arrays' elements, and their sources by part."""
        level = self.nodes.levels[depth]
        naming = naming_of_node.take(self.nodes.parent.take(level))
        rows, parts = np.flatnonzero(naming), [len(one.parts) if one else 0 for one in namings]
        sources_of_part = partial(self._find_sources, depth, level[rows], naming_of_node, namings)
        sources = np.stack([sources_of_part(part) for part in range(max(parts))])
        sources[:, (sources != _NO_SOURCE).sum(axis=0) < np.take(parts, naming[rows])] = _NO_SOURCE
        return rows, sources

    def _split_templates(self, sources: Ints) -> Ints | None:
        """Splits templates by the sources' values. Returns each new node's original, if any."""
        nodes, coarse = self.nodes, self.templates
        finer = coarse.split_by_values(nodes.document.take(sources), nodes.slot.take(sources))
        if finer.count == coarse.count:
            return None
        self.templates = finer
        self.nodes, original = nodes.copy_documents(finer.documents_in(coarse))
        for name in ("path", "names", "folded", "written", "is_source", "is_in_order"):
            if len(column := getattr(self, name)):
                setattr(self, name, column.take(original))
        return original

    def _name_elements(
        self,
        depth: int,
        rows: Ints,
        sources: Ints,
        naming_of_node: Ints,
        namings: list[ElementNaming | None],
    ) -> _NamedLevel:
        elements = self.nodes.levels[depth].take(rows)
        array = self.nodes.parent.take(elements)
        naming = naming_of_node.take(array)

        def flag(question: Callable[[ElementNaming], bool]) -> Bools:
            return np.array([bool(one and question(one)) for one in namings]).take(naming)

        has_name = sources[0] != _NO_SOURCE
        self.has_names |= bool(has_name.any())
        segment_bit = np.uint64(1 << depth - 1)
        self.names[elements[has_name]] |= segment_bit
        self.folded[elements[has_name & flag(lambda one: one.folds)]] |= segment_bit
        self.is_source[sources[sources != _NO_SOURCE]] = True
        self.is_in_order[elements] = flag(lambda one: one.entry.ordered)

        pairs = self.templates.count_pairs(self.nodes.document.take(elements))
        is_paired = flag(lambda one: one.entry.unordered) & ~has_name
        outcomes = {Outcome.CHOSEN: True, Outcome.APPLIED: has_name, Outcome.PAIRED: is_paired}
        for outcome, is_counted in outcomes.items():
            counts = zip(namings, np.bincount(naming, pairs * is_counted).tolist(), strict=False)
            self.effects += [Effect(one.entry, outcome, count) for one, count in counts if one]

        named = _NamedLevel(rows, *_number_repeats(array, *self._spell(sources, naming, namings)))
        if (is_respelled := flag(lambda one: one.respells) & has_name).any():
            as_written = [one and one.as_written() for one in namings]
            written, texts = self._spell(sources[:, is_respelled], naming[is_respelled], as_written)
            element, _, _ = encode_together(self.path.take(array) + 1, named.codes)
            self._record_written(elements[is_respelled], element[is_respelled], written, texts)
        return named

    def _find_sources(
        self,
        depth: int,
        elements: Ints,
        naming_of_node: Ints,
        namings: list[ElementNaming | None],
        part: int,
    ) -> Ints:
        """Returns the node whose value is this part of each element's name, or `_NO_SOURCE`."""
        nodes = self.nodes
        is_unordered = np.array([bool(one and one.entry.unordered and not part) for one in namings])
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
        return np.where(nodes.is_container[source] | nodes.is_gap[source], _NO_SOURCE, source)

    def _spell(
        self, sources: Ints, naming: Ints, namings: Sequence[ElementNaming | None]
    ) -> _Names:
        def spell_part(part: int) -> _Names:
            part_code, parts = encode_objects(_part_of_name(one, part) for one in namings)
            return self._spell_part(sources[part], part_code.take(naming), parts)

        return reduce(_join_names, map(spell_part, range(len(sources))))

    def _spell_part(self, source: Ints, part_code: Ints, parts: list[NamePart]) -> _Names:
        nodes, has_name = self.nodes, source != _NO_SOURCE
        source, part_code = source[has_name], part_code[has_name]
        code_of_text, texts = encode_arrow(
            self.templates.values(nodes.document.take(source), nodes.slot.take(source))
        )
        # Python spells a name once for each distinct input: a text, its type, and how to spell it.
        input_of_source, example = encode_rows(code_of_text, nodes.type.take(source), part_code)
        spelled = np.full(len(example) + 1, None)
        for code in np.unique(part_code[example]).tolist():
            (spelling, folds), inputs = parts[code], np.flatnonzero(part_code[example] == code)
            types = [TYPE_NAMES[type_] for type_ in nodes.type[source[example[inputs]]].tolist()]
            written = texts.take(code_of_text[example[inputs]]).to_pylist()
            spelled[inputs + 1] = spelling.names(written, types, fold_case=folds)
        codes, names = encode_arrow(pa.array(spelled, TEXT))
        no_name, name_of_input = codes[0], codes[1:]
        name = np.full(len(has_name), no_name, np.int32)
        name[has_name] = name_of_input.take(input_of_source)
        return name, names

    def _record_written(self, elements: Ints, path: Ints, written: Ints, texts: pa.Array) -> None:
        """Records how both sides wrote each element's name. A side has at most one per `path`."""
        depth, template = self.nodes.depth[elements[0]], self.nodes.document.take(elements)
        key, _, _ = encode_together(template % self.templates.count, path)
        rows = pl.DataFrame({"key": key, "written": written, "above": self.written[elements]})
        name, above = pl.col("written"), pl.col("above")
        both = rows.select(
            one=name.min().over("key"),
            other=name.max().over("key"),
            above=above.max().over("key"),
        )
        case, example = encode_rows(*(column.to_numpy() for column in both))
        segments = [escape(text or "") for text in texts.to_pylist()]
        codes = [
            self._rules.add_written(above, int(depth), (segments[segment], segments[other]))
            for segment, other, above in both[example].iter_rows()
        ]
        self.written[elements] = np.take(codes, case)


def _part_of_name(naming: ElementNaming | None, number: int) -> NamePart:
    parts = naming.parts[number:] if naming else ()
    return parts[0] if parts else NamePart(AS_WRITTEN, folds=False)


def _join_names(first: _Names, second: _Names) -> _Names:
    """Appends the next part of each name, after a comma, where there is such a part."""
    codes, head, tail = encode_together(first[0], second[0])
    heads = first[1].take(head)
    same, names = encode_arrow(pc.coalesce(concat(heads, ",", second[1].take(tail)), heads))
    return same.take(codes), names


def _number_repeats(array: Ints, name: Ints, names: pa.Array) -> tuple[Ints, pa.Array, pa.Array]:
    """Numbers repeated and missing names within each array. Returns codes, names and suffixes."""
    uses = count_earlier_uses(array * np.int64(len(names)) + name)
    # In `["", "", {}, {}]` the second "" would be `~#2`, as the second `{}` is. So it is `~#3`.
    is_empty_again = (name == names.index("").as_py()) & (uses > 0)
    if is_empty_again.any():
        has_no_name = names.is_null().to_numpy(zero_copy_only=False).take(name)
        nameless_in_array = np.bincount(array[has_no_name], minlength=array.max() + 1)
        numbers_taken = np.maximum(nameless_in_array - 1, 0)
        uses[is_empty_again] += numbers_taken[array[is_empty_again]]
    codes, name_of_code, use = encode_together(name, uses + 1)
    names = names.take(name_of_code)
    needs_number = pc.or_(use > 1, names.is_null())
    suffixes = pc.if_else(needs_number, concat("~#", pa.array(use).cast(TEXT)), "")
    return codes, names.fill_null(""), suffixes
