"""`suggest`: a draft that quiets noise, and hides no fault."""

import json
import random
import re

import pytest
from ruamel.yaml import YAML

from pipeline.advise.suggest import survey
from tests.advise.noisy_fleet import night
from tests.support import fleet, pair, write, write_lines

LABELS = {"site": "/site", "model": "/model"}


@pytest.fixture
def draft(cli, run):
    """Runs records, and returns the text of their draft."""

    def drafted(records=None, **settings):
        run(records, **settings)
        outcome = cli("suggest", "report")
        assert outcome.code == 0, outcome.err
        return outcome.out

    return drafted


@pytest.fixture
def two_nights(run, draft):
    """Takes what makes a night's records. Returns the draft, and what deviates under it next."""

    def drafted(records_of, **settings):
        run(records_of(1), **settings)
        text = draft(records_of(2), day=2, **settings)
        rules = [settings.pop("rules", {}), write("draft.yaml", text)]
        report = run(records_of(3), rules=rules, day=3, **settings)
        return text, report.rows("leaves", "doc_id::INT, path", "deviates")

    return drafted


def parsed(text):
    return YAML(typ="safe").load(text)


def prose(text):
    return re.sub(r"\n *# ", " ", text)


def devices(target, observed, count=200, seed=1):
    """`observed` takes a generator and the device's site."""
    rng = random.Random(seed)
    sites = ["Oslo", "Lyon", "Pune", "Rome"] * (count // 4)
    return [pair(n, target, observed(rng, site), site=site) for n, site in enumerate(sites)]


def but_for(count, records, **members):
    """The first devices report these members instead."""
    return [one | {"observed": one["observed"] | members} for one in records[:count]] + records[
        count:
    ]


def promised(text):
    """The count of each active entry, and whether it is exact."""
    comments = re.findall(r"((?: *#.*\n)+) *- ", text)
    counts = (re.findall(r"Removes (up to )?([0-9,]+)", prose(one))[-1:] for one in comments)
    return [(int(count.replace(",", "")), not bound) for one in counts for bound, count in one]


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(1, {"labels": LABELS}), (2, {}), (3, {"labels": LABELS, "only_deviations": True})],
)
@pytest.mark.parametrize("first_round", [1, 2])
@pytest.mark.sample(1)
def test_two_nights_quiet_a_third_and_hide_no_fault(run, draft, seed, settings, first_round):
    (first, _), (second, _), (third, faults) = (night(seed, day, 1200) for day in (1, 2, 3))
    before = set(run(third, out="before").rows("leaves", "doc_id, path", "deviates"))
    run(first, **settings)
    rules = []
    for number, day in enumerate([first_round, 2]):
        text = draft([first, second][day - 1], day=day, rules=list(rules), **settings)
        rules.append(write(f"{number}.yaml", text))
        assert "SECRET" not in text
    report = run(third, rules=rules, day=3, **settings)
    after = set(report.rows("leaves", "doc_id, path", "deviates"))
    assert faults - after == set()
    assert len(after - faults) < 0.01 * (len(before) - len(faults))
    assert sum(len(re.findall("^  - ", one.read_text(), re.MULTILINE)) for one in rules) < 35
    assert [one for one in report.warnings if not re.search("passed over|older dates", one)] == []


def test_each_count_is_what_its_entry_removes_and_nothing_comes(run, draft):
    first, records = (night(1, day, 300)[0] for day in (1, 2))
    for record in (*first, *records):
        for side in ("target", "observed"):
            del record[side]["plugs"], record[side]["dns"], record[side]["gain"]
    run(first)
    text = draft(records, day=2)
    before, after = (
        set(run(records, rules=rules, day=2).rows("leaves", "doc_id, path", "deviates"))
        for rules in ({}, write("draft.yaml", text))
    )
    assert after < before
    assert sum(count for count, _ in promised(text)) == len(before - after)


@pytest.mark.parametrize(
    ("name", "target", "wrong"),
    [
        ("timeout_seconds", 30, lambda rng: rng.randrange(31, 4000)),
        ("capacity_kwh", 75.0, lambda rng: round(rng.uniform(20, 130), 1)),
        ("max_amps", 32, lambda rng: rng.randrange(6, 64)),
        ("vlan", 2000, lambda rng: rng.randrange(1900, 2100)),
        ("host", "a", lambda rng: f"h{rng.getrandbits(32)}"),
    ],
)
def test_a_setting_that_is_wrong_on_each_device_in_its_own_way(draft, name, target, wrong):
    records = devices({name: target}, lambda rng, _: {name: wrong(rng)})
    with_one, with_two = draft(records), draft(records, day=2)
    assert parsed(with_one) == parsed(with_two) == {}
    assert "takes two dates" in prose(with_one)
    assert "takes two dates" not in prose(with_two)


@pytest.mark.parametrize(
    ("usual", "extra"),
    [
        (
            {"ports": {"22": "ssh"}, "users": {"ops": 1}},
            {"ports": {"22": "ssh", "23": "telnet"}, "users": {"ops": 1, "eve": 1}},
        ),
        (
            {"ports": [22, 443], "users": [{"n": "ops"}]},
            {"ports": [22, 443, 23], "users": [{"n": "ops"}, {"n": "eve"}]},
        ),
        ({"ports": [22, 443], "users": ["ops"]}, {"ports": [22, 23], "users": ["eve"]}),
    ],
)
def test_an_extra_port_or_user_stays_a_deviation(two_nights, usual, extra):
    records = devices({"v": 1}, lambda rng, _: {"v": 1, "serial": rng.random()} | usual)
    records = but_for(
        4, but_for(8, records, users=extra["users"]), **usual | {"ports": extra["ports"]}
    )
    text, left = two_nights(lambda _: records)
    assert "/serial" in parsed(text)["allow_unexpected"]
    for path, faulty in (("/ports", range(4)), ("/users", range(4, 8))):
        assert set(faulty) <= {doc_id for doc_id, one in left if one.startswith(path)}
    assert "/serial" not in {path for _, path in left}


@pytest.mark.parametrize(
    ("target", "clock", "stuck"),
    [
        (
            "2026-01-01T00:00:00Z",
            "2026-03-0{day}T{hour:02}:{minute:02}:00Z",
            "1970-01-01T00:00:00Z",
        ),
        (
            "2026-01-01T00:00:00Z",
            "2026-03-0{day}T{hour:02}:{minute:02}:00Z",
            "1970-01-01T00:0{day}:00Z",
        ),
        (1767225600, "177{day}{hour:02}{minute:02}00", "0"),
        (1767225600, "177{day}{hour:02}{minute:02}00", "174{day}000000"),
    ],
)
def test_a_stuck_clock_stays_a_deviation(two_nights, target, clock, stuck):
    def records_of(day):
        def observed(rng, _):
            return {
                "clock": type(target)(
                    clock.format(day=day, hour=rng.randrange(24), minute=rng.randrange(60))
                )
            }

        return but_for(
            8,
            devices({"clock": target}, observed, seed=day),
            clock=type(target)(stuck.format(day=day)),
        )

    assert two_nights(records_of)[1] == [(n, "/clock") for n in range(8)]


@pytest.mark.parametrize("stuck", [500_000, "unknown"])
def test_a_counter_that_stands_still_is_not_hidden(two_nights, stuck):
    def records_of(day):
        counts = devices(
            {"n": type(stuck)(0)},
            lambda rng, _: {
                "n": type(stuck)(f"{rng.randrange(10**6)}{'x' * isinstance(stuck, str)}")
            },
            seed=day,
        )
        return but_for(3, counts, n=stuck)

    text, _ = two_nights(records_of)
    assert parsed(text) == {}
    assert "3 values stood still" in prose(text)


@pytest.mark.parametrize(
    ("odd", "rules", "doubt"),
    [
        ({"n": -9e9}, {}, "would hide 1 deviation unlike the rest"),
        ({"v": [4, 4.01]}, {"critical_fields": ["^/v/[1-9]"]}, "reaches a field that is critical"),
    ],
)
def test_a_device_outside_the_sample_is_not_overlooked(run, draft, monkeypatch, odd, rules, doubt):
    def observed(rng, _):
        return {"n": rng.randrange(10**6, 2 * 10**6), "v": [rng.gauss(4, 0.01)]}

    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 90)  # 30 devices
    first, second = (
        but_for(1, devices({"n": 0, "v": [4]}, observed, 2000, day), **odd) for day in (1, 2)
    )
    run(first, rules=rules)
    assert doubt in prose(draft(second, rules=rules, day=2))


def test_an_extra_element_is_not_hidden_with_its_counter(two_nights):
    def records_of(day):
        def observed(rng, _):
            return {"v": [rng.randrange(1, 10**6) for _ in range(2)]}

        return but_for(day // 3, devices({"v": [0, 0]}, observed, seed=day), v=[1, 2, 3])

    assert two_nights(records_of)[1] == [(0, "/v/2")]


def test_values_that_repeat_by_chance_do_not_stand_still(two_nights):
    def records_of(day):
        return devices(
            {"n": 0, "v": 1}, lambda rng, _: {"n": rng.randrange(1, 60), "v": 1}, seed=day
        )

    assert two_nights(records_of)[1] == []


def test_a_count_with_outliers_gets_a_tolerance(two_nights):
    def records_of(day):
        errors = devices({"n": 0}, lambda rng, _: {"n": rng.randrange(1, 60)}, seed=day)
        return but_for(3, errors, n=9000 + day)

    assert two_nights(records_of)[1] == [(n, "/n") for n in range(3)]


def session(rng, _):
    return {"v": 1, "id": f"s{rng.getrandbits(40)}"} if rng.random() < 0.97 else {"v": 1}


@pytest.mark.parametrize(
    ("target", "observed", "rules", "own", "doubt"),
    [
        ({"v": 1}, session, {"forbid_unexpected": ["/*"]}, {}, "extras are forbidden"),
        ({"v": 1, "id": ""}, session, {}, {"ignore_fields": ["/a"]}, "records' own options"),
        ({"v": 1, "log": [1]}, lambda *_: {"v": 1, "log": [1, 2]}, {}, {}, "an extra element"),
        (
            {"v": 1},
            lambda rng, _: {"v": 1, "agent": 7 if rng.random() < 0.98 else {"root": True}},
            {},
            {},
            "some devices have more below it",
        ),
        (
            {"v": 1, "m": {"mode": "a"}},
            lambda rng, _: {"v": 1, "m": {"mode": "b", f"k{rng.getrandbits(40)}": 1}},
            {},
            {},
            "also matches paths of another kind",
        ),
        (
            {"v": [0, 0]},
            lambda rng, _: {"v": [rng.gauss(0, 1), rng.gauss(0, 1)]},
            {"critical_fields": ["/v/7"]},
            {},
            "also matches paths of another kind",
        ),
    ],
    ids=range(6),
)
def test_an_entry_that_would_undo_the_rules_or_reach_too_far(
    run, draft, target, observed, rules, own, doubt
):
    first, second = ([one | own for one in devices(target, observed, seed=day)] for day in (1, 2))
    run(first, rules=rules)
    text = draft(second, rules=rules, day=2)
    assert (parsed(text), doubt in prose(text)) == ({}, True)


@pytest.mark.parametrize(
    ("target", "usual", "odd"),
    [
        (
            "",
            lambda rng, day: f"2026-03-0{day} 02:{rng.randrange(60):02}:{rng.randrange(60):02}",
            "1970-01-01 00:0{}:00",
        ),
        ("", lambda rng, day: f"{rng.getrandbits(48):x}", "ERROR: code {}"),
        (0, lambda rng, day: rng.randrange(1, 10**6), "-{}"),
    ],
)
def test_a_few_that_move_but_stand_apart(two_nights, target, usual, odd):
    def records_of(day):
        records = devices(
            {"v": target, "k": 1}, lambda rng, _: {"v": usual(rng, day), "k": 1}, seed=day
        )
        return but_for(3, records, v=type(target)(odd.format(day)))

    assert {(n, "/v") for n in range(3)} <= set(two_nights(records_of)[1])


def test_a_bad_push_is_no_counter_on_the_night_that_it_happens(run, draft):
    def pushed(rng, _):
        return {
            "vlan": rng.randrange(2, 4000),
            "mtu": rng.randrange(1400, 1600),
            "ntp": f"h{rng.random()}",
        }

    target = {"vlan": 1, "mtu": 1500, "ntp": "pool"}
    run(devices(target, lambda *_: target))
    text = draft(devices(target, pushed), day=2)
    assert (parsed(text), prose(text).count("were right here on the date before")) == ({}, 3)


def test_a_stricter_override_is_not_beaten(draft):
    rules = {"overrides": [{"when": {"site": "Oslo"}, "tolerances": [NOISY | {"field": "/*"}]}]}
    records = devices({"v": 12}, lambda rng, _: {"v": rng.gauss(12, 0.2)})
    text = draft(records, rules=rules, labels={"site": "/site"})
    assert (parsed(text), "tolerance of an override" in prose(text)) == ({}, True)


@pytest.mark.parametrize("rules", [{}, {"allow_unexpected": "members"}])
def test_an_extra_member_in_an_opened_string_stays_a_deviation(two_nights, rules):
    records = devices({"p": '{"a": 1}'}, lambda *_: {"p": '{"a":1}', "usual": 1})
    records = but_for(3, records, p='{"a":1,"root":true}')
    assert two_nights(lambda _: records, rules=rules)[1] == [(n, "/p/root") for n in range(3)]


def test_a_version_is_not_read_as_a_number_beside_real_ones(draft):
    records = but_for(3, devices({"v": "1.10"}, lambda *_: {"v": 1.1}), v="1.1")
    assert "would hide 3 deviations unlike the rest" in prose(draft(records))


def test_readings_that_are_all_off_by_as_much_are_no_noise(two_nights):
    text, _ = two_nights(
        lambda day: devices({"v": 4}, lambda rng, _: {"v": rng.gauss(4.5, 0.02)}, seed=day)
    )
    assert (parsed(text), "may be wrong here" in prose(text)) == ({}, True)


def test_a_list_that_is_full_gets_no_entry(draft):
    rules = {"case_insensitive_fields": [f"/k{n}" for n in range(10_000)]}
    assert parsed(draft(devices({"v": "a"}, lambda *_: {"v": "A"}, 20), rules=rules)) == {}


def test_a_rollout_is_no_counter(two_nights):
    text, _ = two_nights(lambda day: devices({"fw": "c"}, lambda *_: {"fw": "ab"[day > 1]}))
    assert "as in a rollout" in prose(text)


def test_counters_rise_wherever_their_targets_lie(two_nights):
    def records_of(day):
        hours = [random.Random(n).randrange(10**5) for n in range(201)]
        return [
            pair(n, {"h": hours[n + 1], "v": 1}, {"h": hours[n] + 24 * day, "v": 1})
            for n in range(200)
        ]

    assert parsed(two_nights(records_of)[0]) == {"ignore_fields": ["/h"]}


def test_a_damaged_date_before_is_no_evidence(cli, run):
    for day in (1, 2):
        report = run(
            devices({"n": 0}, lambda rng, _: {"n": rng.randrange(10**6)}, seed=day), day=day
        )
    assert parsed(cli("suggest", "report").out) == {"ignore_fields": ["/n"]}
    next(report.folder.parent.glob("*01/leaves/*")).write_bytes(b"damaged")
    assert "takes two dates" in prose(cli("suggest", "report").out)


NOISY = {"field": "/v", "tolerance_abs": 0.001}


@pytest.mark.parametrize(
    ("rules", "own"),
    [
        ({"overrides": [{"when": {"site": ["Oslo", "Lyon"]}, "tolerances": [NOISY]}]}, {}),
        ({"waivers": [{"when": {"site": "Oslo"}, "until": "2027-01-01", "reason": "known"}]}, {}),
        ({"overrides": [{"when": {"site": "Oslo"}, "default_tolerance_ratio": 0.5}]}, {}),
        ({"tolerances": [NOISY | {"field": "/*"}]}, {}),
        ({}, {"tolerances": [NOISY]}),
        ({}, {"default_tolerance_ratio": 0.5}),
    ],
)
@pytest.mark.sample(3)
def test_counts_hold_under_the_rules_in_force_and_nothing_comes(run, draft, rules, own):
    def observed(rng, site):
        return {"v": 5.5 if site == "Oslo" and rng.random() < 0.3 else rng.gauss(4, 0.05)}

    records = [one | (own if one["site"] == "Oslo" else {}) for one in devices({"v": 4}, observed)]
    settings = {"labels": {"site": "/site"}}
    text = draft(records, rules=rules, **settings)
    before, after = (
        set(run(records, rules=each, **settings).rows("leaves", "doc_id", "deviates"))
        for each in (rules, [rules, write("draft.yaml", text)])
    )
    assert after <= before
    if "default_tolerance_ratio" in str(rules | own):
        assert re.search("it would make [0-9]+ new deviations", prose(text))
    else:
        ((count, is_exact),) = promised(text)
        assert count == len(before - after) > 50
        assert is_exact or own


@pytest.mark.parametrize("key", ["k" * 500, "k" * 399, "." * 3000])
def test_a_long_key_gives_a_draft_that_loads(two_nights, key):
    def records_of(day):
        def observed(rng, _):
            return {"v": {key: rng.gauss(4, 0.01)}, "extra": 1, f"{key}_password": "SECRET"}

        return but_for(
            1, devices({"v": {key: 4}, f"{key}_password": "SECRET"}, observed, seed=day), **{key: 1}
        )

    _, left = two_nights(records_of)
    assert (0, f"/{key}") in left
    assert (0, "/extra") not in left


@pytest.mark.parametrize(
    ("target", "same", "wrong", "entry"),
    [
        ("1h", "1h0m0s", "1m", {"compare_as": [{"field": "/v", "as": "duration"}]}),
        ("::1", "0:0:0:0:0:0:0:1", "::2", {"compare_as": [{"field": "/v", "as": "ip"}]}),
        (True, "enabled", "off", {"compare_as": [{"field": "/v", "as": "boolean"}]}),
        ("1-2", "1-2 ", "1-3", {"compare_as": [{"field": "/v", "as": "text"}]}),
        (1, "1", "0", {"numeric_strings": ["/v"]}),
        ('{"a": 1, "b": 2}', '{"b":2.0,"a":1}', '{"a":true,"b":2}', {"json_strings": ["/v"]}),
    ],
)
def test_one_value_in_two_spellings(two_nights, target, same, wrong, entry):
    records = but_for(3, devices({"v": target}, lambda *_: {"v": same}), v=wrong)
    text, left = two_nights(lambda _: records)
    assert (parsed(text), [doc_id for doc_id, _ in left]) == (entry, [0, 1, 2])


def test_no_string_is_opened_past_max_fields(draft):
    records = devices({"v": str([0] * 1500)}, lambda *_: {"v": str([0.0] * 1500)}, 20)
    assert "max_fields" in prose(draft(records))


def test_positions_and_generated_keys_fold_into_wildcards(two_nights):
    def observed(rng, _):
        peers = {f"{rng.getrandbits(32):08x}": {"rssi": rng.random()} for _ in range(3)}
        return {"levels": [rng.gauss(5, 0.1) for _ in range(6)], "peers": peers}

    text, _ = two_nights(lambda day: devices({"levels": [5] * 6}, observed, seed=day))
    assert parsed(text) == {
        "ignore_fields": ["/peers/*/rssi"],
        "tolerances": [{"field": "/levels/*", "tolerance_abs": pytest.approx(0.38, abs=0.05)}],
    }


def test_an_exact_element_gets_no_tolerance_for_its_noisy_neighbour(draft):
    records = devices(
        {"v": [5, 5, 5]}, lambda rng, _: {"v": [rng.gauss(5, 1e-7), 5, rng.gauss(5, 1e-7)]}
    )
    assert sorted(one["field"] for one in parsed(draft(records))["tolerances"]) == ["/v/0", "/v/2"]


@pytest.mark.parametrize(
    ("target", "observed", "doubt"),
    [
        ("2.4.0", lambda rng, _: "2.3.0", "may be wrong here. 100% differ .* with 1 value"),
        ("2.10", lambda rng, _: "2.1", "may be wrong"),
        ("2.4.0", lambda rng, _: f"1.{rng.randrange(9)}.{rng.randrange(20)}", "two dates"),
        (4.0, lambda rng, _: rng.gauss(4.5, 0.02), "two dates"),
        (2900, lambda rng, _: rng.choice([1450, 4350]), "two dates"),
        (True, lambda rng, _: "maybe", "may be wrong"),
        (4.0, lambda rng, _: rng.gauss(4, 0.02) if rng.random() < 0.2 else 4, "only a minority"),
        (4.0, lambda rng, site: rng.gauss(4, 0.02) if site == "Oslo" else 4, "site Oslo"),
        (4.0, lambda rng, site: rng.gauss(4 + 0.25 * (site == "Oslo"), 0.1), "site Oslo are off"),
        (8883, lambda rng, _: "8883" if rng.random() < 0.03 else 8883, "only a few"),
        (
            [*"abcd"],
            lambda rng, site: rng.sample("abcd", 4) if site == "Oslo" else [*"abcd"],
            "site Oslo",
        ),
        ([*"ab"], lambda rng, _: [*"ba"] if rng.random() < 0.2 else [*"ab"], "only a minority"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_may_be_drift_is_left_to_the_owner(draft, target, observed, doubt):
    records = devices({"v": target}, lambda rng, site: {"v": observed(rng, site)}, count=400)
    text = draft(records, labels={"site": "/site"})
    assert parsed(text) == {}
    assert re.search(f"Yours to decide, as .*{doubt}", prose(text))
    taken = re.sub(r"^( *)# (- |[a-z_]+:$)", r"\1\2", text.removesuffix("{}\n"), flags=re.MULTILINE)
    assert "/v" in str(parsed(taken))


@pytest.mark.parametrize(
    "rules",
    [
        {"critical_fields": ["/*"]},
        {"overrides": [{"when": {"site": "Oslo"}, "critical_fields": ["^/[a-z]"]}]},
        {"expect": [{"field": "/*", "one_of": [0]}], "critical_fields": ["/dns/*", "/plugs/*"]},
    ],
)
def test_policy_is_never_quieted(run, draft, rules):
    (first, _), (records, _) = night(1, 1, 200), night(1, 2, 200)
    run(first, labels=LABELS)
    assert {"ignore_fields", "tolerances", "arrays"} <= set(
        parsed(draft(records, day=2, labels=LABELS))
    )
    assert set(parsed(draft(records, rules=rules, day=2, labels=LABELS))) == set()


def test_one_critical_element_is_left_out_of_its_family(draft):
    records = devices(
        {"v": [5, 5]}, lambda rng, _: {"v": [rng.gauss(5, 0.1), rng.gauss(5, 0.1)], "x": 1}
    )
    rules = parsed(draft(records, rules={"critical_fields": ["/v/1"]}))
    assert [one["field"] for one in rules["tolerances"]] == ["/v/0"]
    assert rules["allow_unexpected"] == ["/x"]


def test_an_array_is_not_renamed_under_a_pattern_that_counts_on_positions(draft):
    nets = [{"id": name, "k": name * 2} for name in "abc"]
    records = devices({"nets": nets}, lambda rng, _: {"nets": rng.sample(nets, 3)})
    text = draft(records, rules={"secret_fields": ["/nets/0/k"]})
    assert "arrays" not in parsed(text)
    assert "/nets/0/k counts on positions" in prose(text)


def test_a_key_of_two_members(draft):
    ports = [
        {"port": port, "proto": proto, "on": True} for port in (53, 514) for proto in ("tcp", "udp")
    ]
    records = devices({"ports": ports}, lambda rng, _: {"ports": rng.sample(ports, 4)})
    assert parsed(draft(records)) == {"arrays": [{"field": "/ports", "key": ["port", "proto"]}]}


def test_a_noisy_site_does_not_widen_the_tolerance_of_the_others(draft):
    def observed(rng, site):
        return {"v": rng.gauss(60, 1.5 if site == "Oslo" else 0.4)}

    text = draft(devices({"v": 60}, observed, count=800), labels={"site": "/site"})
    assert parsed(text)["tolerances"][0]["tolerance_abs"] == pytest.approx(1.5, abs=0.2)
    assert "site Oslo differ more" in prose(text)


def test_noise_from_rounding(two_nights):
    def observed(rng, _):
        return {"c": 25 + round(rng.gauss(0, 0.6)), "gain": 0.10000000149011612}

    text, _ = two_nights(
        lambda day: devices({"c": 25, "gain": 0.1}, observed, 800, day), labels={"site": "/site"}
    )
    assert parsed(text)["tolerances"] == [
        {"field": "/gain", "tolerance_ratio": 1.2e-7},
        {"field": "/c", "tolerance_abs": 2},
    ]


def test_a_setting_that_flaps_is_no_noise(two_nights):
    text, _ = two_nights(
        lambda day: devices({"v": 40}, lambda rng, _: {"v": rng.choice([10, 20, 60, 70])}, seed=day)
    )
    assert "few values, far apart" in prose(text)


def test_unordered_objects(draft):
    rules = [{"match": {"port": port}} for port in (22, 80, 443)]
    records = devices({"r": rules}, lambda rng, _: {"r": rng.sample(rules, 3)})
    assert parsed(draft(records)) == {"arrays": [{"field": "/r", "unordered": True}]}


def test_a_wider_tolerance_keeps_its_unit(draft):
    rules = {"tolerances": [{"field": "/bar", "tolerance_abs": 0.01, "unit": "bar"}]}
    records = devices({"bar": 4}, lambda rng, _: {"bar": rng.gauss(4, 0.1)})
    assert parsed(draft(records, rules=rules))["tolerances"][0]["unit"] == "bar"
    text = draft(records, rules=rules, only_deviations=True)
    assert parsed(text) == {}
    assert "written with --only-deviations" in prose(text)


def test_silent_devices_are_no_evidence(draft):
    targets = write_lines("t.jsonl", [{"doc_id": n, "seq": 0} for n in range(300)])
    for day in (1, 2):
        observed = write_lines("o.jsonl", [{"doc_id": n, "seq": 7 * n + day} for n in range(100)])
        text = draft(target=targets, observed=observed, day=day)
    assert (parsed(text), promised(text)) == ({"ignore_fields": ["/seq"]}, [(100, True)])


def test_devices_with_no_peers_are_not_counted(draft):
    alike = [{"doc_id": n, "model": "A"} | ({"note": ""} if n < 2 else {}) for n in range(40)]
    alone = [{"doc_id": f"x{n}", "note": "", "v": n} for n in range(100)]
    observed = write_lines("o.jsonl", alike + alone)
    text = prose(draft(observed=observed, labels={"model": "/model"}, peers_by="model"))
    assert "from 40 devices with 2 deviations" in text
    assert "Removes up to 2 deviations" in text


def test_no_secret_is_quoted(draft):
    target = {"apiKey": "SECRET-new", "pin": 1234, "tokens": ["SECRET_token"], "token_ttl": 1}
    records = devices(
        target, lambda *_: target | {"apiKey": "SECRET-old", "pin": 9876, "tokens": []}
    )
    text = draft(records, rules={"arrays": [{"field": "/tokens", "unordered": True}]})
    assert not re.search("SECRET|1234|9876", text)


def test_no_secret_shows_as_a_name_or_a_label(draft):
    def observed(rng, site):
        keys = [{"token": "SECRET-a", "c": rng.gauss(9, 0.01)}, {"token": "SECRET-b", "c": 9}]
        return {
            "keys": keys,
            "psk": f"SECRET-{site}",
            "v": rng.gauss(4, 0.01) if site == "Oslo" else 4,
        }

    keys = [{"token": f"SECRET-{one}", "c": 9} for one in "ab"]
    text = draft(
        devices({"keys": keys, "v": 4}, observed),
        rules={"arrays": [{"field": "/keys", "key": "token"}]},
        labels={"wifi": "/observed/psk"},
    )
    assert ("/keys/*/c" in text, "SECRET" in text) == (True, False)


def test_text_from_devices_stays_text(two_nights):
    keys = ["*", "a/b~", "x\n- /*", 'q"}, #', "\u2028\x85\ufeff\x1b", "a.(b", "", "{0}'\0"]

    def observed(rng, _):
        return {key: rng.randrange(1, 10**6) for key in keys} | {"v": "\nignore_fields: [/*]"}

    text, left = two_nights(
        lambda day: devices(dict.fromkeys(keys, 0) | {"v": ""}, observed, seed=day)
    )
    assert text.replace("\n", "").isprintable()
    assert {path for _, path in left} == {"/v"}


def differing(count, among, name="v"):
    return [pair(n, {name: "a"}, {name: f"b{n}" if n < count else "a"}) for n in range(among)]


@pytest.mark.parametrize(
    ("records", "rules", "dates", "reason"),
    [
        (differing(0, 3), {}, 1, "no device deviates"),
        (differing(3, 3), {}, 1, "it takes 10 devices or more .* this date compared 3"),
        (differing(2, 50), {}, 1, "look like faults: no path deviates on more than 2 of the 50"),
        (differing(50, 50), {"critical_fields": ["/v"]}, 1, "critical or has an expectation"),
        (differing(50, 50, "password"), {}, 1, "the values that deviate are secret"),
        (differing(20, 50), {}, 1, "suggest again after the next run"),
        (differing(20, 50), {}, 2, "behave like no noise"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_empty_draft_says_why_and_loads(cli, run, records, rules, dates, reason):
    for day in range(dates):
        run(records, rules=rules, day=day + 1)
    outcome = cli("suggest", "report")
    assert parsed(outcome.out) == {}
    assert re.search(reason, prose(outcome.out))
    assert re.search(reason, outcome.err)
    run(records, rules=write("draft.yaml", outcome.out), out="again")


def test_a_small_group_of_peers_needs_a_second_date(cli, run):
    run(observed=write_lines("o.jsonl", [{"doc_id": n, "v": 1} for n in range(3)]), peers=True)
    assert "small groups need a second date" in cli("suggest", "report").err


def test_a_draft_with_no_active_entry_says_why(cli, run):
    run(differing(50, 50))
    assert re.search("commented out.*/v as it takes two dates", cli("suggest", "report").err)


def test_an_earlier_date_can_be_asked_for(cli, run):
    run(fleet(50))
    run(fleet(3, observed=2), day=2)
    assert "no device deviates" in cli("suggest", "report", "--run-date", "2026-03-01").err
    assert cli("suggest", "report", "--run-date", "2026-03-09").code == 2


def test_a_run_with_no_rules_points_to_it_when_most_documents_fail(cli):
    rules = "--rules", write("rules.json", json.dumps({"max_fields": 10}))
    for observed, flags, is_named in [(2, (), True), (1, (), False), (2, rules, False)]:
        outcome = cli(
            "run", write_lines("f.jsonl", fleet(3, observed)), "--out", "my report", *flags
        )
        assert ("twindiff suggest 'my report'" in outcome.err) == is_named


def test_extreme_numbers_give_a_valid_draft(two_nights):
    def observed(rng, _):
        odd = rng.choice([float("nan"), float("inf"), 1e-320, 10**30])
        return {"huge": rng.uniform(-1, 1) * 1.7e308, "odd": odd, "tiny": rng.gauss(0, 1e-12)}

    _, left = two_nights(
        lambda day: devices({"huge": 1e308, "odd": 0, "tiny": 0}, observed, seed=day)
    )
    paths = [path for _, path in left]
    assert paths.count("/tiny") < 5 < paths.count("/odd")


def test_an_extra_that_all_report_and_a_few_differ_in_is_explained(draft):
    observed = [{"v": 1, "up": n, "role": "core" if n < 3 else "edge"} for n in range(60)]
    text = draft([pair(n, {"v": 1}, state) for n, state in enumerate(observed)])
    assert parsed(text) == {"allow_unexpected": ["/up"]}
    assert "a few devices have a rare value here" in prose(text)


def test_only_the_extras_of_nearly_all_devices_are_allowed(two_nights):
    def records_of(day):
        def observed(number):
            extras = {"all": {"a/b": 1}} | {f"on{n}": 1 for n in (37, 38) if number < n}
            return {"v": 1} | extras | ({"all": {"a/b": 1, "new": 1}} if day > 2 else {})

        return [pair(number, {"v": 1}, observed(number)) for number in range(40)]

    text, left = two_nights(records_of)
    assert parsed(text) == {"allow_unexpected": ["/all/a~1b", "/on38"]}
    assert promised(text) == [(40, False), (38, False)]
    assert {path for _, path in left} == {"/on37", "/all/new"}


def test_an_extra_member_of_every_element_is_one_entry_and_hides_no_element(two_nights):
    def records_of(day):
        def record(number, names):
            extra = ["rogue"] * (day > 2 and number == 0)
            observed = [{"id": name, "up": True} for name in [*names, *extra]]
            return pair(number, {"ports": [{"id": name} for name in names]}, {"ports": observed})

        return [record(number, "abc"[: 1 + number % 3]) for number in range(30)]

    text, left = two_nights(records_of)
    assert parsed(text) == {"allow_unexpected": ["/ports/*/up"]}
    assert left == [(0, "/ports/1/id")]


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ({"allow_unexpected": ["/net"]}, ["/agent"]),
        ({"forbid_unexpected": ["/net"]}, ["/agent"]),
        ({"critical_fields": ["/net"]}, ["/agent"]),
        ({"allow_unexpected": "members"}, None),
    ],
)
def test_no_extra_is_listed_that_the_rules_have_decided(draft, rules, allowed):
    records = devices({"v": 1}, lambda *_: {"v": 1, "agent": 7, "net": {"mtu": 1}}, 20)
    assert parsed(draft(records, rules=rules)).get("allow_unexpected") == allowed


def test_an_extra_that_is_always_empty_stays_closed_to_content(two_nights):
    def records_of(day):
        records = devices({"v": 1}, lambda *_: {"v": 1, "admins": []}, 20)
        return but_for(day // 3, records, admins=["eve"])

    text, left = two_nights(records_of)
    assert parsed(text) == {"empty_equals_absent": ["/admins"]}
    assert left == [(0, "/admins/0")]
