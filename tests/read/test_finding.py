"""An input is read whole, once, as it was, or the run fails."""

import gzip
import json
import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import FAULTS, SAMPLES, fleet, lines, start, write, write_lines


def write_parquet(name, records):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), name)


def rewritten_with_its_time_kept(file):
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(b"2}", b"3}"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "renamed over": lambda file: write_lines("new", fleet(30_000, observed=3)).replace(file),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "rewritten": rewritten_with_its_time_kept,
    "removed": Path.unlink,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("tasks_done", [0, 1])
@pytest.mark.sample(3)
def test_a_file_that_changes_while_it_is_read_fails_the_run(change, tasks_done):
    def meddle(stage, done, total):
        if (stage, done) == ("reading", tasks_done):
            change(file)

    file = write_lines("in/fleet.jsonl", fleet(30_000, observed=2))
    with pytest.raises(pipeline.TransientError, match=r"fleet\.jsonl was changed or replaced"):
        pipeline.run(pipeline.Job(inputs="in", out="report", workers=2), progress=meddle)
    assert list(Path("report").glob("run_date=*")) == []


def test_a_file_that_arrives_during_the_run_does_no_harm():
    write_lines("in/a.jsonl", fleet(2))
    job = pipeline.Job(inputs="in", out="report")
    assert pipeline.run(job, progress=lambda *_: write_lines("in/b.jsonl", fleet(5))).records == 2


@pytest.mark.parametrize("given", ["lake", "lake/**/*.parquet", "lake/*", "lake/**", "to-lake/"])
@pytest.mark.parametrize("out", ["lake/report", "to-lake/report", "elsewhere"])
def test_the_runs_own_report_is_never_input(run, given, out):
    write_parquet("lake/oslo/fleet.parquet", fleet(3))
    Path("to-lake").symlink_to("lake")
    Path("lake/latest").symlink_to(Path(out, "run_date=2026-03-01").absolute())
    for day in (1, 2):
        report = run(inputs=given, out=out, day=day)
        assert (report.counts["records"], report.warnings) == (3, [])


def test_a_part_of_the_report_is_refused_as_input(run):
    folder = run(fleet(1)).folder
    for given in (folder, next((folder / "documents").iterdir()), folder.parent / "_history"):
        with pytest.raises(pipeline.UsageError, match="a part of the report that this run writes"):
            run(inputs=given)


@pytest.mark.parametrize("given", ["in", "in/**/*.jsonl", ["in", "in/oslo", "in/oslo/a.jsonl"]])
def test_what_is_linked_twice_is_read_once(run, given):
    write_lines("in/oslo/a.jsonl", [{"target": {"v": 1}, "observed": {}}])
    links = {"again": ".", "and-again": ".", "current": "oslo"}
    for name, leads_to in links.items():
        Path("in", name).symlink_to(leads_to)
    assert run(inputs=given).rows("documents", "doc_id") == [("oslo/a.jsonl:1",)]


def test_two_names_of_one_file_may_be_two_devices(run):
    write("in/pump-1.json", '{"state": {"desired": {"v": 1}}}')
    Path("in/pump-2.json").symlink_to("pump-1.json")
    assert run(inputs="in", preset="aws-shadow").rows("documents", "doc_id") == [
        ("pump-1",),
        ("pump-2",),
    ]


@pytest.mark.parametrize("given", ["in", "in/*/a.jsonl"])
def test_a_link_to_a_folder_that_is_gone_fails_the_run(run, given):
    write_lines("in/lyon/a.jsonl", fleet(1))
    Path("in/oslo").symlink_to("not-mounted")
    with pytest.raises(pipeline.TransientError, match="in/oslo is a link to nothing"):
        run(inputs=given)


@pytest.mark.parametrize("given", ["in", "in/*/*.jsonl", "in/**/*.jsonl", "in/*"])
def test_a_folder_that_cannot_be_listed_fails_the_run(run, monkeypatch, given):
    """Root may list anything, so the system call answers as it would to anybody else."""
    listdir = os.listdir

    def listdir_but_for_oslo(path):
        if str(path).endswith("oslo"):
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    for site in ("lyon", "oslo"):
        write_lines(f"in/{site}/a.jsonl", fleet(1))
    monkeypatch.setattr(os, "listdir", listdir_but_for_oslo)
    with pytest.raises(pipeline.TransientError, match=r"cannot list .*oslo: Permission denied"):
        run(inputs=given)
    assert run(inputs="in/l*/*.jsonl").counts["documents"] == 1


@pytest.mark.parametrize("given", ["in", "in/**/*.json"])
def test_hidden_names_get_a_word_and_markers_do_not(run, given):
    names = ("pump-1.json", "_pump-2.json", "_old/pump-3.json", ".late/pump-4.json")
    for name, record in zip(names, fleet(4), strict=True):
        write_lines(f"in/{name}", [record])
    for name in ("_SUCCESS", "_committed_1", "._pump-1.json", ".pump-1.json.crc", ".git/a.json"):
        write(f"in/{name}", "x")
    (warning,) = run(inputs=given).warnings
    assert "were passed over: in/.late, in/_old, in/_pump-2.json;" in warning
    assert run(inputs=["in/_*.json", "in/_old"]).counts["documents"] == 2


@pytest.mark.parametrize(
    "given", ["lake", "lake/t", "lake/**/*.parquet", "lake/t/data", "lake/t/data/a.parquet"]
)
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "a Delta"),
        ("metadata/v1.metadata.json", "an Iceberg"),
        (".hoodie/a", "a Hudi"),
    ],
)
def test_a_table_with_removed_rows_is_refused_however_it_is_reached(run, given, log, kind):
    write_parquet("lake/t/data/a.parquet", fleet(1))
    write(f"lake/t/{log}", "{}")
    with pytest.raises(
        pipeline.UsageError, match=f"lake/t is {kind} table.* export its current rows"
    ):
        run(inputs=given)


def test_a_real_delta_table_without_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    outcome = cli("run", FAULTS / "delta", "--out", "report")
    assert (outcome.code, "delta_scan" in outcome.err) == (2, True)
    assert "twindiff[delta]" in outcome.err


@pytest.mark.parametrize(
    ("folder", "format_", "count"), [("athena", "parquet", 2), ("firehose", "json", 4)]
)
def test_files_whose_names_do_not_tell_need_the_flag(cli, folder, format_, count):
    (file,) = (path for path in (FAULTS / folder).rglob("*") if path.is_file())
    for given in (FAULTS / folder, file):
        told = cli("run", given, "--format", format_, "--out", "report", "--json").json
        assert (told["documents"], told["rejects"], told["warnings"]) == (count, 0, [])
        as_a_feed = (
            "--target",
            write_lines("t.jsonl", [{"doc_id": "d0", "a": 1}]),
            "--observed",
            given,
        )
        for inputs in ([given], as_a_feed):
            outcome = cli("run", *inputs, "--out", "report")
            assert (outcome.code, "--format" in outcome.err) == (2, True), outcome.err


def test_among_other_files_they_get_a_warning_that_names_the_flag(run):
    shutil.copytree(FAULTS / "firehose", "in")
    write("in/lines.gz", gzip.compress(lines(fleet(9)[4:])))
    write_lines("in/part-0", fleet(10)[9:])
    write("in/README.md", "Not data.")
    passed_over, misread = run(inputs="in").warnings
    assert "in/part-0; to read them, give --format" in passed_over
    assert "0a1b.gz; say what they are with --format" in misread
    told = run(inputs="in", format="json")
    assert told.counts["documents"] == 10
    assert told.warnings == ["files were passed over for their extension: in/README.md"]


@pytest.mark.parametrize(
    ("names", "code", "message"),
    [
        ([], 1, "holds no files yet"),
        (["_SUCCESS"], 1, "holds no files yet"),
        (["fleet.csv", "sw1.yaml"], 2, "only such as fleet.csv, sw1.yaml"),
        (["_fleet.json"], 2, "only such as _fleet.json"),
    ],
)
def test_only_an_empty_folder_may_be_late(cli, names, code, message):
    Path("in").mkdir()
    for name in names:
        write(f"in/{name}", "x")
    outcome = cli("run", "in", "--out", "report")
    assert (outcome.code, message in outcome.err) == (code, True), outcome.err


def test_a_file_on_the_web():
    class Samples(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Samples, directory=SAMPLES)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        process = start(
            "run", f"http://127.0.0.1:{server.server_port}/fleet.jsonl", "--out", "r", "--json"
        )
        out, errors = process.communicate()
        server.shutdown()
    assert process.returncode == 0, errors
    assert json.loads(out)["records"] == 39
