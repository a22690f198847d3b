"""Targets from a base file and its overrides, as owners keep them."""

import hashlib
import json
import os
from pathlib import Path

import pytest

from pipeline import UsageError
from tests.secrets.test_secrets import everything_in
from tests.support import query, write, write_lines

LABELS = {"role": "/role", "site": "/site"}
LAYERS = [f"intent/{name}.yaml" for name in ("base", "role/{role}", "site/{site}", "host/{id}")]
FLAGS = [
    *("--observed", "export.jsonl", "--observed-at", "/state", "--out", "report"),
    *(f"--label={name}={pointer}" for name, pointer in LABELS.items()),
]
TARGETS = "path, target_value, target_source"


def device(doc_id, state=(), **labels):
    return {"doc_id": doc_id, "state": dict(state), **labels}


def intent(**files):
    """`role_web` is `intent/role/web.yaml`."""
    for name, text in files.items():
        write(f"intent/{name.replace('_', '/')}.yaml", text)


def targets_of(report, doc_id="a"):
    return report.rows("leaves", TARGETS, f"doc_id = '{doc_id}' AND target_value IS NOT NULL")


@pytest.fixture
def layered(run):
    def run_layers(*devices, layers=LAYERS, **settings):
        devices = devices or [device("a")]
        observed = write_lines("export.jsonl", devices)
        layout = {"observed_at": "/state", "labels": LABELS}
        if layers is LAYERS:
            # A layer that goes by a label which no device has is refused.
            unused = [name for name in LABELS if all(name not in one for one in devices)]
            layers = [layer for layer in LAYERS if not any(name in layer for name in unused)]
        return run(observed=observed, layers=layers, **layout | settings)

    return run_layers


RFC_7396 = [
    ({"a": "b"}, {"a": "c"}, {"a": "c"}),
    ({"a": "b"}, {"b": "c"}, {"a": "b", "b": "c"}),
    ({"a": "b"}, {"a": None}, {}),
    ({"a": "b", "b": "c"}, {"a": None}, {"b": "c"}),
    ({"a": ["b"]}, {"a": "c"}, {"a": "c"}),
    ({"a": "c"}, {"a": ["b"]}, {"a": ["b"]}),
    ({"a": {"b": "c"}}, {"a": {"b": "d", "c": None}}, {"a": {"b": "d"}}),
    ({"a": [{"b": "c"}]}, {"a": [1]}, {"a": [1]}),
    ({}, {"a": {"bb": {"ccc": None}}}, {"a": {"bb": {}}}),
    (
        {"a": "b", "c": {"d": "e", "f": "g"}},
        {"a": "z", "c": {"f": None}},
        {"a": "z", "c": {"d": "e"}},
    ),
    (
        {"title": "x", "author": {"given": "y", "family": "z"}, "tags": ["s", "t"], "content": "c"},
        {"title": "w", "phone": "+01", "author": {"family": None}, "tags": ["s"]},
        {"title": "w", "author": {"given": "y"}, "tags": ["s"], "content": "c", "phone": "+01"},
    ),
    # The RFC keeps the null of its original. A first layer is itself a patch, laid over {}.
    ({"e": None}, {"a": 1}, {"a": 1}),
]
"""The RFC's test vectors in which both sides are objects: original, patch and result."""


def test_the_examples_of_rfc_7396(layered):
    for number, (original, patch, _) in enumerate(RFC_7396):
        write(f"original/{number}.json", json.dumps(original))
        write(f"patch/{number}.json", json.dumps(patch))
    results = (device(str(number), result) for number, (*_, result) in enumerate(RFC_7396))
    report = layered(*results, layers=["original/{id}.json", "patch/{id}.json"])
    assert report.rows("leaves", "doc_id, path", "status <> 'in_tolerance'") == []
    assert report.rows("documents", "doc_id, presence", "NOT conforms") == [("2", "untargeted")]


def test_each_value_names_the_last_layer_that_set_it(layered):
    intent(
        base="{ntp: {server: pool, port: 123}, dns: [a, b], telnet: true, mtu: 1500}",
        role_web="{ntp: {server: web}, telnet: null}",
        site_Oslo="dns: [c]",
        host_a="mtu: 9000",
    )
    report = layered(device("a", {"telnet": True}, role="web", site="Oslo"), device("b"))
    assert targets_of(report) == [
        ("/dns/0", "c", "intent/site/Oslo.yaml"),
        ("/mtu", "9000", "intent/host/a.yaml"),
        ("/ntp/port", "123", "intent/base.yaml"),
        ("/ntp/server", "web", "intent/role/web.yaml"),
    ]
    removed = report.rows("leaves", "status, target_source", "doc_id = 'a' AND path = '/telnet'")
    assert removed == [("unexpected_in_observed", None)]
    assert {source for *_, source in targets_of(report, "b")} == {"intent/base.yaml"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("base.json", '\ufeff{"v": 4.10, "at": "2026-03-01"}\r\n'),
        ("base.yaml", "\ufeff---\r\nv: 4.10  # bar\r\nat: 2026-03-01\r\n"),
        ("base.toml", "\ufeffv = +4.1_0\r\nat = 2026-03-01\r\n"),
        ("base", "v: 4.10\nat: 2026-03-01"),
    ],
)
def test_every_format_keeps_numbers_as_written(layered, name, content):
    report = layered(layers=write(name, content))
    assert targets_of(report) == [("/at", "2026-03-01", name), ("/v", "4.10", name)]


def test_an_empty_file_changes_nothing(layered):
    empty = {"a.json": " \n", "b.yaml": "", "c.yaml": "---\n# to do\n", "d.toml": "# to do"}
    files = [write(name, text) for name, text in ({"base.json": '{"v": 1}'} | empty).items()]
    assert targets_of(layered(layers=files)) == [("/v", "1", "base.json")]


def test_the_version_of_yaml_holds_for_layers(layered):
    intent(base="telnet: no")
    unsure = layered(layers=LAYERS[0])
    assert targets_of(unsure)[0][1] == "no"
    assert "--yaml 1.1" in unsure.warnings[0]
    assert targets_of(layered(layers=LAYERS[0], yaml="1.1"))[0][1] == "false"


def test_arrays_are_merged_by_name_only_where_the_rules_say(layered):
    intent(
        base="{ports: [{name: a, mtu: 1500, up: true}, {name: b}], users: [{name: ops}]}",
        host_a="{ports: [{name: c}, {name: a, mtu: 9000, up: null}], users: [{name: me}]}",
    )
    arrays = [
        {"field": "/ports", "key": "name", "merge": True},
        {"field": "/users", "key": "name"},
    ]
    assert targets_of(layered(rules={"arrays": arrays})) == [
        ("/ports/a/mtu", "9000", "intent/host/a.yaml"),
        ("/ports/a/name", "a", "intent/host/a.yaml"),
        ("/ports/b/name", "b", "intent/base.yaml"),
        ("/ports/c/name", "c", "intent/host/a.yaml"),
        ("/users/me/name", "me", "intent/host/a.yaml"),
    ]


def test_an_override_merges_for_its_devices_alone(layered):
    intent(base="dns: [a]", site_Oslo="dns: [b]")
    merge = [{"field": "/dns", "unordered": True, "merge": True}]
    report = layered(
        device("a", site="Oslo", role="web"),
        device("b", site="Oslo"),
        rules={"overrides": [{"when": {"role": "web"}, "arrays": merge}]},
    )
    assert [value for _, value, _ in targets_of(report, "a")] == ["a", "b"]
    assert [value for _, value, _ in targets_of(report, "b")] == ["b"]


def test_explain_says_that_an_array_is_merged(cli):
    rules = write("rules.yaml", "arrays: [{field: /ports, key: name, merge: true}]")
    assert "and merged by it in layers" in cli("explain", rules, "/ports/a/mtu").out


def test_only_an_expectation_can_ask_for_null(layered):
    intent(base="{v: null, w: null}")
    rules = {"expect": [{"field": "/w", "one_of": [None]}]}
    report = layered(device("a", {"v": None, "w": None}), rules=rules)
    assert report.statuses() == [("a", "/v", "unexpected_in_observed"), ("a", "/w", "in_tolerance")]


def test_merge_without_layers_is_named(run):
    rules = {"arrays": [{"field": "/dns", "unordered": True, "merge": True}]}
    report = run([{"doc_id": "a", "target": {"dns": [1]}, "observed": {"dns": [1]}}], rules=rules)
    assert report.warnings == ["merge: true does nothing at /dns, as this run has no --layer"]
    assert report.rows("leaves", "target_source") == [(None,)]


def test_a_target_record_is_the_last_layer(layered):
    intent(base="{v: 1, w: 1, x: 1}")
    own = write_lines("own.jsonl", [{"doc_id": "a", "v": 2, "x": None}, {"doc_id": "s", "v": 3}])
    report = layered(device("a", {"v": 2}), device("b", {"v": 1}), layers=LAYERS[0], target=own)
    assert targets_of(report) == [("/v", "2", "target"), ("/w", "1", "intent/base.yaml")]
    assert len(targets_of(report, "b")) == 3
    assert len(targets_of(report, "s")) == 3
    assert report.rows("documents", "presence") == [("compared",), ("compared",), ("silent",)]


def test_a_device_with_no_layer_is_untargeted_and_passes_no_gate(cli, layered):
    intent(role_web="v: 1")
    report = layered(
        device("a", {"v": 1}, role="web"),
        device("b", {"v": 1}, role="db"),
        device("c", {"v": 1}),
        layers=LAYERS[1],
        rules={"allow_unexpected": True},
    )
    assert report.rows("documents", "doc_id", "presence = 'untargeted'") == [("b",), ("c",)]
    assert cli("check", "report", "--run-date=latest", "--max-untargeted=1").code == 3


def test_warnings_name_what_was_skipped_and_what_was_not_used(layered):
    intent(base="v: 1", role_web="v: 2", role_Db="v: 3", host_gone="v: 4")
    write("intent/role/db.json", '{"v": 5}')
    write("intent/role/README.md", "Roles.")
    report = layered(device("a", role="web", site="x"), device("b", role="db"), device("c"))
    assert report.warnings == [
        "the layer intent/role/{role}.yaml was skipped for 1 device with no label role",
        "the layer intent/site/{site}.yaml was skipped for 2 devices with no label site",
        "no file fits the layer intent/site/{site}.yaml",
        "files of the layers that no device used (3):"
        " intent/role/db.json, intent/role/Db.yaml, intent/host/gone.yaml",
    ]


def test_the_manifest_has_each_file_with_its_digest(layered):
    intent(base="v: 1", role_web="v: 2")
    files = [
        {"file": name, "sha256": hashlib.sha256(Path(name).read_bytes()).hexdigest()}
        for name in ("intent/base.yaml", "intent/role/web.yaml")
    ]
    assert layered(device("a", role="db"), layers=LAYERS[:2]).manifest["layers"] == [
        {"template": template, "files": [file]}
        for template, file in zip(LAYERS, files, strict=False)
    ]


def test_a_devices_text_never_makes_a_path(layered):
    intent(base="v: 1", role_web="v: 2", host_web="v: 3", keys="v: S3CR")
    texts = ["../keys", "*", "w?b", "./web", "../role/web", "{role}", ".", "web\0"]
    report = layered(*(device(text, role=text) for text in texts))
    assert set(report.rows("leaves", "target_source")) == {("intent/base.yaml",)}
    assert "S3CR" not in everything_in("report")


def test_ids_may_span_folders_and_accents_may_be_decomposed(layered):
    write("intent/site/Sa\u0303o Paulo.yaml", "v: 1")
    write("intent/host/oslo/sw1.yaml", "w: 2")
    report = layered(device("oslo/sw1", site="São Paulo"), layers=LAYERS[2:])
    assert [value for _, value, _ in targets_of(report, "oslo/sw1")] == ["1", "2"]


def test_two_sites_may_link_to_one_folder(layered):
    write("intent/Oslo/web.yaml", "v: 1")
    os.symlink("Oslo", "intent/Bergen")
    os.symlink(".", "intent/loop")
    report = layered(device("a", site="Bergen", role="web"), layers="intent/{site}/{role}.yaml")
    assert targets_of(report) == [("/v", "1", "intent/Bergen/web.yaml")]


@pytest.mark.parametrize(
    ("template", "files", "code", "message"),
    [
        ("base.yaml", {}, 1, "the layer base.yaml is not there"),
        ("*.yaml", {"a.yaml": "v: 1"}, 1, "takes {LABEL} or {id}, and no glob"),
        ("in", {"in/a.yaml": "v: 1"}, 2, "the layer in is a folder"),
        ("{rol}.yaml", {}, 2, "label rol, which this run does not define; did you mean role?"),
        ("in/{role}.yaml", {"in/x.yaml": "v: 1"}, 2, "no device has a target from its layers"),
        ("{role}.yaml", {"unused.yaml": "v: [1"}, 2, "cannot use the layer unused.yaml"),
        ("a.yaml", {"a.yaml": "[1]"}, 2, "cannot use the layer a.yaml"),
        ("a.yaml", {"a.yaml": "v: 1\n---\nv: 2"}, 2, "cannot use the layer a.yaml"),
        ("a.yaml", {"a.yaml": "v: 1\nv: 2"}, 2, "cannot use the layer a.yaml"),
        ("a.json", {"a.json": '{"v": 1,}'}, 2, "cannot use the layer a.json"),
        ("a.json", {"a.json": '{"v":' * 65 + "1" + "}" * 65}, 2, "nested deeper than 64"),
        ("a.yml", {"a/vault": "$ANSIBLE_VAULT;1.1;AES256\n6162"}, 2, "a/vault: it is encrypted"),
        ("a.toml", {"a.toml": "v = "}, 2, "the file is not TOML"),
        ("a.toml", {"a.toml": "v = 'é'".encode("latin-1")}, 2, "not UTF-8"),
    ],
)
def test_layers_that_cannot_be_used(cli, template, files, code, message):
    write_lines("export.jsonl", [device("a", {"v": 1}, role="web")])
    for name, content in files.items():
        write(name, content)
    outcome = cli("run", *FLAGS, "--layer", template)
    assert outcome.code == code
    assert message in outcome.err
    assert list(Path().glob("report/run_date=*")) == []


def test_the_inventory_picks_layers_and_a_silent_devices_file_counts_as_used(layered):
    intent(base="v: 1", rack_r1="v: 2", rack_r2="v: 3", host_b="v: 4")
    report = layered(
        device("a", {"v": 2}),
        layers=[LAYERS[0], "intent/rack/{rack}.yaml", LAYERS[3]],
        inventory=write("fleet.csv", "id,rack\na,r1\nb,r2\n"),
        labels={},
    )
    assert report.rows("documents", "presence, conforms") == [("compared", True), ("silent", False)]
    assert report.warnings == []


def test_only_the_latest_reading_picks_layers(layered):
    intent(role_web="v: 1", role_db="v: 2")
    readings = device("a", role="db", at=2), device("a", role="web", at=1)
    report = layered(*readings, layers=LAYERS[1], latest_by="/at")
    assert targets_of(report) == [("/v", "2", "intent/role/db.yaml")]


def test_a_preset_gives_the_reported_side(run):
    intent(base="v: 1")
    shadows = [
        {"thingName": "a", "state": {"desired": {"v": 5}, "reported": {"v": 1, "more": 2}}},
        {"thingName": "b", "state": {"desired": {"v": 5}}},
    ]
    report = run(observed=write_lines("s.jsonl", shadows), preset="aws-shadow", layers=LAYERS[0])
    assert report.rows("documents", "presence, conforms") == [("compared", True), ("silent", False)]


def test_secrets_stay_out_also_where_they_name_a_file(cli, layered):
    intent(base="{psk: S3CR-base, v: 1}")
    write("intent/key/S3CR-a.yaml", "v: 2")
    write("intent/key/S3CR-unused.yaml", "v: 3")
    report = layered(
        device("a", {"psk": "S3CR-a", "v": 1}),
        layers=[LAYERS[0], "intent/key/{psk}.yaml"],
        labels={"psk": "/state/psk"},
        rules={"secret_fields": ["/psk"]},
    )
    assert targets_of(report) == [
        ("/psk", "***", "intent/base.yaml"),
        ("/v", "2", "intent/key/***.yaml"),
    ]
    cli("html", "report", "--out", "page.html")
    assert "S3CR" not in everything_in("report", "page.html")


def test_the_commands_say_which_layer_set_a_value(cli, layered):
    intent(base="{v: 1, w: 1}", site_Oslo="v: 2")
    layered(device("a", {"v": 1, "w": 1}, site="Oslo"), only_deviations=True)
    (problem,) = cli("problems", "report", "--format=json").json
    assert problem["title"].startswith("a has 1 at /v, not 2 (set by intent/site/Oslo.yaml), since")
    assert "intent/site/Oslo.yaml" in cli("show", "report", "a").out
    assert "intent/site/Oslo.yaml" in cli("problems", "report", problem["problem_id"]).out
    for view in ("deviations", "open_drift", "drift_changes"):
        assert query(f"SELECT target_source FROM {view}") == [("intent/site/Oslo.yaml",)]


def test_an_edited_layer_is_a_rollout_and_a_dry_run_shows_it_first(cli, layered):
    intent(base="v: 1")
    devices = [device(name, {"v": 1}) for name in "abc"]
    layered(*devices)
    intent(base="v: 2")
    assert cli("run", *FLAGS, "--layer", LAYERS[0], "--dry-run", "--json").json["revealed"] == {
        "/v": 3
    }
    layered(*devices, day=2)
    ((title, followed),) = query("SELECT title, followed FROM problems")
    assert title.startswith("The target of /v moved to 2 (set by intent/base.yaml) on 03-02")
    assert followed == 0


def test_a_job_file_has_layers_beside_it_and_takes_dates(cli):
    write("{my} fleet/intent/2026-03-08/web.yaml", "v: 1")
    write_lines("{my} fleet/export/2026-03-01.jsonl", [{"doc_id": "a", "role": "web", "w": 1}])
    write_lines("{my} fleet/export/2026-03-08.jsonl", [{"doc_id": "a", "role": "web", "w": 2}])
    job = """
        observed: export/{date}.jsonl
        target: export/{date-7d}.jsonl
        layers: ["intent/{date}/{role}.yaml"]
        labels: {role: /role}
    """
    flags = "--run-date", "2026-03-08", "--out", "report"
    assert cli("run", "--job", write("{my} fleet/job.yaml", job), *flags).code == 0
    assert query(f"SELECT {TARGETS} FROM deviations") == [
        ("/v", "1", "{my} fleet/intent/2026-03-08/web.yaml"),
        ("/w", "1", "target"),
    ]


def test_either_extension_and_a_folder_are_found_as_ansible_finds_them(layered):
    files = {
        "all.yaml": "{a: 0, b: 0, c: 0, d: 0}",
        "web/20-late.yml": "{b: 2}",
        "web/10-early.json": '{"a": 1, "b": 1}',
        "web/sub/vars": "c: 3",
        "web/notes.md": "d: 4",
        "web/vars~": "d: 4",
        "web/.swap.yml": "d: 4",
        "old/tasks.yml": "- not a layer",
    }
    for name, text in files.items():
        write(f"vars/{name}", text)
    layers = ["vars/all.yml", "vars/{role}.yml"]
    assert targets_of(layered(device("a", role="web"), layers=layers)) == [
        ("/a", "1", "vars/web/10-early.json"),
        ("/b", "2", "vars/web/20-late.yml"),
        ("/c", "3", "vars/web/sub/vars"),
        ("/d", "0", "vars/all.yaml"),
    ]
    assert len(targets_of(layered(layers="vars/web.yaml"))) == 3
    with pytest.raises(UsageError, match=r"cannot use the layer vars/old/tasks\.yml"):
        layered(device("a", role="old"), layers=layers)


def test_a_folder_leaves_its_files_to_the_template_that_names_them(layered):
    intent(
        site="a: 0", site_Oslo="b: 1", site_Lyon="b: 2", site_Oslo_web="c: 3", site_Oslo_db="d: 4"
    )
    layers = [f"intent/{name}.yaml" for name in ("site", "site/{site}", "site/{site}/{role}")]
    report = layered(device("a", site="Oslo", role="web"), layers=layers)
    assert [value for _, value, _ in targets_of(report)] == ["0", "1", "3"]


def test_the_export_is_no_part_of_a_layer_of_its_name(run):
    write("fleet/a.json", '{"v": 2}')
    report = run(observed="fleet/{id}.json", layers=write("fleet.yaml", "v: 1"))
    assert targets_of(report) == [("/v", "1", "fleet.yaml")]


def test_a_hosts_folder_does_not_take_the_file_of_another_device(layered):
    intent(host_a_vars="v: 1", host_a_radio="w: 2")
    report = layered(device("a"), device("a/radio"), layers=LAYERS[3])
    assert targets_of(report) == [("/v", "1", "intent/host/a/vars.yaml")]
    assert targets_of(report, "a/radio") == [("/w", "2", "intent/host/a/radio.yaml")]


def test_a_list_gives_a_layer_for_each_element_in_its_order(layered):
    intent(base="v: 0", role_web="{v: 1, w: 1}", role_443="v: 2")
    roles = {"a": ["web", 443], "b": [443, "none", "web"], "c": []}
    report = layered(*(device(name, role=role) for name, role in roles.items()))
    assert report.rows("leaves", "doc_id, target_value", "path = '/v'") == [
        ("a", "2"),
        ("b", "1"),
        ("c", "0"),
    ]


def test_a_list_is_one_label_however_it_is_indented(run):
    records = [json.dumps({"doc_id": n, "tags": ["a", 1.0]}, indent=n) for n in (0, 2)]
    export = write("export.json", f"[{','.join(records)}]")
    report = run(observed=export, labels={"tag": "/tags"}, layers=write("base.yaml", "v: 1"))
    assert report.rows("documents", "labels.tag") == [('["a",1.0]',)] * 2


MERGED = [{"field": "/units", "key": "name", "merge": True}]
BASE = "{up: 1, ntp: {server: a, port: 1}, units: [{name: app, v: 1}, {name: a/b}]}"
STATE = {
    "up": 1,
    "ntp": {"server": "a", "port": 1},
    "units": [{"name": "app", "v": 1}, {"name": "a/b"}],
}


@pytest.mark.parametrize(
    ("patch", "paths"),
    [
        ("ntp: null", ["/ntp/port", "/ntp/server"]),
        ("ntp: {$patch: delete}", ["/ntp/port", "/ntp/server"]),
        ("ntp: {$patch: replace, server: a}", ["/ntp/port"]),
        ("units: [{name: a/b, $patch: delete}]", ["/units/a~1b/name"]),
        ("units: [{name: app, v: null}]", ["/units/app/v"]),
        ("units: [{name: app, $patch: replace}]", ["/units/app/v"]),
        ("units: [{$patch: replace}, {name: app, v: 1}]", ["/units/a~1b/name"]),
        ("units: [{name: gone, $patch: delete}]", []),
    ],
)
def test_what_a_layer_took_away_deviates_whatever_is_allowed(layered, patch, paths):
    intent(base=BASE, host_a=patch)
    devices = (device(name, STATE | {"ntp2": 1}) for name in "ab")
    report = layered(*devices, rules={"arrays": MERGED, "allow_unexpected": True})
    assert report.rows("leaves", "doc_id, path", "deviates") == [("a", path) for path in paths]


def test_a_later_layer_may_put_it_back_and_a_waiver_still_counts(layered):
    intent(base="{v: 1, w: 1}", role_web="{v: null, w: null}", host_a="v: {x: 1}")
    rules = {
        "allow_unexpected": True,
        "waivers": [{"fields": ["/w"], "until": "2026-04-01", "reason": "soon"}],
    }
    report = layered(device("a", {"v": {"x": 1, "y": 2}, "w": 1}, role="web"), rules=rules)
    assert (report.counts["conforming"], report.counts["waived"]) == (1, 1)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("dns: [{name: a, $patch: delete}]", "give it a key and merge: true"),
        ("units: [{$patch: delete}]", "lacks the key of its array"),
        ("ntp: {$patch: remove}", "is delete or replace"),
        ("$patch: delete", "cannot remove a whole target"),
    ],
)
def test_a_patch_that_cannot_be_followed_is_refused(layered, patch, message):
    intent(base=BASE, host_a=patch)
    with pytest.raises(UsageError, match=f"the layer intent/host/a.yaml: .*{message}"):
        layered(rules={"arrays": MERGED})
