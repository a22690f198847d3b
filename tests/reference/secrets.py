"""Whether a value is secret, by trying every way in which a pattern could fit its path."""

import json

from tests.reference.rules import above, as_path, first_use, matches


def is_secret(path, rules, string=None):
    path, named = as_path(path), rules.get("named_elsewhere", [])
    if path.others:
        return any(is_secret(one, rules, string) for one in path.spellings())
    for pattern in rules.get("secret_fields", []):
        fits = set(ways(pattern, path, named))
        if "covers" in fits or (string is not None and "spells" in fits):
            return True
        for array in above(path)[-1:] if string is not None else ():
            is_lone = any(matches(one, array, False) for one in rules.get("lone", ()))
            if is_lone and "spells" in set(ways(pattern, array, [])):
                return True
    return string is not None and is_in_json_text(path, rules, string)


def is_in_json_text(path, rules, string):
    try:
        value = json.loads(string) if string.lstrip()[:1] in '[{"' else None
    except ValueError:
        return False
    maybe_names = [depth for depth, key in path.segments() if depth > 1 and not key.isdigit()]
    path = as_path("").marked(path, maybe_names, maybe_names)
    rules = {"secret_fields": rules.get("secret_fields", [])}
    return any(
        is_secret(at, rules, one if type(one) is str else None) for at, one in inner(value, path)
    )


def inner(value, path):
    members = enumerate(value) if isinstance(value, list) else ()
    for key, child in value.items() if isinstance(value, dict) else members:
        at = path.child(str(key).replace("~", "~0").replace("/", "~1"))
        yield at, child
        yield from inner(child, at)


def in_any_case(path):
    return as_path(path).marked(path, folded=range(1, path.count("/") + 1))


def is_element(path, depth, key):
    return depth in path.names or (depth > 1 and (key.isdigit() or key.startswith("~#")))


def ways(pattern, path, named):
    """Yields `covers` if it matches at or above the path, `spells` if it names it on its way."""
    if pattern.startswith("^"):
        keys = (key for depth, key in path.segments() if not is_element(path, depth, key))
        for spelling in (path, first_use(path), path.marked("".join(f"/{key}" for key in keys))):
            if any(matches(pattern, in_any_case(one)) for one in [spelling, *above(spelling)]):
                yield "covers"
        return

    def follow(wanted, steps, is_spelled, is_skipped=False):
        if wanted and wanted[0] == "*":
            yield from follow(wanted[1:], steps, False, is_skipped=True)
        if not wanted:
            yield "covers"
        elif not steps:
            yield "spells" if is_spelled else None
        else:
            (want, *rest), ((depth, key), *later) = wanted, steps
            if want == "*":
                yield from follow(rest, later, False)
            elif any(in_any_case(path).is_at(depth, one, want) for one in (key, first_use(key))):
                yield from follow(rest, later, True)
            if is_element(path, depth, key):
                yield from follow(wanted, later, is_spelled and want != "*", is_skipped)
            if want != "*" and depth > 1 and key.isdigit() and depth not in path.names:
                is_named = any(matches(one, above(path)[depth - 2], False) for one in named)
                if (is_named and not is_skipped) or (set(rest) - {"*"} and not want.isdigit()):
                    yield from follow(rest, later, False)

    steps = path.segments()
    for start in range(len(steps) if pattern.startswith("**") else 1):
        yield from follow(pattern.split("/")[1:], steps[start:], False, pattern.startswith("**"))
