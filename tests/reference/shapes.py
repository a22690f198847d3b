"""What the rules make of a pair before its paths are compared, or why it is a reject."""

from itertools import chain

from tests.reference.paths import children, entry_at, escape, name_of, walk
from tests.reference.rules import (
    as_path,
    expectations,
    expectations_above,
    expected_paths,
    first_use,
    folds,
    is_listed,
    keys_required_in,
    listings,
    new_key,
    required_members,
)
from tests.reference.secrets import is_secret
from tests.reference.values import GAP, Array, RejectError, parse, text_of, type_of


def holds_json(value):
    try:
        return type(value) is str and isinstance(parse(value), dict | list)
    except ValueError:
        return False


def converted(value, path, rules, may_wrap):
    if holds_json(value) and is_listed("json_strings", path, rules):
        value = parse(value)
    is_single = may_wrap and not (value is None or isinstance(value, list))
    return Array([value]) if is_single and entry_at(path, rules).get("lone") else value


def own_members(value, path, rules):
    if not isinstance(value, dict):
        return value
    renamed = {new_key(key, path, rules): one for key, one in value.items()}
    drops_nulls = rules.get("null_is_absent")
    return {key: one for key, one in renamed.items() if not (one is None and drops_nulls)}


def shaped(value, path, rules):
    """Takes a value that is converted already."""
    if isinstance(value, dict):
        if len({new_key(key, path, rules) for key in value}) != len(value):
            raise RejectError("invalid_record")
        return {
            key: shaped(converted(one, at, rules, True), at, rules)
            for key, one in own_members(value, path, rules).items()
            for at in [path.child(escape(key))]
        }
    if not isinstance(value, list):
        return value
    unnamed, is_named = path.child("~#1"), entry_at(path, rules).keys() & {"key", "unordered"}
    elements = [
        converted(one, unnamed if is_named else path.child(n), rules, type(value) is not Array)
        for n, one in enumerate(value)
    ]
    named = children([own_members(one, unnamed, rules) for one in elements], path, rules)
    return [shaped(elements[n], at, rules) for n, at, _ in named]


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


def settled(sides, rules, sources=None):
    """Each side's values by path, once each knows how the other wrote its names."""
    rules["written"] = written = {}
    while True:
        known = repr(written)
        if sources:
            sources.clear()
        found = [dict(walk(side, "", rules, sources)) for side in sides]
        if repr(written) == known:
            return found


def shaped_and_paired(sides, rules):
    sides, depth = [shaped(side, as_path(""), rules | {"written": {}}) for side in sides], 0
    while True:
        target, observed = (dict(walk(side, "", rules | {"written": {}})) for side in sides)
        unordered = [
            path
            for path, value in target.items()
            if isinstance(value, list) and isinstance(observed.get(path), list)
            if entry_at(path, rules).get("unordered") and path.count("/") > depth
        ]
        if not unordered:
            return sides
        depth = min(path.count("/") for path in unordered)
        for path in (one for one in unordered if one.count("/") == depth):
            pair_up(target[path], observed[path], path, rules)


def fields_expected_at(path, rules):
    return {entry["field"] for entry in expectations(path, rules)}


def guards_at(path, value, rules):
    """The patterns that make a verdict at a path stricter, or keep its value secret."""
    string = "" if type(value) is str else None
    secrets = rules.get("secret_fields", [])
    return {
        *fields_expected_at(path, rules),
        *expectations_above(path, rules),
        *listings("critical_fields", path, rules),
        *listings("forbid_unexpected", path, rules),
        *(one for one in secrets if is_secret(path, rules | {"secret_fields": [one]}, string)),
        *(
            entry["field"]
            for entry in rules.get("expect", [])
            if entry["field"] in required_members(rules)
            and keys_required_in(path, value, {"expect": [entry]})
        ),
    }


def outline(document, rules):
    """Each path with itself, its value, and all that its row could depend on."""

    def looks(path, value):
        if isinstance(value, dict | list):
            return type_of(value), isinstance(value, list) and "ordered" in entry_at(path, rules)
        return type_of(value), text_of(value)

    found = walk(document, "", rules | {"written": {}})
    return {path: (path, value, looks(path, value)) for path, value in found}


def moves_a_guarded_path(before, after, file_rules):
    required = {*expected_paths(file_rules), *required_members(file_rules)}
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if old and (guards := guards_at(*old[:2], file_rules)):
            if not new or old[2] != new[2] or guards - guards_at(*new[:2], file_rules):
                return True
        elif new and required & fields_expected_at(new[0], file_rules):
            return True
    return False


def reshaped(sides, rules, file_rules):
    """Returns each side's values by path, and what names each element."""
    by_the_record, by_the_file = (shaped_and_paired(sides, one) for one in (rules, file_rules))
    for before, after in zip(by_the_file, by_the_record, strict=True):
        if moves_a_guarded_path(outline(before, file_rules), outline(after, rules), file_rules):
            raise RejectError("invalid_rules")
    sources = {}
    target, observed = settled(by_the_record, rules, sources)
    file_rules["written"] = rules["written"]
    rules["ordered"] = file_rules["ordered"] = {
        path for path in target if entry_at(path, rules).get("ordered")
    }
    return target, observed, sources
