"""One value in two spellings: each option, and where it meets the other features."""

import json
import re

import pytest

from pipeline.rules.meanings import VALUE_KINDS
from tests.secrets.test_secrets import everything_in
from tests.support import pair, query, write, write_lines

PORTS = {
    "rewrites": [{"field": "/ports/*/name", "match": r"^Gi(\d)", "to": "GigabitEthernet$1"}],
    "arrays": [{"field": "/ports", "key": "name"}],
}


@pytest.fixture
def diff(cli):
    def compared(target, observed, rules, **own):
        request = write("request.json", json.dumps({"target": target, "observed": observed} | own))
        return cli("diff", request, "--rules", write("rules.json", json.dumps(rules)), "--json")

    return compared


def column(outcome, name="status"):
    return {leaf["path"]: leaf[name] for leaf in outcome.json["leaves"]}


def ports(name, **members):
    return {"ports": [{"name": name} | members]}


@pytest.mark.parametrize(
    ("kind", "name", "spellings", "unread"),
    [
        ("ip", "::ffff:1.2.3.4", ["::FFFF:102:304"], ["1.2.3", "010.0.0.1", "1.2.3.4\0", " ::1"]),
        ("ip", "10.0.0.1/8", ["10.0.0.1/255.0.0.0"], ["10.0.0.1/0.0.0.255", "::1/129", "::1/"]),
        ("ip", "fe80::1%eth0/64", ["FE80:0::1%eth0/64"], ["fe80::1/255.0.0.0"]),
        (
            "mac",
            "00:1b:63:84:45:e6",
            ["0:1B:63:84:45:E6", "001b63-8445e6", "0x001B638445E6"],
            ["00:1b-63:84:45:e6"],
        ),
        (
            "mac",
            "00:12:4b:00:01:02:03:04",
            [
                "0-12-4B-0-1-2-3-4",
                "0012.4b00.0102.0304",
                "0012:4b00:0102:0304",
                "0x00124B0001020304",
            ],
            ["00:12:4b:00:01:02:03", "00124b00010203", "0x001b638445", "0012.4b00:0102.0304"],
        ),
        ("duration", "300", ["P0Y0M0DT0H5M0S", "P0MT5M", "P00Y0WT300S"], ["P0Y1M", "P10YT5M"]),
        ("duration", "0", ["P0Y", "-P0Y0M", "PT0S"], ["P0M0Y"]),
        ("duration", "90", ["1.5m", "PT1M30S", "PT1,5M", "+90", "9e1", "90000000µs"], ["1 m", "m"]),
        (
            "duration",
            "-691200",
            ["-8d", "-P1W1D"],
            ["P1M", "P1Y", "P", "PT", "P1DT", "1e999", "1h-1m"],
        ),
        ("duration", "0.1", ["100ms", ".1s"], ["NaN", "", "\N{ARABIC-INDIC DIGIT ONE}s"]),
        ("quantity", "1000000000000000000", ["1E", "1e18", "1000P"], ["1K", "1 Gi", "1Gib", "Gi"]),
        ("quantity", "1536", ["1.5Ki", "1536000m"], ["1e3Ki"]),
        ("boolean", "false", ["OFF", "No", "0", "disabled"], ["", "2", "n"]),
        ("ranges", "1-4000000000", ["1, 2-4000000000,7"], ["4-1", "1,", "", "-1", "1.5", "all"]),
        ("text", "a b", [" a\r\n\tb\N{NO-BREAK SPACE}"], []),
    ],
)
def test_each_kind_has_one_fixed_spelling(kind, name, spellings, unread):
    read = VALUE_KINDS[kind].read
    assert [read(one) for one in (name, *spellings)] == [name] * (1 + len(spellings))
    assert [read(one) for one in unread] == [None] * len(unread)


def test_durations_are_exact_numbers_and_are_shown_as_written(diff):
    rules = {
        "compare_as": [{"field": "/*", "as": "duration"}],
        "tolerances": [{"field": "/a", "tolerance_abs": 0.2}],
        "expect": [{"field": "/b", "max": 60}, {"field": "/c", "min": "target"}],
    }
    outcome = diff({"a": "4s", "c": "1h"}, {"a": "4200ms", "b": "1m1s", "c": "59m"}, rules)
    shown = "status", "observed_type", "observed_value", "delta", "allowed"
    assert [[leaf[name] for name in shown] for leaf in outcome.json["leaves"]] == [
        ["in_tolerance", "string", "4200ms", 0.2, 0.2],
        ["out_of_tolerance", "string", "1m1s", 1, None],
        ["out_of_tolerance", "string", "59m", -60, None],
    ]
    assert "never applied" not in outcome.err


def test_no_tolerance_reaches_a_set_of_one(diff):
    rules = {"compare_as": [{"field": "/*", "as": "ranges"}], "numeric_strings": ["/*"]}
    assert diff({"vlan": 100}, {"vlan": "101"}, rules | {"default_tolerance_ratio": 0.1}).code == 3


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"rewrites": [{"match": "(a)", "to": "$2"}]}, "a group that match lacks"),
        ({"rewrites": [{"match": "a", "to": "US$D"}]}, "for a dollar sign, write $$"),
        ({"rewrites": [{"match": "(a)", "to": r"\1"}]}, "write $1 for a group"),
        ({"rewrites": [{"match": "a(?=b)", "to": ""}]}, "bad regular expression"),
        ({"compare_as": [{"as": "ipv6"}]}, "'ip', 'mac', 'duration'"),
        ({"defaults": [{"value": [1]}]}, "expected a string, a number"),
        ({"defaults": [{}]}, "value: this is required"),
        ({"arrays": [{"unordered": True, "ordered": True}]}, "needs a key"),
        ({"arrays": [{"lone": True, "merge": True}]}, "give either key or unordered"),
    ],
)
def test_a_wrong_entry_is_named(diff, entry, message):
    ((option, (members,)),) = entry.items()
    outcome = diff({"a": 1}, {"a": 1}, {option: [{"field": "/a"} | members]})
    assert (outcome.code, message in outcome.err) == (2, True)


def test_groups_and_dollars_in_a_rewrite(diff):
    rewrite = {"field": "/a", "match": r"(?<sum>\d+)(k)", "to": "$$${sum}_$2x"}
    assert diff({"a": "$5_kx"}, {"a": "5k"}, {"rewrites": [rewrite]}).code == 0


def test_a_record_cannot_bring_them(run):
    own = {"compare_as": [{"field": "/*", "as": "boolean"}], "json_strings": ["/*"]}
    report = run([pair("a", {"on": True}, {"on": "yes"}, **own), pair("b", {"v": 1}, {"v": 1})])
    assert report.rows("rejects", "doc_id, reason, message") == [
        ("a", "invalid_rules", "only a rules file may set compare_as, json_strings")
    ]


def test_a_record_cannot_wrap_a_guarded_path_away(diff):
    rules = {"critical_fields": ["/policy/valve/open"], "json_strings": ["/policy"]}
    target, observed = ({"policy": json.dumps({"valve": {"open": one}})} for one in (False, True))
    own = {"arrays": [{"field": "/policy/valve", "lone": True}], "ignore_fields": ["/*"]}
    outcome = diff(target, observed, rules, **own)
    assert outcome.code == 2
    assert "invalid_rules: the record's own arrays" in outcome.err


@pytest.mark.parametrize(
    "pattern", ["/ports/Gi1/up", "/ports/GigabitEthernet1/up", "**/Gi1/*", r"^/ports/Gi\d/up"]
)
def test_a_pattern_matches_a_name_as_either_side_wrote_it(diff, pattern):
    target, observed = ports("GigabitEthernet1", up=True), ports("Gi1")
    outcome = diff(target, observed, PORTS | {"critical_fields": [pattern]})
    assert column(outcome, "severity")["/ports/GigabitEthernet1/up"] == "critical"
    assert "matched no path" not in outcome.err


@pytest.mark.parametrize("name", ["eth0", "ethernet0"])
def test_an_expectation_finds_an_element_whose_name_a_rewrite_would_change_again(diff, name):
    rules = PORTS | {"expect": [{"field": f"/ports/{name}/up", "one_of": [True]}]}
    rules["rewrites"] = [{"field": "/ports/*/name", "match": "^eth", "to": "ethernet"}]
    found = column(diff(ports("eth0"), ports("eth0", up=True), rules))
    assert found == {f"/ports/ethernet0/{key}": "in_tolerance" for key in ("name", "up")}


def test_a_secret_holds_under_another_spelling_and_on_older_dates(cli, run):
    records = [pair("a", ports("Gi1", door="S3CR-a"), ports("GigabitEthernet1", door="S3CR-b"))]
    run(records, rules=PORTS)
    rules = PORTS | {"secret_fields": ["/ports/Gi1/door"]}
    run(records, rules=rules, day=2)
    assert "S3CR" not in everything_in("report/run_date=2026-03-02")
    assert "S3CR" not in cli("query", "report", "FROM leaves").out


def test_a_default_or_a_rewrite_of_a_secret_is_not_shown(cli, run):
    rules = {
        "secret_fields": ["**/psk"],
        "defaults": [{"field": "/wifi/*", "value": "S3CR"}, {"field": "/mtu", "value": None}],
        "rewrites": [{"field": "/wifi/psk", "match": "S3CR-old", "to": "S3CR"}],
    }
    report = run([pair("a", {"wifi": {"psk": "S3CR-old"}, "mtu": None}, {"wifi": {}})], rules=rules)
    assert report.counts["deviations"] == 0
    assert report.manifest["rules"]["defaults"][1] == {"field": "/mtu", "value": None}
    explained = cli("explain", write("rules.json", json.dumps(rules)), "/wifi/psk").out
    assert "S3CR" not in everything_in("report") + explained


@pytest.mark.parametrize("is_own", [False, True])
def test_a_secret_string_stays_secret_as_an_array_of_one(diff, is_own):
    lone = {"arrays": [{"field": "/snmp", "key": "name", "lone": True}]}
    rules, own = ({}, lone) if is_own else (lone, {})
    outcome = diff(
        {"snmp": []}, {"snmp": "S3CR"}, rules | {"secret_fields": ["/snmp/*/name"]}, **own
    )
    assert outcome.code == (2 if is_own else 3)
    assert "S3CR" not in outcome.out + outcome.err


def test_a_pattern_that_an_opened_string_has_left_behind_is_named(diff):
    rules = {"json_strings": ["/p"], "numeric_strings": ["/p"]}
    assert "matched no path; did you mean /p/*?" in diff({"p": "[1]"}, {"p": "[2]"}, rules).err


def test_a_default_of_another_type_is_named(diff):
    outcome = diff({"on": False, "v": 1}, {"v": 1}, {"defaults": [{"field": "/on", "value": "no"}]})
    assert "never applied, as it is a string and the values there are not" in outcome.err


def test_a_backslash_in_yaml_needs_single_quotes(cli):
    rules = write("rules.yaml", r'rewrites: [{field: /a, match: "Gi(\d)", to: x}]')
    assert "in single quotes" in cli("explain", rules, "/a").err


def test_a_silent_device_takes_no_default(run):
    targets = write_lines("t.jsonl", [{"doc_id": one, "mtu": 1500, "up": 1} for one in "ab"])
    observed = write_lines("o.jsonl", [{"doc_id": "a", "up": 1}])
    report = run(
        target=targets, observed=observed, rules={"defaults": [{"field": "/mtu", "value": 1500}]}
    )
    assert report.rows("leaves", "doc_id, status, observed_value", "path = '/mtu'") == [
        ("a", "in_tolerance", None),
        ("b", "missing_in_observed", None),
    ]


def test_the_limits_apply_inside_a_string(run):
    texts = {
        "deep": "[" * 70 + "]" * 70,
        "deeper": "[" * 10**5 + "]" * 10**5,
        "long": str([0] * 2000),
    }
    records = [
        pair(name, {"p": text}, {"p": "{"}) for name, text in (texts | {"fine": "[1]"}).items()
    ]
    report = run(records, rules={"json_strings": ["/p"]})
    assert [row[1:] for row in report.rejects()] == [
        ("deep", "too_large"),
        ("deeper", "too_large"),
        ("long", "too_many_fields"),
    ]
    assert report.statuses() == [
        ("fine", "/p", "type_mismatch"),
        ("fine", "/p/0", "missing_in_observed"),
    ]


def test_long_strings_of_json_in_an_unordered_array(diff):
    one, other = {"text": "x" * 5000, "n": 1}, {"n": 2}
    target, observed = [json.dumps(one), json.dumps(other)], [other, json.dumps(one, indent=1)]
    rules = {"json_strings": ["/p/*"], "arrays": [{"field": "/p", "unordered": True}]}
    assert diff({"p": target}, {"p": observed}, rules).code == 0


def test_an_element_with_no_partner_keeps_its_number(diff):
    rules = {"arrays": [{"field": "/r", "unordered": True}, {"field": "/r/*", "unordered": True}]}
    outcome = diff(
        {"r": [{"p": 1}, "x", [1.0, 2], {"p": 3}]}, {"r": [{"p": 3.0}, [1, 2], "x"]}, rules
    )
    assert {path: one for path, one in column(outcome).items() if one != "in_tolerance"} == {
        "/r/~#1/p": "missing_in_observed"
    }
    assert outcome.err == ""


def test_a_new_rule_is_no_repair(run):
    records = [pair("a", {"ttl": "1h", "mtu": 1500}, {"ttl": "60m"})]
    run(records)
    rules = {"compare_as": [{"field": "/ttl", "as": "duration"}]}
    run(records, rules=rules | {"defaults": [{"field": "/mtu", "value": 1500}]}, day=2)
    assert (
        query("SELECT change FROM drift_changes WHERE run_date = '2026-03-02'")
        == [("excused",)] * 2
    )


def test_a_moved_rule_is_one_ticket(cli, run):
    def acl(names):
        return {"acl": [{"n": name} for name in names]}

    rules = {"arrays": [{"field": "/acl", "key": "n", "ordered": True}]}
    for day, names in enumerate(["abc", "cab", "abc"], start=1):
        run([pair("fw", acl("abc"), acl(names))], rules=rules, day=day)
    assert query("SELECT change, cause FROM drift_changes") == [("fixed", None), ("new", None)]
    assert query("SELECT title FROM problems WHERE state = 'opened'") == [
        ("fw has the elements of /acl in another order, since 03-02.",)
    ]
    assert "another order" in cli("show", "report", "fw", "--run-date", "2026-03-02").out


def test_peers_vote_on_meanings_and_say_what_they_cannot_do(run):
    ttls = ["1h", "60m", "PT1H", 3600, "3600s", "1h", "2h"]
    devices = [
        {"doc_id": n, "ttl": ttl, "p": json.dumps({"a": 1}, indent=n), "r": [{}]}
        for n, ttl in enumerate(ttls)
    ]
    rules = {
        "compare_as": [{"field": "/ttl", "as": "duration"}],
        "json_strings": ["/p"],
        "arrays": [{"field": "/r", "unordered": True}],
    }
    report = run(observed=write_lines("o.jsonl", devices), peers=True, rules=rules)
    assert report.rows("leaves", "doc_id, target_value, delta", "deviates") == [("6", "1h", 3600)]
    assert ("/p/a", "value") in report.rows("peer_paths", "path, agreed")
    assert [one.split(",")[0] for one in report.warnings] == [
        "peers compare the objects and arrays in /r by position"
    ]


def test_layers_merge_by_meaning_and_are_named_as_the_source(run):
    write("base.json", json.dumps({"policy": '{"a": [1]}', "dns": "a"} | ports("Gi1", up=True)))
    write("site.json", json.dumps({"ports": {"name": "GigabitEthernet1", "mtu": 9000}, "z": 1}))
    arrays = [PORTS["arrays"][0] | {"merge": True, "lone": True}, {"field": "/dns", "lone": True}]
    rules = PORTS | {"json_strings": ["/policy"], "arrays": arrays}
    observed = write_lines("o.jsonl", [{"doc_id": "a", "z": 1}])
    report = run(observed=observed, layers=["base.json", "site.json"], rules=rules)
    assert dict(report.rows("leaves", "path, target_source")) == {
        **dict.fromkeys(["/dns/0", "/policy/a/0", "/ports/GigabitEthernet1/up"], "base.json"),
        **dict.fromkeys(
            ["/z", "/ports/GigabitEthernet1/name", "/ports/GigabitEthernet1/mtu"], "site.json"
        ),
    }


def test_an_entry_that_does_nothing_says_so(run):
    rules = {
        "compare_as": [{"field": "/a", "as": "mac"}, {"field": "/b", "as": "ip"}],
        "rewrites": [{"field": "/a", "match": "x", "to": ""}],
        "json_strings": ["/a", "/c"],
        "defaults": [{"field": "/typo", "value": 1}],
    }
    document = {"a": "10.0.0.1", "b": "10.0.0.1", "c": "[1]"}
    assert [
        re.split("[,;]", one)[0]
        for one in run([pair("a", document, document)], rules=rules).warnings
    ] == [
        "the pattern /typo of the rules matched no path",
        "rewrites[0] changed no string at /a",
        "compare_as could read no value at /a as mac",
        "no string at /a of json_strings holds a JSON object or array",
    ]


@pytest.mark.parametrize("elements", [[[1], [2]], [{"a": {"b": 1}}], [{"a": 1}, 2]])
def test_the_advice_on_a_key_leads_to_a_run_with_no_warning(run, elements):
    records = [pair("a", {"r": elements}, {"r": elements[::-1]})]
    (warning,) = run(records, rules={"arrays": [{"field": "/r", "key": "id"}]}).warnings
    assert warning.endswith(("use unordered: true", "its members are a"))
    report = run(records, rules={"arrays": [{"field": "/r", "unordered": True}]})
    assert (report.warnings, report.counts["deviations"]) == ([], 0)


def test_explain_and_the_schema_know_them(cli):
    rules = PORTS | {
        "compare_as": [{"field": "**/name", "as": "text"}],
        "defaults": [{"field": "/ports/Gi1/*", "value": "x"}],
        "json_strings": ["/ports/*"],
        "arrays": [{"field": "/ports", "key": "name", "lone": True, "ordered": True}],
    }
    said = cli(
        "explain", write("rules.json", json.dumps(rules)), "/ports/GigabitEthernet1/name"
    ).out
    assert [" ".join(line.split()) for line in said.splitlines()][1:9] == [
        "array a value at /ports that is no array is an array of one",
        "array the elements of /ports are named by their member name",
        "array another order is a deviation at /ports",
        "ignored no",
        "listed json_strings /ports/*",
        r"rewrite rewrites[0] /ports/*/name: ^Gi(\d) becomes GigabitEthernet$1",
        "read as text (any string), by compare_as[0] **/name",
        'default "x" for a side that lacks it, by defaults[0] /ports/Gi1/*',
    ]
    assert cli("schema").json["$defs"]["CompareAs"]["properties"]["as"]["enum"] == list(VALUE_KINDS)
