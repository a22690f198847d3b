"""The SQL of `twindiff views` in the oldest DuckDB that it is meant for."""

import json
import shutil
import subprocess
import sys

import pytest

import pipeline
from pipeline.report.views import meanings
from tests.report.test_growing_reports import grow
from tests.support import ROOT, fleet, write

COUNT = "SELECT count(*), count(DISTINCT COLUMNS(*)) FROM {}"
DRIVER = f"""
import duckdb, json, sys
db = duckdb.connect()
db.execute(open("views.sql").read())
print(json.dumps([db.execute({COUNT!r}.format(view)).fetchone() for view in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("duckdb-1.1")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--only-binary=:all:", "duckdb==1.1.*"]
    subprocess.run(install, check=True)
    return folder / "bin/python"


@pytest.mark.parametrize("day", [None, 6, 8])
def test_every_view_over_dates_of_two_releases(cli, run, old_python, day):
    shutil.copytree(ROOT / "tests/reports/format-1", "report")
    views = list(meanings())
    if day:
        grow(run(fleet(2, observed=2), day=day))
        views.append("notes")
    write("views.sql", cli("views", "report").out)
    with pipeline.open_report("report") as db:
        expected = [list(db.execute(COUNT.format(view)).fetchone()) for view in views]
    assert json.loads(subprocess.check_output([old_python, "-c", DRIVER, *views])) == expected
