"""The platforms' exports, as they come."""

import json

import pytest

from pipeline import TransientError
from tests.support import FAULTS, SAMPLES, write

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


def test_aws_shadows_are_named_by_thing_and_then_by_file(run):
    shadow = {"state": {"desired": {"v": 1}, "delta": {"v": 1}}, "version": 3}
    write("in/pump.1.json", json.dumps(shadow, indent=2) + "\n\n")
    write("in/many.jsonl", f"{json.dumps(shadow)}\n{json.dumps(shadow | {'thingName': 'named'})}")
    write("in/page.json", json.dumps({"things": [{"thingName": "broken", "shadow": "{"}, 5]}))
    report = run(inputs="in", preset="aws-shadow")
    assert report.statuses() == [
        (name, "/v", "missing_in_observed") for name in ("named", "pump.1")
    ]
    assert report.rejects() == [(1, "broken", "invalid_json")] + [(1, None, "invalid_record")] * 2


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
    assert (report.counts["documents"], report.counts["silent"]) == (3, 1)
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
    feature = {"desiredProperties": {"v": [0] * 3000}, "properties": {"v": [0] * 3000, "w": 1}}
    thing = {"thingId": "a:b", "attributes": {"serial": 9}, "features": {"f": feature}}
    assert run([thing], preset="ditto").rows("documents", "doc_id, conforms") == [("a:b", True)]
    strict = run(
        [thing], preset="ditto", id_at="/attributes/serial", rules={"allow_unexpected": False}
    )
    assert strict.rows("documents", "doc_id, conforms") == [("9", False)]


def thing(preset, name, desired, reported):
    """One device as its platform writes it. A side that is None is left out."""
    names = ("desiredProperties", "properties") if preset == "ditto" else ("desired", "reported")
    sides = {
        key: side for key, side in zip(names, (desired, reported), strict=True) if side is not None
    }
    return {
        "aws-shadow": {"thingName": name, "state": sides},
        "azure-twin": {"deviceId": name, "properties": sides},
        "ditto": {"thingId": name, "features": {"f": sides}},
    }[preset]


every_preset = pytest.mark.parametrize("preset", ["aws-shadow", "azure-twin", "ditto"])


def verdicts(report):
    return dict(report.rows("documents", "doc_id, conforms"))


@every_preset
def test_an_array_is_one_value(run, preset):
    things = [
        thing(preset, "extra element", {"allowed": ["a"]}, {"allowed": ["a", "intruder"]}),
        thing(preset, "emptied", {"blocked": []}, {"blocked": ["z"]}),
        thing(preset, "extra member", {"allowed": ["a"]}, {"allowed": ["a"], "log": [1]}),
    ]
    expected = {"extra element": False, "emptied": False, "extra member": True}
    assert verdicts(run(things, preset=preset)) == expected


@every_preset
def test_a_device_with_no_reported_side_is_silent(run, preset):
    bookkeeping = {"$version": 1, "$metadata": {}} if preset == "azure-twin" else {}
    sides = {
        "both": ({"v": 1}, {"v": 1}),
        "never reported": ({"v": 1}, None),
        "only bookkeeping": ({"v": 1}, bookkeeping),
        "nothing desired": (None, {"v": 1}),
        "neither": (None, None),
    }
    report = run([thing(preset, name, *both) for name, both in sides.items()], preset=preset)
    assert dict(report.rows("documents", "doc_id, presence")) == {
        "both": "compared",
        "never reported": "silent",
        "only bookkeeping": "silent",
        "nothing desired": "untargeted",
        "neither": "silent",
    }


@every_preset
@pytest.mark.parametrize(
    "body",
    [
        {"code": 404},
        {"Message": "ErrorCode:DeviceNotFound"},
        {"status": 404, "error": "things:thing.notfound"},
        {"something": "else"},
    ],
)
def test_an_error_body_is_a_reject(run, preset, body):
    good = thing(preset, "good", {"v": 1}, {"v": 1})
    report = run([good, body, {next(iter(good)): "asked for"} | body], preset=preset)
    assert report.rejects() == [(2, None, "invalid_record"), (3, "asked for", "invalid_record")]


@pytest.mark.parametrize(
    ("name", "preset", "expected"),
    [
        ("aws-array.jsonl", "aws-shadow", {"allow-list": False, "allow-list-2": False}),
        ("aws-mixed.jsonl", "aws-shadow", {"v-1": False, "v-2": False, "v-3": True}),
        ("aws-null.jsonl", "aws-shadow", {"v-1": True}),
        ("azure-edge.json", "azure-twin", {"gw-1/$edgeAgent": False, "gw-1/$edgeHub": True}),
        (
            "azure-acks.jsonl",
            "azure-twin",
            {
                "refused-400": False,
                "failed-500": False,
                "pending-202": True,
                "wrapped-desired": True,
            },
        ),
    ],
)
def test_what_the_platforms_really_write(run, name, preset, expected):
    report = run(inputs=FAULTS / name, preset=preset)
    assert verdicts(report) == expected
    assert report.rejects() == ([(4, "v-4", "invalid_record")] if "mixed" in name else [])
    assert "MADE-UP-SECRET" not in str([report.tables(), report.manifest])


def test_aws_messages_that_hold_no_shadow_are_rejects(run):
    good = thing("aws-shadow", "good", {"v": 1}, {"v": 1})
    others = [{"thingName": "delta", "state": {"v": 2}}, {"thingName": "gone", "current": None}]
    assert run([good, *others], preset="aws-shadow").rejects() == [
        (2, "delta", "invalid_record"),
        (3, "gone", "invalid_record"),
    ]


def test_a_deleted_desired_member_is_not_missing_at_any_depth(run):
    desired = {"a": {"gone": None}, "b": {"gone": None, "v": 1}, "list": [None]}
    record = thing("aws-shadow", "t", desired, {"b": {"v": 1}, "list": [None]})
    assert run([record], preset="aws-shadow").statuses() == [
        ("t", "/b/v", "in_tolerance"),
        ("t", "/list/0", "in_tolerance"),
    ]


def test_a_refusal_keeps_its_rows_and_values_and_is_counted(run):
    def refused(value, code=400):
        return {"value": value, "ac": code, "av": 1}

    desired = {"a/b": 1, "pid": {"p": 1, "i": [2]}, "pidgin": 1, "off": 1}
    reported = {"a/b": refused(1), "pid": refused(desired["pid"], 503), "pidgin": 1}
    reported |= {"off": refused(5), "undesired": refused(1)}
    twins = [
        thing("azure-twin", "d", desired, reported),
        thing("azure-twin", "e", desired, desired),
    ]
    report = run(twins, preset="azure-twin")
    assert report.rows("leaves", "doc_id, path, status, observed_value, delta", "deviates") == [
        ("d", "/a~1b", "out_of_tolerance", "1", None),
        ("d", "/off", "out_of_tolerance", "5", 4),
        ("d", "/pid/i/0", "out_of_tolerance", "2", None),
        ("d", "/pid/p", "out_of_tolerance", "1", None),
    ]
    (warning,) = report.warnings
    assert warning.endswith(": 2 with 400, 1 with 503")


def test_a_components_object_with_a_value_member_is_not_unwrapped(run):
    side = {"motor": {"__t": "c", "limit": {"value": 5}}}
    report = run([thing("azure-twin", "d", side, side)], preset="azure-twin")
    assert report.statuses() == [("d", "/motor/limit/value", "in_tolerance")]


@pytest.mark.parametrize(
    ("preset", "member", "token"),
    [("aws-shadow", "things", "nextToken"), ("ditto", "items", "cursor")],
)
def test_an_export_without_its_last_page_is_refused(run, preset, member, token):
    pages = [{member: [thing(preset, name, {"v": 1}, {"v": 1})], token: name} for name in "ab"]
    with pytest.raises(TransientError, match=r"the export is partial: every page read \(2\)"):
        run(pages, preset=preset)
    assert run([*pages, {member: [], token: None}], preset=preset).warnings == []


def test_one_page_of_many(run):
    with pytest.raises(TransientError, match="partial"):
        run(inputs=FAULTS / "aws-page-1-of-many.json", preset="aws-shadow")


def edge_agent(code=200, **reported):
    options = '{"HostConfig": {"Privileged": false}}'
    settings = {"createOptions": options[:9], "createOptions01": options[9:]}
    desired = {"status": "running", "settings": settings}
    rewritten = '{"Labels":{"owner":"edge"},"HostConfig":{"Privileged":false}}'
    module = {"status": "running", "runtimeStatus": "running"} | reported
    module.setdefault("settings", {"createOptions": rewritten})
    properties = {
        "desired": {"schemaVersion": "1.1", "systemModules": {"edgeHub": desired}},
        "reported": {"schemaVersion": "1.0", "systemModules": {"edgeHub": module}},
    }
    properties["reported"] |= {"lastDesiredStatus": {"code": code}} if code else {}
    return {"deviceId": "gw", "moduleId": "$edgeAgent", "properties": properties}


@pytest.mark.parametrize(
    ("twin", "paths"),
    [
        (edge_agent(), []),
        (edge_agent(runtimeStatus="backoff"), ["/systemModules/edgeHub/runtimeStatus"]),
        (edge_agent(code=400), ["/lastDesiredStatus/code"]),
        (edge_agent(code=None), ["/lastDesiredStatus/code"]),
        (
            edge_agent(settings={"createOptions": '{"HostConfig":{"Privileged":true}}'}),
            ["/systemModules/edgeHub/settings/createOptions/HostConfig/Privileged"],
        ),
    ],
)
def test_an_edge_gateway_conforms_only_if_it_runs_its_deployment(run, twin, paths):
    found = run([twin], preset="azure-twin").rows("leaves", "path", "deviates")
    assert [path for (path,) in found] == paths


def edge_twin(module, desired, reported, version=40):
    taken = {"lastDesiredVersion": version, "lastDesiredStatus": {"code": 200}}
    properties = {"desired": desired | {"$version": 40}, "reported": reported | taken}
    return {"deviceId": "gw", "moduleId": module, "properties": properties}


@pytest.mark.parametrize("module", ["$edgeHub", "$edgeAgent"])
@pytest.mark.parametrize("version", [40, 39, 41, None])
def test_an_edge_module_has_to_have_taken_the_desired_version(run, module, version):
    desired = {"schemaVersion": "1.2", "integrity": {"header": {}}}
    desired |= {"routes": {"up": "FROM /*"}, "mqttBroker": {}} if module == "$edgeHub" else {}
    twin = edge_twin(module, desired, {}, version)
    report = run([twin], preset="azure-twin", rules={"default_tolerance_ratio": 0.05})
    drift = [] if version == 40 else [("/lastDesiredVersion",)]
    assert report.rows("leaves", "path", "deviates") == drift
    assert report.warnings == []


def image(name):
    return {"settings": {"image": name}}


def variable(value):
    return {"env": {"N": {"value": value}}}


@pytest.mark.parametrize(
    ("desired", "reported", "conforms"),
    [
        (image("hub.example/m"), image("hub.example/m:latest"), True),
        (image("hub.example:5000/m"), image("hub.example:5000/m:latest"), True),
        (image("m@sha256:ab"), image("m@sha256:ab"), True),
        (image("$upstream:443/a/m:2"), image("parent.example:443/a/m:2"), True),
        (image("$upstream:443/m"), image("10.0.0.1:443/m:latest"), True),
        (image("m"), image("m:2"), False),
        (image("$upstream:443/m"), image("parent.example:8000/m:latest"), False),
        (image("$upstream:443/m"), image("parent.example:443/other:latest"), False),
        (image("$upstream:443/m:2"), image("docker.io/m:2"), False),
        (image("hub.example:443/m:2"), image("parent.example:443/m:2"), False),
        (variable(0), variable("0"), True),
        (variable(1.5), variable("1.5"), True),
        (variable(True), variable("true"), True),
        (variable(False), variable("False"), True),
        (variable(None), variable(""), True),
        (variable(0), variable("1"), False),
        (variable("true"), variable("True"), False),
        (variable(""), {}, False),
        ({"env": {}}, {}, True),
        ({"settings": {"createOptions": "null"}}, {"settings": {"createOptions": "{}"}}, True),
        (image("m") | {"env": 7}, {"settings": {"image": 7}, "env": []}, False),
    ],
)
def test_how_the_edge_agent_respells_a_module(run, desired, reported, conforms):
    sides = ({"modules": {"m": side | {"type": "docker"}}} for side in (desired, reported))
    report = run([edge_twin("$edgeAgent", *sides)], preset="azure-twin")
    assert verdicts(report) == {"gw/$edgeAgent": conforms}


@pytest.mark.parametrize("status", ["running", "failed"])
def test_the_edge_agent_itself_has_to_run_on_a_gateway_with_no_modules(run, status):
    desired = {"modules": {}, "systemModules": {"edgeAgent": {"type": "docker"}}}
    reported = {"systemModules": {"edgeAgent": {"type": "docker", "runtimeStatus": status}}}
    report = run([edge_twin("$edgeAgent", desired, reported)], preset="azure-twin")
    assert verdicts(report) == {"gw/$edgeAgent": status == "running"}


def test_an_extra_edge_module_can_be_forbidden(run):
    sides = {"modules": {"m": image("m:1")}}, {"modules": {"m": image("m:1"), "x": image("x:1")}}
    twins, rules = (
        [edge_twin("$edgeAgent", *sides)],
        {"forbid_unexpected": ["/modules/*/settings/image"]},
    )
    assert run(twins, preset="azure-twin").rows("leaves", "path", "deviates") == []
    report = run(twins, preset="azure-twin", rules=rules)
    assert report.rows("leaves", "path", "deviates") == [("/modules/x/settings/image",)]


def test_the_edge_agent_says_less_of_itself_and_its_secrets_are_masked(run):
    desired = {"status": "running", "restartPolicy": "always", "version": "1.0"}
    desired |= {"env": {"DB_PASSWORD": {"value": 731731}}}
    reported = {"runtimeStatus": "running", "env": {"DB_PASSWORD": {"value": "731732"}}}
    sides = ({"systemModules": {"edgeAgent": side}} for side in (desired, reported))
    report = run([edge_twin("$edgeAgent", *sides)], preset="azure-twin")
    assert report.rows("leaves", "path, target_value, observed_value", "deviates") == [
        ("/systemModules/edgeAgent/env/DB_PASSWORD/value", "***", "***")
    ]
