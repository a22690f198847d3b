"""A CSV export with what spreadsheets put around it, and cells that have no types."""

import pytest

import pipeline
from tests.secrets.test_secrets import everything_in
from tests.support import fleet, write, write_lines

TABLE = "Tag,Site,Bar\np1,Oslo,4\np2,Lyon,5\n"
SHEETS = {
    "a title": f'Pumps; all "sites, March\n\n{TABLE}',
    "a title that Excel padded": f"Pumps,,\nExported,2026-03-01,\n,,\n{TABLE}",
    "the id's name as a title": f"Tag\n{TABLE}",
    "a title in brackets": f"[Pumps]\n{TABLE}",
    "PowerShell, twice": "".join(
        f'#TYPE Pump\r\n"Tag","Site","Bar"\r\n{row}\r\n' for row in TABLE.split()[1:]
    ),
    "a declared separator": "sep=;\nPumps\n" + TABLE.replace(",", ";"),
    "units": TABLE.replace("Bar\n", "Bar\n,,bar\n"),
    "a total": f"{TABLE}TOTAL,,9\n\n",
    "a total and a footer": f"{TABLE}Total,,9\n\nExported on Monday,,\n",
    "sqlcmd, with its total": TABLE.replace("Bar\n", "Bar\n---,----,---\n")
    + "\n(2 rows affected)\n",
    "a total beside no id": "Site,Tag,Bar\nOslo,p1,4\nLyon,p2,5\nGrand total,,9\n",
}


@pytest.mark.parametrize("name", SHEETS)
def test_a_sheet_gives_the_devices_of_its_table(run, name):
    settings = {
        "id_at": "/tag",
        "labels": {"site": "/SITE"},
        "layers": write("base.yaml", "Bar: 4"),
    }
    report = run(
        observed=write("a.csv", SHEETS[name]), rules={"allow_unexpected": True}, **settings
    )
    assert report.rows("documents", "doc_id, labels.site, conforms") == [
        ("p1", "Oslo", True),
        ("p2", "Lyon", False),
    ]
    assert report.rejects() == []
    assert len(report.warnings) == ("total" in name or name == "units")


def test_the_rows_that_are_left_out_are_named_by_their_lines(run):
    sheet = write("a.csv", "Pumps\nid,v\n,S3CR\nTotal,1\nd0,1\n,1\ntotal,S3CR\n")
    inventory = write("list.csv", "Our fleet\n\nID;site\nd0;Oslo\nTotal;Lyon\nTotal;2\n")
    report = run(observed=sheet, id_at="/id", layers=write("a.yaml", "v: 1"), inventory=inventory)
    assert report.rows("documents", "doc_id", "conforms") == [("Total",), ("d0",)]
    assert report.counts["rejects"] == 1
    assert report.warnings == [
        "rows of CSV files were left out: a.csv:3, under the header with no id, a.csv:7, a total,"
        " list.csv:6, a total"
    ]


def test_of_two_columns_that_differ_in_case_a_pointer_needs_the_right_one(run):
    settings = {"observed": write("a.csv", "ID,Id,v\na,b,1\n"), "layers": write("a.yaml", "v: 1")}
    assert run(**settings, id_at="/Id").rows("documents", "doc_id") == [("b",)]
    with pytest.raises(pipeline.UsageError, match="has anything at --id-at /id"):
        run(**settings, id_at="/id")


def test_a_label_in_another_case_is_still_secret(run):
    sheet = write("a.csv", "Doc_ID,Target.Door,Observed.Door\na,S3CR,S3CR\n")
    run(inputs=sheet, nest=".", labels={"d": "/OBSERVED/door"}, rules={"secret_fields": ["/door"]})
    assert "S3CR" not in everything_in("report")


@pytest.mark.parametrize("ids", [["a|1", "b|2"], ["Doe, J", "b"], ["a", "b;2"]])
def test_a_file_of_one_column_has_no_separator(run, ids):
    records = [record | {"doc_id": one} for record, one in zip(fleet(2), ids, strict=True)]
    report = run(records, inventory=write("list.csv", "\n".join(["name", *ids, ""])))
    assert (report.counts["documents"], report.warnings) == (2, [])


BAR = {"tolerances": [{"field": "/v", "tolerance_abs": 0.2}]}
AGREES, DIFFERS, MISMATCH = "in_tolerance", "out_of_tolerance", "type_mismatch"


@pytest.mark.parametrize(
    ("target", "cell", "rules", "status"),
    [
        ("8883", "8883", {}, AGREES),
        ("7", "007", {}, AGREES),
        ("0.5", "+,50", {}, AGREES),
        ("1000", "1,00E+03", {}, AGREES),
        ("4.0", "4.2", BAR, AGREES),
        ("4.0", "4,21", BAR, DIFFERS),
        ("1234.5", "1.234,5", {}, MISMATCH),
        ("1", "TRUE", {}, MISMATCH),
        ("true", "TRUE", {}, AGREES),
        ("true", "False", {}, DIFFERS),
        ("true", "1", {}, MISMATCH),
        ('"2.10"', "2.1", {}, DIFFERS),
        ('"2.10"', "2.10", BAR, AGREES),
        ('"true"', "true", {}, AGREES),
        ('"x"', "59,5", {"expect": [{"field": "/v", "max": 60}]}, AGREES),
        ("1", "61", {"expect": [{"field": "/v", "max": 60}]}, DIFFERS),
        ("1", "2", {"expect": [{"field": "/v", "one_of": [1, 2]}]}, AGREES),
        ("1", "12", {"expect": [{"field": "/v", "matches": "1."}]}, AGREES),
    ],
)
def test_a_cell_takes_the_type_that_it_meets(run, target, cell, rules, status):
    typed = write("typed.jsonl", f'{{"doc_id": "a", "v": {target}}}')
    sheet = write("a.csv", f"doc_id;v\na;{cell}\n")
    assert run(target=typed, observed=sheet, rules=rules).statuses() == [("a", "/v", status)]
    if "expect" not in rules:
        assert run(target=sheet, observed=typed, rules=rules).statuses() == [("a", "/v", status)]


def test_two_cells_are_numbers_only_under_a_tolerance(run):
    sheet = 'doc_id,target.v,observed.v,target.w,observed.w\na,4.0,4.10,2.10,2.1\nb,4,"4,1",x,x\n'
    assert run(inputs=write("a.csv", sheet), nest=".", rules=BAR).statuses() == [
        ("a", "/v", AGREES),
        ("a", "/w", DIFFERS),
        ("b", "/v", MISMATCH),
        ("b", "/w", AGREES),
    ]


def test_json_keeps_its_types_in_a_cell_and_beside_a_sheet(run):
    sheet = write("a.csv", 'doc_id;state\na;"{""v"": ""1""}"\n')
    base = write("base.yaml", "v: 1")
    assert run(observed=sheet, observed_at="/state", layers=base).statuses() == [
        ("a", "/v", MISMATCH)
    ]
    both = [write("a.csv", "doc_id;v\na;1\n"), write_lines("b.jsonl", [{"doc_id": "b", "v": "1"}])]
    assert run(observed=both, layers=base).statuses() == [
        ("a", "/v", AGREES),
        ("b", "/v", MISMATCH),
    ]


def test_peers_vote_on_cells_as_numbers_under_a_tolerance(run):
    rows = [f"d{n};{cell}" for n, cell in enumerate(["4,0", "4,1", "3,9", "4.05", "4", "9,5"])]
    report = run(observed=write("a.csv", "\n".join(["doc_id;v", *rows])), peers=True, rules=BAR)
    assert report.rows("leaves", "doc_id, observed_value, delta", "deviates") == [
        ("d5", "9.5", 5.5)
    ]
