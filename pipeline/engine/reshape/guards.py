"""Finds the records whose own options move a path that the rules file guards.

With `critical_fields: [/valves/0/open]`, a record that keyed `/valves` by `id` would have no such
path. So each of its documents is laid beside the one that the file's options alone would give.
"""

from typing import Any, NamedTuple

from pipeline.base.errors import RecordError
from pipeline.engine.reshape.documents import CONTAINERS
from pipeline.engine.reshape.pairing import GAP_ELEMENT
from pipeline.rules.path_rules import PathRules

MOVES_A_GUARDED_PATH = RecordError(
    "invalid_rules",
    "the record's own arrays, null_is_absent or case_insensitive_strings would move a path that"
    " expect, critical_fields, forbid_unexpected or secret_fields matches; set that option in the"
    " rules file",
)


class Node(NamedTuple):
    value: Any
    at: PathRules


def moves_a_guarded_path(by_the_file: Node | None, by_the_record: Node | None) -> bool:
    """Takes what stands at one path without the record's options, and with them."""
    if by_the_file and by_the_record and _are_alike_throughout(by_the_file, by_the_record):
        return False
    has_changed = _outline(by_the_file) != _outline(by_the_record)
    if guards := _guards(by_the_file):
        if has_changed or not guards <= _guards(by_the_record):
            return True
    elif has_changed and by_the_record and _is_required(by_the_record.at):
        return True
    before, after = _children(by_the_file), _children(by_the_record)
    return any(moves_a_guarded_path(before.get(one), after.get(one)) for one in before | after)


def _are_alike_throughout(one: Node, other: Node) -> bool:
    may_name_elements = other.at.entry or other.at.has_entries_below
    return not may_name_elements and one.at.place == other.at.place and one.value == other.value


def _outline(node: Node | None) -> object:
    """Returns all that the row at its path could depend on."""
    if node is None or type(node.value) not in CONTAINERS:
        return node and [node.value]
    is_ordered = bool(node.at.entry and node.at.entry.ordered)
    return "object" if type(node.value) is dict else ("array", is_ordered)


def _guards(node: Node | None) -> set[str]:
    if node is None or not node.at.place.path:
        return set()
    ruleset, found = node.at.ruleset, node.at.book.find(node.at.place)
    if type(node.value) in CONTAINERS:
        # A required member that is absent has no path, so its parent stands in for it.
        return ruleset.guards(found) | {entry.field for entry in ruleset.requiring(found.as_parent)}
    return ruleset.guards(found).union(found.secrets.strings if type(node.value) is str else ())


def _is_required(at: PathRules) -> bool:
    """To fill a path that an expectation would have missed is a way round it, too."""
    return at.ruleset.of_the_file.rule(at.book.find(at.place)).is_required


def _children(node: Node | None) -> dict[str, Node]:
    children = node.at.children(node.value) if node and type(node.value) in CONTAINERS else ()
    return {segment: Node(child, at) for segment, child, at in children if child is not GAP_ELEMENT}
