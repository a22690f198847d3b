"""What one group of peers agrees on, path by path, and the rows that its devices get."""

from collections import Counter, defaultdict
from decimal import Decimal
from typing import NamedTuple

from tests.reference import row_of
from tests.reference.meanings import Exact
from tests.reference.paths import demanded_paths
from tests.reference.rules import (
    as_number,
    as_read,
    best_first,
    is_ignored,
    is_listed,
    normal,
    respelled,
)
from tests.reference.shapes import keys_in, reshaped
from tests.reference.values import text_of, type_of
from tests.reference.verdicts import judge

SOME_CONTENT = {dict: {"some": "content"}, list: ["some content"]}


class Agreed(NamedTuple):
    kind: str
    agreeing: int | None = None
    target: object = None
    distinct_values: int = 0


def values_of(document, rules):
    rules = rules | {"keys": keys_in(rules)}
    return reshaped(({}, document), rules, rules)[1]


def number_in(leaf, path, rules):
    (leaf,) = respelled([leaf], path, rules)
    return as_number(leaf, path, rules)


def meaning(leaf, path, rules):
    (leaf,) = respelled([leaf], path, rules)
    if isinstance(leaf, Exact):
        return "exactly", leaf
    if is_listed("empty_equals_absent", path, rules) and leaf in (None, "", [], {}):
        return "empty"
    if number := as_number(leaf, path, rules):
        return "NaN" if number == "NaN" else Decimal(number)
    return type_of(leaf), normal(leaf, path, rules) if type(leaf) is str else text_of(leaf)


def commonest(leaves):
    spellings = Counter((text_of(leaf), type_of(leaf)) for leaf in leaves)
    best = min(spellings, key=lambda one: (-spellings[one], one[0].encode(), one[1]))
    return next(leaf for leaf in leaves if (text_of(leaf), type_of(leaf)) == best)


def agreement(path, devices, share, rules):
    """`devices` have their values by path."""
    most, found = share * len(devices), [one[path] for one in devices if path in one]
    leaves, alike = [one for one in found if text_of(one) is not None], defaultdict(list)
    for leaf in leaves:
        alike[meaning(leaf, path, rules)].append(leaf)
    numbers = sorted(key for key in alike if isinstance(key, Decimal) for _ in alike[key])
    lines = [("absent", len(devices) - len(found), None)]
    lines += [("value", len(same), commonest(same)) for same in alike.values()]
    if numbers:
        median = commonest(alike[numbers[(len(numbers) - 1) // 2]])
        entries = best_first(rules.get("tolerances", []), path)
        near = [
            judge(number_in(median, path, rules), number, path, entries, rules)[0]
            for leaf in leaves
            if (number := number_in(leaf, path, rules))
        ]
        lines.append(("value", sum(near), median))
    for type_, content in SOME_CONTENT.items():
        lines.append(("container", sum(isinstance(one, type_) for one in found), content))
    lines.append(("present", len(leaves), None))
    first = next((line for line in lines if line[1] >= most), ("nothing", None, None))
    return Agreed(*first, distinct_values=len(alike))


def agreements(devices, share, rules):
    paths = {}
    for path in (path for device in devices for path in device):
        paths[path] = paths.get(path, path).marked(path, path.names, path.folded, path.others)
    return {path: agreement(path, devices, share, rules) for path in paths.values()}


def peer_paths(agreed, rules):
    """Returns `agreed`, `target_value`, `agreeing` and `distinct_values` by path."""
    return {
        path: (one.kind, text_of(one.target) if one.kind == "value" else None, one.agreeing, one[3])
        for path, one in agreed.items()
        if one.distinct_values and not is_ignored(path, as_read(rules))
    }


def rows_of(observed, agreed, rules):
    """`observed` has one device's values by path."""
    rules = as_read(rules)
    target = {
        path: one.target for path, one in agreed.items() if one.kind in ("value", "container")
    }
    unsettled = {path for path, one in agreed.items() if one.kind in ("present", "nothing")}
    rows = {}
    for path in dict.fromkeys(
        [*agreed, *demanded_paths(rules | {"keys": keys_in(rules)}, (observed,))]
    ):
        row = row_of(
            path,
            dict.fromkeys(unsettled) | target if path not in unsettled else target,
            observed,
            rules,
        )
        if path in unsettled and not (row and row["expected"]):
            is_lacking = agreed[path].kind == "present" and path not in observed
            row = lacking(path, rules) if is_lacking else None
        if row and not is_ignored(path, rules):
            rows[path] = row | {"target_source": None if row["target_value"] is None else "peers"}
    return rows


def lacking(path, rules):
    """As if the target had some leaf there, which gives no bound and is not shown."""
    row = row_of(path, {path: True}, {}, rules | {"defaults": []})
    return row | {"target_type": None, "target_value": None}
