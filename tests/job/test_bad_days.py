"""Small versions of the inputs in `tests/bench/bad_days.py`."""

import gzip

from pipeline.engine.explode import table
from tests.support import fleet, lines, pair, write

GOOD = pair("good", {"v": 1}, {"v": 1})


def test_a_line_that_swells_far_past_the_limit(run):
    content = gzip.compress(
        b'{"v": "' + b"0" * (64 << 20) + b'"}' + b"\n" * 1_000_000 + lines([GOOD, "{"]), 1
    )
    assert run(inputs=write("f.jsonl.gz", content)).rejects() == [
        (1, None, "too_large"),
        (1_000_002, None, "invalid_json"),
    ]


def test_a_long_key_above_many_leaves(run, monkeypatch):
    monkeypatch.setattr(table, "BATCH_PATH_BYTES", 500_000)
    monkeypatch.setattr(table, "PAIR_PATH_BYTES", 1_000_000)
    sizes = {"a": 100, "b": 100, "c": 900, "d": 100}
    report = run([pair(name, {name * 4000: [0] * size}, {}) for name, size in sizes.items()])
    assert report.rejects() == [(3, "c", "too_large")]
    assert report.rows("documents", "doc_id, missing_in_observed") == [
        (name, 100) for name in "abd"
    ]


def test_a_name_that_no_path_could_hold(run):
    record = '{"doc_id": "x", "target": {"a": [1e999999999]}, "observed": {}}'
    rules = {"arrays": [{"field": "/a", "unordered": True}]}
    assert run([GOOD, record], rules=rules).rejects() == [(2, "x", "too_large")]


def test_nesting_just_short_of_what_the_parser_can_follow(run):
    def record(depth):
        return (
            f'{{"doc_id": {depth}, "a": {{"target": ' + '{"a":' * depth + "NaN" + "}" * (depth + 2)
        )

    good = {"doc_id": "good", "a": {"target": {"v": 1}}}
    report = run([good, *map(record, range(850, 1000))], target_at="/a/target", observed_at="/a")
    assert (report.counts["documents"], report.counts["rejects"]) == (1, 150)


def test_one_pair_with_very_many_leaves(run):
    report = run(
        [pair("d", {"v": [0] * 50_000}, {"v": [0] * 49_999 + [1]})], rules={"max_fields": 1_000_000}
    )
    assert report.rows("leaves", "path", "deviates") == [("/v/49999",)]
    assert report.rows("paths", "count(*)") == [(50_000,)]


def test_every_id_the_same(run):
    report = run([GOOD] * 30_000)
    assert (report.counts["documents"], report.counts["superseded"]) == (1, 29_999)
    report = run([*[GOOD] * 30_000, GOOD | {"observed": {"v": -1}}, GOOD | {"doc_id": "other"}])
    assert report.manifest["rejects_by_reason"] == {"duplicate_id": 30_001}


def test_fields_that_never_repeat_do_not_swell_the_warning(run):
    (warning,) = run([record | {f"x{n}": 1} for n, record in enumerate(fleet(5000))]).warnings
    assert warning.endswith("x19 and more")
