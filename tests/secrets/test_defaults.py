"""What is secret with no rules, what is not, and how rules change that."""

import json
import re
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.report.format import Secrets
from pipeline.secrets.defaults import is_secret_name
from pipeline.secrets.secrecy import Secrecy
from pipeline.secrets.stored import StoredSecrecy
from tests.secrets.test_secrets import NUMBER, assert_no_secret_in, everything_in
from tests.support import ROOT, pair, query, write, write_lines

SECRET_NAMES = [
    *("password", "wifiPSK", "DB_PASSWORD", "api-key", "APIkey", "client_secret", "accessToken"),
    *("credentials", "password2", "wpa2_key", "AWS_SECRET_ACCESS_KEY", "mqtt.pass", "requirepass"),
    *("client-key-data", "password_hash", "Authorization", "nwkSKey", "PIN", "enable_secret"),
    *("minio_secret", "user_password", "snmp/community", "X-Auth-Token", "wifiPSKs", "pass phrase"),
]
OTHER_NAMES = [
    *("key", "keys", "token_ttl", "password_min_length", "low_pass", "proxy_pass", "bypass"),
    *("monkey", "public_key", "sort_key", "relay_pin", "pins", "passed", "Spin_Up_Time", "antPwr"),
    *("max_tokens", "PermitEmptyPasswords", "secretName", "tokenizer", "access_key_id", "author"),
]
SECRET_TEXTS = [
    "-----BEGIN OPENSSH PRIVATE KEY-----\nS3CR\n-----END OPENSSH PRIVATE KEY-----",
    *("mqtts://pump:S3CR@hub.example:8883", "redis://:S3CR@cache", "ftp://me:S3CR/x@host"),
    *("Server=db;Uid=sa;Pwd=S3CR;", "HostName=hub;SharedAccessKey=S3CR", "host=db password=S3CR"),
    *("https://blob.example/a?sv=1&sig=S3CR", "root:S3CR@tcp(db:3306)/app", "DB_PASSWORD=S3CR"),
    *("jdbc:oracle:thin:scott/S3CR@db:1521", "serve --api-token=S3CR", "Endpoint=a;Key=S3CR"),
    *('{"db": {"Password" : "S3CR"}}', '{"pass":"S3CR', json.dumps(json.dumps({"psk": "S3CR"}))),
    '[{"value": "S3CR", "name": "DB_PASSWORD"}]',
    *('["-v", "--db-password", "S3CR"]', '["--pass","S3CR"]'),
    *("mysqldump -h db -pS3CR app", "mysql -pS3CR", "curl -s -u me:S3CR https://hub.example"),
    *("port 6379\nrequirepass S3CR", "snmp-server community S3CR RO", "rocommunity S3CR"),
    *("hostname a\nenable secret 5 S3CR", "username me privilege 15 password 0 S3CR"),
    *("db:\n  password: S3CR", "token: S3CR\nttl: 1", "Bearer S3CR", "Authorization: Basic S3CR"),
    *(
        "redis-server --requirepass S3CR",
        "<db><password>S3CR</password></db>",
        "POSTGRES_PASS=S3CR",
    ),
]
OTHER_TEXTS = [
    *(
        "-----BEGIN CERTIFICATE-----\nMIIB",
        "-----BEGIN PUBLIC KEY-----",
        "mqtts://hub.example:8883",
    ),
    *("ssh://git@host/repo", "https://social.example:8443/@user", "Server=db;Uid=sa", "key=value"),
    *(
        "docker://registry:5000/app@sha256:abc",
        "token: expired",
        "login --password-stdin --ask-pass",
    ),
    *('{"token_ttl": 60, "key": "a"}', '["password", "publickey"]', "wrong password", "low_pass=3"),
    '["--token", "--quiet"]',
    *("mysql -h db -P3306 -p app", "curl -u me https://hub.example", "mkdir -pv /srv"),
]


def shown(document, rules=None):
    frame = pl.DataFrame([pair("d", '{"v": 1}', json.dumps(document))])
    leaves = pipeline.compare_pairs(frame, rules).drop_nulls("observed_type")
    return dict(leaves["path", "observed_value"].iter_rows())


def test_names():
    found = shown({str(n): {name: "text"} for n, name in enumerate(SECRET_NAMES + OTHER_NAMES)})
    by_name = dict(zip(SECRET_NAMES + OTHER_NAMES, found.values(), strict=True))
    assert by_name == dict.fromkeys(SECRET_NAMES, "***") | dict.fromkeys(OTHER_NAMES, "text")


def test_texts():
    found = shown({"texts": SECRET_TEXTS + OTHER_TEXTS})
    assert list(found.values()) == ["***"] * len(SECRET_TEXTS) + OTHER_TEXTS


def test_the_names_in_the_manual_are_those_of_the_code():
    manual = (ROOT / "docs/rules.md").read_text().partition("| a name that |")[2].split("\n")[2:8]
    whole, endings, keys, passes, forms, settings = (
        re.findall("`(.*?)`", line.split("|")[2]) for line in manual
    )
    secret = [*whole, *(f"my_{word}" for word in endings), *(f"{word}Key" for word in keys)]
    secret += [*(f"{word}_pass" for word in passes), *(f"token_{word}" for word in forms)]
    assert [name for name in secret if not is_secret_name(name)] == []
    assert [word for word in settings if is_secret_name(f"{word}_tokens")] == []


def test_only_strings_and_numbers_are_secret_by_name():
    below = {"user": "u", "n": [7], "is_set": True, "old": None, "more": {}}
    assert list(shown({"credentials": below}).values()) == ["***", "***", "true", "null", "{}"]


ENVIRONMENT = [
    {"name": "DB_PASSWORD", "value": "S3CR"},
    {"Key": "apiToken", "Value": {"parts": ["S3CR"]}, "name": "tagged"},
    {"name": "TZ", "value": "UTC"},
]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"ignore_fields": ["**/name", "**/Key"]},
        {"arrays": [{"field": "/env", "key": "name"}]},
        {"arrays": [{"field": "/env", "key": "value"}]},
        {"arrays": [{"field": "/env", "unordered": True}]},
    ],
)
def test_the_value_beside_a_secrets_name(rules):
    found = shown({"env": ENVIRONMENT}, rules)
    assert_no_secret_in(json.dumps(found))
    assert "UTC" in found.values()
    assert "DB_PASSWORD" in found.values() or "ignore_fields" in rules


@pytest.mark.parametrize("rules", [{}, {"arrays": [{"field": "/attributes", "key": "name"}]}])
def test_the_values_beside_a_secrets_name(rules):
    attributes = [{"name": "Recovery Key", "values": ["S3CR"]}, {"name": "TZ", "values": ["UTC"]}]
    found = shown({"attributes": attributes}, rules)
    assert list(found.values()) == ["Recovery Key", "***", "TZ", "UTC"]


ARGUMENTS = ["-v", "--db-password", "S3CR", "--port", "80", "--token", "--quiet", "-pin", NUMBER]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"ignore_fields": ["/run/1", "/run/7"]},
        {"arrays": [{"field": "/run", "unordered": True}]},
    ],
)
def test_the_argument_after_a_secrets_flag(rules):
    found = shown({"run": ARGUMENTS, "last": ["--token"], "zone": "UTC"}, rules)
    assert_no_secret_in(json.dumps(found))
    assert list(found.values()).count("***") == 2
    assert {"80", "--quiet", "UTC"} <= set(found.values())


def test_not_secret_shows_the_argument_after_a_flag():
    assert shown({"run": ARGUMENTS}, {"not_secret": ["/run"]})["/run/2"] == "S3CR"


def test_an_argument_is_secret_in_labels_and_among_peers(cli):
    devices = [{"doc_id": f"d{n}", "args": ARGUMENTS} for n in range(9)]
    odd = {"doc_id": "odd", "args": ["-v", "--db-password", "S3CR-2"]}
    write_lines(Path("fleet.jsonl"), [*devices, odd])
    job = pipeline.Job(
        observed=["fleet.jsonl"],
        out="report",
        peers=True,
        layout=pipeline.Layout(labels={"all": "/args", "one": "/args/2"}),
    )
    pipeline.run(job)
    stored = everything_in("report")
    assert "--db-password" in stored
    assert_no_secret_in(stored)


def test_an_argument_that_was_stored_is_masked():
    texts = list(map(str, ARGUMENTS))
    paths = [f"/run/{n}" for n in range(len(texts))]
    rows = pl.DataFrame({"doc_id": "d", "path": paths, "observed_value": texts})
    masked = StoredSecrecy(Secrecy(Secrets()), [], lacks_names=False).mask(rows.to_arrow())
    assert masked["observed_value"].to_pylist() == [*texts[:2], "***", *texts[3:-1], "***"]


def test_a_value_is_secret_if_either_side_names_it_so(run):
    report = run([pair("d", {"env": ENVIRONMENT[:1]}, {"env": ENVIRONMENT[2:]})])
    assert report.rows("leaves", "target_value, observed_value") == [
        ("***", "***"),
        ("DB_PASSWORD", "TZ"),
    ]


def test_an_elements_name_is_no_key_but_may_be_a_secret():
    arrays = [{"field": "/*", "unordered": True}]
    document = {"methods": ["password"], "tokens": ["S3CR"], "hubs": ["tcp://a:S3CR@b", "b"]}
    assert shown(document, {"arrays": arrays}) == {
        "/methods/password": "password",
        "/tokens/~#1": "***",
        "/hubs/~#1": "***",
        "/hubs/b": "b",
    }


def test_not_secret_shows_each_kind_and_secret_fields_beat_it():
    document = {"a": {"psk": "1", "url": "x://a:b@c", "env": ENVIRONMENT[:1], "pin": "2"}}
    found = shown(document, {"not_secret": ["/a"], "secret_fields": ["**/pin"]})
    assert list(found.values()) == ["1", "x://a:b@c", "DB_PASSWORD", "S3CR", "***"]


def test_not_secret_is_for_the_rules_file_alone_and_keeps_the_hash(run):
    records = [pair("a", {"psk": 1}, {"psk": 2}), pair("b", {}, {"psk": 2}, not_secret=["/psk"])]
    plain, showing = run(records), run(records, rules={"not_secret": ["/psk"]}, day=2)
    assert plain.manifest["rules_hash"] == showing.manifest["rules_hash"]
    assert plain.rejects() == [(2, "b", "invalid_rules")]
    with pytest.raises(pipeline.UsageError, match="not_secret"):
        run(records, rules={"overrides": [{"when": {"a": "b"}, "not_secret": ["/psk"]}]})


def test_a_default_secret_does_not_stop_a_records_own_options(run):
    own = {"tolerances": [{"field": "/pin", "tolerance_abs": 5}]}
    report = run([pair("a", {"pin": 1000}, {"pin": 1004}, **own)])
    assert report.rows("leaves", "status, observed_value, delta") == [("in_tolerance", "***", None)]


def test_what_the_rules_say_of_a_default_secret(cli, run):
    rules = {
        "expect": [
            {"field": "/psk", "one_of": ["S3CR"]},
            {"field": "/hub", "one_of": ["tcp://a:S3CR@b"]},
            {"field": "/env/0/value", "matches": "S3CR"},
            {"field": "/unseen/*/token", "one_of": ["S3CR"]},
            {"field": "/mode", "one_of": ["auto"]},
        ],
        "defaults": [{"field": "/backup", "value": "Pwd=S3CR"}],
    }
    document = {"psk": "x", "hub": "none", "env": ENVIRONMENT, "mode": "eco"}
    report = run([pair("a", {}, document)], rules=rules)
    file = write("rules.json", json.dumps(rules))
    said = [cli("explain", file, path).out for path in ("/psk", "/hub", "/backup")]
    assert_no_secret_in(everything_in("report") + "".join(said))
    assert "psk is named like a secret" in said[0]
    assert report.manifest["rules"]["expect"][-1]["one_of"] == ["auto"]


def test_labels(run):
    record = pair(
        "a", {"v": 1}, {"psk": "S3CR", "env": ENVIRONMENT}, site="Oslo", community="North"
    )
    record |= {"meta": {"token": "S3CR"}, "hub": "tcp://a:S3CR@b"}
    labels = {name: f"/{name}" for name in ("site", "community", "meta", "hub")}
    labels |= {"net": "/observed/psk", "auth": "/meta/token", "var": "/observed/env/0/value"}
    inventory = write("list.csv", "id,Password,room\na,S3CR,7\nsilent,S3CR,8\n")
    report = run([record], labels=labels, inventory=inventory, rules={"not_secret": ["/community"]})
    ((found,),) = report.rows("documents", "labels", "doc_id = 'a'")
    assert {text for text in found.values() if text != "***"} == {"Oslo", "North", "7"}
    assert_no_secret_in(everything_in("report"))


def test_an_id_that_is_named_like_a_secret_needs_a_decision(run):
    records = [{"deviceToken": "t1", "target": {"v": 1}, "observed": {"v": 1}}]
    with pytest.raises(pipeline.UsageError, match=r"give not_secret: \[/deviceToken\]"):
        run(records, id_at="/deviceToken")
    report = run(records, id_at="/deviceToken", rules={"not_secret": ["/deviceToken"]})
    assert report.rows("documents", "doc_id") == [("t1",)]


def test_what_is_secret_for_most_peers_is_so_in_the_target_of_a_stray(run):
    usual = {"env": ENVIRONMENT[:1], "hub": "tcp://a:S3CR@b", "v": 1}
    devices = [{"doc_id": f"d{n}"} | usual for n in range(9)]
    stray = {"doc_id": "stray", "env": ENVIRONMENT[2:], "v": 1}
    rules = {"ignore_fields": ["**/name"]}
    run(observed=write_lines("f.jsonl", [*devices, stray]), peers=True, rules=rules)
    assert query("SELECT path FROM deviations") == [("/env/0/value",), ("/hub",)]
    assert_no_secret_in(everything_in("report"))


@pytest.mark.parametrize(
    ("pattern", "mend"),
    [
        ("/lock.door", "/lock/door"),
        ("**/lock.door", "**/lock/door"),
        ("/**/door", "**/door"),
        ("/lock/door/", "/lock/door"),
        ("/lock/door ", "/lock/door"),
    ],
)
def test_a_misspelt_pattern_is_refused_before_anything_is_shown(cli, run, pattern, mend):
    document, rules = {"lock": {"door": NUMBER}}, {"secret_fields": [pattern]}
    with pytest.raises(pipeline.UsageError, match=f"did you mean {re.escape(mend)}"):
        run([pair("a", {"v": 1}, document)], rules=rules)
    with pytest.raises(pipeline.UsageError, match="did you mean"):
        shown(document, rules)
    files = write_lines("q.json", [pair("a", {}, document)]), write("r.json", json.dumps(rules))
    outcome = cli("diff", files[0], "--rules", files[1])
    assert outcome.code == 2
    assert_no_secret_in(everything_in("report") + outcome.out + outcome.err)


def test_a_key_with_a_dot_is_no_misspelling():
    found = shown({"lock.door": "S3CR", "lock": "shut"}, {"secret_fields": ["/lock.door"]})
    assert found == {"/lock.door": "***", "/lock": "shut"}


@pytest.mark.parametrize(
    ("variable", "pointer"),
    [({"values": ["S3CR"]}, "/values/0"), ({"value": {"text": "S3CR"}}, "/value/text")],
)
def test_a_label_from_within_a_variables_value_is_masked(run, variable, pointer):
    document = {"headers": [{"name": "Authorization", **variable}]}
    run([pair("a", document, document)], labels={"header": f"/observed/headers/0{pointer}"})
    assert query("SELECT labels.header FROM documents") == [("***",)]
    assert "S3CR" not in everything_in("report")
