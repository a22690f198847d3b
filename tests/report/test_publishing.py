"""Whatever happens to a run, a stock DuckDB glob sees one whole report."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.report.format import today
from tests.support import fleet, sql, start, wait_until, write_lines

DAY = ("--out", "report", "--run-date", "2026-03-01")


def visible():
    """How many leaves there are with each observed value."""
    return sql(
        "SELECT observed_value, count(*) FROM 'report/run_date=*/leaves/*.parquet' GROUP BY 1"
    )


def drafts():
    return [path for path in Path("report/.runs").iterdir() if path.is_dir()]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two fleets that conform, each with one value in all of its million leaves."""
    folder = tmp_path_factory.mktemp("large")
    fleets = {value: fleet(10_000, value, leaves=100) for value in (2, 3)}
    return {
        value: write_lines(
            folder / f"{value}.jsonl", (one | {"target": one["observed"]} for one in records)
        )
        for value, records in fleets.items()
    }


@pytest.fixture
def earlier(run):
    return run(fleet(5))


def midway(file, **options):
    """A run that has written some of its leaves, frozen until it gets SIGCONT."""
    process = start("run", file, *DAY, "--workers", "2", **options)
    wait_until(lambda: len(list(Path("report/.runs").glob("*/leaves/*.parquet"))) > 1)
    process.send_signal(signal.SIGSTOP)
    return process, psutil.Process(process.pid).children()


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_the_layout_and_the_columns(earlier):
    files = sorted(str(path.relative_to(earlier.folder)) for path in earlier.folder.rglob("*.*"))
    assert files == sorted([*earlier.manifest["files"], "manifest.json"])
    assert all(earlier.manifest["run_id"] in name for name in earlier.manifest["files"])
    statuses = (
        "in_tolerance out_of_tolerance missing_in_observed unexpected_in_observed type_mismatch"
    )
    assert {
        name.partition("/")[0]: " ".join(pq.read_schema(earlier.folder / name).names)
        for name in earlier.manifest["files"]
    } == {
        "leaves": "doc_id path status deviates target_type observed_type target_value"
        " observed_value delta allowed unit rule expected severity waiver waiver_place"
        " target_source",
        "documents": f"doc_id conforms {statuses} own_rules labels deviations presence"
        " severity waived",
        "paths": f"path {statuses} deviations drift",
        "rejects": "source record doc_id reason message labels",
        "expectations_met": "doc_id path",
        "peer_paths": "labels path agreed target_value devices agreeing distinct_values"
        " target_type held_since last_agreed change waiver",
    }


def test_a_rerun_replaces_its_date_alone(run, earlier):
    run(fleet(1, observed=7), day=2)
    run(fleet(2, observed=8))
    assert sorted(visible()) == [("7", 1), ("8", 2)]
    assert len(drafts()) == 2


def test_a_report_that_was_copied_without_its_links_can_be_rerun(run):
    run(fleet(5), out="first")
    shutil.copytree("first", "report", ignore=shutil.ignore_patterns(".runs"))
    run(fleet(2, observed=8))
    assert visible() == [("8", 2)]


def test_a_killed_run(cli, earlier, large):
    process, helpers = midway(large[2])
    assert visible() == [("1", 5)]
    assert "Dead runs removed: 0" in cli("prune", "report", "--keep-days", "0").err
    process.kill()
    process.communicate()
    assert len(helpers) == 1
    wait_until(lambda: have_ended(helpers))
    assert (visible(), len(drafts())) == ([("1", 5)], 2)
    assert "Dead runs removed: 1" in cli("prune", "report", "--keep-days", "0").err
    assert (visible(), len(drafts())) == ([("1", 5)], 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.sample(1)
def test_a_stopped_run_leaves_nothing_behind(earlier, large, number):
    process, helpers = midway(large[2])
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate()
    assert (process.returncode, errors.splitlines()[-1]) == (1, f"error: stopped by {number.name}")
    assert have_ended(helpers)
    assert (visible(), len(drafts())) == ([("1", 5)], 1)


IN_A_FINALIZER = """
import signal, time
import pipeline.cli as cli

class Writer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def app(**_):
    try:
        Writer()
        {then}
    finally:
        time.sleep(0.1)
        print("cleaned up")

cli.app = app
cli.main()
"""


@pytest.mark.parametrize("then", ["time.sleep(30)", "raise ValueError"])
def test_a_signal_that_arrives_in_a_finalizer_is_not_lost(then):
    program = [sys.executable, "-c", IN_A_FINALIZER.format(then=then)]
    ended = subprocess.run(program, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "cleaned up\n")
    assert ended.stderr == "error: stopped by SIGTERM\n"


def test_a_run_under_nohup_outlives_its_terminal(large):
    process, _ = midway(large[2], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGCONT)
    process.communicate()
    assert process.returncode == 0


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("module", "call", "number", "feature"),
    [
        (os, "symlink", errno.EPERM, "symbolic links"),
        (os, "symlink", errno.ENOTSUP, "symbolic links"),
        (fcntl, "flock", errno.ENOLCK, "file locks"),
    ],
)
def test_a_mount_without_links_or_locks_is_refused_before_the_work(
    monkeypatch, module, call, number, feature
):
    """Making such a mount takes root, so the system call answers as it would there."""
    monkeypatch.setattr(module, call, failing_with(number))
    job, stages = pipeline.Job(inputs=write_lines("f.jsonl", fleet(1)), out="report"), []
    with pytest.raises(pipeline.UsageError, match=f"file system without {feature}"):
        pipeline.run(job, progress=lambda stage, *_: stages.append(stage))
    assert stages == []


def test_a_replaced_run_that_cannot_be_removed_gets_a_warning(earlier, monkeypatch):
    unlink = os.unlink

    def unlink_all_but_the_earlier_run(path, **options):
        denied = earlier.manifest["run_id"] in str(path)
        (failing_with(errno.EACCES) if denied else unlink)(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_all_but_the_earlier_run)
    job = pipeline.Job(inputs="fleet.jsonl", out="report", run_date=date(2026, 3, 1))
    (warning,) = pipeline.run(job).warnings
    assert "could not be removed ([Errno 13] Permission denied" in warning


@pytest.mark.parametrize("largest_file", [100, 5_000])
def test_a_failed_write(earlier, largest_file):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    process = start(
        "run", write_lines("f.jsonl", fleet(50, 2, leaves=20)), *DAY, preexec_fn=limit_files
    )
    _, errors = process.communicate()
    assert (process.returncode, "File too large" in errors, "Traceback" in errors) == (
        1,
        True,
        False,
    )
    assert (visible(), len(drafts())) == ([("1", 5)], 1)


def test_two_runs_at_once_never_mix(earlier, large):
    first, _ = midway(large[2])
    second = start("run", large[3], *DAY)
    second.communicate()
    assert (second.returncode, visible()) == (0, [("3", 1_000_000)])
    first.send_signal(signal.SIGCONT)
    first.communicate()
    assert (first.returncode, visible(), len(drafts())) == (0, [("2", 1_000_000)], 1)


def test_a_script_needs_no_main_guard_to_use_every_core(large):
    job = f"pipeline.Job(inputs={str(large[2])!r}, out='report', workers=2)"
    Path("nightly.py").write_text(f"import pipeline; print(pipeline.run({job}).documents)")
    assert subprocess.check_output([sys.executable, "nightly.py"], text=True) == "10000\n"


def test_prune_keeps_recent_dates_and_always_the_newest(cli, run):
    def dates():
        return sorted(
            path.name.removeprefix("run_date=") for path in Path("report").glob("run_date=*")
        )

    days = [today() - timedelta(age) for age in (40, 9, 8, 7)]
    for day in days:
        run(fleet(1), run_date=day)
    Path("report/.runs/notes.txt").write_text("mine")
    assert cli("prune", "report", "--keep-days", "8").code == 0
    assert dates() == [str(day) for day in days[2:]]
    assert cli("prune", "report", "--keep-days", "0").code == 0
    assert (dates(), len(drafts()), Path("report/.runs/notes.txt").exists()) == (
        [str(days[3])],
        1,
        True,
    )
