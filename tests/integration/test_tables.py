"""The recipes of docs/tables.md, with the real libraries and a real PostgreSQL."""

import json
import os
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import adbc_driver_postgresql.dbapi as postgres
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog import load_catalog

import pipeline
from tests.docs.test_manual import blocks
from tests.integration.conftest import free_ports
from tests.read.test_tables import RECORDS, SITE, as_text, as_variants
from tests.support import Report

EXACT = (
    '{"doc_id": "exact", "site": "Oslo", "target": {"n": 9007199254740993.10, "s": "a\\\\b\\n\\""},'
    ' "observed": {"n": 9007199254740993.11, "s": null}}'
)


def follow(language, word, **environment):
    """Runs the block of the page that has this word."""
    (block,) = (one for one in blocks("tables.md", language) if word in one)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash" if language == "sh" else sys.executable, "-c", block]
    environment = os.environ | environment | {"PATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True), block


def published():
    (folder,) = Path("report").glob("run_date=*")
    return Report(folder).tables()


@pytest.fixture(scope="module")
def database():
    """The server refuses to run as root, so it is installed where another user can reach it."""
    (port,) = free_ports(1)
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o777)
        programs = Path(folder, "postgres/bin")
        install = ["create", "--quiet", "--yes", "--prefix", programs.parent, "postgresql"]
        subprocess.run(["micromamba", *install, "--channel", "conda-forge"], check=True)
        patch.setenv("PATH", str(programs), prepend=os.pathsep)

        def call(program, *arguments):
            command = [program, "--pgdata", "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        call("initdb", "--username", "owner", "--auth", "trust", "--encoding", "UTF8")
        call("pg_ctl", "start", "--log", "log", "-o", f"-p {port} -h 127.0.0.1 -k ''")
        try:
            url = f"postgresql://owner@127.0.0.1:{port}/postgres"
            with postgres.connect(url, autocommit=True) as db, db.cursor() as cursor:
                texts = pa.table({"line": [*map(json.dumps, RECORDS), EXACT]})
                cursor.adbc_ingest("lines", texts)
                cursor.execute(
                    "CREATE TABLE twins AS SELECT j ->> 'doc_id' AS serial, j ->> 'site' AS site,"
                    " j -> 'target' AS desired, j -> 'observed' AS reported"
                    " FROM (SELECT line::jsonb AS j FROM lines) AS parsed"
                )
            yield url
        finally:
            call("pg_ctl", "stop", "--mode", "immediate")


@pytest.mark.parametrize(("language", "word"), [("sh", "psql"), ("python", "postgres.connect")])
def test_postgresql(run, database, language, word):
    done, _ = follow(language, word, DATABASE_URL=database)
    assert done.returncode == 0, done.stderr
    assert published() == run([*RECORDS, EXACT], out="twin", **SITE).tables()


def test_psql_that_cannot_read_the_table_publishes_nothing(database):
    done, _ = follow("sh", "psql", DATABASE_URL=database.replace("/postgres", "/template1"))
    assert (done.returncode, "standard input is empty" in done.stderr) == (1, True)


def test_numeric_is_a_number_and_a_query_that_fails_halfway_fails_the_run(run, database):
    with postgres.connect(database, autocommit=True) as db, db.cursor() as cursor:
        cursor.execute("SELECT 'a' AS doc_id, 0.12345678901234567890123::numeric AS n")
        target = pa.table({"doc_id": ["a"], "n": [Decimal("0.12345678901234567890123")]})
        report = run(target=target, observed=cursor.fetch_record_batch())
        assert report.statuses() == [("a", "/n", "in_tolerance")]

        cursor.execute(
            "SELECT n AS doc_id, 1 / (n - 900000) AS v FROM generate_series(1, 1000000) n"
        )
        with pytest.raises(pipeline.TransientError, match="OSError") as failed:
            run(observed=cursor.fetch_record_batch(), peers=True, out="failed")
    assert "division by zero" in str(failed.value.__cause__)
    assert list(Path("failed").glob("run_date=*")) == []


def test_iceberg(run):
    settings = {
        "uri": f"sqlite:///{Path.cwd()}/lake.db",
        "warehouse": Path("lake").absolute().as_uri(),
    }
    rows = pa.Table.from_pylist(as_text(RECORDS)).drop_columns("site")
    with load_catalog("lake", **settings) as catalog:
        catalog.create_namespace("fleet")
        table = catalog.create_table("fleet.twins", rows.schema)
        table.append(rows)
        table.delete("doc_id = 'd0'")
    done, _ = follow("python", "pyiceberg", PYICEBERG_CATALOG__LAKE__URI=settings["uri"])
    assert done.returncode == 0, done.stderr
    assert published() == run(RECORDS[1:], out="twin").tables()


def test_the_notebook():
    done, block = follow("python", "pandas")
    assert done.stdout == block.rpartition("# ")[2], done.stderr


def test_a_pandas_frame_from_which_rows_were_picked(run):
    frame = pd.DataFrame(RECORDS)
    picked = frame[frame["doc_id"] != "d1"]
    twin = run([RECORDS[0], *RECORDS[2:]], day=2, **SITE).tables()
    for given in (picked, picked.set_index("doc_id"), picked.astype({"site": "category"})):
        report = run(inputs=given, **SITE)
        assert report.warnings == []
        assert report.tables() == twin
    mixed = pd.DataFrame({"target": [{"v": 5}, {"v": "S3CR"}]})
    with pytest.raises(pipeline.UsageError, match="cannot read the DataFrame") as refused:
        pipeline.compare(mixed)
    assert "S3CR" not in str(refused.value)


def test_delta_and_variants_on_s3(run, s3):
    url, plain = "s3://fleet/delta/twins", {"storage_options": {"allow_http": "true"}}
    for rows, mode in ((RECORDS[2000:], "append"), (RECORDS[:2000], "overwrite")):
        write_deltalake(url, pa.Table.from_pylist(rows), mode=mode, partition_by="site", **plain)
    DeltaTable(url, **plain).delete("doc_id = 'd0'")
    twin = run(RECORDS[1:2000], day=2, **SITE).tables()
    report = run(inputs=url, **SITE)
    assert report.manifest["inputs"][0]["delta_tables"] == [{"table": url, "version": 2}]
    assert report.tables() == twin

    as_variants(RECORDS[1:2000]).to_parquet("variants.parquet")
    s3.put_file("variants.parquet", "fleet/delta/variants.parquet")
    assert run(inputs="s3://fleet/delta/variants.parquet", **SITE).tables() == twin


def test_odd_names_of_a_delta_table_on_s3(run, s3):
    write_deltalake("twins", pa.Table.from_pylist(RECORDS[:9]))
    for prefix in ("my twins", "site=a+b/#1", "my%20twins"):
        s3.put("twins/", f"fleet/odd/{prefix}/", recursive=True)
    twin = run(RECORDS[:9], day=2, **SITE).tables()
    for prefix in ("my twins", "site=a+b/#1"):
        assert run(inputs=f"s3://fleet/odd/{prefix}", **SITE).tables() == twin
    with pytest.raises(pipeline.UsageError, match="misreads the %20"):
        run(inputs="s3://fleet/odd/my%20twins")


def test_a_cluster_compares_what_this_process_has_read(run, cluster):
    address, _ = cluster
    report = run(inputs=pa.Table.from_pylist(RECORDS), scheduler=address, **SITE)
    assert report.tables() == run(RECORDS, day=2, **SITE).tables()
