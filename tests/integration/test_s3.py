"""Every command against a real S3 server."""

import itertools
import json
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import botocore.session
import duckdb
import pytest
from botocore.validate import ParamValidationDecorator

import pipeline
from pipeline.report.format import today
from pipeline.report.stores import objects
from pipeline.report.stores.store import new_run_id
from pipeline.support.storage import Location
from tests.integration.conftest import KEY, SECRET, free_ports
from tests.secrets.test_secrets import assert_no_secret_in, everything_in
from tests.support import FAULTS, SAMPLES, fleet, lines, pair, start, wait_until, write, write_lines

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
TOTALS = "SELECT run_date, observed_value, count(*) AS n FROM leaves GROUP BY ALL ORDER BY ALL"


@pytest.fixture
def root(s3, request):
    return f"s3://fleet/{request.node.name}"


def totals(cli, report):
    return [tuple(row.values()) for row in cli("query", report, TOTALS, "--format", "json").json]


def assert_holds_only_published_files(s3, report):
    expected = []
    for manifest in s3.glob(f"{report}/run_date=*/manifest.json"):
        names = [*json.loads(s3.cat_file(manifest))["files"], "manifest.json"]
        expected += [manifest.replace("manifest.json", name) for name in names]
    history = s3.find(f"{report}/_history")
    assert sorted(s3.find(report)) == sorted([*expected, *history])
    folders = [name.split("/")[-2] for name in history if name.endswith("/state.json")]
    assert {name.split("/")[-2] for name in history if name.endswith(".parquet")} == set(folders)
    kinds = [folder.partition(".")[0] for folder in folders]
    assert kinds.count("step") == len(s3.glob(f"{report}/run_date=*/manifest.json"))
    assert kinds.count("pruned") <= 1


def open_since(cli, report):
    """Returns the distinct `since` and `runs` of the open drift, and whether that was stored."""
    query = "SELECT DISTINCT since, runs FROM open_drift"
    outcome = cli("query", report, query, "--format", "json")
    return [tuple(row.values()) for row in outcome.json], "twindiff refresh" not in outcome.err


def night(report, day):
    return "run", "f.jsonl", "--out", report, "--run-date", f"2026-03-{day:02}"


def test_a_backfill_does_the_later_dates_history_again(cli, s3, root):
    report = f"{root}/report"
    write_lines("f.jsonl", fleet(3, observed=2))
    for day in (3, 4, 1):
        assert "warning" not in cli(*night(report, day)).err
    assert open_since(cli, report) == ([("2026-03-01", 3)], True)
    assert cli("prune", report, "--keep-days", 0).code == 0
    assert open_since(cli, report) == ([("2026-03-01", 3)], True)
    assert_holds_only_published_files(s3, report)
    with duckdb.connect() as stock:
        stock.register_filesystem(s3)
        stock.execute("SET threads = 1; " + cli("views", report).out)
        assert stock.sql("SELECT DISTINCT runs FROM open_drift").fetchall() == [(3,)]


def test_a_run_that_is_killed_between_its_date_and_its_history(cli, s3, root, monkeypatch):
    report = f"{root}/report"
    write_lines("f.jsonl", fleet(3, observed=2))
    for day in range(2, 8):
        cli(*night(report, day))
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    process = start(*night(report, 1))
    wait_until(lambda: s3.glob(f"{report}/_history/step.2026-03-01*/*"))
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert open_since(cli, report) == ([("2026-03-01", 7)], False)
    monkeypatch.setattr(objects, "DEAD_AFTER", timedelta(0))
    assert cli("prune", report, "--keep-days", 100_000).code == 0
    assert open_since(cli, report) == ([("2026-03-01", 7)], True)
    assert_holds_only_published_files(s3, report)


@pytest.mark.parametrize("days", [(2, 3), (2, 2), (1, 2)])
def test_two_runs_at_once_leave_the_history_whole(cli, s3, root, days):
    report = f"{root}/report".replace("[", "").replace("]", "")
    write_lines("f.jsonl", fleet(3, observed=2))
    for day in (1, 4):
        cli(*night(report, day))
    runs = [start(*night(report, day)) for day in days]
    for said in [process.communicate()[1] for process in runs]:
        assert "warning" not in said
    assert open_since(cli, report) == ([("2026-03-01", len({1, 4, *days}))], True)
    assert cli("refresh", report).err == "Nothing was behind.\n"


@pytest.fixture
def before_each_download(s3, monkeypatch):
    """Takes a function, which gets the file's name between this process's HEAD and its GET."""

    def interrupt(cut_in):
        def serialize(validator, parameters, operation):
            if operation.name == "GetObject":
                cut_in(f"{parameters['Bucket']}/{parameters['Key']}")
            return original(validator, parameters, operation)

        original = ParamValidationDecorator.serialize_to_request
        monkeypatch.setattr(ParamValidationDecorator, "serialize_to_request", serialize)

    return interrupt


def test_a_date_is_rerun_while_another_run_reads_its_manifest(cli, root, before_each_download):
    report, reads = f"{root}/report", []
    write_lines("f.jsonl", fleet(3, observed=2))
    cli(*night(report, 1))

    def rerun(file):
        if file.endswith("run_date=2026-03-01/manifest.json"):
            reads.append(file)
            if len(reads) == moment:
                assert "warning" not in start(*night(report, 1)).communicate()[1]

    before_each_download(rerun)
    for moment in itertools.count(1):
        reads.clear()
        outcome = cli(*night(report, 2))
        assert (outcome.code, "warning" in outcome.err) == (0, False), outcome.err
        if len(reads) < moment:
            break
    assert moment > 3
    assert open_since(cli, report) == ([("2026-03-01", 2)], True)


@pytest.mark.parametrize("written_again", ["heartbeat", "_history"])
def test_a_file_is_written_again_as_it_is_read(cli, s3, root, before_each_download, written_again):
    """Under KMS, the same bytes get a new ETag. Here an upload in parts gives them one."""
    report, written = f"{root}/report".replace("[", "").replace("]", ""), set()
    write_lines("f.jsonl", fleet(3, observed=2))
    cli(*night(report, 1))
    live = f"{report}/.runs/{new_run_id()}/heartbeat"
    s3.pipe_file(live, datetime.now(UTC).isoformat().encode())
    client = botocore.session.Session().create_client("s3")

    def write_again(file):
        if f"/{written_again}" in file and file not in written:
            written.add(file)
            where = {"Bucket": "fleet", "Key": file.removeprefix("fleet/")}
            body = client.get_object(**where)["Body"].read()
            where["UploadId"] = client.create_multipart_upload(**where)["UploadId"]
            etag = client.upload_part(**where, PartNumber=1, Body=body)["ETag"]
            parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
            client.complete_multipart_upload(**where, MultipartUpload=parts)

    before_each_download(write_again)
    outcome = cli("prune", report, "--keep-days", 100_000)
    assert (outcome.code, "warning" in outcome.err) == (0, False), outcome.err
    assert written
    assert s3.exists(live)


def test_many_threads_read_one_object(cli, s3, root, large):
    """DuckDB's threads share a handle, and must not read at each other's positions."""
    assert "warning" not in cli("run", large, "--out", f"{root}/report", "--workers", 1).err
    query = "SET threads = 8; SELECT count(hash(leaves)) AS n FROM leaves"
    for _ in range(3):
        assert cli("query", f"{root}/report", query, "--format", "json").json == [{"n": 3_000_000}]


def test_a_rerun_that_lacks_devices_leaves_the_published_run(cli, s3, root):
    report = f"{root}/report"
    for count, flags, code in [(9, [], 0), (1, [], 1), (1, ["--dry-run"], 0)]:
        s3.pipe_file(f"{root}/fleet.jsonl", lines(fleet(count)))
        assert cli("run", f"{root}/fleet.jsonl", "--out", report, *flags).code == code
        assert totals(cli, report) == [(str(today()), "1", 9)]
    assert_holds_only_published_files(s3, report)


def test_run_rerun_query_check_html_and_prune(cli, s3, root):
    report, old, new = f"{root}/report", str(today() - timedelta(9)), str(today())
    s3.pipe_file(f"{root}/in/a [1].jsonl", lines(fleet(3, observed=2)))
    s3.pipe_file(f"{root}/rules.toml", b"default_tolerance_ratio = 0.6")
    outcome = cli("run", f"{root}/in/", "--out", report, "--run-date", old)
    assert cli("run", f"{root}/in/*.jsonl", "--out", report).code == 0
    assert (outcome.code, cli("check", report).code) == (0, 3)

    s3.pipe_file(f"{root}/in/a [1].jsonl", lines(fleet(2, observed=1.5)))
    assert (
        cli("run", f"{root}/in/a [1].jsonl", "--rules", f"{root}/rules.toml", "--out", report).code
        == 0
    )
    assert totals(cli, report) == [(old, "2", 3), (new, "1.5", 2)]
    assert (cli("check", report).code, cli("check", report, "--max-absent", "1").code) == (3, 0)
    assert cli("html", report, "--out", f"{root}/page.html").code == 0
    page = s3.cat_file(f"{root}/page.html").decode()
    assert ">0 fixed<" in page
    assert 'ended by the rules</td><td class="number">2</td>' in page
    shown = (
        outcome.err
        + cli("views", report).out
        + s3.cat_file(f"{report}/run_date={new}/manifest.json").decode()
    )
    assert KEY not in shown
    assert SECRET not in shown

    assert cli("prune", report, "--keep-days", "3").code == 0
    assert totals(cli, report) == [(new, "1.5", 2)]
    assert_holds_only_published_files(s3, report)


def test_parquet_and_diff_from_a_bucket(cli, s3, root):
    for name in ("fleet.parquet", "request.json"):
        s3.put_file(str(SAMPLES / name), f"{root}/{name}")
    assert cli("run", f"{root}/fleet.parquet", "--out", "report", "--json").json["documents"] == 38
    assert cli("diff", f"{root}/request.json").code == 3
    assert cli("run", f"{root}/late.jsonl", "--out", "report").code == 1
    assert cli("check", f"{root}/nothing").code == 2


def test_wrong_credentials_fail_clearly_and_are_not_shown(s3, root, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    process = start("run", SAMPLES / "fleet.jsonl", "--out", f"{root}/report")
    _, errors = process.communicate()
    assert (process.returncode, "wrong-secret" in errors, "Traceback" in errors) == (
        1,
        False,
        False,
    )


def test_a_bucket_that_is_not_there_is_not_retried(cli, s3):
    for arguments in (
        (SAMPLES / "fleet.jsonl", "--out", "s3://misspelt/report"),
        ("s3://misspelt/fleet.jsonl", "--out", "report"),
        ("s3://misspelt/*.jsonl", "--out", "report"),
    ):
        outcome = cli("run", *arguments)
        assert (outcome.code, "there is no bucket misspelt" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("variable", "value", "error"),
    [
        ("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}", "TransientError"),
        ("AWS_PROFILE", "misspelt", "UsageError"),
    ],
    ids=["no server", "no profile"],
)
def test_botocores_errors_come_as_ours(s3, root, monkeypatch, variable, value, error):
    monkeypatch.setenv(variable, value)
    job = f"pipeline.Job(inputs='{root}/in.jsonl', out='report')"
    script = f"import pipeline\ntry: pipeline.run({job})\nexcept pipeline.{error}: print('ours')"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ours\n"


def test_an_object_that_is_replaced_while_it_is_read_fails_the_run(s3, root):
    def replace_it(stage, done, total):
        if stage == "reading" and done == 1:
            s3.pipe_file(f"{root}/in/a.jsonl", lines(fleet(30_000, observed=3)))

    for given in (f"{root}/in/a.jsonl", f"{root}/in"):
        s3.pipe_file(f"{root}/in/a.jsonl", lines(fleet(30_000, observed=2)))
        with pytest.raises(pipeline.TransientError, match="changed or replaced while it was read"):
            pipeline.run(pipeline.Job(inputs=given, out="report", workers=2), progress=replace_it)


def test_a_lake_in_a_bucket(cli, s3, root):
    s3.put(str(FAULTS / "delta"), f"{root}/tables/delta", recursive=True)
    outcome = cli("run", f"{root}/tables/delta/*.parquet", "--out", "report")
    assert (outcome.code, "is a Delta table" in outcome.err) == (2, True)
    s3.put_file(str(SAMPLES / "fleet.parquet"), f"{root}/lake/site=a/deep/fleet.parquet")
    for _ in range(2):
        outcome = cli("run", f"{root}/lake/**/*.parquet", "--out", f"{root}/lake/report", "--json")
        assert outcome.json["records"] == 39
    s3.rm(f"{root}/lake/report/run_date={today()}/leaves", recursive=True)
    outcome = cli("query", f"{root}/lake/report", "FROM leaves")
    assert (outcome.code, "run that date again" in outcome.err) == (2, True)


def test_a_denied_delete_gets_a_warning(cli, s3, root, monkeypatch):
    """SeaweedFS lets whoever may write delete too, so the client is made to meet the refusal."""

    def deny(path):
        raise PermissionError("Access Denied")

    arguments = ("run", write_lines("f.jsonl", fleet(2)), "--out", f"{root}/report", "--json")
    cli(*arguments)
    monkeypatch.setattr(Location.of(root).fs, "rm_file", deny)
    (warning,) = cli(*arguments).json["warnings"]
    assert "could not be removed (Access Denied)" in warning
    assert totals(cli, f"{root}/report") == [(str(today()), "1", 2)]


def test_a_killed_run_leaves_the_earlier_report_whole(cli, s3, root, large, monkeypatch):
    report, date = f"{root}/report", str(today())
    Path("small.jsonl").write_bytes(lines(fleet(5)))
    cli("run", "small.jsonl", "--out", report)
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    process = start("run", large, "--out", report)
    # `glob` would ask about the folder first, and fails if it empties between two requests.
    (written, *_) = wait_until(lambda: [n for n in s3.find(f"{report}/.runs") if "/leaves/" in n])
    process.send_signal(signal.SIGKILL)
    process.communicate()
    # As if it had got as far as copying its first file into place.
    s3.cp_file(written, f"{report}/run_date={date}/leaves/{written.rpartition('/')[2]}")
    assert totals(cli, report) == [(date, "1", 5)]

    assert "Dead runs removed: 0" in cli("prune", report, "--keep-days", "9").err
    monkeypatch.setattr(objects, "DEAD_AFTER", timedelta(0))
    assert "Dead runs removed: 1" in cli("prune", report, "--keep-days", "9").err
    assert totals(cli, report) == [(date, "1", 5)]
    assert_holds_only_published_files(s3, report)


def test_a_cluster_over_a_bucket(cli, s3, root, cluster):
    for side in ("target", "observed"):
        s3.pipe_file(
            f"{root}/{side}.jsonl",
            lines({"doc_id": r["doc_id"], **r[side]} for r in fleet(3000, 2, 100)),
        )
    feeds = ("--target", f"{root}/target.jsonl", "--observed", f"{root}/observed.jsonl")
    assert cli("run", *feeds, "--out", f"{root}/report", "--scheduler", cluster[0]).code == 0
    assert totals(cli, f"{root}/report") == [(str(today()), "2", 300_000)]
    assert_holds_only_published_files(s3, f"{root}/report")


@pytest.mark.parametrize("source", ["layers", "peers"])
@pytest.mark.parametrize("on_a_cluster", [False, True], ids=["here", "on a cluster"])
def test_targets_from_layers_and_peers(cli, s3, request, source, on_a_cluster):
    root = f"s3://fleet/{source}-{on_a_cluster}"
    for part in range(3):
        devices = (
            {"doc_id": f"d{n}", "site": f"s{n % 2}", "v": -1 if n == 7 else n % 2}
            for n in range(part, 60, 3)
        )
        s3.pipe_file(f"{root}/export/{part}.jsonl", lines(devices))
    s3.pipe_file(f"{root}/intent/base.toml", b'site = "s0"\nv = 0')
    s3.pipe_file(f"{root}/intent/s1/all.yaml", b"{site: s1, v: 1}")
    flags = {
        "layers": [f"--layer={root}/intent/{name}" for name in ("base.toml", "{site}/all.yaml")],
        "peers": ["--peers-by=site"],
    }[source]
    flags += ["--scheduler", request.getfixturevalue("cluster")[0]] if on_a_cluster else []
    report = f"{root}/report"
    for day in ("2026-03-01", "2026-03-02"):
        feed = "--observed", f"{root}/export", "--label=site=/site"
        outcome = cli("run", *feed, *flags, "--out", report, "--run-date", day)
        assert outcome.code == 0
        assert "warning" not in outcome.err
    query = "SELECT doc_id, target_value, target_source, runs FROM open_drift"
    (found,) = cli("query", report, query, "--format=json").json
    origin = "peers" if source == "peers" else f"{root}/intent/s1/all.yaml"
    assert tuple(found.values()) == ("d7", "1", origin, 2)
    assert cli("summary", report).code == 0
    assert_holds_only_published_files(s3, report)


@pytest.mark.parametrize("moment", ["a file is copied", "a manifest is written"])
def test_a_scrub_that_is_killed(cli, s3, monkeypatch, moment):
    report = f"s3://fleet/scrub-{len(moment)}/report"
    write_lines("f.jsonl", [pair("a", {"door": "S3CR-1"}, {"door": "S3CR-2"})])
    for day in range(1, 5):
        cli(*night(report, day))
    outcome = cli(*night(report, 5), "--rules", write("rules.yaml", "secret_fields: [/door]"))
    assert "twindiff scrub" in outcome.err
    expected = [(f"2026-03-0{day}", "***", 1) for day in range(1, 6)]
    assert totals(cli, report) == expected

    def state():
        folder = f"{report}/run_date=2026-03-02"
        return s3.find(folder) if "file" in moment else s3.cat_file(f"{folder}/manifest.json")

    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    before, process = state(), start("scrub", report)
    wait_until(lambda: state() != before)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert totals(cli, report) == expected
    assert open_since(cli, report)[0] == [("2026-03-01", 5)]

    monkeypatch.setattr(objects, "DEAD_AFTER", timedelta(0))
    assert "2026-03-04: masked" in cli("scrub", report).out
    assert totals(cli, report) == expected
    assert open_since(cli, report) == ([("2026-03-01", 5)], True)
    assert_holds_only_published_files(s3, report)
    s3.get(report, "copy", recursive=True)
    assert_no_secret_in(everything_in("copy"))
