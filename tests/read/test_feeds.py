"""Two feeds, golden targets, and the latest of several readings."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.read.layout import rank_of
from pipeline.read.pairing import shards
from tests.bench.make_fleet import observed_state, target_state
from tests.support import pair, write_lines


@pytest.fixture
def run_feeds(run):
    def run_them(targets, observed, **settings):
        return run(
            target=write_lines("t.jsonl", targets),
            observed=write_lines("o.jsonl", observed),
            **settings,
        )

    return run_them


def figures(report, feed):
    return {name: count for name, count in report.manifest["feeds"][feed].items() if count}


def test_pairs_shuffled_feeds_and_parquet_give_the_same_tables(run, run_feeds, monkeypatch):
    monkeypatch.setattr(shards, "TARGET_BYTES", 300_000)
    rng = random.Random(1)
    targets = [target_state(rng, number, ragged=True) for number in range(2500)]
    pairs = [
        pair(n, target, observed_state(rng, target, ragged=True))
        for n, target in enumerate(targets)
    ]
    rules, sides = {"default_tolerance_ratio": 0.01}, ("target", "observed")
    expected = run(pairs, rules=rules).tables()
    feeds = [
        [p[side] | {"doc_id": p["doc_id"]} for p in rng.sample(pairs, len(pairs))] for side in sides
    ]
    assert run_feeds(*feeds, rules=rules, workers=2).tables() == expected
    as_text = [p | {side: json.dumps(p[side]) for side in sides} for p in pairs]
    pq.write_table(pa.Table.from_pylist(as_text), "f.parquet")
    assert run(inputs="f.parquet", rules=rules).tables() == expected
    assert (
        run(target="f.parquet", target_at="/target", observed="o.jsonl", rules=rules).tables()
        == expected
    )


def test_every_record_of_each_feed_is_accounted_for(run_feeds):
    targets = [
        {"doc_id": name, "doc": {"v": 1}}
        for name in ("both", "both", "silent", "bad there", "huge")
    ]
    observed = [{"doc_id": name, "doc": {"v": 1}} for name in ("stray", "bad here", "both")]
    report = run_feeds(
        [*targets, {"doc_id": "bad here"}, "{"],
        [*observed, {"doc_id": "bad there"}, {"doc_id": "huge", "doc": {"v": [1, 2]}}],
        target_at="/doc",
        observed_at="/doc",
        rules={"max_fields": 2},
    )
    assert report.statuses() == [
        ("both", "/v", "in_tolerance"),
        ("silent", "/v", "missing_in_observed"),
        ("stray", "/v", "unexpected_in_observed"),
    ]
    assert figures(report, "target") == {
        "records": 7,
        "compared": 2,
        "rejects": 2,
        "superseded": 1,
        "other_side_rejected": 2,
    }
    assert figures(report, "observed") == {
        "records": 5,
        "compared": 2,
        "rejects": 2,
        "other_side_rejected": 1,
    }


def test_a_record_is_its_document_less_its_bookkeeping(run_feeds):
    target = {"device": {"id": "d"}, "site": "Oslo", "model": "a", "max_fields": 1}
    observed = {"device": {"id": "d"}, "meta": {"at": 5, "seq": 1}, "model": "b", "max_fields": 1}
    labels = {"site": "/site", "model": "/model"}
    report = run_feeds(
        [target], [observed], id_at="/device/id", latest_by="/meta/at", labels=labels
    )
    assert report.rows("leaves", "path") == [
        ("/max_fields",),
        ("/meta/seq",),
        ("/model",),
        ("/site",),
    ]
    assert report.rows("documents", "labels") == [({"model": "b", "site": "Oslo"},)]


def test_golden_targets(run_feeds):
    golden = [{"doc_id": 1, "v": 1}, {"doc_id": "2", "v": 2}, {"doc_id": "spare", "v": 3}]
    models = {"a": "1", "b": 1, "c": 2, "d": "new", "e": None}
    observed = [{"doc_id": name, "model": model, "v": 1} for name, model in models.items()]
    report = run_feeds(golden, observed, target_key="/model")
    assert report.rows("documents", "doc_id, conforms") == [("a", True), ("b", True), ("c", False)]
    assert report.rejects() == [(4, "d", "unknown_target"), (5, "e", "unknown_target")]
    assert report.warnings == ["golden targets that no observed record uses (1): spare"]
    assert figures(report, "target") == {"records": 3, "compared": 2, "unused": 1}


def test_feeds_with_no_id_in_common_get_a_warning(run_feeds):
    (warning,) = run_feeds([{"doc_id": "A", "v": 1}], [{"doc_id": "a", "v": 1}]).warnings
    assert warning.startswith("no id stands in both feeds")


def readings(doc_id, *times):
    return [
        pair(doc_id, {"v": 0}, {"v": n}) | ({} if at is None else {"at": at})
        for n, at in enumerate(times)
    ]


def test_the_latest_record_counts(run):
    records = [
        *readings("nanoseconds", 1700000000000000001, 1700000000000000002, 1700000000000000000),
        *readings("zones", "2026-03-01T12:00:00+02:00", "2026-03-01T11:00:00Z", None),
        *readings("tie", 1, 2.0, 2),
        *readings("no time", None, None),
        *readings("mixed", 1, "2026-03-01"),
        *readings("garbled", "yesterday", 5),
    ]
    report = run(records, latest_by="/at")
    winners = [
        ("garbled", "1"),
        ("nanoseconds", "1"),
        ("zones", "1"),
    ]
    assert report.rows("leaves", "doc_id, observed_value") == winners
    assert report.rejects() == [
        (8, "tie", "duplicate_id"),
        (9, "tie", "duplicate_id"),
        (10, "no time", "duplicate_id"),
        (11, "no time", "duplicate_id"),
        (12, "mixed", "invalid_record"),
        (13, "mixed", "invalid_record"),
        (14, "garbled", "invalid_record"),
    ]
    assert report.counts["superseded"] == 5


def test_a_dead_device_does_not_pass_on_an_old_reading(run_feeds):
    times = [
        ("live", "2026-03-01T00:00:00Z"),
        ("dead", "2026-02-27"),
        ("dead", "2026-02-28"),
        ("mute", None),
        ("epoch", 5),
    ]
    targets = [{"doc_id": name, "v": 1} for name in ("live", "dead", "mute")]
    observed = [{"doc_id": name, "at": at, "v": 1} for name, at in times]
    report = run_feeds(targets, observed, latest_by="/at", not_before="2026-03-01")
    assert report.statuses() == [("live", "/v", "in_tolerance")]
    assert report.rejects() == [
        (3, "dead", "stale"),
        (4, "mute", "stale"),
        (5, "epoch", "invalid_record"),
    ]


def test_ranks_sort_as_their_numbers_do():
    numbers = ["-1e300", "-10", "-9.51", "-9.5", "-1e-300", "0", "5e-324", "0.1", "0.11", "9", "10"]
    ranks = [rank_of(number, is_number=True) for number in numbers]
    assert sorted(set(ranks)) == ranks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "t"], "both --target FILES and --observed FILES"),
        (["f", "--target", "t", "--observed", "o"], "not both"),
        (["f", "--target-key", "/model"], "needs two feeds"),
        (["f", "--not-before", "5"], "needs --latest-by"),
        (["f", "--latest-by", "/at", "--not-before", "01/02/2026"], "number or a timestamp"),
        (["f", "--id-at", "device.id"], "did you mean '/device/id'?"),
        (["f", "--label", "site"], "NAME=POINTER"),
        (["f", "--run-date", "2026-02-30"], "YYYY-MM-DD"),
    ],
)
def test_flags_that_do_not_go_together(cli, arguments, message):
    outcome = cli("run", *arguments, "--out", "report")
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    ("target", "observed", "flags"),
    [
        ({"name": "a", "uid": "x"}, {"uid": "a", "name": "y"}, {"target_id_at": "/name"}),
        ({"uid": "a"}, {"uid": "a", "s": {"uid": "x", "v": 1}}, {"observed_at": "/s"}),
        ({"uid": "a", "s": {"uid": "x", "v": 1}}, {"uid": "a"}, {"target_at": "/s"}),
    ],
)
def test_what_one_side_loses_as_an_id_the_other_loses_too(run, target, observed, flags):
    feeds = {"target": target, "observed": observed}
    files = {side: write_lines(f"{side}.jsonl", [one | {"v": 1}]) for side, one in feeds.items()}
    assert run(**files, id_at="/uid", **flags).statuses() == [("a", "/v", "in_tolerance")]
