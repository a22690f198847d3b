"""`rewrites` with `keys: true`, and where it meets the other features."""

import json

import pytest

from pipeline import UsageError
from tests.secrets.test_secrets import everything_in
from tests.support import pair, query, write, write_lines

PREFIXES = {"field": "/*", "keys": True, "match": "^[a-z-]+:", "to": ""}
RULES = {"rewrites": [PREFIXES]}


def test_both_sides_lose_their_prefixes_and_values_keep_theirs(run):
    target = {"a:ports": [{"mtu": 1, "type": "iana:eth"}]}
    observed = {"b:ports": [{"c:mtu": 2, "type": "eth"}]}
    assert run([pair("d", target, observed)], rules=RULES).rows("leaves", "path, target_value") == [
        ("/ports/0/mtu", "1"),
        ("/ports/0/type", "iana:eth"),
    ]


@pytest.mark.parametrize("field", ["/in", "/in/*", "**/in"])
def test_only_the_objects_at_and_below_the_field_change(run, field):
    document = {"in": {"x:a": {"x:b": 1}}, "out": {"x:a": 1}, "x:top": 1}
    report = run([pair("d", document, document)], rules={"rewrites": [PREFIXES | {"field": field}]})
    assert report.rows("leaves", "path") == [("/in/a/b",), ("/out/x:a",), ("/x:top",)]
    assert report.warnings == []


def test_the_other_rules_go_by_the_new_keys(run):
    rules = RULES | {
        "json_strings": ["/policy"],
        "arrays": [{"field": "/policy/ports", "key": "name", "lone": True}],
        "tolerances": [{"field": "/policy/ports/e1/mtu", "tolerance_abs": 5}],
    }
    target = {"policy": {"ports": [{"name": "e1", "mtu": 1500}]}}
    observed = {"x:policy": json.dumps({"x:ports": {"x:name": "e1", "x:mtu": 1504}})}
    assert run([pair("d", target, observed)], rules=rules).statuses() == [
        ("d", "/policy/ports/e1/mtu", "in_tolerance"),
        ("d", "/policy/ports/e1/name", "in_tolerance"),
    ]


def test_two_keys_that_become_one_make_a_reject_that_quotes_neither(run):
    records = [
        pair("clash", {"v": 1}, {"a:S3CR": 1, "b:S3CR": 1}),
        pair("ok", {"v": 1}, {"a:v": 1}),
    ]
    report = run(records, rules=RULES)
    assert report.rejects() == [(1, "clash", "invalid_record")]
    assert report.rows("rejects", "message")[0][0].endswith("in the observed document")
    assert report.statuses() == [("ok", "/v", "in_tolerance")]
    assert "S3CR" not in everything_in("report")


@pytest.mark.parametrize("pattern", ["/lock/door", "/oc:lock/oc:door", "**/door"])
def test_a_secret_holds_in_either_spelling_also_in_labels(run, pattern):
    record = pair("d", {"lock": {"door": "S3CR-a"}}, {"oc:lock": {"oc:door": "S3CR-b"}})
    labels = {"door": "/observed/oc:lock/oc:door", "lock": "/observed/oc:lock", "all": "/observed"}
    report = run([record], rules=RULES | {"secret_fields": [pattern]}, labels=labels)
    assert report.statuses() == [("d", "/lock/door", "out_of_tolerance")]
    assert "S3CR" not in everything_in("report")


def test_an_id_cannot_be_a_secret_in_the_other_spelling(run):
    record = {"target": {"v": 1}, "observed": {"oc:door": "S3CR"}}
    with pytest.raises(UsageError, match="is one of secret_fields"):
        run([record], rules=RULES | {"secret_fields": ["/door"]}, id_at="/observed/oc:door")


def test_a_secret_that_only_the_report_remembers_follows_its_keys(run):
    records = [pair("d", {"oc:door": "S3CR-a"}, {"oc:door": "S3CR-b"})]
    run(records, rules={"secret_fields": ["/oc:door"]})
    assert run(records, rules=RULES, day=2).statuses() == [("d", "/door", "out_of_tolerance")]
    assert "S3CR" not in everything_in("report")


@pytest.mark.parametrize("first", [RULES, {"secret_fields": ["/sys/door"]}, {}])
def test_older_dates_and_their_labels_are_masked_by_the_new_keys(cli, run, first):
    records = [pair("d", {"sys": {"door": "S3CR-a"}}, {"oc:sys": {"oc:door": "S3CR-b"}})]
    labels = {"door": "/observed/oc:sys/oc:door", "all": "/observed"}
    run(records, rules=first, labels=labels)
    run(records, rules=RULES | {"secret_fields": ["/sys/door"]}, labels=labels, day=2)
    assert "S3CR" not in cli("show", "report", "d", "--run-date", "2026-03-01").out
    assert cli("scrub", "report").code == 0
    assert "S3CR" not in everything_in("report")


def test_a_label_is_secret_by_its_new_name_unless_not_secret_has_that(run):
    document = {"oc:bgp": {"oc:community": "65000:1", "oc:pin": "S3CR"}, "oc:ports": [{"oc:n": 1}]}
    labels = {name: f"/observed/oc:bgp/oc:{name}" for name in ("community", "pin")}
    rules = RULES | {"not_secret": ["/bgp/community"], "secret_fields": ["/door"]}
    report = run(
        [pair("d", document, document)],
        rules=rules,
        labels=labels | {"ports": "/observed/oc:ports"},
    )
    shown = {"community": "65000:1", "pin": "***", "ports": '[{"oc:n":1}]'}
    assert report.rows("documents", "labels") == [(shown,)]


def test_a_secret_with_the_old_keys_is_neither_idle_nor_unexplained(cli, run):
    rules, document = RULES | {"secret_fields": ["/oc:door"]}, {"oc:door": 1}
    assert run([pair("d", document, document)], rules=rules).warnings == []
    explained = cli("explain", write("rules.json", json.dumps(rules)), "/door").out
    assert "secret_fields /oc:door" in explained


@pytest.mark.parametrize("key", ["name", "value"])
def test_a_variable_keeps_the_keys_that_make_it_secret(run, key):
    document = {"env": [{"name": "password", "value": "S3CR"}]}
    rules = {"rewrites": [PREFIXES | {"match": f"^{key}$", "to": "other"}]}
    assert run([pair("d", document, document)], rules=rules).counts["in_tolerance"] == 2
    assert "S3CR" not in everything_in("report")


def test_a_key_keeps_the_name_that_makes_it_secret(run):
    rules = {"rewrites": [PREFIXES | {"match": "_(password|name)$"}]}
    document = {"db_password": "S3CR", "host_name": "a"}
    assert run([pair("d", document, document)], rules=rules).rows("leaves", "path") == [
        ("/db_password",),
        ("/host",),
    ]
    assert "S3CR" not in everything_in("report")


def test_an_override_rewrites_the_keys_of_its_own_devices(run):
    records = [pair(model, {"v": 1}, {"x:v": 1}, model=model) for model in ("new", "old")]
    rules = {"overrides": [{"when": {"model": "new"}} | RULES]}
    report = run(records, rules=rules, labels={"model": "/model"})
    assert report.rows("documents", "doc_id, conforms") == [("new", True), ("old", False)]


def test_a_silent_device_lacks_the_new_paths(run):
    targets = write_lines("t.jsonl", [{"doc_id": one, "x:v": 1} for one in "ab"])
    observed = write_lines("o.jsonl", [{"doc_id": "a", "v": 1}])
    assert run(target=targets, observed=observed, rules=RULES).statuses() == [
        ("a", "/v", "in_tolerance"),
        ("b", "/v", "missing_in_observed"),
    ]


def test_a_cell_takes_its_type_from_a_key_in_the_other_spelling(run):
    targets = write("t.csv", "doc_id,mtu\na,1500\n")
    observed = write_lines("o.jsonl", [{"doc_id": "a", "x:mtu": 1500}])
    report = run(target=targets, observed=observed, rules=RULES)
    assert report.statuses() == [("a", "/mtu", "in_tolerance")]


def test_what_layers_set_and_remove_follows_its_keys(run):
    layers = [
        write("base.yaml", "x:ntp: {x:port: 1, x:on: true, x:peer: a}"),
        write("site.yaml", "x:ntp: {x:port: 2, x:on: null}"),
    ]
    state = {"doc_id": "a", "z:ntp": {"port": 2, "z:on": True, "peer": "a"}}
    observed, rules = write_lines("o.jsonl", [state]), RULES | {"allow_unexpected": True}
    report = run(layers=layers, observed=observed, rules=rules)
    assert report.rows("leaves", "path, deviates, target_source") == [
        ("/ntp/on", True, None),
        ("/ntp/peer", False, "base.yaml"),
        ("/ntp/port", False, "site.yaml"),
    ]


def test_peers_vote_on_the_new_keys(run):
    states = [{"doc_id": one, f"{one}:mtu": 9000 if one == "e" else 1500} for one in "abcdef"]
    run(observed=write_lines("o.jsonl", states), peers=True, rules=RULES)
    assert query("SELECT doc_id, path, target_value FROM deviations") == [("e", "/mtu", "1500")]


def test_a_rewrite_that_changes_no_key_is_named(run):
    (warning,) = run([pair("d", {"v": 1}, {"v": 1})], rules=RULES).warnings
    assert "changed no key" in warning


def test_explain_shows_the_rewrite(cli):
    explained = cli("explain", write("rules.json", json.dumps(RULES)), "/ports/mtu").out
    assert "rewrites[0] /*: ^[a-z-]+: is taken out" in explained
