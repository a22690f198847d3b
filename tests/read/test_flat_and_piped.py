"""CSV, `--nest` and standard input give the rows of their JSONL twins."""

import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import UsageError
from pipeline.read.files.finding import FileOptions, OwnFiles, find_files
from pipeline.read.files.formats.csv import CsvTable
from pipeline.syntax.values import MAX_RECORD_BYTES
from tests.read.test_inventory import parquet
from tests.support import Report, fleet, lines, pair, start, write, write_lines

CLEAN = (
    "doc_id,target.pump.bar,target.name,observed.pump.bar,observed.name\n"
    '007,4.0,"Oslo, Kai",4.10,"say ""hi"" , bye"\n'
    'b,5,Zürich,," Zürich "\n'
    'c,,"two\n""lines"" ,",1,NULL\n'
)
TWIN = [
    pair(
        "007",
        {"pump": {"bar": "4.0"}, "name": "Oslo, Kai"},
        {"pump": {"bar": "4.10"}, "name": 'say "hi" , bye'},
    ),
    pair("b", {"pump": {"bar": "5"}, "name": "Zürich"}, {"name": " Zürich "}),
    pair("c", {"name": 'two\n"lines" ,'}, {"pump": {"bar": "1"}, "name": "NULL"}),
]
FLAT = [
    {
        "doc_id": record["doc_id"],
        **{f"{side}.name": record[side]["name"] for side in ("target", "observed")},
        **{f"{s}.pump.bar": record[s].get("pump", {}).get("bar") for s in ("target", "observed")},
    }
    for record in TWIN
]


def respelled(separator, around="", end="\n"):
    rows = [list(FLAT[0]), *(row.values() for row in FLAT)]
    quoted = (
        [around + '"{}"'.format((c or "").replace('"', '""')) + around for c in r] for r in rows
    )
    return "".join(separator.join(cells) + end for cells in quoted)


SAVED = {
    "clean.csv": CLEAN,
    "excel.csv": "\ufeff" + respelled(";", end=";;\r\n") + ";;;;\r\n",
    "declared.csv": "sep=|\n" + respelled("|"),
    "typed.txt": "\n" + respelled(",", around="  ", end="\n\n"),
    "tabs.tsv": respelled("\t", end="\r"),
    "formula.csv": CLEAN.replace("007", '="007"').rstrip(),
    "joined.csv": CLEAN.replace("b,5", "\ufeff" + CLEAN.partition("007")[0] + "b,5"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "flat.parquet": parquet(FLAT),
    "flat.jsonl": lines({name: v for name, v in row.items() if v} for row in FLAT),
}


@pytest.mark.parametrize("name", SAVED)
def test_flat_records_as_people_save_them(run, name):
    report = run(inputs=write(name, SAVED[name]), format="csv", nest=".")
    assert report.warnings == []
    assert report.tables() == run(TWIN, day=2).tables()


@given(
    rows=st.lists(st.lists(st.text(' \t\n\r",;|a\\é'), min_size=2, max_size=2)),
    separator=st.sampled_from(",;\t|"),
)
def test_a_cell_in_quotes_is_read_as_it_was_written(rows, separator):
    rows = [["id", "a", "b"], *([f"d{n}", *cells] for n, cells in enumerate(rows))]
    with open("a.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)
    (file,) = find_files(["a.csv"], FileOptions(), OwnFiles("", frozenset())).files
    assert [cells for _, cells in CsvTable(file, ["id"]).rows()] == rows


def test_csv_with_json_in_its_cells_and_as_a_feed(run):
    long = json.dumps({"v": "x" * 200_000}).replace('"', '""')
    report = run(
        inputs=write("a.csv", f'target,observed\n"{long}","{long}"\n{{,{{}}\n'), format="csv"
    )
    assert report.statuses() == [("a.csv:1", "/v", "in_tolerance")]
    assert report.rejects() == [(2, None, "invalid_json")]

    feeds = {
        "target": write_lines("t.jsonl", [{"doc_id": 7, "pump": {"bar": 4, "psk": "S3CR"}}]),
        "observed": write("in/o.csv", "doc_id;pump__bar;pump__psk\n7;4.0;S3CR!\n").parent,
    }
    rules = {"numeric_strings": ["/*"], "secret_fields": ["/pump/psk"]}
    report = run(**feeds, format="csv", nest="__", rules=rules)
    assert report.rows("leaves", "path, status, observed_value") == [
        ("/pump/bar", "in_tolerance", "4.0"),
        ("/pump/psk", "out_of_tolerance", "***"),
    ]


def test_a_cell_too_many_costs_its_row_and_a_number_tells_the_latest(run):
    rows = "".join(f"d{n % 9000},{n},1,{'4,15' if n == 21_000 else n}\n" for n in range(1, 25_000))
    file = write("a.csv", f"doc_id,seq,target.v,observed.v\n{rows}")
    report = run(inputs=file, format="csv", nest=".", latest_by="/seq")
    assert report.rejects() == [(21_000, None, "invalid_record")]
    assert report.rows("leaves", "observed_value", "doc_id = 'd1'") == [("18001",)]


OVER = MAX_RECORD_BYTES + 1
LARGE_CELLS = {
    "bare": "x" * OVER,
    "many": "," * 2 * OVER,
    "quoted, in many lines": '"' + ("d9,1,1" * 20 + '""\r\n') * (OVER // 100) + '"',
    "cut between two quotes": '"' + "x" * (OVER - 4) + '"",\nd9,1,1\n"',
    "cut before a quote": "x" * (OVER - 3) + ',"\nd9,1,1\n"',
}


@pytest.mark.parametrize("name", LARGE_CELLS)
def test_a_row_over_the_limit_costs_only_itself(run, name):
    large = f"1,{LARGE_CELLS[name]}"
    file = write("a.csv", f"target.v,observed.v,doc_id\n{large},d1\n1,1,d2\n1,2,d3\n{large},d4")
    report = run(inputs=file, nest=".")
    assert report.rejects() == [(1, None, "too_large"), (4, None, "too_large")]
    assert report.statuses() == [("d2", "/v", "in_tolerance"), ("d3", "/v", "out_of_tolerance")]


@pytest.mark.parametrize("end", ["", '2,"Oslo, Kai"\n'])
def test_a_stray_quote_does_not_pass_for_a_large_cell(run, end):
    rows = f"1,{'x' * 1000}\n" * (OVER // 1000)
    with pytest.raises(UsageError, match="a quote from line 3 on has no partner"):
        run(inputs=write("a.csv", f'doc_id,a\n0,0\n1,"open\n{rows}{end}'), nest=".")


@pytest.mark.parametrize(("before", "line"), [("", 1), ("id,site\nd1,Oslo\nd2,", 3)])
def test_a_header_or_an_inventorys_row_over_the_limit_is_named(run, before, line):
    with pytest.raises(UsageError, match=f"line {line}: the record is larger than 16 MiB"):
        run(fleet(2), inventory=write("a.csv", before + "x" * OVER))


def test_a_csv_file_as_one_document(run):
    write("t/sw1.csv", "mtu\n1500\n")
    write("o/sw1.csv", "mtu\n9000\n")
    report = run(target="t", observed="o", format="csv", id_from_path=True)
    assert report.statuses() == [("sw1", "/mtu", "out_of_tolerance")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("doc_id,a.b,a\n1,2,\n", "both a value and an object (column 2 and column 3)"),
        ("doc_id,a,a.b.c\n1,,2\n", "both a value and an object (column 2 and column 3)"),
        (f"doc_id,{'a.' * 40}\n1,2\n", "over 32 parts"),
        ("doc_id,a,a\n1,2,3\n", "columns 2 and 3 have the same name"),
        ('doc_id,a\n1,"open\n2,b\n', "a quote from line 2 on"),
        ("doc_id,a\n1,4,15\n", "line 2 has a cell in a column"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (parquet(FLAT), "not text in UTF-8"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_is_refused_with_the_cause(cli, content, message):
    outcome = cli("run", write("a.csv", content), "--format", "csv", "--nest", ".", "--out", "out")
    assert outcome.code == 2
    assert "a.csv" in outcome.err
    assert message in outcome.err


def test_a_record_whose_names_clash_is_a_reject_with_its_id(run):
    report = run([*fleet(2), pair("clash", {}, {}) | {"target.v": 1}], nest=".")
    assert report.rejects() == [(3, "clash", "invalid_record")]


@pytest.fixture
def piped(cli, monkeypatch):
    def run_on(content, *arguments):
        content = content.encode() if isinstance(content, str) else content
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return cli("run", *arguments, "--out", "piped", "--run-date", "2026-03-01")

    return run_on


PIPED = {
    "jsonl": (lines(TWIN), []),
    "no last line break": (lines(TWIN).rstrip(), []),
    "json": (json.dumps(TWIN, indent=1), ["--format", "json"]),
    "end to end": ("".join(map(json.dumps, TWIN)), ["--format", "json"]),
    "indented": ("\n".join(json.dumps(one, indent=1) for one in TWIN), ["--format", "json"]),
    "parquet": (parquet(FLAT), ["--format", "parquet", "--nest", "."]),
    "csv": (CLEAN, ["--format", "csv", "--nest", "."]),
}


@pytest.mark.parametrize("name", PIPED)
def test_standard_input_whole_and_cut(piped, run, name):
    content, flags = PIPED[name]
    for lost in (9, 14):
        outcome = piped(content[:-lost], "-", *flags)
        assert (outcome.code, "standard input" in outcome.err) == (1, True), outcome.err
    assert not Path("piped/run_date=2026-03-01").exists()
    assert piped(content, "-", *flags).code == 0
    assert Report("piped/run_date=2026-03-01").tables() == run(TWIN).tables()


@pytest.mark.parametrize(
    ("content", "format_"), [("", "jsonl"), ("\n \n", "jsonl"), ("[]", "json"), ("id,v\n", "csv")]
)
def test_empty_standard_input_may_be_retried(piped, content, format_):
    target = write_lines("t.jsonl", [{"doc_id": "a", "v": 1}])
    outcome = piped(content, "--target", target, "--observed", "-", "--format", format_)
    assert (outcome.code, "standard input is empty" in outcome.err) == (1, True)


def test_standard_input_in_a_job_file_with_a_bad_line(piped):
    write("jobs/job.yaml", "inputs: '-'\n")
    assert (
        piped(lines(["{", {"target": {"v": 1}, "observed": {}}]), "--job", "jobs/job.yaml").code
        == 0
    )
    report = Report("piped/run_date=2026-03-01")
    assert report.rows("rejects", "source, record") == [("standard input", 1)]
    assert report.rows("documents", "doc_id") == [("stdin:2",)]


def test_what_standard_input_cannot_be(piped):
    assert "only once" in piped("{}", "--target", "-", "--observed", "-").err
    assert "needs files" in piped("{}", "-", "--id-from-path").err
    assert "standard input:1: the record is not JSON" in piped(CLEAN, "-").err


def test_a_real_pipe_is_shared_among_workers():
    records = lines(fleet(20_000, observed=2, leaves=10)).decode()
    process = start("run", "-", "--out", "report", "--workers", 2, "--json", stdin=subprocess.PIPE)
    out, _ = process.communicate(records)
    summary = json.loads(out)
    assert summary["leaves"]["out_of_tolerance"] == 200_000
    assert len(list(Path(summary["report"], "leaves").iterdir())) > 1
