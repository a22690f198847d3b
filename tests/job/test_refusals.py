"""A run that would lose data or prove nothing publishes nothing, and an ordinary one goes on."""

import shutil
from datetime import date, timedelta
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline import TransientError, UsageError
from pipeline.report.format import today
from tests.support import Report, fleet, pair, write, write_lines

SAME = {"v": 1}, {"v": 1}


def published():
    return Report("report/run_date=2026-03-01").counts["seen"]


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [(6, 2, False), (6, 1, True), (50, 45, False), (49, 44, True), (100, 89, True), (3, 90, False)],
)
def test_a_rerun_may_lack_a_tenth_of_the_devices_or_up_to_four(run, first, second, is_refused):
    run(fleet(first))
    if is_refused:
        with pytest.raises(TransientError, match=f"lacks {first - second} of the {first} devices"):
            run(fleet(second))
        assert published() == first
    run(fleet(second), replace=is_refused)
    assert published() == second


@pytest.mark.parametrize(
    "mangle",
    [
        lambda record: record | {"doc_id": f"other-{record['doc_id']}"},
        lambda record: record | {"observed": {}},
        lambda record: record | {"observed": "{"},
    ],
    ids=["other ids", "silent", "rejected"],
)
def test_as_many_records_do_not_make_up_for_the_lost_devices(run, mangle):
    run(fleet(12))
    with pytest.raises(TransientError, match="--replace"):
        run([*fleet(2), *map(mangle, fleet(12)[2:])])
    assert published() == 12


def test_the_targets_do_not_make_up_for_a_cut_feed(cli):
    devices = [{"doc_id": f"d{n}", "v": 1} for n in range(30)]
    write_lines("want.jsonl", devices)
    job = write("job.yaml", "{target: want.jsonl, observed: have.jsonl, out: report}")
    for count, flags, code in [(30, [], 0), (9, [], 1), (9, ["--dry-run"], 0)]:
        write_lines("have.jsonl", devices[:count])
        assert cli("run", "--job", job, "--run-date", "2026-03-01", *flags).code == code
        assert published() == 30
    assert cli("run", "--job", job, "--run-date", "2026-03-02").code == 0


def test_a_run_that_had_no_ids_or_is_damaged_can_be_replaced(run):
    records = [{"serial": n, "target": {"v": 1}, "observed": {"v": 1}} for n in range(9)]
    run(records)
    folder = run(records, id_at="/serial").folder
    with pytest.raises(TransientError, match="lacks 9 of the 9"):
        run(records)
    next((folder / "documents").iterdir()).write_text("no Parquet")
    run(fleet(1))
    assert published() == 1


def test_a_date_may_be_a_year_ahead_and_no_more(run):
    run(fleet(1), run_date=today() + timedelta(days=365))
    too_far = today() + timedelta(days=367)
    with pytest.raises(UsageError, match="more than a year ahead"):
        run(inputs="not-there-yet.jsonl", run_date=too_far)
    job = pipeline.Job(inputs="fleet.jsonl", out="report", run_date=date(9999, 1, 1), dry_run=True)
    assert pipeline.run(job).conforming == 1


@pytest.mark.parametrize(
    "name", ["b.json.partial", "deep/er/b.TMP", "b.jsonl.gz.crdownload", "site=x/b.part"]
)
@pytest.mark.parametrize("format_", [None, "jsonl"])
def test_a_file_that_is_still_being_written_fails_the_run(run, name, format_):
    write_lines(f"in/{name}", [pair("b", *SAME)])
    for _ in ("alone", "beside a whole file"):
        with pytest.raises(TransientError, match=f"in/{name} looks like a file that is still"):
            run(inputs="in", format=format_)
        write_lines("in/a.jsonl", [pair("a", *SAME)])
    assert not list(Path("report").glob("run_date=*"))


def test_leftovers_that_are_hidden_named_or_outside_a_glob_do_not(run):
    write_lines("in/a.jsonl", [pair("a", *SAME)])
    for name in ("_b.part", ".c.jsonl.tmp", "_temporary/d.part", "spare.parts", "x.tmp/e.md"):
        write(f"in/{name}", "{")
    assert run(inputs="in").counts["records"] == 1
    assert run(inputs=write_lines("in/made-by-mktemp.tmp", fleet(2))).counts["records"] == 2
    assert run(inputs="in/*.jsonl").counts["records"] == 1


def test_a_side_is_not_compared_with_itself(run):
    with pytest.raises(UsageError, match="both sides are read at '/target'"):
        run(fleet(1), observed_at="/target")
    records = [{"doc_id": "a", "want": {"v": 1}, "have": {"v": 2}}]
    export = write_lines("in/export.jsonl", records)
    Path("latest.jsonl").symlink_to(export)
    for target, at in [(export, None), ("in", "/have"), ("latest.jsonl", None)]:
        with pytest.raises(UsageError, match=r"both read in/export\.jsonl at the same place"):
            run(target=target, observed=export, target_at=at, observed_at=at)
    frame = pl.DataFrame(records)
    with pytest.raises(UsageError, match="both read one DataFrame"):
        run(target=frame, observed=frame)


def test_one_file_may_hold_both_sides(run):
    export = write_lines("export.jsonl", [{"doc_id": "a", "want": {"v": 1}, "have": {"v": 2}}])
    both = {"target": export, "observed": export}
    assert run(**both, target_at="/want", observed_at="/have").counts["deviations"] == 1
    assert run(target=shutil.copy2(export, "copy.jsonl"), observed=export).counts["conforming"] == 1

    write_lines(export, [{"thingName": "a", "state": {"desired": {"v": 1}, "reported": {"v": 2}}}])
    assert run(**both, preset="aws-shadow").counts["deviations"] == 1

    write_lines(export, [{"doc_id": name, "like": "a", "v": name} for name in "ab"])
    assert run(**both, target_key="/like").counts["deviations"] == 1


RECORD = {"device": {"Name": "a", "meta": {"seenAt": 5}}, "target": {"v": 1}, "observed": {"v": 1}}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"id_at": "/name"}, "--id-at /name; the nearest field is /device/Name"),
        ({"latest_by": "/meta/seen_at"}, "the nearest field is /device/meta/seenAt"),
    ],
)
def test_a_pointer_that_finds_nothing_names_the_nearest_field(run, layout, message):
    with pytest.raises(UsageError, match=message):
        run([RECORD, "{"], **layout)
    with pytest.raises(UsageError, match="no record has anything at"):
        pipeline.compare(pl.DataFrame([RECORD]), layout=pipeline.Layout(**layout))


def test_a_presets_own_ids_do_not_hide_a_wrong_pointer(run):
    thing = {"thingId": "n:a", "attributes": {"serialNo": "7"}, "features": {}}
    with pytest.raises(UsageError, match="the nearest field is /attributes/serialNo"):
        run([{"items": [thing]}], preset="ditto", id_at="/attributes/serial")


@pytest.mark.parametrize(
    ("target", "observed", "message"),
    [
        ("uuid", "uuid", "the observed records have no id at /doc_id, .*; twindiff init"),
        ("uuid", "doc_id", "the target records have no id at /doc_id, .*; twindiff init"),
    ],
)
def test_feeds_are_joined_on_ids_or_not_at_all(run, target, observed, message):
    feeds = {
        side: write_lines(f"{side}/e.jsonl", [{key: name, "v": 1} for name in "ab"])
        for side, key in {"target": target, "observed": observed}.items()
    }
    with pytest.raises(UsageError, match=message):
        run(**feeds)


def test_readings_with_no_id_may_name_a_golden_target(run):
    golden = write_lines("golden.jsonl", [{"doc_id": "PX", "v": 1}])
    readings = write_lines("readings.jsonl", [{"model": "PX", "v": v} for v in (1, 2)])
    report = run(target=golden, observed=readings, target_key="/model")
    assert report.rows("documents", "doc_id, conforms") == [
        ("readings.jsonl:1", True),
        ("readings.jsonl:2", False),
    ]


BY_SITE = {"overrides": [{"when": {"site": "Oslo"}, "critical_fields": ["/v"]}]}


def test_a_label_that_decides_something_has_to_be_found(run):
    with pytest.raises(UsageError, match=r"overrides\[0\] goes by .* nearest field is /tags/Site"):
        run([pair("a", *SAME, tags={"Site": "Oslo"})], rules=BY_SITE, labels={"site": "/tags/site"})
    write("base.yaml", "v: 1")
    export = write_lines("export.jsonl", [{"doc_id": "a", "v": 1}])
    settings = {"observed": export, "layers": ["base.yaml", "site/{site}.yaml"]}
    with pytest.raises(UsageError, match=r"the layer site/.* its column in the inventory is empty"):
        run(**settings, inventory=write("list.csv", "id,site\na,"))
    assert (
        run(**settings, inventory=write("list.csv", "id,site\na,\nquiet,Lyon")).counts["seen"] == 1
    )


def test_any_value_of_the_label_on_any_device_will_do(run):
    labelled = {"rules": BY_SITE, "labels": {"site": "/site", "only_to_group_by": "/nowhere"}}
    for other in (pair("b", *SAME, site="Lyon"), pair("b", {}, None, site="Oslo")):
        assert run([pair("a", *SAME), other], **labelled).counts["conforming"] >= 1
