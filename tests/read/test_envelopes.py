"""`--records-at`, YAML documents, and ids of several parts."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.read.files.formats.json import NO_RECORDS_LINE, to_json_lines
from pipeline.read.layout import Envelope
from tests.support import fleet, lines, pair, query, write, write_lines

RECORDS = [
    pair("a", {"v": 1}, {"v": 1}),
    pair("b", {"s": '}],"'}, {"s": "é"}),
    pair(7, {"v": 1}, {}),
]
KEYED = {str(one["doc_id"]): {k: v for k, v in one.items() if k != "doc_id"} for one in RECORDS}
DECOYS = {"note": '"value": [', "links": {"value": [{"doc_id": "decoy"}]}, "list": ["value", {}]}


def as_yaml(records, indent=""):
    return "".join(f"{indent}- {json.dumps(one)}\n" for one in records)


WRAPPED = {
    "graph.json": (json.dumps({**DECOYS, "value": RECORDS, "after": DECOYS}), "/value"),
    "windows.json": (
        "\ufeff" + json.dumps({"value": RECORDS}, indent="\t").replace("\n", "\r\n"),
        "/value",
    ),
    "escaped.json": (json.dumps({"a/é": {"": RECORDS}}), "/a~1é/"),
    "indexed.json": (json.dumps([{"r": []}, {"r": RECORDS}]), "/1/r"),
    "pages.jsonl": (lines([{"r": RECORDS[:1]}, {"r": []}, {"r": RECORDS[1:]}]), "/r"),
    "gathered.json": (json.dumps([{"r": RECORDS[:2]}, {"r": RECORDS[2:]}]), "/r"),
    "packed.json.gz": (gzip.compress(json.dumps({"d": {"r": RECORDS}}).encode()), "/d/r"),
    "no-extension": (json.dumps({"r": RECORDS}, indent=1), "/r"),
    "keyed.json": (json.dumps(KEYED, indent=2), ""),
    "hostvars.json": (json.dumps({"all": [], "_meta": {"hosts": KEYED}}), "/_meta/hosts"),
    "a-host-a-line.jsonl": (lines({key: one} for key, one in KEYED.items()), ""),
    "list.yaml": (f"count: 3\nitems:\n{as_yaml(RECORDS)}next: null\n", "/items"),
    "pages.yml": (f"r:\n{as_yaml(RECORDS[:1])}---\nr:\n{as_yaml(RECORDS[1:], '  ')}---\n", "/r"),
    "keyed.yaml": ("".join(f"{key}: {json.dumps(one)}\n" for key, one in KEYED.items()), ""),
    "documents.yaml": ("".join(f"---\n{json.dumps(one)}\n" for one in RECORDS) + "---\n", None),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_records_are_those_of_their_jsonl(run, name):
    content, pointer = WRAPPED[name]
    report = run(inputs=write(name, content), records_at=pointer)
    assert report.warnings == []
    assert report.tables() == run(RECORDS, day=2).tables()


VALUES = st.recursive(
    st.none() | st.integers() | st.text('r"\\[]{},: '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from('r"]'), inner),
    max_leaves=12,
)


@given(before=VALUES, records=st.lists(VALUES), after=VALUES, size=st.integers(1, 30))
def test_blocks_may_end_anywhere(before, records, after, size):
    text = json.dumps({"a": before, "d": {"b": after, "r": records}, "z": after}, indent=1).encode()
    blocks = (text[start : start + size] for start in range(0, 2 * len(text), size))
    found = b"".join(to_json_lines(blocks, Envelope(("d", "r"))))
    assert [json.loads(line) for line in found.split(b"\n") if line.strip()] == records
    assert b"".join(to_json_lines(iter([text]), Envelope(("d", "x")))) == NO_RECORDS_LINE


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_numbers_stay_as_written(run, name):
    text = (
        '{"r": [{"doc_id": 1, "target": {"v": 4.10}, "observed": {"v": 12345678901234567890.0}}]}'
    )
    report = run(inputs=write(name, text), records_at="/r")
    assert report.rows("leaves", "target_value, observed_value") == [
        ("4.10", "12345678901234567890.0")
    ]


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_only_a_record_is_held_to_the_limit(run, name):
    sizes = {"a": 9, "huge": 17, "b": 9}
    hosts = {
        key: {"target": {"v": 1}, "observed": {"v": 1}, "pad": "x" * (size << 20)}
        for key, size in sizes.items()
    }
    report = run(inputs=write(name, json.dumps({"hosts": hosts})), records_at="/hosts")
    assert report.rows("documents", "doc_id", "conforms") == [("a",), ("b",)]
    assert report.rejects() == [(2, "huge", "too_large")]


def test_a_large_yaml_file_that_is_cut_short_may_be_retried(run):
    packed = gzip.compress(
        as_yaml([{"doc_id": n, "pad": "x" * (6 << 20)} for n in range(6)]).encode()
    )
    with pytest.raises(pipeline.TransientError, match=r"cannot read a\.yaml\.gz"):
        run(inputs=write("a.yaml.gz", packed[: -len(packed) // 8]))


def test_aliases_cannot_swell_a_file_without_end(run):
    text = f"base: &b {{pad: {'x' * 1_000_000}}}\nr:\n" + "- *b\n" * 10_000
    with pytest.raises(pipeline.UsageError, match="aliases make it over 100 times as large"):
        run(inputs=write("a.yaml", text), records_at="/r")


def test_a_bad_member_is_a_reject_under_its_key(run):
    text = json.dumps(KEYED)[:-1] + ', "down": "Minion did not return", "a": {"target": {}}}'
    report = run(inputs=write("a.json", text), records_at="")
    assert report.rows("rejects", "doc_id, reason") == [
        ("a", "duplicate_id"),
        ("a", "invalid_record"),
        ("down", "invalid_record"),
    ]


def test_an_id_that_is_pointed_at_beats_the_key(run):
    rows = {"0": {"sn": "x", **KEYED["a"]}, "1": {"sn": "y", **KEYED["a"]}}
    report = run(inputs=write("a.json", json.dumps(rows)), records_at="", id_at="/sn")
    assert report.rows("documents", "doc_id") == [("x",), ("y",)]


@pytest.mark.parametrize("name", ["2.json", "2.yaml"])
def test_a_page_that_is_an_error_is_a_reject_and_no_device(run, name):
    write("1.json", json.dumps({"r": RECORDS}))
    write(name, json.dumps({"error": "S3CR", **pair("request-1", {"v": 1}, {"v": 1})}))
    report = run(inputs=["1.json", name], records_at="/r")
    assert report.rows("rejects", "source, message") == [
        (name, "the value has no array or object at --records-at")
    ]


@pytest.mark.parametrize("lost", [1, 2, 40])
def test_an_envelope_that_is_cut_short_fails_the_run(run, lost):
    with pytest.raises(pipeline.TransientError, match="cut short"):
        run(inputs=write("a.json", json.dumps({"r": RECORDS})[:-lost]), records_at="/r")


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_pointer_that_finds_no_records_names_init(cli, name):
    file = write(name, json.dumps({"r": RECORDS}))
    outcome = cli("run", file, "--records-at", "/x", "--out", "report")
    assert outcome.code == 2
    assert "--records-at" in outcome.err
    assert "twindiff init" in outcome.err


@pytest.mark.parametrize(
    ("pointer", "wrapped"),
    [
        ("/r", {"r": [{"doc_id": "a", "cfg": {"v": 2}, "net": {}}]}),
        ("", {"a": {"cfg": {"v": 2}, "net": {}}}),
    ],
)
@pytest.mark.parametrize("sides", [("target", "observed"), ("observed", "target")])
def test_it_applies_to_the_feeds_that_have_it(run, pointer, wrapped, sides):
    plain = write_lines("plain.jsonl", [{"doc_id": "a", "cfg": {"v": 1}, "net": {}}])
    feeds = dict(zip(sides, (plain, write("wrapped.json", json.dumps(wrapped))), strict=True))
    report = run(**feeds, records_at=pointer)
    assert report.rows("leaves", "doc_id, path", "deviates") == [("a", "/cfg/v")]
    assert report.rejects() == []


def test_two_yaml_documents_that_lost_their_dashes_fail_the_run(run):
    text = "doc_id: a\ntarget: {v: 1}\n---\ndoc_id: b\ntarget: {v: 1}\ndoc_id: c\n"
    with pytest.raises(pipeline.UsageError, match=r"apart: .*duplicate key \(line 6\)"):
        run(inputs=write("a.yaml", text))


def test_a_yaml_document_that_needs_a_version_costs_only_itself(run):
    documents = [json.dumps(RECORDS[0]), "target: {mode: 0640, more: [1]}", json.dumps(RECORDS[1])]
    report = run(inputs=write("a.yaml", "\n---\n".join(documents)))
    assert (report.counts["documents"], report.rejects()) == (2, [(2, None, "invalid_record")])


def test_an_id_of_several_parts(cli):
    sides = {"target": {"v": 1}, "observed": {"v": 1}}
    names = [
        {"ns": "a", "n": 1},
        {"ns": "b", "n": 1},
        {"n": 1},
        {"ns": "c", "n": None},
        {},
        {"n": 0.5},
    ]
    file = write_lines("a.jsonl", [name | sides for name in names])
    assert cli("run", file, "--id-at", "/ns", "--id-at", "/n", "--out", "report").code == 0
    assert query("SELECT doc_id FROM documents") == [("/1",), ("a/1",), ("b/1",), ("c/",)]
    assert query("SELECT record FROM rejects") == [(5,), (6,)]


def test_each_part_leaves_the_document_and_none_may_be_secret(run):
    feeds = {
        side: write_lines(f"{side}.jsonl", [{"host": "h", "disk": 0, "token": "t", "v": 1}])
        for side in ("target", "observed")
    }
    assert run(**feeds, id_at=["/host", "/disk"]).rows("leaves", "doc_id, path") == [
        ("h/0", "/token"),
        ("h/0", "/v"),
    ]
    with pytest.raises(pipeline.UsageError, match="the id at /token is named like a secret"):
        run(**feeds, id_at=["/host", "/token"])


@pytest.mark.parametrize(
    "arguments",
    [
        "run a.jsonl --out report --target-at /a --target-at=/b",
        "run a.jsonl --out other --out report",
        "check report --run-date latest --max-absent 1 --max-absent 2",
    ],
)
def test_an_option_that_takes_one_value_is_not_given_twice(cli, arguments):
    write_lines("a.jsonl", fleet(1))
    outcome = cli(*arguments.split())
    assert outcome.code == 2
    assert "is given twice, and takes one value" in outcome.err
