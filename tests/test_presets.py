"""The platforms' exports, as they come."""

import json

from tests.support import SAMPLES, write

EXPORTS = SAMPLES / "exports"


def test_aws_search_pages_with_named_shadows(run):
    report = run(
        inputs=EXPORTS / "aws-things.json",
        preset="aws-shadow",
        labels={"model": "/attributes/model"},
    )
    assert report.statuses() == [
        ("valve-1", "/battery_pct", "unexpected_in_observed"),
        ("valve-1", "/open_pct", "in_tolerance"),
        ("valve-2", "/open_pct", "out_of_tolerance"),
        ("valve-2/radio", "/channel", "in_tolerance"),
    ]
    assert report.rows("documents", "conforms, labels.model") == [
        (False, "V3"),
        (True, "V2"),
        (True, "V3"),
    ]
    assert report.warnings == []


def test_aws_shadows_are_named_by_thing_then_file_then_line(run):
    shadow = {"state": {"desired": {"v": 1}, "delta": {"v": 1}}, "version": 3}
    write("in/pump.1.json", json.dumps(shadow, indent=2) + "\n\n")
    write("in/many.jsonl", f"{json.dumps(shadow)}\n{json.dumps(shadow | {'thingName': 'named'})}")
    write("in/page.json", json.dumps({"things": [{"thingName": "broken", "shadow": "{"}, 5]}))
    report = run(inputs="in", preset="aws-shadow")
    assert report.statuses() == [
        (name, "/v", "missing_in_observed") for name in ("many.jsonl:1", "named", "pump.1")
    ]
    assert report.rejects() == [(1, "broken", "invalid_json"), (1, None, "invalid_record")]


def test_azure_export(run):
    report = run(
        inputs=EXPORTS / "devices.txt",
        preset="azure-twin",
        labels={"site": "/tags/site", "key": "/authentication"},
    )
    assert report.rows("leaves", "doc_id, path, status, observed_value") == [
        ("chiller-1", "/hours", "unexpected_in_observed", "1207"),
        ("chiller-1", "/loop/setpoint_c", "in_tolerance", "6.5"),
        ("chiller-2", "/loop/setpoint_c", "out_of_tolerance", "9"),
    ]
    assert report.counts["documents"] == 3
    assert "NOT-A-REAL-KEY" not in str([report.tables(), report.manifest])


def test_azure_modules_and_values_that_only_look_like_acknowledgements(run):
    sides = {
        "desired": {"a": {"value": 1}},
        "reported": {"a": {"value": 1, "ac": 2, "av": 3, "x": 4}},
    }
    report = run([{"deviceId": "d", "moduleId": "m", "properties": sides}], preset="azure-twin")
    assert report.rows("leaves", "doc_id, path", "status = 'in_tolerance'") == [("d/m", "/a/value")]


def test_ditto_search_pages(run):
    assert run(inputs=EXPORTS / "ditto-things.json", preset="ditto").statuses() == [
        ("depot:door-1", "/light/lux", "unexpected_in_observed"),
        ("depot:door-1", "/lock/cycles", "unexpected_in_observed"),
        ("depot:door-1", "/lock/engaged", "in_tolerance"),
        ("depot:door-2", "/lock/engaged", "out_of_tolerance"),
    ]


def test_the_users_rules_and_flags_lie_over_the_presets(run):
    feature = {"desiredProperties": {"v": [0] * 3000}, "properties": {"v": [0] * 3001}}
    thing = {"thingId": "a:b", "attributes": {"serial": 9}, "features": {"f": feature}}
    assert run([thing], preset="ditto").rows("documents", "doc_id, conforms") == [("a:b", True)]
    strict = run(
        [thing], preset="ditto", id_at="/attributes/serial", rules={"allow_unexpected": False}
    )
    assert strict.rows("documents", "doc_id, conforms") == [("9", False)]
