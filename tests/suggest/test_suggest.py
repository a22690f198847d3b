"""`suggest`: a draft that quiets noise, and hides no fault."""

import json
import random
import re

import pytest
from ruamel.yaml import YAML

from tests.suggest.noisy_fleet import night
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


def parsed(text):
    return YAML(typ="safe").load(text)


def prose(text):
    return re.sub(r"\n *# ", " ", text)


def devices(target, observed, count=200):
    """`observed` takes a generator and the device's site."""
    rng = random.Random(1)
    sites = ["Oslo", "Lyon", "Pune", "Rome"] * (count // 4)
    return [pair(n, target, observed(rng, site), site=site) for n, site in enumerate(sites)]


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(1, {"labels": LABELS}), (2, {}), (3, {"labels": LABELS, "only_deviations": True})],
)
def test_two_rounds_quiet_the_next_night_and_hide_no_fault(run, draft, seed, settings):
    (first, _), (second, faults) = night(seed, 1, 1200), night(seed, 2, 1200)
    before = set(run(second, out="before").rows("leaves", "doc_id, path", "deviates"))
    rules = []
    for number in (1, 2):
        rules.append(write(f"{number}.yaml", draft(first, rules=list(rules), **settings)))
        assert "SECRET" not in rules[-1].read_text()
    report = run(second, rules=rules, day=2, **settings)
    after = set(report.rows("leaves", "doc_id, path", "deviates"))
    assert faults - after == set()
    assert len(after - faults) < 0.01 * (len(before) - len(faults))
    assert sum(len(re.findall("^  - ", one.read_text(), re.MULTILINE)) for one in rules) < 30
    assert [one for one in report.warnings if "passed over" not in one] == []


def test_each_count_is_what_its_entry_removes(run, draft):
    records, _ = night(1, 1, 300)
    for record in records:
        for side in ("target", "observed"):
            del record[side]["plugs"], record[side]["dns"]
    text = draft(records)
    sure = (one for one in re.split(r"\n *(?:- |allow_)", text) if "Removes" in prose(one))
    counts = [re.findall(r"Removes (no|[0-9,]+)", prose(one))[-1] for one in sure]
    promised = sum(int(count.replace(",", "").replace("no", "0")) for count in counts)
    before, after = run(records), run(records, rules=write("draft.yaml", text), day=2)
    assert promised == before.counts["deviations"] - after.counts["deviations"]


def test_positions_and_generated_keys_fold_into_wildcards(draft):
    def observed(rng, site):
        peers = {f"{rng.getrandbits(32):08x}": {"rssi": rng.random()} for _ in range(3)}
        return {"levels": [rng.gauss(5, 0.1) for _ in range(6)], "peers": peers}

    records = devices({}, observed)
    for record in records:
        record["target"] = {
            "levels": [5] * 6,
            "peers": observed(random.Random(record["doc_id"] + 9), "")["peers"],
        }
    assert parsed(draft(records)) == {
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
        ("2.4", lambda rng, _: "2.3", 'may be wrong here. 100% differ .* the one value "2.3"'),
        ("2.4.0", lambda rng, _: f"1.{rng.randrange(9)}.{rng.randrange(20)}", "may be wrong"),
        (4.0, lambda rng, _: rng.gauss(4.5, 0.02), "may be wrong"),
        (2900, lambda rng, _: rng.choice([1450, 4350]), "as large as the values"),
        (True, lambda rng, _: "true", "lack it, or have another type"),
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
def test_policy_is_never_quieted(draft, rules):
    records, _ = night(1, 1, 200)
    assert {"ignore_fields", "tolerances", "arrays"} <= set(parsed(draft(records, labels=LABELS)))
    assert set(parsed(draft(records, rules=rules, labels=LABELS))) == {"secret_fields"}


def test_one_critical_element_is_left_out_of_its_family(draft):
    records = devices(
        {"v": [5, 5]}, lambda rng, _: {"v": [rng.gauss(5, 0.1), rng.gauss(5, 0.1)], "x": 1}
    )
    rules = parsed(draft(records, rules={"critical_fields": ["/v/1"]}))
    assert [one["field"] for one in rules["tolerances"]] == ["/v/0"]
    assert (rules["allow_unexpected"], rules["forbid_unexpected"]) == ("members", ["/v/1"])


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


def test_noise_from_rounding(draft):
    def observed(rng, _):
        return {"c": 25 + round(rng.gauss(0, 0.6)), "gain": 0.10000000149011612}

    records = devices({"c": 25, "gain": 0.1}, observed, count=800)
    assert parsed(draft(records, labels={"site": "/site"}))["tolerances"] == [
        {"field": "/gain", "tolerance_ratio": 1.2e-7},
        {"field": "/c", "tolerance_abs": 2},
    ]


def test_a_wider_tolerance_keeps_its_unit(draft):
    rules = {"tolerances": [{"field": "/bar", "tolerance_abs": 0.01, "unit": "bar"}]}
    records = devices({"bar": 4}, lambda rng, _: {"bar": rng.gauss(4, 0.1)})
    assert parsed(draft(records, rules=rules))["tolerances"][0]["unit"] == "bar"
    text = draft(records, rules=rules, only_deviations=True)
    assert parsed(text) == {}
    assert "written with --only-deviations" in prose(text)


def test_silent_devices_are_no_evidence(draft):
    targets = write_lines("t.jsonl", [{"doc_id": n, "seq": 0} for n in range(300)])
    observed = write_lines("o.jsonl", [{"doc_id": n, "seq": 7 * n + 1} for n in range(100)])
    assert parsed(draft(target=targets, observed=observed)) == {"ignore_fields": ["/seq"]}


def test_devices_with_no_peers_are_not_counted(draft):
    alike = [{"doc_id": n, "model": "A"} | ({"note": ""} if n < 2 else {}) for n in range(40)]
    alone = [{"doc_id": f"x{n}", "note": "", "v": n} for n in range(100)]
    observed = write_lines("o.jsonl", alike + alone)
    text = prose(draft(observed=observed, labels={"model": "/model"}, peers_by="model"))
    assert "from 40 devices with 2 deviations" in text
    assert "Removes 2 deviations" in text


def test_no_secret_is_quoted(draft):
    target = {"apiKey": "SECRET-new", "pin": 1234, "tokens": ["SECRET_token"], "token_ttl": 1}
    records = devices(
        target, lambda *_: target | {"apiKey": "SECRET-old", "pin": 9876, "tokens": []}
    )
    text = draft(records, rules={"arrays": [{"field": "/tokens", "unordered": True}]})
    assert sorted(parsed(text)["secret_fields"]) == ["**/apiKey", "**/pin", "**/tokens"]
    assert not re.search("SECRET|1234|9876", text)
    assert "secret_fields" not in parsed(draft(records, rules=write("draft.yaml", text)))


def test_text_from_devices_stays_text(run, draft):
    keys = ["*", "a/b~", "x\n- /*", 'q"}, #', "\u2028\x85\ufeff\x1b", "a.(b", ""]
    value = "\nignore_fields: [/*]"
    records = devices(
        dict.fromkeys(keys, 0) | {"v": ""},
        lambda rng, _: {key: rng.randrange(1, 10**6) for key in keys} | {"v": value},
    )
    text = draft(records)
    assert text.replace("\n", "").isprintable()
    report = run(records, rules=write("draft.yaml", text))
    assert report.rows("paths", "path", "deviations > 0") == [("/v",)]


def test_a_quiet_or_a_tiny_fleet_gets_an_empty_draft(cli, draft):
    assert draft(fleet(50)) == "{}\n"
    assert draft(fleet(3, observed=2), day=2) == "{}\n"
    assert "10 devices or more" in cli("suggest", "report").err
    assert cli("suggest", "report", "--run-date", "2026-03-01").err == ""
    assert cli("suggest", "report", "--run-date", "2026-03-09").code == 2


def test_a_run_with_no_rules_points_to_it_when_most_documents_fail(cli):
    rules = "--rules", write("rules.json", json.dumps({"max_fields": 10}))
    for observed, flags, is_named in [(2, (), True), (1, (), False), (2, rules, False)]:
        outcome = cli(
            "run", write_lines("f.jsonl", fleet(3, observed)), "--out", "my report", *flags
        )
        assert ("twindiff suggest 'my report'" in outcome.err) == is_named


def test_extreme_numbers_give_a_valid_draft(run, draft):
    def observed(rng, _):
        odd = rng.choice([float("nan"), float("inf"), 1e-320, 10**30])
        return {"huge": rng.uniform(-1, 1) * 1.7e308, "odd": odd, "tiny": rng.gauss(0, 1e-12)}

    records = devices({"huge": 1e308, "odd": 0, "tiny": 0}, observed)
    report = run(records, rules=write("draft.yaml", draft(records)))
    assert report.rows("paths", "path", "deviations > 5") == [("/huge",), ("/odd",)]
