"""Inputs that could cost far more than their size. Each test counts work, and times nothing."""

import os
import shutil
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.engine import compare, frames
from pipeline.engine.explode import cutting, documents
from pipeline.engine.judge import rows as judged_rows
from pipeline.job import stages
from pipeline.read import intake
from pipeline.read.files import streams
from pipeline.read.files.units import BATCH_BYTES
from pipeline.read.pairing import shards
from pipeline.report import writer
from pipeline.support.workers import max_worker_count
from tests.bench.bad_days import parquet_pairs, small_then_large, wide_struct
from tests.support import fleet, in_small_partitions, pair, write, write_lines


@pytest.fixture
def watch(monkeypatch):
    """Lets a function work as ever, and returns a list of what `note` makes of each call."""

    def watching(module, name, note):
        function, notes = getattr(module, name), []

        def watched(*arguments, **options):
            result = function(*arguments, **options)
            notes.append(note(*arguments, result=result))
            return result

        monkeypatch.setattr(module, name, watched)
        return notes

    return watching


@pytest.mark.parametrize("rows", [3, 1000])
def test_a_map_of_lists_of_nulls(run, rows):
    nulls = pa.array([[("s1", [None, None])]] * rows, pa.map_(pa.string(), pa.list_(pa.null())))
    parquet_pairs("f.parquet", nulls, nulls)
    report = run(inputs="f.parquet")
    assert report.rows("paths", "path, in_tolerance") == [("/s1/0", rows), ("/s1/1", rows)]


@pytest.mark.parametrize("is_dictionary", [False, True])
def test_large_rows_after_small_ones_come_in_batches_of_the_usual_size(
    run, watch, monkeypatch, is_dictionary
):
    small_then_large("f.parquet", large=300)
    if is_dictionary:
        pq.write_table(pq.read_table("f.parquet", read_dictionary=["target"]), "f.parquet")
    rows = watch(streams, "chunk_of", lambda batch, *_, result: len(batch))
    reads, read = [], pq.ParquetFile.iter_batches

    def counting(*arguments, **options):
        for batch in read(*arguments, **options):
            reads.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    assert (
        run(inputs="f.parquet", rules={"ignore_fields": ["/ignored"]}).counts["conforming"] == 320
    )
    assert max(rows) * 200_000 < 2 * BATCH_BYTES
    assert reads[0] < max(reads), "pyarrow still lets the size of the reads change"
    assert max(reads) * 200_000 < 4 * BATCH_BYTES


def test_a_wide_struct_reaches_the_engine_as_its_few_values(run, watch):
    wide_struct("f.parquet", rows=1200, fields=1000)
    sizes = watch(compare, "explode", lambda target, *_, result: target.nbytes)
    assert run(inputs="f.parquet").counts["in_tolerance"] == 1200 * 20
    assert sum(sizes) < 1200 * 20 * 20


def golden(devices, observed=lambda number: {}):
    table = {f"k{number}": number for number in range(5000)}
    targets = [{"doc_id": name, "v": name, "table": table} for name in "ab"]
    records = ({"doc_id": n, "m": "ab"[n % 2], "v": "a"} | observed(n) for n in range(devices))
    files = {"target": write_lines("t.jsonl", targets), "observed": write_lines("o.jsonl", records)}
    return files | {"target_key": "/m"}


def test_a_golden_target_is_cut_once_for_all_its_devices(run, watch):
    targets = watch(cutting, "cut_text", lambda target, _, result: len(target))
    report = run(**golden(1000), rules={"max_fields": 10_000, "ignore_fields": ["/table/*"]})
    assert targets == [2]
    assert report.rows("documents", "count(*)", "conforms = (doc_id::INT % 2 = 0)") == [(1000,)]


@pytest.mark.parametrize("observed", [lambda _: {}, lambda number: {f"own{number}": 1}])
def test_a_batch_whose_rows_outgrow_it_is_compared_in_parts(run, watch, monkeypatch, observed):
    monkeypatch.setattr(judged_rows, "MAX_BATCH_ROWS", 50_000)
    monkeypatch.setattr(documents, "MAX_SHAPE_BYTES", 500_000)
    sizes = watch(compare, "judge", lambda *_, result: len(result.rows))
    joined = watch(compare, "join", lambda _, result: len(result))
    report = run(**golden(40, observed), rules={"max_fields": 10_000})
    assert report.rows("documents", "count(*)", "missing_in_observed = 5000") == [(40,)]
    assert max(*sizes, *joined) <= 50_000 < frames.MAX_BATCH_ROWS


def test_a_shuffle_of_many_shards_takes_several_passes_and_few_pieces(run, watch, monkeypatch):
    monkeypatch.setattr(intake, "MIN_TASK_BYTES", 1)
    monkeypatch.setattr(intake, "MAX_TASK_BYTES", 1000)
    monkeypatch.setattr(shards, "TARGET_BYTES", 1000)
    monkeypatch.setattr(shards, "MAX_FAN_OUT", 4)
    pieces = watch(shards, "Piece", lambda file, *_, result: Path(file.path).name)
    order = [number * 37 % 800 for number in range(800)]
    report = run(
        target=write_lines("t.jsonl", ({"doc_id": n, "v": f"v{n}", "s": n} for n in range(800))),
        observed=write_lines("o.jsonl", ({"doc_id": n, "v": f"v{n}"} for n in order)),
        labels={"s": "/s"},
        rules={"ignore_fields": ["/s"]},
    )
    assert report.rows("documents", "count(*)", "conforms AND labels.s = doc_id") == [(800,)]
    assert len({name.rpartition("-")[0] for name in pieces}) == 3, "each pass has its prefix"
    assert max(Counter(pieces).values()) <= 5


def test_workers_start_for_tasks_and_stop_before_the_tables_are_finished(watch):
    def helpers(*_, result=None):
        return len(psutil.Process().children())

    during, at_the_end = [], watch(stages, "finish_tables", helpers)
    file = write_lines("f.jsonl", fleet(3000, leaves=40))
    job = pipeline.Job(inputs=file, out="report", workers=64)
    pipeline.run(job, progress=lambda _, done, total: during.append((helpers(), total)))
    assert max(during) == (2, 3)
    assert at_the_end == [0]


@pytest.mark.parametrize(
    ("groups", "files", "room_for"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/memory.max": str(2 << 30), "a/b/memory.max": "max"}, 4),
        ("0::/", {"memory.max": "1000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("4:memory:/pod", {"memory/pod/memory.limit_in_bytes": str(3 << 30)}, 6),
    ],
)
def test_the_default_count_keeps_to_a_containers_limits(monkeypatch, groups, files, room_for):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", f"{text}\n")
    assert max_worker_count(Path()) == room_for


def test_paths_that_never_repeat_are_added_up_on_disk(run, monkeypatch):
    records = [pair(n, {f"k{n}": 1, "v": 1}, {"v": 1}) for n in range(300)]
    in_memory = run(records).rows("paths")
    monkeypatch.setattr(writer, "MAX_BYTES_IN_MEMORY", 100)
    assert run(records).rows("paths") == in_memory


def test_a_reader_has_a_memory_limit_that_a_setting_raises(cli, run, monkeypatch):
    def limit():
        return cli("query", "report", "SELECT current_setting('memory_limit')", "--format", "csv")

    run(fleet(1))
    assert limit().out.splitlines()[1] == "1.2 GiB"
    monkeypatch.setenv("TWINDIFF_MEMORY", "8GiB")
    assert limit().out.splitlines()[1] == "8.0 GiB"
    monkeypatch.setenv("TWINDIFF_MEMORY", "lots")
    assert (limit().code, "TWINDIFF_MEMORY takes a size" in limit().err) == (2, True)


def test_a_query_spills_or_names_the_setting(cli, run, monkeypatch):
    run(fleet(1))
    monkeypatch.setenv("TWINDIFF_MEMORY", "64MiB")
    numbers = "SELECT hash(n) AS n FROM range(12000000) t(n)"
    spilling = f"CREATE TABLE big AS {numbers}; SELECT count(n) AS n FROM big"
    assert cli("query", "report", spilling, "--format", "json").json == [{"n": 12_000_000}]
    outcome = cli("query", "report", f"SELECT len(list(n)) FROM ({numbers})")
    assert (outcome.code, "set TWINDIFF_MEMORY higher" in outcome.err) == (1, True)


def test_much_drift_is_joined_a_partition_of_the_devices_at_a_time(cli, run, monkeypatch):
    run(fleet(60, observed=2, leaves=9))
    run(fleet(40, observed=2, leaves=6) + fleet(50)[40:], day=2)
    at_once = cli("query", "report", "FROM drift_changes ORDER BY ALL").out
    shutil.rmtree("report/_history")
    in_small_partitions(monkeypatch, rows=200)
    assert cli("query", "report", "FROM drift_changes ORDER BY ALL").out == at_once
    assert [at_once.count(change) for change in ("persisting", "fixed", "unknown")] == [
        240,
        210,
        90,
    ]


def test_one_site_is_told_the_same_from_partitions_of_which_some_have_no_drift(
    cli, run, monkeypatch
):
    records = [pair(f"d{n}", {"v": 1}, {"v": 1 + (n < 3)}, site="AB"[n % 2]) for n in range(60)]
    run(records, labels={"site": "/site"})
    at_once = cli("summary", "report", "--where=site=A").out
    shutil.rmtree("report/_history")
    in_small_partitions(monkeypatch, rows=10)
    assert cli("summary", "report", "--where=site=A").out == at_once
    assert "2 devices have 2 at /v" in at_once
