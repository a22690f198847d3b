"""The paths of a document, with their elements' names."""

import re
from collections import Counter
from decimal import Decimal

from tests.reference.rules import (
    above,
    as_path,
    best_first,
    expectations,
    expected_paths,
    first_use,
    folds,
    is_below_an_expectation,
    is_listed,
    normal,
)
from tests.reference.secrets import is_secret
from tests.reference.values import (
    ABSENT,
    SPECIAL,
    Guarded,
    Number,
    text_of,
)


def escape(key):
    return key.replace("~", "~0").replace("/", "~1")


def name_of(value, path, rules):
    if value is ABSENT or isinstance(value, dict | list):
        return None
    if isinstance(value, Number) and value not in SPECIAL:
        plain = f"{Decimal(value):f}" if Decimal(value) else "0"
        return plain.rstrip("0").rstrip(".") if "." in plain else plain
    return escape(normal(value, path, rules)) if type(value) is str else text_of(value)


def is_guarded(path, rules):
    return (
        expectations(path, rules)
        or is_listed("critical_fields", path, rules)
        or is_listed("forbid_unexpected", path, rules)
        or is_secret(path, rules)
        or is_below_an_expectation(path, rules)
    )


def naming_at(path, rules):
    """The keys of an array, and where their values lie in an element; None if it goes by index."""
    if naming := next(iter(best_first(rules.get("arrays", []), path, subtree=False)), None):
        keys = naming.get("key", [])
        keys = [keys] if isinstance(keys, str) else keys
        steps = [f"/{escape(key)}" for key in keys] or [""]
        return keys, {step: path.marked(f"{path}/~#1{step}") for step in steps}
    return None


def demanded_paths(rules, sides):
    """Those of the expectations with no wildcard. `sides` have their values by path."""
    for written in expected_paths(rules).values():
        path, array = as_path(""), None
        for segment in written.split("/")[1:]:
            if path and (naming := naming_at(path, rules)):
                sources = list(naming[1].values())
                parts = zip(segment.split(",", len(sources) - 1), sources, strict=False)
                name = ",".join(normal(*part, rules) for part in parts)
                array = array or (path if name != segment else None)
                path = path.child(name, True, any(folds(one, rules) for one in sources))
            else:
                path = path.child(segment)
        types = {type(side.get(array)) for side in sides}
        if dict in types:
            yield as_path(written)
        if dict not in types or types & {list, Guarded}:
            yield path
        for element in (one for side in sides for one in side if first_use(one) != one):
            if first_use(element) in [path, *above(path)]:
                yield path.marked(element + path.removeprefix(first_use(element)))


def element_names(array, path, rules):
    """Each element's path, and the paths from it to the values that gave its name."""
    if not (naming := naming_at(path, rules)):
        return [(path.child(index), []) for index in range(len(array))]
    keys, sources = naming
    steps, is_folded = list(sources), any(folds(one, rules) for one in sources.values())
    names, found, uses = [], [], Counter()
    for element in array:
        members = element if isinstance(element, dict) else {}
        values = [members.get(key, ABSENT) for key in keys] or [element]
        parts = [name_of(v, sources[s], rules) for v, s in zip(values, steps, strict=True)]
        names.append(None if None in parts else ",".join(parts))
    for name in names:
        uses[name] += 1
        number = uses[name] + (max(names.count(None) - 1, 0) if name == "" else 0)
        text = name if name is not None and uses[name] == 1 else f"{name or ''}~#{number}"
        found.append((path.child(text, name is not None, is_folded), [] if name is None else steps))
    return found


def walk(value, path, rules, file_rules=None, sources=None):
    """Yields every path with its value. `sources` gathers what names each element."""
    path = as_path(path)
    if path:
        yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, path.child(escape(key)), rules, file_rules, sources)
    elif isinstance(value, list):
        required = expected_paths(file_rules or {}).values()
        is_held = isinstance(value, Guarded) or any(path in above(one) for one in required)
        names = element_names(value, path, file_rules if is_held else rules)
        for (element, steps), child in zip(names, value, strict=True):
            if sources is not None:
                members = child.items() if isinstance(child, dict) else ()
                below = {"": child} | {f"/{escape(key)}": one for key, one in members}
                found = ((element.marked(element + step), below[step]) for step in steps)
                sources.setdefault(element, []).extend(found)
            yield from walk(child, element, rules, file_rules, sources)


def prepared(value, path, held, rules, file_rules, key_steps=()):
    """Drops the nulls that count as absent, and marks the arrays. `path` is under `file_rules`."""
    path = as_path(path)
    if isinstance(value, list):
        names = element_names(value, path, file_rules)
        return (Guarded if path in held else list)(
            prepared(one, element, held, rules, file_rules, steps if path in held else ())
            for (element, steps), one in zip(names, value, strict=True)
        )
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, one in value.items():
        step, member = f"/{escape(key)}", path.child(escape(key))
        in_force = file_rules if step in key_steps or is_guarded(member, file_rules) else rules
        if one is not None or not in_force.get("null_is_absent"):
            kept[key] = prepared(one, member, held, rules, file_rules)
    return kept


def without_secrets(rows, sources, rules):
    for path, row in rows.items():
        sides = ("target", "observed")
        strings = [row[f"{side}_value"] for side in sides if row[f"{side}_type"] == "string"]
        for side in sides if any(is_secret(path, rules, one) for one in [None, *strings]) else ():
            row["delta"] = row["allowed"] = None
            if row[f"{side}_type"] not in (None, "object", "array"):
                row[f"{side}_value"] = "***"
    numbers = Counter()
    for element in {one for path in rows for one in [path, *above(path)]}:
        array, _, name = element.rpartition("/")
        if re.fullmatch(r"~#\d+", name):
            numbers[array] = max(numbers[array], int(name[2:]))
    names = {}
    for element, found in sources.items():
        if any(is_secret(path, rules, one if type(one) is str else None) for path, one in found):
            numbers[array := element.rpartition("/")[0]] += 1
            names[element] = f"~#{numbers[array]}"
    return {
        "".join("/" + names.get(one, one.rpartition("/")[2]) for one in [*above(path), path]): row
        for path, row in rows.items()
    }
