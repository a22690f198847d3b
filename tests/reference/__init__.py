"""A slow comparer that is plainly right: whole trees, exact fractions, no shortcuts."""

from fractions import Fraction

from tests.reference.paths import (
    demanded_paths,
    is_guarded,
    walk,
    without_secrets,
)
from tests.reference.rules import (
    RUN_DATE,
    above,
    as_read,
    best_first,
    expectations,
    expectations_above,
    expected_paths,
    has_labels,
    is_ignored,
    is_listed,
    lay_over,
    required_members,
    waiver_for,
    with_places,
    with_rewritten_keys,
)
from tests.reference.shapes import keys_in, reshaped
from tests.reference.values import ABSENT, Number, RejectError, parse, text_of, type_of
from tests.reference.verdicts import compared, meet

__all__ = [
    "RUN_DATE",
    "Number",
    "RejectError",
    "assert_agrees",
    "compare",
    "parse",
    "text_of",
    "type_of",
    "walk",
]


def is_in_an_extra_element(path, target, observed):
    while path and path not in target:
        path = path.rpartition("/")[0]
    return isinstance(target.get(path), list) and isinstance(observed.get(path), list)


def is_reordered(path, target, observed, rules):
    if not all(isinstance(side.get(path), list) for side in (target, observed)):
        return False
    one, other = (
        [at for at in side if at.rpartition("/")[0] == path and at in target and at in observed]
        for side in (target, observed)
    )
    return one != other and path in rules.get("ordered", ())


def with_a_default(path, target, observed, rules):
    """Returns the verdict if it is in tolerance."""
    entry, parent = (
        next(iter(best_first(rules.get("defaults", []), path)), None),
        path.rpartition("/")[0],
    )
    values = [side[path] for side in (target, observed) if path in side]
    has_parent = len({type_of(side.get(parent)) for side in (target, observed)}) == 1
    if not (entry and has_parent and len(values) == 1) or isinstance(values[0], dict | list):
        return None
    found = compared(*(side.get(path, entry["value"]) for side in (target, observed)), path, rules)
    return found if found[0] == "in_tolerance" else None


def row_of(path, target, observed, rules):
    """Before waivers and secrets. `target` and `observed` have each side's values by path."""
    values = [side.get(path, ABSENT) for side in (target, observed)]
    found = compared(*values, path, rules)
    if is_reordered(path, target, observed, rules):
        found = "out_of_tolerance", None, None, None
    entry = next(iter(best_first(rules.get("tolerances", []), path)), {})
    expectation = next(iter(entries := expectations(path, rules)), None)
    parent = path.rpartition("/")[0]
    has_parent = not parent or isinstance(observed.get(parent), dict | list)
    required = {*expected_paths(rules), *(required_members(rules) if has_parent else ())}
    has_row = found or any(one["field"] in required for one in entries)
    if met := has_row and expectation and meet(expectation, *values, path, rules):
        if is_reordered(path, target, observed, rules):
            met = "out_of_tolerance", None
        found, entry = (*met, None, expectation["field"]), expectation
    elif found and found[0] != "in_tolerance":
        found = with_a_default(path, target, observed, rules) or found
    if not found:
        return None
    status, delta, allowed, rule = found
    is_closed = is_listed("forbid_unexpected", path, rules) or expectations_above(path, rules)
    excused = (
        status == "unexpected_in_observed"
        and not (met or is_closed)
        and (is_listed("allowed", path, rules) or rules.get("allow_unexpected"))
    )
    if excused == "members":
        excused = not is_in_an_extra_element(path, target, observed)
    listed = [name for name in ("critical", "minor") if is_listed(f"{name}_fields", path, rules)]
    row = {"status": status, "deviates": status != "in_tolerance" and not excused}
    for side, value in zip(("target", "observed"), values, strict=True):
        row[f"{side}_type"] = None if value is ABSENT else type_of(value)
        row[f"{side}_value"] = None if value is ABSENT else text_of(value)
    severity = None if status == "in_tolerance" else [*listed, "major"][0]
    figures = {"delta": delta, "allowed": allowed, "unit": entry.get("unit"), "rule": rule}
    return row | figures | {"severity": severity, "waiver": None, "expected": bool(met)}


def are_alike(one, other, path, rules):
    """Two containers with content are alike if they have one type."""
    if ABSENT in (one, other) and one is other:
        return True
    found = compared(one, other, path, rules)
    if found is None:
        return ABSENT not in (one, other) and (text_of(one) is None) == (text_of(other) is None)
    return found[0] == "in_tolerance"


def waive(row, path, shown_path, value, whose, rules):
    """`value` is the observed one, and `whose` has the device's id and labels."""

    def is_pinned_to(waiver):
        pins = [pin for at, pin in waiver.get("observed", {}).items() if at == shown_path]
        pins += [ABSENT] * (shown_path in waiver.get("absent", []))
        is_shown = row["observed_value"] != "***"
        return is_shown and any(are_alike(pin, value, path, rules) for pin in pins)

    if row["deviates"]:
        row["waiver"], row["waiver_place"] = waiver_for(path, *whose, rules, is_pinned_to)
        row["deviates"] = row["waiver"] is None


def compare(record, rules=None, labels=None, removed=()):
    """The rows of one parsed record, by path. Raises `RejectError` for a reject.

    `removed` has the paths that a layer took out of the target.
    """
    file_rules, labels = with_places(as_read(rules or {}), ""), labels or {}
    for index, override in enumerate(file_rules.get("overrides", [])):
        if has_labels(override["when"], labels):
            file_rules = lay_over(
                file_rules, with_places(as_read(override), f"overrides[{index}].")
            )
    policies = [rules or {}, *(rules or {}).get("overrides", [])]
    secrets = [one for each in policies for one in each.get("secret_fields", [])]
    file_rules["secret_fields"] = with_rewritten_keys(secrets, policies)
    arrays = (array for one in policies for array in one.get("arrays", []))
    file_rules["named_elsewhere"] = [a["field"] for a in arrays if "key" in a or "unordered" in a]
    file_rules["lone"] = {
        a["field"] for one in policies for a in one.get("arrays", []) if "lone" in a
    }
    file_rules["keys"] = keys_in(rules or {})
    rules, sides = lay_over(file_rules, as_read(record)), (record["target"], record["observed"])
    target, observed, sources = reshaped(sides, rules, file_rules)
    paths, rows = {}, {}
    for path in [*target, *observed]:
        paths[path] = paths.get(path, path).marked(path, path.names, path.folded, path.others)
    for path in demanded_paths(file_rules, (target, observed)):
        if not (path in paths and paths[path].names):
            is_joined = row_of(paths.get(path, path), target, observed, {})
            paths[path] = paths[path] if is_joined else path
    for path in paths.values():
        in_force = file_rules if is_guarded(path, file_rules) else rules
        row = row_of(path, target, observed, in_force)
        if row and not is_ignored(path, in_force):
            is_back = row["status"] == "unexpected_in_observed" and row["observed_type"] != "null"
            row["deviates"] |= is_back and any(one in removed for one in [path, *above(path)])
            rows[path] = row
    shown = without_secrets(rows, sources, rules)
    for (path, row), shown_path in zip(rows.items(), shown, strict=True):
        in_force = file_rules if is_guarded(path, file_rules) else rules
        whose = record.get("doc_id"), labels
        waive(row, path, shown_path, observed.get(path, ABSENT), whose, in_force)
    return shown


def assert_agrees(leaves, expected):
    """`leaves` are the engine's rows, and `expected` has the reference's for each id."""
    found = {(row["doc_id"], row["path"]): row for row in leaves}
    wanted = {
        (doc_id, path): row for doc_id, rows in expected.items() for path, row in rows.items()
    }
    assert len(found) == len(leaves)
    assert found.keys() == wanted.keys(), (found.keys() - wanted, wanted.keys() - found)
    for place, row in wanted.items():
        for column, value in row.items():
            got = found[place][column]
            got = got is not None if column == "expected" else got
            if isinstance(value, Fraction):
                # A failing delta at the greatest double is moved up, to infinity.
                is_too_large = abs(value) >= Fraction("1.7976931348623157e308")
                assert is_too_large or abs(Fraction(got) - value) <= abs(value) / 10**5 + Fraction(
                    1e-320
                ), (place, column)
            else:
                assert got == value, (place, column)
        if row["allowed"] is not None:
            passes = abs(found[place]["delta"]) <= found[place]["allowed"]
            assert passes == (row["status"] == "in_tolerance"), place
