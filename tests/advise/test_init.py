"""`twindiff init` prints a job that runs as it is, and finds what is wrong."""

import gzip
import io
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from pipeline.advise.init.sample import MAX_RECORDS
from tests.read.test_inventory import parquet
from tests.read.test_kubernetes import MANIFESTS, cluster
from tests.support import SAMPLES, lines, query, write, write_lines


def meters(count=30):
    """Each type has its own rating, and m4 is set wrongly."""
    return [
        {
            "meter_id": f"m{n}",
            "region": "NSE"[n % 3],
            "type": ["flat", "shop"][n % 2],
            "wifi_psk": f"S3CR-{n % 2}",
            "fuse": "13 A" if n == 4 else ["25 A", "63 A"][n % 2],
            "poles": [1, 3][n % 2],
            "kwh": 1000.5 + n,
        }
        for n in range(count)
    ]


def without_id(record):
    return {key: value for key, value in record.items() if key != "meter_id"}


def as_csv(records, separator=","):
    rows = [records[0], *(record.values() for record in records)]
    return "".join(separator.join(map(str, row)) + "\r\n" for row in rows)


@pytest.fixture
def drafted(cli):
    """Returns the job's keys, once it has run."""

    def init_and_run(*given, runs=True):
        outcome = cli("init", *given)
        assert outcome.code == 0, outcome.err
        assert "S3CR" not in outcome.out + outcome.err
        write("job.yaml", outcome.out)
        if runs:
            night = cli("run", "--job", "job.yaml")
            assert night.code == 0, outcome.out + night.err
        return YAML(typ="safe").load(outcome.out)

    return init_and_run


def drift():
    return query("SELECT doc_id, path FROM open_drift")


KEYED = {one["meter_id"]: without_id(one) for one in meters()}
EXPORTS = {
    "lines.jsonl": lines(meters()),
    "lines.gz": gzip.compress(lines(meters())),
    "array.json": json.dumps(meters(), indent=2),
    "array.jsonl": json.dumps(meters()),
    "download": json.dumps({"id": "request-1", "data": {"meta": {}, "items": meters()}}, indent=1),
    "pages.jsonl": lines({"page": n, "meters": meters()[n::3]} for n in range(3)),
    "keyed.json": json.dumps(KEYED),
    "keyed.yaml": "hosts:\n" + "".join(f"  {k}: {json.dumps(v)}\n" for k, v in KEYED.items()),
    "documents.yml": "".join(f"---\n{json.dumps(one)}\n" for one in meters()),
    "sheet.csv": f"\ufeffMeters, May\r\n\r\n{as_csv(meters(), ';').replace('.', ',')}Total;;9",
    "sheet.txt": "#TYPE Meter\n" + as_csv(meters(), "\t"),
    "part-0000": parquet(meters()),
    "a job: #1 'é'.json": json.dumps(meters()),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_with_no_targets(drafted, name):
    job = drafted(write(name, EXPORTS[name]))
    assert (job["observed"], job["out"], job["peers_by"]) == (name, "report", "type")
    assert job["labels"] == {"type": "/type", "region": "/region"}
    assert drift() == [("m4", "/fuse")]


@pytest.mark.parametrize(
    ("name", "given"),
    [("{}.json", "in"), ("{}.yaml", "in"), ("{}", "in"), ("{}.json", "in/{id}.json")],
)
def test_a_file_for_each_device(drafted, name, given):
    for key, one in KEYED.items():
        ports = [{"name": f"eth{n}", "speed": "1 Gbit/s", "duplex": "full"} for n in range(9)]
        write(f"in/{name.format(key)}", json.dumps(one | {"ports": ports}))
    drafted(given)
    assert drift() == [("m4", "/fuse")]


def test_standard_input(drafted, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(as_csv(meters()).encode())))
    job = drafted("-", runs=False)
    assert (job["observed"], job["format"], job["id_at"]) == ("-", "csv", "/meter_id")


NOT_DEVICES = ("fleet.csv", "rules.yaml", "flat.yaml", "generate.py")
SAMPLE_EXPORTS = sorted(
    str(path.relative_to(SAMPLES))
    for path in [*SAMPLES.glob("**/*.*"), SAMPLES / "nights"]
    if path.name not in NOT_DEVICES and not {"intent", "__pycache__"} & set(path.parts)
)


@pytest.mark.parametrize("name", SAMPLE_EXPORTS)
def test_the_job_for_each_sample_runs(drafted, name):
    drafted(SAMPLES / name)
    ((documents, rejects),) = query("SELECT documents, rejects FROM runs")
    assert rejects <= 1 <= documents


@pytest.mark.parametrize(
    ("export", "targets", "keys"),
    [
        (
            "feeds/telemetry.jsonl",
            "feeds/desired.parquet",
            {"latest_by": "/at", "observed_at": "/state"},
        ),
        (
            "feeds/telemetry.jsonl",
            "feeds/golden.jsonl",
            {"target_key": "/model", "target_id_at": "/model"},
        ),
        (
            "nights/2026-03-01.jsonl",
            "targets.jsonl",
            {"target_at": "/target", "observed_at": "/observed"},
        ),
        ("chargers/export", "chargers/intent/base.yaml", {"layers": "s/chargers/intent/base.yaml"}),
        (
            "chargers/export",
            "chargers/intent",
            {
                "layers": [
                    f"s/chargers/intent/{one}.yaml"
                    for one in ("base", "model/{model}", "host/{id}")
                ]
            },
        ),
    ],
)
def test_with_targets(drafted, export, targets, keys):
    Path("s").symlink_to(SAMPLES)
    assert drafted(f"s/{export}", f"s/{targets}").items() >= keys.items()


def test_a_flat_sheet_against_nested_targets_with_another_id(drafted):
    write("have.csv", "Tag;pump.bar\np1;4,0\np2;5,5\n")
    write_lines("want.jsonl", [{"name": one, "pump": {"bar": 4}} for one in ("p2", "p1")])
    drafted("have.csv", "want.jsonl")
    assert drift() == [("p2", "/pump/bar")]


def test_an_inventory_of_ansible(drafted):
    files = {
        "group_vars/all/vars.yml": "v: 1",
        "group_vars/web/a.yml": "v: 2",
        "host_vars/h0.yml": "v: 3",
    }
    for name, text in (files | {"hosts.ini": "[web]\nh0\n"}).items():
        write(f"inv/{name}", text)
    hosts = [{"hostname": f"h{n}", "groups": ["web"][: n % 2], "v": 2} for n in range(3)]
    job = drafted(write_lines("a.jsonl", hosts), "inv")
    assert job["layers"] == [
        f"inv/{one}.yml" for one in ("group_vars/all", "group_vars/{groups}", "host_vars/{id}")
    ]
    assert query("SELECT doc_id, target_value FROM deviations WHERE path = '/v'") == [
        ("h0", "3"),
        ("h2", "1"),
    ]


def test_targets_that_are_keyed_by_model(drafted):
    devices = [{"id": n, "model": "AB"[n % 2], "mtu": 1500} for n in range(4)]
    drafted(write_lines("a.jsonl", devices), write("t.yaml", "A: {mtu: 1500}\nB: {mtu: 9000}"))
    assert drift() == [("1", "/mtu"), ("3", "/mtu")]


def test_ids_that_differ_in_case_are_not_taken_to_meet(drafted):
    feeds = (
        write_lines(f"{n}.jsonl", [{"id": one + x, "v": 1} for x in "12"])
        for n, one in enumerate("aA")
    )
    drafted(*feeds, runs=False)
    assert "letter case" in Path("job.yaml").read_text().replace("\n# ", " ")


def test_a_device_that_did_not_answer_decides_no_grouping(drafted):
    facts = [
        {"id": n, "kernel": "old" if n < 2 else "new", **dict.fromkeys("abcdefgh", 1)}
        for n in range(30)
    ]
    assert drafted(write_lines("a.jsonl", [*facts, {"id": 30, "unreachable": True}]))["peers"]


def test_manifests_and_a_cluster(drafted):
    write("live.json", json.dumps({"items": cluster(), "kind": "List"}))
    write("deploy/all.yaml", MANIFESTS)
    job = drafted("live.json", "deploy")
    assert job == {
        "observed": "live.json",
        "preset": "kubernetes",
        "target": "deploy",
        "out": "report",
    }
    assert query("SELECT conforming FROM runs") == [(4,)]


SIDES = {"desired": {"v": 1}, "reported": {"v": 1}}
TIMES = [f"2026-03-01T0{hour}:00:00Z" for hour in range(3)]


@pytest.mark.parametrize(
    ("records", "keys"),
    [
        ([{"name": "pump", "sn": n, **SIDES} for n in range(9)], {"id_at": "/sn"}),
        (
            [{"device": {"hostname": f"h{n}"}, **SIDES} for n in range(3)],
            {"id_at": "/device/hostname"},
        ),
        ([{"Kennung": f"k{n}", **SIDES} for n in range(3)], {"id_at": "/Kennung"}),
        (
            [{"host": "h", "name": f"vm{n}", "at": at, **SIDES} for n, at in enumerate(TIMES)],
            {"id_at": "/name", "latest_by": None},
        ),
        (
            [{"id": n, "device_id": f"d{n % 2}", "ts": 100 + n, **SIDES} for n in range(6)],
            {"id_at": "/device_id", "latest_by": "/ts"},
        ),
        (
            [
                {"host": f"h{n}", "query": q, q: 1, "at": at, **SIDES}
                for n in range(3)
                for q, at in zip("ab", TIMES, strict=False)
            ],
            {"id_at": ["/host", "/query"], "latest_by": None},
        ),
        (
            [{"asset": "a", "state": {"wanted": {"v": 1}, "actual": {"v": 1}}}],
            {"target_at": "/state/wanted", "observed_at": "/state/actual", "id_at": "/asset"},
        ),
        (
            [{"serial": one, "state": SIDES} for one in "ab"],
            {"preset": "aws-shadow", "id_at": "/serial"},
        ),
        (
            [{"value": [{"deviceId": "a", "properties": SIDES}]}],
            {"preset": "azure-twin", "records_at": "/value"},
        ),
        ([{"id": "a", "desired__v": 1, "reported__v": 1}], {"nest": "__", "target_at": "/desired"}),
        (
            [{"id": "a", "desired_state": '{"v": 1}', "actual": '{"v": 1}'}],
            {"target_at": "/desired_state"},
        ),
        (
            [
                {"name": name, "hostIdentifier": f"h{n}", "unixTime": 10 * turn + n, **SIDES}
                for turn in (1, 2)
                for n in range(4)
                for name in "ab"
            ],
            {"id_at": ["/hostIdentifier", "/name"], "latest_by": "/unixTime"},
        ),
        (
            [
                {"_id": f"x{n}", "host": {"name": "h"}, "@timestamp": at, **SIDES}
                for n, at in enumerate(TIMES)
            ],
            {"id_at": "/host/name", "latest_by": "/@timestamp"},
        ),
        (
            [{"plays": [{"tasks": [{"hosts": {"a": SIDES, "b": SIDES}}]}]}],
            {"records_at": "/plays/0/tasks/0/hosts"},
        ),
        ([{"token": f"S3CR{n}", **SIDES} for n in range(3)], {"id_at": None}),
    ],
    ids=range(15),
)
def test_the_id_and_the_sides(drafted, records, keys):
    job = drafted(write_lines("a.jsonl", records))
    assert {key: job.get(key) for key in keys} == keys
    assert query("SELECT rejects, documents = conforming FROM runs") == [(0, True)]


def test_a_setting_that_has_drifted_makes_no_groups(drafted):
    records = [{"id": n, "tls": "off" if n < 8 else "on", "port": 1} for n in range(80)]
    assert drafted(write_lines("a.jsonl", records))["peers"] is True
    assert len(drift()) == 8


def test_nor_does_one_that_has_drifted_within_a_model(drafted):
    modes = ["eco"] * 15 + ["auto"] * 85 + ["boost"] * 100
    records = [
        {"id": n, "mode": mode, "model": "AB"[n // 100], "kw": n // 100}
        for n, mode in enumerate(modes)
    ]
    assert drafted(write_lines("a.jsonl", records))["peers_by"] == "model"
    assert len(drift()) == 15


def test_a_large_export_that_is_sorted_is_sampled_all_over(drafted):
    records = sorted(meters(3 * MAX_RECORDS), key=lambda one: one["type"])
    file = write_lines("a.jsonl", [one | {"pad": "x" * 300} for one in records])
    assert drafted(file, runs=False)["peers_by"] == "type"
    assert "from a sample of" in Path("job.yaml").read_text()


def test_what_it_cannot_decide_is_a_comment(drafted):
    job = drafted(write_lines("a.jsonl", [{"load": n / 7} for n in range(9)]), runs=False)
    assert job == {"observed": "a.jsonl", "out": "report"}
    assert Path("job.yaml").read_text().count("# Could not decide") == 2


def test_names_stay_text(drafted):
    name = "site\nout: /x #\x1b"
    records = [{"id": n, name: "ab"[n % 2], "a\nb: [": "cd"[n % 2], "v": n % 2} for n in range(20)]
    job = drafted(write_lines("a.jsonl", records))
    assert (job["out"], list(job["labels"].values())) == ("report", ["/site\nout: ~1x #\x1b"])
    assert "\x1b" not in Path("job.yaml").read_text()


def database():
    with closing(sqlite3.connect("made")) as db:
        db.execute("CREATE TABLE twins (doc_id)")
    return Path("made").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.db", database, "looks like a SQLite database"),
        ("a.xlsx", lambda: b"PK\x03\x04", 'save the sheet as "CSV UTF-8"'),
        ("a.json", lambda: json.dumps(meters()).encode("utf-16"), "looks like UTF-16"),
        ("a.csv", lambda: "id,site\na,Zürich".encode("cp1252"), "CSV UTF-8"),
        ("a.jsonl", lambda: gzip.compress(lines(meters())), "looks like gzip"),
        ("a.jsonl", lambda: lines(meters()).replace(b"\n", b"\r"), "CR alone"),
        ("a.json", lambda: as_csv(meters()), "looks like csv: end its name with .csv"),
        ("a.csv", lambda: "m1,S3CR,on\nm2,x,off\n", "seems to have no header"),
        ("a.txt", lambda: "Dear all\n", "is no JSON, YAML, CSV or Parquet"),
        ("a.json", lambda: "", "found no record"),
        ("a.json", lambda: '{"kind": "List", "items": []}', "found no record"),
    ],
    ids=range(11),
)
def test_a_file_that_no_job_could_read_is_named_for_what_it_is(cli, name, content, message):
    outcome = cli("init", write(name, content()))
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert "S3CR" not in outcome.err
