"""`--inventory`: the owner's list of the fleet."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import fleet, lines, pair, write, write_lines

CLEAN = 'id,site,hall\n007,"Oslo, Kai",01\nb,Zürich,\ngone,Lyon,2\n'
ROWS = [
    {"id": "007", "site": "Oslo, Kai", "hall": "01"},
    {"id": "b", "site": "Zürich", "hall": None},
    {"id": "gone", "site": "Lyon", "hall": "2"},
]
RECORDS = [pair(name, {"v": 1}, {"v": 1}) for name in ("007", "b")]
DOCUMENTS = [
    ("007", True, "compared", {"hall": "01", "site": "Oslo, Kai"}),
    ("b", True, "compared", {"site": "Zürich"}),
    ("gone", False, "silent", {"hall": "2", "site": "Lyon"}),
]
COLUMNS = "doc_id, conforms, presence, labels"


def parquet(rows):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue().to_pybytes()


SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeffid;site;hall;;\r\n007;Oslo, Kai;01;;\r\n;;;;\r\nb;Zürich;;;\r\ngone;Lyon;2;;",
    "declared.csv": "sep=;\nid;site;hall\n007;Oslo, Kai;01\nb;Zürich;\ngone;Lyon;2\n",
    "typed.txt": '\n id , site, hall\n007, "Oslo, Kai", 01\n\nb , Zürich\r\ngone,Lyon,2,\n  \n',
    "quoted.csv": '"id","site","hall"\r="007","Oslo, Kai","01"\r"b","Zürich",""\r"gone",Lyon,2',
    "tabs.tsv": "id\tsite\thall\n007\tOslo, Kai\t01\nb\tZürich\t\ngone\tLyon\t2\n",
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "rows.jsonl": lines(ROWS),
    "rows.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_is_read_as_people_save_it(run, name):
    report = run(RECORDS, inventory=write(name, SAVED[name]))
    assert report.rows("documents", COLUMNS) == DOCUMENTS
    assert report.warnings == []
    assert [report.counts[one] for one in ("documents", "silent", "untargeted")] == [3, 1, 0]
    assert report.manifest["inventory"]["without_record"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id\na\n\nb\na\n", "lines 2 and 5 have the same id"),
        ("a.csv", "id,site\n,Oslo\n", "line 2 has no id in its first column"),
        ("a.csv", "id,site,site\na,1,2\n", "columns 2 and 3 have the same name"),
        ("a.csv", "Our fleet\nid;site\na;Oslo\n", "any title above the names"),
        ("a.csv", "Our fleet,\nid,site\na,Oslo\n", "any title above the names"),
        ("a.csv", "id,site\na,Oslo, Kai\n", "line 2 has a cell in a column"),
        ("a.csv", "id;site,hall\na;b,c\n", "its separator is not clear"),
        ("a.csv", 'id,site\na,"Oslo\nb,Lyon\n', "a quote from line 2 on"),
        ("a.csv", "id\n3.52099E+14\n", "a spreadsheet has rounded the id on line 2"),
        ("a.csv", "id\nb\n2E+12\n", "a spreadsheet has rounded the id on line 3"),
        ("a.csv", 'id,site\n"b"x,Oslo\n', "a quote from line 2 on"),
        ("a.csv", "id\n7\nB\n", "none of the devices; it has '7' where a record has '007'"),
        ("a.csv", "id,site\nx,y\n", "none of the devices; no id such as '007'"),
        ("a.csv", "007,Oslo\nb,Lyon\n", "it starts with the device 007"),
        ("a.csv", "id,site\n", "it lists no device"),
        ("a.csv", CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "CSV UTF-8"),
        ("a.txt", lines(ROWS), "end its name with .jsonl"),
        ("a.jsonl", lines([ROWS[0], "{"]), "line 2: the record is not JSON"),
        ("a.jsonl", lines([ROWS[0], {"site": "x"}]), "line 2 has no column 'id'"),
        ("a.parquet", parquet([{"id": None, "site": "x"}, {"id": "a"}]), "line 1 has no id"),
        ("a.parquet", parquet([{"id": 7.0}]), "neither a string nor an integer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_is_refused_with_the_cause(run, name, content, message):
    with pytest.raises(pipeline.UsageError, match=f"the inventory {name}: .*{message}"):
        run(RECORDS, inventory=write(name, content))


def test_the_id_may_be_in_another_column(run):
    inventory = write("a.csv", "site,serial\nOslo,007\nLyon,b\n")
    assert run(RECORDS, inventory=inventory, inventory_id="serial").warnings == []
    with pytest.raises(pipeline.UsageError, match="their ids are in its column 'serial'"):
        run(RECORDS, inventory=inventory)
    with pytest.raises(pipeline.UsageError, match=r"no column 'id', only \*\*\*, serial"):
        run(RECORDS, inventory=inventory, inventory_id="id")


def test_white_space_after_a_closing_quote_is_no_part_of_the_cell(run):
    inventory = write("a.csv", 'id;site\r\n"007"  ;"say ""hi"" ; bye" \r\n"b"\t;Lyon\r\n')
    assert run(RECORDS, inventory=inventory).rows("documents", "doc_id, labels.site") == [
        ("007", 'say "hi" ; bye'),
        ("b", "Lyon"),
    ]


def test_zeros_that_a_spreadsheet_dropped_are_named(run):
    assert run(RECORDS, inventory=write("a.csv", "id\n7\nb\n")).warnings == [
        "devices that the inventory does not list (1), such as 007;"
        " it has '7' where a record has '007', and ids have to be equal"
    ]


def test_a_device_cannot_choose_its_own_overrides(run):
    records = [pair(name, {"v": 1}, {"v": 2}, site="lab", model="m") for name in "abcd"]
    rules = {"overrides": [{"when": {"site": "lab"}, "default_tolerance_ratio": 1}]}
    inventory = write("a.csv", "id,site\na,Oslo\nb,\nc,lab\n")
    labels = {"site": "/site", "model": "/model"}
    report = run(records, rules=rules, labels=labels, inventory=inventory)
    assert report.rows("documents", "doc_id, conforms, labels") == [
        ("a", False, {"model": "m", "site": "Oslo"}),
        ("b", False, {"model": "m"}),
        ("c", True, {"model": "m", "site": "lab"}),
        ("d", True, {"model": "m", "site": "lab"}),
    ]
    assert report.warnings == ["devices that the inventory does not list (1), such as d"]
    assert run(records, rules=rules, inventory=inventory).counts["conforming"] == 1
    with pytest.raises(pipeline.UsageError, match=r"when\.site: no such label"):
        run(records, rules=rules, inventory=write("a.csv", "id,Site\na,lab\n"))


def test_with_feeds_a_device_gets_one_document_or_its_reject(run):
    target = write_lines("t.jsonl", [{"doc_id": name, "v": 1} for name in ("both", "quiet", "bad")])
    observed = [{"doc_id": "both", "v": 1, "m": "quiet"}, {"doc_id": "bad", "m": 1.5}]
    feeds = {"target": target, "observed": write_lines("o.jsonl", observed)}
    feeds["inventory"] = write("a.csv", "id,n\nboth,1\nquiet,2\nbad,3\ngone,4\n")
    assert run(**feeds).rows("documents", "doc_id, presence, missing_in_observed, labels.n") == [
        ("bad", "compared", 1, "3"),
        ("both", "compared", 0, "1"),
        ("gone", "silent", 0, "4"),
        ("quiet", "silent", 1, "2"),
    ]
    golden = run(**feeds, target_key="/m")
    assert golden.rows("documents", "doc_id, presence, missing_in_observed") == [
        ("both", "compared", 0),
        ("gone", "silent", 0),
        ("quiet", "silent", 0),
    ]


def test_the_gate_and_the_morning_see_a_device_with_no_record(cli, run):
    run(RECORDS, inventory=write("a.csv", CLEAN))
    limits = "--run-date", "latest", "--max-nonconforming", "1", "--max-absent", "0"
    assert cli("check", "report", *limits).code == 3
    assert "1 silent" in cli("summary", "report", "--where", "site=Lyon").out
    assert "silent on 2026-03-01" in cli("show", "report", "gone").out
    assert cli("html", "report", "--out", "page.html").code == 0


def test_each_of_many_devices_gets_its_own_row(run):
    listed = "".join(f"d{n},{n}\n" for n in reversed(range(5, 70_000)))
    report = run(fleet(45_000), inventory=write("a.csv", f"id,n\n{listed}"), workers=2)
    assert report.rows("documents", "count(*)", "doc_id = 'd' || labels.n") == [(69_995,)]
    assert (report.counts["documents"], report.counts["silent"]) == (70_000, 25_000)
