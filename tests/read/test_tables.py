"""Delta tables, VARIANT columns and Python's objects give the rows of their JSONL twins."""

import gc
import json
import tempfile
from datetime import date
from pathlib import Path

import duckdb
import fsspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import pipeline
from tests.support import FAULTS, SAMPLES, fleet, pair, sql, write_lines

RECORDS = [
    pair(f"d{n}", {"rpm": 900, "tags": ["a", f"é{n}" * 9]}, {"rpm": 900 + n % 3, "tags": ["a"]})
    | {"site": ("Oslo", "Lyon")[n % 2]}
    for n in range(2500)
]
SITE = {"labels": {"site": "/site"}}


def as_text(records):
    sides = ("target", "observed")
    return [record | {side: json.dumps(record[side]) for side in sides} for record in records]


def in_batches(table, rows):
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(rows))


def with_categories(table):
    return pl.DataFrame(table).cast({"site": pl.Categorical, "doc_id": pl.Categorical})


OBJECTS = {
    "Arrow table": lambda table: table,
    "Polars frame": pl.DataFrame,
    "Polars categories": with_categories,
    "DuckDB relation": lambda table: duckdb.from_arrow(table),
    "reader of small batches": lambda table: in_batches(table, 7),
}


@pytest.mark.parametrize("sides", [list, as_text], ids=["structs", "text"])
@pytest.mark.parametrize("name", OBJECTS)
def test_pythons_objects(run, name, sides):
    table = pa.Table.from_pylist(sides(RECORDS))
    report = run(inputs=OBJECTS[name](table), **SITE)
    assert report.warnings == []
    assert report.tables() == run(RECORDS, day=2, **SITE).tables()


def test_objects_as_feeds_beside_a_file_and_under_peers(run):
    sides = {
        side: [{"doc_id": record["doc_id"]} | record[side] for record in RECORDS]
        for side in ("target", "observed")
    }
    files = {side: write_lines(f"{side}.jsonl", rows) for side, rows in sides.items()}
    first, rest = sides["observed"][:9], sides["observed"][9:]
    observed = [write_lines("first.jsonl", first), pl.DataFrame(rest)]
    report = run(target=pa.Table.from_pylist(sides["target"]), observed=observed, workers=2)
    assert report.manifest["inputs"][1]["given"] == ["first.jsonl", "the DataFrame"]
    assert report.tables() == run(**files, day=2).tables()
    peers = run(observed=pl.DataFrame(sides["observed"]), peers=True, day=3).tables()
    assert peers == run(observed=files["observed"], peers=True, day=4).tables()


def test_rows_with_no_id_are_numbered_through_each_object(run):
    frame = pl.DataFrame(RECORDS).drop("doc_id", "site")
    ids = {doc_id for (doc_id,) in run(inputs=[frame, frame[:1]]).rows("documents", "doc_id")}
    assert ids == {"frame-2:1", *(f"frame:{n + 1}" for n in range(len(RECORDS)))}


def test_a_stream_that_raises_publishes_nothing(run):
    table = pa.Table.from_pylist(RECORDS)

    def batches():
        yield from table.to_batches()
        raise ConnectionError("postgresql://me:hunter2@db/fleet has gone away")

    with pytest.raises(pipeline.TransientError, match=r"Reader past row .*: ConnectionE") as lost:
        run(inputs=pa.RecordBatchReader.from_batches(table.schema, batches()))
    assert "hunter2" not in str(lost.value)
    assert [file.name for file in Path("report").rglob("*")] == [".runs", ".lock"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (RECORDS, "a dict cannot be read"),
        (pl.LazyFrame(RECORDS[:1]), "a LazyFrame cannot be read"),
        (pl.Series([1]), "cannot read the Series"),
        (pa.table([["a"], ["b"]], ["doc_id", "doc_id"]), "two columns are named 'doc_id'"),
        (pl.DataFrame(RECORDS[:1]).clear(), "the input holds no records"),
    ],
    ids=range(5),
)
def test_what_is_no_table_of_records(run, given, message):
    with pytest.raises(pipeline.UsageError, match=message):
        run(inputs=given)


def test_what_a_library_hands_over_with_loss_is_mended_or_refused():
    def compared(columns, settings=""):
        with duckdb.connect() as db:
            db.execute(settings)
            return pipeline.compare(db.sql(f"SELECT {columns}"), layout=pipeline.Layout(nest="."))

    lossless, value = "SET arrow_lossless_conversion = true", """'{"a": true}'::JSON"""
    flat = f"""{value} AS "target.v", true AS "observed.v.a", '1'::BIT AS unused"""
    within = f"{{'v': {value}}} AS target, {{'v': {{'a': true}}}} AS observed"
    for found in (compared(flat), compared(flat, lossless), compared(within, lossless)):
        assert found.leaves.select("path", "status").rows() == [("/v/a", "in_tolerance")]
    zoned = """'12:00:00+02'::TIMETZ AS "target.v", '12:00:00+05'::TIMETZ AS "observed.v\""""
    for refused in ((within,), (zoned,), (zoned, lossless)):
        with pytest.raises(pipeline.UsageError, match="the column 'target"):
            compared(*refused)
    with pytest.raises(pipeline.UsageError, match="holds Python objects"):
        pipeline.compare_pairs(pl.DataFrame({"target": [object()], "observed": ["{}"]}))


def test_a_dictionary_of_numbers():
    rows = pa.table({"doc_id": pa.array([7]).dictionary_encode(), "document": ['{"v": 1}']})
    assert pipeline.explode_documents(rows).rows() == [("7", "/v", "1", "number")]


VIEW = pa.string_view()


def runs_of(values, *ends):
    return pa.RunEndEncodedArray.from_arrays(list(ends), values)


LAYOUTS = {
    "list view": pa.array([["a"], ["b", None], None, []], pa.list_view(VIEW)),
    "list views that overlap": pa.ListViewArray.from_arrays([1, 0], [2, 2], pa.array([1, 2, 3])),
    "large list view": pa.array([[[1]], [[], None]], pa.large_list_view(pa.list_view(pa.int8()))),
    "list view of structs": pa.array([[{"a": 1}], []], pa.list_view(pa.struct({"a": pa.int8()}))),
    "fixed list of views": pa.array([["a"], ["b"]], pa.list_(VIEW, 1)),
    "map of list views": pa.array([[("k", ["a"])], [], None], pa.map_(VIEW, pa.list_view(VIEW))),
    "JSON in a view": pa.array(["1", '{"a": 2}', None], pa.json_(VIEW)),
    "runs of numbers": pc.run_end_encode(pa.array([5, 5, None, 6])),
    "runs of views": runs_of(pa.array(["x", "y", "z"], VIEW), 1, 1500, 2500),
    "runs of structs": runs_of(pa.array([{"a": ["x"]}, {"a": []}]), 2, 3),
    "runs of categories": runs_of(pa.array(["x", "y"]).dictionary_encode(), 2, 3),
    "list of runs": pa.ListArray.from_arrays([0, 1, 3], pc.run_end_encode(pa.array([5, 5, 6]))),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_of_arrow_gives_the_rows_of_its_values(run, name):
    column = LAYOUTS[name]
    values = column.to_pylist(maps_as_pydicts="strict")
    if "JSON" in name:
        values = [value and json.loads(value) for value in values]
    sides = [{"n": 1} if value is None else {"n": 1, "v": value} for value in values]
    twin = run([pair(f"d{n}", side, side) for n, side in enumerate(sides)], day=2).tables()

    side = pa.StructArray.from_arrays([pa.repeat(1, len(column)), column], ["n", "v"])
    ids = pc.run_end_encode(pa.array([f"d{n}" for n in range(len(column))]))
    table = pa.table({"doc_id": ids, "target": side, "observed": side, "unused": column})
    assert run(inputs=table).tables() == twin
    if "runs" not in name:
        pq.write_table(table.set_column(0, "doc_id", pc.run_end_decode(ids)), "f.parquet")
        assert run(inputs="f.parquet").tables() == twin


def test_a_union_is_refused_only_where_it_is_used():
    members = [pa.array([1]), pa.array(["a"], VIEW)]
    union = pa.UnionArray.from_sparse(pa.array([1], pa.int8()), members)
    sides = {"target": ['{"v": 1}'], "observed": ['{"v": 1}']}
    assert len(pipeline.compare_pairs(pa.table(sides | {"unused": union}))) == 1
    with pytest.raises(pipeline.UsageError, match=r"'target' .* no counterpart in JSON"):
        pipeline.compare_pairs(pa.table(sides | {"target": union}))


def test_the_frame_functions_take_any_stream():
    table = pa.Table.from_pylist(as_text(RECORDS[:5]))
    leaves = pipeline.compare_pairs(pl.DataFrame(table))
    assert len(leaves) == 15
    assert pipeline.compare_pairs(in_batches(table, 2)).equals(leaves)
    exploded = pipeline.explode_documents(duckdb.from_arrow(table), "observed")
    assert exploded.row(0) == ("d0", "/rpm", "900", "number")


@pytest.mark.parametrize("sides", [list, as_text], ids=["structs", "text"])
def test_a_delta_table_is_its_current_rows(run, sides):
    folder = Path("my lake/twins")
    write_deltalake(folder, pa.Table.from_pylist(sides(RECORDS[2000:])), partition_by="site")
    write_deltalake(folder, pa.Table.from_pylist(sides(RECORDS[:100])), mode="overwrite")
    write_deltalake(folder, pa.Table.from_pylist(sides(RECORDS[100:2000])), mode="append")
    DeltaTable(folder).delete("doc_id = 'd0'")
    report = run(inputs=folder, **SITE)
    assert report.warnings == []
    assert report.manifest["inputs"][0]["delta_tables"] == [{"table": str(folder), "version": 3}]
    assert report.tables() == run(RECORDS[1:2000], day=2, **SITE).tables()


def test_a_delta_table_that_is_written_to_meanwhile_is_read_as_one_version():
    write_deltalake("twins", pa.Table.from_pylist(fleet(3)))

    def overwrite(stage, done, _):
        if (stage, done) == ("reading", 0):
            write_deltalake("twins", pa.Table.from_pylist(fleet(50)), mode="overwrite")

    # The file is read first, so the table changes between the run's start and its own turn.
    inputs = [write_lines("more.jsonl", [pair("x", {"v": 1}, {})]), "twins"]
    summary = pipeline.run(pipeline.Job(inputs=inputs, out="report"), progress=overwrite)
    assert DeltaTable("twins").version() == 1
    assert summary.documents == 4


def test_a_delta_table_that_has_lost_a_file_or_is_given_in_part(cli, run):
    assert cli("run", FAULTS / "delta", "--out", "report", "--json").json["records"] == 3
    part = cli("run", FAULTS / "delta/*.parquet", "--out", "other")
    assert (part.code, "give the table's own folder" in part.err) == (2, True)
    for _ in range(2):
        write_deltalake("twins", pa.Table.from_pylist(fleet(3)), mode="append")
    assert cli("run", "twins", "--id-from-path", "--out", "other").code == 2
    next(Path("twins").glob("*.parquet")).unlink()
    with pytest.raises(pipeline.TransientError, match="cannot read twins"):
        run(inputs="twins", out="other")


@pytest.mark.parametrize("name", ["my%20twins", "a%2Fb/twins", "50% #1?", "a\\b"])
def test_a_delta_table_under_any_name(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    write_deltalake("my twins", pa.Table.from_pylist(fleet(1)))
    write_deltalake("twins", pa.Table.from_pylist(RECORDS[:9]), partition_by="site")
    Path(name).parent.mkdir(exist_ok=True)
    Path("twins").rename(name)
    files = sorted(Path(name).rglob("*"))
    assert run(inputs=name, **SITE).tables() == run(RECORDS[:9], day=2, **SITE).tables()
    gc.collect()
    assert list(Path(tempfile.gettempdir()).iterdir()) == []
    assert sorted(Path(name).rglob("*")) == files


@pytest.mark.parametrize(
    ("version", "feature", "named"),
    [(3, "typeWidening", "TypeWidening"), (3, "unheardOf", "unheardOf"), (4, None, "version 4")],
)
def test_a_delta_feature_that_the_reader_lacks_is_no_case_for_a_retry(cli, version, feature, named):
    write_deltalake("twins", pa.Table.from_pylist(fleet(1)))
    protocol = {"minReaderVersion": version, "minWriterVersion": 7, "writerFeatures": []}
    protocol |= {"readerFeatures": [feature], "writerFeatures": [feature]} if feature else {}
    write_lines(f"twins/_delta_log/{1:020}.json", [{"protocol": protocol}])
    outcome = cli("run", "twins", "--out", "report")
    assert outcome.code == 2
    assert named in outcome.err


def as_variants(records):
    """DuckDB reads JSON numbers into a VARIANT as integers and doubles."""
    rows = pa.Table.from_pylist(as_text(records))
    db = duckdb.connect()
    db.register("texts", rows)
    sides = "target::JSON::VARIANT AS target, observed::JSON::VARIANT AS observed"
    return db.sql(f"SELECT * REPLACE ({sides}) FROM texts")


def test_variant_columns_shredded_and_whole(run):
    odd = {"n": 2**53 + 1, "s": "5", "z": None, "e": {}, "l": [1, "a", [], 2.5], "A": 1, "a": True}
    records = [*RECORDS, pair("odd", odd, {"n": 2**53, "s": 5}, site="Oslo")]
    as_variants(records).to_parquet("[1].parquet")
    as_variants(records[:5]).to_parquet("1.parquet")
    assert "typed_value" in pq.read_schema("[1].parquet")[1].type.names
    twin = run(records, day=2, **SITE).tables()
    assert run(inputs="[1].parquet", **SITE).tables() == twin
    with pytest.raises(pipeline.UsageError, match=r"(?s)the column 'target' .* shredded"):
        run(inputs=pq.read_table("1.parquet"))
    write_deltalake("twins", as_variants(records))
    for whole in (as_variants(records), "twins"):
        assert run(inputs=whole, **SITE).tables() == twin


def test_a_variant_is_never_compared_as_its_encoding(run):
    twin = run(RECORDS[:5], day=2, **SITE).tables()
    whole = as_variants(RECORDS[:5]).to_arrow_table()
    as_variants(RECORDS[:5]).to_parquet("shredded.parquet")
    for write in (pq.write_table, lambda table, file: pl.DataFrame(table).write_parquet(file)):
        write(pa.table(whole.columns, whole.column_names), "again.parquet")
        assert run(inputs="again.parquet", **SITE).tables() == twin
        write(pq.read_table("shredded.parquet"), "again.parquet")
        with pytest.raises(pipeline.UsageError, match="'target' is a shredded VARIANT that has"):
            run(inputs="again.parquet", **SITE)


def test_a_struct_that_only_has_a_variants_names():
    side = [{"message": {"metadata": b"from=7", "value": b"hello"}}]
    leaves = pipeline.compare_pairs(pa.table({"target": side, "observed": side}))
    assert leaves["path"].to_list() == ["/message/metadata", "/message/value"]


def test_a_null_variant_in_a_map(run):
    tags = "MAP {'gone': NULL::VARIANT, 'kept': [5]::VARIANT}"
    side = f"{{'tags': {tags}, 'at': TIMESTAMP '2026-03-01'}}"
    rows = f"SELECT 'a' AS doc_id, {side} AS target, {side} AS observed, {tags} AS unused"
    write_deltalake("twins", duckdb.connect().sql(rows))
    (file,) = Path("twins").glob("*.parquet")
    pq.write_table(pq.read_table(file), "spark.parquet", use_deprecated_int96_timestamps=True)
    for given in ("twins", "spark.parquet"):
        found = run(inputs=given).rows("leaves", "path, target_value", "path LIKE '/tags/%'")
        assert found == [("/tags/gone", "null"), ("/tags/kept/0", "5")]


def test_workers_share_a_file_of_shredded_variants(run):
    records = [pair(f"d{n}", {"v": n, "s": f"{n**9:x}" * 9}, {"v": n}) for n in range(30_000)]
    as_variants(records).to_parquet("f.parquet", row_group_size=4096)
    report = run(inputs="f.parquet", workers=2)
    assert len(report.manifest["files"]) > 6
    assert report.rows("leaves", "count(*)", "doc_id = 'd' || target_value") == [(30_000,)]


def test_a_variant_as_part_of_a_document_keeps_its_decimals(run):
    value = "{'bar': 4.10::DECIMAL(5, 2)}::VARIANT"
    sql(f"COPY (SELECT 'a' AS doc_id, {value} AS pump, NULL::VARIANT AS fan) TO 'f.parquet'")
    report = run(target="f.parquet", observed=pl.DataFrame({"doc_id": ["a"]}))
    assert report.rows("leaves", "path, target_value") == [("/pump/bar", "4.10")]


def test_compare_is_the_job(run):
    settings = {"rules": SAMPLES / "rules.yaml", "labels": {"site": "/site"}}
    table = pq.read_table(SAMPLES / "fleet.parquet")
    report = run(inputs=SAMPLES / "fleet.parquet", **settings)
    layout = pipeline.Layout(labels=settings["labels"])
    found = pipeline.compare(table, settings["rules"], layout=layout, run_date=date(2026, 3, 1))
    assert found.warnings == report.warnings
    for name in ("leaves", "documents"):
        frame = getattr(found, name).to_arrow()
        assert duckdb.from_arrow(frame).order("ALL").fetchall() == report.rows(name)
    assert found.leaves.schema == pipeline.compare_pairs(table[:1]).schema


def test_compare_keeps_bad_rows_secrets_and_the_layout():
    rows = [
        {"id": "a", "at": 1, "want": '{"psk": "S3CR"}', "got": '{"psk": "S3CR"}'},
        {"id": "a", "at": 2, "want": '{"psk": "S3CR"}', "got": '{"psk": "S3CR!"}'},
        {"id": "bad", "at": 1, "want": '{"psk": "S3CR', "got": "{}"},
    ]
    pointers = {"id_at": "/id", "target_at": "/want", "observed_at": "/got", "latest_by": "/at"}
    layout = pipeline.Layout(**pointers, labels={"key": "/got/psk"})
    found = pipeline.compare(pl.DataFrame(rows), {"secret_fields": ["/psk"]}, layout=layout)
    assert found.documents.select("doc_id", "conforms").rows() == [("a", False)]
    assert found.rejects.select("record", "doc_id", "reason").rows() == [(3, "bad", "invalid_json")]
    frames = (found.leaves, found.documents, found.rejects)
    assert "S3CR" not in str([found.warnings, *(frame.rows() for frame in frames)])
    assert list(Path().iterdir()) == []
    assert fsspec.filesystem("memory").find("/") == []


@pytest.mark.parametrize("rows", [0, 2])
def test_compare_raises_nothing_when_no_row_is_good(rows):
    found = pipeline.compare(pl.DataFrame({"desired": ["{}"] * 2, "reported": ["{}"] * 2})[:rows])
    assert [len(one) for one in (found.leaves, found.documents, found.rejects)] == [0, 0, rows]
    assert ("no target at /target" if rows else "no records") in found.warnings[0]
