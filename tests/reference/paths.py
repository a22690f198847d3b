"""The paths of a document, with their elements' names."""

import re
from collections import Counter
from decimal import Decimal

from tests.reference.rules import (
    above,
    best_first,
    expected_paths,
    is_guarded,
    is_secret,
    normal,
)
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


def element_names(array, path, rules):
    """Each element's name, and the paths from it to the values that gave the name."""
    naming = next(iter(best_first(rules.get("arrays", []), path, subtree=False)), None)
    if naming is None:
        return [(str(index), []) for index in range(len(array))]
    keys = naming.get("key", [])
    keys = [keys] if isinstance(keys, str) else keys
    steps = [f"/{escape(key)}" for key in keys] or [""]
    names, found, uses = [], [], Counter()
    for element in array:
        members = element if isinstance(element, dict) else {}
        values = [members.get(key, ABSENT) for key in keys] or [element]
        parts = [name_of(v, f"{path}/~#1{s}", rules) for v, s in zip(values, steps, strict=True)]
        names.append(None if None in parts else ",".join(parts))
    for name in names:
        uses[name] += 1
        number = uses[name] + (max(names.count(None) - 1, 0) if name == "" else 0)
        text = name if name is not None and uses[name] == 1 else f"{name or ''}~#{number}"
        found.append((text, [] if name is None else steps))
    return found


def walk(value, path, rules, file_rules=None, sources=None):
    """Yields every path with its value. `sources` gathers the paths that name each element."""
    if path:
        yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, f"{path}/{escape(key)}", rules, file_rules, sources)
    elif isinstance(value, list):
        required = expected_paths(file_rules or {}).values()
        is_held = isinstance(value, Guarded) or any(path in above(one) for one in required)
        names = element_names(value, path, file_rules if is_held else rules)
        for (name, steps), child in zip(names, value, strict=True):
            if sources is not None:
                sources.setdefault(f"{path}/{name}", []).extend(f"{path}/{name}{s}" for s in steps)
            yield from walk(child, f"{path}/{name}", rules, file_rules, sources)


def prepared(value, path, held, rules, file_rules, key_steps=()):
    """Drops the nulls that count as absent, and marks the arrays. `path` is under `file_rules`."""
    if isinstance(value, list):
        names = element_names(value, path, file_rules)
        return (Guarded if path in held else list)(
            prepared(one, f"{path}/{name}", held, rules, file_rules, steps if path in held else ())
            for (name, steps), one in zip(names, value, strict=True)
        )
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, one in value.items():
        step = f"/{escape(key)}"
        in_force = file_rules if step in key_steps or is_guarded(path + step, file_rules) else rules
        if one is not None or not in_force.get("null_is_absent"):
            kept[key] = prepared(one, path + step, held, rules, file_rules)
    return kept


def without_secrets(rows, sources, rules):
    for path, row in rows.items():
        for side in ("target", "observed") if is_secret(path, rules) else ():
            row["delta"] = row["allowed"] = None
            if row[f"{side}_type"] not in (None, "object", "array"):
                row[f"{side}_value"] = "***"
    numbers = Counter()
    for element in {one for path in rows for one in [path, *above(path)]}:
        array, _, name = element.rpartition("/")
        if re.fullmatch(r"~#\d+", name):
            numbers[array] = max(numbers[array], int(name[2:]))
    names = {}
    for element, paths in sources.items():
        if any(is_secret(path, rules) for path in paths):
            numbers[array := element.rpartition("/")[0]] += 1
            names[element] = f"~#{numbers[array]}"
    return {
        "".join("/" + names.get(one, one.rpartition("/")[2]) for one in [*above(path), path]): row
        for path, row in rows.items()
    }
