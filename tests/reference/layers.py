"""A device's target from its layers: RFC 7396, on trees whose every node knows its layer."""

from typing import NamedTuple

from tests.reference.paths import element_names, escape, walk
from tests.reference.rules import as_path, best_first, new_key
from tests.reference.shapes import keys_in, own_members, shaped


class Set(NamedTuple):
    """`value` is a scalar, or a dict or a list of these."""

    value: object
    layer: str
    removed: frozenset = frozenset()
    """The keys that a layer has taken out of an object."""


def tagged(value, layer):
    if isinstance(value, dict):
        value = {key: tagged(one, layer) for key, one in value.items()}
    return Set([tagged(one, layer) for one in value] if isinstance(value, list) else value, layer)


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(one) for key, one in node.value.items()}
    return list(map(plain, node.value)) if isinstance(node.value, list) else node.value


def without_nulls(value):
    is_object = isinstance(value, dict)
    return {key: one for key, one in value.items() if one is not None} if is_object else value


def names_in(array, path, rules, entry):
    """Each element's path, and whether it has a name. A key that is null is about to be removed."""
    array = list(map(without_nulls, array)) if "key" in entry else array
    array = [own_members(one, path.child("~#1"), rules) for one in array]
    return [(element, bool(steps)) for element, steps in element_names(array, path, rules)]


def merge(below, patch, layer, path, rules):
    if isinstance(patch, dict):
        members = dict(below.value) if below and isinstance(below.value, dict) else {}
        removed = below.removed - patch.keys() if below else frozenset()
        for key, value in patch.items():
            if value is None:
                removed |= {key}
                members.pop(key, None)
            else:
                at = path.child(escape(new_key(key, path, rules)))
                members[key] = merge(members.get(key), value, layer, at, rules)
        return Set(members, layer, frozenset(removed))
    entry = next(iter(best_first(rules.get("arrays", []), path, subtree=False)), {})
    if not (isinstance(patch, list) and entry.get("merge")):
        return tagged(patch, layer)
    elements = list(below.value) if below and isinstance(below.value, list) else []
    earlier = [at for at, _ in names_in(list(map(plain, elements)), path, rules, entry)]
    for (at, has_name), element in zip(names_in(patch, path, rules, entry), patch, strict=True):
        if has_name and at in earlier:
            place = earlier.index(at)
            elements[place] = merge(elements[place], element, layer, at, rules)
        else:
            elements.append(merge(None, element, layer, at, rules))
    return Set(elements, layer)


def nodes(node):
    yield node
    children = node.value.values() if isinstance(node.value, dict) else node.value
    for child in children if isinstance(node.value, dict | list) else ():
        yield from nodes(child)


def less_null_members(node):
    if isinstance(node.value, dict):
        kept = {key: one for key, one in node.value.items() if one.value is not None}
        return node._replace(value={key: less_null_members(one) for key, one in kept.items()})
    is_list = isinstance(node.value, list)
    return Set(list(map(less_null_members, node.value)), node.layer) if is_list else node


def target_of(layers, rules):
    """Takes documents by their names, in order.

    Returns the target, each path's layer, and the paths that a layer removed.
    """
    target, rules = Set({}, ""), rules | {"keys": keys_in(rules)}
    for name, document in layers.items():
        target = merge(target, document, name, as_path(""), rules)
    judged = less_null_members(target) if rules.get("null_is_absent") else target
    paths = [path for path, _ in walk(shaped(plain(target), as_path(""), rules), "", rules)]
    node_at = dict(zip([as_path(""), *paths], nodes(judged), strict=True))
    removed = {
        f"{path}/{escape(new_key(key, path, rules))}"
        for path, node in node_at.items()
        for key in node.removed
    }
    return plain(target), {path: node.layer for path, node in node_at.items()}, removed
