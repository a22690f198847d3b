"""The paths of a document, with their elements' names."""

import re
from collections import Counter
from decimal import Decimal

from tests.reference.meanings import Exact
from tests.reference.rules import (
    above,
    as_path,
    best_first,
    expectations,
    expectations_above,
    expected_paths,
    first_use,
    folds,
    is_listed,
    keys_required_in,
    kind_at,
    matches,
    normal,
    respelled,
    value_rewrites,
)
from tests.reference.secrets import is_secret
from tests.reference.values import (
    ABSENT,
    GAP,
    SPECIAL,
    Number,
    text_of,
)


def escape(key):
    return key.replace("~", "~0").replace("/", "~1")


def name_of(value, path, rules):
    if value is ABSENT or isinstance(value, dict | list):
        return None
    (value,) = respelled([value], path, rules)
    if isinstance(value, Exact):
        return escape(value)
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
        or expectations_above(path, rules)
    )


def entry_at(path, rules):
    return next(iter(best_first(rules.get("arrays", []), path, subtree=False)), {})


def naming_at(path, rules):
    """The keys of an array, and where their values lie in an element; None if it goes by index."""
    if (naming := entry_at(path, rules)).keys() & {"key", "unordered"}:
        keys = naming.get("key", [])
        keys = [keys] if isinstance(keys, str) else keys
        steps = [f"/{escape(key)}" for key in keys] or [""]
        return keys, {step: path.marked(f"{path}/~#1{step}") for step in steps}
    return None


def demanded_paths(rules, sides):
    """Those that expectations require. `sides` have their values by path, the observed last."""
    for parent, value in [(as_path(""), {}), *sides[-1].items()]:
        for key in keys_required_in(parent, value, rules):
            if not (isinstance(value, list) and (naming := naming_at(parent, rules))):
                yield parent.child(key)
                continue
            is_there = any(f"{parent}/{key}" in side for side in sides)
            name = key if is_there else name_meant(key, naming[1], rules)
            yield element_at(parent, name, naming[1], rules, [first_use(key)])
    for written in expected_paths(rules).values():
        path, array = as_path(""), None
        for segment in written.split("/")[1:]:
            if path and (naming := naming_at(path, rules)):
                name = name_meant(segment, naming[1], rules)
                array = array or (path if name != segment else None)
                path = element_at(path, name, naming[1], rules, [first_use(segment)])
            else:
                path = path.child(segment)
        types = {type(side.get(array)) for side in sides}
        if dict in types:
            yield as_path(written)
        element = "/".join(written.split("/")[: (array or "").count("/") + 2])
        if array and any(element in side for side in sides):
            yield path.marked(written)
        elif dict not in types or list in types:
            yield path
        for element in (one for side in sides for one in side if first_use(one) != one):
            if first_use(element) in [path, *above(path)]:
                yield path.marked(element + path.removeprefix(first_use(element)))


def name_meant(segment, sources, rules):
    name, mark, number = segment.partition("~#")
    parts = name.replace("~1", "/").replace("~0", "~").split(",", len(sources) - 1)
    names = (name_of(*part, rules) for part in zip(parts, sources.values(), strict=False))
    return segment if mark and not name else ",".join(names) + mark + number


def element_at(array, segment, sources, rules, written):
    """`rules` has the file's `keys`, and gathers how both sides have `written` each name."""
    is_folded, others = any(folds(one, rules) for one in sources.values()), set()
    rewrites = [one["field"] for one in value_rewrites(rules)]
    if any(
        kind_at(at, rules) or any(matches(one, at) for one in rewrites) for at in sources.values()
    ):
        others = rules.get("written", {}).setdefault(f"{array}/{segment}", set())
        others.update(written)
        name = segment.partition("~#")[0]
        others = others | {
            k for k in rules.get("keys", ()) if name_meant(k, sources, rules) == name
        }
    return array.child(segment, True, is_folded, others)


def element_names(array, path, rules):
    """Each element's path, and the paths from it to the values that gave its name."""
    if not (naming := naming_at(path, rules)):
        return [(path.child(index), []) for index in range(len(array))]
    keys, sources = naming
    steps, plain, written = list(sources), rules | {"rewrites": [], "compare_as": []}, []
    names, found, uses = [], [], Counter()
    for element in array:
        members = element if isinstance(element, dict) else {}
        values = [members.get(key, ABSENT) for key in keys] or [element]
        parts = [name_of(v, sources[s], rules) for v, s in zip(values, steps, strict=True)]
        names.append(None if None in parts else ",".join(parts))
        written.append([name_of(v, sources[s], plain) for v, s in zip(values, steps, strict=True)])
    for name, parts in zip(names, written, strict=True):
        uses[name] += 1
        number = uses[name] + (max(names.count(None) - 1, 0) if name == "" else 0)
        text = name if name is not None and uses[name] == 1 else f"{name or ''}~#{number}"
        if name is None:
            found.append((path.child(text), []))
        else:
            found.append((element_at(path, text, sources, rules, [",".join(parts)]), steps))
    return found


def children(value, path, rules):
    """Each one's key or index, its path, and the paths from it to the values that name it."""
    if not isinstance(value, list):
        return [
            (key, path.child(escape(key)), []) for key in (value if type(value) is dict else ())
        ]
    return [(n, *named) for n, named in enumerate(element_names(value, path, rules))]


def walk(value, path, rules, sources=None):
    """Yields every path with its value. `sources` gathers what names each element."""
    if value is GAP:
        return
    if path := as_path(path):
        yield path, value
    for key, at, steps in children(value, path, rules):
        if sources is not None and isinstance(value, list):
            members = value[key].items() if isinstance(value[key], dict) else ()
            below = {"": value[key]} | {f"/{escape(name)}": one for name, one in members}
            sources.setdefault(at, []).extend((at.marked(at + step), below[step]) for step in steps)
        yield from walk(value[key], at, rules, sources)


def without_secrets(rows, sources, rules):
    for path, row in rows.items():
        sides = ("target", "observed")
        strings = [row[f"{side}_value"] for side in sides if row[f"{side}_type"] == "string"]
        for side in sides if any(is_secret(path, rules, one) for one in [None, *strings]) else ():
            row["delta"] = row["allowed"] = None
            kinds = ("string", "number", *("boolean", "null") * is_secret(path, rules))
            if row[f"{side}_type"] in kinds:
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
