"""Names array elements by a member or by their own value, where the rules ask for it.

With `{"field": "/sensors", "key": "id"}`, the first element below is `/sensors/inlet`. The scalar
that gives the name is called its source; a key of several members has a source for each. A name's
later uses in one array are numbered, and so are the elements that lack a source:

    {"sensors": [{"id": "inlet"}, {"id": "inlet"}, {}]}

>>> array, name = np.array([0, 0, 0]), np.array([0, 0, 1])
>>> codes, names, suffixes = _numbered(array, name, pa.array(["inlet", None], TEXT))
>>> concat(names, suffixes).take(codes).to_pylist()
['inlet', 'inlet~#2', '~#1']

This is the only rule that the explode knows. Most fleets have it, and here it adds under a tenth to
a run. In the reshape, just to parse and write every document would add two fifths.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import (
    Flags,
    Ints,
    earlier_uses,
    encode_arrow,
    encode_objects,
    encode_rows,
    encode_together,
)
from pipeline.engine.batch_rules import WRITTEN, BatchRules
from pipeline.engine.columns import TEXT, concat
from pipeline.engine.explode.documents import Templates
from pipeline.engine.explode.nodes import Nodes
from pipeline.rules.book import Naming, Part
from pipeline.rules.effects import Effect, Outcome
from pipeline.rules.spellings import AS_WRITTEN
from pipeline.syntax.pointers import escape
from pipeline.syntax.values import TYPE_NAMES, JsonType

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
    """Goes down the levels once. A name is part of a path, so where the pairs of a template differ
    in a name, the template is split, and its nodes are copied with all that is known of them.
    """

    def __init__(self, nodes: Nodes, templates: Templates, rules: BatchRules) -> None:
        self.nodes, self.templates, self._rules = nodes, templates, rules
        self._key_code = cache(lambda key: nodes.keys.index(key).as_py())
        self.path: Ints = np.zeros(len(nodes.type), np.int32)
        """For each node: the number of its path within its level, which `number_paths` sets."""
        size = len(nodes.type) * rules.names_elements
        self.names, self.folded = np.zeros((2, size), np.uint64)
        """For each node, as in a `Place`. These and the next are empty if no rule needs them."""
        self.written = np.zeros(size * rules.book.respells, np.int32)
        """For each node, a position in `BatchRules.written`."""
        self.is_source, self.is_in_order = np.zeros((2, size), np.bool_)
        """Whether a node's value is in a name, and whether it lies right in an `ordered` array."""
        self.has_names = False
        self.effects: list[Effect] = []

    def name_level(self, depth: int, paths_above: pa.Array) -> Named | None:
        """Which arrays are named depends on their paths, so the level above has to be done."""
        if not self._rules.names_elements:
            return None
        level = self.nodes.levels[depth]
        for marks in (self.names, self.folded, self.written) if self.has_names else ():
            if len(marks):
                marks[level] = marks.take(self.nodes.parent.take(level))
        naming_of_node, namings = self._namings(depth - 1, paths_above)
        if not any(namings):
            return None
        rows, sources = self._elements(depth, naming_of_node, namings)
        if (origin := self._split_templates(sources[sources != _NO_SOURCE])) is not None:
            naming_of_node = naming_of_node.take(origin)
            rows, sources = self._elements(depth, naming_of_node, namings)
        return self._named(depth, rows, sources, naming_of_node, namings) if len(rows) else None

    def places(self, node: Ints, path: Ints) -> pl.DataFrame:
        """Takes some nodes with their paths, and adds the `MARKS` if any element has a name."""
        marks: dict[str, Ints] = {"names": self.names, "folded": self.folded, WRITTEN: self.written}
        marks = {name: mark for name, mark in marks.items() if len(mark) and self.has_names}
        return pl.DataFrame(
            {"path": path} | {name: mark.take(node) for name, mark in marks.items()}
        )

    def _namings(self, depth: int, paths: pa.Array) -> tuple[Ints, list[Naming | None]]:
        """Returns for every node a position in a list of namings. The first is None: by index."""
        nodes, rules, level = self.nodes, self._rules, self.nodes.levels[depth]
        arrays = level[nodes.type.take(level) == JsonType.ARRAY.value]
        document, places = nodes.document.take(arrays), self.places(arrays, self.path.take(arrays))
        ruleset = rules.of_pair.take(self.templates.pair_of_document.take(document))
        columns = (encode_arrow(column.to_arrow())[0] for column in places)
        case, example = encode_rows(ruleset, *columns)
        numbers, found = ruleset[example].tolist(), list[Naming | None]()
        counts = np.bincount(case, self.templates.pairs_with(document)).tolist()
        cases = zip(numbers, rules.places_of(numbers, places[example], paths), counts, strict=True)
        for number, place, count in cases:
            patterns = rules.array_patterns(place)
            found.append(rules.book.naming(rules.rulesets[number], place, patterns))
            in_file = rules.book.matcher.arrays.patterns.intersection(patterns)
            self.effects += [Effect(one, Outcome.MATCHED_ARRAY, count) for one in in_file]
        naming_of_case, namings = encode_objects([None, *found])
        naming_of_node = np.zeros(len(nodes.type), np.int32)
        naming_of_node[arrays] = naming_of_case[1:].take(case)
        return naming_of_node, namings

    def _elements(
        self, depth: int, naming_of_node: Ints, namings: list[Naming | None]
    ) -> tuple[Ints, Ints]:
        """Returns where named arrays have elements in a level, and each part's source for each."""
        level = self.nodes.levels[depth]
        naming = naming_of_node.take(self.nodes.parent.take(level))
        rows, parts = np.flatnonzero(naming), [len(one.parts) if one else 0 for one in namings]
        sources = np.stack(
            [
                self._sources(depth, level[rows], naming_of_node, namings, n)
                for n in range(max(parts))
            ]
        )
        sources[:, (sources != _NO_SOURCE).sum(axis=0) < np.take(parts, naming[rows])] = _NO_SOURCE
        return rows, sources

    def _split_templates(self, sources: Ints) -> Ints | None:
        """If any template has to be split, returns the node that each new one is a copy of."""
        nodes, coarse = self.nodes, self.templates
        finer = coarse.split_by_values(nodes.document.take(sources), nodes.slot.take(sources))
        if finer.count == coarse.count:
            return None
        self.templates = finer
        self.nodes, origin = nodes.copies(finer.documents_in(coarse))
        for name in ("path", "names", "folded", "written", "is_source", "is_in_order"):
            if len(column := getattr(self, name)):
                setattr(self, name, column.take(origin))
        return origin

    def _named(
        self,
        depth: int,
        rows: Ints,
        sources: Ints,
        naming_of_node: Ints,
        namings: list[Naming | None],
    ) -> Named:
        elements = self.nodes.levels[depth].take(rows)
        array = self.nodes.parent.take(elements)
        naming = naming_of_node.take(array)

        def of_each(question: Callable[[Naming], bool]) -> Flags:
            return np.array([bool(one and question(one)) for one in namings]).take(naming)

        has_name = sources[0] != _NO_SOURCE
        self.has_names |= bool(has_name.any())
        self.names[elements[has_name]] |= np.uint64(1 << depth - 1)
        self.folded[elements[has_name & of_each(lambda one: one.folds)]] |= np.uint64(
            1 << depth - 1
        )
        self.is_source[sources[sources != _NO_SOURCE]] = True
        self.is_in_order[elements] = of_each(lambda one: one.entry.ordered)

        pairs = self.templates.pairs_with(self.nodes.document.take(elements))
        is_paired = of_each(lambda one: one.entry.unordered) & ~has_name
        outcomes = {Outcome.CHOSEN: True, Outcome.APPLIED: has_name, Outcome.PAIRED: is_paired}
        for outcome, is_counted in outcomes.items():
            counts = zip(namings, np.bincount(naming, pairs * is_counted).tolist(), strict=False)
            self.effects += [Effect(one.entry, outcome, count) for one, count in counts if one]

        named = Named(rows, *_numbered(array, *self._spell(sources, naming, namings)))
        if (is_respelled := of_each(lambda one: one.respells) & has_name).any():
            plain = [one and one.as_written() for one in namings]
            written, texts = self._spell(sources[:, is_respelled], naming[is_respelled], plain)
            element, _, _ = encode_together(self.path.take(array) + 1, named.codes)
            self._note_written(elements[is_respelled], element[is_respelled], written, texts)
        return named

    def _sources(
        self,
        depth: int,
        elements: Ints,
        naming_of_node: Ints,
        namings: list[Naming | None],
        part: int,
    ) -> Ints:
        """Returns the node whose value is this part of each element's name, or `_NO_SOURCE`."""
        nodes = self.nodes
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
        return np.where(nodes.is_container[source] | nodes.is_gap[source], _NO_SOURCE, source)

    def _spell(self, sources: Ints, naming: Ints, namings: Sequence[Naming | None]) -> Spelled:
        def spelled(part: int) -> Spelled:
            how, parts = encode_objects(_part(kind, part) for kind in namings)
            return self._spell_part(sources[part], how.take(naming), parts)

        return reduce(_joined, map(spelled, range(len(sources))))

    def _spell_part(self, source: Ints, how: Ints, parts: list[Part]) -> Spelled:
        nodes, has_name = self.nodes, source != _NO_SOURCE
        source, how = source[has_name], how[has_name]
        code_of_text, texts = encode_arrow(
            self.templates.values(nodes.document.take(source), nodes.slot.take(source))
        )
        # Python spells a name once for each distinct input: a text, its type, and how to spell it.
        input_of_source, example = encode_rows(code_of_text, nodes.type.take(source), how)
        spelled = np.full(len(example) + 1, None)
        for code in np.unique(how[example]).tolist():
            (spelling, folds), some = parts[code], np.flatnonzero(how[example] == code)
            types = [TYPE_NAMES[type_] for type_ in nodes.type[source[example[some]]].tolist()]
            written = texts.take(code_of_text[example[some]]).to_pylist()
            spelled[some + 1] = spelling.names(written, types, fold_case=folds)
        codes, names = encode_arrow(pa.array(spelled, TEXT))
        no_name, name_of_input = codes[0], codes[1:]
        name = np.full(len(has_name), no_name, np.int32)
        name[has_name] = name_of_input.take(input_of_source)
        return name, names

    def _note_written(self, elements: Ints, path: Ints, written: Ints, texts: pa.Array) -> None:
        """Tells each element how both sides wrote its name. A `path` has at most one on each."""
        depth, template = self.nodes.depth[elements[0]], self.nodes.document.take(elements)
        place, _, _ = encode_together(template % self.templates.count, path)
        each = pl.DataFrame({"place": place, "written": written, "above": self.written[elements]})
        name, above = pl.col("written"), pl.col("above")
        both = each.select(
            one=name.min().over("place"),
            other=name.max().over("place"),
            above=above.max().over("place"),
        )
        case, example = encode_rows(*(column.to_numpy() for column in both))
        segments = [escape(text or "") for text in texts.to_pylist()]
        codes = [
            self._rules.with_written(above, int(depth), (segments[segment], segments[other]))
            for segment, other, above in both[example].iter_rows()
        ]
        self.written[elements] = np.take(codes, case)


def _part(naming: Naming | None, number: int) -> Part:
    parts = naming.parts[number:] if naming else ()
    return parts[0] if parts else Part(AS_WRITTEN, folds=False)


def _joined(first: Spelled, second: Spelled) -> Spelled:
    """Adds a part to the names, after a comma, of the elements that have one."""
    codes, head, tail = encode_together(first[0], second[0])
    heads = first[1].take(head)
    same, names = encode_arrow(pc.coalesce(concat(heads, ",", second[1].take(tail)), heads))
    return same.take(codes), names


def _numbered(array: Ints, name: Ints, names: pa.Array) -> tuple[Ints, pa.Array, pa.Array]:
    """Takes each element's array and name. Returns codes into the names and their suffixes."""
    uses = earlier_uses(array * np.int64(len(names)) + name)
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
