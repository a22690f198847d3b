"""One fleet gives one report, however its files were saved."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import SAMPLES, fleet, lines, pair, write, write_lines

FLEET = [
    pair("é", {"name": '東京 [1], "{', "v": [1.5, None]}, {"name": "東京\\", "v": [1.5]}),
    pair(2, {"v": {}}, {"v": {}, "w": float("nan")}),
    {"doc_id": "bad", "target": {}},
]
TEXT = lines(FLEET)
ARRAY = json.dumps(FLEET, indent=2).encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


FORMS = {
    "a.ndjson": TEXT.removesuffix(b"\n"),
    "windows.jsonl": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n \r\n"),
    "catenated.jsonl": b"".join(b"\xef\xbb\xbf" + lines([record]) for record in FLEET),
    "escaped.jsonl": lines(json.dumps(record, sort_keys=True) for record in FLEET),
    "night [1] of 2.JSONL": TEXT,
    "no-extension": TEXT,
    "members.jsonl.GZ": gzip.compress(TEXT[:40]) + gzip.compress(TEXT[40:]),
    "a.jsonl.zst": zstd(TEXT),
    "array.Json": b"\xef\xbb\xbf\r\n" + ARRAY.replace(b"\n", b"\r\n"),
    "array.json.gz": gzip.compress(json.dumps(FLEET).encode()),
    "spark.json": TEXT,
    "firehose.json": TEXT.replace(b"\n", b""),
    "some-line-breaks.json": TEXT.replace(b"\n", b"\r\n", 1).replace(b"}\n{", b"}{"),
    "jq.json": lines(json.dumps(record, indent=2) for record in FLEET),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_a_file(run, name):
    assert run(inputs=write(name, FORMS[name])).tables() == run(FLEET, day=2).tables()


def test_the_samples_agree_in_both_formats(run):
    as_jsonl = run(inputs=SAMPLES / "fleet.jsonl", rules=SAMPLES / "rules.yaml")
    as_parquet = run(inputs=SAMPLES / "fleet.parquet", rules=SAMPLES / "rules.yaml", day=2)
    assert as_jsonl.tables() == as_parquet.tables()
    assert len(as_jsonl.rows("leaves", "DISTINCT status")) == 5
    assert as_jsonl.rejects() == [(33, "pump-34", "invalid_record")]


def test_a_folder_of_thousands_of_one_record_files(run):
    for record in fleet(2000):
        write(
            f"in [a]/{record['doc_id'][-1]}/{record['doc_id']}.json", json.dumps(record, indent=1)
        )
    write("in [a]/broken.json", '{\n"doc_id": ')
    for name in ("_SUCCESS", ".hidden.json", "_temporary/a.json", "notes.md"):
        write(f"in [a]/{name}", "x")
    report = run(inputs="in [a]")
    assert report.counts["documents"] == 2000
    assert report.rows("rejects", "source, reason") == [("in [a]/broken.json", "invalid_json")]
    assert [warning.partition(";")[0] for warning in report.warnings] == [
        "files were passed over for their extension: in [a]/notes.md",
        "names that start with _ or . were passed over: in [a]/.hidden.json",
    ]
    assert run(inputs="in [a]/[12]/*.json", day=2).counts["documents"] == 400
    assert run(inputs="in [a]/**/d19??.json", day=3).counts["documents"] == 100


def test_a_report_and_rules_inside_the_input_folder_are_not_input(run):
    write_lines("fleet.jsonl", fleet(2))
    for _ in range(2):
        assert run(inputs=".", rules=write("fleet.json", "{}")).counts["records"] == 2


def test_files_with_no_records_are_named(run):
    report = run(
        inputs=[write_lines("a.jsonl", fleet(1)), write("b.json", ""), write("c.json", "[ ]")]
    )
    assert report.warnings == ["files hold no records: b.json, c.json"]


def test_a_name_that_is_not_utf8(run):
    write_lines(os.fsdecode(b"in/caf\xe9.jsonl"), [{"target": {"v": 1}, "observed": {}}])
    assert run(inputs="in").rows("documents", "doc_id") == [("caf\\xe9.jsonl:1",)]


def test_hive_partitions_are_columns(run):
    rows = [
        record | {"site": site} for record, site in zip(fleet(2), ["São Paulo", None], strict=True)
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "lake", partition_cols=["site"])
    report = run(inputs="lake", labels={"site": "/site"})
    assert report.rows("documents", "doc_id, labels") == [("d0", {"site": "São Paulo"}), ("d1", {})]


@pytest.mark.parametrize(
    ("format_", "group"), [("jsonl", 400), ("parquet", 400), ("parquet", 5000)]
)
def test_slices_of_one_file_lose_nothing_and_keep_their_numbers(run, format_, group):
    records = [
        {"target": {"v": os.urandom(number % 700).hex()}, "observed": {}} for number in range(5000)
    ]
    records = [record | {"observed": "{}"} for record in records]
    records[10]["target"] = records[4990]["target"] = None
    write_lines("f.jsonl", records)
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), "f.parquet", row_group_size=group)
    report = run(inputs=f"f.{format_}", workers=2)
    assert len([name for name in report.manifest["files"] if name.startswith("leaves")]) >= 2
    assert report.rejects() == [(11, None, "invalid_record"), (4991, None, "invalid_record")]
    expected = [
        (f"f.{format_}:{n}", r["target"]["v"]) for n, r in enumerate(records, 1) if r["target"]
    ]
    assert report.rows("leaves", "doc_id, target_value") == sorted(expected)


def parquet_bytes():
    stream = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(fleet(100)), stream)
    return stream.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(TEXT * 50)[:-4]),
        ("a.jsonl.gz", b""),
        ("a.jsonl.zst", zstd(TEXT * 50)[:-4]),
        ("a.parquet", parquet_bytes()[:-9]),
        ("a.parquet", b""),
        ("a.json", ARRAY[:-2]),
        ("late.jsonl", None),
        ("late-*.jsonl", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_is_late_or_cut_short_fails_the_run(run, name, content):
    earlier = run(FLEET)
    if content is not None:
        write(name, content)
    with pytest.raises(pipeline.TransientError, match=name.replace("*", r"\*")):
        run(inputs=["fleet.jsonl", name])
    assert json.loads((earlier.folder / "manifest.json").read_text()) == earlier.manifest
