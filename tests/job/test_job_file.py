"""`run --job`, and what a job that runs every night needs: a name, and an offset for staleness."""

import json
from datetime import date
from pathlib import Path

import jsonschema
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

import pipeline
from pipeline.cli import app
from pipeline.job.job_file import job_file_model
from pipeline.job.settings import RUN_OPTIONS
from pipeline.report.format import today
from tests.support import Report, fleet, pair, write, write_lines

YAML = """\
inputs: export/{date}.jsonl
out: report
rules: [rules.json]
name: 2024
run_date: 2026-03-01
labels: {site: /site}
"""
TOML = """\
inputs = ["export/{date}.jsonl"]
out = "report"
rules = "rules.json"
name = "2024"
run_date = 2026-03-01
labels.site = "/site"
"""
KEYS = {
    "inputs": "export/{date}.jsonl",
    "out": "report",
    "rules": "rules.json",
    "name": "2024",
    "run_date": "2026-03-01",
    "labels": {"site": "/site"},
}


@pytest.fixture(autouse=True)
def _a_fleet(_in_its_own_folder):
    for day in ("2026-03-01", "2026-03-02", today()):
        write_lines(f"oslo/export/{day}.jsonl", [pair(str(day), {"v": 100}, {"v": 101}, site="x")])
    write("oslo/rules.json", '{"default_tolerance_ratio": 0.1}')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.yaml", YAML),
        ("job.YML", "\ufeff---\n# Oslo\n" + YAML.replace("\n", " \r\n") + "metrics:\n"),
        ("job.toml", TOML),
        ("job.json", json.dumps(KEYS | {"$schema": "job.schema.json"})),
    ],
    ids=lambda value: value[:8],
)
def test_paths_are_relative_to_the_file_and_have_the_date(cli, name, text):
    assert cli("run", "--job", write(f"oslo/{name}", text)).code == 0
    report = Report("oslo/report/run_date=2026-03-01")
    assert report.rows("documents", "doc_id, conforms, labels") == [
        ("2026-03-01", True, {"site": "x"})
    ]
    assert report.manifest["name"] == "2024"


def test_a_flag_beats_the_file(cli):
    job = write("oslo/job.yaml", YAML + "only_deviations: true\njson: true")
    flags = "--run-date", "2026-03-02", "--out", "here", "--label", "v=/target/v", "--every-leaf"
    assert cli("run", "--job", job, *flags, "--rules", write("none.json", "{}")).json["documents"]
    report = Report("here/run_date=2026-03-02")
    assert report.rows("documents", "doc_id, conforms, labels") == [
        ("2026-03-02", False, {"site": "x", "v": "100"})
    ]
    assert not report.manifest["only_deviations"]
    want, have = (write_lines(f"{name}.jsonl", [{"doc_id": "a", "v": 1}]) for name in "to")
    assert cli("run", "--job", job, "--target", want, "--observed", have).json["records"] == 2


def test_from_python_and_for_today():
    job = write("oslo/job.yaml", YAML.replace("run_date", "# run_date"))
    assert pipeline.run(pipeline.Job.from_file(job)).run_date == today()
    other = pipeline.Job.from_file(job, run_date=date(2026, 3, 2), id_at="/site")
    assert Report(pipeline.run(other).report).rows("documents", "doc_id") == [("x",)]


def test_the_job_file_and_the_inventory_are_no_input(cli):
    write_lines("in/a.jsonl", fleet(1))
    write_lines("in/list.jsonl", [{"id": "d0"}])
    job = write("in/job.json", '{"inputs": ".", "out": "report", "inventory": "list.jsonl"}')
    assert cli("run", "--job", job, "--json").json["records"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id-at: /id", "id-at: unknown option; did you mean id_at?"),
        ("label: {a: /a}", "did you mean labels?"),
        ("labels: [site=/site]", "labels: expected a valid dictionary"),
        ("workers: 0", "workers: expected greater than or equal to 1"),
        ("only_deviations: yes", "only_deviations: expected a valid boolean"),
        ("preset: aws", "aws-shadow"),
        ("run_date: 1.3.2026", "YYYY-MM-DD"),
        ("out: {date}", "starts with { in quotes"),
        ("out: a\nout: b", "duplicate key"),
        ("inputs: a.jsonl", "--out DIR or with out in a job file"),
        ("- out", "expected an object"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(cli, text, message):
    outcome = cli("run", "--job", write("job.yaml", text))
    assert outcome.code == 2
    assert message in outcome.err


def test_the_schema_has_every_flag_and_fits_the_file(cli):
    schema = cli("schema", "--job").json
    jsonschema.validate(KEYS, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"input": "a"}, schema)
    flags = {one.opts[0] for one in typer.main.get_command(app).commands["run"].params}
    keys = {flag.removeprefix("--").replace("-", "_") for flag in flags} - {"job", "label", "layer"}
    assert set(schema["properties"]) == keys | {"labels", "layers", "$schema"}
    fields = {*pipeline.Job.__annotations__, *pipeline.Layout.__annotations__} - {"file", "layout"}
    assert set(job_file_model(RUN_OPTIONS).model_fields) == fields | {"as_json", "json_schema"}


def test_a_named_report_refuses_other_fleets(run):
    run(fleet(1), day=1)
    run(fleet(2), day=2, name="pumps")
    for name in ("chargers", None):
        with pytest.raises(pipeline.UsageError, match="that of the fleet 'pumps'"):
            run(fleet(3), day=2, name=name)
    assert Report("report/run_date=2026-03-02").counts["documents"] == 2
    assert run(fleet(4), day=1, name="pumps").counts["documents"] == 4


def test_a_fleet_that_was_published_during_the_run_is_not_replaced(run):
    def rival(stage, done, total):
        if stage == "comparing" and not done:
            run(inputs="fleet.jsonl", name="pumps")

    job = pipeline.Job(inputs=write_lines("fleet.jsonl", fleet(1)), out="report", name="chargers")
    with pytest.raises(pipeline.UsageError, match="that of the fleet 'pumps'"):
        pipeline.run(job, progress=rival)


def test_the_name_labels_every_metric(run):
    name = 'Oslo "north" \\'
    run(fleet(1), name=name, metrics="m.prom")
    with pytest.raises(pipeline.TransientError):
        run(inputs="late.jsonl", name=name, metrics="m.prom")
    families = list(text_string_to_metric_families(Path("m.prom").read_text()))
    assert {sample.labels["fleet"] for one in families for sample in one.samples} == {name}
    assert "twindiff_documents" in [one.name for one in families]


@pytest.mark.parametrize("offset", ["-48h", "-2d"])
def test_not_before_takes_an_offset_from_the_run_date(run, offset):
    times = {"new": "2026-03-03T00:00:00Z", "old": "2026-03-03T00:59:59+01:00"}
    records = [pair(name, {"v": 1}, {"v": 1}, at=at) for name, at in times.items()]
    report = run(records, day=5, latest_by="/at", not_before=offset)
    assert report.rejects() == [(2, "old", "stale")]
