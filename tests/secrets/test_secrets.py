"""No byte of a secret reaches anything that twindiff writes or prints. Each has `S3CR` in it."""

import json
import stat
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import pair, unpacked, write, write_lines

NUMBER = 7355608
RULES = {
    "secret_fields": ["/wifi/psk", "/pin", "/keys", "**/token", "/vault"],
    "arrays": [{"field": "/keys", "unordered": True}, {"field": "/users", "key": ["n", "token"]}],
    "tolerances": [{"field": "/pin", "tolerance_ratio": 0.1}],
    "expect": [
        {"field": "/wifi/psk", "one_of": ["S3CR-allowed"]},
        {"field": "/vault/*", "matches": "S3CR-[a-z]+"},
        {"field": "/vault/limit", "max": NUMBER},
        {"field": "**/unseen/token", "one_of": ["S3CR-unseen"]},
        {"field": "/mode", "one_of": ["auto"]},
    ],
    "overrides": [{"when": {"psk": "S3CR-psk-1"}, "critical_fields": ["/mode"]}],
    "waivers": [{"when": {"psk": "S3CR-psk-2"}, "until": "2027-01-01", "reason": "rotating"}],
}
LABELS = {"psk": "/observed/wifi/psk", "wifi": "/observed/wifi", "key": "/target/keys/0"}
LABELS |= {"all": "", "ssid": "/observed/wifi/ssid"}
LABEL_FLAGS = [word for name, at in LABELS.items() for word in ("--label", f"{name}={at}")]


def device(n):
    def side(name, pin):
        return {
            "mode": "eco",
            "wifi": {"ssid": "plant", "psk": f"S3CR-{name}-{n}"},
            "pin": pin,
            "keys": [f"S3CR-{name}-key", "S3CR-shared-key"],
            "users": [{"n": "ops", "token": f"S3CR-{name}-token", "level": 1}],
            "vault": {"deep": [{"x": "S3CR-deep"}], "limit": NUMBER + 1, "none": {}},
        }

    return pair(f"d{n}", side("old", NUMBER), side("psk", 2 * NUMBER))


def everything_in(*places):
    """Each file's bytes; for Parquet also its decoded rows, with whole dictionaries."""
    texts = []
    for file in (one for place in places for one in [Path(place), *Path(place).rglob("*")]):
        texts.append(str(file))
        if file.is_file():
            texts.append(
                unpacked(file) if file.suffix == ".html" else file.read_bytes().decode("latin-1")
            )
        if file.suffix == ".parquet":
            texts.append(repr(pq.read_table(file, partitioning=None).to_pylist()))
            names = [
                one.path for one in pq.ParquetFile(file).schema if one.physical_type == "BYTE_ARRAY"
            ]
            for column in pq.ParquetFile(file, read_dictionary=names).read().columns:
                texts += (
                    repr(one.dictionary.to_pylist())
                    for one in column.chunks
                    if hasattr(one, "dictionary")
                )
    return "\n".join(texts)


def assert_no_secret_in(text):
    assert [
        word for word in ("s3cr", str(NUMBER)[:-1], str(2 * NUMBER)) if word in text.lower()
    ] == []


@pytest.mark.parametrize("flags", [[], ["--only-deviations"]])
@pytest.mark.sample(1)
def test_nothing_that_is_written_or_printed_holds_a_secret(cli, flags):
    bad = ['{"doc_id": "cut", "target": {"pin": "S3CR', device(0), pair("x", "S3CR", {})]
    fleet = write_lines("in/fleet.jsonl", [*map(device, range(3)), *bad])
    rules = "--rules", write("in/rules.json", json.dumps(RULES))
    Path("out").mkdir()
    more = "--metrics", "out/metrics.prom", "--json", "--run-date", "2026-03-01"
    outcomes = [
        cli("run", fleet, *rules, *LABEL_FLAGS, *flags, "--out", "out/report", *more),
        cli("html", "out/report", "--out", "out/page.html"),
        *(cli("summary", "out/report", "--format", one) for one in ("text", "markdown", "json")),
        cli("show", "out/report", "d1", "--json"),
        cli("check", "out/report", "--run-date", "latest"),
        cli("diff", write_lines("in/one.json", [device(1)]), *rules, *LABEL_FLAGS),
        cli("diff", "in/one.json", *rules, *LABEL_FLAGS, "--json"),
        *(cli("explain", rules[1], path) for path in ("/wifi/psk", "/vault/limit", "/vault/x")),
    ]
    assert [outcome.code for outcome in outcomes] == [0] * 6 + [3] * 3 + [0] * 3
    written = everything_in("out")
    assert_no_secret_in(written + "".join(one.out + one.err for one in outcomes))
    assert 'one of "auto"' in written


def test_the_verdict_is_as_ever(run):
    report = run(map(device, range(3)), rules=RULES, labels=LABELS)
    columns = "path, status, target_value, observed_value, expected, delta"
    assert report.rows("leaves", columns, "doc_id = 'd0' AND path NOT LIKE '%/n'") == [
        ("/keys/~#1", "missing_in_observed", "***", None, None, None),
        ("/keys/~#2", "in_tolerance", "***", "***", None, None),
        ("/keys/~#3", "unexpected_in_observed", None, "***", None, None),
        ("/mode", "out_of_tolerance", "eco", "eco", 'one of "auto"', None),
        ("/pin", "out_of_tolerance", "***", "***", None, None),
        ("/users/~#1/level", "missing_in_observed", "1", None, None, None),
        ("/users/~#1/token", "missing_in_observed", "***", None, None, None),
        ("/users/~#2/level", "unexpected_in_observed", None, "1", None, None),
        ("/users/~#2/token", "unexpected_in_observed", None, "***", None, None),
        ("/vault/deep/0/x", "in_tolerance", "***", "***", "***", None),
        ("/vault/limit", "out_of_tolerance", "***", "***", "***", None),
        ("/vault/none", "type_mismatch", "{}", "{}", "***", None),
        ("/wifi/psk", "out_of_tolerance", "***", "***", "***", None),
        ("/wifi/ssid", "in_tolerance", "plant", "plant", None, None),
    ]
    assert report.rows("documents", "doc_id, severity, labels.psk, labels.ssid") == [
        ("d0", "major", "***", "plant"),
        ("d1", "critical", "***", "plant"),
        ("d2", None, "***", "plant"),
    ]
    assert "the label psk may hold a secret, so it is shown as ***" in report.warnings


@pytest.mark.parametrize(
    ("preset", "thing", "pointer"),
    [
        (
            "aws-shadow",
            {"thingName": "d", "state": {"desired": {"net": {"psk": "S3CR"}}}},
            "/state/desired/net/psk",
        ),
        (
            "ditto",
            {"thingId": "d", "features": {"net": {"desiredProperties": {"psk": "S3CR"}}}},
            "/features/net",
        ),
        (
            "azure-twin",
            {
                "deviceId": "d",
                "properties": {
                    "desired": {"a": 1},
                    "reported": {"net": {"value": {"psk": "S3CR"}, "ac": 200, "av": 1}},
                },
            },
            "/properties/reported/net/value/psk",
        ),
    ],
)
def test_a_label_into_a_platforms_record(run, preset, thing, pointer):
    report = run(
        [thing], preset=preset, labels={"l": pointer}, rules={"secret_fields": ["/net/psk"]}
    )
    assert report.rows("documents", "labels.l") == [("***",)]


def test_a_label_of_a_feed(run):
    want, have = (write_lines(f"{name}.jsonl", [{"doc_id": "d", "psk": "S3CR"}]) for name in "to")
    report = run(target=want, observed=have, labels={"l": "/psk"}, rules={"secret_fields": ["/*"]})
    assert report.rows("documents", "doc_id, labels.l") == [("d", "***")]


def test_an_id_cannot_be_secret(run):
    with pytest.raises(
        pipeline.UsageError, match="the id at /observed/pin is one of secret_fields"
    ):
        run([device(0)], id_at="/observed/pin", rules={"secret_fields": ["/pin"]})
    feed = write_lines("feed.jsonl", [{"pin": 1, "v": 1}])
    with pytest.raises(pipeline.UsageError, match="the id at /pin"):
        run(target=feed, observed=feed, id_at="/pin", rules={"secret_fields": ["**/pin"]})


@pytest.mark.parametrize("pattern", ["/s/wifi/pw", "**/wifi"])
def test_a_second_element_of_one_name_is_as_secret_as_the_first(run, pattern):
    rules = {"arrays": [{"field": "/s", "key": "id"}], "secret_fields": [pattern]}
    report = run([pair("d", {"v": 1}, {"s": [{"id": "wifi", "pw": "S3CR"}] * 2})], rules=rules)
    assert report.rows("leaves", "observed_value", "path LIKE '%/pw'") == [("***",)] * 2


def test_the_azure_preset_hides_registry_passwords_wherever_they_are(run):
    agent = {"runtime": {"settings": {"registryCredentials": {"acr": {"password": "S3CR"}}}}}
    twin = {"deviceId": "gw", "properties": {"desired": agent, "reported": agent}}
    report = run([twin], preset="azure-twin", labels={"all": "/properties/desired"})
    assert report.rows("leaves", "target_value") == [("***",)]
    assert report.manifest["rules"]["secret_fields"] == []
    assert_no_secret_in(everything_in("report"))


@pytest.mark.parametrize(
    "text",
    [
        "expect: [{field: /a, one_of: [S3CR, }]",
        "expect: [{field: /a, one_of: [*S3CR]}]",
        "expect: [{field: /a, one_of: [!S3CR a]}]",
        "expect: [{field: /a, matches: S3CR, matches: S3CR2}]",
        "expect: [{field: /a, matches: 'S3CR('}]",
        "expect: [{field: /a, min_version: S3CR, after: S3CR, min: S3CR, one_of: S3CR}]",
    ],
)
def test_an_error_in_the_rules_quotes_no_condition(cli, text):
    outcome = cli("explain", write("rules.yaml", text), "/a")
    assert outcome.code == 2
    assert_no_secret_in(outcome.err)


def test_scratch_files_are_for_their_owner_alone():
    modes = set()

    def look(stage, done, total):
        for scratch in Path("report/.runs").glob("*/scratch"):
            modes.update(stat.filemode(one.stat().st_mode) for one in [scratch, *scratch.iterdir()])

    job = pipeline.Job(inputs=write_lines("fleet.jsonl", [device(0)]), out="report", workers=1)
    pipeline.run(job, progress=look)
    assert modes == {"drwx------", "-rw-------"}
