"""What `json_strings`, `lone` and `unordered` make of a pair before its paths are compared."""

from itertools import chain

from tests.reference.paths import children, entry_at, is_guarded, name_of, prepared, rules_at, walk
from tests.reference.rules import above, as_path, first_use, folds, is_listed, keys_required_in
from tests.reference.secrets import is_secret
from tests.reference.values import GAP, Array, parse


def holds_json(value):
    try:
        return type(value) is str and isinstance(parse(value), dict | list)
    except ValueError:
        return False


def opened(value, path, rules, file_rules, held, may_wrap=False):
    """Makes the topmost changes alone."""
    path = as_path(path)
    if holds_json(value) and is_listed("json_strings", path, file_rules):
        return parse(value)
    is_single = may_wrap and not (value is None or value is GAP or isinstance(value, list))
    is_held = path in held or is_secret(path, file_rules, "")
    if is_single and entry_at(path, rules_at(path, is_held, rules, file_rules)).get("lone"):
        return Array([value], is_wrapper=True)
    if not isinstance(value, dict | list) or value is GAP:
        return value
    may_wrap, changed = not getattr(value, "is_wrapper", False), value.copy()
    for key, at, _ in children(value, path, rules, file_rules):
        is_element = isinstance(value, list) and at.names - path.names
        if is_element and holds_json(value[key]):
            at = at if is_listed("json_strings", at, file_rules) else path.child("~#1")
        changed[key] = opened(value[key], at, rules, file_rules, held, may_wrap)
    return changed


def content(value, fold_case):
    if isinstance(value, dict):
        return {key: content(one, fold_case) for key, one in value.items()}
    if isinstance(value, list):
        return [content(one, fold_case) for one in value]
    return type(value), name_of(value, "/", {"case_insensitive_strings": fold_case})


def pair_up(target, observed, path, rules):
    """Moves the objects and arrays of an observed array to the places of their partners."""
    fold_case = folds(path.child("~#1"), rules)
    wanted = [content(one, fold_case) for one in target if isinstance(one, dict | list)]
    places = [place for place, one in enumerate(observed) if isinstance(one, dict | list)]
    partners, rest = {}, []
    for one in (observed[place] for place in places):
        free = (n for n, other in enumerate(wanted) if n not in partners)
        number = next((n for n in free if wanted[n] == content(one, fold_case)), None)
        rest += [one] if number is None else []
        partners |= {} if number is None else {number: one}
    for one in rest:
        partners[next(n for n in range(len(wanted) + len(places)) if n not in partners)] = one
    numbers = sorted(partners)
    for place, number, before in list(zip(places, numbers, [-1, *numbers], strict=False))[::-1]:
        observed[place : place + 1] = [GAP] * (number - before - 1) + [partners[number]]


def keys_in(rules):
    """Those that the patterns of a rules file spell out."""
    lists = (
        items for name, items in rules.items() if isinstance(items, list) and name != "overrides"
    )
    fields = (
        field
        for item in chain(*lists)
        for field in ([item] if type(item) is str else item.get("fields", [item.get("field", "")]))
    )
    keys = (key for one in fields if one[:1] != "^" for key in one.split("/")[1:] if key != "*")
    return {first_use(key.replace("~2", "*")) for key in keys}.union(
        *map(keys_in, rules.get("overrides", []))
    )


def settled(sides, rules, file_rules, sources=None):
    """Each side's values by path, once each knows how the other wrote its names."""
    rules["written"] = file_rules["written"] = written = {}
    while True:
        known = repr(written)
        if sources:
            sources.clear()
        found = [dict(walk(side, "", rules, file_rules, sources)) for side in sides]
        if repr(written) == known:
            return found


def may_dodge_a_guard(rules, file_rules):
    guards = "expect", "critical_fields", "forbid_unexpected", "secret_fields"
    naming = ["null_is_absent", *["case_insensitive_strings"] * bool(rules.get("arrays"))]
    differs = any(bool(rules.get(one)) != bool(file_rules.get(one)) for one in naming)
    return any(map(file_rules.get, guards)) and (
        differs or rules.get("arrays", []) != file_rules.get("arrays", [])
    )


def reshaped(sides, rules, file_rules):
    """Returns each side's values by path, and what names each element."""
    depth = 0
    while True:
        sources, before = {}, repr(list(sides))
        of_the_file = settled(sides, file_rules, file_rules)
        guarded = (
            path
            for side in of_the_file
            for path, value in side.items()
            if is_guarded(path, file_rules) or keys_required_in(path, value, file_rules)
        )
        held = {one for path in guarded for one in [path, *above(path)]}
        if may_dodge_a_guard(rules, file_rules):
            sides = [opened(side, "", file_rules, file_rules, ()) for side in sides]
            if repr(sides) != before:
                continue
        ready = [prepared(side, "", held, rules, file_rules) for side in sides]
        target, observed = settled(ready, rules, file_rules, sources)
        in_force = {
            path: rules_at(path, value.is_guarded, rules, file_rules)
            for path, value in target.items()
            if isinstance(value, list) and isinstance(observed.get(path), list)
        }
        sides = [opened(side, "", rules, file_rules, held) for side in ready]
        if repr(sides) != repr(ready):
            continue
        unordered = [one for one in in_force if entry_at(one, in_force[one]).get("unordered")]
        if not (deeper := {one.count("/") for one in unordered if one.count("/") > depth}):
            break
        depth, sides = min(deeper), ready
        for path in (one for one in unordered if one.count("/") == depth):
            pair_up(target[path], observed[path], path, in_force[path])
    ordered = {one for one in in_force if entry_at(one, in_force[one]).get("ordered")}
    rules["ordered"] = file_rules["ordered"] = ordered
    return target, observed, sources
