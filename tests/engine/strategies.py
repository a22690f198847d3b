"""Awkward documents and rules for hypothesis, and awkward ways to write them."""

import json

from hypothesis import strategies as st

from pipeline.rules.meanings import VALUE_KINDS
from tests.reference.rules import matches
from tests.reference.values import SPECIAL, Number

KEYS = ["a", "b", "id", "0", "1", "", "*", "~", "~1", "x/y", 'q"', "\\", ":", "é", "e\u0301", "東"]
NUMBERS = [
    *(
        "0",
        "-0.0",
        "0e5",
        "0.000000",
        "1",
        "1.0",
        "10e-1",
        "0.99",
        "4",
        "4.0",
        "4.2",
        "3.8",
        "-4.2",
    ),
    *(
        "4.2000000000000001",
        "4.1999999999999999",
        "12",
        "12.121",
        "12.1213",
        "1e3",
        "1.0E+3",
        "0.005",
    ),
    *("9007199254740992", "9007199254740993", "-9223372036854775808", "1" + "0" * 40, "1e40"),
    *("1.7976931348623157e308", "-1.7e308", "5e-324", "4.9e-324", "NaN", "Infinity", "-Infinity"),
]
STRINGS = [
    *(
        "",
        "a",
        "A",
        "1",
        "true",
        "null",
        "é",
        "e\u0301",
        "É",
        "Maßband",
        "MASSBAND",
        "😀",
        "\n\t\0",
    ),
    *('{"a": [1, 2]}', "\\", '\\"', '", "', ": ", "x/~y", "NaN", "long " * 30),
    *("2026-03-01T12:00:00Z", "2026-03-01t14:00:00.2+02:00", "2026-03-01T11:30:01.000000001-00:30"),
    *("2026-02-30T12:00:00Z", "2026-03-01T12:00:00", "9999-12-31T23:59:59.9999999999z"),
    *("4.0", "4.2", "-0", "1e3", " 4", "007", "2026-03-01", "2026-03-31", "a,b"),
    *("2.4", "v2.4.0", "2.10", "2.4.0-rc.2", "2.4-rc.10", "2.4-rc", "2.4+7", "2.4.0.1", "2.4-"),
    *("2.4294967296", "2.4-91-generic", "2.4.0-100", "2.4-100.el9_3", "2.4-100.2", "2.4-rc_1"),
]
SPELLINGS = [
    ["2001:db8::1", "2001:0DB8:0:0:0:0:0:1", "10.0.0.1/24", "10.0.0.1/255.255.255.0", "10.0.0.1"],
    ["aa:bb:cc:dd:ee:ff", "AABB.CCDD.EEFF", "aa-bb-cc-dd-ee-fe", "aabbccddeeff"],
    ["02:00:5e:10:00:00:00:01", "02-00-5E-10-00-00-00-01", "02005e1000000002"],
    ["PT5M", "P0Y0M0DT0H5M0S", "P0Y1M0DT0H5M0S", "300"],
    ["4s", "4000ms", "PT4.2S", "0h0m4.2s", "1m", "60", "4", "1Ki", "1024", "4200m", "P1M"],
    ["yes", "ON", "1", "off", "0", "Disabled", "1-3,5", "5, 1,2,3", "1,2-3", "3-1"],
    ["a b", " a\tb\n", "A  B", "ab", " ", "a", "aa"],
    ['{"a": 1, "id": "a"}', '{"id":"A","a":1.0}', ' ["a", {"b": "[4]"}]', "[]", "{}", '{"cut":'],
]
"""In each list, some are one value under some rule."""
STRINGS += [text for alike in SPELLINGS for text in alike]

keys = st.sampled_from(KEYS[:3]) | st.sampled_from(KEYS)
decimals = st.decimals(-(10**7), 10**7, places=3) | st.floats(allow_nan=False, allow_infinity=False)
numbers = (st.sampled_from(NUMBERS) | decimals.map(str)).map(Number)
strings = st.sampled_from(STRINGS) | st.text(st.characters(codec="utf-8"), max_size=4)
scalars = st.one_of(numbers, strings, st.booleans(), st.none())
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4),
        st.lists(st.fixed_dictionaries({"id": scalars, "a": inner}), max_size=3),
    ),
    max_leaves=10,
)
documents = st.dictionaries(keys, values, max_size=4)


def respell(value, rng, chance):
    """The same shape, with some scalars changed for others of their type."""
    if isinstance(value, dict):
        return {key: respell(one, rng, chance) for key, one in value.items()}
    if isinstance(value, list):
        return [respell(one, rng, chance) for one in value]
    if rng.random() >= chance or not isinstance(value, str):
        return value
    for alike in SPELLINGS:
        if type(value) is str and value in alike and rng.random() < 0.8:
            return rng.choice(alike)
    return Number(rng.choice(NUMBERS)) if isinstance(value, Number) else rng.choice(STRINGS)


def drift(value, rng):
    """Something like the value: reordered, with parts lost, added, and of another type."""
    if isinstance(value, dict | list):
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        items = [(key, drift(one, rng)) for key, one in items if rng.random() > 0.1]
        if rng.random() < 0.2:
            items.append(("extra", rng.choice([True, [None], {"a": {"b": "c"}}])))
        if rng.random() < 0.3:
            rng.shuffle(items)
        return dict(items) if isinstance(value, dict) else [one for _, one in items]
    return (
        rng.choice([None, {}, [], {"0": value}, [value]])
        if rng.random() < 0.1
        else respell(value, rng, 0.5)
    )


def write(value, rng):
    """JSON with white space, escapes and repeated keys wherever they may be."""

    def space():
        return rng.choice(["", "", "", " ", "\t \r", " " * 70])

    if isinstance(value, Number):
        return value
    if isinstance(value, dict):
        members = list(value.items())
        if members and rng.random() < 0.1:
            members.insert(0, (rng.choice(members)[0], {"shadowed": [Number("1")]}))
        texts = (
            f"{space()}{write(k, rng)}{space()}:{space()}{write(v, rng)}{space()}"
            for k, v in members
        )
        return "{" + (",".join(texts) or space()) + "}"
    if isinstance(value, list):
        return (
            "[" + (",".join(space() + write(one, rng) + space() for one in value) or space()) + "]"
        )
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return text.replace("/", "\\/") if rng.random() < 0.5 else text


segments = st.sampled_from(
    ["*", "*", "*", "a", "a", "b", "id", "0", "1", "A", "", "~2", "~0", "x~1y", "~#1"]
)
rooted = st.lists(segments, min_size=1, max_size=3).map(lambda parts: "/" + "/".join(parts))
common = st.sampled_from(
    ["/*", "/a", "/b", "/id", "/a/*", "/*/*", "/*/0", "**/a", "**/id", "/*/*/a", "/a/A", "/a/A/a"]
)
regexes = st.sampled_from(["^/a", "^/[ab]$", "^/.*/id$", "^/b/|/a/0", "^.*~#"])
patterns = st.one_of(rooted, common, common, rooted.map("**{}".format), regexes)
amounts = st.sampled_from(["0", "0.2", "1", "1e-3", "0.005", "1e300"]).map(Number)
ratios = st.sampled_from(["0", "0.01", "0.05", "1"]).map(Number)


def entry(**required):
    return st.fixed_dictionaries(
        {"field": patterns, **required}, optional={"unit": st.sampled_from(["bar", "°C"])}
    )


yes, element_keys = st.just(True), st.sampled_from(["id", "id", "a", ["id", "a"]])
namings = st.one_of(
    st.fixed_dictionaries({"field": patterns, "key": element_keys}, optional={"ordered": yes}),
    st.fixed_dictionaries({"field": patterns, "unordered": yes}),
)
lone = st.fixed_dictionaries({"field": patterns, "lone": yes})
arrays = st.one_of(namings, namings, lone, namings.map({"lone": True}.__or__))
OPTIONS = {
    "tolerances": st.lists(
        st.one_of(
            entry(),
            entry(tolerance_abs=amounts),
            entry(tolerance_ratio=ratios),
            entry(tolerance_ratio=ratios, min_abs=amounts),
            entry(tolerance_seconds=amounts),
        ),
        max_size=4,
    ),
    "ignore_fields": st.lists(patterns.filter(lambda one: not matches(one, "/sure")), max_size=1),
    "arrays": st.lists(arrays, max_size=4),
    "default_tolerance_ratio": ratios,
    "case_insensitive_strings": st.booleans(),
    "null_is_absent": st.booleans(),
    "allow_unexpected": st.sampled_from(["members", True, False])
    | st.lists(patterns, max_size=2)
    | patterns.map(lambda pattern: ["members", pattern]),
}
options = st.fixed_dictionaries({}, optional=OPTIONS)
when = st.fixed_dictionaries({"model": st.sampled_from(["p1", ["p1", "p2"]])})
bounds = st.sampled_from(["-4.2", "0", "1", "4", "4.2", "9007199254740992"]).map(Number)
bounds |= st.just("target")
times = st.sampled_from(["+30d", "+12h", "-36h", "2026-03-01", "2026-03-01T14:00:00.2+02:00"])
listed = st.sampled_from([*map(Number, ["1", "4.0", "0"]), "4.2", "1", "A", "é", "", True, None])
expectations = st.one_of(
    entry(min=bounds),
    entry(max=bounds),
    entry(
        min=st.sampled_from([Number("0"), "target"]), max=st.sampled_from([Number("4.2"), "target"])
    ),
    entry(min_version=st.sampled_from(["2.4", "2.4.0-rc.3", "2.4-100.1", "v1", "target"])),
    entry(
        one_of=st.lists(
            listed | scalars.filter(lambda one: one not in SPECIAL), min_size=1, max_size=5
        )
    ),
    entry(matches=st.sampled_from(["a|1", "[0-9.]+", ".*", ""])),
    entry(after=times),
    entry(before=times),
    entry(after=st.just("2026-03-01"), before=st.just("+30d")),
    entry(present=st.booleans()),
    entry(
        present=yes, field=st.sampled_from(["/*/a", "/*/*/id", "/*/A", "**/a/b", "**/*/a", "**/0"])
    ),
)


def split_in_two(entry):
    """Two bounds as two entries, or else the same entry twice."""
    bounds = [name for name in ("min", "max", "after", "before") if name in entry]
    dropped = bounds if len(bounds) == 2 else [None, None]
    return [{name: one for name, one in entry.items() if name != gone} for gone in dropped]


@st.composite
def expect_lists(draw):
    entries = draw(st.lists(expectations, max_size=5, unique_by=lambda one: one["field"]))
    each = (split_in_two(one) if draw(st.booleans()) else [one] for one in entries)
    return draw(st.permutations([one for some in each for one in some]))


waivers = st.fixed_dictionaries(
    {"until": st.sampled_from(["2026-03-01", "2027-01-01"]), "reason": st.sampled_from("xyz")},
    optional={
        "from": st.just("2026-03-01"),
        "fields": st.lists(patterns, min_size=1, max_size=2),
        "ids": st.lists(st.sampled_from("0123"), min_size=1, max_size=3),
        "when": when,
    },
).filter(lambda one: one.keys() & {"fields", "ids", "when"})
idle_waivers = st.sampled_from(
    [{"until": "2026-02-28"}, {"from": "2026-03-02", "until": "2026-04-01"}]
)
LISTS = (
    *("numeric_strings", "case_insensitive_fields", "empty_equals_absent", "forbid_unexpected"),
    *("critical_fields", "minor_fields", "json_strings"),
)
REWRITES = [("^a", "b"), ("^a$", "aa"), (r"^([0-9]+)m$", "$1s"), ("b|1", ""), ("^$", "0")]
KEY_REWRITES = [("^a$", "b"), ("^b$", "id"), ("^id$", "ID"), (r"^(.)/y$", "$1"), ("^[:~]", "a*")]


def rewrites(changes, **more):
    return st.builds(
        lambda field, how: {"field": field, "match": how[0], "to": how[1]} | more,
        patterns,
        st.sampled_from(changes),
    )


key_rewrites = rewrites(KEY_REWRITES, keys=True)
safe_key_rewrites = rewrites([("^a$", "A"), ("^b$", "B"), ("^id$", "ID"), ("^~", "~~")], keys=True)
"""They make no two of `KEYS` the same."""
POLICY = OPTIONS | {
    "expect": expect_lists(),
    "waivers": st.lists(
        waivers | idle_waivers.map({"fields": ["/*"], "reason": "idle"}.__or__), max_size=3
    ),
    "compare_as": st.lists(
        st.fixed_dictionaries({"field": patterns, "as": st.sampled_from(list(VALUE_KINDS))}),
        max_size=4,
    ),
    "rewrites": st.lists(rewrites(REWRITES) | key_rewrites, max_size=3),
    "defaults": st.lists(st.fixed_dictionaries({"field": patterns, "value": listed}), max_size=2),
    **{name: st.lists(patterns, max_size=2) for name in LISTS},
    # A secret pattern with an empty key is taken for a typo, which the plain model does not know.
    "secret_fields": st.lists(patterns.filter(lambda one: "//" not in f"{one}/"), max_size=2),
}
policies = st.fixed_dictionaries({}, optional=POLICY)
overrides = st.lists(st.fixed_dictionaries({"when": when}, optional=POLICY), max_size=2)
rules = st.fixed_dictionaries({}, optional=POLICY | {"overrides": overrides})
ON_SHAPES = {
    name: st.lists(one, min_size=1, max_size=3)
    for name, one in {
        "json_strings": common,
        "arrays": st.builds(lambda entry, field: entry | {"field": field}, arrays, common),
    }.items()
}
spelling_rules = st.fixed_dictionaries(
    ON_SHAPES | {name: POLICY[name] for name in ("compare_as", "rewrites", "defaults")},
    optional={
        name: POLICY[name] for name in ("tolerances", "expect", "secret_fields", "null_is_absent")
    },
)
"""Drawn with all the others, these would seldom meet a value that they apply to."""
key_rules = st.fixed_dictionaries(
    {"rewrites": st.lists(key_rewrites, min_size=1, max_size=3)},
    optional=ON_SHAPES
    | {name: POLICY[name] for name in ("expect", "secret_fields", "null_is_absent")},
)
GUARDS = {
    "expect": POLICY["expect"],
    "allow_unexpected": OPTIONS["allow_unexpected"],
    "ignore_fields": st.lists(
        st.sampled_from(["/a/*", "/b/*", "/*/*", "**/a/*", "/a/a"]), max_size=2
    ),
    **{
        name: st.lists(common | st.sampled_from(["/a/a", "/b/0", "/a/id", "^/b$"]), max_size=2)
        for name in ("critical_fields", "minor_fields", "forbid_unexpected")
    },
}
guarding_rules = st.fixed_dictionaries(
    GUARDS,
    optional={
        "arrays": ON_SHAPES["arrays"],
        "overrides": st.lists(st.fixed_dictionaries({"when": when}, optional=GUARDS), max_size=2),
        **{
            name: POLICY[name]
            for name in ("case_insensitive_strings", "empty_equals_absent", "secret_fields")
        },
    },
)
"""The same for the options that contend for a path."""


@st.composite
def fleets(draw):
    """Records in which shapes repeat with other values, as the engine groups by shape."""
    rng, records = draw(st.randoms(use_true_random=True)), []
    for target in draw(st.lists(documents, min_size=1, max_size=4)):
        observed, own = drift(target, rng), draw(st.just({}) | options)
        for chance in (0, 0, 0.3, 1):
            sides = {
                "target": respell(target, rng, chance),
                "observed": respell(observed, rng, chance),
            }
            labels = {"doc_id": str(len(records)), "model": rng.choice(["p1", "p2", "p3"])}
            records.append(labels | sides | (own if rng.random() < 0.7 else {}))
    return records
