"""A real Dask cluster gives the tables of a local run."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import Report, fleet, start, wait_until, write, write_lines

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def digest(report):
    whole = "count(*), sum(hash(struct_pack(*COLUMNS(*))))"
    return [report.rows(table, whole) for table in ("leaves", "documents", "paths", "rejects")]


def test_one_large_jsonl_file_spreads_and_survives_a_lost_worker(run, cluster, large):
    address, workers = cluster
    expected = digest(run(inputs=large, out="local"))
    whole = run(inputs=large, scheduler=address, out="whole")
    assert digest(whole) == expected
    assert whole.rejects() == [(30_001, None, "invalid_json")]
    assert whole.counts["superseded"] == 1

    process = start(
        "run", large, "--out", "report", "--run-date", "2026-03-01", "--scheduler", address
    )
    wait_until(lambda: list(Path("report").glob(".runs/*/leaves/*.parquet")))
    workers[0].kill()
    assert not list(Path("report").glob("run_date=*"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert digest(Report("report/run_date=2026-03-01")) == expected


def test_one_parquet_file_spreads(run, cluster):
    pq.write_table(pa.Table.from_pylist(fleet(20_000, 2, leaves=50)), "f.parquet")
    spread = run(inputs="f.parquet", scheduler=cluster[0])
    assert digest(spread) == digest(run(inputs="f.parquet", out="local"))
    assert len(list((spread.folder / "leaves").iterdir())) > 2


def test_workers_in_another_folder_find_the_layers_and_count_the_votes(run, cluster):
    devices = ({"doc_id": n, "site": n % 7, "v": n % 7 + (n % 100 == 0)} for n in range(200_000))
    feed = {"observed": write_lines("f.jsonl", devices), "labels": {"site": "/site"}}
    for site in range(7):
        write(f"intent/{site}.yaml", f"{{site: {site}, v: {site}}}")
    for source in ({"layers": "intent/{site}.yaml"}, {"peers_by": "site"}):
        spread = run(**feed, **source, scheduler=cluster[0])
        assert spread.counts["deviations"] == 2000
        assert digest(spread) == digest(run(**feed, **source, out="local"))


def test_a_workers_refusal_reaches_the_user(cli, cluster):
    Path("f.jsonl.gz").write_bytes(b"\x1f\x8b")
    outcome = cli("run", "f.jsonl.gz", "--out", "report", "--scheduler", cluster[0])
    assert (outcome.code, "cannot read f.jsonl.gz" in outcome.err) == (1, True)
