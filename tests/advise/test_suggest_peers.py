"""`suggest` on a report of peers: keys for the arrays whose elements vote by position."""

import random

import pytest

from pipeline.advise.suggest import survey
from tests.advise.test_suggest import parsed, prose
from tests.support import write, write_lines

DIMMS = [{"slot": "a1", "gb": 16}, {"slot": "a2", "gb": 32}, {"slot": "a3", "gb": 64}]
BY_SLOT = {"arrays": [{"field": "/v", "key": "slot"}]}
BY_MODEL = {"labels": {"model": "/model"}, "peers_by": "model"}


@pytest.fixture
def draft(cli, run):
    """Returns the draft for some devices, and the paths that deviate under it."""

    def drafted(devices, rules=None, **settings):
        records = [{"doc_id": number} | one for number, one in enumerate(devices)]
        settings["observed"] = write_lines("o.jsonl", records)
        settings["peers"] = "peers_by" not in settings
        run(rules=rules or {}, **settings)
        outcome = cli("suggest", "report")
        assert outcome.code == 0, outcome.err
        report = run(rules=[rules or {}, write("draft.yaml", outcome.out)], **settings)
        return outcome.out, sorted(
            path for _, path in report.rows("leaves", "doc_id, path", "deviates")
        )

    return drafted


def group(usual, *odd, count=20, model="A"):
    """The first devices have the `odd` arrays."""
    arrays = [*odd, *[usual] * (count - len(odd))]
    return [{"model": model, "os": "x", "tz": "UTC", "up": True, "v": one} for one in arrays]


def with_serials(devices):
    return [
        one | {"v": [dimm | {"id": f"s{number}-{n}"} for n, dimm in enumerate(one["v"])]}
        for number, one in enumerate(devices)
    ]


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize("lost", range(3))
def test_one_device_that_lacks_an_element_is_evidence_enough(draft, lost, only_deviations):
    devices = group(DIMMS, DIMMS[:lost] + DIMMS[lost + 1 :], count=6)
    text, left = draft(devices, only_deviations=only_deviations)
    assert parsed(text) == BY_SLOT
    assert left == [f"/v/a{lost + 1}/gb", f"/v/a{lost + 1}/slot"]


def test_an_extra_element(draft):
    _, left = draft(group(DIMMS, [{"slot": "a0", "gb": 8}, *DIMMS]))
    assert left == ["/v/a0/gb", "/v/a0/slot"]


def test_the_one_device_is_found_in_a_fleet_larger_than_the_sample(draft, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 33)  # 3 devices
    assert parsed(draft(group(DIMMS, DIMMS[1:], count=300))[0]) == BY_SLOT


@pytest.mark.parametrize(
    ("elements", "key"),
    [
        ([{"bay": n, "model": f"m{n}", "tb": 2**n} for n in range(3)], "bay"),
        ([{"ifName": f"e{n}", "driver": f"d{n}"} for n in range(3)], "ifName"),
        ([{"device": f"e{n}", "model_name": f"m{n}"} for n in range(3)], "device"),
        ([{"fs": f"/m{n}", "size": f"{n} GB"} for n in range(3)], "fs"),
        (
            [{"port": port, "proto": proto} for port in (53, 514) for proto in ("tcp", "udp")],
            ["port", "proto"],
        ),
    ],
)
def test_a_name_is_preferred_to_what_is_distinct_by_chance(draft, elements, key):
    text, _ = draft(group(elements, elements[1:]))
    assert parsed(text) == {"arrays": [{"field": "/v", "key": key}]}


def test_a_member_that_is_numbered_anew_is_no_key(draft):
    def disks(*paths):
        return [
            {"device": f"sd{n}", "by_path": path} for n, path in zip("abc", paths, strict=False)
        ]

    text, _ = draft(group(disks("p0", "p1", "p2"), disks("p1", "p2")))
    assert parsed(text) == {"arrays": [{"field": "/v", "key": "by_path"}]}


def test_a_serial_number_is_no_key(draft):
    text, left = draft(with_serials(group(DIMMS, DIMMS[1:])))
    assert parsed(text) == BY_SLOT
    assert left == ["/v/a1/gb", "/v/a1/id", "/v/a1/slot"]


def test_scalars_are_matched_by_value(draft):
    text, left = draft(group([*"abc"], [*"bc"]))
    assert parsed(text) == {"arrays": [{"field": "/v", "unordered": True}]}
    assert left == ["/v/a"]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (DIMMS, [DIMMS[0] | {"gb": 8}, *DIMMS[1:]]),
        (DIMMS, []),
        ([{"a": {"b": n}} for n in "xyz"], [{"a": {"b": n}} for n in "yz"]),
        ({"1": DIMMS[0], "2": DIMMS[1]}, {"1": DIMMS[0]}),
    ],
    ids=["a changed value", "no elements", "no member to go by", "no array"],
)
def test_no_entry_is_proposed_that_would_not_help(draft, usual, odd):
    assert "arrays" not in draft(group(usual, odd))[0]


def test_nested_arrays_get_their_keys_from_the_outside_in(draft):
    def boards(*dimms):
        return [{"name": f"b{n}", "dimms": one} for n, one in enumerate(dimms) if one]

    devices = group(boards(DIMMS, DIMMS), boards(None, DIMMS), boards(DIMMS, DIMMS[1:]))
    outer = parsed(draft(devices)[0])
    assert outer == {"arrays": [{"field": "/v", "key": "name"}]}
    text, left = draft(devices, rules=outer)
    assert parsed(text) == {"arrays": [{"field": "/v/*/dimms", "key": "slot"}]}
    assert [path for path in left if "b0" not in path] == [
        "/v/b1/dimms/a1/gb",
        "/v/b1/dimms/a1/slot",
    ]


@pytest.mark.parametrize("only_deviations", [False, True])
def test_a_key_suits_every_group(draft, only_deviations):
    first = [{"name": f"n{n}", "bay": n} for n in range(3)]
    second = [{"name": "disk", "bay": n} for n in range(4, 8)]
    devices = group(first, first[1:]) + group(second, model="B") + group([{"x": 1}], model="C")
    text, left = draft(devices, only_deviations=only_deviations, **BY_MODEL)
    assert parsed(text) == {"arrays": [{"field": "/v", "key": "bay"}]}
    assert left == ["/v/0/bay", "/v/0/name"]


@pytest.mark.parametrize(
    ("devices", "rules", "doubt"),
    [
        (group(DIMMS, DIMMS[::-1], DIMMS[1:]), {}, "hide the changed order on 1 device"),
        (group([{"gb": 1}, {"gb": 2}], [{"gb": 2}]), {}, "only by chance"),
        (
            group([{"id": "a"}, {"id": "b"}], [{"id": "b"}])
            + with_serials(group([{"on": 1}], model="B")),
            {},
            "their own values",
        ),
        (group(DIMMS, DIMMS[1:]), {"critical_fields": ["/v"]}, "critical"),
        (
            group(DIMMS, DIMMS[1:], DIMMS[:2]),
            {"waivers": [{"ids": [1], "absent": ["/v/2/gb", "/v/2/slot"], "reason": "known"}]},
            "a waiver here may count on positions",
        ),
        (
            [group(random.Random(n).sample(DIMMS, 3))[0] for n in range(20)],
            {},
            "agree on no order",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_may_do_harm_is_left_to_the_owner(draft, devices, rules, doubt):
    text, _ = draft(devices, rules=rules, **BY_MODEL)
    assert parsed(text) == {}
    assert "# - {field: /v, key: " in text
    assert doubt in prose(text)


def test_a_held_target_is_not_given_up_for_a_key(draft):
    draft(group(DIMMS))
    text, left = draft(group(DIMMS, *[DIMMS[1:]] * 5), day=2)
    assert "settle its open problems first" in prose(text)
    assert left
    assert draft(group(DIMMS, *[DIMMS[1:]] * 5), day=2, rules=BY_SLOT)[1] == []


@pytest.mark.parametrize("only_deviations", [False, True])
def test_a_secret_is_no_key_and_is_not_shown(draft, only_deviations):
    users = [{"name": f"SECRET-{n}", "token": f"SECRET-t{n}", "role": n} for n in "abc"]
    text, _ = draft(
        group(users, users[1:], model="SECRET-A") + group(users[::-1], model="SECRET-B"),
        rules={"secret_fields": ["/v/*/name", "/model"]},
        only_deviations=only_deviations,
        **BY_MODEL,
    )
    assert "SECRET" not in text
    assert parsed(text) == {"arrays": [{"field": "/v", "key": "role"}]}


def test_a_key_keeps_the_other_members_of_the_entry_in_force(draft):
    devices = group(DIMMS[:1], DIMMS[0], [DIMMS[1], DIMMS[0]])
    _, left = draft(devices, rules={"arrays": [{"field": "/v", "lone": True}]})
    assert left == ["/v/a2/gb", "/v/a2/slot"]
