"""A rule does what it says, or is refused: how far patterns reach, and which of two gives way."""

import json

import jsonschema
import polars as pl
import pytest

import pipeline
from tests.support import pair, write, write_lines

SITE = {"site": "/site"}
SERIALS = {"expect": [{"field": "/disks/*/serial", "present": True}]}


def leaves(target, observed, rules):
    frame = pl.DataFrame([pair("d", json.dumps(target), json.dumps(observed))])
    return pipeline.compare_pairs(frame, rules).sort(pl.col("path").cast(pl.String))


def deviations(target, observed, rules):
    return leaves(target, observed, rules).filter("deviates")["path"].to_list()


def expect(*entries):
    return {"expect": [{"field": "/v"} | entry for entry in entries]}


def in_oslo(**options):
    return {"overrides": [{"when": {"site": "Oslo"}} | options]}


def explained(cli, rules, path):
    return cli("explain", write("rules.json", json.dumps(rules)), path).out.splitlines()


@pytest.mark.parametrize(
    ("entries", "expected", "unit"),
    [
        ([{"max": 9, "unit": "V"}, {"min": 1}], ">= 1 and <= 9", "V"),
        ([{"min": "target"}, {"max": 9.0}, {"max": 9, "unit": "V"}], ">= target and <= 9", "V"),
        ([{"before": "+9d"}, {"after": "-1d"}], "after -1d and before +9d", None),
        ([{"one_of": ["a", None]}, {"one_of": ["a", None]}], 'one of "a", null', None),
    ],
)
def test_two_entries_for_one_field_both_hold(entries, expected, unit):
    found = leaves({"v": 2}, {"v": 0}, expect(*entries))
    assert found.select("expected", "unit").rows() == [(expected, unit)]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([{"max": 1}, {"max": 2}], "they differ in max"),
        ([{"min": 1, "unit": "V"}, {"max": 2, "unit": "mV"}], "they differ in unit"),
        ([{"one_of": [1]}, {"one_of": [True]}], "they differ in one_of"),
        ([{"matches": "CANARY"}, {"present": True}], "they are different kinds of condition"),
        ([{"min": 3}, {"max": 2}], "min is above max"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "overrides[0]."])
def test_two_entries_that_could_not_be_one_are_refused(cli, entries, reason, prefix):
    rules = in_oslo(**expect(*entries)) if prefix else expect(*entries)
    outcome = cli("explain", write("rules.json", json.dumps(rules)), "/v")
    assert outcome.code == 2
    assert (
        f"{prefix}expect[0] and {prefix}expect[1] cannot be one entry for /v ({reason}"
        in outcome.err
    )
    assert "a later file or an override" in outcome.err
    assert "CANARY" not in outcome.err


def test_a_later_file_or_an_override_replaces_both_entries(run):
    rules = [expect({"min": 1}, {"max": 2}) | in_oslo(**expect({"min": 7})), expect({"max": 5})]
    records = [pair(site, {}, {"v": 0}, site=site) for site in ("Oslo", "Rome")]
    report = run(records, rules=rules, labels=SITE)
    assert report.rows("leaves", "doc_id, expected") == [("Oslo", ">= 7"), ("Rome", "<= 5")]
    assert report.warnings == []


def test_explain_names_both_entries(cli):
    assert explained(cli, expect({"min": 1}, {"max": 2}), "/v")[2:5] == [
        "wins       expect[1] /v",
        "wins       expect[0] /v",
        "expected   >= 1 and <= 2",
    ]


@pytest.mark.parametrize("pattern", ["/plant/pumps", "/*/pumps", "**/pumps", "^/plant/pumps$"])
def test_a_list_that_matches_a_container_covers_all_below_it(pattern):
    target = {"plant": {"pumps": [{"on": 1}], "pumps2": 1}}
    observed = {"plant": {"pumps": [{"on": 0, "new": 1}], "pumps2": 0, "new": 1}}
    below = ["/plant/pumps/0/new", "/plant/pumps/0/on"]
    for severity in ("critical", "minor"):
        found = leaves(target, observed, {f"{severity}_fields": [pattern]})
        assert found.filter(severity=severity)["path"].to_list() == below
    forbidding = {"allow_unexpected": True, "forbid_unexpected": [pattern]}
    assert deviations(target, observed, forbidding) == [*below, "/plant/pumps2"]
    allowing = {"allow_unexpected": [pattern]}
    assert deviations(target, observed, allowing) == ["/plant/new", below[1], "/plant/pumps2"]


def test_a_repeated_name_is_covered_only_by_what_is_stricter():
    observed = {"users": [{"n": "Ops"}, {"n": "ops"}]}
    named = {"arrays": [{"field": "/users", "key": "n"}], "case_insensitive_strings": True}
    lenient = named | {"minor_fields": ["/users/OPS"], "allow_unexpected": ["/users/OPS"]}
    found = leaves({"users": []}, observed, lenient)
    assert found.select("severity", "deviates").rows() == [("minor", False), ("major", True)]
    strict = lenient | {"critical_fields": ["/users/OPS"]}
    assert set(leaves({"users": []}, observed, strict)["severity"]) == {"critical"}


@pytest.mark.parametrize(("may_be_empty", "found"), [("/acl/*", ["/acl/b"]), ("/acl/b", [])])
def test_a_forbidden_container_contends_with_empty_equals_absent(may_be_empty, found):
    rules = {"forbid_unexpected": ["/acl"], "empty_equals_absent": [may_be_empty]}
    assert deviations({"acl": {"a": 1}}, {"acl": {"a": 1, "b": ""}}, rules) == found


def test_a_record_cannot_switch_off_what_a_container_covers(run):
    rules = {"critical_fields": ["/brake"], "forbid_unexpected": ["/keys"]}
    target = {"brake": {"bar": [4, 5]}, "keys": {}}
    observed = {"brake": {"bar": [5, 4]}, "keys": {"a": {"b": None}}, "spare": 1}
    own = {
        "ignore_fields": ["/brake/bar/0"],
        "default_tolerance_ratio": 1,
        "allow_unexpected": ["/keys/a", "/spare"],
    }
    moving = {
        "e": {"arrays": [{"field": "/brake/bar", "unordered": True}]},
        "f": {"null_is_absent": True},
    }
    records = [pair(name, target, observed, **one) for name, one in ({"d": own} | moving).items()]
    report = run(records, rules=rules)
    assert report.rejects() == [(2, "e", "invalid_rules"), (3, "f", "invalid_rules")]
    found = report.rows("leaves", "path", "deviates")
    assert found == [("/brake/bar/0",), ("/brake/bar/1",), ("/keys/a/b",)]


@pytest.mark.parametrize(
    ("ignores", "pattern", "yields"),
    [
        (["/log/*"], "/log/disk/free", True),
        (["/*"], "**/free", True),
        (["**/log/*", "/*/*"], "/log/*/free", True),
        (["/log/disk/*"], "/log/*/free", False),
        (["/log/*"], "^/log/disk/free", False),
        (["/log/*", "**/free"], "/log/disk/free", False),
        (["^/log/*"], "/log/disk/free", False),
    ],
)
def test_only_a_wider_ignore_of_a_subtree_yields(ignores, pattern, yields):
    sides = ({"log": {"disk": {"free": n, "seq": n}}} for n in (9, 0))
    target, observed = sides
    for rules in ({"expect": [{"field": pattern, "min": 1}]}, {"critical_fields": [pattern]}):
        found = deviations(target, observed, rules | {"ignore_fields": ignores})
        assert found == ["/log/disk/free"] * yields


def test_an_ignore_yields_below_a_container_too(cli):
    rules = {
        "ignore_fields": ["/net/*"],
        "critical_fields": ["/net/vpn"],
        "expect": [{"field": "/net/*/telnet", "present": False}],
    }
    observed = {"net": {"vpn": {"on": 0}, "lan": {"telnet": {"port": 23}, "seq": 1}}}
    assert deviations({}, observed, rules) == ["/net/lan/telnet/port", "/net/vpn/on"]
    assert "no: ignore_fields /net/* yields" in explained(cli, rules, "/net/vpn/on")[1]


def test_peers_vote_on_what_an_override_takes_out_of_an_ignore(run):
    rules = {"ignore_fields": ["/m/*"]} | in_oslo(critical_fields=["/m/on"])
    devices = [
        {
            "doc_id": n,
            "model": "A",
            "site": "Oslo" if n < 3 else "Rome",
            "s": {"v": 1, "m": {"on": n > 0}},
        }
        for n in range(10)
    ]
    feed = {"observed": write_lines("o.jsonl", devices), "observed_at": "/s", "peers_by": "model"}
    report = run(**feed, rules=rules, labels=SITE | {"model": "/model"})
    found = report.rows("leaves", "doc_id, path, status", "deviates")
    assert found == [("0", "/m/on", "out_of_tolerance")]


@pytest.mark.parametrize(
    ("field", "observed", "missing"),
    [
        ("/d/*/sn", {"d": {"a": {"sn": None}, "b": {}, "count": 2}}, ["/d/b/sn"]),
        ("/d/*/sn", {"d": [{"sn": {"v": 1}}, {"in": {"sn": 1}}]}, ["/d/1/sn"]),
        ("/d/*/smart/ok", {"d": [{"smart": {}}, {"gb": 1}]}, ["/d/0/smart/ok"]),
        ("/*/*/0", {"d": {"a": [], "b": [1]}}, ["/d/a/0"]),
        ("**/nic/mac", {"nic": {"mac": 1}, "vm": [{"nic": {"ip": 1}}]}, ["/vm/0/nic/mac"]),
        ("**/id", {"a": {"id": 1, "b": {}}}, ["/a/b/id", "/id"]),
        ("**/*/id", {"a": 1}, []),
        ("/d/*/~2", {"d": [{"*": 1}, {"x": 1}]}, ["/d/1/*"]),
    ],
)
def test_present_is_checked_in_each_observed_parent(field, observed, missing):
    rules = {"expect": [{"field": field, "present": True}], "allow_unexpected": True}
    assert deviations(observed, observed, rules) == missing
    assert deviations({}, observed, rules) == missing


def test_a_parent_that_only_the_target_has_needs_no_member():
    assert deviations({"disks": [{"gb": 1}]}, {"disks": []}, SERIALS) == ["/disks/0/gb"]


def test_present_goes_by_the_names_of_elements():
    rules = {
        "arrays": [{"field": "/vms", "key": "n"}, {"field": "/vms/*/tags", "unordered": True}],
        "case_insensitive_strings": True,
        "expect": [{"field": "/vms/Web/*/Backup", "present": True}],
    }
    document = {"vms": [{"n": "WEB", "tags": ["BACKUP"]}, {"n": "web", "tags": ["x"]}]}
    assert deviations(document, document, rules) == ["/vms/web~#2/tags/backup"]


def test_a_missing_member_shows_no_secret_name():
    rules = SERIALS | {"arrays": [{"field": "/disks", "key": "k"}], "secret_fields": ["**/k"]}
    document = {"disks": [{"k": "CANARY"}]}
    assert deviations(document, document, rules) == ["/disks/~#1/serial"]


def test_present_spares_the_silent_and_gives_way_to_an_override(run):
    state = {"disks": [{"gb": 1}]}
    records = [{"doc_id": site, "site": site, "s": state} for site in ("Oslo", "Rome", "Pune")]
    report = run(
        target=write_lines("t.jsonl", records),
        observed=write_lines("o.jsonl", records[:2]),
        target_at="/s",
        observed_at="/s",
        labels=SITE,
        rules=SERIALS | in_oslo(expect=[{"field": "/disks/*/serial", "matches": "S.*"}]),
    )
    assert report.rows("leaves", "doc_id", "path LIKE '%serial'") == [("Rome",)]


def test_present_holds_where_all_peers_lack_the_member(run):
    devices = [{"doc_id": n, "model": "A", "disks": [{"gb": 1}]} for n in range(5)]
    feed = {"observed": write_lines("o.jsonl", devices), "labels": {"model": "/model"}}
    report = run(**feed, peers_by="model", rules=SERIALS)
    assert report.rows("leaves", "path", "deviates") == [("/disks/0/serial",)] * 5
    assert report.warnings == []


def test_a_required_element_has_a_row_for_each_use_of_its_name(run):
    rules = {
        "arrays": [{"field": "/users", "key": "id"}],
        "expect": [{"field": "/*/root", "present": True}],
        "ignore_fields": ["**/id"],
    }
    root = {"id": "root"}
    assert run([pair("d", {"users": [root, root]}, {"users": [root]})], rules=rules).statuses() == [
        ("d", "/users/root", "in_tolerance"),
        ("d", "/users/root~#2", "missing_in_observed"),
    ]


def test_a_record_cannot_rename_a_parent_away(run):
    document = {"racks": [{"id": "a", "psu": {"left": {"w": 1}}}]}
    ignoring = pair("d", document, document, ignore_fields=["**/fan"])
    renaming = pair("e", document, document, arrays=[{"field": "/racks", "key": "id"}])
    rules = {"expect": [{"field": "/racks/0/psu/*/fan", "present": True}]}
    report = run([ignoring, renaming], rules=rules)
    assert report.rows("leaves", "path", "deviates") == [("/racks/0/psu/left/fan",)]
    assert report.rejects() == [(2, "e", "invalid_rules")]


@pytest.mark.parametrize(
    ("earlier", "later", "found"),
    [
        (False, ["/log"], ["/a", "/b"]),
        (["/a"], ["/log"], ["/b"]),
        ("members", ["/log"], []),
        ("members", [], ["/log/1"]),
        (True, ["/a"], []),
        (["/log"], "members", ["/log/1"]),
        (["/log"], False, ["/a", "/b", "/log/1"]),
        (True, ["members", "/a"], ["/log/1"]),
    ],
)
@pytest.mark.parametrize("where", ["file", "override", "record"])
def test_a_list_of_extras_adds_and_a_scalar_replaces(run, earlier, later, found, where):
    first, second = {"allow_unexpected": earlier}, {"allow_unexpected": later}
    rules = {"file": [first, second], "override": first | in_oslo(**second), "record": first}
    own = second if where == "record" else {}
    record = pair("d", {"log": [1]}, {"log": [1, 2], "a": 1, "b": 1}, site="Oslo", **own)
    report = run([record], rules=rules[where], labels=SITE)
    assert [path for (path,) in report.rows("leaves", "path", "deviates")] == found


def test_a_list_of_extras_adds_to_a_preset(run):
    state = {
        "desired": {"log": [1], "dns": [1]},
        "reported": {"log": [1, 2], "dns": [1, 2], "a": 1},
    }
    shadow = {"thingName": "t", "state": state}
    report = run([shadow], preset="aws-shadow", rules={"allow_unexpected": ["/log"]})
    assert report.rows("leaves", "path", "deviates") == [("/dns/1",)]
    assert report.manifest["rules"]["allow_unexpected"] == ["members", "/log"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["/a", "a.b"], "allow_unexpected[1]: a pattern starts with /"),
        (["/a", True], "allow_unexpected[1]: expected a valid string"),
        (["members"], "allow_unexpected: expected true, false or members, or a list of patterns"),
        ("/a", "allow_unexpected: expected true, false or members, or a list of patterns"),
    ],
)
def test_a_wrong_list_of_extras_has_one_message(cli, value, message):
    outcome = cli("explain", write("r.json", json.dumps({"allow_unexpected": value})), "/a")
    (fault,) = outcome.err.splitlines()[1:]
    assert message in fault


def test_the_schema_and_explain_know_a_list_of_extras(cli):
    rules = {"allow_unexpected": ["/stats"]}
    validator = jsonschema.Draft202012Validator(cli("schema").json)
    assert validator.is_valid(rules)
    assert not validator.is_valid({"allow_unexpected": ["stats"]})
    lines = explained(cli, rules, "/stats/up")
    assert "listed     allow_unexpected /stats" in lines
    assert "unexpected no deviation" in lines


def with_own(doc_id, option, patterns):
    members = {"tolerances": {}, "arrays": {"unordered": True}}.get(option)
    items = patterns if members is None else [{"field": one} | members for one in patterns]
    return pair(doc_id, {"v": 1}, {"v": 1}, **{option: items})


@pytest.mark.parametrize("option", ["ignore_fields", "allow_unexpected", "tolerances", "arrays"])
def test_a_record_with_costly_regular_expressions_is_too_large(run, cli, option):
    costly = with_own("costly", option, [rf"^/\pL{{60}}CANARY{n}" for n in range(30)])
    usual = with_own("usual", option, [rf"^/k{n}/(?P<name>\w+)/\w+$" for n in range(200)])
    assert run([costly, usual]).rejects() == [(1, "costly", "too_large")]
    outcome = cli("diff", write_lines("request.json", [costly]))
    assert outcome.code == 2
    assert "too_large: the record's regular expressions do not compile within 40 MiB" in outcome.err
    assert "CANARY" not in outcome.err


def test_records_that_each_fit_are_all_compared(run):
    records = [with_own(str(n), "ignore_fields", [rf"^/\w{{120}}{n}"]) for n in range(5)]
    assert run(records).counts["conforming"] == 5
