r"""Opens the strings of `json_strings`, and wraps what `lone` takes for an array of one.

Either changes the paths below it. So only the topmost are changed at once, and then the documents
are exploded again:

    {"policy": "{\"allow\": \"get\"}"}
    {"policy": {"allow": "get"}}          by json_strings: [/policy]
    {"policy": {"allow": ["get"]}}        by {field: /policy/allow, lone: true}
"""

from itertools import starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Flags, Ints, encode_arrow
from pipeline.base.errors import RecordError
from pipeline.base.json_text import validated
from pipeline.base.patterns import Patterns
from pipeline.base.vocabulary import MAX_DEPTH, JsonType
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.cutting import cut_documents
from pipeline.engine.explode.documents import Documents, Mark
from pipeline.engine.explode.passes import Numbered
from pipeline.engine.explode.paths import TOO_LONG
from pipeline.engine.explode.templates import Templates
from pipeline.rules.ruleset import Ruleset

_OPENS = r"^[ \t\r\n]*[\[{]"
_TOO_DEEP = b"[" * MAX_DEPTH + b"]" * MAX_DEPTH
"""Stands in for text that is too deep to parse, so that the limit on depth refuses the pair."""


def opened(
    numbered: Numbered, templates: Templates, rules: BatchRules, rulesets: Flags | None = None
) -> Documents | None:
    """Returns None if there is nothing left to open or to wrap, under any of these `rulesets`."""
    if not (rules.book.opens_strings or rules.has_lone_arrays):
        return None
    nodes = numbered.nodes
    ruleset = rules.of_pair.take(templates.pair_of_document).take(nodes.document)
    is_wanted = np.ones(len(ruleset), np.bool_) if rulesets is None else rulesets.take(ruleset)
    is_lone = _are_lone(numbered, is_wanted, rules)
    is_wanted &= ~nodes.lie_below(is_lone)
    strings, patterns_of, patterns = _strings_to_try(numbered, is_wanted, ruleset, rules)

    document, which = templates.for_every_document(nodes.document.take(strings))
    text, texts = _json_among(templates.documents.values(document, nodes.slot[strings].take(which)))
    document, which, text = document[text >= 0], which[text >= 0], text[text >= 0]
    applied = np.bincount(patterns_of.take(which), minlength=len(patterns))
    for some, count in zip(patterns, applied.tolist(), strict=True):
        for pattern in some:
            rules.usage.note_spelling(pattern, has_applied=count > 0)
    string = strings.take(which)

    lone = np.flatnonzero(is_lone & is_wanted)
    around, which = templates.for_every_document(nodes.document.take(lone))
    # A string that is opened now may turn out to be an array.
    width = np.int64(len(is_lone))
    waits = np.isin(around * width + lone.take(which), document * width + string)
    around, wrapped = around[~waits], nodes.positions[lone].take(which[~waits])
    if not (len(string) or len(wrapped)):
        return None
    splicer = templates.splicer()
    splicer.put(around, wrapped, wrapped, before=bytes([Mark.WRAPPER]) + b"[", after=b"]")
    if len(string):
        at, inner = nodes.positions.take(string), cut_documents(texts, texts[:0])
        splicer.graft(document, at, inner, text, before=bytes([Mark.OPENED]))
    return splicer.spliced()


def _are_lone(numbered: Numbered, is_wanted: Flags, rules: BatchRules) -> Flags:
    nodes, paths, namer = numbered
    is_lone = np.zeros(len(nodes.type), np.bool_)
    if not rules.has_lone_arrays:
        return is_lone
    node = np.flatnonzero(
        is_wanted
        & (rules.may_be_lone(paths.text).take(paths.of_node) | (namer.names != 0))
        & (paths.of_node != TOO_LONG)
        & (nodes.type != JsonType.ARRAY.value)
        & (nodes.type != JsonType.NULL.value)
        & ~nodes.are_marked(Mark.WRAPPER).take(nodes.parent)
        & ~nodes.are_marked(Mark.GAP)
    )
    case, questions = namer.cases(node, paths.of_node, paths.text)
    is_lone[node] = np.fromiter(starmap(rules.is_lone, questions), np.bool_).take(case)
    return is_lone


def _strings_to_try(
    numbered: Numbered, is_wanted: Flags, ruleset: Ints, rules: BatchRules
) -> tuple[Ints, Ints, list[Patterns]]:
    """Returns the nodes, a code for the patterns that match each, and those patterns."""
    nodes, paths, namer = numbered
    is_string = is_wanted & (nodes.type == JsonType.STRING.value) & rules.book.opens_strings
    node = np.flatnonzero(is_string & (paths.of_node != TOO_LONG))
    places = namer.places(node, paths.of_node.take(node))
    code, patterns = rules.answers(Ruleset.openers, ruleset.take(node), places, paths.text)
    code_of_node = np.full(len(is_string), -1)
    # An element that is named by its own text may have a path too long to be matched.
    code_of_node[namer.to_open[is_string.take(namer.to_open)]] = len(patterns)
    matches = np.fromiter(map(bool, patterns), np.bool_).take(code)
    code_of_node[node[matches]] = code[matches]
    node = np.flatnonzero(code_of_node >= 0)
    return node, code_of_node.take(node), [*patterns, ()]


def _json_among(strings: pa.Array) -> tuple[Ints, pa.Array]:
    """Returns the distinct objects and arrays, and each string's position among them, or -1."""
    code, distinct = encode_arrow(strings)
    maybe = np.flatnonzero(pc.match_substring_regex(distinct, _OPENS))
    texts = map(_valid, distinct.take(maybe).cast(pa.large_binary()).to_pylist())
    found = pa.array(texts, pa.large_binary(), size=len(maybe))
    position = np.full(len(distinct), -1)
    position[maybe[np.asarray(found.is_valid())]] = np.arange(len(found) - found.null_count)
    return position.take(code), found.drop_null()


def _valid(text: bytes) -> bytes | None:
    try:
        return bytes(validated(text, "the string"))
    except RecordError as error:
        return _TOO_DEEP if error.reason == "too_large" else None
